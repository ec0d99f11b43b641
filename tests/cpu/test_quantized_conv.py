"""Conv quantized to int16 and int8, with each of its algorithms."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Format, ImageLayout, WindowAxis
from tests.cpu.harness import open_session, run
from tests.support.conv import ConvCase, make_conv_spec, make_square_window
from tests.support.linear import compute_relative_error

RELATIVE_ERRORS = {Format.INT16: 3e-4, Format.INT8: 1.8e-2}  # for normally distributed values

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("format", RELATIVE_ERRORS)]


def assert_close(case, feed):
    actual, expected = run(open_session(case, threads=2), feed), case.compute_expected(feed)
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < RELATIVE_ERRORS[case.spec.format]
    assert (
        abs(actual - expected).max() < 3 * RELATIVE_ERRORS[case.spec.format] * abs(expected).max()
    )


@pytest.mark.parametrize(
    ("channels", "window", "shape"),
    [
        (24, make_square_window(3, 2), (2, 9, 8)),
        (301, make_square_window(3, 2, pad=0), (1, 7, 7)),
        (67, make_square_window(1, 2), (2, 9, 8)),
        (67, (WindowAxis(1, 3, 1, 1, 0), WindowAxis(1, 2, 1, 0, 3)), (2, 9, 8)),
        (4200, (WindowAxis(2, 1, 3, 2, 1),), (1, 9)),
        (33, make_square_window(7), (1, 5, 6)),
        # Too few channels, so the weight is dequantized.
        (3, make_square_window(7, 2), (1, 12, 12)),
    ],
)
def test_quantized_conv_geometries(format, channels, window, shape):
    for layout in ImageLayout:
        epilogue = "add.column.f32,add.tensor.f32,relu"
        case = ConvCase(
            make_conv_spec(channels, 41, window, epilogue, format=format, input_layout=layout)
        )
        assert_close(case, case.make_feed(*shape))


@pytest.mark.parametrize("groups", [2, 32])
def test_quantized_conv_groups(format, groups):
    case = ConvCase(make_conv_spec(32, 32, make_square_window(3), groups=groups, format=format))
    assert_close(case, case.make_feed(1, 8, 8))


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "shape"),
    [(301, 200, (1, 6, 6)), (128, 136, (1, 16, 12)), (64, 64, (2, 40, 44)), (32, 32, (1, 16, 16))],
)
def test_quantized_winograd_applies_smoothing_scales(format, in_channels, out_channels, shape):
    channel_scales = np.float32(
        np.random.default_rng(0).permutation(np.logspace(-3, 3, in_channels))
    )
    spec = make_conv_spec(
        in_channels, out_channels, make_square_window(3), "add.column.f32", format=format
    )
    case = ConvCase(spec, activation_rms=channel_scales)
    case.weight /= np.tile(channel_scales, 9)[:, None]
    assert_close(case, {"x": case.make_feed(*shape)["x"] * channel_scales})


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantized_conv_confines_non_finite_values_to_their_windows(format, stride, value):
    case = ConvCase(make_conv_spec(160, 160, make_square_window(3, stride), format=format))
    feed = case.make_feed(1, 6, 6)
    feed["x"][0, 1, 2, 77] = value
    actual = run(open_session(case), feed)
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(case.compute_expected(feed)))
