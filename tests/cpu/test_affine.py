"""Linear and Conv in Format.AFFINE8, and the quantize epilogue op."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from onnxopt.custom_ops.schema import (
    MAX_AFFINE_K,
    ElementType,
    ImageLayout,
    Pointwise,
    parse_epilogue,
)
from tests.cpu.harness import assert_matches, check_linear, open_session, run
from tests.support.affine import AffineWeight, round_to_uint8, to_affine
from tests.support.conv import ConvCase, PointwiseCase, make_conv_spec, make_square_window
from tests.support.linear import LinearCase, make_linear_spec

pytestmark = pytest.mark.usefixtures("isa")

INPUT_QUANTIZATIONS = [(), (0.02, 0), (0.06, 131)]  # dynamic, after a Relu, and with a zero point
STRIP_ROW_COUNT = 24 * max(os.cpu_count(), 2) + 5  # from about here on, tasks run whole rows


@pytest.mark.parametrize("quantization", INPUT_QUANTIZATIONS)
@pytest.mark.parametrize("zero_points", ["none", "u8"])
def test_linear_matches_reference(quantization, zero_points):
    for k, n, epilogue in [
        (1, 1, ""),
        (37, 19, "add.column.f32,add.tensor.f32,relu"),
        (96, 80, "add.column.f32,gelu"),
        (70, 40, "silu,mul.product.f32"),
    ]:
        spec = to_affine(make_linear_spec(k, n, epilogue), *quantization, zero_points=zero_points)
        check_linear(spec, [0, 1, 2, 3, 5, 8, 13, 70], threads=2)


@pytest.mark.parametrize(
    ("k", "n", "ops", "zero_points"),
    [
        (64, 80, "add.column.f32,quantize,add.tensor.f32,quantize", "none"),
        (300, 272, "quantize,add.column.f32,mul.scalar,quantize", "none"),
        (37, 48, "quantize,add.column.f32,gelu,quantize", "u8"),
        (40, 53, "add.column.f32,quantize,add.tensor.f16", "none"),
    ],
)
@pytest.mark.parametrize("quantization", INPUT_QUANTIZATIONS[1:])
def test_strips_give_the_bits_of_single_tiles(k, n, ops, zero_points, quantization):
    values = {"quantize": [0.03, 120], "mul.scalar": [0.7]}
    parameters = [x for op in ops.split(",") for x in values.get(op, [])]
    spec = make_linear_spec(k, n, ops, parameters=parameters)
    case = LinearCase(to_affine(spec, *quantization, zero_points=zero_points))
    session, feed = open_session(case, threads=2), case.make_feed(STRIP_ROW_COUNT)
    parts = [{name: x[i : i + 8] for name, x in feed.items()} for i in range(0, STRIP_ROW_COUNT, 8)]
    expected = np.concatenate([run(session, part) for part in parts])
    np.testing.assert_array_equal(run(session, feed), expected)


def test_linear_with_float16_tensors_matches_reference():
    check_linear(to_affine(make_linear_spec(70, 24, "add.column.f16", dtype="f16")), [1, 9])


def test_dynamic_range_covers_every_task_of_a_large_input():
    case = LinearCase(to_affine(make_linear_spec(129, 4)))
    session = open_session(case, threads=2)
    for low_index, high_index in (0, -1), (-1, 40_000):
        feed = case.make_feed(601)
        feed["x"].reshape(-1)[[low_index, high_index]] = -9, 7
        assert_matches(case, session, feed)


@pytest.mark.parametrize("value", [0, 3, -3])
def test_dynamic_range_of_constant_input_includes_zero(value):
    case = LinearCase(to_affine(make_linear_spec(40, 4)))
    assert_matches(case, open_session(case), {"x": np.full((2, 40), value, np.float32)})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e-44])
def test_dynamic_node_survives_unrepresentable_range(value):
    case = LinearCase(to_affine(make_linear_spec(40, 4)))
    assert run(open_session(case), {"x": np.full((2, 40), value, np.float32)}).shape == (2, 4)


def assert_sums_are_exact(values, inputs, zero_point):
    """With unit scales the output is the integer sum, rounded once. `inputs` are uint8."""
    n, k = values.shape
    case = LinearCase(to_affine(make_linear_spec(k, n), 1.0, zero_point))
    case.block_weights = [AffineWeight(values.astype(np.int8), np.ones((n, 1), np.float32), None)]
    session = open_session(case)
    for rows in inputs:
        centered = rows.astype(np.int64) - zero_point
        actual = run(session, {"x": centered.astype(np.float32)})
        np.testing.assert_array_equal(actual, (centered @ values.T).astype(np.float32))


@pytest.mark.parametrize("zero_point", [0, 1, 128, 200, 255])
@pytest.mark.parametrize("feature_count", [2, 4, 16, 32])
def test_sums_are_exact_on_both_sides_of_every_16_bit_limit(zero_point, feature_count):
    """Parallel operands attain the Cauchy-Schwarz bound, in a pair, a quad, a half or a block."""
    features = {2: [0, 1], 4: [0, 1, 16, 17], 16: np.arange(32).reshape(8, 4)[:, :2].ravel()}
    mask = np.isin(np.arange(32), features.get(feature_count, np.arange(32)))
    inputs = [np.where(mask, level, zero_point)[None] for level in range(256)]
    for magnitude in -128, -65, 9, 33, 127:
        assert_sums_are_exact(np.tile(mask * magnitude, (3, 1)), inputs, zero_point)
    # Without a zero point, weights of the other sign do not count towards a limit.
    for magnitude in () if zero_point else (-100, 100):
        values = np.where(mask, magnitude, -magnitude // 2 * (np.arange(32) % 5 == 2))
        assert_sums_are_exact(np.tile(values, (3, 1)), inputs, zero_point)


@pytest.mark.parametrize("seed", range(4))
def test_sums_are_exact_where_block_magnitudes_vary(seed):
    rng, zero_point = np.random.default_rng(seed), [0, 0, 90, 250][seed]

    def make_blocks(row_count, tile_rows):
        """Of one sign per block, so that the sums are large."""
        peaks = rng.choice([-400, -60, -8, 8, 30, 60, 120, 400], (-(-row_count // tile_rows), 11))
        by_element = peaks.repeat(tile_rows, 0).repeat(32, 1)[:row_count, :330]
        return (by_element * rng.random(by_element.shape) ** 2).round().astype(np.int64)

    row_counts = 1, 2, 4, 6, 8, 40, STRIP_ROW_COUNT
    inputs = [np.clip(make_blocks(m, 3) + zero_point, 0, 255) for m in row_counts]
    assert_sums_are_exact(np.clip(make_blocks(70, 16), -128, 127), inputs, zero_point)


def test_sums_are_exact_at_the_largest_k():
    values = np.repeat([[-128], [127]], MAX_AFFINE_K, 1)
    assert_sums_are_exact(values, [np.full((1, MAX_AFFINE_K), 255)], 0)


@pytest.mark.parametrize("quantization", INPUT_QUANTIZATIONS)
@pytest.mark.parametrize(
    ("channels", "window", "options"),
    [
        (64, make_square_window(3), {}),
        (38, make_square_window(3, 2, dilation=2), {}),
        (32, make_square_window(1, 2), {}),
        (3, make_square_window(7, 2), {"input_layout": ImageLayout.CHANNELS_FIRST}),
        (20, make_square_window(5)[:1], {}),
    ],
)
def test_conv_matches_reference(quantization, channels, window, options):
    for zero_points in "none", "u8":
        spec = make_conv_spec(channels, 35, window, "add.column.f32,relu", **options)
        case = ConvCase(to_affine(spec, *quantization, zero_points=zero_points))
        session = open_session(case, threads=2)
        for batch, sizes in (1, (1, 1)), (2, (7, 10)):
            assert_matches(case, session, case.make_feed(batch, *sizes[: len(window)]))


@pytest.mark.parametrize("pad", [0, 1])
def test_strided_pointwise_conv_with_many_pixels_matches_reference(pad):
    spec = make_conv_spec(40, 48, make_square_window(1, 2, pad=pad), "add.tensor.f32")
    case = ConvCase(to_affine(spec, 0.06, 131))
    assert_matches(case, open_session(case, threads=2), case.make_feed(2, 6, STRIP_ROW_COUNT // 2))


def assert_conv_sums_are_exact(values, image, zero_point, dilation=1):
    """`values` are [N, 3, 3, channels] and `image` is uint8. The sums round once, as in Linear."""
    n, channels = len(values), image.shape[-1]
    spec = make_conv_spec(channels, n, make_square_window(3, dilation=dilation))
    case = ConvCase(to_affine(spec, 1.0, zero_point))
    weight = AffineWeight(values.reshape(n, -1).astype(np.int8), np.ones((n, 1), np.float32), None)
    case.affine_weight = weight
    centered, size = image.astype(np.int64) - zero_point, 2 * dilation + 1
    padded = np.pad(centered, [(0, 0), *[(dilation, dilation)] * 2, (0, 0)])
    windows = sliding_window_view(padded, (size, size), (1, 2))[..., ::dilation, ::dilation]
    expected = np.tensordot(windows.astype(np.float64), values, [(4, 5, 3), (1, 2, 3)])
    actual = run(open_session(case, threads=2), {"x": centered.astype(np.float32)})
    np.testing.assert_array_equal(actual, expected.astype(np.float32))


@pytest.mark.parametrize(
    ("channels", "n", "shape", "dilation"),
    [(64, 64, (1, 24, 24), 1), (75, 83, (2, 15, 16), 2), (192, 192, (3, 2, 8), 1)],
)
@pytest.mark.parametrize("zero_point", [0, 200])
def test_winograd_sums_are_exact_on_extreme_operands(channels, n, shape, dilation, zero_point):
    rng = np.random.default_rng(channels)
    values = rng.choice([-128, 127], (n, 3, 3, channels))
    assert_conv_sums_are_exact(
        values, rng.choice([0, 255], (*shape, channels)), zero_point, dilation
    )


@pytest.mark.parametrize(("channels", "weight"), [(114, -128), (115, -128), (115, 127), (116, 127)])
def test_winograd_sums_are_exact_on_both_sides_of_the_26_bit_limit(channels, weight):
    image = np.full((1, 16, 16, channels), 255)
    assert_conv_sums_are_exact(np.full((64, 3, 3, channels), weight), image, 0)


@pytest.mark.parametrize("quantization", INPUT_QUANTIZATIONS)
@pytest.mark.parametrize("epilogue", ["add.column.f32,add.tensor.f32,relu", "add.column.f32,silu"])
def test_winograd_matches_reference(quantization, epilogue):
    spec = make_conv_spec(64, 96, make_square_window(3), epilogue)
    case = ConvCase(to_affine(spec, *quantization))
    assert_matches(case, open_session(case, threads=2), case.make_feed(1, 15, 16))


@pytest.mark.parametrize("channels", [32, 37])
@pytest.mark.parametrize(
    "ops",
    [
        "quantize,add.column.f32,add.tensor.f32,quantize",
        "quantize,add.tensor.f32",
        "quantize,quantize",
        "quantize,add.tensor.f16,quantize",
        "quantize,add.tensor.f32,relu",
    ],
)
def test_sums_between_roundings_match_reference(channels, ops):
    epilogue = parse_epilogue(ops, [2.0**-5, 90, 2.0**-3, 7][: 2 * ops.count("quantize")])
    case = PointwiseCase(Pointwise(channels, ElementType.F32, ElementType.F32, epilogue=epilogue))
    assert_matches(case, open_session(case), case.make_feed(2, 3, 5))


def test_quantize_op_rounds_ties_to_even_and_saturates():
    scale = np.float32(0.3)
    epilogue = parse_epilogue("quantize", [float(scale), 100])
    case = PointwiseCase(Pointwise(8, ElementType.F32, ElementType.F32, epilogue=epilogue))
    x = (np.arange(-400, 400, dtype=np.float32) / 2 * scale).reshape(1, -1, 8)
    expected = round_to_uint8(x, scale, 100).astype(np.float32)
    np.testing.assert_array_equal(run(open_session(case), {"x": x}), expected)
