"""Conv's algorithms at their tile boundaries, and on random geometries."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import ImageLayout, Padding, WindowAxis
from tests.cpu.harness import assert_matches, open_session
from tests.support.conv import ConvCase, make_conv_spec, make_square_window

pytestmark = pytest.mark.usefixtures("isa")

BIAS_RESIDUAL_RELU = "add.column.f32,add.tensor.f32,relu"
NCHW = ImageLayout.CHANNELS_FIRST


def check_conv(spec, *shapes, threads=1, **options):
    case = ConvCase(spec)
    session = open_session(case, threads)
    for shape in shapes:
        assert_matches(case, session, case.make_feed(*shape, **options))


@pytest.mark.parametrize("out_channels", [1, 8, 16, 24, 49])
def test_conv_strided_windows_overlap_padding(out_channels):
    check_conv(
        make_conv_spec(24, out_channels, make_square_window(3, 2), BIAS_RESIDUAL_RELU),
        (1, 1, 1),
        (2, 7, 9),
        (1, 2, 30),
    )


@pytest.mark.parametrize(
    ("channels", "window", "shape"),
    [
        (3, make_square_window(7, 2), (2, 19, 22)),  # ResNet stem
        (3, make_square_window(16, 16, pad=0), (1, 32, 48)),  # patch embedding
        (80, (WindowAxis(3, 1, 1, 1, 1),), (2, 301)),  # 1-D audio
    ],
)
def test_conv_reads_nchw_input(channels, window, shape):
    check_conv(
        make_conv_spec(channels, 32, window, "add.column.f32,gelu", input_layout=NCHW), shape
    )


@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (1100, make_square_window(2, pad=1)),
        (400, make_square_window(3, 2)),
        (400, make_square_window(3, 2, pad=0)),
        (25, make_square_window(7)),
    ],
)
def test_conv_splits_large_k_within_or_between_taps(channels, window):
    check_conv(make_conv_spec(channels, 20, window, BIAS_RESIDUAL_RELU), (1, 5, 4), threads=2)


@pytest.mark.parametrize("channels", [3, 16, 40])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (7, 2)])
def test_conv_depthwise(channels, size, stride):
    for epilogue, parameters in [
        ("add.column.f32,clip", (0, 1)),
        (BIAS_RESIDUAL_RELU + ",hard_swish", ()),
    ]:
        spec = make_conv_spec(
            channels,
            channels,
            make_square_window(size, stride),
            epilogue,
            parameters,
            groups=channels,
        )
        check_conv(spec, (1, 1, 1), (2, 7, 7), (1, 3, 15), (1, 2, 270))


@pytest.mark.parametrize(
    ("groups", "in_channels", "out_channels"),
    [
        (3, 2, 2),
        (9, 4, 4),
        (3, 8, 8),
        (2, 16, 16),
        (4, 3, 3),
        (5, 1, 2),
        (9, 5, 4),
        (20, 2, 1),
        (2, 7, 7),
        (2, 5, 32),
        (2, 9, 24),
        (3, 8, 72),
        (2, 130, 16),
    ],
)
def test_conv_groups_are_independent(groups, in_channels, out_channels):
    case = ConvCase(
        make_conv_spec(
            groups * in_channels,
            groups * out_channels,
            make_square_window(3),
            BIAS_RESIDUAL_RELU,
            groups=groups,
        )
    )
    session, feed = open_session(case), case.make_feed(2, 6, 9)
    assert_matches(case, session, feed)
    feed["x"][0, 2, 3, in_channels] = np.nan
    assert_matches(case, session, feed)


@pytest.mark.parametrize("operand_shape", [(2, 1, 1, 24), (24,), (4, 5, 1), (1, 4, 1, 24), ()])
@pytest.mark.parametrize("groups", [1, 2, 24])
def test_conv_broadcasts_epilogue_operands(operand_shape, groups):
    spec = make_conv_spec(
        24, 24, make_square_window(3), "add.tensor.f32,mul.tensor.f16", groups=groups
    )
    check_conv(spec, (2, 4, 5), operand_shape=operand_shape)


def make_random_axis(rng):
    size, stride, dilation = map(int, rng.choice([1, 1, 2, 3, 3, 5], 3))
    return WindowAxis(size, stride, dilation, *map(int, rng.integers(0, 7, 2)))


@pytest.mark.parametrize("seed", range(4))
def test_conv_random_geometries_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        groups = int(rng.choice([1, 1, 2, 19]))
        in_channels, out_channels = map(int, rng.choice([1, 2, 4, 7, 16, 27], 2))
        out_channels = in_channels if rng.random() < 0.5 else out_channels
        window = tuple(make_random_axis(rng) for _ in range(rng.integers(1, 3)))
        dtype, output = map(str, rng.choice(["f32", "f32", "f16", "bf16"], 2))
        epilogues = ["", f"add.column.{dtype},relu", f"add.column.f32,silu,add.tensor.{output}"]
        spec = make_conv_spec(
            groups * in_channels,
            groups * out_channels,
            window,
            str(rng.choice(epilogues)),
            dtype=dtype,
            output=output,
            groups=groups,
            padding=Padding(rng.choice(list(Padding))),
            input_layout=ImageLayout(rng.choice(list(ImageLayout))),
        )
        sizes = [
            max(1, a.dilated_size - a.pad_before - a.pad_after) + rng.integers(12) for a in window
        ]
        check_conv(spec, (rng.integers(1, 4), *sizes), threads=2)
