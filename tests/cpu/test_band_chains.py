"""A region that runs a depthwise convolution and its neighbors in bands changes no bit."""

import numpy as np
import pytest

from tests.support.builder import Builder
from tests.support.detectors import add_slice
from tests.support.regions import fuse_with_regions, list_ops
from tests.support.running import open_session


def assert_bands_match_nodes(case):
    fused, deployed = fuse_with_regions(case.model)
    assert list_ops(deployed.graph) == ["Region"]
    reference = open_session(fused, library=True)
    for session in (open_session(deployed, library=True, threads=count) for count in (1, 2)):
        for feed in case.feeds:
            np.testing.assert_equal(session.run(None, feed), reference.run(None, feed))


def start_model(channels, dtype=np.float32):
    """The wide images take several steps per band, and the last is too small for bands."""
    shapes = (1, 67, 90), (3, 41, 60), (2, 9, 23), (1, 3, 3)
    b = Builder(17, dtype, sizes=[dict(zip("nhw", shape, strict=True)) for shape in shapes])
    return b, b.input("n", channels, "h", "w")


def add_inverted_residual(b, x, width, size=3, **attributes):
    y = b.op("Clip", b.conv(x, 16, width, (1, 1)), 0.0, 6.0)
    y = b.op("HardSwish", b.conv(y, width, width, (size, size), group=width, **attributes))
    y = b.conv(y, width, 16, (1, 1))
    return y if attributes else b.op("Add", y, x)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_stem_and_blocks(dtype):
    b, x = start_model(3, dtype)
    x = b.conv(b.conv(b.conv(x, 3, 40, strides=[2, 1]), 40, 40, group=40), 40, 16, (1, 1))
    x = add_inverted_residual(b, add_inverted_residual(b, x, 96), 72, strides=[2, 2])
    assert_bands_match_nodes(b.build_case(x))


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(8))
def test_random_windows(seed):
    rng, (b, x) = np.random.default_rng(seed), start_model(16)
    size, dilation = int(rng.choice([1, 2, 3, 5])), int(rng.integers(1, 3))
    span = (size - 1) * dilation + 1
    attributes = {
        "strides": rng.integers(1, 4, 2).tolist(),
        "dilations": [dilation] * 2,
        "pads": rng.integers(span // 2, span + 1, 4).tolist(),
    }
    y = add_inverted_residual(b, b.conv(x, 16, 16), int(rng.choice([12, 100])), size, **attributes)
    assert_bands_match_nodes(b.build_case(y))


def test_strided_ends_and_shared_intermediate():
    b, x = start_model(16)
    part = add_slice(b, b.conv(x, 16, 48), 16, 32)
    expanded = b.conv(add_inverted_residual(b, part, 96), 16, 64, (1, 1))
    projected = b.conv(b.conv(expanded, 64, 64, group=64), 64, 16, (1, 1))
    assert_bands_match_nodes(b.build_case(b.op("Concat", projected, expanded, axis=1)))


def test_chain_that_is_wide_enough_for_paired_gemm(monkeypatch):
    b, x = start_model(768)
    y = b.conv(b.conv(b.conv(x, 768, 768, (1, 1)), 768, 768, group=768), 768, 768, (1, 1))
    case = b.build_case(y)
    _, deployed = fuse_with_regions(case.model)
    sessions = []
    for setting in "01":
        monkeypatch.setenv("ONNXOPT_CPU_PAIRED_GEMM", setting)
        sessions.append(open_session(deployed, library=True, threads=2))
    # The 5x7 image has enough rows for pairs, and too few for bands.
    for size in (5, 40):
        (name,) = case.feeds[0]
        feed = {name: np.random.default_rng(0).standard_normal((1, 768, size, 7), np.float32)}
        np.testing.assert_equal(*(session.run(None, feed) for session in sessions))
