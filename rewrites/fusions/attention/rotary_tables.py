"""The nodes that compute cos and sin for Rotary nodes become one RotaryTables."""

from dataclasses import dataclass, field, replace

import numpy as np
import sympy

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import IndexType, Rotary, RotaryTables, TableSource
from onnxopt.custom_ops.support.cache import hash_contents

from ...analysis.inference import SHAPE_ERRORS
from ...analysis.rotary_tables import PositionTable, recover_position_table
from ...ir.constants import Array
from ...ir.graph import Graph, LazyArray, Node, Shape, Tensor, TensorInfo, get_producer
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused

SOURCES = {("Cos", "Sin"): TableSource.FREQUENCIES, ("lookup", "lookup"): TableSource.LOOKUP}


@dataclass
class _PassState:
    """Most layers read the same tensors, and the others compute equal ones again."""

    by_tensors: dict[object, FusedOp[RotaryTables] | None] = field(default_factory=dict)
    by_contents: dict[object, FusedOp[RotaryTables]] = field(default_factory=dict)


def fuse_tables(graph: Graph, node: Node, state: _PassState) -> Replacement | None:
    rotary = as_fused(node, Rotary)
    if not rotary:
        return None
    spec, (data, cos, sin, *others) = rotary.spec, rotary.inputs
    key = cos.name, sin.name, spec.is_interleaved, spec.has_half_tables
    if key not in state.by_tensors:
        tables = _match_tables(graph, rotary)
        contents = tables and (tables.spec, *(tensor.name for tensor in tables.inputs))
        state.by_tensors[key] = tables and state.by_contents.setdefault(contents, tables)
    if not (tables := state.by_tensors[key]):
        return None
    spec = replace(spec, has_half_tables=tables.spec.width < spec.rotary_size)
    fused = replace(rotary, spec=spec, inputs=(data, *tables.outputs, *others))
    new = [] if get_producer(tables.outputs[0]) else [tables.build(graph)]
    return Replacement([node], [*new, fused.build(graph)])


def _match_tables(graph: Graph, rotary: FusedOp[Rotary]) -> FusedOp[RotaryTables] | None:
    try:
        cos, sin = (recover_position_table(graph, tensor) for tensor in rotary.inputs[1:3])
    except SHAPE_ERRORS:
        return None
    shape, source = graph.get_shape(rotary.inputs[1]), SOURCES.get((cos.function, sin.function))
    if not shape or shape != graph.get_shape(rotary.inputs[2]) or not source:
        return None
    is_lookup = source is TableSource.LOOKUP
    is_pair = cos.values.shape == sin.values.shape and (
        is_lookup or np.array_equal(cos.values, sin.values)
    )
    if not is_pair or cos.positions is not sin.positions or cos.scale != sin.scale:
        return None

    table_type = rotary.spec.table_type
    dtype = to_numpy_dtype(table_type)
    arrays = [cos.values.astype(dtype), sin.values.astype(dtype)] if is_lookup else [cos.values]
    arrays = _drop_repeated_columns(arrays, rotary.spec)
    width = arrays[0].shape[-1]
    position_type = IndexType.I64 if graph.get_dtype(cos.positions) == np.int64 else IndexType.I32
    spec = RotaryTables(source, width, position_type, table_type, float(np.float32(cos.scale)))
    inputs = _reshape_positions(graph, cos, shape[:2]), *(_add_table(graph, x) for x in arrays)
    info = TensorInfo(dtype, (*shape[:2], sympy.Integer(width)))
    outputs = tuple(graph.add_variable(name, info) for name in ("rotary_cos", "rotary_sin"))
    name = make_unique_name("rotary_tables", graph.used_names)
    replaces = ("Gather", "Gather") if is_lookup else ("Mul", "Cos", "Sin")
    return FusedOp(name, spec, inputs, outputs, replaces)


def _drop_repeated_columns(arrays: list[Array], spec: Rotary) -> list[Array]:
    """One column for each pair, if both of a pair's columns are equal."""
    if spec.has_half_tables:
        return arrays
    pairs = [
        (x[..., ::2], x[..., 1::2]) if spec.is_interleaved else np.split(x, 2, -1) for x in arrays
    ]
    return [pair[0] for pair in pairs] if all(np.array_equal(*pair) for pair in pairs) else arrays


def _add_table(graph: Graph, values: Array) -> Tensor:
    values = np.ascontiguousarray(values)
    key = values.dtype, values.shape, hash_contents(values.tobytes())
    return graph.add_constant("rotary_table", key, LazyArray.from_array(values))


def _reshape_positions(graph: Graph, table: PositionTable, rows: Shape) -> Tensor:
    """They differ from `rows` only in axes of size 1."""
    positions = table.positions
    shape = graph.get_shape(positions) or ()
    if shape == rows:
        return positions
    if unit_axes := [axis for axis, size in enumerate(shape) if size == 1]:
        shape = tuple(size for size in shape if size != 1)
        positions = graph.add_axes_op("Squeeze", positions, unit_axes, shape)
    new_axes = [axis for axis, size in enumerate(rows) if size == 1]
    return graph.add_axes_op("Unsqueeze", positions, new_axes, rows) if new_axes else positions


RULE = Rule("rotary-tables", ("Rotary",), fuse_tables, make_state=lambda _: _PassState())
