"""Plans MaskRows."""

from ....schema import MaskRows
from ...gpu_spec import GpuSpec
from ..launch_plan import (
    INDEX_TYPE_NAMES,
    LaunchPlan,
    Route,
    make_kernel,
)

_THREADS = 256


def make_plan(spec: MaskRows, gpu: GpuSpec) -> LaunchPlan:
    statement = f"mask_rows<{INDEX_TYPE_NAMES[spec.mask_type]}>(arguments)"
    kernel = make_kernel("mask_rows", "MaskRowsArguments", statement, _THREADS)
    return LaunchPlan(spec.signature, gpu, ("tokens/mask_rows.cuh",), "", (Route(1, kernel),))
