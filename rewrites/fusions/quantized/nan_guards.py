"""Drops `Where(IsNaN(p), 0, p)` after a Softmax of rounded scores and a finite mask."""

import math

import numpy as np

from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, Node, Tensor, get_producer
from ...ir.qdq import INT8_RULE_NAME, ROUNDING
from ...ir.rule import Rule, Substitution
from .parameters import VIEW_OPS

MAX_DEPTH = 8


def drop_nan_guard(graph: Graph, node: Node) -> Substitution | None:
    if node.domain:
        return None
    condition, _, weights = node.inputs
    test, softmax = get_producer(condition, "IsNaN"), get_producer(weights, "Softmax")
    if not test or not softmax or test.inputs[0] is not weights:
        return None
    shape, result = graph.get_shape(weights), node.outputs[0]
    if result.name in graph.externally_used or shape is None or shape != graph.get_shape(result):
        return None
    if graph.get_dtype(weights) != np.float32:
        return None
    is_finite = math.isfinite(_compute_magnitude_bound(softmax.inputs[0]))
    return Substitution([weights]) if is_finite else None


def _compute_magnitude_bound(tensor: Tensor, depth: int = MAX_DEPTH) -> np.float32:
    """Not finite if an element may not be."""
    if is_constant(tensor):
        return np.float32(np.abs(load_values(tensor)).max(initial=0))
    node = get_producer(tensor, ROUNDING, "Add", "Where", "Expand", *VIEW_OPS)
    if not node or not depth:
        return np.float32(np.inf)
    if node.op == ROUNDING:
        return np.float32(255 * node.attrs["scale"])
    operands = {"Add": node.inputs, "Where": node.inputs[1:]}.get(node.op, node.inputs[:1])
    bounds = np.array([_compute_magnitude_bound(x, depth - 1) for x in operands])
    with np.errstate(over="ignore"):
        return np.float32(bounds.sum() if node.op == "Add" else bounds.max())


RULE = Rule(INT8_RULE_NAME, ("Where",), drop_nan_guard)
