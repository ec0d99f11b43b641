"""Copies and reshapes that only rearrange the rows of each batch item become one GatherRows.

Swin's shifts, window partitions and patch merging are such chains. Each op is applied to the row
indices of one batch item, which proves the result for every batch size.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.schema import MAX_FEATURES, GatherRows

from ...analysis.shape_rules import RESHAPING_OPS
from ...ir.constants import Array, get_integer_list, is_constant
from ...ir.graph import Graph, NewNode, Node, Size, Tensor
from ...ir.rule import Replacement, Rule, Substitution
from ..fused_op import require_kernel_type
from .adjacency import is_between_fused_nodes, replace_nodes

COPYING_OPS = ("Concat", "Slice", "Transpose")
MIN_ROW_SIZE = 16  # elements; the kernel copies one row at a time
MAX_ROW_COUNT = 2**18  # of one batch item
MIN_COPY_RATIO = 2  # to the result's size, for a chain that is not between fused nodes


@dataclass(frozen=True)
class RowMap:
    """A tensor as rows of `source`. The last axis of `indices` counts rows, not elements."""

    source: Tensor
    batch: Size  # the varying factor of the first axis, or 1
    row_count: int  # of one batch item of the source
    row_size: int
    indices: Array  # of one batch item
    nodes: frozenset[Node] = frozenset()


def trace_rows(graph: Graph) -> dict[str, RowMap]:
    """By tensor name: the results of the ops that rearrange one earlier tensor."""
    maps: dict[str, RowMap] = {}
    for node in graph.sort_nodes():
        if not node.is_op(*COPYING_OPS, *RESHAPING_OPS):
            continue
        operands = [
            maps.get(tensor.name) or _make_identity_map(graph, tensor)
            for tensor in node.inputs[: None if node.op == "Concat" else 1]
        ]
        known = [operand for operand in operands if operand]
        if len(known) < len(operands) or len({operand.source.name for operand in known}) != 1:
            continue
        first, item = known[0], _get_item_shape(graph, node.outputs[0])
        if not item or item[0] != first.batch or item[1][-1] % first.row_size:
            continue
        shape = (*item[1][:-1], item[1][-1] // first.row_size)
        if math.prod(shape) > MAX_ROW_COUNT:
            continue
        indices = _apply_op(node, [operand.indices for operand in known], shape)
        if indices is not None and indices.shape == shape:
            nodes = frozenset([node]).union(*(operand.nodes for operand in known))
            maps[node.outputs[0].name] = RowMap(
                first.source, first.batch, first.row_count, first.row_size, indices, nodes
            )
    return maps


def _get_item_shape(graph: Graph, tensor: Tensor) -> tuple[Size, tuple[int, ...]] | None:
    """The batch size and one item's shape, if only a factor of the first axis varies."""
    shape = graph.get_shape(tensor) or ()
    if len(shape) < 2:
        return None
    factor, batch = shape[0].as_coeff_Mul()
    sizes = factor, *shape[1:]
    if not batch.is_integer or not all(size.is_Integer and size > 0 for size in sizes):
        return None
    return batch, tuple(map(int, sizes))


def _make_identity_map(graph: Graph, tensor: Tensor) -> RowMap | None:
    if not (item := _get_item_shape(graph, tensor)):
        return None
    batch, (*rows, row_size) = item
    row_count = math.prod(rows)
    if not MIN_ROW_SIZE <= row_size <= MAX_FEATURES or row_count > MAX_ROW_COUNT:
        return None
    return RowMap(tensor, batch, row_count, row_size, np.arange(row_count).reshape(*rows, 1))


def _apply_op(node: Node, operands: list[Array], shape: tuple[int, ...]) -> Array | None:
    """None if the op may mix batch items or split rows."""
    indices, rank = operands[0], operands[0].ndim
    if node.op in RESHAPING_OPS:
        return indices.reshape(shape) if indices.size == math.prod(shape) else None
    if node.op == "Transpose":
        order = node.attrs.get("perm", [rank - 1])
        return indices.transpose(order) if (order[0], order[-1]) == (0, rank - 1) else None
    if node.op == "Concat":
        axis = node.attrs["axis"] % rank
        others = {part.shape[:axis] + part.shape[axis + 1 :] for part in operands}
        return np.concatenate(operands, axis) if axis and len(others) == 1 else None
    starts, ends = get_integer_list(node, "starts", 1), get_integer_list(node, "ends", 2)
    axes = get_integer_list(node, "axes", 3)
    steps = get_integer_list(node, "steps", 4) if node.get_optional_input(4) else [1] * rank
    if not (starts and ends and axes and steps) or min(steps) < 1:
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        if axis % rank in (0, rank - 1):
            return None
        indices = indices[(*[slice(None)] * (axis % rank), slice(start, end, step))]
    return indices


def convert_to_gather(
    graph: Graph, node: Node, maps: dict[str, RowMap]
) -> Replacement | Substitution | None:
    result = node.outputs[0]
    rows = maps.get(result.name)
    if not rows or not _is_complete_chain(graph, node, maps):
        return None
    copied_count = sum(
        maps[member.outputs[0].name].indices.size
        for member in rows.nodes
        if member.op in COPYING_OPS
    )
    is_identity = np.array_equal(rows.indices.ravel(), np.arange(rows.row_count))
    shape, data = graph.get_shape(result) or (), rows.source
    is_profitable = (
        is_identity
        or copied_count >= MIN_COPY_RATIO * rows.indices.size
        or is_between_fused_nodes(data, result)
    )
    if not copied_count or not is_profitable or is_constant(data):
        return None

    if is_identity and graph.get_shape(data) == shape and result.name not in graph.externally_used:
        return Substitution([data])
    nodes = [node, *sorted(rows.nodes - {node}, key=lambda member: member.position)]
    if is_identity:
        target = graph.add_literal("sizes", [-1, *map(int, shape[1:])])
        return Replacement(nodes, [NewNode(Node("Reshape"), [data, target], [result])])
    spec = GatherRows(require_kernel_type(graph, data), rows.row_count, rows.row_size)
    indices = graph.add_literal("rows", rows.indices, np.int32)
    return replace_nodes(graph, nodes, spec, [indices, data])


def _is_complete_chain(graph: Graph, last: Node, maps: dict[str, RowMap]) -> bool:
    """Whether the chain ends at `last`, and no other node reads its intermediate values."""
    result = last.outputs[0]
    nodes = maps[result.name].nodes
    if result.outputs and all(consumer.outputs[0].name in maps for consumer in result.outputs):
        return False
    return nodes <= graph.nodes and all(
        graph.is_used_only_by(member.outputs[0], nodes) for member in nodes - {last}
    )


RULE = Rule("gather-rows", (*COPYING_OPS, *RESHAPING_OPS), convert_to_gather, make_state=trace_rows)
