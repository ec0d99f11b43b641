"""Convolutional blocks, for a Builder."""

import numpy as np

from tests.support.builder import Builder


def add_conv_norm(b, x, inputs, outputs, size, stride=1):
    y = b.conv(x, inputs, outputs, (size, size), bias=False, strides=[stride, stride])
    return b.batch_norm(y, outputs)


def add_shortcut(b, x, y, inputs, outputs, stride):
    if (inputs, stride) != (outputs, 1):
        x = add_conv_norm(b, x, inputs, outputs, 1, stride)
    return b.op("Relu", b.op("Add", y, x))


def add_basic_block(b, x, inputs, outputs, stride=1):
    y = b.op("Relu", add_conv_norm(b, x, inputs, outputs, 3, stride))
    return add_shortcut(b, x, add_conv_norm(b, y, outputs, outputs, 3), inputs, outputs, stride)


def add_bottleneck(b, x, inputs, outputs, stride=1):
    inner = outputs // 2
    y = b.op("Relu", add_conv_norm(b, x, inputs, inner, 1))
    y = b.op("Relu", add_conv_norm(b, y, inner, inner, 3, stride))
    return add_shortcut(b, x, add_conv_norm(b, y, inner, outputs, 1), inputs, outputs, stride)


def add_stem(b, x, outputs):
    y = b.op("Relu", add_conv_norm(b, x, 3, outputs, 7, 2))
    return b.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def add_small_resnet(b, x):
    x = add_basic_block(b, add_stem(b, x, 32), 32, 32)
    x = add_bottleneck(b, add_bottleneck(b, x, 32, 64, stride=2), 64, 64)
    return b.linear(b.op("Flatten", b.op("GlobalAveragePool", x)), 64, 10)


IMAGE_SIZES = [{"n": 1, "h": 9, "w": 12}, {"n": 3, "h": 16, "w": 7}]


def start_image_model(opset=17, dtype=np.float32, channels=32):
    b = Builder(opset, dtype, sizes=IMAGE_SIZES)
    return b, b.input("n", channels, "h", "w")


def add_squeeze_and_excite(b, x):
    squeezed = b.op("Relu", b.conv(b.mean(x, 2, 3), 32, 8, (1, 1)))
    return b.op("Mul", b.op("HardSigmoid", b.conv(squeezed, 8, 32, (1, 1))), x)


def add_squeeze_with_linears(b, x):
    gate = b.op("Sigmoid", b.linear(b.mean(x, -1, -2, keepdims=0), 32, 32))
    return b.op("Mul", x, b.op("Reshape", gate, b.ints(-1, 32, 1, 1)))


def add_dense_layer(b, x):
    first, second = b.multi_output_op("Split", 2, x, axis=1)
    joined = b.op("Concat", b.conv(first, 16, 16), second, axis=-3)
    return b.op("Relu", b.batch_norm(joined, 32))


def add_channel_norm(b, x):
    return b.affine(b.normalize(x, axis=1), 32, 1, 1)


def add_convnext_block(b, x):
    tokens = b.op("Transpose", b.conv(x, 32, 32, (7, 7), group=32), perm=[0, 2, 3, 1])
    hidden = b.linear(b.op("LayerNormalization", tokens, *b.norm_params(32)), 32, 32)
    resize_by_scales = b.op(
        "Mul", b.op("Transpose", hidden, perm=[0, 3, 1, 2]), b.param(1, 32, 1, 1)
    )
    return b.op("Add", x, resize_by_scales)


REGION_BLOCKS = {
    "squeeze and excite": (add_squeeze_and_excite, []),
    "squeeze with linears": (add_squeeze_with_linears, []),
    "dense layer": (add_dense_layer, []),
    "channel norm": (add_channel_norm, []),
    "convnext": (add_convnext_block, []),
    "depthwise": (lambda b, x: b.op("Clip", b.conv(x, 32, 32, group=32), 0.0, 6.0), []),
    "grouped": (lambda b, x: b.conv(x, 32, 32, group=8), []),
    "channel slopes": (lambda b, x: b.op("PRelu", x, b.param(32, 1, 1)), ["PRelu"]),
    "crop": (lambda b, x: b.op("Slice", x, b.ints(1), b.ints(-1), b.ints(-2)), ["Slice"]),
    "spatial gate": (
        lambda b, x: b.op("Mul", x, b.op("Sigmoid", b.op("ReduceMax", x, axes=[1]))),
        ["ReduceMax"],
    ),
    "global maximum": (lambda b, x: b.op("Sub", x, b.op("GlobalMaxPool", x)), []),
}
