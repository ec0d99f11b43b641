"""Valid graphs with unusual sizes or values, each with the result that onnxruntime gives."""

from collections.abc import Callable

import numpy as np

from tests.support.builder import Builder, Case

EDGE_CASES: dict[str, Callable[[], Case]] = {}
INT64_MAX = 2**63 - 1
TOKEN_SIZES = [{"B": 1, "S": 1}, {"B": 2, "S": 19}, {"B": 5, "S": 130}]


def register(make: Callable[[], Case]) -> Callable[[], Case]:
    """List a case under the name of its function."""
    EDGE_CASES[make.__name__] = make
    return make


# Inputs on which a wrong rewrite returns a different result without an error.


def project_expanded_style(b: Builder) -> str:
    """Expand a style to x's shape, then project it. The second feed has batch sizes 4 and 1."""
    x = b.input_with_values(["batch", 32], b.random(4, 32), b.random(4, 32))
    style = b.input_with_values(["batch", 32], b.random(4, 32), b.random(1, 32))
    return b.linear(b.op("Expand", style, b.op("Shape", x)), 32, 32)


@register
def expand_between_axes_of_one_name() -> Case:
    """Expand is not a no-op although both axes are named "batch". Expected shape: [4, 32]."""
    b = Builder(17, sizes=[{}, {}])
    return b.build_case(b.op("Relu", project_expanded_style(b)))


@register
def expand_between_axes_of_one_name_summed() -> Case:
    """The same Expand before a ReduceSum over the batch. Expected: the sum of 4 rows, not of 1."""
    b = Builder(17, sizes=[{}, {}])
    return b.build_case(b.op("ReduceSum", project_expanded_style(b), b.ints(0)))


@register
def attention_op_nan_in_visible_key() -> Case:
    """An unmasked key has one NaN. Expected: all 32 outputs are NaN, not zero."""
    b = Builder(23, sizes=[{}, {}])
    shape = (1, 1, 4, 8)
    key_with_nan = b.random(*shape)
    key_with_nan[0, 0, 1, 0] = np.nan
    key = b.input_with_values(shape, b.random(*shape), key_with_nan)
    return b.build_case(b.op("Attention", b.input(*shape), key, b.input(*shape)))


@register
def log_of_decomposed_sigmoid() -> Case:
    """1 / (1 + exp(-x)) is positive down to x = -88. Expected: its Log is finite everywhere."""
    b = Builder(17)
    h = b.op("MatMul", b.input(9, 32, std=15.0), b.weight(32, 40))
    sigmoid = b.op("Reciprocal", b.op("Add", b.op("Exp", b.op("Neg", h)), 1.0))
    return b.build_case(b.op("Log", sigmoid))


# Inputs on which a wrong rewrite raises an error.


@register
def one_channel_conv_with_empty_batch() -> Case:
    """Batch size 0 reaches a Conv with one output channel. Expected shape: [0, 1, 9]."""
    b = Builder(17, sizes=[{"N": 2, "L": 9}, {"N": 0, "L": 9}])
    h = b.op("Relu", b.conv(b.input("N", 32, "L"), 32, 32, (3,)))
    return b.build_case(b.conv(h, 32, 1, (3,)))


@register
def conv_then_crop_to_zero_width() -> Case:
    """A Slice removes both columns of a Conv's result. Expected shape: [1, 32, 5, 0]."""
    b = Builder(17, sizes=[{"H": 5, "W": 9}, {"H": 5, "W": 2}])
    h = b.conv(b.input(1, 32, "H", "W"), 32, 32)
    return b.build_case(b.op("Slice", h, b.ints(2), b.ints(INT64_MAX), b.ints(3)))


@register
def unrolled_lstm_with_shared_initial_state() -> Case:
    """The initial cell state has batch size 1. Expected: it broadcasts to the batch of 3."""
    b = Builder(17, sizes=[{"N": 3}, {"N": 3}])
    x, hidden = b.input("N", 2, 8), b.input("N", 8)
    cell = b.input_with_values(["N", 8], b.random(3, 8), b.random(1, 8))
    input_weight, hidden_weight = b.weight(8, 32), b.weight(8, 32)
    for step in range(2):
        product = b.op("MatMul", b.op("Gather", x, b.const(step, np.int64), axis=1), input_weight)
        gates = b.op("Add", product, b.op("MatMul", hidden, hidden_weight))
        i, f, o, g = b.multi_output_op("Split", 4, gates, axis=1)
        update = b.op("Mul", b.op("Sigmoid", i), b.op("Tanh", g))
        cell = b.op("Add", b.op("Mul", b.op("Sigmoid", f), cell), update)
        hidden = b.op("Mul", b.op("Sigmoid", o), b.op("Tanh", cell))
    return b.build_case(hidden)


@register
def max_pool_window_larger_than_image() -> Case:
    """A 3x3 window meets a 2x2 image. Expected: one partial window, of shape [1, 32, 1, 1]."""
    b = Builder(17, sizes=[{"H": 8}, {"H": 2}])
    h = b.conv(b.input(1, 32, "H", "H"), 32, 32)
    return b.build_case(b.op("MaxPool", h, kernel_shape=[3, 3], strides=[2, 2]))


# Nodes on which onnxruntime and ONNX's reference differ.


