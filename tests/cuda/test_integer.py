"""affine8 and int8 Linear and Conv, on integer tensor cores."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.schema import INT8_BLOCK, MAX_AFFINE_K, Conv, Format
from onnxopt.rewrites.regions.conversion import form_regions
from tests.cuda import jobs
from tests.cuda.conv_builds import ASYMMETRIC_WINDOW, NCHW_INPUT, ConvBuild
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    assert_no_spills_or_warnings,
    get_kernel_symbol,
)
from tests.cuda.integer_builds import LINEAR_BUILDS
from tests.cuda.sass import disassemble, find_instructions
from tests.cuda.test_packed_kernels import check_linear as check_packed_linear
from tests.cuda.test_quantized import QuantizedCase
from tests.support.affine import to_affine
from tests.support.conv import (
    ConvCase,
    make_conv_spec,
    make_square_window,
    to_channels_last,
    to_layout,
)
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec

INT8_ERROR = 1.4e-2  # as documented for one GEMM
WINDOW = make_square_window(3, 2)
CONV_BUILDS = {
    "dynamic_hopper": ConvBuild(
        "sm_90",
        to_affine(make_conv_spec(136, 40, ASYMMETRIC_WINDOW, "add.column.f32"), zero_points="u8"),
        ("wgmma_64x64",),
    ),
    "static_stem_turing": ConvBuild(
        "sm_75",
        to_affine(make_conv_spec(3, 35, WINDOW, "relu", **NCHW_INPUT), 0.02, 140),
        ("mma_64x64",),
    ),
    "int8_ampere": ConvBuild(
        "sm_80",
        make_conv_spec(75, 40, WINDOW, "add.tensor.f32", format=Format.INT8),
        ("mma_128x32",),
    ),
}
CONV_HELPERS = {
    "dynamic_hopper": ["measure", "quantize", "sum_windows"],
    "static_stem_turing": ["convert", "quantize"],
    "int8_ampere": ["quantize"],
}


class Int8Case(QuantizedCase):
    def fake_quantize(self, x):
        layout = self.spec.input_layout if isinstance(self.spec, Conv) else None
        smoothed = (to_channels_last(x, layout) if layout else x) * self.smoothing_scales.astype(
            float
        )
        for first in range(0, smoothed.shape[-1], INT8_BLOCK):
            block = smoothed[..., first : first + INT8_BLOCK]
            scale = np.maximum(abs(block).max(-1, keepdims=True), 2.0**-119) / 127
            with np.errstate(invalid="ignore"):
                block[:] = np.rint(block / scale) * scale
        x = smoothed / self.smoothing_scales
        return to_layout(x, layout) if layout else x


def make_case(spec):
    case = ConvCase(spec) if isinstance(spec, Conv) else LinearCase(spec)
    return Int8Case(case) if spec.format is Format.INT8 else case


def install(gpu_for, key, name=None):
    build = LINEAR_BUILDS[key]
    gpu = gpu_for(build.arch)
    build.install(gpu, name or build.variant_names[0])
    return gpu, make_case(build.spec)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("key", "name"),
    [(k, name) for k, build in LINEAR_BUILDS.items() for name in build.variant_names],
)
def test_integer_linear_rows_at_tile_boundaries(gpu_for, key, name):
    """The sums are exact, so even a long K has float32's tolerance."""
    (gpu, case), variant = install(gpu_for, key, name), VARIANTS[name]
    gpu.check(case, [case.make_feed(1), case.make_feed(variant.cluster_m + 3)], FLOAT32_TOLERANCE)
    measure = ["onnxopt_measure"] * case.spec.has_dynamic_input_scale
    gpu.assert_launched([*measure, "onnxopt_quantize", get_kernel_symbol(variant)] * 2)


def test_dynamic_range_includes_zero_and_every_element(gpu_for):
    gpu, case = install(gpu_for, "dynamic_turing")
    x = case.make_feed(3)["x"]  # its last element follows the last whole vector
    inputs = [abs(x) + 3, -abs(x) - 3, 0 * x, x * np.float32(1e-30), x.copy(), x.copy()]
    inputs[-2][0, 0], inputs[-1][-1, -1] = 40, -40
    gpu.check(case, [{"x": values} for values in inputs], FLOAT32_TOLERANCE)


def test_static_input_rounds_ties_to_even_and_saturates(gpu_for):
    gpu, _ = install(gpu_for, "static_ampere")
    case = LinearCase(to_affine(LINEAR_BUILDS["static_ampere"].spec, 3 / 64, 200))
    feed = case.make_feed(2)
    feed["x"][0] = (np.arange(1160) - 600) * 3 / 128
    feed["x"][1, :2] = np.inf, -np.inf
    gpu.check(case, [feed], FLOAT32_TOLERANCE)


def test_largest_k_is_exact_with_extreme_operands(gpu_for):
    gpu = gpu_for("sm_80")
    spec = to_affine(make_linear_spec(MAX_AFFINE_K, 2), 1, 0, "u8")
    gpu.force_variant(spec, "mma_16x32_split4")
    case = LinearCase(spec)
    [(values, scales, zero_points)] = case.block_weights
    values[:], scales[:], zero_points[:] = [[127], [-128]], 1, [[0], [255]]
    x = np.full((1, MAX_AFFINE_K), 255, np.float32)
    [actual] = gpu.call(jobs.run_each, case.make_model(), [{"x": x}])
    np.testing.assert_array_equal(actual, np.float32([[1, -1]]) * np.float32(255**2 * MAX_AFFINE_K))


