"""Conv's results, element by element, and how its kernels are chosen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import ALL_SIZES
from onnxopt.custom_ops.cuda.planning.planners import conv
from onnxopt.custom_ops.schema import ElementType, ImageLayout, WindowAxis
from tests.cuda import jobs
from tests.cuda.conv_builds import (
    ASYMMETRIC_WINDOW,
    BUILDS,
    NCHW_INPUT,
    RESIDUAL,
    STEM,
    with_input_type,
)
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    TENSOR_CORE_TOLERANCE,
    assert_matches,
    assert_no_spills_or_warnings,
    emulator_only,
    round_to_operand_type,
)
from tests.support.conv import ConvCase, make_conv_spec, make_square_window


def prepare_case(gpu_for, build, name):
    """Returns the GPU, a case and its feeds, with operands that the variant multiplies exactly."""
    gpu, case = gpu_for(build.arch), ConvCase(build.spec)
    build.install(gpu, name)
    feeds = [case.make_feed(*shape) for shape in build.input_shapes]
    if not name.endswith("exact"):
        case.weight = round_to_operand_type(case.weight, build.spec.weight_type)
        for feed in feeds:
            feed["x"] = round_to_operand_type(feed["x"], build.spec.weight_type)
    return gpu, case, feeds


@pytest.mark.parametrize(
    ("key", "name"), [(key, name) for key, build in BUILDS.items() for name in build.variant_names]
)
def test_conv_loaders_on_small_and_partial_tiles(gpu_for, key, name):
    build = BUILDS[key]
    gpu, case, feeds = prepare_case(gpu_for, build, name)
    gpu.check(case, feeds, FLOAT32_TOLERANCE if name.endswith("exact") else TENSOR_CORE_TOLERANCE)
    helpers = [f"onnxopt_{build.helper_kernel}"] if build.helper_kernel else []
    gpu.assert_launched([*helpers, f"onnxopt_conv_{name}"] * len(feeds))


@pytest.mark.sanitize
@pytest.mark.parametrize("key", ["hopper", "ampere", "stem", "transformer_patches"])
def test_conv_confines_non_finite_values_to_their_windows(gpu_for, key):
    gpu, case, feeds = prepare_case(gpu_for, BUILDS[key], BUILDS[key].variant_names[0])
    x = feeds[-1]["x"]
    x.flat[[0, x.size // 2 + 15, x.size - 1]] = np.nan, np.inf, -np.inf
    gpu.check(case, feeds[-1:])


@pytest.mark.parametrize(
    ("key", "name"),
    [(key, name) for key, b in BUILDS.items() if b.spec.groups > 1 for name in b.variant_names],
)
def test_conv_confines_non_finite_values_to_their_groups(gpu_for, key, name):
    gpu, case, feeds = prepare_case(gpu_for, BUILDS[key], name)
    x = feeds[-1]["x"]
    x.flat[[0, x.size // 2 + 15, x.size - 1]] = np.nan, np.inf, -np.inf
    gpu.check(case, feeds[-1:])


@pytest.mark.parametrize("key", ["hopper", "ampere", "stem", "transformer_patches"])
def test_conv_cuda_graph_replay_and_misaligned_tensors(gpu_for, key):
    build = BUILDS[key]
    gpu, case, _ = prepare_case(gpu_for, build, build.variant_names[0])
    feeds = [case.make_feed(*build.input_shapes[-1]) for _ in range(4)]
    output_template = case.compute_expected(feeds[0]).astype(np.float16)
    results = gpu.call(
        jobs.run_with_io_binding, case.make_model(), feeds, output_template, enable_cuda_graph=1
    )
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(case, feed, actual)
    guarded = gpu.call(jobs.run_with_guard_bands, case.make_model(), feeds[0], output_template, 3)
    np.testing.assert_array_equal(guarded, np.pad(results[0].ravel(), 3, constant_values=7))


@pytest.mark.parametrize(
    ("arch", "spec", "input_shapes"),
    [
        (
            "sm_90",
            make_conv_spec(24, 24, make_square_window(3), RESIDUAL, dtype="f16", groups=24),
            [(1, 1, 1), (3, 9, 14)],
        ),
        (
            "sm_80",
            make_conv_spec(
                7, 7, make_square_window(5, 2), "add.column.f32", groups=7, **NCHW_INPUT
            ),
            [(2, 11, 19)],
        ),
        (
            "sm_80",
            with_input_type(make_conv_spec(6, 6, ASYMMETRIC_WINDOW, groups=6), "bf16"),
            [(2, 8, 13)],
        ),
    ],
)
def test_conv_depthwise(gpu_for, arch, spec, input_shapes):
    gpu, case = gpu_for(arch), ConvCase(spec)
    gpu_spec = get_gpu_spec(gpu.arch)
    fatbin = gpu.compile(make_plan(spec, gpu_spec))
    assert_no_spills_or_warnings(fatbin)
    feeds = [case.make_feed(*shape) for shape in input_shapes]
    feeds[-1]["x"].flat[[5, 500]] = np.nan, np.inf
    helpers = ["onnxopt_convert"] * (spec.input_layout is ImageLayout.CHANNELS_FIRST)
    for config in conv.list_candidates(spec, gpu_spec):
        gpu.install(conv.make_plan(spec, gpu_spec, {ALL_SIZES: config.name}), fatbin)
        gpu.check(case, feeds, FLOAT32_TOLERANCE)
        gpu.assert_launched([*helpers, f"onnxopt_conv_{config.name}"] * len(feeds))


def check_cp_async_loader_after_padding(gpu_for):
    """GPUs after sm_90 run this loader with PDL, here after the kernel that pads its input."""
    build = BUILDS["ampere_asymmetric_groups"]
    gpu, case = gpu_for("sm_90"), ConvCase(build.spec)
    build.install(gpu, "mma_16x32_split4_exact")
    gpu.check(case, [case.make_feed(2, 9, 8)], FLOAT32_TOLERANCE)
    return gpu


def test_conv_cp_async_loader_waits_for_previous_kernel(gpu_for):
    check_cp_async_loader_after_padding(gpu_for)


@emulator_only
def test_conv_cp_async_loader_is_launched_with_pdl(gpu_for):
    gpu = check_cp_async_loader_after_padding(gpu_for)
    assert [launch.dependent for launch in gpu.read_launches()] == [True, True]


def get_routed_kernel(plan, pixels):
    return [route for route in plan.routes if route.first_size <= pixels][-1].kernel.name


def test_conv_plan_for_resnet_has_no_helper_kernels_and_splits_k_in_last_stage():
    gpu_spec = get_gpu_spec("sm_90")
    last_stage = make_plan(
        make_conv_spec(512, 512, make_square_window(3), RESIDUAL, dtype="f16"), gpu_spec
    )
    assert VARIANTS[get_routed_kernel(last_stage, 49)].split_k >= 4
    assert VARIANTS[get_routed_kernel(last_stage, 49 * 256)].split_k == 1
    assert (
        not last_stage.helper_kernels
        and not make_plan(with_input_type(STEM, "f32"), gpu_spec).helper_kernels
    )


axes = st.builds(WindowAxis, *[st.integers(1, 12)] * 3, *[st.integers(0, 200)] * 2)


@given(
    st.tuples(*[st.integers(1, 70)] * 3),
    st.lists(axes, min_size=1, max_size=2),
    st.sampled_from(ElementType),
    st.sampled_from(["sm_80", "sm_89", "sm_90"]),
)
def test_conv_plan_column_bands_cover_their_groups(sizes, window, dtype, arch):
    groups, in_channels, out_channels = sizes
    spec = make_conv_spec(
        groups * in_channels, groups * out_channels, tuple(window), dtype=dtype, groups=groups
    )
    plan = make_plan(spec, get_gpu_spec(arch))
    assert plan.routes[0].first_size == 1
    if band := plan.settings.get("band"):
        vector_size = 16 // dtype.size
        for column in range(spec.out_channels):
            first_channel = (
                column // band * band // out_channels * in_channels // vector_size * vector_size
            )
            assert (column // out_channels + 1) * in_channels <= first_channel + plan.settings[
                "tap_features"
            ]
        widths = [
            route.kernel.settings["cluster_columns"] for route in plan.routes + plan.routes_3xtf32
        ]
        assert groups == 1 or all(band % width == 0 for width in widths)
