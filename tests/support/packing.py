"""Small transformers with each kind of head and mask, and padded feeds for them."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tests.support.builder import Builder
from tests.support.rotary import Rope

WIDTH, BIAS_BUCKETS = 32, 8
MASK_KINDS = ("full", "right", "left", "both", "gapped", "single", "empty", "soft", "two")


def add_masked_mean(b, x, mask):
    weights = b.op("Cast", b.op("Unsqueeze", mask, b.ints(2)), to=get_onnx_type(b))
    total = b.op("ReduceSum", b.op("Mul", x, weights), b.ints(1), keepdims=0)
    count = b.op("ReduceSum", weights, b.ints(1), keepdims=0)
    return b.op("Div", total, b.op("Clip", count, b.const(1e-4)))


def add_masked_max(b, x, mask):
    is_live = b.op("Cast", b.op("Unsqueeze", mask, b.ints(2)), to=TensorProto.BOOL)
    return b.op("ReduceMax", b.op("Where", is_live, x, -1e4), axes=[1], keepdims=0)


def add_range(b, source, axis):
    size = b.op("Gather", b.op("Shape", source), b.const(axis, np.int64))
    return b.op("Range", b.const(0, np.int64), size, b.const(1, np.int64))


def add_indexed_token(b, x, index, batch_source):
    parts = (b.op("Unsqueeze", part, b.ints(1)) for part in (add_range(b, batch_source, 0), index))
    return b.op("GatherND", x, b.op("Concat", *parts, axis=1))


def add_count(b, mask):
    is_live = b.op("Cast", b.op("Cast", mask, to=TensorProto.BOOL), to=TensorProto.INT64)
    return b.op("ReduceSum", is_live, b.ints(1), keepdims=0)


def add_last_token(b, x, mask):
    """With left padding, its index may be that of a masked token."""
    return add_indexed_token(b, x, b.op("Sub", add_count(b, mask), b.const(1, np.int64)), x)


def add_token_from_end(b, x, mask):
    return add_indexed_token(b, x, b.op("Neg", add_count(b, mask)), mask)


def add_argmax_token(b, x, mask, is_flat=False):
    """The head of transformers' decoder classifiers, as dynamo or TorchScript exports it."""
    positions = b.op("Mul", add_range(b, x, 1), b.op("Cast", mask, to=TensorProto.INT64))
    index = b.op("ArgMax", positions, axis=-1, keepdims=0)
    logits = b.op("MatMul", x, b.weight(WIDTH, 2, fan_in=WIDTH))
    if not is_flat:
        return add_indexed_token(b, logits, index, mask)
    length = b.op("Gather", b.op("Shape", logits), b.ints(1))
    index = b.op("Add", index, b.op("Mul", add_range(b, x, 0), length))
    return b.op("Gather", b.op("Flatten", logits, axis=2), index)


def add_gathered_token(b, x, mask):
    """sentence-transformers' last token: found in the flipped mask, and multiplied by the mask."""
    flipped = b.op("Slice", mask, b.ints(-1), b.ints(-(2**63)), b.ints(1), b.ints(-1))
    offset = b.op("ArgMax", b.op("Cast", flipped, to=TensorProto.FLOAT), axis=1)
    last = b.op("Sub", b.op("Gather", b.op("Shape", x), b.ints(1)), b.ints(1))
    index = b.op("Unsqueeze", b.op("Tile", b.op("Sub", last, offset), b.ints(1, WIDTH)), b.ints(1))
    weights = b.op("Cast", b.op("Unsqueeze", mask, b.ints(2)), to=get_onnx_type(b))
    return b.op(
        "Squeeze", b.op("GatherElements", b.op("Mul", x, weights), index, axis=1), b.ints(1)
    )


def add_masked_rows(b, x, mask):
    is_live = b.op("Cast", b.op("Unsqueeze", mask, b.ints(2)), to=TensorProto.BOOL)
    return b.op("Where", is_live, x, 0.0)


def make_position_head(position):
    return lambda b, x, mask: b.op("Gather", x, b.const(position, np.int64), axis=1)


PACKABLE_HEADS = {
    "first": make_position_head(0),
    "second": make_position_head(1),
    "final": make_position_head(-1),
    "last_token": add_last_token,
    "from_end": add_token_from_end,
    "argmax": add_argmax_token,
    "flat_argmax": lambda b, x, mask: add_argmax_token(b, x, mask, is_flat=True),
    "gathered": add_gathered_token,
    "masked_mean": add_masked_mean,
    "masked_max": add_masked_max,
    "masked_rows": add_masked_rows,
}


def get_onnx_type(b):
    return TensorProto.FLOAT16 if b.dtype == np.float16 else TensorProto.FLOAT


