"""The convolutions that the tests compile, each with the variants that it exercises."""

from dataclasses import dataclass, replace

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.gemm_variants import get_operand_size
from onnxopt.custom_ops.cuda.planning.planners.conv import assemble_plan, lower_conv
from onnxopt.custom_ops.schema import Conv, ElementType, ImageLayout, Padding, WindowAxis
from tests.support.conv import make_conv_spec, make_square_window

NCHW_INPUT = {"input_layout": ImageLayout.CHANNELS_FIRST}
RESIDUAL = "add.column.f16,add.tensor.f16,relu"
ASYMMETRIC_WINDOW = (WindowAxis(3, 2, 1, 0, 2), WindowAxis(2, 3, 2, 3, 1))
STEM = make_conv_spec(
    3, 64, make_square_window(7, 2), "add.column.f16,relu", dtype="f16", **NCHW_INPUT
)


@dataclass(frozen=True)
class ConvBuild:
    arch: str
    spec: Conv
    variant_names: tuple
    input_shapes: tuple = ((1, 7, 7), (3, 9, 14))  # batch and spatial sizes
    helper_kernel: str | None = None

    def make_plan(self, *variant_names):
        """With a single name, that variant runs regardless of the size and use_tf32."""
        gpu_spec = get_gpu_spec(self.arch)
        variants = {variant.name: variant for variant in lower_conv(self.spec, gpu_spec).variants}
        routes = dict(enumerate((variants[name] for name in variant_names), 1))
        is_float32 = get_operand_size(lower_conv(self.spec, gpu_spec).gemm) == 4
        return assemble_plan(self.spec, gpu_spec, routes, routes if is_float32 else {})

    def install(self, gpu, name):
        """On hardware of another architecture, the same source is compiled for that GPU."""
        gpu.install(
            replace(self.make_plan(name), gpu=get_gpu_spec(gpu.arch)), self.compile(gpu.arch)
        )

    def compile(self, arch=None):
        return compile_fatbin(self.make_plan(*self.variant_names).source, arch or self.arch)


def with_input_type(spec, dtype):
    return replace(spec, input_type=ElementType(dtype))


BUILDS = {
    "hopper": ConvBuild(
        "sm_90",
        make_conv_spec(128, 72, make_square_window(3), RESIDUAL, dtype="f16"),
        ("wgmma_64x64", "wgmma_64x32_split4", "wgmma_128x128_pingpong_multicast"),
        ((1, 1, 1), (1, 7, 7), (5, 9, 14)),
    ),
    "hopper_asymmetric_tf32": ConvBuild(
        "sm_90",
        make_conv_spec(37, 35, ASYMMETRIC_WINDOW, "add.tensor.f32"),
        ("wgmma_128x64_cooperative", "mma_64x64_exact"),
        ((1, 1, 2), (4, 16, 21)),
        "gather",
    ),
    "hopper_audio": ConvBuild(
        "sm_90",
        with_input_type(
            make_conv_spec(
                80,
                48,
                (WindowAxis(4, 2),),
                "gelu",
                dtype="bf16",
                padding=Padding.SAME_LOWER,
                **NCHW_INPUT,
            ),
            "f32",
        ),
        ("wgmma_64x64",),
        ((2, 151), (1, 2)),
        "convert",
    ),
    "hopper_grouped": ConvBuild(
        "sm_90",
        make_conv_spec(160, 160, make_square_window(3, 2), RESIDUAL, dtype="f16", groups=40),
        ("wgmma_64x64", "wgmma_64x64_split2", "wgmma_256x64_cooperative"),
    ),
    "beyond_tma": ConvBuild(
        "sm_90",
        make_conv_spec(64, 32, (WindowAxis(3, 9, 70, 130, 20),), dtype="f16"),
        ("mma_32x32_split4",),
        ((2, 300),),
    ),
    "ampere": ConvBuild(
        "sm_80",
        make_conv_spec(40, 72, make_square_window(3), RESIDUAL, dtype="f16"),
        ("mma_16x32_split4", "mma_128x32", "mma_128x128"),
        ((1, 1, 1), (1, 7, 7), (3, 9, 14)),
    ),
    "ampere_asymmetric_groups": ConvBuild(
        "sm_80",
        make_conv_spec(21, 105, ASYMMETRIC_WINDOW, "add.column.f32", groups=3),
        ("mma_64x32_split2", "mma_16x32_split4_exact"),
        ((1, 1, 2), (2, 16, 21)),
        "gather",
    ),
    "few_channels_grouped": ConvBuild(
        "sm_80",
        make_conv_spec(3, 6, make_square_window(3), "relu", dtype="bf16", groups=3, **NCHW_INPUT),
        ("mma_128x32",),
        helper_kernel="convert",
    ),
    "stem": ConvBuild("sm_90", STEM, ("mma_64x64", "mma_128x32"), ((1, 3, 2), (2, 30, 37))),
    "stem_from_float32": ConvBuild(
        "sm_80", with_input_type(STEM, "f32"), ("mma_64x64",), ((2, 18, 23),)
    ),
    "few_channels_last": ConvBuild(
        "sm_80",
        with_input_type(
            make_conv_spec(
                4, 10, (WindowAxis(2, 1, 3), WindowAxis(9, 2, 2)), padding=Padding.SAME_UPPER
            ),
            "f16",
        ),
        ("mma_128x32", "mma_64x64_exact"),
    ),
    "transformer_patches": ConvBuild(
        "sm_90",
        make_conv_spec(
            3, 136, make_square_window(14, 14, pad=0), "add.column.f16", dtype="f16", **NCHW_INPUT
        ),
        ("wgmma_64x64",),
        ((2, 43, 56),),
        "unfold",
    ),
}
