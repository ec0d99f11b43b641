"""Horizontal fusion: Linears of one input become a Linear and a Split, which Attention skips.

So do GroupNorm and Rotary, and one Rotary then serves both the query and the key.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from onnxopt.custom_ops.schema import (
    HEAD_ALIGNMENT,
    Attention,
    EpilogueOp,
    GroupNorm,
    HeadLayout,
    Linear,
    OperandKind,
    Operation,
    Rotary,
)

from ...analysis.views import get_column_range
from ...ir.constants import load_values
from ...ir.graph import (
    Graph,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_consumers,
    get_producer,
)
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused
from .weights import Columns, can_combine, get_bias, rearrange_weight

ROLES = ("query", "key", "value")
# With fewer input features, the Split's copy is no longer small beside the GEMM.
MIN_FEATURES_TO_SPLIT = 256
MIN_OPSET_WITH_SPLIT_INPUT = 13


def merge_linears(graph: Graph, node: Node, visited: set[Node]) -> Replacement | None:
    if not node.is_fused or node in visited or not _is_mergeable(graph, node):
        return None
    data = node.inputs[2]
    nodes = [
        other
        for other in get_consumers(data)
        if _is_mergeable(graph, other) and other.inputs[2] is data
    ]
    # Those that their consumers read in place need no Split, so they are merged separately.
    in_place = [other for other in nodes if _is_only_read_in_place(graph, other.outputs[0])]
    if len(in_place) > 1:
        nodes = (
            in_place if node in in_place else [other for other in nodes if other not in in_place]
        )
    visited.update(nodes)  # each of them would find the same group
    linears = [linear for other in nodes if (linear := as_fused(other, Linear))]
    if len(linears) < 2 or not can_combine(graph, linears):
        return None
    if nodes != in_place and linears[0].spec.in_features < MIN_FEATURES_TO_SPLIT:
        return None
    merged = _make_merged_linear(graph, linears)
    widths = [linear.spec.out_features for linear in linears]
    results = [linear.outputs[0] for linear in linears]
    if graph.opset >= MIN_OPSET_WITH_SPLIT_INPUT:
        split = NewNode(
            Node("Split", axis=-1), [*merged.outputs, graph.add_literal("widths", widths)], results
        )
    else:
        split = NewNode(Node("Split", axis=-1, split=widths), merged.outputs, results)
    return Replacement(nodes, [merged.build(graph), split])


def _is_mergeable(graph: Graph, node: Node) -> bool:
    linear = as_fused(node, Linear)
    return bool(
        linear
        and linear.spec.out_features % HEAD_ALIGNMENT == 0
        and graph.get_shape(linear.outputs[0])
        and get_bias(linear, linear.spec.epilogue) is not None
        and can_combine(graph, [linear])
    )


def _is_only_read_in_place(graph: Graph, tensor: Tensor) -> bool:
    return tensor.name not in graph.externally_used and all(
        op
        and {i for i, x in enumerate(op.inputs) if x is tensor}
        <= _get_offset_attributes(op.spec).keys()
        for op in map(_as_column_reader, get_consumers(tensor))
    )


def _make_merged_linear(graph: Graph, linears: list[FusedOp[Linear]]) -> FusedOp[Linear]:
    first, width = linears[0], sum(linear.spec.out_features for linear in linears)
    operands, epilogue = [], []
    if any(linear.spec.epilogue for linear in linears):
        biases = (get_bias(linear, linear.spec.epilogue) for linear in linears)
        column = np.concatenate([bias for bias in biases if bias is not None])
        operands.append(graph.add_literal("merged_bias", column, column.dtype))
        epilogue.append(EpilogueOp(Operation.ADD, OperandKind.COLUMN, first.spec.output_type))

    rows = (graph.get_shape(first.outputs[0]) or ())[:-1]
    info = TensorInfo(graph.get_dtype(first.outputs[0]), (*rows, sympy.Integer(width)))
    merged = replace(
        first,
        spec=replace(first.spec, epilogue=tuple(epilogue)),
        outputs=(graph.add_variable(f"{first.name}_merged", info),),
        replaces=tuple(op for linear in linears for op in linear.replaces),
    )
    gemms = [[Columns.select_all(linear) for linear in linears]]
    return rearrange_weight(graph, merged, "merged", gemms, operands)


def bypass_split(graph: Graph, node: Node) -> Replacement | None:
    consumer = _as_column_reader(node)
    if not consumer:
        return None
    inputs, offsets = list(consumer.inputs), {}
    for index, name in _get_offset_attributes(consumer.spec).items():
        if (split := get_producer(inputs[index], "Split")) is None:
            continue
        columns, shape = get_column_range(graph, inputs[index]), graph.get_shape(split.inputs[0])
        if columns and shape and columns[0] % HEAD_ALIGNMENT == shape[-1] % HEAD_ALIGNMENT == 0:
            inputs[index] = split.inputs[0]
            offsets[name] = getattr(consumer.spec, name) + columns[0]
    if not offsets:
        return None
    moved = replace(consumer, spec=replace(consumer.spec, **offsets), inputs=tuple(inputs))
    return Replacement([node], [moved.build(graph)])


def _as_column_reader(node: Node) -> FusedOp[Any] | None:
    return as_fused(node, Attention) or as_fused(node, Rotary) or as_fused(node, GroupNorm)


def _get_offset_attributes(spec: Attention | Rotary | GroupNorm) -> dict[int, str]:
    """By the index of each input that is a range of columns: the attribute with its offset."""
    if isinstance(spec, GroupNorm):
        return {spec.ADDEND_INPUT - 1: "addend_offset"} if spec.has_addend else {}
    if isinstance(spec, Rotary):
        return {0: "offset"}
    return {
        index: f"{role}_offset"
        for index, role in enumerate(ROLES)
        if getattr(spec, f"{role}_layout") is HeadLayout.MERGED
    }


def merge_rotaries(graph: Graph, node: Node) -> Replacement | None:
    """One Rotary for an Attention's query and key, if they are adjacent in one tensor."""
    attention = as_fused(node, Attention)
    if not attention:
        return None
    nodes = [producer for tensor in attention.inputs[:2] if (producer := get_producer(tensor))]
    rotaries = [rotary for producer in nodes if (rotary := as_fused(producer, Rotary))]
    if len(rotaries) != 2 or any(r.outputs[0] in attention.inputs[2:] for r in rotaries):
        return None
    first, second = sorted(rotaries, key=lambda rotary: rotary.spec.offset)
    adjacent = replace(
        first.spec, heads=second.spec.heads, offset=first.spec.offset + first.spec.output_width
    )
    if second.spec != adjacent or second.inputs[:3] != first.inputs[:3]:
        return None
    if not all(graph.is_used_only_by(rotary.outputs[0], [node]) for rotary in rotaries):
        return None

    spec = replace(first.spec, heads=first.spec.heads + second.spec.heads)
    rows = (graph.get_shape(first.outputs[0]) or ())[:-1]
    info = TensorInfo(graph.get_dtype(first.outputs[0]), (*rows, sympy.Integer(spec.output_width)))
    output = graph.add_variable(f"{first.name}_merged", info)
    inputs = first.inputs
    if spec.has_norm:
        scale = np.concatenate([load_values(rotary.inputs[-1]) for rotary in (first, second)])
        inputs = *inputs[:-1], graph.add_literal("head_scale", scale, scale.dtype)
    merged = FusedOp(first.name, spec, inputs, (output,), first.replaces + second.replaces)
    query_shift, key_shift = (rotary.spec.offset - spec.offset for rotary in rotaries)
    moved_spec = replace(
        attention.spec,
        query_offset=attention.spec.query_offset + query_shift,
        key_offset=attention.spec.key_offset + key_shift,
    )
    moved = replace(attention, spec=moved_spec, inputs=(output, output, *attention.inputs[2:]))
    return Replacement([*nodes, node], [merged.build(graph), moved.build(graph)])


RULE = Rule("siblings", ("Linear",), merge_linears, make_state=lambda _: set())
BYPASS_SPLIT = Rule(
    "siblings", ("Attention", "CachedAttention", "Rotary", "GroupNorm"), bypass_split
)
MERGE_ROTARIES = Rule("siblings", ("Attention",), merge_rotaries)
