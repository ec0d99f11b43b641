"""The affine8 and int8 Linears that the tests compile, each with the variants that it exercises."""

from dataclasses import dataclass

from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.schema import Linear
from tests.cuda.harness import make_forced_plan, make_routed_plan
from tests.support.affine import to_affine
from tests.support.linear import make_linear_spec


@dataclass(frozen=True)
class LinearBuild:
    arch: str
    spec: Linear
    variant_names: tuple

    def compile(self, arch=None):
        plan = make_routed_plan(self.spec, self.arch, dict(enumerate(self.variant_names, 1)))
        return compile_fatbin(plan.source, arch or self.arch)

    def install(self, gpu, name):
        fatbin = self.compile() if gpu.arch == self.arch else None
        gpu.install(make_forced_plan(self.spec, gpu.arch, name), fatbin)


# No size is a multiple of a tile or a block, and K wraps around every pipeline.
DYNAMIC = to_affine(make_linear_spec(1163, 138, "add.column.f32,gelu"), zero_points="u8")
STATIC = to_affine(
    make_linear_spec(1160, 264, "add.column.f16,add.tensor.f16", dtype="f16"), 0.03, 99
)
GATED = to_affine(make_linear_spec(200, 44, "silu,mul.product.f32"), zero_points="u8")
INT8 = make_linear_spec(1163, 138, "add.column.f32,relu,add.tensor.f32", format="int8")
GATED_INT8 = make_linear_spec(136, 40, "mul.product.f16", dtype="f16", format="int8")

LINEAR_BUILDS = {
    "dynamic_turing": LinearBuild("sm_75", DYNAMIC, ("mma_16x32_split4", "mma_128x128")),
    "dynamic_hopper": LinearBuild(
        "sm_90", DYNAMIC, ("wgmma_64x32_split4", "wgmma_128x96_pingpong")
    ),
    "static_ampere": LinearBuild("sm_80", STATIC, ("mma_128x256",)),
    "static_hopper": LinearBuild("sm_90", STATIC, ("wgmma_128x256_cooperative_multicast",)),
    "gated_ampere": LinearBuild("sm_80", GATED, ("mma_64x32_split2",)),
    "int8_turing": LinearBuild("sm_75", INT8, ("mma_64x128",)),
    "int8_hopper": LinearBuild("sm_90", INT8, ("mma_16x32_split4", "mma_128x64")),
    "gated_int8_ampere": LinearBuild("sm_80", GATED_INT8, ("mma_64x32_split2",)),
}
