"""The BatchedMatMul signatures that the tests compile."""

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.planners.batched_matmul import (
    WGMMA_VARIANTS,
    assemble_plan,
    make_plan,
)
from onnxopt.custom_ops.schema import BatchedMatMul, ElementType, parse_epilogue


def make_batched_spec(dtype, output, transposed, epilogue, *parameters):
    epilogue_ops = parse_epilogue(epilogue, list(parameters))
    return BatchedMatMul(ElementType(dtype), ElementType(output), transposed, epilogue_ops)


F16_SPEC = make_batched_spec("f16", "f16", False, "mul.scalar,add.tensor.f16", 0.5)
BUILDS = {
    "f16": ("sm_90", F16_SPEC),
    "bf16 transposed": ("sm_80", make_batched_spec("bf16", "f32", True, "add.tensor.bf16,relu")),
    "f32": ("sm_80", make_batched_spec("f32", "f32", False, "sub.tensor.f32")),
}
SMALLEST, *_, LARGEST = WGMMA_VARIANTS
# Kernels are slow to compile, so only one dtype has every variant.
WGMMA_BUILDS = {
    "f16": (F16_SPEC, tuple(WGMMA_VARIANTS)),
    "bf16": (make_batched_spec("bf16", "bf16", False, "mul.scalar,relu", 0.5), (SMALLEST, LARGEST)),
    "f32 transposed": (make_batched_spec("f32", "f32", True, "add.tensor.f32"), (LARGEST,)),
    "f16 transposed": (make_batched_spec("f16", "f32", True, "relu"), (SMALLEST,)),
}


def compile_wgmma_build(build):
    (spec, variants), gpu_spec = WGMMA_BUILDS[build], get_gpu_spec("sm_90")
    uses_default_plan = spec is F16_SPEC  # other tests compile that plan anyway
    plan = (
        make_plan(spec, gpu_spec)
        if uses_default_plan
        else assemble_plan(spec, gpu_spec, dict(enumerate(variants)), {})
    )
    return compile_fatbin(plan.source, "sm_90")
