"""GroupNorm's pattern variants and lookalikes, and the UNet blocks around it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.custom_ops.schema import GroupNorm
from tests.support.builder import Builder
from tests.support.diffusion import (
    CHANNELS,
    GROUPS,
    add_flattened_block,
    add_instance_norm,
    add_normalization,
    build_image_case,
    make_unet_case,
)
from tests.support.running import (
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

HEIGHT, WIDTH, GROUP_SIZE = 4, 6, CHANNELS // GROUPS
IMAGE_SHAPE = (-1, CHANNELS, HEIGHT, WIDTH)


def start_model(opset=17, dtype=np.float32):
    b = Builder(opset, dtype, sizes=[{"B": 2}, {"B": 1}])
    return b, b.conv(b.input("B", CHANNELS, HEIGHT, WIDTH), CHANNELS, CHANNELS)


def list_norms(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, GroupNorm)]


def reshape(b, x, *sizes):
    return b.op("Reshape", x, b.ints(*sizes))


def add_grouped_instance_norm(b, x):
    grouped = reshape(b, x, 0, GROUPS, -1)
    return b.op("InstanceNormalization", grouped, *b.norm_params(GROUPS))


def add_standard_op(b, x, parameter_count):
    return b.op("GroupNormalization", x, *b.norm_params(parameter_count), num_groups=GROUPS)


def add_decomposed(b, x, axes=(2, 3, 4), parameter_shape=(GROUPS, GROUP_SIZE, 1, 1)):
    normalized = add_normalization(b, reshape(b, x, -1, GROUPS, GROUP_SIZE, HEIGHT, WIDTH), *axes)
    return reshape(b, b.affine(normalized, *parameter_shape), *IMAGE_SHAPE)


def add_moment_difference(b, x, count=GROUP_SIZE * HEIGHT * WIDTH):
    grouped = reshape(b, x, 0, GROUPS, -1)
    mean, mean_square = (
        b.op("Div", b.op("ReduceSum", value, b.ints(-1)), float(count))
        for value in (grouped, b.op("Mul", grouped, grouped))
    )
    std = b.op("Sqrt", b.op("Add", b.op("Sub", mean_square, b.op("Mul", mean, mean)), 1e-3))
    return reshape(b, b.op("Div", b.op("Sub", grouped, mean), std), *IMAGE_SHAPE)


def add_channels_last(b, x, axes=(1, 2, 4)):
    """As Keras has it, with TensorFlow's distributed formula."""
    grouped = b.op("Transpose", x, perm=[0, 2, 3, 1])
    grouped = reshape(b, grouped, -1, HEIGHT, WIDTH, GROUPS, GROUP_SIZE)
    mean, (scale, bias) = b.mean(grouped, *axes), b.norm_params(1, 1, 1, GROUPS, GROUP_SIZE)
    variance = b.mean(b.op("Pow", b.op("Sub", grouped, mean), 2.0), *axes)
    factor = b.op("Mul", b.op("Reciprocal", b.op("Sqrt", b.op("Add", variance, 1e-3))), scale)
    y = b.op("Add", b.op("Mul", grouped, factor), b.op("Sub", bias, b.op("Mul", mean, factor)))
    return b.op("Transpose", reshape(b, y, -1, HEIGHT, WIDTH, CHANNELS), perm=[0, 3, 1, 2])


