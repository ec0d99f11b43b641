"""A 1x1 convolution moves ahead of the upsampling that it reads."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Linear, Resize
from tests.support.builder import Builder
from tests.support.detectors import add_upsampling
from tests.support.networks import start_image_model
from tests.support.running import list_epilogues, list_fused_ops, list_specs, rewrite_and_verify
from tests.support.segmenters import add_pyramid_head, add_resize_like


def list_resized_channels(result):
    return [spec.channels for spec in list_specs(result.model) if isinstance(spec, Resize)]


def list_gemm_depths(result):
    return [spec.in_features for spec in list_specs(result.model) if isinstance(spec, Linear)]


@pytest.mark.parametrize("seed", range(8))
def test_upsampled_parts_are_projected_first(seed):
    rng = np.random.default_rng(seed)
    b, x = start_image_model()
    widths = rng.choice([32, 40, 48], 1 + seed % 4).tolist()
    strides = rng.permutation([2, *rng.integers(1, 4, len(widths) - 1)]).tolist()
    parts = []
    for width, stride in zip(widths, strides, strict=True):
        part, mode = b.conv(x, 32, width, strides=[stride] * 2), rng.choice(["nearest", "linear"])
        parts.append(part if stride == 1 else add_resize_like(b, part, x, str(mode)))
    merged = b.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    y = b.op("Add", b.conv(merged, sum(widths), 20, (1, 1)), b.conv(x, 32, 20))
    result = rewrite_and_verify(b.build_case(b.op("Relu", y)))
    upsampled = [width for width, stride in zip(widths, strides, strict=True) if stride > 1]
    assert list_resized_channels(result) == [20] * len(upsampled)
    assert list_gemm_depths(result)[: len(upsampled)] == upsampled
    assert sum(list_gemm_depths(result)) == sum(widths)


def test_pyramid_head_adds_upsampled_product_in_epilogue():
    b, x = start_image_model()
    result = rewrite_and_verify(b.build_case(add_pyramid_head(b, b.conv(x, 32, 32))))
    assert list_resized_channels(result) == [24] and "Concat" not in list_fused_ops(result)
    assert "add.tensor,add.column,relu" in list_epilogues(result)


def add_projection(b, x):
    return b.conv(x, 32, 16, (1, 1))


LOOKALIKES = {
    "3x3 kernel": lambda b, x: [b.conv(x, 32, 16)],
    "groups": lambda b, x: [b.conv(x, 32, 32, (1, 1), group=2)],
    "padding": lambda b, x: [b.conv(x, 32, 16, (1, 1), pads=[1] * 4)],
    "wider output": lambda b, x: [b.conv(x, 32, 48, (1, 1))],
    "activation": lambda b, x: [add_projection(b, b.op("Relu", x))],
    "second consumer": lambda b, x: [add_projection(b, x), b.conv(x, 32, 32)],
    "Concat of rows": lambda b, x: [add_projection(b, b.op("Concat", x, x, axis=2))],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_resize_stays_before_lookalike(name):
    b, x = start_image_model()
    outputs = LOOKALIKES[name](b, add_upsampling(b, b.conv(x, 32, 32)))
    assert list_resized_channels(rewrite_and_verify(b.build_case(*outputs))) == [32]


@pytest.mark.parametrize(
    ("dtype", "scale", "channels"), [(np.float32, 2, 16), (np.float16, 2, 32), (np.float32, 1, 32)]
)
def test_resize_moves_only_if_it_enlarges_float32(dtype, scale, channels):
    b, x = start_image_model(dtype=dtype)
    y = add_projection(b, add_upsampling(b, b.conv(x, 32, 32), scale=scale))
    assert list_resized_channels(rewrite_and_verify(b.build_case(y))) == [channels]


def test_resize_stays_unless_parts_have_provably_equal_sizes():
    b = Builder(17, sizes=[{"side": 6}])
    x = b.conv(b.input(1, 32, "side", 4), 32, 32)
    merged = b.op("Concat", add_upsampling(b, b.conv(x, 32, 32, strides=[2, 2])), x, axis=1)
    result = rewrite_and_verify(b.build_case(b.conv(merged, 64, 16, (1, 1))))
    assert list_resized_channels(result) == [32]
