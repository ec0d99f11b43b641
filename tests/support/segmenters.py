"""SegFormer's blocks, which alternate between tokens and images."""

from tests.support.builder import Builder


def add_flattening(b: Builder, image: str, channels: int) -> str:
    return b.op("Transpose", b.op("Reshape", image, b.ints(0, channels, -1)), perm=[0, 2, 1])


def add_unflattening(b: Builder, tokens: str, channels: int, like: str) -> str:
    """An image with the batch size, height and width of `like`."""
    sizes = b.op("Shape", like)
    parts = b.op("Gather", sizes, b.ints(0)), b.ints(channels), b.op("Gather", sizes, b.ints(2, 3))
    transposed = b.op("Transpose", tokens, perm=[0, 2, 1])
    return b.op("Reshape", transposed, b.op("Concat", *parts, axis=0))


def add_depthwise_mlp(b: Builder, image: str, add_activation=Builder.gelu_erf) -> str:
    """Takes an image of 32 channels, and returns tokens."""
    hidden = add_unflattening(b, b.linear(add_flattening(b, image, 32), 32, 48), 48, image)
    tokens = add_flattening(b, b.conv(hidden, 48, 48, group=48), 48)
    return b.linear(add_activation(b, tokens), 48, 32)


def add_resize_like(b: Builder, image: str, like: str, mode: str = "linear") -> str:
    sizes = b.op("Shape", image, end=2), b.op("Shape", like, start=2)
    options = {"coordinate_transformation_mode": "asymmetric"} if mode == "nearest" else {}
    target = b.op("Concat", *sizes, axis=0)
    return b.op("Resize", image, "", "", target, mode=mode, nearest_mode="floor", **options)


def add_pyramid_head(b: Builder, fine: str) -> str:
    """Projects a coarser level's tokens, upsamples them, and merges both levels."""
    coarse = b.conv(fine, 32, 32, strides=[2, 2])
    projected = add_unflattening(b, b.linear(add_flattening(b, coarse, 32), 32, 32), 32, coarse)
    merged = b.op("Concat", add_resize_like(b, projected, fine), fine, axis=1)
    return b.op("Relu", b.batch_norm(b.conv(merged, 64, 24, (1, 1)), 24))
