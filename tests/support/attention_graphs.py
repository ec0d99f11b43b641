"""Decomposed attention graphs, for a Builder."""

import numpy as np
from onnx import TensorProto

from tests.support.attention import LOWEST
from tests.support.builder import Builder, Case

HEADS = 4
HEAD_SIZE = 16
# Full, right-padded, left-padded, gapped and empty rows; then a single token.
MASKS = (
    np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0] * 5]),
    np.array([[1]]),
)


class AttentionBuilder(Builder):
    """Self-attention on an input of shape [B, S, 64], with a padding mask beside it."""

    def __init__(self, opset=17, dtype=np.float32, mask_type=np.int64, masks=MASKS):
        super().__init__(opset, dtype, sizes=[dict(zip("BS", m.shape, strict=True)) for m in masks])
        self.x = self.input("B", "S", HEADS * HEAD_SIZE)
        self.mask = self.input_with_values(["B", "S"], *(m.astype(mask_type) for m in masks))

    def project(self, heads=HEADS, **options):
        return self.heads(
            self.linear(self.x, HEADS * HEAD_SIZE, heads * HEAD_SIZE), heads, HEAD_SIZE, **options
        )

    def scores(self):
        return self.op("Div", self.op("MatMul", self.project(), self.project(keys=True)), 4.0)

    def unsqueeze(self, x, *axes):
        return (
            self.op("Unsqueeze", x, self.ints(*axes))
            if self.opset >= 13
            else self.op("Unsqueeze", x, axes=axes)
        )

    def length(self):
        return self.op("Gather", self.op("Shape", self.x), self.const(1, np.int64))

    def positions(self):
        return self.op("Range", self.const(0, np.int64), self.length(), self.const(1, np.int64))

    def padding_mask(self):
        return self.op("Cast", self.unsqueeze(self.mask, 1, 2), to=TensorProto.BOOL)

    def causal_mask(self, compare="LessOrEqual"):
        return self.op(compare, self.positions(), self.unsqueeze(self.positions(), 1))

    def sliced_table(self, values):
        end = self.unsqueeze(self.length(), 0)
        table = self.const(values[None, None], values.dtype)
        return self.op(
            "Slice", table, self.ints(0, 0), self.op("Concat", end, end, axis=0), self.ints(2, 3)
        )

    def weighted_mask(self, fill):
        present = self.op(
            "Cast",
            self.unsqueeze(self.mask, 1, 2),
            to=self.value_info("", []).type.tensor_type.elem_type,
        )
        return self.op("Mul", self.op("Sub", 1.0, present), fill)

    def masked_scores(self, visible, fill=LOWEST):
        return self.op("Add", self.scores(), self.op("Where", visible, 0.0, fill))

    def finish(self, scores, guard=False, axis=3, value=None):
        weights = self.op("Softmax", scores, axis=axis)
        if guard:
            weights = self.op("Where", self.op("IsNaN", weights), 0.0, weights)
        return self.build_case(
            self.merge_heads(self.op("MatMul", weights, value or self.project()), HEADS * HEAD_SIZE)
        )


def make_non_finite_attention_case(form: str, dtype: type, length: int) -> Case:
    """Each feed has NaN or infinity at position 0, which the mask leaves visible but in row 1."""
    poisoned = ["", "q", "k", "v", "qv", "qkv", "K"]  # an upper-case operand gets infinity
    b = Builder(23, dtype, sizes=[{}] * len(poisoned))

    def add_operand(role: str) -> str:
        values = [np.abs(b.random(1, 2, length, 16, std=0.5)) for _ in poisoned]
        for array, roles in zip(values, poisoned, strict=True):
            if role in roles.lower():
                array[0, 1, 0, 11] = np.nan if role in roles else np.inf
        return b.input_with_values(values[0].shape, *values)

    query, key, value = map(add_operand, "qkv")
    visible = np.ones((length, length), bool)
    visible[1] = False
    if form == "guarded":
        scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = b.op("Softmax", b.op("Add", scores, b.const(np.where(visible, 0, -np.inf))))
        guarded = b.op("Where", b.op("IsNaN", weights), 0.0, weights)
        return b.build_case(b.op("MatMul", guarded, value))
    if form == "op":
        return b.build_case(b.op("Attention", query, key, value))
    # With a non-finite key, row 1 would have it at a masked position, where results may differ.
    masks = [visible | ("k" in roles.lower()) for roles in poisoned]
    if form == "op with float mask":
        masks = [np.where(mask, 0, np.finfo(dtype).min).astype(dtype) for mask in masks]
    mask = b.input_with_values(visible.shape, *masks)
    return b.build_case(b.op("Attention", query, key, value, mask))
