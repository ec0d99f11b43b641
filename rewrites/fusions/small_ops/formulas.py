"""Parts that the pooling and normalization formulas share."""

import math

from ...ir.constants import get_integer_list, get_scalar
from ...ir.graph import Graph, Node, Tensor, get_producer


def reduces_axis(graph: Graph, node: Node, axis: int) -> bool:
    """Whether a reduction is over this axis alone."""
    rank = len(graph.get_shape(node.inputs[0]) or ())
    axes = get_integer_list(node, "axes", 1) or []
    return rank > 0 and [index % rank for index in axes] == [axis % rank]


def match_lower_bound(graph: Graph, tensor: Tensor) -> tuple[Tensor, float] | None:
    """For `max(value, bound)` with a constant bound, as a Clip or a Max: the value and bound."""
    node = get_producer(tensor, "Clip", "Max")
    if node is None or len(node.inputs) < 2 or node.get_optional_input(2) is not None:
        return None
    operands = list(node.inputs)[:2]
    for value, other in [operands, operands[::-1]] if node.op == "Max" else [operands]:
        bound = get_scalar(graph, other, value)
        if bound is not None and not math.isnan(bound):
            return value, bound
    return None
