"""A rotary position embedding becomes Rotary, ahead of the nodes that split the heads.

The split is rebuilt after it, where Attention then reads the merged heads in place.
"""

from dataclasses import replace

import numpy as np
import sympy

from onnxopt.custom_ops.schema import HeadLayout, Norm, NormKind, Rotary, TermKind

from ...analysis.sizes import ONE
from ...analysis.views import View, iter_upstream_views
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Shape, Tensor, TensorInfo, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, list_replaced_ops, make_fused_name, require_kernel_type
from .heads import HeadGeometry, Source, find_sources
from .rotation import Rotation, match_rotation

SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]


def fuse_rotary(graph: Graph, root: Node) -> Replacement | None:
    if root.is_op("RotaryEmbedding"):
        return _fuse_standard_op(graph, root)
    rotation = match_rotation(graph, root.outputs[0])
    if not rotation:
        return None
    shape = graph.get_shape(rotation.input) or ()
    if len(shape) != 4:
        raise MatchFailure(f"'{rotation.input.name}' has rank {len(shape) or 'unknown'}, not 4")
    table_width = rotation.rotary_size // (1 + rotation.has_half_tables)
    shapes = [_require_table_shape(graph, t, table_width) for t in (rotation.cos, rotation.sin)]
    for head_axis in 1, 2:
        is_shared = all(table_shape[head_axis] == 1 for table_shape in shapes)
        if is_shared and (source := _find_merged_source(graph, rotation.input, head_axis)):
            cos, sin = (_drop_head_axis(graph, t, head_axis) for t in (rotation.cos, rotation.sin))
            return _make_replacement(graph, replace(rotation, cos=cos, sin=sin), source, head_axis)
    raise MatchFailure(
        f"cos or sin varies by head, or the heads of '{rotation.input.name}' are not adjacent "
        "columns of a [batch, length, width] tensor"
    )