def test_quantize_epilogue_divides_as_ieee_at_ties(gpu_for):
    """The GEMM is zero, so the op's input is a tensor of ties and their neighbors."""
    gpu, rng = gpu_for("sm_80"), np.random.default_rng(0)
    for scale in np.float32([1e-37, 1e35, *np.exp(rng.uniform(-20, 5, 6))]):
        case = LinearCase(make_linear_spec(8, 300, "add.tensor.f32,quantize", (float(scale), 131)))
        gpu.force_variant(case.spec, "mma_64x64")
        ties = (np.arange(300, dtype=np.float32) - 149.5) * scale
        values = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        values[0, :3] = np.nan, np.inf, -np.inf
        feed = {"x": np.zeros((3, 8), np.float32), "operand_0": values}
        [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
        np.testing.assert_array_equal(actual, np.clip(np.rint(values / scale), -131, 124) * scale)


@pytest.mark.sanitize
@pytest.mark.parametrize("key", CONV_BUILDS)
def test_integer_conv_pads_with_real_zeros(gpu_for, key):
    build = CONV_BUILDS[key]
    gpu, case, [name] = gpu_for(build.arch), make_case(build.spec), build.variant_names
    build.install(gpu, name)
    gpu.check(case, [case.make_feed(1, 1, 2), case.make_feed(3, 13, 14)], FLOAT32_TOLERANCE)
    gpu.assert_launched(
        [f"onnxopt_{kernel}" for kernel in [*CONV_HELPERS[key], f"conv_{name}"]] * 2
    )
    assert_no_spills_or_warnings(build.compile())


def test_int8_has_at_most_its_documented_error(gpu_for):
    gpu, case = install(gpu_for, "int8_hopper")
    float_case = LinearCase(case.spec)
    float_case.columns["operand_0"][:] = 100  # keeps the ReLU linear
    feed = float_case.make_feed(48)
    feed["operand_2"][:] = -100
    [actual] = gpu.call(jobs.run_each, float_case.make_model(), [feed])
    assert compute_relative_error(actual, float_case.compute_expected(feed)) < INT8_ERROR


def test_int8_scales_each_block_and_propagates_non_finite_values(gpu_for):
    gpu, case = install(gpu_for, "int8_turing")
    case.case.columns["operand_0"][:] = 0
    feed = case.make_feed(24)
    feed["operand_2"][:] = 0
    x = feed["x"] = feed["x"] * np.float32(2) ** np.arange(-90, 120, 9, np.float32)[:, None]
    x[[1, 2, 3], [0, 1162, 64]] = np.nan, np.inf, -np.inf
    x[4] = 0
    x[5, :INT8_BLOCK] *= 1024
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert np.isnan(actual[1:4]).all() and not actual[4].any()
    expected = case.compute_expected(feed)
    for row in 0, *range(5, len(x)):
        assert compute_relative_error(actual[row], expected[row]) < FLOAT32_TOLERANCE, row


@pytest.mark.parametrize("key", ["static_hopper", "int8_hopper"])
def test_integer_linear_skips_rows_past_packed_count(gpu_for, key):
    gpu, case = install(gpu_for, key)
    check_packed_linear(gpu, case, [1, 19], FLOAT32_TOLERANCE)


def test_replayed_graph_measures_each_input(gpu_for):
    gpu, spec = gpu_for("sm_90"), to_affine(make_linear_spec(48, 48))
    gpu.force_variant(spec, "wgmma_64x64")
    case = LinearCase(spec)
    model = case.make_model()
    first, second = model.graph.node[0], model.graph.node.add()
    second.CopyFrom(first)
    second.name, first.output[0], second.input[spec.DATA_INPUT] = "second", "hidden", "hidden"
    feeds = [{"x": case.make_feed(5)["x"] * scale + scale} for scale in (1, 30, -0.01)]
    expected = gpu.call(jobs.run_each, model, feeds)
    np.testing.assert_array_equal(gpu.call(jobs.run_each, form_regions(model), feeds), expected)
    if not ON_HARDWARE:
        assert [launch.replayed for launch in gpu.read_launches()] == [False] * 6 + [True] * 12
    for feed, actual in zip(feeds, expected, strict=True):
        reference = case.compute_expected({"x": case.compute_expected(feed)})
        assert compute_relative_error(actual, reference) < 1e-3  # a rounding may flip


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
@pytest.mark.parametrize("key", LINEAR_BUILDS)
def test_integer_linear_uses_integer_tensor_cores_without_spills(key):
    build = LINEAR_BUILDS[key]
    assert_no_spills_or_warnings(build.compile())
    for name in build.variant_names:
        code = disassemble(build.compile())[f"onnxopt_linear_{name}"]
        multiplies = find_instructions(code, r"\bIG?MMA\.")
        assert multiplies and not find_instructions(code, r"\bHG?MMA\."), name
        assert not find_instructions(code[multiplies[0] : multiplies[-1]], "I2F"), name


@given(
    st.integers(1, MAX_AFFINE_K // 9),
    st.integers(1, 3000),
    st.sampled_from([Format.INT8, Format.AFFINE8]),
    st.sampled_from([("sm_75", 64), ("sm_80", 99), ("sm_89", 99), ("sm_90", 227)]),
)
def test_integer_plans_quantize_and_fit_in_shared_memory(channels, n, format, limit):
    arch, limit_kib = limit
    specs = make_linear_spec(9 * channels, n), make_conv_spec(max(32, channels), n, WINDOW)
    for spec in specs:
        plan = make_plan(replace(spec, format=format), get_gpu_spec(arch))
        assert not plan.routes_3xtf32 and "quantize" in [kernel.name for kernel in plan.kernels]
        assert max(kernel.shared_bytes for kernel in plan.kernels) <= limit_kib * 1024