# By name: the opset, the nodes, and the group count.
VARIANTS = {
    "torchscript": (11, add_instance_norm, GROUPS),
    "dynamo": (18, lambda b, x: add_instance_norm(b, x, allowzero=1), GROUPS),
    "group parameters": (
        17,
        lambda b, x: reshape(b, add_grouped_instance_norm(b, x), *IMAGE_SHAPE),
        GROUPS,
    ),
    "opset 21": (21, lambda b, x: add_standard_op(b, x, CHANNELS), GROUPS),
    "instance norm": (
        17,
        lambda b, x: b.op("InstanceNormalization", x, *b.norm_params(CHANNELS)),
        CHANNELS,
    ),
    "decomposed": (18, add_decomposed, GROUPS),
    "decomposed instance norm": (17, lambda b, x: add_normalization(b, x, 2, 3), CHANNELS),
    "moment difference": (17, add_moment_difference, GROUPS),
    "channels last": (17, add_channels_last, GROUPS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_group_norm_variant_joins_the_convolutions(name):
    opset, add_norm, groups = VARIANTS[name]
    b, x = start_model(opset)
    y = b.conv(b.silu(add_norm(b, x)), CHANNELS, CHANNELS)
    result = rewrite_and_verify(build_image_case(b, y))
    assert list_fused_ops(result) == ["Conv", "GroupNorm", "Conv", "Pointwise"]
    assert list_standard_ops(result) == []
    assert [(spec.groups, spec.epilogue_text) for spec in list_norms(result)] == [(groups, "silu")]


def add_reshape_across_batch(b, x):
    normalized = add_grouped_instance_norm(b, reshape(b, x, 1, -1))
    return reshape(b, normalized, *IMAGE_SHAPE)


def add_video_norm(b, x):
    video = reshape(b, x, -1, CHANNELS, 2, 2, WIDTH)
    normalized = reshape(
        b, add_grouped_instance_norm(b, b.op("Neg", video)), -1, CHANNELS, 2, 2, WIDTH
    )
    return reshape(b, b.op("Neg", normalized), *IMAGE_SHAPE)


LOOKALIKES = {
    "groups span the batch": add_reshape_across_batch,
    "video": add_video_norm,
    "run-time scale": lambda b, x: b.op(
        "InstanceNormalization", x, b.input(CHANNELS), b.param(CHANNELS)
    ),
    "statistics per channel and row": lambda b, x: add_decomposed(b, x, (2, 4)),
    "statistics across the batch": lambda b, x: add_normalization(b, x, 0, 2, 3),
    "statistics across groups": lambda b, x: add_channels_last(b, x, (1, 2, 3)),
    "scale per column": lambda b, x: add_decomposed(b, x, parameter_shape=(WIDTH,)),
    "unbiased variance": lambda b, x: add_moment_difference(b, x, GROUP_SIZE * HEIGHT * WIDTH - 1),
    "groups split a channel": lambda b, x: add_instance_norm(b, x, groups=3),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_group_norm_rejects_lookalike(name):
    b, x = start_model()
    y = b.conv(LOOKALIKES[name](b, x), CHANNELS, CHANNELS)
    assert list_norms(rewrite_and_verify(build_image_case(b, y))) == []


def test_group_norm_reports_match_failure():
    b, x = start_model()
    result = rewrite_and_verify(build_image_case(b, add_video_norm(b, x)))
    assert "1-D or 2-D image" in join_reasons(result)


def test_group_norm_stays_where_onnxruntime_is_faster():
    b, x = start_model()
    alone = add_instance_norm(b, b.input("B", CHANNELS, HEIGHT, WIDTH))
    narrow = b.op("InstanceNormalization", b.conv(x, CHANNELS, 3), *b.norm_params(3))
    result = rewrite_and_verify(
        b.build_case(b.op("Concat", b.op("Flatten", alone), b.op("Flatten", narrow), axis=1))
    )
    assert list_norms(result) == []
    for reason in "two transposes", "channels=3":
        assert reason in join_reasons(result)


def test_group_norm_of_tokens_cancels_their_transposes():
    b = Builder(17, sizes=[{"B": 2, "S": 5}])
    planes = b.op("Transpose", b.input("B", "S", CHANNELS), perm=[0, 2, 1])
    y = b.op("Transpose", add_instance_norm(b, planes, spatial_rank=1), perm=[0, 2, 1])
    result = rewrite_and_verify(build_image_case(b, b.linear(y, CHANNELS, 8), 3))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["GroupNorm", "Linear"], [])


def test_group_norm_of_flattened_pixels_stays_channels_last():
    b = Builder(17, sizes=[{"B": 2, "H": 3, "W": 5}, {"B": 1, "H": 1, "W": 2}])
    x = b.conv(b.input("B", CHANNELS, "H", "W"), CHANNELS, CHANNELS)
    result = rewrite_and_verify(
        build_image_case(b, b.conv(add_flattened_block(b, x), CHANNELS, 64))
    )
    block = ["View", "GroupNorm", "Linear", "DynamicView", "Pointwise"]
    assert list_fused_ops(result) == ["Conv", *block, "Conv", "Pointwise"]
    assert set(list_standard_ops(result)) == {"Shape", "Gather", "Concat"}


def test_group_norm_leaves_spatial_scale_to_its_epilogue():
    b, x = start_model()
    y = b.op("Mul", add_instance_norm(b, x), b.param(HEIGHT, WIDTH))
    (spec,) = list_norms(rewrite_and_verify(build_image_case(b, y)))
    assert spec.epilogue_text == "mul.tensor.f32"


def test_layer_norm_of_fixed_length_is_not_a_group_norm():
    b = Builder(17, sizes=[{"B": 2}])
    result = rewrite_and_verify(
        b.build_case(b.normalize(reshape(b, b.input("B", 4, 4, 8), 0, 16, 8)))
    )
    assert (list_fused_ops(result), result.near_misses) == (["View", "Norm"], ())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(1, 5),
    st.integers(8, 13),
    st.integers(1, 2),
    st.sampled_from([np.float32, np.float16]),
)
def test_group_norm_fuses_any_grouping(groups, group_size, spatial_rank, dtype):
    b, channels = Builder(17, dtype, sizes=[{"B": 2, "H": 5, "W": 3}]), groups * group_size
    x = b.conv(b.input("B", 64, *"HW"[:spatial_rank]), 64, channels, [3] * spatial_rank)
    y = add_instance_norm(b, x, channels, groups, spatial_rank)
    (spec,) = list_norms(rewrite_and_verify(build_image_case(b, y, 2 + spatial_rank)))
    assert (spec.channels, spec.groups, spec.epilogue) == (channels, groups, ())


@pytest.mark.parametrize(
    ("shape", "is_sum_an_output", "has_addend"),
    [
        ((1, CHANNELS, 1, 1), False, True),
        ((1, CHANNELS, 1, 1), True, False),
        ((1, 8, 4, 1), False, False),
        (("B", CHANNELS, 1, 1), False, False),  # it may enlarge the batch
    ],
)
def test_group_norm_absorbs_only_an_addend_per_sample(shape, is_sum_an_output, has_addend):
    b = Builder(17, sizes=[{"B": 2}])
    channels = shape[1]
    x = b.conv(b.input("B", 64, HEIGHT, WIDTH), 64, channels)
    total = b.op("Add", reshape(b, b.input(shape[0], CHANNELS), 0, *shape[1:]), x)
    y = b.op("InstanceNormalization", total, *b.norm_params(channels))
    (spec,) = list_norms(rewrite_and_verify(b.build_case(y, *[total] * is_sum_an_output)))
    assert spec.has_addend == has_addend


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_unet_keeps_only_size_arithmetic(dtype):
    result = rewrite_and_verify(make_unet_case(dtype))
    assert set(list_standard_ops(result)) <= {"Shape", "Gather", "Mul", "Concat"}
    assert [list_fused_ops(result).count(op) for op in ("Pointwise", "Concat")] == [1, 1]
    offsets = [spec.addend_offset for spec in list_norms(result) if spec.has_addend]
    assert offsets == [0, CHANNELS]  # into one projection of the time embedding
    assert not any("div" in getattr(spec, "epilogue_text", "") for spec in list_specs(result.model))