@register
def folded_float_range() -> Case:
    """Expected: onnxruntime's Range, which accumulates the step and does not multiply it."""
    b = Builder(17)
    table = b.op("Sin", b.op("Range", 0.0, 400.0, 0.1))
    return b.build_case(b.op("Add", b.linear(b.input(2, 8), 8, 4000), table))


@register
def folded_reverse_slice_to_int64_max() -> Case:
    """With step -1, onnxruntime reads an end of INT64_MAX as unbounded. Expected: 5 values."""
    b = Builder(17)
    reverse = b.op("Slice", b.param(5), b.ints(-1), b.ints(INT64_MAX), b.ints(0), b.ints(-1))
    return b.build_case(b.linear(b.input(3, 32), 32, 32), b.op("Mul", reverse, b.input(1)))


@register
def conv_same_upper_stride_above_kernel() -> Case:
    """SAME_UPPER with kernel 1 and stride 4 computes a negative padding at size 8, and 0 at 9.

    Expected: onnxruntime's result, which does not clamp the padding to 0. Fusing is optional.
    """
    b = Builder(17, sizes=[{"H": 9, "W": 9}, {"H": 8, "W": 8}, {"H": 11, "W": 16}])
    h = b.op("Relu", b.conv(b.input(1, 32, "H", "W"), 32, 32))
    return b.build_case(b.conv(h, 32, 32, (1, 1), strides=[4, 4], auto_pad="SAME_UPPER"))


# Pattern variants that must stay correct. `absent` lists what a fusion of them would remove.


@register
def keras_layer_norm_as_batch_norm() -> Case:
    """tf2onnx's LayerNorm: rows become the channels of a BatchNormalization. Expected: a Norm."""
    b = Builder(15)
    h = b.linear(b.input(2, 6, 64, mean=3.0), 64, 64)
    image = b.op("Reshape", h, b.ints(1, 12, 64, 1))
    mean = b.mean(image, 0, 2, 3)
    centered = b.op("Sub", image, mean)
    variance = b.op("Div", b.op("ReduceSumSquare", centered, axes=[0, 2, 3], keepdims=0), 64.0)
    ones, zeros = b.const(np.ones(12)), b.const(np.zeros(12))
    flat_mean = b.op("Reshape", mean, b.ints(-1))
    normalized = b.op("BatchNormalization", image, ones, zeros, flat_mean, variance, epsilon=1e-3)
    y = b.affine(b.op("Reshape", normalized, b.ints(2, 6, 64)), 64)
    return b.build_case(y, absent=("MatMul", "BatchNormalization"))


@register
def layer_norm_mean_of_squares() -> Case:
    """LayerNorm with the variance as E[x^2] - E[x]^2, as Flax computes it. Expected: a Norm."""
    b = Builder(18, sizes=TOKEN_SIZES)
    h = b.linear(b.input("B", "S", 64), 64, 64)
    mean = b.mean(h, -1)
    variance = b.op("Sub", b.mean(b.op("Mul", h, h), -1), b.op("Mul", mean, mean))
    deviation = b.op("Sqrt", b.op("Add", b.op("Max", variance, 0.0), 1e-6))
    y = b.affine(b.op("Div", b.op("Sub", h, mean), deviation), 64)
    return b.build_case(y, absent=("MatMul", "ReduceMean"))


@register
def tensorflow_attention_with_einsum_weights() -> Case:
    """Keras attention projects by Einsum with three-axis weights. Expected: Linears, Attention."""
    b = Builder(15, sizes=TOKEN_SIZES)
    x = b.input("B", "S", 32)
    products = [b.op("Einsum", x, b.weight(32, 2, 16), equation="abc,cde->abde") for _ in range(3)]
    q, k, v = (b.op("Add", product, b.param(2, 16)) for product in products)
    scores = b.op("Einsum", k, b.op("Mul", q, 0.25), equation="aecd,abcd->acbe")
    context = b.op("Einsum", b.op("Softmax", scores), v, equation="acbe,aecd->abcd")
    y = b.op("Einsum", context, b.weight(2, 16, 32, fan_in=32), equation="abcd,cde->abe")
    return b.build_case(y, absent=("Softmax", "Einsum"))


@register
def attention_opset_24_with_mask_input() -> Case:
    """The mask is an input whose last axis has the keys' name. Expected: fused, as in opset 23."""
    b = Builder(24, sizes=[{"B": 1, "S": 1, "K": 6}, {"B": 2, "S": 19, "K": 45}])
    q, k, v = b.input("B", 2, "S", 16), b.input("B", 2, "K", 16), b.input("B", 2, "K", 16)
    mask = b.input("B", 1, "S", "K", std=3.0)
    return b.build_case(b.op("Attention", q, k, v, mask), absent=("Attention",))


# Size expressions that can grow exponentially with the depth.


@register
def cropped_residual_stack() -> Case:
    """30 unpadded Convs with cropped residuals, as in WaveNet. Expected: optimized in seconds."""
    b = Builder(17, sizes=[{"N": 1, "length": 200}])
    h = b.op("Pad", b.input("N", 32, "length"), b.ints(0, 0, 60, 0, 0, 0))
    for _ in range(30):
        residual = b.op("Slice", h, b.ints(2), b.ints(INT64_MAX), b.ints(2))
        h = b.op("Tanh", b.op("Add", residual, b.conv(h, 32, 32, (3,), pads=[0, 0])))
    return b.build_case(h)
