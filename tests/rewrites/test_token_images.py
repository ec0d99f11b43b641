"""Models that alternate between tokens and images, as SegFormer and DETR do, stay one region."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.builder import Builder
from tests.support.networks import start_image_model
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_standard_ops,
    rewrite_and_verify,
)
from tests.support.segmenters import add_depthwise_mlp, add_flattening, add_unflattening

SIZE_OPS = {"Shape", "Gather", "Concat", "ReduceProd"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_depthwise_mlp_needs_no_transpose(dtype):
    b, x = start_image_model(dtype=dtype)
    result = rewrite_and_verify(b.build_case(add_depthwise_mlp(b, b.conv(x, 32, 32))))
    assert set(list_standard_ops(result)) <= SIZE_OPS
    assert "add.column,gelu" in list_epilogues(result)
    assert "Pointwise" not in list_fused_ops(result)


def test_operand_of_flattened_pixels_stays_out_of_conv_epilogue():
    b = Builder(17)

    def add_positions(b, tokens):
        return b.op("Add", tokens, b.param(12, 1))

    y = add_depthwise_mlp(b, b.conv(b.input(2, 32, 3, 4), 32, 32), add_positions)
    result = rewrite_and_verify(b.build_case(y))
    assert "add.tensor" in list_epilogues(result) and "Conv" not in list_standard_ops(result)


@pytest.mark.parametrize(
    ("opset", "height", "channels", "is_fused"),
    [(13, 9, 32, True), (13, "h", 32, False), (17, 9, 16, False)],
)
def test_unflattening_must_keep_channels_and_have_known_sizes(opset, height, channels, is_fused):
    b = Builder(opset, sizes=[{"h": 9}])
    x = b.input(2, 32, height, 4)
    tokens = b.linear(add_flattening(b, b.conv(x, 32, 32), 32), 32, channels)
    like = x if channels == 32 else b.input(2, 1, height, 2)
    y = b.conv(add_unflattening(b, tokens, 32, like), 32, 32, group=32)
    result = rewrite_and_verify(b.build_case(add_flattening(b, y, 32)))
    assert ("Conv" not in list_standard_ops(result)) == is_fused
    assert is_fused or "would change layout" in join_reasons(result)


def test_image_that_is_flattened_again_is_not_transposed():
    b = Builder(17, sizes=[{"n": 2}])
    image = b.op("Transpose", b.linear(b.input("n", 3, 4, 8), 8, 16), perm=[0, 3, 1, 2])
    result = rewrite_and_verify(b.build_case(b.linear(add_flattening(b, image, 16), 16, 8)))
    assert not list_standard_ops(result)


@pytest.mark.parametrize(
    ("position_shape", "consumer", "standard_ops"),
    [
        ((5, 16), "Identity", []),
        ((5, 16), "Cos", ["Add", "Cos"]),
        (("n", 5, 16), "Identity", ["Add"]),
    ],
)
def test_sum_fuses_between_fused_nodes_unless_it_may_broadcast(
    position_shape, consumer, standard_ops
):
    b = Builder(17, sizes=[{"n": 3}, {"n": 1}])
    tokens = b.op("LayerNormalization", b.input("n", 5, 16), *b.norm_params(16))
    total = b.op(consumer, b.op("Add", tokens, b.input(*position_shape)))
    y = b.op("Add", b.linear(total, 16, 16), tokens)
    result = rewrite_and_verify(b.build_case(y))
    assert list_standard_ops(result) == standard_ops
    assert ("Pointwise" in list_fused_ops(result)) == (not standard_ops)


def add_rearrangement(b, x, *steps):
    """A tuple is a Reshape's target, and a list a Transpose's order."""
    for step in steps:
        is_order = isinstance(step, list)
        x = b.op("Transpose", x, perm=step) if is_order else b.op("Reshape", x, b.ints(*step))
    return x


def add_patch_block(b, image, patch_order=(0, 3, 2, 1)):
    """MobileViT's 2x2 patches of a 4x6 image, whose rows it counts in floating point."""
    batch, height = (b.op("Gather", b.op("Shape", image), b.ints(axis)) for axis in (0, 2))
    half = b.op("Ceil", b.op("Div", b.op("Cast", height, to=TensorProto.FLOAT), 2.0))
    rows = b.op("Mul", b.op("Mul", batch, b.ints(32)), b.op("Cast", half, to=TensorProto.INT64))
    tiles = b.op("Reshape", image, b.op("Concat", rows, b.ints(2, 3, 2), axis=0))
    steps = [0, 2, 1, 3], (-1, 32, 6, 4), list(patch_order), (-1, 6, 32)
    tokens = b.linear(add_rearrangement(b, tiles, *steps), 32, 32)
    steps = (-1, 4, 6, 32), [0, 3, 2, 1], (-1, 3, 2, 2), [0, 2, 1, 3], (-1, 32, 4, 6)
    return add_rearrangement(b, tokens, *steps)


@pytest.mark.parametrize(
    ("batch", "patch_order", "gather_count"),
    [
        *((batch, (0, 3, 2, 1), 2) for batch in ("n", 1, 2)),
        ("n", (0, 3, 1, 2), 1),  # splits the channels
        ("n", (3, 0, 2, 1), 1),  # mixes batch items
    ],
)
def test_patches_unfold_and_fold_with_one_copy_each(batch, patch_order, gather_count):
    b = Builder(17, sizes=[{"n": 3}, {"n": 1}])
    y = add_patch_block(b, b.conv(b.input(batch, 32, 4, 6), 32, 32), patch_order)
    result = rewrite_and_verify(b.build_case(b.conv(y, 32, 32)))
    assert list_fused_ops(result).count("GatherRows") == gather_count
    assert (not list_standard_ops(result)) == (gather_count == 2)
