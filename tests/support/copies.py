"""One-node Concat and Slice models with reference results."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.schema import Concat, Slice
from tests.support.single_node import (
    SingleInputCase,
    make_random_values,
    make_single_node_model,
    upcast_bfloat16,
)


@dataclass
class ConcatCase:
    spec: Concat

    def make_model(self):
        names = [f"x{index}" for index in range(self.spec.input_count)]
        return make_single_node_model(self.spec, names, {})

    def make_feed(self, shape, axis_sizes):
        """Each input has `shape`, with its own size inserted in place of `shape[axis]`."""
        rng, axis, feed = np.random.default_rng(0), self.spec.axis, {}
        for index, size in enumerate(axis_sizes):
            input_shape = *shape[:axis], size, *shape[axis + 1 :]
            feed[f"x{index}"] = make_random_values(rng, input_shape, self.spec.output_type)
        return upcast_bfloat16(feed)

    def compute_expected(self, feed):
        return np.concatenate(list(feed.values()), self.spec.axis)


class SliceCase(SingleInputCase):
    def compute_expected(self, feed):
        return feed["x"].take(self.spec.start + np.arange(self.spec.size), self.spec.axis)


def list_copy_cases(*dtypes):
    """Cases and their feeds: aligned and odd rows, empty parts, and more parts than one launch."""
    cases = []
    for dtype in dtypes:
        for shape, axis, axis_sizes in [
            ((2, 5, 0), 2, [16, 8, 3, 0, 1, 24]),
            ((3, 0, 8), 1, [2, 40]),
            ((0, 7), 0, [1, 4, 2]),
            ((0, 3, 0), 2, [4, 4]),
            ((300, 0), 1, [129, 200]),
        ]:
            case = ConcatCase(Concat(dtype, len(axis_sizes), axis))
            cases.append((case, case.make_feed(shape, axis_sizes)))
        for shape, axis, start, size in [
            ((2, 5, 32), 2, 8, 16),
            ((2, 5, 7), 2, 3, 4),
            ((3, 6, 8), 1, 1, 2),
            ((0, 6), 1, 0, 6),
            ((300, 400), 1, 7, 333),
        ]:
            case = SliceCase(Slice(dtype, size, start, axis))
            cases.append((case, case.make_feed(*shape)))
    return cases
