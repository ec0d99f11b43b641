"""Quantized Linear and Conv: e4m3 on tensor cores, and weights that are dequantized at load."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS, WgmmaVariant, can_run
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.nodes import pack_gated_panels, pack_panels
from onnxopt.custom_ops.quantization import E4M3, dequantize_weight, quantize_weight
from onnxopt.custom_ops.schema import FP8_MAX, PANEL_WIDTH, Conv, Format
from tests.cuda import jobs
from tests.cuda.conv_builds import NCHW_INPUT, RESIDUAL, STEM, ConvBuild
from tests.cuda.fp8_builds import LARGE_K_SPEC, LARGE_K_VARIANTS, compile_large_k_variants
from tests.cuda.harness import (
    ON_HARDWARE,
    TENSOR_CORE_TOLERANCE,
    assert_matches,
    get_kernel_symbol,
    make_forced_plan,
    round_to_operand_type,
)
from tests.support.conv import (
    ConvCase,
    make_conv_spec,
    make_square_window,
    to_channels_last,
    to_layout,
)
from tests.support.linear import (
    LinearCase,
    compute_relative_error,
    make_gemm_inputs,
    make_linear_spec,
)
from tests.support.single_node import make_single_node_model

# For values near 1: the 16 instructions of a promotion interval each keep 13 mantissa bits.
FP8_TOLERANCE = 4e-3

FP8 = {"format": Format.FP8}
CONV_BUILDS = {
    "hopper": ConvBuild(
        "sm_90",
        make_conv_spec(136, 72, make_square_window(3, 2), RESIDUAL, dtype="f16", **FP8),
        ("wgmma_64x64",),
    ),
    "ada_grouped": ConvBuild(
        "sm_89",
        make_conv_spec(27, 96, make_square_window(3), groups=3, **NCHW_INPUT, **FP8),
        ("mma_128x32",),
        helper_kernel="convert",
    ),
}


def get_fp8_gpu(gpu_for):
    """Skips the test on hardware without e4m3 tensor cores."""
    gpu = gpu_for("sm_89")
    if get_gpu_spec(gpu.arch).compute_capability < 89:
        pytest.skip("needs sm_89 or later")
    return gpu


class QuantizedCase:
    """A case with its weight quantized to the spec's format, and its expected results."""

    def __init__(self, case):
        self.case, self.spec = case, case.spec
        spec, layout = case.spec, case.spec.quantized_layout
        is_gated = getattr(spec, "is_gated", False)
        panels = (
            pack_gated_panels(case.weight, case.second_weight)
            if is_gated
            else pack_panels(case.weight)
        )
        # A non-uniform RMS, so that the smoothing scales are far from constant.
        activation_rms = np.geomspace(0.5, 2, layout.smoothing_scales_shape[0])
        self.names, self.constants = make_gemm_inputs(spec, panels, activation_rms)
        quantized = quantize_weight(panels, layout, activation_rms)
        self.smoothing_scales, self.dequantized = quantized.smoothing_scales, copy.copy(case)
        matrix = dequantize_weight(quantized, layout)
        if is_gated:
            by_gemm = matrix.reshape(len(matrix), -1, 2, PANEL_WIDTH).swapaxes(1, 2)
            matrix, self.dequantized.second_weight = by_gemm.reshape(len(matrix), 2, -1)[
                ..., : spec.out_features
            ].swapaxes(0, 1)
        self.dequantized.weight = matrix

    def make_model(self):
        operands = [f"operand_{i}" for i, op in enumerate(self.spec.epilogue) if op.reads_input]
        return make_single_node_model(
            self.spec, self.names + operands, self.constants | self.case.columns
        )

    def make_feed(self, *sizes):
        """Scaled inputs are close to e4m3 values, so that no rounding depends on the last bit."""
        feed = self.case.make_feed(*sizes)
        return feed | {"x": self.fake_quantize(feed["x"]).astype(feed["x"].dtype)}

    def fake_quantize(self, x):
        is_conv = isinstance(self.spec, Conv)
        smoothed = (
            to_channels_last(x, self.spec.input_layout) if is_conv else x
        ) * self.smoothing_scales.astype(float)
        axes = tuple(range(1, x.ndim)) if is_conv else -1
        scale = np.maximum(abs(smoothed).max(axes, keepdims=True), 2.0**-100) / FP8_MAX
        with np.errstate(invalid="ignore"):
            x = (smoothed / scale).astype(E4M3).astype(float) * scale / self.smoothing_scales
        return to_layout(x, self.spec.input_layout) if is_conv else x

    def compute_expected(self, feed):
        return self.dequantized.compute_expected(feed | {"x": self.fake_quantize(feed["x"])})


@pytest.mark.parametrize(
    ("arch", "name"), [(arch, name) for arch, names in LARGE_K_VARIANTS.items() for name in names]
)
def test_fp8_linear_with_large_k(gpu_for, arch, name):
    gpu, case = (
        gpu_for(arch) if arch == "sm_90" else get_fp8_gpu(gpu_for),
        QuantizedCase(LinearCase(LARGE_K_SPEC)),
    )
    gpu.install(
        make_forced_plan(LARGE_K_SPEC, gpu.arch, name),
        None if ON_HARDWARE else compile_large_k_variants(arch),
    )
    variant = VARIANTS[name]
    rows = 5 * variant.block_m + 3 if variant.is_persistent else variant.block_m + 3
    gpu.check(case, [case.make_feed(1), case.make_feed(rows)], FP8_TOLERANCE)
    gpu.assert_launched(["onnxopt_quantize", get_kernel_symbol(variant)] * 2)