def _fuse_standard_op(graph: Graph, node: Node) -> Replacement:
    x, cos, sin = node.inputs[:3]
    shape, heads = graph.get_shape(x) or (), node.attrs.get("num_heads", 0)
    source = _find_merged_source(graph, x, 1) if len(shape) == 4 else None
    if len(shape) == 3 and heads > 0 and (shape[2] / heads).is_Integer:
        source = Source(x, HeadLayout.MERGED, heads)
    if not source:
        raise MatchFailure(
            f"the heads of '{x.name}' are not adjacent columns of a [batch, length, width] tensor"
        )
    size = node.attrs.get("rotary_embedding_dim") or _get_head_size(graph, x, source)
    if (positions := node.get_optional_input(3)) is not None:
        cos, sin = (_gather_rows(graph, table, positions) for table in (cos, sin))
    for table in cos, sin:
        if (graph.get_shape(table) or ())[2:] != (size // 2,):
            raise MatchFailure(f"'{table.name}' is not [batch, length, {size // 2}]")
    rotation = Rotation((node,), x, cos, sin, size, bool(node.attrs.get("interleaved")), True)
    return _make_replacement(graph, rotation, source, 1 if len(shape) == 4 else None)


def _gather_rows(graph: Graph, table: Tensor, positions: Tensor) -> Tensor:
    rows, columns = graph.get_shape(positions) or (), (graph.get_shape(table) or ())[1:]
    info = TensorInfo(graph.get_dtype(table), (*rows, *columns))
    return graph.add_shared_op("Gather", [table, positions], info)


def _require_table_shape(graph: Graph, table: Tensor, width: int) -> Shape:
    """Its shape at rank 4."""
    shape = graph.get_shape(table)
    if not shape or len(shape) > 4 or shape[-1] != width:
        raise MatchFailure(f"'{table.name}' does not have {width} columns at a rank up to 4")
    return (ONE,) * (4 - len(shape)) + shape


def _find_merged_source(graph: Graph, x: Tensor, head_axis: int) -> Source | None:
    """The [batch, length, width] tensor that holds the heads of `x`, which has rank 4."""
    shape, dtype = graph.get_shape(x) or (), graph.get_dtype(x)
    batch, heads, length, size = shape[0], shape[head_axis], shape[3 - head_axis], shape[3]
    if not (heads.is_Integer and size.is_Integer and heads * size > 0):
        return None
    if head_axis == 2:
        info = TensorInfo(dtype, (batch, heads, length, size))
        x = graph.add_shared_op("Transpose", [x], info, perm=SWAP_HEADS_AND_LENGTH)
    sources = find_sources(graph, x, HeadGeometry(batch, int(heads), length, int(size)))
    for source in sources:
        if source.layout is HeadLayout.MERGED and source.heads == heads:
            return source
    # After a node that works on each head, such as a norm, merging them moves no data.
    unmerged = batch, length, heads, size
    loops = View.make_contiguous(unmerged).transpose(SWAP_HEADS_AND_LENGTH).loops
    for start, view in iter_upstream_views(graph, x):
        if graph.get_shape(start) == unmerged and view.loops == loops:
            target = graph.add_literal("sizes", [0, 0, int(heads * size)])
            info = TensorInfo(dtype, (batch, length, heads * size))
            merged = graph.add_shared_op("Reshape", [start, target], info)
            return Source(merged, HeadLayout.MERGED, int(heads))
    return None


def _drop_head_axis(graph: Graph, table: Tensor, head_axis: int) -> Tensor:
    """A table that broadcasts to rank 4, as [batch, length, columns]."""
    shape = graph.get_shape(table) or ()
    padded = (ONE,) * (4 - len(shape)) + shape
    expected = padded[:head_axis] + padded[head_axis + 1 :]
    for start, view in iter_upstream_views(graph, table):
        if graph.get_shape(start) == expected and view == View.make_contiguous(shape):
            return start
    if len(shape) < 4:
        table = graph.add_axes_op("Unsqueeze", table, list(range(4 - len(shape))), padded)
    return graph.add_axes_op("Squeeze", table, [head_axis], expected)


def _get_head_size(graph: Graph, x: Tensor, source: Source) -> int:
    shape = graph.get_shape(x) or ()
    return int(shape[3] if len(shape) == 4 else shape[2] / source.heads)


def _make_replacement(
    graph: Graph, rotation: Rotation, source: Source, head_axis: int | None
) -> Replacement:
    """`head_axis` is that of the result, or None if its heads are merged."""
    nodes = list(dict.fromkeys(rotation.nodes))
    result, inputs = nodes[0].outputs[0], (source.tensor, rotation.cos, rotation.sin)
    element_type = require_kernel_type(graph, rotation.input)
    head_size = _get_head_size(graph, rotation.input, source)
    try:
        spec = Rotary(
            element_type,
            element_type,
            element_type,
            source.heads,
            head_size,
            rotation.rotary_size,
            source.offset,
            rotation.is_interleaved,
            rotation.has_half_tables,
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error

    output, splitting = result, list[NewNode]()
    if head_axis is not None:
        shape, dtype = graph.get_shape(result) or (), graph.get_dtype(result)
        if len(shape) != 4:
            raise MatchFailure(f"the shape of '{result.name}' is unknown")
        rows, heads = (shape[0], shape[3 - head_axis]), (shape[head_axis], shape[3])
        info = TensorInfo(dtype, (*rows, sympy.Integer(spec.output_width)))
        output, reshaped = graph.add_variable(f"{result.name}_merged", info), result
        if head_axis == 1:
            reshaped = graph.add_variable(f"{result.name}_heads", TensorInfo(dtype, rows + heads))
            splitting = [
                NewNode(Node("Transpose", perm=SWAP_HEADS_AND_LENGTH), [reshaped], [result])
            ]
        target = graph.add_literal("sizes", [0, 0, source.heads, head_size])
        splitting.insert(0, NewNode(Node("Reshape"), [output, target], [reshaped]))
    name = make_fused_name(graph, nodes[0])
    fused = FusedOp(name, spec, inputs, (output,), list_replaced_ops(nodes))
    return Replacement(nodes, [fused.build(graph), *splitting])


def absorb_head_norm(graph: Graph, node: Node) -> Replacement | None:
    """An RMSNorm of each head, as in Qwen3, moves into the Rotary that follows it."""
    rotary = as_fused(node, Rotary)
    reshape = rotary and get_producer(rotary.inputs[0], "Reshape")
    norm_node = reshape and get_producer(reshape.inputs[0])
    if not rotary or not reshape or not norm_node or not (norm := as_fused(norm_node, Norm)):
        return None
    spec, heads = rotary.spec, norm.inputs[0]
    rows = (graph.get_shape(rotary.inputs[0]) or ())[:2]
    if (
        norm.spec.kind is not NormKind.RMS
        or [term.kind for term in norm.spec.terms] != [TermKind.TENSOR]
        or norm.spec.has_bias
        or not all(map(is_constant, norm.inputs[1:]))
        or graph.get_shape(heads) != (*rows, spec.heads, spec.head_size)
        or not (source := _find_merged_source(graph, heads, 2))
    ):
        return None
    scale = load_values(norm.inputs[1]) if norm.spec.has_scale else 1
    scale = np.broadcast_to(scale, (spec.heads, spec.head_size))
    input_type = require_kernel_type(graph, heads)
    try:
        spec = replace(
            spec,
            input_type=input_type,
            offset=source.offset,
            has_norm=True,
            epsilon=norm.spec.epsilon,
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error
    inputs = source.tensor, *rotary.inputs[1:], graph.add_literal("head_scale", scale, np.float32)
    fused = replace(rotary, spec=spec, inputs=inputs, replaces=norm.replaces + rotary.replaces)
    return Replacement([norm_node, reshape, node], [fused.build(graph)])


NORM_RULE = Rule("rotary", ("Rotary",), absorb_head_norm)
RULE = Rule("rotary", ("Add", "Concat", "Reshape", "RotaryEmbedding"), fuse_rotary)
