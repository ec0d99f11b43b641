"""Convolutions, their epilogues and their weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.networks import (
    add_basic_block,
    add_bottleneck,
    add_small_resnet,
    start_image_model,
)
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_conv_keeps_resnet_channels_last_at_any_size(opset, dtype):
    b, x = start_image_model(opset, dtype, channels=3)
    result = rewrite_and_verify(b.build_case(add_small_resnet(b, x)))
    assert list_standard_ops(result) == []
    assert "Pointwise" not in list_fused_ops(result)
    assert list_specs(result.model)[0].input_layout == "channels_first"
    assert result.near_misses == ()


def test_conv_folds_batch_norm_and_fuses_residual():
    b, x = start_image_model()
    result = rewrite_and_verify(b.build_case(add_basic_block(b, x, 32, 32)))
    assert list_fused_ops(result) == ["Pointwise", "Conv", "Conv", "Pointwise"]
    assert list_epilogues(result)[1:3] == ["add.column,relu", "add.column,add.tensor,relu"]
    assert ("Conv", "BatchNormalization", "Add", "Relu") in result.replaced.values()


def test_conv_1x1_becomes_linear():
    b, x = start_image_model()
    result = rewrite_and_verify(b.build_case(add_bottleneck(b, x, 32, 64, stride=2)))
    assert sorted(list_fused_ops(result)[1:-1]) == ["Conv", "Conv", "Linear", "Linear"]
    assert list_standard_ops(result) == []


@pytest.mark.parametrize("order", ["bra", "abr", "rba", "arb", "bar", "rab"])
def test_conv_fuses_norm_residual_and_activation_in_any_order(order):
    b, x = start_image_model()
    steps = {
        "b": lambda h: b.batch_norm(h, 32),
        "r": lambda h: b.op("Add", x, h),
        "a": lambda h: b.op("Mul", h, b.op("Sigmoid", h)),
    }
    h = b.conv(x, 32, 32)
    for step in order:
        h = steps[step](h)
    result = rewrite_and_verify(b.build_case(h))
    assert (list_fused_ops(result), list_standard_ops(result)) == (
        ["Pointwise", "Conv", "Pointwise"],
        [],
    )


@pytest.mark.parametrize(("dtype", "gain"), [(np.float16, 1.0), (np.float32, 1e20)])
def test_fold_scale_rejects_scale_that_weight_cannot_hold(dtype, gain):
    b, x = start_image_model(dtype=dtype)
    y = b.op("Mul", b.conv(x, 32, 32, bias=False), b.param(32, 1, 1, mean=3 * gain))
    assert list_epilogues(rewrite_and_verify(b.build_case(y)))[0] == "mul.column"


def test_conv_stores_shared_weight_once():
    b, x = start_image_model()
    weight = b.weight(32, 32, 3, 3, fan_in=288)
    for _ in range(2):
        x = b.batch_norm(b.op("Conv", x, weight, pads=[1] * 4), 32)
    model = rewrite_and_verify(b.build_case(x)).model
    assert sum(np.prod(tensor.dims) > 1000 for tensor in model.graph.initializer) == 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_conv_fuses_any_geometry(data):
    def draw_per_axis(low, high, times=1):
        return [data.draw(st.integers(low, high)) for _ in range(axes * times)]

    axes, groups = data.draw(st.sampled_from([1, 2])), data.draw(st.sampled_from([1, 1, 2, 5]))
    padding = data.draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    options = {"auto_pad": padding, "strides": draw_per_axis(1, 3), "group": groups}
    if padding == "NOTSET":
        options |= {"pads": draw_per_axis(0, 3, 2), "dilations": draw_per_axis(1, 2)}
    b = Builder(data.draw(st.sampled_from([11, 19])), sizes=[{"n": 2, "h": 9, "w": 14}])
    inputs, outputs = (groups * data.draw(st.integers(1, 19)) for _ in range(2))
    x = b.conv(b.input("n", 64, *"hw"[:axes]), 64, 200, [3] * axes)
    x = b.conv(x, 200, inputs, [1] * axes)
    y = b.conv(x, inputs, outputs, draw_per_axis(1, 4), bias=data.draw(st.booleans()), **options)
    remaining = list_standard_ops(rewrite_and_verify(b.build_case(b.op("Relu", y))))
    assert set(remaining) <= {"Reshape"}  # which transposes a single channel


def test_conv_accepts_runtime_bias():
    b, x = start_image_model()
    y = b.op("Conv", x, b.weight(32, 32, 3, 3, fan_in=288), b.input(32))
    assert list_epilogues(rewrite_and_verify(b.build_case(y)))[0] == "add.tensor"


@pytest.mark.parametrize(
    ("pads", "options", "folds"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 1], {}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], {"mode": "reflect"}, False),
        ([0, 0, -1, 1, 0, 0, 1, 1], {}, False),
        ([1, 0, 1, 1, 0, 0, 1, 1], {}, False),
    ],
)
def test_fold_pad_folds_only_spatial_zeros(pads, options, folds):
    b, x = start_image_model()
    padded = b.op("Pad", b.conv(x, 32, 32), b.ints(*pads), **options)
    result = rewrite_and_verify(b.build_case(b.conv(padded, 32, 32)))
    assert list_standard_ops(result) == ([] if folds else ["Pad"])


def test_conv_reports_match_failures():
    b, x = start_image_model()
    weight = b.weight(32, 32, 3, 3)
    outputs = [
        b.op("Conv", x, b.input(32, 32, 3, 3)),
        b.op("Conv", x, weight),
        b.op("Add", weight, b.input(3)),
        b.conv(b.input(1, 32, 4, 4, 4), 32, 32, (3, 3, 3)),
    ]
    result = rewrite_and_verify(b.build_case(*outputs))
    assert list_standard_ops(result).count("Conv") == 3
    for reason in "no operand is a constant", "stored twice", "one or two spatial axes":
        assert reason in join_reasons(result)


def test_conv_infers_rank_from_weight():
    b, x = start_image_model()
    model = b.build_case(b.conv(b.op("Relu", b.conv(x, 32, 32)), 32, 32)).model
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "Conv" in list_fused_ops(rewrite_model(model))


def test_rewrite_leaves_optimized_model_unchanged():
    b, x = start_image_model(channels=3)
    model = rewrite_model(b.build_case(add_small_resnet(b, x)).model).model
    assert rewrite_model(model).model is model