@pytest.mark.skipif(ON_HARDWARE, reason="the bound is that of the emulator's rounding")
@pytest.mark.parametrize(("arch", "name"), [("sm_90", "wgmma_64x64"), ("sm_89", "mma_64x64")])
def test_fp8_linear_promotion_bounds_accumulation_error(gpu_for, arch, name):
    gpu, float_case = gpu_for(arch), LinearCase(make_linear_spec(8300, 32, format="fp8"))
    float_case.weight = abs(float_case.weight)
    case = QuantizedCase(float_case)
    gpu.force_variant(case.spec, name)
    feed = {"x": abs(case.make_feed(3)["x"])}
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert (
        compute_relative_error(actual, case.compute_expected(feed)) < 1e-3
    )  # without promotion, the error is 1e-2


def test_fp8_linear_scales_each_row_and_propagates_non_finite_values(gpu_for):
    spec = make_linear_spec(37, 50, "mul.product.f32", format="fp8")
    gpu, float_case = gpu_for("sm_90"), LinearCase(spec)
    float_case.columns["operand_0"][:] = 0
    case = QuantizedCase(float_case)
    gpu.force_variant(spec, "wgmma_128x128_pingpong")
    row_scales = np.float32(2) ** np.arange(-50, 50)[:, None]
    x = case.make_feed(100)["x"] * row_scales.astype(np.float32)
    x[[1, 2, 3, 4], [0, 36, 17, 5]] = np.nan, np.inf, -np.inf, 1e12
    x[5] = 0
    [actual] = gpu.call(jobs.run_each, case.make_model(), [{"x": x}])
    assert np.isnan(actual[1:4]).all() and not actual[5].any()
    expected = case.compute_expected({"x": x})
    for row in 0, 4, *range(6, 100):
        assert compute_relative_error(actual[row], expected[row]) < FP8_TOLERANCE, row


@pytest.mark.parametrize("key", CONV_BUILDS)
def test_fp8_conv_scales_each_image(gpu_for, key):
    build = CONV_BUILDS[key]
    gpu = gpu_for("sm_90") if build.arch == "sm_90" else get_fp8_gpu(gpu_for)
    case, [name] = QuantizedCase(ConvCase(build.spec)), build.variant_names
    build.install(gpu, name)
    feeds = [case.make_feed(1, 1, 1), case.make_feed(5, 9, 14)]
    x = feeds[1]["x"]
    x[0] /= 64
    x[1] = 0
    x[2].flat[-1], x[3].flat[700] = np.inf, np.nan
    results = gpu.call(jobs.run_each, case.make_model(), feeds)
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(case, feed, actual, FP8_TOLERANCE)
    assert np.isnan(results[1][2:4]).all()
    kernels = [*filter(None, [build.helper_kernel]), "measure", "quantize", f"conv_{name}"]
    gpu.assert_launched([f"onnxopt_{kernel}" for kernel in kernels] * 2)


def check_dequantized(gpu, case, *sizes):
    dtype, feed = case.spec.weight_type, case.case.make_feed(*sizes)
    case.dequantized.weight = round_to_operand_type(case.dequantized.weight, dtype)
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert_matches(case.dequantized, feed, actual, TENSOR_CORE_TOLERANCE)


@pytest.mark.parametrize("format", ["int16", "fp8"])
def test_linear_dequantizes_weight_when_gpu_lacks_format(gpu_for, format):
    gpu, spec = (
        gpu_for("sm_80"),
        make_linear_spec(304, 40, "add.column.f16", dtype="f16", format=format),
    )
    if format == "fp8" and gpu.arch not in ("sm_80", "sm_86"):
        pytest.skip("this GPU supports fp8")
    gpu.force_variant(spec, "mma_64x64")
    check_dequantized(gpu, QuantizedCase(LinearCase(spec)), 70)
    gpu.assert_launched(["onnxopt_linear_mma_64x64"])


@pytest.mark.parametrize("format", [Format.INT8, Format.FP8])
def test_stem_conv_dequantizes_weight_on_every_gpu(gpu_for, format):
    gpu, build = (
        gpu_for("sm_90"),
        ConvBuild("sm_90", replace(STEM, format=format), ("mma_64x64", "mma_128x32")),
    )
    build.install(gpu, "mma_64x64")
    check_dequantized(gpu, QuantizedCase(ConvCase(build.spec)), 1, 12, 13)
    gpu.assert_launched(["onnxopt_conv_mma_64x64"])


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_fp8_plan_for_large_k_leaves_registers_for_promotion(k, n):
    spec, gpu_spec = make_linear_spec(k, n, format="fp8"), get_gpu_spec("sm_90")
    plan = make_plan(spec, gpu_spec)
    assert not plan.routes_3xtf32
    for variant in (VARIANTS[route.kernel.name] for route in plan.routes):
        assert isinstance(variant, WgmmaVariant) and can_run(variant, spec, gpu_spec)
        assert k <= 512 * variant.split_k or variant.accumulators_per_thread <= 96
