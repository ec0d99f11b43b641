"""An embedding lookup becomes Embedding, which shares a tied weight with the head's Linear."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxopt.custom_ops.schema import Embedding, IndexType, Linear, Norm, WeightLayout

from ...analysis.contrib_shapes import CONTRIB_DOMAIN
from ...ir.constants import is_constant, load_values, match_scalar_multiply
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    Node,
    Tensor,
    get_consumers,
    get_producer,
    get_sole_consumer,
)
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, list_replaced_ops, make_fused_name, require_kernel_type
from .int8_table import match_int8_table
from .matmul_nbits import FORMATS, read_block_parameters
from .weights import Columns, get_operands, get_weight_key, get_weight_tensors, rearrange_weight

# A table as the weight of a Linear: its spec, then its values and any scales and zero points.
Table = tuple[Linear, list[Tensor]]


def fuse_lookup(graph: Graph, node: Node, only_if_tied: bool) -> Replacement | None:
    nodes, scale, is_int8 = [node], 1.0, False
    if node.is_op("Gather"):
        table = _match_float_table(graph, node)
        if not table and not only_if_tied and (match := match_int8_table(graph, node)):
            (table, nodes), is_int8 = match, True
    else:
        is_quantized = (node.domain, node.op) == (CONTRIB_DOMAIN, "GatherBlockQuantized")
        table = _match_block_table(graph, node) if is_quantized else None
    if not table:
        return None
    linear, (weight, *parameters) = table
    multiply = get_sole_consumer(graph, nodes[-1].outputs[0], "Mul")
    if multiply and (scaling := match_scalar_multiply(graph, multiply)):
        nodes, scale = [*nodes, multiply], scaling[1]
    indices, result = node.inputs[1], nodes[-1].outputs[0]
    is_tied = any(as_fused(other, Linear) for other in weight.outputs)
    starts_layer = any(as_fused(n, Linear) or as_fused(n, Norm) for n in result.outputs)
    if is_constant(indices) or not (is_tied or is_int8 or (starts_layer and not only_if_tied)):
        return None
    if (index_dtype := graph.get_dtype(indices)) is None:
        raise MatchFailure(f"the type of '{indices.name}' is unknown")
    spec = Embedding(
        linear.out_features,
        linear.in_features,
        linear.weight_type,
        linear.weight_type,
        IndexType.I64 if index_dtype == np.int64 else IndexType.I32,
        linear.weight_layout,
        scale,
        linear.format,
        linear.block_size,
        linear.scale_type,
        linear.zero_point_type,
    )
    name, inputs = make_fused_name(graph, node), (weight, indices, *parameters)
    embedding = FusedOp(name, spec, inputs, (result,), list_replaced_ops(nodes))
    return Replacement(nodes, [embedding.build(graph)])


def _match_float_table(graph: Graph, gather: Node) -> Table | None:
    weight, is_transposed = gather.inputs[0], False
    if transpose := get_producer(weight, "Transpose"):
        weight, is_transposed = transpose.inputs[0], transpose.attrs.get("perm", [1, 0]) == [1, 0]
    if not is_constant(weight) or len(weight.shape) != 2 or 0 in weight.shape:
        return None
    if gather.attrs.get("axis", 0) not in (0, -2) or "float" not in weight.dtype.name:
        return None
    features, rows = weight.shape if is_transposed else weight.shape[::-1]
    element_type = require_kernel_type(graph, weight)
    layout = WeightLayout.KN if is_transposed else WeightLayout.NK
    return Linear(features, rows, element_type, element_type, element_type, layout), [weight]


def _match_block_table(graph: Graph, node: Node) -> Table:
    shape = graph.get_shape(node.inputs[0]) or ()
    axes = node.attrs.get("gather_axis", 0), node.attrs.get("quantize_axis", 1)
    if len(shape) != 2 or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        raise MatchFailure(f"gather_axis and quantize_axis are {axes}, not (0, 1) of a matrix")
    values, scales, *zero_points = (
        _require_reshaped_constant(t)
        for t in (node.inputs[0], *node.inputs[2:])
        if not t.is_empty()
    )
    bits, block_size = node.attrs.get("bits", 4), node.attrs.get("block_size", 128)
    if values.dtype != np.uint8 or bits not in FORMATS:
        raise MatchFailure(f"the table has {bits} bits in {values.dtype}, not 4 or 8 in uint8")
    if not all(size.is_Integer for size in shape):
        raise MatchFailure(f"the shape of '{node.inputs[0].name}' is not fixed")
    rows, features = int(shape[0]), int(shape[1]) * 8 // bits
    element_type = require_kernel_type(graph, scales)
    try:
        linear = Linear(
            features,
            rows,
            *(element_type, element_type, element_type),
            weight_layout=WeightLayout.NK,
            format=FORMATS[bits],
            block_size=block_size,
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error
    if features % block_size:
        raise MatchFailure(f"features={features} is not a multiple of block_size={block_size}")
    stored_shape, source = linear.block_layout.get_values_shape(WeightLayout.NK), values
    if tuple(source.shape) != stored_shape:
        array = LazyArray(
            lambda: load_values(source).reshape(stored_shape), stored_shape, source.dtype
        )
        values = graph.add_constant(f"{source.name}_blocks", (source.name, stored_shape), array)
    linear, parameters = read_block_parameters(graph, linear, scales, *zero_points)
    return linear, [values, *parameters]


def _require_reshaped_constant(tensor: Tensor) -> Tensor:
    """A tied weight's Reshape is not folded, so that the file holds the weight once."""
    source = reshape.inputs[0] if (reshape := get_producer(tensor, "Reshape")) else tensor
    if not is_constant(source):
        raise MatchFailure(f"'{tensor.name}' is not a constant")
    return source


