"""The fp8 Linear that the tests compile, with a K of several promotion intervals."""

from functools import cache

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS
from onnxopt.custom_ops.cuda.planning.planners import linear
from tests.support.linear import (
    make_linear_spec,
)

LARGE_K_SPEC = make_linear_spec(
    2200, 200, "add.column.f16,relu,add.tensor.f16", dtype="f16", format="fp8"
)
LARGE_K_VARIANTS = {
    "sm_90": (
        "wgmma_64x64",
        "wgmma_64x128",
        "wgmma_64x32_split4",
        "wgmma_128x192_cooperative_multicast",
        "wgmma_128x96_pingpong",
    ),
    "sm_89": ("mma_16x32_split4", "mma_128x64"),
}


@cache
def compile_large_k_variants(arch):
    variants = dict(enumerate((VARIANTS[name] for name in LARGE_K_VARIANTS[arch]), 1))
    return compile_fatbin(
        linear.assemble_plan(LARGE_K_SPEC, get_gpu_spec(arch), variants, {}).source, arch
    )
