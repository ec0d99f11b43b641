"""Plans GroupNorm."""

from ....schema import GroupNorm
from ...gpu_spec import GpuSpec
from ..gemm_variants import ceil_div
from ..launch_plan import LaunchPlan, Route, make_kernel
from .gemm import generate_struct
from .nhwc import THREADS, get_vector_size, make_row_kernel
from .pointwise import generate_nhwc_problem

_BLOCK_VECTORS = 4  # two sectors of each pixel: few, so that one image makes many blocks
_LOADS_PER_THREAD = 8
_SPLIT_PIXELS = _LOADS_PER_THREAD * THREADS // _BLOCK_VECTORS
_ARGUMENTS = "GroupNormArguments"


def make_plan(spec: GroupNorm, gpu: GpuSpec) -> LaunchPlan:
    vector_size = get_vector_size(spec.channels, spec.input_type, spec.output_type)
    config = {
        "kThreads": THREADS,
        "kGroups": spec.groups,
        "kBlockVectors": _BLOCK_VECTORS,
        "kSplitPixels": _SPLIT_PIXELS,
    }
    moments, merge, normalize = (
        f"GroupNorm<Problem, Config>::{function}(arguments)"
        for function in ("compute_moments", f"merge_moments<{spec.addend_type.name}>", "normalize")
    )
    kernel = make_row_kernel("group_norm", _ARGUMENTS, normalize, spec.channels, vector_size)
    return LaunchPlan(
        spec.signature,
        gpu,
        ("norm/group_norm.cuh",),
        generate_nhwc_problem(spec, vector_size) + generate_struct("Config", config),
        (Route(1, kernel),),
        settings={
            "channel_splits": ceil_div(spec.channels, _BLOCK_VECTORS * vector_size),
            "split_pixels": _SPLIT_PIXELS,
        },
        size_unit="pixels",
        helper_kernels=(
            make_kernel("group_moments", _ARGUMENTS, moments, THREADS),
            make_kernel("group_merge", _ARGUMENTS, merge, THREADS),
        ),
    )
