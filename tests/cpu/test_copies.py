"""Concat and Slice on the CPU: alone, and in a region that elides them."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Concat, ElementType, Slice
from tests.cpu.harness import assert_matches, open_session
from tests.support import running
from tests.support.copies import ConcatCase, SliceCase, list_copy_cases
from tests.support.detectors import add_head, make_random_network, start_detector
from tests.support.diffusion import make_skip_connection_case, make_unet_case
from tests.support.regions import fuse_with_regions


def test_copies():
    for case, feed in list_copy_cases(*ElementType):
        assert_matches(case, open_session(case, threads=2), feed)


def test_concat_ignores_other_sizes_of_empty_input():
    feed = {"x0": np.zeros((7, 0), np.float32), "x1": np.ones((2, 3), np.float32)}
    (output,) = open_session(ConcatCase(Concat(ElementType.F32, 2, axis=1))).run(None, feed)
    np.testing.assert_array_equal(output, feed["x1"])


@pytest.mark.parametrize(
    ("case", "shapes", "message"),
    [
        (ConcatCase(Concat(ElementType.F32, 2, 1)), [(2, 3), (3, 3)], r"must be \[2, 3\]"),
        (ConcatCase(Concat(ElementType.F32, 2, 1)), [(2, 3), (0, 3)], r"must be \[2, 3\]"),
        (ConcatCase(Concat(ElementType.F32, 2, 1)), [(2, 3), (3,)], "a rank over axis=1"),
        (SliceCase(Slice(ElementType.F32, 4, 2, 1)), [(2, 5)], "size 6 or more along axis=1"),
    ],
)
def test_mismatched_shapes_raise(case, shapes, message):
    session = open_session(case)
    pairs = zip(session.get_inputs(), shapes, strict=True)
    with pytest.raises(Exception, match=message):
        session.run(None, {x.name: np.ones(shape, np.float32) for x, shape in pairs})


def assert_region_matches_nodes(case):
    fused, deployed = fuse_with_regions(case.model)
    assert [node.op_type for node in deployed.graph.node if node.domain] == ["Region"]
    sessions = [running.open_session(model, library=True) for model in (fused, deployed)]
    for feed in case.feeds:
        expected, actual = (session.run(None, feed)[0] for session in sessions)
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(16))
def test_elided_copies_change_no_bit(seed):
    assert_region_matches_nodes(make_random_network(seed))


@pytest.mark.usefixtures("isa")
def test_detector_region_changes_no_bit():
    b, feature_maps = start_detector()
    assert_region_matches_nodes(b.build_case(add_head(b, feature_maps)))


@pytest.mark.parametrize("make_case", [make_skip_connection_case, make_unet_case])
def test_skip_connection_changes_no_bit(make_case):
    assert_region_matches_nodes(make_case())
