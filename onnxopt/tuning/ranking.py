"""Orders a node's kernel variants, so that a short budget goes to the likeliest winners."""

from collections.abc import Sequence

from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec
from onnxopt.custom_ops.cuda.planning.cost_model import estimate_cycles
from onnxopt.custom_ops.cuda.planning.gemm_variants import LinearVariant
from onnxopt.custom_ops.cuda.planning.planners import conv, depthwise, linear
from onnxopt.custom_ops.cuda.planning.registry import list_candidate_names
from onnxopt.custom_ops.schema import Conv, Linear, Op


def rank_variants(spec: Op, size: int, gpu_spec: GpuSpec) -> list[str]:
    """By the cost model's cycles at `size`. Ops that it does not cover keep their order."""
    variants: Sequence[LinearVariant]
    if isinstance(spec, Linear):
        gemm, variants = linear.lower_linear(spec, gpu_spec), linear.list_candidates(spec, gpu_spec)
    elif isinstance(spec, Conv) and not depthwise.is_depthwise(spec):
        lowering = conv.lower_conv(spec, gpu_spec)
        gemm, variants = lowering.gemm, lowering.list_variants(gpu_spec, is_3xtf32=False)
    else:
        return list_candidate_names(spec, gpu_spec)
    cycles = {variant.name: estimate_cycles(gemm, variant, size, gpu_spec) for variant in variants}
    return sorted(cycles, key=cycles.__getitem__)
