"""ConvTranspose, and the vocoders that use it."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.custom_ops.schema import Conv, Linear
from tests.support.builder import Builder
from tests.support.diffusion import add_transposed_conv, make_vocoder_case
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


def start_model(spatial_sizes=("H", "W"), opset=17):
    b = Builder(opset, sizes=[{"B": 2, "H": 7, "W": 9}])
    return b, b.conv(b.input("B", 64, *spatial_sizes), 64, 64, [3] * len(spatial_sizes))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.data())
def test_conv_transpose_fuses_any_geometry_without_zero_weights(data):
    sizes = data.draw(st.sampled_from([("H",), ("H", "W"), (7,), (7, "W")]))
    b, x = start_model(sizes, data.draw(st.sampled_from([11, 19])))
    strides = [data.draw(st.integers(1, 3)) for _ in sizes]
    kernel = [data.draw(st.sampled_from([1, 3, stride, 2 * stride])) for stride in strides]
    options = {
        "pads": [data.draw(st.integers(0, 3)) for _ in sizes * 2],
        "dilations": [data.draw(st.sampled_from([1, 1, 2, 3])) for _ in sizes],
        "output_padding": [data.draw(st.integers(0, stride - 1)) for stride in strides],
    }
    channels, bias = data.draw(st.sampled_from([3, 16])), data.draw(st.booleans())
    y = add_transposed_conv(b, x, 64, channels, kernel, bias, strides=strides, **options)
    result = rewrite_and_verify(b.build_case(b.op("Relu", y)))
    assert list_standard_ops(result) == []
    _, gemm = (spec for spec in list_specs(result.model) if isinstance(spec, Conv | Linear))
    k_size = gemm.gemm_k if isinstance(gemm, Conv) else gemm.in_features
    assert k_size * gemm.column_count == 64 * channels * math.prod(kernel)


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride", "expected_ops"),
    [
        (("H", "W"), 4, 2, ["Conv", "Col2Im"]),
        (("H", "W"), 3, 2, ["Linear", "Col2Im"]),
        (("H", "W"), 3, 1, ["Conv"]),
        ((2, 2), 4, 2, ["Linear", "Col2Im"]),  # most windows would overhang
    ],
)
def test_conv_transpose_selects_the_op_that_sums_the_taps(sizes, kernel, stride, expected_ops):
    b, x = start_model(sizes)
    y = add_transposed_conv(b, x, 64, 16, [kernel] * 2, strides=[stride] * 2, pads=[1] * 4)
    result = rewrite_and_verify(b.build_case(b.op("Relu", y)))
    assert list_fused_ops(result)[-len(expected_ops) - 1 : -1] == expected_ops
    assert list_epilogues(result)[-2] == "add.column,relu"


def test_conv_transpose_packs_a_shared_weight_for_each_stride():
    b, x = start_model()
    weight = b.weight(64, 16, 4, 4)
    outputs = [b.op("ConvTranspose", x, weight, strides=s) for s in ([2, 4], [4, 2], [3, 3])]
    assert list_standard_ops(rewrite_and_verify(b.build_case(*outputs))) == []


@pytest.mark.parametrize(
    ("options", "weight_value", "reason"),
    [
        ({"group": 2}, 1, "group=2"),
        ({"auto_pad": "SAME_UPPER"}, 1, "auto_pad or output_shape"),
        ({"output_shape": [14, 18]}, 1, "auto_pad or output_shape"),
        ({}, np.inf, "not finite"),
    ],
)
def test_conv_transpose_reports_match_failures(options, weight_value, reason):
    b, x = start_model()
    weight = b.random(64, 16, 4, 4)
    weight.flat[0] = weight_value
    y = b.op("ConvTranspose", x, b.const(weight), strides=[2, 2], **options)
    result = rewrite_and_verify(b.build_case(y))
    assert "ConvTranspose" in list_standard_ops(result)
    assert reason in join_reasons(result)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_vocoder_fuses_completely(dtype):
    result = rewrite_and_verify(make_vocoder_case(dtype))
    stage = ["Conv", "Col2Im", "Pointwise", "Conv", "Conv"]
    assert list_fused_ops(result) == ["Conv", *stage, *stage, "Conv", "View"]
    assert list_standard_ops(result) == []
