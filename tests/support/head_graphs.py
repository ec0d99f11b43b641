"""The small nodes around an encoder, as exporters write them. Each follows a Norm."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.builder import Builder

FEATURES = 8
SIZES = [{"B": 3, "S": 5}, {"B": 1, "S": 1}]


class HeadBuilder(Builder):
    """`tokens` is [B, S, FEATURES]. In the first feed, the last sequence is fully masked."""

    def __init__(self, opset=18, dtype=np.float32, mask_dtype=np.int64, is_fused=True):
        super().__init__(opset, dtype, sizes=SIZES)
        self.tokens = self.input("B", "S", FEATURES)
        if is_fused:  # a Linear would take the mask's Mul into its epilogue
            self.tokens = self.affine(self.normalize(self.tokens), FEATURES)
        self.mask = self.add_mask(mask_dtype)

    def add_mask(self, dtype=np.int64):
        values = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0], [0] * 5])
        if np.dtype(dtype).kind == "f":
            values = values * np.linspace(0.1, 1, 5)
        return self.input_with_values(["B", "S"], values.astype(dtype), np.ones((1, 1), dtype))

    def with_axis(self, op_type, x, axis, **attributes):
        if self.opset >= (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.op(op_type, x, self.ints(axis), **attributes)
        return self.op(op_type, x, axes=[axis], **attributes)

    def cast(self, x, dtype=None):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)))

    def sum(self, x, axis=1, keepdims=0):
        return self.with_axis("ReduceSum", x, axis, keepdims=keepdims)

    def unsqueeze(self, x, axis=-1):
        return self.with_axis("Unsqueeze", x, axis)

    def expand_mask(self, shape=None):
        shape = shape or self.op("Shape", self.tokens)
        return self.cast(self.op("Expand", self.unsqueeze(self.mask), shape))

    def masked_mean(self, weights=None, count=None):
        weights = weights or self.expand_mask()
        count = count or self.op("Clip", self.sum(weights), 1e-9)
        return self.op("Div", self.sum(self.op("Mul", self.tokens, weights)), count)

    def l2_normalize(self, x, axis=-1, keepdims=1, shape=None):
        norm = self.op("Clip", self.with_axis("ReduceL2", x, axis, keepdims=keepdims), 1e-3)
        return self.op("Div", x, self.op("Expand", norm, shape or self.op("Shape", x)))

    def select(self, index, axis=1):
        return self.op("Gather", self.tokens, self.const(index, np.int64), axis=axis)

    def get_size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.ints(axis))


def add_mean_with_reference(b):
    """As the dynamo exporter writes it: the sizes are those of another input of the sum."""
    types = b.add_mask()
    total = b.op("Add", b.tokens, b.op("Gather", b.param(2, FEATURES), types))
    b.tokens = b.affine(b.normalize(total), FEATURES)
    shape = b.op("Concat", b.op("Shape", types), b.ints(FEATURES), axis=0)
    return b.masked_mean(b.expand_mask(shape))


def add_unexpanded_mean(b):
    count = b.op("Max", 1.0, b.cast(b.sum(b.mask, keepdims=1)))
    return b.masked_mean(b.unsqueeze(b.cast(b.mask)), count)


def add_mean_with_float32_sums(b):
    weights = b.expand_mask()
    total, count = (
        b.cast(b.sum(b.cast(x, np.float32))) for x in (b.op("Mul", b.tokens, weights), weights)
    )
    return b.op("Div", total, b.op("Max", count, 1e-3))


def add_selected_mean(b, fill=0.0):
    is_padding = b.op("Not", b.op("Cast", b.unsqueeze(b.mask), to=TensorProto.BOOL))
    total = b.sum(b.op("Where", is_padding, fill, b.tokens))
    return b.op("Div", total, b.cast(b.unsqueeze(b.sum(b.mask))))


def add_masked_max(b, padding=0.0):
    masked = b.op("Where", b.op("Equal", b.expand_mask(), padding), -100.0, b.tokens)
    return b.with_axis("ReduceMax", masked, 1, keepdims=0)


def add_masked_rows(b, fill=0.0, weights=None):
    return b.op("Where", b.op("Equal", weights or b.expand_mask(), 0.0), fill, b.tokens)


def add_sequence_range(b, source):
    zero, one = b.const(0, np.int64), b.const(1, np.int64)
    return b.op("Range", zero, b.op("Gather", b.op("Shape", source), zero), one)


def add_last_index(b):
    return b.op("Sub", b.sum(b.mask), b.const(1, np.int64))


def add_last_token(b, sequences=None, is_expanded=False):
    """`tokens[sequences, mask.sum(1) - 1]`. Older dynamo exports expand both to a common shape."""
    parts = sequences or add_sequence_range(b, b.tokens), add_last_index(b)
    if is_expanded:
        shape = b.op("Shape", b.op("Max", *parts))
        parts = (b.op("Expand", part, shape) for part in parts)
    return b.op("GatherND", b.tokens, b.op("Concat", *map(b.unsqueeze, parts), axis=-1))


def add_flat_selection(b, add_index, length_source=None):
    """`tokens[arange(batch), add_index(length)]`, as TorchScript exports it."""
    length = b.get_size(length_source or b.tokens, 1)
    offsets = b.op("Mul", add_sequence_range(b, b.tokens), length)
    index = b.op("Add", add_index(length), offsets)
    return b.op("Gather", b.op("Flatten", b.tokens, axis=2), index)


def add_wrapped_last_token(b, fmod=0, length_source=None):
    def add_index(length):
        return b.op("Mod", add_last_index(b), length, fmod=fmod)

    return add_flat_selection(b, add_index, length_source)


def add_gathered_token(b, is_masked=True, index=None, axis=1):
    """sentence-transformers' `gather(tokens * mask, 1, index).squeeze(1)`."""
    index = index or b.op("Tile", b.unsqueeze(add_last_index(b)), b.ints(1, FEATURES))
    tokens = b.op("Mul", b.tokens, b.expand_mask()) if is_masked else b.tokens
    gathered = b.op("GatherElements", tokens, b.unsqueeze(index, 1), axis=axis)
    return b.with_axis("Squeeze", gathered, 1)


