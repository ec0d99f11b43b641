"""Traces the weights, conditions and counts of a pooling formula back to a [batch, length] mask."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.nodes import to_element_type, to_numpy_dtype
from onnxopt.custom_ops.schema import MaskType

from ...analysis.shape_rules import RESHAPING_OPS
from ...ir.constants import get_scalar
from ...ir.graph import Graph, MatchFailure, Node, Shape, Size, Tensor, get_producer
from ...ir.pattern import Var, op
from .formulas import match_lower_bound, reduces_axis

IS_ZERO = op("Not", Var("x")) | op("Equal", Var("x"), 0)


@dataclass(frozen=True)
class MaskCount:
    """`max(sum(mask), min_count)` for each sequence, with the mask expanded to `length`."""

    mask: Tensor
    length: Size
    min_count: float


def require_mask_type(graph: Graph, tensor: Tensor) -> MaskType:
    dtype = graph.get_dtype(tensor)
    for mask_type in MaskType:
        if dtype is not None and to_numpy_dtype(mask_type) == dtype:
            return mask_type
    raise MatchFailure(f"no kernel takes '{tensor.name}' as a mask of type {dtype}")


def trace_weights(graph: Graph, tensor: Tensor) -> Tensor | None:
    """The mask of which the tensor, [batch, length] or [batch, length, any], repeats the values."""
    while (node := get_producer(tensor)) and _repeats_values(graph, node):
        tensor = node.inputs[0]
    return tensor if len(graph.get_shape(tensor) or ()) == 2 else None


def match_selection(
    graph: Graph, where: Node, is_mask: Callable[[Tensor], bool] = lambda tensor: False
) -> tuple[Tensor, Tensor, float] | None:
    """For `where(mask != 0, tokens, fill)`: the tokens, the mask and the fill.

    The mask is traced back as far as possible, or to a tensor for which `is_mask` holds.
    """
    condition, *branches = where.inputs
    if len(graph.get_shape(condition) or ()) != 3:
        return None
    if not (traced := _trace_condition(graph, condition, is_mask)):
        return None
    mask, is_negated = traced
    tokens, other = branches[::-1] if is_negated else branches
    fill = get_scalar(graph, other, tokens)
    return None if fill is None or math.isnan(fill) else (tokens, mask, fill)


def _trace_condition(
    graph: Graph, tensor: Tensor, is_mask: Callable[[Tensor], bool]
) -> tuple[Tensor, bool] | None:
    """The mask of a condition [batch, length, any], and whether it holds where that is 0."""
    is_negated = False
    while (node := get_producer(tensor)) and not is_mask(tensor):
        is_bool_cast = node.is_op("Cast") and graph.get_dtype(tensor) == np.bool_
        if IS_ZERO.match(graph, tensor):
            is_negated = not is_negated
        elif not is_bool_cast and not _repeats_values(graph, node):
            break
        tensor = node.inputs[0]
    return (tensor, is_negated) if len(graph.get_shape(tensor) or ()) == 2 else None


def trace_count(graph: Graph, tensor: Tensor, tokens: Tensor) -> MaskCount | None:
    """The count that the tensor holds along its first axis."""
    min_count = -math.inf
    while node := get_producer(tensor):
        if bounded := match_lower_bound(graph, tensor):
            tensor, min_count = bounded[0], max(min_count, bounded[1])
        elif is_compute_cast(graph, node, tokens) or changes_trailing_ones(graph, node):
            tensor = node.inputs[0]
        else:
            break
    if not node or not node.is_op("ReduceSum") or not reduces_axis(graph, node, 1):
        return None
    mask, shape = trace_weights(graph, node.inputs[0]), graph.get_shape(node.inputs[0]) or ()
    return None if mask is None else MaskCount(mask, shape[1], min_count)


def is_compute_cast(graph: Graph, node: Node, tokens: Tensor) -> bool:
    """A Cast to float32 or to the type of `tokens`, which a float32 accumulator makes redundant."""
    if not node.is_op("Cast"):
        return False
    dtype = graph.get_dtype(node.outputs[0])
    return dtype is not None and dtype in (np.dtype(np.float32), graph.get_dtype(tokens))


def changes_trailing_ones(graph: Graph, node: Node) -> bool:
    """A reshape that only appends or removes trailing axes of size 1."""
    if not node.is_op(*RESHAPING_OPS):
        return False
    shapes = graph.get_shape(node.inputs[0]), graph.get_shape(node.outputs[0])
    shorter, longer = sorted((shape or () for shape in shapes), key=len)
    return bool(shorter) and longer == (*shorter, *[1] * (len(longer) - len(shorter)))


def _repeats_values(graph: Graph, node: Node) -> bool:
    if not node.is_op("Cast", "Expand", *RESHAPING_OPS):
        return False
    source, result = node.inputs[0], node.outputs[0]
    before: Shape = graph.get_shape(source) or ()
    after: Shape = graph.get_shape(result) or ()
    if node.op == "Expand":
        return len(before) == len(after) == 3
    if node.op != "Cast":
        return (len(before), len(after)) == (2, 3) and changes_trailing_ones(graph, node)
    source_type, result_type = graph.get_dtype(source), graph.get_dtype(result)
    if (
        source_type is None
        or result_type is None
        or source_type not in map(to_numpy_dtype, MaskType)
    ):
        return False
    is_integer_to_float = source_type.kind in "bi" and to_element_type(result_type) is not None
    return is_integer_to_float or bool(np.can_cast(source_type, result_type))