@dataclass(frozen=True)
class Transformer:
    """Two layers on `x` and `mask`. With `has_bias`, a third input indexes a bias table."""

    head: object = PACKABLE_HEADS["first"]
    dtype: type = np.float32
    is_causal: bool = False
    window: int = 0  # with `is_causal`
    has_bias: bool = False
    first_bias: float = 0.0  # is added to bucket 0
    is_additive: bool = False  # adds `(1 - mask) * fill`, so the mask's values matter
    compares_mask: bool = False  # a key is visible where the mask is 1, not where it is nonzero
    mask_dtype: type = np.int64
    fill: float | None = None  # default: the lowest finite value
    width: int = WIDTH
    rope: Rope | None = None  # its cos and sin are the last two inputs, and differ by sequence

    def make_model(self):
        b = Builder(17, self.dtype, sizes=[{"batch": 1, "length": 2}])
        x = b.input("batch", "length", self.width)
        mask = b.input_with_values(["batch", "length"], np.ones((1, 2), self.mask_dtype))
        bias = self._add_bias(b) if self.has_bias else None
        tables = [b.input("batch", 1, "length", width) for width in self._list_table_widths()]
        for _ in range(2):
            attended = b.op("Add", self._add_attention(b, x, mask, bias, tables), x)
            x = b.op("LayerNormalization", attended, *b.norm_params(self.width))
            hidden = b.gelu_erf(b.linear(x, self.width, 2 * self.width))
            x = b.op("Add", b.linear(hidden, 2 * self.width, self.width), x)
            x = b.op("LayerNormalization", x, *b.norm_params(self.width))
        outputs = self.head(b, x, mask)
        return b.build_case(*([outputs] if isinstance(outputs, str) else outputs)).model

    def make_feed(self, model, mask, seed=0):
        rng, length = np.random.default_rng(seed), mask.shape[1]
        arrays = [rng.standard_normal((*mask.shape, self.width)).astype(self.dtype)]
        arrays.append(mask.astype(self.mask_dtype))
        arrays += [rng.integers(0, BIAS_BUCKETS, (length, length))] * self.has_bias
        for width in self._list_table_widths():
            arrays.append(rng.uniform(-1, 1, (len(mask), 1, length, width)).astype(self.dtype))
        return {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}

    def _add_bias(self, b):
        table = b.random(BIAS_BUCKETS, 2)
        table[0] += self.first_bias
        buckets = b.input_with_values(["length", "length"], np.zeros((2, 2), np.int64))
        heads_first = b.op("Transpose", b.op("Gather", b.const(table), buckets), perm=[2, 0, 1])
        return b.op("Unsqueeze", heads_first, b.ints(0))

    def _list_table_widths(self):
        return [self.rope.table_width] * 2 if self.rope else []

    def _add_attention(self, b, x, mask, bias, tables=()):
        width, fill = self.width, self.fill or float(np.finfo(self.dtype).min)
        q, k, v = (b.heads(b.linear(x, width, width), 2, width // 2) for _ in range(3))
        if self.rope:
            q, k = (self.rope.add_rotation(b, heads, *tables) for heads in (q, k))
        k = b.op("Transpose", k, perm=[0, 1, 3, 2])
        scores = b.op("Mul", b.op("MatMul", q, k), (width // 2) ** -0.5)
        scores = b.op("Add", scores, bias) if bias else scores
        keys = b.op("Unsqueeze", mask, b.ints(1, 2))
        if self.is_causal:
            length = b.op("Gather", b.op("Shape", x), b.const(1, np.int64))
            positions = b.op("Range", b.const(0, np.int64), length, b.const(1, np.int64))
            is_earlier = b.op("LessOrEqual", positions, b.op("Unsqueeze", positions, b.ints(1)))
        if self.window:
            starts = b.op("Sub", b.op("Unsqueeze", positions, b.ints(1)), b.ints(self.window))
            is_earlier = b.op("And", is_earlier, b.op("Greater", positions, starts))
        if self.is_additive:
            scores = b.op("Where", is_earlier, scores, fill) if self.is_causal else scores
            absent = b.op("Sub", 1.0, b.op("Cast", keys, to=get_onnx_type(b)))
            scores = b.op("Add", scores, b.op("Mul", absent, fill))
        else:
            is_visible = b.op("Cast", keys, to=TensorProto.BOOL)
            if self.compares_mask:
                is_visible = b.op("Equal", keys, b.const(1, self.mask_dtype))
            is_visible = b.op("And", is_visible, is_earlier) if self.is_causal else is_visible
            scores = b.op("Where", is_visible, scores, fill)
        context = b.op("MatMul", b.op("Softmax", scores, axis=-1), v)
        return b.linear(b.merge_heads(context, width), width, width)


def make_mask_row(rng, length, kind):
    begin, end = np.sort(rng.choice(length + 1, 2, replace=False))
    begin = {"full": 0, "right": 0, "soft": 0, "two": 0}.get(kind, begin)
    end = {"full": length, "left": length, "single": begin + 1, "empty": begin}.get(kind, end)
    row = np.zeros(length)
    row[begin:end] = 1
    if kind == "gapped":
        row[rng.random(length) < 0.4] = 0
    elif kind in ("soft", "two"):
        row[rng.integers(begin, end)] = 0.5 if kind == "soft" else 2
    return row


def make_random_mask(rng, batch, length, kinds=MASK_KINDS):
    return np.stack([make_mask_row(rng, length, kind) for kind in rng.choice(kinds, batch)])
