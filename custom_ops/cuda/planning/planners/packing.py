"""Plans RowMap and PackRows."""

from ....schema import PackRows, RowMap
from ...gpu_spec import GpuSpec
from ..launch_plan import (
    INDEX_TYPE_NAMES,
    WARP_SIZE,
    LaunchPlan,
    Route,
    make_kernel,
)

_ROW_MAP_WARPS = 32
_COPY_THREADS = 256


def make_plan(spec: RowMap | PackRows, gpu: GpuSpec) -> LaunchPlan:
    if isinstance(spec, RowMap):
        name, threads = "row_map", _ROW_MAP_WARPS * WARP_SIZE
        function = f"compute_row_map<{INDEX_TYPE_NAMES[spec.mask_type]}, {_ROW_MAP_WARPS}>"
    else:
        name, threads, function = "pack_rows", _COPY_THREADS, "pack_rows"
    kernel = make_kernel(name, f"{type(spec).__name__}Arguments", f"{function}(arguments)", threads)
    return LaunchPlan(spec.signature, gpu, ("tokens/packing.cuh",), "", (Route(1, kernel),))
