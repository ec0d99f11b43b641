"""3x3 convolutions with stride 1, at sizes that select each Winograd tile and task partition."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxopt.custom_ops.schema import WindowAxis
from tests.cpu.harness import assert_matches, open_session, run
from tests.support.conv import ConvCase, make_conv_spec, make_square_window
from tests.support.linear import compute_relative_error

pytestmark = pytest.mark.usefixtures("isa")

BIAS_RESIDUAL_RELU = "add.column.f32,add.tensor.f32,relu"
SMALL_TILES, LARGE_TILES, MANY_BLOCKS = (1, 6, 6), (1, 15, 16), (3, 37, 34)


def check_conv(spec, *shapes):
    case = ConvCase(spec)
    session = open_session(case, threads=2)
    for shape in shapes:
        assert_matches(case, session, case.make_feed(*shape))


@pytest.mark.parametrize("epilogue", ["", BIAS_RESIDUAL_RELU, "add.column.f32,silu,add.tensor.f32"])
def test_winograd_partial_tiles(epilogue):
    sizes = [(1, 13 + i, 16 - i) for i in range(4)]
    check_conv(
        make_conv_spec(48, 48, make_square_window(3), epilogue),
        SMALL_TILES,
        (1, 7, 7),
        (1, 2, 23),
        *sizes,
    )


@pytest.mark.parametrize(("in_channels", "out_channels"), [(16, 16), (21, 3), (40, 100), (67, 41)])
def test_winograd_channel_counts(in_channels, out_channels):
    check_conv(
        make_conv_spec(in_channels, out_channels, make_square_window(3), BIAS_RESIDUAL_RELU),
        SMALL_TILES,
        LARGE_TILES,
        MANY_BLOCKS,
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_winograd_16_bit_dtypes(dtype):
    check_conv(
        make_conv_spec(32, 48, make_square_window(3), f"add.column.{dtype},relu", dtype=dtype),
        LARGE_TILES,
    )


@pytest.mark.parametrize("epilogue", [BIAS_RESIDUAL_RELU, "tanh,add.tensor.f32"])
@pytest.mark.parametrize(
    "window",
    [
        make_square_window(3, pad=0),
        make_square_window(3, 1, 2),
        (WindowAxis(3, 1, 3, 0, 5), WindowAxis(3, 1, 1, 4, 0)),
    ],
)
def test_winograd_padding_and_dilation(window, epilogue):
    check_conv(make_conv_spec(32, 32, window, epilogue), (2, 17, 23))


@pytest.mark.parametrize(("groups", "in_channels", "out_channels"), [(5, 16, 16), (3, 20, 32)])
def test_winograd_groups(groups, in_channels, out_channels):
    spec = make_conv_spec(
        groups * in_channels,
        groups * out_channels,
        make_square_window(3),
        BIAS_RESIDUAL_RELU,
        groups=groups,
    )
    check_conv(spec, LARGE_TILES)


@pytest.mark.parametrize("shape", [SMALL_TILES, LARGE_TILES])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_winograd_confines_non_finite_values_to_their_windows(shape, value):
    case = ConvCase(make_conv_spec(48, 48, make_square_window(3), "relu"))
    session = open_session(case)
    for index in [(0, 0, 0, 0), (0, 3, 4, 20), (0, -1, -1, -1)]:
        feed = case.make_feed(*shape)
        feed["x"][index] = value
        assert_matches(case, session, feed)


def test_winograd_output_is_finite_when_transform_overflows():
    case = ConvCase(make_conv_spec(32, 32, make_square_window(3)))
    feed = {"x": case.make_feed(*LARGE_TILES)["x"] * np.float32(3e37)}
    assert compute_relative_error(run(open_session(case), feed), case.compute_expected(feed)) < 1e-6


def test_winograd_error_is_far_below_default_tolerance():
    case = ConvCase(make_conv_spec(256, 32, make_square_window(3)))
    feed = {"x": np.maximum(case.make_feed(*LARGE_TILES)["x"], 0)}
    assert compute_relative_error(run(open_session(case), feed), case.compute_expected(feed)) < 3e-6


def test_winograd_is_bitwise_independent_of_threads_and_concurrent_first_runs():
    case = ConvCase(make_conv_spec(48, 48, make_square_window(3), BIAS_RESIDUAL_RELU))
    feeds = [case.make_feed(*shape) for shape in [LARGE_TILES, SMALL_TILES, MANY_BLOCKS] * 2]
    single_threaded, multi_threaded = open_session(case), open_session(case, threads=3)
    with ThreadPoolExecutor(len(feeds)) as pool:
        results = list(pool.map(lambda feed: run(multi_threaded, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, run(single_threaded, feed))
