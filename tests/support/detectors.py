"""A small YOLO, and random networks of convolutions, Concats and Slices."""

import numpy as np

from tests.support.builder import Builder

BIN_COUNT, CLASS_COUNT = 16, 8


def add_slice(b, x, start, end, axis=1):
    return b.op("Slice", x, b.ints(start), b.ints(end), b.ints(axis))


def add_silu_conv(b, x, in_channels, out_channels, size=1, **attributes):
    return b.silu(b.conv(x, in_channels, out_channels, (size, size), **attributes))


def add_split_block(b, x, channels):
    """YOLOv8's C2f."""
    half, y = channels // 2, add_silu_conv(b, x, channels, channels)
    parts = [add_slice(b, y, 0, half), add_slice(b, y, half, channels)]
    parts.append(b.op("Add", parts[-1], add_silu_conv(b, parts[-1], half, half, 3)))
    return add_silu_conv(b, b.op("Concat", *parts, axis=1), 3 * half, channels)


def add_max_pool(b, x):
    return b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)


def add_upsampling(b, x, mode="nearest", scale=2):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales = b.const([1, 1, scale, scale], np.float32)
    return b.op("Resize", x, "", scales, mode=mode, **(options if mode == "nearest" else {}))


def add_backbone(b, x):
    """Two feature maps of 32 channels, of which the second is half as large."""
    fine = add_split_block(b, add_silu_conv(b, x, 3, 32, 3), 32)
    pooled = [add_silu_conv(b, fine, 32, 16, 3, strides=[2, 2])]
    pooled.append(add_max_pool(b, pooled[-1]))
    pooled.append(add_max_pool(b, pooled[-1]))
    coarse = add_silu_conv(b, b.op("Concat", *pooled, axis=1), 48, 32)
    merged = b.op("Concat", add_upsampling(b, coarse), fine, axis=1)
    return add_silu_conv(b, merged, 64, 32), coarse


def add_box_distribution(b, x, perms=([0, 2, 1, 3], None), axis=1, out_channels=1):
    """`perms` are those of the Transposes before and after the Softmax."""
    x = b.op("Reshape", x, b.ints(0, 4, BIN_COUNT, -1))
    x = b.op("Softmax", b.op("Transpose", x, perm=perms[0]), axis=axis)
    x = b.op("Transpose", x, perm=perms[1]) if perms[1] else x
    x = b.conv(x, BIN_COUNT, out_channels, (1, 1), bias=False)
    return b.op("Reshape", x, b.ints(0, 4, -1))


def add_head(b, feature_maps, **distribution_options):
    widths, anchors = (4 * BIN_COUNT, CLASS_COUNT), []
    for x in feature_maps:
        joined = b.op("Concat", *(b.conv(x, 32, width, (1, 1)) for width in widths), axis=1)
        anchors.append(b.op("Reshape", joined, b.ints(0, sum(widths), -1)))
    boxes, scores = b.multi_output_op(
        "Split", 2, b.op("Concat", *anchors, axis=2), b.ints(*widths), axis=1
    )
    sides = add_box_distribution(b, boxes, **distribution_options)
    if distribution_options:
        return sides
    sizes = b.op("Add", add_slice(b, sides, 0, 2), add_slice(b, sides, 2, 4))
    return b.op("Concat", sides, sizes, b.op("Sigmoid", scores), axis=1)


def start_detector(dtype=np.float32):
    sizes = [{"batch": 1, "height": 8, "width": 6}, {"batch": 2, "height": 4, "width": 10}]
    b = Builder(17, dtype, sizes=sizes)
    return b, add_backbone(b, b.input("batch", 3, "height", "width"))


def make_random_network(seed, dtype=np.float32):
    """Its tensors have several consumers each, and widths that are aligned or not."""
    rng = np.random.default_rng(seed)
    b = Builder(17, dtype, sizes=[{"batch": n, "side": s} for n, s in ((1, 9), (2, 5), (1, 1))])
    tensors = [(b.conv(b.input("batch", 16, "side", "side"), 16, 48), 48)]

    def select_tensor():
        return tensors[max(rng.integers(len(tensors), size=2))]

    def add_concat(x, channels):
        parts = [(x, channels), *(select_tensor() for _ in range(rng.integers(1, 3)))]
        return b.op("Concat", *(name for name, _ in parts), axis=1), sum(n for _, n in parts)

    def add_random_slice(x, channels):
        step = rng.choice([1, 4, 16, 16])
        start = int(rng.integers(channels) // step * step)
        end = min(channels, start + int(step * rng.integers(1, 4)))
        return add_slice(b, x, start, end), end - start

    def add_conv(x, channels):
        width, size = int(rng.choice([6, 8, 16, 20, 32])), int(rng.choice([1, 3]))
        return add_silu_conv(b, x, channels, width, size), width

    def add_residual(x, channels):
        size, groups = [(1, 1), (3, 1), (3, channels)][rng.integers(3)]
        y = b.conv(x, channels, channels, (size, size), group=groups)
        return b.op("Relu", b.op("Add", y, x)), channels

    steps = [
        *[add_concat, add_random_slice, add_conv, add_residual] * 2,
        lambda x, channels: (add_max_pool(b, x), channels),
        lambda x, channels: (b.op("Tanh", b.batch_norm(x, channels)), channels),
    ]
    for _ in range(14):
        tensors.append(steps[rng.integers(len(steps))](*select_tensor()))
    parts = [pair for pair in tensors if rng.random() < 0.4] + tensors[-1:]
    joined = b.op("Concat", *(name for name, _ in parts), axis=1)
    resized = add_upsampling(b, joined, str(rng.choice(["nearest", "linear"])))
    return b.build_case(b.conv(resized, sum(n for _, n in parts), 16, (1, 1)))
