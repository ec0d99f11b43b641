"""The definition of Attention."""

import numpy as np
from onnx import TensorProto

from onnxopt.custom_ops.schema import (
    Attention,
    Causality,
    ElementType,
    HeadLayout,
    IndexType,
    MaskIndexing,
    MaskKind,
)

from .builder import FunctionBuilder, Operand

ROLES = "query", "key", "value"


def define_attention(spec: Attention, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    query, key, value = (
        read_heads(builder, spec, builder.add_input(role, spec.output_type), role) for role in ROLES
    )
    position_bias = _add_position_bias(builder, spec, query, key) if spec.is_disentangled else ""
    bias, mask = add_score_inputs(builder, spec)
    return builder, [attend(builder, spec, query, key, value, position_bias or bias, mask)]


def _add_position_bias(builder: FunctionBuilder, spec: Attention, query: str, key: str) -> str:
    tables, indices = builder.add_input("tables", spec.output_type), builder.add_input("indices")
    positions = builder.add_range(builder.add_scalar_size(query, 2))
    distances = builder("Sub", builder("Unsqueeze", positions, axes=[1]), positions)
    max_distance = builder("Div", builder.add_size(indices, 1), [2])
    # Clip takes no integers at opset 11.
    columns = builder("Add", distances, max_distance)
    columns = builder("Where", builder("Less", columns, [0]), [0], columns)
    last_column = builder("Mul", max_distance, [2])
    columns = builder("Where", builder("Greater", columns, last_column), last_column, columns)

    def gather_products(term: int, rows: str, columns: str) -> str:
        table, term_indices = (
            builder("Gather", x, builder.add_constant(term, np.int64)) for x in (tables, indices)
        )
        products = builder("MatMul", rows, builder("Transpose", table, perm=[0, 2, 1]))
        shape = builder("Concat", builder.add_size(rows, 0), [spec.heads, 1, 1], axis=0)
        selected = builder("Expand", builder("Gather", term_indices, columns), shape)
        return builder("GatherElements", products, selected, axis=3)

    by_key = gather_products(1, key, builder("Transpose", columns, perm=[1, 0]))
    by_key = builder("Transpose", by_key, perm=[0, 1, 3, 2])
    return builder("Mul", builder("Add", gather_products(0, query, columns), by_key), spec.scale)


def add_score_inputs(builder: FunctionBuilder, spec: Attention) -> tuple[str, str]:
    """The bias and the mask, each "" if the node has none."""
    bias = builder.add_input("bias", spec.output_type) if spec.has_bias else ""
    return bias, builder.add_input("mask") if spec.mask is not MaskKind.NONE else ""


def attend(
    builder: FunctionBuilder,
    spec: Attention,
    query: str,
    key: str,
    value: str,
    bias: str = "",
    mask: str = "",
    diagonals: str = "",
) -> str:
    """The node's output, from split heads. `diagonals` replaces those that `causal` implies."""
    if spec.key_value_heads != spec.heads:
        indices = [head * spec.key_value_heads // spec.heads for head in range(spec.heads)]
        key, value = (builder("Gather", x, indices, axis=1) for x in (key, value))
    scores = builder("MatMul", query, builder("Transpose", key, perm=[0, 1, 3, 2]))
    if spec.scale != 1:
        scores = builder("Mul", scores, spec.scale)
    if spec.softcap:
        scores = builder("Mul", builder("Tanh", builder("Div", scores, spec.softcap)), spec.softcap)
    if bias:
        scores = builder("Add", scores, bias)
    scores = _apply_mask(builder, spec, scores, query, value, mask, diagonals)
    weights = builder("Softmax", scores, axis=3)
    if spec.zeros_nan_rows and spec.zeros_only_masked_rows:
        weights = builder("Where", _find_masked_rows(builder, scores), 0.0, weights)
    elif spec.zeros_nan_rows:
        weights = builder("Where", builder("IsNaN", weights), 0.0, weights)
    context = builder("MatMul", weights, value)
    if spec.output_layout is HeadLayout.MERGED:
        transposed = builder("Transpose", context, perm=[0, 2, 1, 3])
        width = spec.heads * spec.head_size
        target: Operand = [0, 0, width]
        if spec.keeps_query_batch:
            batch = builder.add_size(query, 0)
            is_empty = builder("Cast", builder("Equal", batch, [0]), to=TensorProto.INT64)
            length = builder("Sub", is_empty, [1])  # -1 is undefined for an empty batch; 0 copies
            target = builder("Concat", batch, length, [width], axis=0)
        context = builder("Reshape", transposed, target)
    return builder.cast(context, builder.compute_type, spec.output_type)


def read_heads(builder: FunctionBuilder, spec: Attention, x: str, role: str) -> str:
    """The query, key or value as [batch, its heads, length, head size]."""
    if getattr(spec, f"{role}_layout") is HeadLayout.SPLIT:
        return x
    offset = getattr(spec, f"{role}_offset")
    count = spec.heads if role == "query" else spec.key_value_heads
    columns = builder("Slice", x, [offset], [offset + count * spec.head_size], [2])
    heads = builder("Reshape", columns, [0, 0, count, spec.head_size])
    return builder("Transpose", heads, perm=[0, 2, 1, 3])


def _find_masked_rows(builder: FunctionBuilder, scores: str) -> str:
    """Where all scores are -inf. ReduceMax of the scores themselves may drop a NaN."""
    is_visible = builder("Not", builder("Equal", scores, -np.inf))
    flags = builder.cast(is_visible, IndexType.BOOL, builder.compute_type)
    return builder("Equal", builder("ReduceMax", flags, axes=[3]), 0.0)


def _read_key_mask(
    builder: FunctionBuilder, spec: Attention, mask: str, query: str, value: str
) -> str:
    """The mask as [batch, keys], where either axis may broadcast."""
    if spec.mask_indexing is MaskIndexing.BROADCAST:
        return builder("Slice", mask, [0], builder.add_size(value, 2), [1])
    batch, columns = builder.add_scalar_size(query, 0), builder.add_scalar_size(value, 2)
    one = builder.add_constant(1, np.int64)
    if spec.mask_indexing is MaskIndexing.RESHAPED:
        divisor = builder("Where", builder("Less", batch, one), one, batch)
        width = builder("Div", builder("Size", mask), divisor)
    else:
        width = builder.add_scalar_size(mask, 1)
    if spec.mask_indexing is not MaskIndexing.FLAT:
        columns = builder("Where", builder("Equal", width, one), one, columns)
    starts = builder("Mul", builder("Unsqueeze", builder.add_range(batch), axes=[1]), width)
    indices = builder("Add", starts, builder.add_range(columns))
    return builder("Gather", builder("Reshape", mask, [-1]), indices)


def _apply_mask(
    builder: FunctionBuilder,
    spec: Attention,
    scores: str,
    query: str,
    value: str,
    mask: str,
    diagonals: str,
) -> str:
    if spec.mask in (MaskKind.KEYS, MaskKind.KEY_WEIGHTS):
        mask = builder("Unsqueeze", _read_key_mask(builder, spec, mask, query, value), axes=[1, 2])

    visible = ""
    if spec.is_banded:
        queries, keys = builder.add_scalar_size(query, 2), builder.add_scalar_size(value, 2)
        uses_mask = mask and spec.causal_uses_mask_columns
        columns = builder.add_scalar_size(mask, -1) if uses_mask else keys
        if uses_mask and spec.sliding_window:  # one column stands for every query too
            queries = builder(
                "Where",
                builder("Equal", columns, builder.add_constant(1, np.int64)),
                columns,
                queries,
            )
        diagonals = diagonals or make_diagonals(builder, spec, queries, keys)
        visible = _make_band_mask(builder, spec, diagonals, columns)
    if spec.mask in (MaskKind.KEYS, MaskKind.FULL):
        present = builder.cast(mask, spec.mask_type, IndexType.BOOL)
        if spec.masks_queries:
            visible = builder("Transpose", present, perm=[0, 1, 3, 2])
        visible = builder("And", visible, present) if visible else present
    if visible and spec.fill_replaces:
        scores = builder("Where", visible, scores, spec.fill)
    elif visible:
        scores = builder("Add", scores, builder("Where", visible, 0.0, spec.fill))

    if spec.mask is MaskKind.KEY_WEIGHTS:
        absent = builder("Sub", 1.0, builder.cast(mask, spec.mask_type, builder.compute_type))
        scores = builder("Add", scores, builder("Mul", absent, spec.weight_fill))
    return scores


def make_diagonals(builder: FunctionBuilder, spec: Attention, queries: str, keys: str) -> str:
    """Each query's own key, as a column."""
    diagonals = builder.add_range(queries)
    if spec.causal is Causality.BOTTOM_RIGHT:
        diagonals = builder("Add", diagonals, builder("Sub", keys, queries))
    return builder("Unsqueeze", diagonals, axes=[1])


def _make_band_mask(builder: FunctionBuilder, spec: Attention, diagonals: str, columns: str) -> str:
    """Where causality and the sliding window leave a key visible."""
    distances = builder("Sub", diagonals, builder.add_range(columns))
    min_distance = 1 - spec.sliding_window if spec.causal is Causality.NONE else 0
    visible = builder("Greater", distances, [min_distance - 1])
    if spec.sliding_window:
        visible = builder("And", visible, builder("Less", distances, [spec.sliding_window]))
    return visible
