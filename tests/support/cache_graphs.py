"""Attention layers over a key-value cache, with one mask that the first layer's past sizes."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tests.support.attention import LOWEST
from tests.support.builder import Builder

WIDTH, HEADS, HEAD_SIZE = 32, 2, 16
# The batch size, the new tokens, and the past lengths of the first and the second layer.
STEPS = (2, 3, 0, 0), (2, 1, 6, 6), (3, 4, 2, 2)


@dataclass
class CacheLayers:
    """Subclasses vary one part. As in Optimum's exports, each layer slices the mask to its keys."""

    steps: tuple[tuple[int, int, int, int], ...] = STEPS
    window: int = 0
    batch: str | int = "B"

    def make_case(self):
        sizes = [dict(zip("BSPQ", step, strict=True)) for step in self.steps]
        b = self.b = Builder(17, sizes=sizes)
        masks = [np.tri(s["B"], max(s["P"], s["Q"]) + s["S"], -1, np.int64) ^ 1 for s in sizes]
        x, self.mask = (
            b.input(self.batch, "S", WIDTH),
            b.input_with_values([self.batch, "T"], *masks),
        )
        self.pasts = [b.input(self.batch, HEADS, length, HEAD_SIZE) for length in "PPQQ"]
        self.length, self.start = self.read_size(x, 1), self.read_size(self.pasts[0], 2)
        visible, presents = self.add_mask(), []
        for pasts in self.pasts[:2], self.pasts[2:]:
            query, *new = (b.heads(b.linear(x, WIDTH, WIDTH), HEADS, HEAD_SIZE) for _ in "qkv")
            key, value = map(self.add_present, pasts, new)
            scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
            key_count = b.op("Gather", b.op("Shape", key), b.ints(2))
            masked = b.op("Where", self.slice_mask(visible, key_count), scores, LOWEST)
            context = b.op("MatMul", b.op("Softmax", masked), self.read_values(value))
            x = b.merge_heads(context, WIDTH)
            presents += key, value
        return b.build_case(*self.list_outputs(x, presents))

    def read_size(self, tensor, axis):
        return self.b.op("Gather", self.b.op("Shape", tensor), self.b.const(axis, np.int64))

    def add_range(self, start, end):
        return self.b.op("Range", start, end, self.b.const(1, np.int64))

    def add_mask(self):
        b = self.b
        total = b.op("Add", self.start, self.length)
        keys = self.add_range(b.const(0, np.int64), self.count_mask_columns(total))
        queries = b.op("Unsqueeze", self.add_range(self.start, total), b.ints(1))
        visible = b.op("LessOrEqual", keys, queries)
        if self.window:
            is_recent = b.op("Greater", keys, b.op("Sub", queries, b.ints(self.window)))
            visible = b.op("And", visible, is_recent)
        padding = b.op("Gather", b.op("Cast", self.mask, to=TensorProto.BOOL), keys, axis=1)
        return b.op("And", visible, b.op("Unsqueeze", padding, b.ints(1, 2)))

    def count_mask_columns(self, total):
        return total

    def slice_mask(self, visible, key_count):
        return self.b.op("Slice", visible, self.b.ints(0), key_count, self.b.ints(3))

    def add_present(self, past, new):
        return self.b.op("Concat", past, new, axis=2)

    def read_values(self, present):
        return present

    def list_outputs(self, x, presents):
        return x, *presents


class UncroppedCacheLayers(CacheLayers):
    """The mask has all its input's columns, so the second layer's past may be the longer one."""

    def count_mask_columns(self, total):
        return self.read_size(self.mask, 1)
