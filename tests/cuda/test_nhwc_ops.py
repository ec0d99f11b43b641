"""Pool, Resize, Pointwise, Col2Im and GroupNorm on NHWC tensors, element by element."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import GATHER_KERNEL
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
from tests.cuda import jobs
from tests.cuda.harness import FLOAT32_TOLERANCE, assert_no_spills_or_warnings
from tests.support.conv import (
    COL2IM_SPECS,
    Col2ImCase,
    PointwiseCase,
    PoolCase,
    ResizeCase,
    make_square_window,
)
from tests.support.group_norm import GroupNormCase, make_extreme_feeds, make_group_norm_spec

F32, F16, BF16 = ElementType.F32, ElementType.F16, ElementType.BF16
GROUP_NORM_KERNELS = ["onnxopt_group_moments", "onnxopt_group_merge", "onnxopt_group_norm"]
NCHW, NHWC = ImageLayout.CHANNELS_FIRST, ImageLayout.CHANNELS_LAST


@pytest.fixture
def check_case(gpu_for):
    """These kernels are the same on every GPU. sm_90 also covers PDL."""
    gpu = gpu_for("sm_90", allow_other_arch=True)

    def check(case, feeds, kernels):
        plan = make_plan(case.spec, get_gpu_spec(gpu.arch))
        assert_no_spills_or_warnings(gpu.compile(plan))
        gpu.install(plan)
        gpu.check(case, feeds, FLOAT32_TOLERANCE)
        gpu.assert_launched(kernels)

    return check


def inject_non_finite(feed):
    x = feed["x"]
    x.flat[[0, x.size // 3, x.size // 2, x.size - 1]] = np.nan, -np.inf, np.inf, np.nan
    return feed


@pytest.mark.parametrize(
    "spec",
    [
        Pool(PoolKind.MAX, 24, make_square_window(3, 2), F16, F16, ceil_mode=True),
        Pool(
            PoolKind.AVERAGE, 5, (WindowAxis(4, 3), WindowAxis(5, 2)), BF16, F32, Padding.SAME_LOWER
        ),
        Pool(
            PoolKind.PADDED_AVERAGE,
            12,
            (WindowAxis(3, 2, 1, 0, 1), WindowAxis(4, 3, 1, 2, 1)),
            F32,
            F16,
            ceil_mode=True,
        ),
    ],
    ids=lambda spec: spec.kind,
)
def test_pool_windows(check_case, spec):
    case = PoolCase(spec)
    feeds = [
        case.make_feed(1, 2, 1),
        case.make_feed(3, 11, 12),
        inject_non_finite(case.make_feed(2, 8, 9)),
    ]
    feeds[1]["x"] = -abs(feeds[1]["x"])  # less than zero padding would be
    check_case(case, feeds, ["onnxopt_pool"] * 3)


@pytest.mark.parametrize(
    "spec",
    [
        Pool(PoolKind.GLOBAL_AVERAGE, 40, make_square_window(1), F16, F16),
        Pool(PoolKind.GLOBAL_MAX, 11, make_square_window(1), F32, BF16),
    ],
    ids=lambda spec: spec.kind,
)
def test_global_pool_small_and_large_inputs(check_case, spec):
    case = PoolCase(spec)
    feeds = [
        case.make_feed(1, 1, 1),
        inject_non_finite(case.make_feed(3, 7, 7)),
        inject_non_finite(case.make_feed(2, 37, 41)),
    ]
    for feed in feeds:
        feed["x"] -= 8
    stages = ["", "", "_to_parts", "_from_parts"]
    check_case(case, feeds, [f"onnxopt_global_pool{stage}" for stage in stages])


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        (Resize(Sampling.NEAREST, 16, F16, F16), (82, 7)),
        (Resize(Sampling.LINEAR, 3, F32, F32, uses_scales=True), (2, 3)),
        (Resize(Sampling.LINEAR_CORNERS, 12, BF16, F32), (9, 1)),
    ],
)
def test_resize_sampling_modes(check_case, spec, sizes):
    case = ResizeCase(spec, sizes=sizes)
    feeds = [case.make_feed(1, 1, 1), case.make_feed(3, 2, 5), case.make_feed(2, 14, 11)]
    check_case(case, feeds, ["onnxopt_resize"] * 3)


@pytest.mark.parametrize(
    "spec",
    [
        Pointwise(37, F32, F16, NCHW, NHWC, parse_epilogue("mul.column.f32,add.tensor.bf16", [])),
        Pointwise(40, F16, F32, NHWC, NCHW, parse_epilogue("clip", [-1, 0.5])),
    ],
    ids=["to channels-last", "to channels-first"],
)
def test_pointwise_transposes_layout(check_case, spec):
    case = PointwiseCase(spec)
    feeds = [case.make_feed(1), case.make_feed(3, 7), inject_non_finite(case.make_feed(2, 9, 13))]
    check_case(case, feeds, ["onnxopt_pointwise"] * 3)


def test_pointwise_broadcasts_per_image_and_per_pixel_scales_without_copy(check_case):
    case = PointwiseCase(Pointwise(24, F16, F16, epilogue=parse_epilogue("mul.tensor.f16", [])))
    in_place = [(3, 5, 7, 24), (3, 1, 1, 24), (5, 7, 24), (5, 1, 24), (24,)]
    expanded = [(3, 1, 7, 24), (3, 5, 7, 1)]
    feeds = [case.make_feed(3, 5, 7, operand_shape=shape) for shape in in_place + expanded]
    kernel = ["onnxopt_pointwise"]
    check_case(case, feeds, kernel * len(in_place) + [GATHER_KERNEL, *kernel] * len(expanded))


@pytest.mark.parametrize(
    "case",
    [
        PoolCase(Pool(PoolKind.MAX, 24, make_square_window(3, 2), F16, F16, ceil_mode=True)),
        PointwiseCase(Pointwise(24, F16, F16, epilogue=parse_epilogue("mul.tensor.f16", []))),
    ],
    ids=["pool", "pointwise"],
)
def test_pool_and_pointwise_misaligned_tensors_keep_guard_bands(gpu_for, case):
    gpu, feed = gpu_for("sm_90", allow_other_arch=True), case.make_feed(2, 5, 6)
    gpu.install(make_plan(case.spec, get_gpu_spec(gpu.arch)))
    expected = case.compute_expected(feed).astype(np.float16)
    guarded = gpu.call(jobs.run_with_guard_bands, case.make_model(), feed, expected, 3)
    np.testing.assert_array_equal(guarded, np.pad(expected.ravel(), 3, constant_values=7))


@pytest.mark.parametrize("spec", COL2IM_SPECS, ids=lambda spec: spec.signature)
def test_col2im_windows_and_dtypes(check_case, spec):
    case, shapes = Col2ImCase(spec), [(1, 1, 1), (3, 4, 7)]
    feeds = [case.make_feed(batch, *sizes[-len(spec.window) :]) for batch, *sizes in shapes]
    check_case(case, [feeds[0], inject_non_finite(feeds[1])], ["onnxopt_col2im"] * 2)


def test_group_norm_in_float16(check_case):
    """Its groups of 10 channels straddle vectors, as in Stable Diffusion."""
    case = GroupNormCase(make_group_norm_spec(40, 4, "silu,add.tensor.f16", "f16", addend="f16"))
    feeds = [case.make_feed(2), case.make_feed(3, 7, addend_rows=1), case.make_feed(2, 23, 25)]
    check_case(case, feeds, GROUP_NORM_KERNELS * 3)


@pytest.mark.parametrize(
    "spec",
    [make_group_norm_spec(9, 3, addend="f32"), make_group_norm_spec(264, 1)],
    ids=["odd", "wide"],
)
def test_group_norm_stays_accurate_on_extreme_values(check_case, spec):
    case = GroupNormCase(spec)
    check_case(case, make_extreme_feeds(case, 2, 6000 // spec.channels), GROUP_NORM_KERNELS * 3)
