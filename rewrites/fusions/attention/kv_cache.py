"""An Attention over `concat(past, new)` keys and values becomes CachedAttention.

Each past input has its own length symbol. The op checks how those lengths relate, so its operands
and its mask are analyzed again under that relation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import sympy

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    Attention,
    CachedAttention,
    Causality,
    HeadLayout,
    Rotary,
)

from ...analysis.assumptions import assume_sizes
from ...analysis.inference import is_past_cache
from ...analysis.masks import ScoreGeometry
from ...analysis.origins import depends_on
from ...analysis.size_sources import expand_axis
from ...analysis.sizes import get_broadcast_operands
from ...analysis.views import VIEW_OPS
from ...ir.constants import load_values
from ...ir.graph import Graph, MatchFailure, Node, Size, Tensor, get_producer, skip_producers
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, list_replaced_ops
from .heads import HeadGeometry, Source, find_sources
from .scores import recover_dense_masks

LENGTH_AXIS = 2


@dataclass(frozen=True)
class _Append:
    nodes: list[Node]  # the last computes the present
    past: Tensor
    new: Source
    geometry: HeadGeometry  # of the new rows

    @property
    def present(self) -> Tensor:
        return self.nodes[-1].outputs[0]


@dataclass(frozen=True)
class _Assumption:
    """A relation between cache lengths, and the graph under it."""

    graph: Graph
    reference: Tensor | None = None  # that the op needs in order to check the relation
    surplus_rows: Size = sympy.S.Zero  # the reference's rows minus the past's


def fuse_cache(graph: Graph, node: Node) -> Replacement | None:
    attention = as_fused(node, Attention)
    if not attention or attention.spec.is_disentangled or attention.spec.masks_queries:
        return None
    key, value = (_match_append(graph, tensor) for tensor in attention.inputs[1:3])
    has_past = bool(key or value)
    if not has_past:
        key, value = (
            _match_first_append(graph, node, attention.spec, role) for role in ("key", "value")
        )
    if not key or not value or key.present is value.present:
        return None
    if key.geometry != value.geometry:
        raise MatchFailure("the new keys and the new values may differ in shape")
    reference = None
    if has_past:
        attention, reference = _select_assumption(graph, attention, key, value)

    nodes = [*key.nodes, *value.nodes, node]
    spec = replace(
        CachedAttention(**{f.name: getattr(attention.spec, f.name) for f in fields(Attention)}),
        key_value_heads=key.geometry.heads,
        key_layout=key.new.layout,
        key_offset=key.new.offset,
        value_layout=value.new.layout,
        value_offset=value.new.offset,
        has_past_reference=reference is not None,
    )
    query, _, _, *score_operands = attention.inputs
    inputs = query, key.new.tensor, value.new.tensor, *score_operands, key.past, value.past
    outputs = attention.outputs[0], key.present, value.present
    fused = FusedOp(attention.name, spec, inputs, outputs, list_replaced_ops(nodes))
    fused = _absorb_rotaries(graph, fused)
    if reference is not None:
        fused = replace(fused, inputs=(*fused.inputs, reference))
    if depends_on(graph, fused.inputs, nodes):
        raise MatchFailure("another of the attention's inputs is computed from the present cache")
    return Replacement(nodes, [fused.build(graph)])


def _match_append(graph: Graph, tensor: Tensor) -> _Append | None:
    """The Concat that `tensor` is a view of, if it joins two tensors along their length."""
    tensor = skip_producers(tensor, *VIEW_OPS)
    casts = []
    if (cast := get_producer(tensor, "Cast")) and graph.get_dtype(
        cast.inputs[0]
    ) == graph.get_dtype(tensor):
        casts, tensor = [cast], cast.inputs[0]
    concat = get_producer(tensor, "Concat")
    if not concat or len(concat.inputs) != 2 or concat.attrs["axis"] % 4 != LENGTH_AXIS:
        return None
    past, new = concat.inputs
    geometry = _get_geometry(graph, new)
    if not geometry or len(graph.get_shape(past) or ()) != 4:
        return None
    sources = (x for x in find_sources(graph, new, geometry) if x.heads == geometry.heads)
    return next((_Append([concat, *casts], past, source, geometry) for source in sources), None)


def _get_geometry(graph: Graph, split_heads: Tensor) -> HeadGeometry | None:
    match graph.get_shape(split_heads):
        case (batch, heads, length, head_size) if heads.is_Integer and head_size.is_Integer:
            return HeadGeometry(batch, int(heads), length, int(head_size))
    return None


def _match_first_append(graph: Graph, node: Node, spec: Attention, role: str) -> _Append | None:
    """A first step has no past, and outputs its keys and values with their heads split."""
    tensor = node.inputs[getattr(spec, f"{role.upper()}_INPUT")]
    layout, offset = (getattr(spec, f"{role}_{name}") for name in ("layout", "offset"))
    outputs = graph.get_cached_analysis("split heads", partial(_find_split_outputs, graph))
    present = outputs.pop((tensor.name, offset, spec.key_value_heads, spec.head_size), None)
    if present is None or layout is not HeadLayout.MERGED:
        return None
    geometry, transpose = _get_geometry(graph, present), get_producer(present)
    assert geometry and transpose
    rows = np.empty((1, geometry.heads, 0, geometry.head_size))
    empty = graph.add_literal("no_past", rows, to_numpy_dtype(spec.output_type))
    past = expand_axis(graph, empty, -4, geometry.batch, node)
    return _Append([transpose], past, Source(tensor, layout, geometry.heads, offset), geometry)


def _find_split_outputs(graph: Graph) -> dict[object, Tensor]:
    """Each output that holds split heads, by their merged tensor, offset, count and size."""
    transposed = (node.outputs[0] for node in graph.sort_nodes() if node.is_op("Transpose"))
    return {
        (source.tensor.name, source.offset, geometry.heads, geometry.head_size): output
        for output in transposed
        if output.name in graph.externally_used and (geometry := _get_geometry(graph, output))
        for source in find_sources(graph, output, geometry)
        if source.layout is HeadLayout.MERGED and source.heads == geometry.heads
    }


def _select_assumption(
    graph: Graph, attention: FusedOp[Attention], key: _Append, value: _Append
) -> tuple[FusedOp[Attention], Tensor | None]:
    """The attention with its simplest mask, and the reference that this takes, if any."""
    fallback = None
    for assumption in _iter_assumptions(graph, attention, key, value):
        operands = zip(attention.inputs[1:3], (key, value), strict=True)
        if not all(_reads_present(assumption.graph, attention.spec, *pair) for pair in operands):
            continue
        geometry = _get_score_geometry(assumption, attention)
        if simpler := recover_dense_masks(assumption.graph, attention, geometry):
            return simpler, assumption.reference
        fallback = fallback or (attention, assumption.reference)
    if not fallback:
        raise MatchFailure("the attention may read other rows than those of the present cache")
    return fallback


def _iter_assumptions(
    graph: Graph, attention: FusedOp[Attention], key: _Append, value: _Append
) -> Iterator[_Assumption]:
    """The past keys and values have one length. A reference may have another.

    But the op rejects two lengths if one gives a single key, so they never broadcast.
    """
    rows, value_rows = ((graph.get_shape(x.past) or ())[LENGTH_AXIS] for x in (key, value))
    keys = rows + key.geometry.length
    assumed = assume_sizes(graph, {value_rows: rows} if value_rows.is_Symbol else {})
    yield _Assumption(assumed)

    shapes = [assumed.get_shape(tensor) or () for tensor in attention.inputs[1:]]
    lengths = [shape[-2] for shape in shapes[:2]] + [shape[-1] for shape in shapes[2:] if shape]
    broadcast_lengths = set().union(*map(get_broadcast_operands, lengths))
    for reference in _list_reference_candidates(graph, attention, lengths):
        reference_rows = (assumed.get_shape(reference) or ())[LENGTH_AXIS]
        total = reference_rows + key.geometry.length
        if total in broadcast_lengths and reference_rows.is_Symbol and reference_rows != rows:
            yield _Assumption(assume_sizes(assumed, {reference_rows: rows}), reference)
        elif attention.spec.causal is not Causality.BOTTOM_RIGHT and reference_rows != rows:
            sliced = dict.fromkeys({sympy.Min(total, keys)} & broadcast_lengths, keys)
            yield _Assumption(assume_sizes(assumed, sliced), reference, reference_rows - rows)


def _list_reference_candidates(
    graph: Graph, attention: FusedOp[Attention], lengths: list[Size]
) -> list[Tensor]:
    """The pasts whose length occurs in `lengths`, and the first, which gives the positions."""
    symbols = set().union(*(length.free_symbols for length in lengths))
    dtype = graph.get_dtype(attention.inputs[0])
    pasts = [x for x in graph.inputs if is_past_cache(graph, x) and graph.get_dtype(x) == dtype]
    return pasts[:1] + [x for x in pasts[1:] if (graph.get_shape(x) or ())[LENGTH_AXIS] in symbols]


def _reads_present(graph: Graph, spec: Attention, tensor: Tensor, append: _Append) -> bool:
    present = append.present
    batch, _, rows, _ = graph.get_shape(present) or ()
    geometry = HeadGeometry(batch, spec.key_value_heads, rows, spec.head_size)
    return graph.get_shape(tensor) == (batch, geometry.heads, rows, spec.head_size) and any(
        source.tensor is present for source in find_sources(graph, tensor, geometry)
    )


def _get_score_geometry(assumption: _Assumption, attention: FusedOp[Attention]) -> ScoreGeometry:
    spec = attention.spec
    query, key, output = (
        assumption.graph.get_shape(tensor) or ()
        for tensor in (*attention.inputs[:2], *attention.outputs)
    )
    shape = query[0], sympy.Integer(spec.heads), query[-2], key[-2]
    return ScoreGeometry(shape, output[-2:-1] != (query[-2],), False, assumption.surplus_rows)


def _absorb_rotaries(graph: Graph, fused: FusedOp[CachedAttention]) -> FusedOp[CachedAttention]:
    """The Rotary nodes are removed later, if nothing else reads them."""
    query, key = (as_fused(get_producer(tensor), Rotary) for tensor in fused.inputs[:2])
    if not query or not key or query.inputs[1:3] != key.inputs[1:3]:
        return fused
    rotary, spec = key.spec, fused.spec
    tensors = query.inputs[0], key.inputs[0], *fused.inputs[:2]
    rows = {(graph.get_shape(tensor) or ())[:2] for tensor in tensors}
    if len(rows) > 1 or not spec.query_layout is spec.key_layout is HeadLayout.MERGED:
        return fused  # the op broadcasts neither the queries nor the keys to the tables
    if (spec.query_offset, spec.key_offset, spec.head_size) != (0, 0, rotary.head_size):
        return fused
    spec = replace(
        spec,
        query_offset=query.spec.offset,
        key_offset=rotary.offset,
        rotary_size=rotary.rotary_size,
        table_type=rotary.table_type,
        is_interleaved=rotary.is_interleaved,
        has_half_tables=rotary.has_half_tables,
        has_norm=rotary.has_norm,
        epsilon=rotary.epsilon,
    )
    query_rotation = replace(rotary, heads=spec.heads, offset=spec.query_offset)
    if (query.spec, key.spec) != (query_rotation, spec.key_rotation):
        return fused
    inputs = query.inputs[0], key.inputs[0], *fused.inputs[2:], *key.inputs[1:3]
    if spec.has_norm:
        scale = np.concatenate([load_values(op.inputs[-1]) for op in (query, key)])
        inputs += (graph.add_literal("head_scale", scale, scale.dtype),)
    replaces = query.replaces + key.replaces + fused.replaces
    return replace(fused, spec=spec, inputs=inputs, replaces=replaces)


RULE = Rule("kv-cache", ("Attention",), fuse_cache)
