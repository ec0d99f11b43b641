"""Plans Pool."""

from ....schema import ElementType, Pool, PoolKind
from ...gpu_spec import GpuSpec
from ..gemm_variants import ceil_div
from ..launch_plan import (
    Kernel,
    LaunchPlan,
    Route,
    generate_entry_point,
)
from .nhwc import (
    THREADS,
    generate_window,
    get_vector_size,
    make_row_kernel,
)

_HEADERS = ("conv/pool.cuh",)
_POOLING = {
    PoolKind.MAX: "PoolMode::kMax",
    PoolKind.AVERAGE: "PoolMode::kAverage",
    PoolKind.PADDED_AVERAGE: "PoolMode::kPaddedAverage",
    PoolKind.GLOBAL_MAX: "PoolMode::kMax",
    PoolKind.GLOBAL_AVERAGE: "PoolMode::kAverage",
}
_BLOCK_VECTORS = 4  # of a global pool: few, so that one image makes many blocks
_LOADS_IN_FLIGHT = 4


def make_plan(spec: Pool, gpu: GpuSpec) -> LaunchPlan:
    vector_size = get_vector_size(spec.channels, spec.input_type, spec.output_type)
    if spec.kind in (PoolKind.GLOBAL_MAX, PoolKind.GLOBAL_AVERAGE):
        return _make_global_plan(spec, gpu, vector_size)
    statement = (
        f"pool<{_POOLING[spec.kind]}, {generate_window(spec.window)}, {spec.input_type.name}, "
        f"{spec.output_type.name}, {spec.channels:d}, {vector_size}>(arguments)"
    )
    kernel = make_row_kernel("pool", "SpatialArguments", statement, spec.channels, vector_size)
    return LaunchPlan(spec.signature, gpu, _HEADERS, "", (Route(1, kernel),), size_unit="pixels")


def _make_global_plan(spec: Pool, gpu: GpuSpec, vector_size: int) -> LaunchPlan:
    def make_kernel(name: str, source: ElementType, target: ElementType) -> Kernel:
        symbol = f"onnxopt_{name}"
        statement = (
            f"global_pool<{_POOLING[spec.kind]}, {source.name}, {target.name}, "
            f"{spec.channels:d}, {vector_size}, {_BLOCK_VECTORS}, {THREADS}>(arguments)"
        )
        entry = generate_entry_point(symbol, "GlobalPoolArguments", statement, THREADS)
        return Kernel(name, symbol, entry, THREADS, 0)

    return LaunchPlan(
        spec.signature,
        gpu,
        _HEADERS,
        "",
        (Route(1, make_kernel("global_pool", spec.input_type, spec.output_type)),),
        settings={
            "slices": ceil_div(spec.channels, _BLOCK_VECTORS * vector_size),
            "block_pixels": _LOADS_IN_FLIGHT * THREADS // _BLOCK_VECTORS,
        },
        size_unit="pixels",
        helper_kernels=(
            make_kernel("global_pool_to_parts", spec.input_type, ElementType.F32),
            make_kernel("global_pool_from_parts", ElementType.F32, spec.output_type),
        ),
    )
