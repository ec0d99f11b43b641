"""One layer of DeBERTa's disentangled attention, as TorchScript exports it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tests.support.builder import Builder
from tests.support.packing import get_onnx_type

HEADS, HEAD_SIZE, WIDTH, SPAN = 2, 8, 16, 6


def add_log_buckets(b, distances):
    """Exact up to a distance of 3, and logarithmic beyond."""
    magnitude = b.op("Cast", b.op("Abs", distances), to=TensorProto.FLOAT)
    three, one = b.const(3, np.float32), b.const(1, np.float32)
    logarithm = b.op("Log", b.op("Div", b.op("Max", magnitude, one), three))
    buckets = b.op("Min", magnitude, b.op("Add", b.op("Ceil", b.op("Abs", logarithm)), three))
    return b.op("Mul", b.op("Cast", buckets, to=TensorProto.INT64), b.op("Sign", distances))


def add_distances(b, positions):
    return b.op("Sub", *(b.op("Unsqueeze", positions, b.ints(axis)) for axis in (1, 0)))


def add_clamped_index(b, buckets):
    bounds = b.const(0, np.int64), b.const(2 * SPAN - 1, np.int64)
    return b.op("Clip", b.op("Add", buckets, b.const(SPAN, np.int64)), *bounds)


def add_pair_mask(b, mask):
    return b.op("Mul", *(b.op("Unsqueeze", mask, b.ints(1, axis)) for axis in (2, 3)))


@dataclass(frozen=True)
class DebertaLayer:
    """Its inputs are the tokens and the mask. The callables stand for parts that tests replace."""

    batch: int | str = "B"
    length: int | str = "S"
    dtype: type = np.float32
    sizes: tuple = ((5, 7), (1, 1), (2, 45))
    position_divisor: float = 5.0
    fill: float | None = None  # default: the lowest finite value
    zeros_masked_weights: bool = False  # as XSoftmax does in older exports
    uses_mask_sizes: bool = False  # as dynamo does
    add_distances: Callable = add_distances
    add_index: Callable = add_clamped_index
    add_mask: Callable = add_pair_mask
    add_embeddings: Callable = lambda b: b.param(2 * SPAN, WIDTH)
    select_rows: Callable = lambda query, key, value: (query, key)
    add_head: Callable = lambda b, x, mask: x

    def make_case(self):
        b = Builder(17, self.dtype, sizes=[dict(zip("BS", s, strict=True)) for s in self.sizes])
        x, rng = b.input(self.batch, self.length, WIDTH), np.random.default_rng(0)
        masks = (np.int64(rng.random(size) < 0.7) for size in self.sizes)
        mask = b.input_with_values([self.batch, self.length], *masks)
        weights = b.op("Cast", b.op("Unsqueeze", mask, b.ints(2)), to=get_onnx_type(b))
        x = b.op("Mul", x, weights)
        shape = b.op("Shape", mask if self.uses_mask_sizes else x)
        batch, length = (b.op("Gather", shape, b.ints(axis)) for axis in (0, 1))

        def reshape(tensor, *sizes):
            parts = (size if isinstance(size, str) else b.ints(size) for size in sizes)
            return b.op(
                "Reshape",
                tensor,
                b.op("Concat", *parts, axis=0),
                allowzero=int(self.uses_mask_sizes),
            )

        def project(tokens, batch, length):
            heads = reshape(b.linear(tokens, WIDTH, WIDTH), batch, length, HEADS, -1)
            return reshape(b.op("Transpose", heads, perm=[0, 2, 1, 3]), -1, length, HEAD_SIZE)

        def transpose(tensor):
            return b.op("Transpose", tensor, perm=[0, 2, 1])

        def add_term(rows, buckets):
            repeats = b.op("Concat", batch, b.ints(1, 1), axis=0)
            table = b.op("Tile", project(embeddings, 1, 2 * SPAN), repeats)
            shape = b.op("Concat", b.op("Mul", batch, b.ints(HEADS)), length, length, axis=0)
            indices = b.op("Expand", self.add_index(b, buckets), shape)
            return b.op("GatherElements", b.op("MatMul", rows, transpose(table)), indices, axis=-1)

        query, key, value = (project(x, batch, length) for _ in range(3))
        embeddings = b.op("LayerNormalization", self.add_embeddings(b), *b.norm_params(WIDTH))
        zero, one = b.const(0, np.int64), b.const(1, np.int64)
        positions = b.op("Range", zero, b.op("Squeeze", length, b.ints(0)), one)
        buckets = add_log_buckets(b, self.add_distances(b, positions))
        query_rows, key_rows = self.select_rows(query, key, value)
        terms = add_term(query_rows, buckets), transpose(add_term(key_rows, b.op("Neg", buckets)))
        first, second = (b.op("Div", term, self.position_divisor) for term in terms)
        scores = b.op("MatMul", query, b.op("Div", transpose(key), 5.0))
        scores = b.op("Add", scores, b.op("Add", b.op("Add", first, 0.0), second))
        is_masked = b.op("Not", b.op("Cast", self.add_mask(b, mask), to=TensorProto.BOOL))
        scores = reshape(scores, -1, HEADS, length, length)
        fill = self.fill or float(np.finfo(self.dtype).min)
        weights = b.op("Softmax", b.op("Where", is_masked, fill, scores), axis=-1)
        if self.zeros_masked_weights:
            weights = b.op("Where", is_masked, 0.0, weights)
        context = b.op("MatMul", reshape(weights, -1, length, length), value)
        heads = b.op("Transpose", reshape(context, -1, HEADS, length, HEAD_SIZE), perm=[0, 2, 1, 3])
        y = b.op("Add", b.linear(reshape(heads, batch, length, -1), WIDTH, WIDTH), x)
        return b.build_case(self.add_head(b, y, mask))