def add_class_tokens(b, batch_source=None):
    shape = b.op("Concat", b.get_size(batch_source or b.tokens, 0), b.ints(1, 1), axis=0)
    parts = [b.op("Expand", b.param(1, count, FEATURES), shape) for count in (1, 2)]
    return b.op("Concat", *parts, b.tokens, axis=1)


def add_decomposed_l2(b):
    norm = b.op("Sqrt", b.sum(b.op("Mul", b.tokens, b.tokens), -1, keepdims=1))
    return b.op("Div", b.tokens, b.op("Max", norm, 3.0))


def add_computed_reshape(b, axis=0):
    target = b.op("Concat", b.get_size(b.tokens, axis), b.ints(-1, 2), axis=0)
    return b.op("Reshape", b.tokens, target)


# By name: the head, and the op or kind of each fused node after the first.
HEADS = {
    "first token": (lambda b: b.select(0), ["position"]),
    "final token": (lambda b: b.select(-1), ["position"]),
    "mean": (lambda b: b.with_axis("ReduceMean", b.tokens, 1, keepdims=0), ["mean"]),
    "embedder": (lambda b: b.l2_normalize(b.masked_mean()), ["masked_mean", "l2"]),
    "mean with reference": (add_mean_with_reference, ["layer", "masked_mean"]),
    "unexpanded mean": (add_unexpanded_mean, ["masked_mean"]),
    "mean with float32 sums": (add_mean_with_float32_sums, ["masked_mean"]),
    "selected mean": (add_selected_mean, ["selected_mean"]),
    "masked max": (add_masked_max, ["masked_max"]),
    "masked rows": (add_masked_rows, ["MaskRows"]),
    "class tokens": (add_class_tokens, ["PrependTokens"]),
    "decomposed l2": (add_decomposed_l2, ["l2"]),
    "softmax": (lambda b: b.op("Softmax", b.select(0)), ["position", "softmax"]),
    "flatten": (lambda b: b.op("Flatten", b.tokens), ["View"]),
    "computed reshape": (add_computed_reshape, ["View"]),
    "reshape chain": (lambda b: b.unsqueeze(b.op("Flatten", b.tokens, axis=2), 0), ["View"] * 2),
}


# Standard nodes compute the index of these.
INDEX_HEADS = {
    "last token": add_last_token,
    "last token by mask batch": lambda b: add_last_token(b, add_sequence_range(b, b.mask)),
    "expanded last token": lambda b: add_last_token(b, is_expanded=True),
    "wrapped last token": add_wrapped_last_token,
    "gathered token": lambda b: add_gathered_token(b, is_masked=False),
    "gathered masked token": add_gathered_token,
}


def make_head_case(name, *arguments, **options):
    b = HeadBuilder(*arguments, **options)
    case = b.build_case((INDEX_HEADS.get(name) or HEADS[name][0])(b))
    if name == "computed reshape":  # before opset 14, ONNX does not infer its rank
        (output,) = case.model.graph.output
        output.CopyFrom(b.value_info(output.name, [None] * 3))
    return case
