"""Pool, Resize, Pointwise and Col2Im on NHWC tensors, on every ISA."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import (
    ElementType,
    ImageLayout,
    Padding,
    Pointwise,
    Pool,
    PoolKind,
    Resize,
    Sampling,
    WindowAxis,
    parse_epilogue,
)
from tests.cpu.harness import assert_matches, open_session
from tests.support.conv import (
    COL2IM_SPECS,
    Col2ImCase,
    PointwiseCase,
    PoolCase,
    ResizeCase,
    make_col2im_spec,
    make_square_window,
)

pytestmark = pytest.mark.usefixtures("isa")

F32, F16, BF16 = ElementType.F32, ElementType.F16, ElementType.BF16
DTYPE_PAIRS = [(F32, F32), (F16, F32), (F32, BF16), (F16, F16)]
NCHW, NHWC = ImageLayout.CHANNELS_FIRST, ImageLayout.CHANNELS_LAST


def check_shapes(case, *shapes, **options):
    session = open_session(case, threads=2)
    for shape in shapes:
        assert_matches(case, session, case.make_feed(*shape, **options))


@pytest.mark.parametrize("kind", [PoolKind.MAX, PoolKind.AVERAGE, PoolKind.PADDED_AVERAGE])
def test_pool_random_windows(kind):
    rng = np.random.default_rng(0)
    for trial in range(24):
        sizes = rng.integers(1, 6, 1 + (trial % 3 > 0)).tolist()
        window = tuple(
            WindowAxis(n, int(rng.integers(1, 4)), 1, *rng.integers(0, n, 2).tolist())
            for n in sizes
        )
        padding = Padding(rng.choice([Padding.EXPLICIT, *Padding]))
        channels, ceil_mode = int(rng.choice([1, 5, 16, 40])), bool(rng.integers(2))
        spec = Pool(
            kind,
            channels,
            window,
            *DTYPE_PAIRS[trial % 4],
            padding,
            ceil_mode and padding is Padding.EXPLICIT,
        )
        check_shapes(
            PoolCase(spec), (2, *[n + rng.integers(18) for n in sizes]), (1, *sizes[:-1], 300)
        )


@pytest.mark.parametrize("kind", [PoolKind.GLOBAL_MAX, PoolKind.GLOBAL_AVERAGE])
@pytest.mark.parametrize(
    ("channels", "types"), list(zip([300, 3, 16, 21], DTYPE_PAIRS, strict=True))
)
def test_global_pool_sizes_and_dtypes(kind, channels, types):
    check_shapes(
        PoolCase(Pool(kind, channels, make_square_window(1), *types)),
        (1, 1, 1),
        (3, 7, 7),
        (2, 65, 67),
    )


@pytest.mark.parametrize("kind", PoolKind)
def test_pool_propagates_non_finite_values(kind):
    case = PoolCase(Pool(kind, 50, make_square_window(3, 2), F32, F32))
    feed = case.make_feed(3, 7, 7)
    for image, value in zip(feed["x"], [np.nan, np.inf, -np.inf], strict=True):
        np.fill_diagonal(image.reshape(49, 50), value)  # every position, each in its own channel
        image[..., -1] = value
    assert_matches(case, open_session(case), feed)


@pytest.mark.parametrize("sampling", Sampling)
@pytest.mark.parametrize(("channels", "types"), list(zip([40, 3, 16, 1], DTYPE_PAIRS, strict=True)))
def test_resize_sampling_modes(sampling, channels, types):
    for sizes, uses_scales in [((2, 3), True), ((11, 4), False), ((1, 1), False)]:
        spec = Resize(sampling, channels, *types, uses_scales)
        check_shapes(ResizeCase(spec, sizes=sizes), (1, 1, 1), (2, 9, 14))


@pytest.mark.parametrize("layouts", [(NHWC, NHWC), (NCHW, NHWC), (NHWC, NCHW)])
@pytest.mark.parametrize("epilogue", ["", "mul.column.f32,add.tensor.f16,relu"])
@pytest.mark.parametrize("types", DTYPE_PAIRS)
def test_pointwise_transposes_and_casts(layouts, epilogue, types):
    for channels in [3, 32, 75]:
        spec = Pointwise(channels, *types, *layouts, parse_epilogue(epilogue, []))
        check_shapes(PointwiseCase(spec), (1, 1), (2, 7, 7), (2, 17, 31))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("channels", [24, 4100])
def test_pointwise_applies_per_image_channel_scales(batch, channels):
    case = PointwiseCase(
        Pointwise(channels, F32, F32, epilogue=parse_epilogue("mul.tensor.f32", []))
    )
    check_shapes(case, (batch, 3, 5), operand_shape=(batch, 1, 1, channels))


@pytest.mark.parametrize("spec", COL2IM_SPECS, ids=lambda spec: spec.signature)
def test_col2im_windows_and_dtypes(spec):
    shapes = [(1, 1, 1), (3, 2, 150), (0, 2, 2)]
    check_shapes(Col2ImCase(spec), *((n, *sizes[-len(spec.window) :]) for n, *sizes in shapes))


def test_col2im_splits_wide_rows_and_accepts_an_empty_input():
    check_shapes(Col2ImCase(make_col2im_spec(4100, "4.2.1.0.1", "add.column.f32")), (2, 3), (2, 0))


def test_col2im_rejects_a_crop_of_the_whole_output():
    case = Col2ImCase(make_col2im_spec(4, "4.2.1.2.2"))
    with pytest.raises(Exception, match="gives output size 0"):
        check_shapes(case, (1, 1))
