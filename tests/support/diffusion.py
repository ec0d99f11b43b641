"""GroupNorm's pattern variants, and small UNets and vocoders as exporters write them."""

import numpy as np

from tests.support.builder import Builder

CHANNELS, GROUPS = 32, 4


def add_instance_norm(b, x, channels=CHANNELS, groups=GROUPS, spatial_rank=2, **reshape_options):
    """TorchScript's GroupNorm. dynamo's differs in `allowzero` on the second Reshape."""
    grouped = b.op("Reshape", x, b.ints(0, groups, -1))
    ones, zeros = b.const(np.ones(groups)), b.const(np.zeros(groups))
    normalized = b.op("InstanceNormalization", grouped, ones, zeros, epsilon=1e-3)
    restored = b.op("Reshape", normalized, b.op("Shape", x), **reshape_options)
    return b.affine(restored, channels, *[1] * spatial_rank)


def add_normalization(b, x, *axes):
    centered = b.op("Sub", x, b.mean(x, *axes))
    variance = b.mean(b.op("Mul", centered, centered), *axes)
    return b.op("Div", centered, b.op("Sqrt", b.op("Add", variance, 1e-3)))


def add_resnet_block(b, x, embedding, in_channels, channels):
    h = b.conv(b.silu(add_instance_norm(b, x, in_channels)), in_channels, channels)
    projected = b.op("Gemm", embedding, b.weight(16, channels), b.param(channels))
    h = b.op("Add", h, b.op("Unsqueeze", b.op("Unsqueeze", projected, b.ints(2)), b.ints(3)))
    h = b.conv(b.silu(add_instance_norm(b, h, channels)), channels, channels)
    shortcut = x if in_channels == channels else b.conv(x, in_channels, channels, (1, 1))
    return b.op("Div", b.op("Add", shortcut, h), 1.0)


def add_cross_attention(b, x, context, channels):
    """As in diffusers, the heads are split with the context's batch size."""
    batch = b.op("Gather", b.op("Shape", context), b.ints(0))
    target = b.op("Concat", batch, b.ints(-1, 2, channels // 2), axis=0)
    q, k, v = (
        b.op("Transpose", b.op("Reshape", b.linear(source, channels, channels), target), perm=order)
        for source, order in ((x, [0, 2, 1, 3]), (context, [0, 2, 3, 1]), (context, [0, 2, 1, 3]))
    )
    weights = b.op("Softmax", b.op("Mul", b.op("MatMul", q, k), 0.25))
    heads = b.op("Transpose", b.op("MatMul", weights, v), perm=[0, 2, 1, 3])
    merged = b.op("Reshape", heads, b.op("Concat", batch, b.ints(-1, channels), axis=0))
    return b.op("Add", b.op("Div", b.linear(merged, channels, channels), 1.0), x)


def add_transformer_block(b, x, context, channels):
    batch, height, width = (b.op("Gather", b.op("Shape", x), b.ints(axis)) for axis in (0, 2, 3))
    h = b.conv(add_instance_norm(b, x, channels), channels, channels, (1, 1))
    target = b.op("Concat", batch, b.op("Mul", height, width), b.ints(channels), axis=0)
    tokens = b.op("Reshape", b.op("Transpose", h, perm=[0, 2, 3, 1]), target)
    tokens = add_cross_attention(b, tokens, context, channels)
    h = b.op("Reshape", tokens, b.op("Concat", batch, height, width, b.ints(channels), axis=0))
    h = b.conv(b.op("Transpose", h, perm=[0, 3, 1, 2]), channels, channels, (1, 1))
    return b.op("Add", h, x)


def add_flattened_block(b, x):
    """The attention block of diffusers' autoencoder, with a Linear for the attention."""
    batch, height, width = (b.op("Gather", b.op("Shape", x), b.ints(axis)) for axis in (0, 2, 3))
    channels = b.ints(CHANNELS)
    planes = b.op("Reshape", x, b.op("Concat", batch, channels, b.op("Mul", height, width), axis=0))
    tokens = b.op("Transpose", add_instance_norm(b, planes, spatial_rank=1), perm=[0, 2, 1])
    planes = b.op("Transpose", b.linear(tokens, CHANNELS, CHANNELS), perm=[0, 2, 1])
    image = b.op("Reshape", planes, b.op("Concat", batch, channels, height, width, axis=0))
    return b.op("Add", image, x)


def make_unet_case(dtype=np.float32):
    """One level, whose skip connection proves that the embedding does not enlarge the batch."""
    b = Builder(
        17, dtype, sizes=[{"B": 2, "H": 4, "W": 6, "S": 5}, {"B": 1, "H": 3, "W": 2, "S": 2}]
    )
    skip = b.conv(b.input("B", 4, "H", "W"), 4, CHANNELS)
    embedding, context = b.input("B", 16), b.input("B", "S", CHANNELS)
    x = add_resnet_block(b, skip, embedding, CHANNELS, CHANNELS)
    x = add_resnet_block(b, b.op("Concat", x, skip, axis=1), embedding, 2 * CHANNELS, CHANNELS)
    return build_image_case(b, b.conv(add_transformer_block(b, x, context, CHANNELS), CHANNELS, 4))


def add_transposed_conv(b, x, in_channels, channels, kernel, bias=True, **attributes):
    parameters = [b.weight(in_channels, channels, *kernel), *[b.param(channels)] * bias]
    return b.op("ConvTranspose", x, *parameters, **attributes)


def make_skip_connection_case(dtype=np.float32):
    """Col2Im writes a part of a Concat, and GroupNorm reads that part and writes another."""
    b = Builder(17, dtype, sizes=[{"B": 2, "H": 3}, {"B": 1, "H": 1}])
    x = b.op("Transpose", b.input("B", "H", 2, 64), perm=[0, 3, 1, 2])
    skip = add_transposed_conv(b, x, 64, CHANNELS, [2, 2], strides=[2, 2])
    y = b.op("Concat", b.op("Add", add_instance_norm(b, skip), skip), skip, axis=1)
    target = b.op("Concat", b.op("Gather", b.op("Shape", x), b.ints(2, 0)), b.ints(-1), axis=0)
    y = b.op("Reshape", b.op("Transpose", b.op("Relu", y), perm=[0, 2, 3, 1]), target)
    return build_image_case(b, y, 3)


def make_vocoder_case(dtype=np.float32):
    """HiFi-GAN's generator, with two of its stages."""
    b = Builder(15, dtype, sizes=[{"B": 1, "T": 5}, {"B": 2, "T": 1}])
    x = b.conv(b.input("B", 16, "T"), 16, 64, [7])
    for channels, stride in (32, 8), (16, 2):
        x = b.op("LeakyRelu", x, alpha=0.1)
        options = {"strides": [stride], "pads": [stride // 2] * 2}
        x = add_transposed_conv(b, x, 2 * channels, channels, [2 * stride], **options)
        h = b.conv(
            b.op("LeakyRelu", x, alpha=0.1), channels, channels, [3], dilations=[3], pads=[3, 3]
        )
        x = b.op("Add", b.conv(b.op("LeakyRelu", h, alpha=0.1), channels, channels, [3]), x)
    return b.build_case(b.op("Tanh", b.conv(b.op("LeakyRelu", x), 16, 1, [7])))


def build_image_case(b, y, rank=4):
    """ONNX's inference loses the rank at a Reshape to computed sizes."""
    case = b.build_case(y)
    case.model.graph.output[0].CopyFrom(b.value_info(y, [None] * rank))
    return case
