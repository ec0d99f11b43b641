"""DeBERTa's content-to-position and position-to-content scores, as inputs of the Attention op.

Each is `GatherElements(rows @ table, indices)`, of the queries or, transposed, of the keys.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...analysis.distances import DistanceEvaluator
from ...analysis.sizes import Undecidable
from ...ir.constants import Array, get_scalar, is_constant, load_values, match_scalar_multiply
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from .heads import HeadGeometry, Source, find_sources

MAX_STORED_DISTANCE = 2**14


@dataclass(frozen=True)
class PositionTerm:
    gather: Node
    matmul: Node
    scale: float  # relative to the factor of `query @ key` at that point of the graph
    is_transposed: bool


PositionTerms = tuple[PositionTerm, PositionTerm]  # of the queries, and of the keys


def match_position_terms(graph: Graph, bias: Tensor, score_scale: float) -> PositionTerms | None:
    """The two terms of which `bias` is the sum."""
    shape = graph.get_shape(bias) or ()
    terms = _list_terms(graph, bias, 1 / score_scale) if len(shape) == 3 else None
    if not terms or any(graph.get_shape(term.gather.outputs[0]) != shape for term in terms):
        return None
    terms.sort(key=lambda term: term.is_transposed)
    return (terms[0], terms[1]) if [t.is_transposed for t in terms] == [False, True] else None


def _list_terms(graph: Graph, tensor: Tensor, scale: float) -> list[PositionTerm] | None:
    if (node := get_producer(tensor)) is None:
        return [] if get_scalar(graph, tensor, tensor) == 0 else None
    if scaling := match_scalar_multiply(graph, node):
        return _list_terms(graph, scaling[0], scale * scaling[1])
    if node.is_op("Add"):
        left, right = (_list_terms(graph, operand, scale) for operand in node.inputs)
        return None if left is None or right is None else left + right
    if _swaps_last_axes(node):
        terms = _list_terms(graph, node.inputs[0], scale)
        return terms and [replace(term, is_transposed=not term.is_transposed) for term in terms]
    if not node.is_op("GatherElements") or node.attrs.get("axis", 0) not in (-1, 2):
        return None
    matmul = get_producer(node.inputs[0], "MatMul")
    return [PositionTerm(node, matmul, scale, is_transposed=False)] if matmul else None


def _swaps_last_axes(node: Node) -> bool:
    return node.is_op("Transpose") and node.attrs.get("perm") == [0, 2, 1]


def build_position_inputs(
    graph: Graph, terms: PositionTerms, query: Source, key: Source, geometry: HeadGeometry
) -> tuple[Tensor, Tensor]:
    """The tables and the indices. Raises MatchFailure unless the terms are of these operands."""
    tables, indices = [], []
    for term, operand, role in zip(terms, (query, key), ("queries", "keys"), strict=True):
        rows, table_operand = term.matmul.inputs
        table = _load_table(graph, table_operand, geometry)
        expected = geometry.batch * geometry.heads, geometry.length, geometry.length
        sources = find_sources(graph, rows, geometry, scaled=True)
        source = next((s for s in sources if _is_same_heads(s, operand)), None)
        if source is None or graph.get_shape(term.gather.outputs[0]) != expected:
            raise MatchFailure(f"'{rows.name}' does not hold the attention's {role}")
        factor = term.scale * source.scale / (query.scale * key.scale)
        tables.append((table.astype(np.float64) * factor).astype(table.dtype))
        by_distance = _evaluate_indices(graph, term.gather.inputs[1], geometry, table.shape[1])
        indices.append(by_distance[::-1] if term.is_transposed else by_distance)
    if tables[0].shape != tables[1].shape:
        row_counts = " and ".join(str(table.shape[1]) for table in tables)
        raise MatchFailure(f"the position tables differ in size: they have {row_counts} rows")
    return (
        graph.add_literal("position_tables", np.stack(tables), tables[0].dtype),
        graph.add_literal("position_indices", _trim_distances(np.stack(indices)), np.int32),
    )


def _is_same_heads(a: Source, b: Source) -> bool:
    return a.tensor is b.tensor and (a.layout, a.heads, a.offset) == (b.layout, b.heads, b.offset)


def _load_table(graph: Graph, operand: Tensor, geometry: HeadGeometry) -> Array:
    """A MatMul's right operand as [heads, rows, head size], without its repeats along the batch."""
    tensor, is_transposed = operand, True
    while node := get_producer(tensor, "Tile", "Transpose"):
        before, after = (graph.get_shape(x) or () for x in (node.inputs[0], tensor))
        if not (_swaps_last_axes(node) if node.op == "Transpose" else before[1:] == after[1:]):
            break
        tensor, is_transposed = node.inputs[0], is_transposed != (node.op == "Transpose")
    has_batch = (graph.get_shape(operand) or ())[:1] == (geometry.batch * geometry.heads,)
    if has_batch and is_constant(tensor) and len(tensor.shape) == 3 and 0 not in tensor.shape:
        values = load_values(tensor).swapaxes(1, 2) if is_transposed else load_values(tensor)
        table = values[: geometry.heads]
        if len(values) % geometry.heads == 0 and (values.reshape(-1, *table.shape) == table).all():
            return table
    raise MatchFailure(f"'{operand.name}' is not one constant table for each head")


def _evaluate_indices(
    graph: Graph, indices: Tensor, geometry: HeadGeometry, row_count: int
) -> Array:
    make_evaluator = partial(DistanceEvaluator, graph, geometry.length)
    evaluator = graph.get_cached_analysis(("distances", geometry.length), make_evaluator)
    try:
        values = evaluator.evaluate(indices)
    except Undecidable:
        reason = f"'{indices.name}' may depend on more than the distance of two tokens"
        raise MatchFailure(reason) from None
    if not -row_count <= values.min() <= values.max() < row_count:
        raise MatchFailure(f"'{indices.name}' may be out of range for a table of {row_count} rows")
    return values


def _trim_distances(indices: Array) -> Array:
    """Without the distances, on both sides, beyond which no index changes."""
    center = indices.shape[1] // 2
    changes = np.flatnonzero((indices[:, 1:] != indices[:, :-1]).any(axis=0))
    max_distance = int(max(center - changes[0], changes[-1] + 1 - center)) if changes.size else 0
    if max_distance > MAX_STORED_DISTANCE:
        raise MatchFailure(f"position indices still change at distances over {MAX_STORED_DISTANCE}")
    return indices[:, center - max_distance : center + max_distance + 1]