def pack_tied_weight(graph: Graph, node: Node) -> Replacement | None:
    """Packs a weight that only Linears and Embeddings read, for all of them."""
    weight = node.inputs[Embedding.WEIGHT_INPUT]
    nodes = get_consumers(weight)
    linears = [linear for other in nodes if (linear := as_fused(other, Linear))]
    lookups = [lookup for other in nodes if (lookup := as_fused(other, Embedding))]
    if (
        not linears
        or linears[0].spec.weight_layout is WeightLayout.PANELS
        or weight.name in graph.externally_used
        or len(linears) + len(lookups) < len(nodes)
        or any(weight in linear.inputs[1:] for linear in linears)
        or len(set(map(get_weight_key, linears))) > 1
        or not all(_has_same_weight(lookup, linears[0]) for lookup in lookups)
    ):
        return None
    packed = [
        rearrange_weight(graph, x, "panels", [[Columns.select_all(x)]], get_operands(x), True)
        for x in linears
    ]
    panels, *parameters = get_weight_tensors(packed[0])
    moved = (
        replace(
            lookup,
            spec=replace(lookup.spec, weight_layout=WeightLayout.PANELS),
            inputs=(panels, lookup.inputs[1], *parameters),
        )
        for lookup in lookups
    )
    return Replacement(nodes, [x.build(graph) for x in moved] + [x.build(graph) for x in packed])


def _has_same_weight(lookup: FusedOp[Embedding], linear: FusedOp[Linear]) -> bool:
    names = "in_features", "weight_layout", "format", "block_size", "scale_type", "zero_point_type"
    pairs = zip(lookup.inputs[2:], get_weight_tensors(linear)[1:], strict=True)
    return all(
        getattr(lookup.spec.tied_linear, name) == getattr(linear.spec, name) for name in names
    ) and all(np.array_equal(load_values(a), load_values(b)) for a, b in pairs)


_ROOTS = "Gather", "GatherBlockQuantized"
TIED_RULE = Rule("embedding", _ROOTS, partial(fuse_lookup, only_if_tied=True))
RULE = Rule("embedding", _ROOTS, partial(fuse_lookup, only_if_tied=False))
PACK_RULE = Rule("pack-weights", ("Embedding",), pack_tied_weight)
