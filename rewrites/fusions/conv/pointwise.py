"""Arithmetic and activations that no GEMM's epilogue can take."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from onnxopt.custom_ops.schema import ElementType, EpilogueOp, OperandKind, Operation, Pointwise

from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Tensor
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import append_epilogue, match_epilogue_through
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from ..small_ops.adjacency import is_computed_by_fused_node, is_read_by_fused_node
from .standard_ops import ELEMENTWISE_OPS
from .transposes import (
    replace_with_fused,
    require_channel_count,
    to_nhwc,
)

SCALE_AND_SHIFT = tuple(
    EpilogueOp(operation, OperandKind.COLUMN, ElementType.F32)
    for operation in (Operation.MUL, Operation.ADD)
)


def fuse_batch_norm(graph: Graph, node: Node) -> Replacement:
    source, *parameters = node.inputs
    if len(node.outputs) > 1 or node.attrs.get("training_mode"):
        raise MatchFailure("it is in training mode")
    if not all(map(is_constant, parameters)):
        raise MatchFailure("its statistics are not constants")
    gain, shift, mean, variance = (load_values(tensor).astype(float) for tensor in parameters)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        columns = [
            graph.add_literal(node.label, x, np.float32) for x in (scale, shift - mean * scale)
        ]
    nhwc, element_type = to_nhwc(graph, source), require_kernel_type(graph, source)
    spec = Pointwise(
        require_channel_count(graph, nhwc), element_type, element_type, epilogue=SCALE_AND_SHIFT
    )
    return replace_with_fused(graph, node, spec, nhwc, *columns)


def start_pointwise(graph: Graph, node: Node) -> Replacement | None:
    result = node.outputs[0]
    # A skip norm's sum is left if the norm has absorbed a Cast, as in a 16-bit Gemma.
    is_lowered_sum = node.lowered_from and node.is_op("Add")
    if result.name not in graph.channels_last_names and not is_lowered_sum:
        return None
    return next(_iter_pointwise_replacements(graph, node, node.inputs), None)


def fuse_between_fused_nodes(graph: Graph, node: Node) -> Replacement | None:
    """A standard node would split their region, as DETR's sums of tokens and positions do."""
    if node.lowered_from:  # the contrib op takes one pass, and its parts would take one each
        return None
    values = [value for value in node.inputs if is_computed_by_fused_node(value)]
    with suppress(MatchFailure):  # any elementwise node is a candidate, so this is no near miss
        for change in _iter_pointwise_replacements(graph, node, values):
            if is_read_by_fused_node(change.new[0].outputs[0]):
                return change
    return None


def _iter_pointwise_replacements(
    graph: Graph, node: Node, values: Sequence[Tensor]
) -> Iterator[Replacement]:
    """One for each of `values` from which an epilogue reaches `node`."""
    for value in values:
        if is_constant(value) or graph.get_shape(value) != graph.get_shape(node.outputs[0]):
            continue
        element_type = require_kernel_type(graph, value)
        spec = Pointwise(require_channel_count(graph, value), element_type, element_type)
        if match := match_epilogue_through(graph, node, value, spec):
            start = FusedOp(make_fused_name(graph, node), spec, (value,), (), ())
            yield Replacement(match.nodes, [append_epilogue(start, match).build(graph)])


RULE = Rule("pointwise", ELEMENTWISE_OPS, start_pointwise)
BETWEEN_RULE = Rule("pointwise", ELEMENTWISE_OPS, fuse_between_fused_nodes)
