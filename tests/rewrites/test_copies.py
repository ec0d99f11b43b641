"""The rules for Concat, Slice and Split, and for a detector's head."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Concat, ElementType, Slice
from tests.support.builder import Builder
from tests.support.detectors import add_head, add_slice, start_detector
from tests.support.networks import start_image_model
from tests.support.running import (
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

F32 = ElementType.F32


def list_copies(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, Concat | Slice)]


def start_token_model():
    b = Builder(17, sizes=[{"batch": 2, "length": 5}, {"batch": 1, "length": 0}])
    return b, b.linear(b.input("batch", "length", 8), 8, 24)


def test_split_and_concat_between_linears_fuse():
    b, x = start_token_model()
    first, _, last = b.multi_output_op("Split", 3, x, b.ints(4, 9, 11), axis=-1)
    result = rewrite_and_verify(b.build_case(b.linear(b.op("Concat", last, first, axis=2), 15, 8)))
    assert list_copies(result) == [Slice(F32, 4, 0, 2), Slice(F32, 11, 13, 2), Concat(F32, 2, 2)]
    assert not list_standard_ops(result)


def test_slice_bounds_are_clamped():
    b, x = start_token_model()
    result = rewrite_and_verify(b.build_case(b.linear(add_slice(b, x, -7, 99, -1), 7, 8)))
    assert list_copies(result) == [Slice(F32, 7, 17, 2)]


@pytest.mark.parametrize(
    ("add_copy", "reason"),
    [
        (lambda b, x: b.op("Slice", x, *map(b.ints, (23, -99, 2, -1))), "a step is not 1"),
        (lambda b, x: add_slice(b, x, 0, 3), "size of axis 1 or its range varies"),
        (lambda b, x: b.op("Slice", x, b.ints(1, 1), b.ints(2, 3)), "slices 2 axes"),
        (lambda b, x: b.op("Concat", x, x, axis=1), "size of axis 1 varies"),
    ],
)
def test_copy_lookalikes_stay_standard(add_copy, reason):
    b, x = start_token_model()
    result = rewrite_and_verify(b.build_case(b.linear(add_copy(b, x), 24, 8)))
    assert not list_copies(result) and reason in join_reasons(result)


def test_slice_before_standard_node_stays_standard():
    b, x = start_token_model()
    result = rewrite_and_verify(b.build_case(b.op("Cos", add_slice(b, x, 0, 8, 2))))
    assert list_standard_ops(result) == ["Slice", "Cos"]


@pytest.mark.parametrize(
    ("ranges", "input_count"),
    [
        ([(0, 8), (8, 20), (20, 32)], 2),
        ([(16, 32), (0, 16)], 3),
        ([(0, 8), (8, 24)], 3),
        ([(0, 8), (16, 32)], 3),
    ],
)
def test_concat_reads_source_of_consecutive_slices(ranges, input_count):
    b, x = start_image_model()
    y = b.conv(x, 32, 32)
    parts = [*(add_slice(b, y, *bounds) for bounds in ranges), b.conv(y, 32, 16)]
    width = 16 + sum(end - start for start, end in ranges)
    result = rewrite_and_verify(b.build_case(b.conv(b.op("Concat", *parts, axis=1), width, 32)))
    assert list_copies(result)[-1] == Concat(F32, input_count, 3)


@pytest.mark.parametrize(("order", "input_counts"), [(1, [2, 2, 2]), (-1, [2, 2, 3])])
def test_concat_extends_earlier_concat(order, input_counts):
    b, x = start_image_model()
    parts = [x := b.conv(x, 32, 16)]
    for _ in range(3):
        parts.append(b.conv(x, 16 * len(parts), 16))
        x = b.op("Concat", *parts[::order], axis=1)
    result = rewrite_and_verify(b.build_case(b.conv(x, 64, 32)))
    assert [spec.input_count for spec in list_copies(result)] == input_counts


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_detector_has_no_standard_node(dtype):
    b, feature_maps = start_detector(dtype)
    result = rewrite_and_verify(b.build_case(add_head(b, feature_maps)))
    assert not list_standard_ops(result) and "Norm" in list_fused_ops(result)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"perms": ([0, 3, 1, 2], [0, 3, 2, 1]), "axis": 3}, True),
        ({"axis": 2}, False),
        ({"perms": ([0, 2, 3, 1], None)}, False),
        ({"out_channels": 2}, False),
    ],
)
def test_box_distribution_needs_softmax_and_mean_over_bins(options, is_fused):
    b, feature_maps = start_detector()
    result = rewrite_and_verify(b.build_case(add_head(b, feature_maps, **options)))
    assert ("Softmax" not in list_standard_ops(result)) == is_fused
