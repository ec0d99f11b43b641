"""onnxruntime's MatMulNBits becomes a Linear whose weight stays quantized."""

import math
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.block_weights import unpack_bits
from onnxopt.custom_ops.schema import (
    BlockLayout,
    EpilogueOp,
    Format,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
    ZeroPointType,
)

from ...analysis.contrib_shapes import CONTRIB_DOMAIN
from ...ir.constants import Array, is_column, is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Tensor
from ...ir.qdq import INT8_ACCURACY_LEVEL
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from .weights import add_block_parameters, require_constant_weight

FORMATS = {4: Format.BLOCK4, 8: Format.BLOCK8}


def fuse_matmul_nbits(graph: Graph, node: Node) -> Replacement | None:
    if node.domain != CONTRIB_DOMAIN or len(node.inputs) < 3:
        return None
    data, values, scales = node.inputs[:3]
    zero_points, group_indices, bias = map(node.get_optional_input, (3, 4, 5))
    require_constant_weight(graph, data, values)
    for tensor in filter(None, (scales, zero_points, group_indices)):
        if not is_constant(tensor):
            raise MatchFailure(f"'{tensor.name}' is not a constant")
    spec = _read_attributes(graph, node)
    layout = spec.block_layout
    if values.dtype != np.uint8 or tuple(values.shape) != layout.get_values_shape(WeightLayout.NK):
        raise MatchFailure(
            f"the weight is {values.dtype} {list(values.shape)}, "
            f"not uint8 {list(layout.get_values_shape(WeightLayout.NK))}"
        )
    if group_indices is not None:
        indices = load_values(group_indices).ravel()
        if not np.array_equal(indices, np.arange(len(indices)) // layout.block_size):
            raise MatchFailure("g_idx assigns features to blocks out of order")
    if bias is not None:
        kind = OperandKind.COLUMN if is_column(bias, layout.columns) else OperandKind.TENSOR
        spec = replace(spec, epilogue=(EpilogueOp(Operation.ADD, kind, spec.output_type),))

    spec, parameters = read_block_parameters(graph, spec, scales, zero_points)
    # With a g_idx or float zero points, onnxruntime ignores accuracy_level and is more accurate.
    if group_indices is None and spec.zero_point_type is not ZeroPointType.F32:
        level = node.attrs.get("accuracy_level")
        spec = replace(spec, may_quantize_input=level == INT8_ACCURACY_LEVEL)
    inputs = (values, data, *parameters, *filter(None, [bias]))
    linear = FusedOp(make_fused_name(graph, node), spec, inputs, (node.outputs[0],), (node.op,))
    return Replacement([node], [linear.build(graph)])


def read_block_parameters(
    graph: Graph, spec: Linear, scales: Tensor, zero_points: Tensor | None = None
) -> tuple[Linear, list[Tensor]]:
    """The stored scales and any zero points, from constants in the form of MatMulNBits."""
    layout = spec.block_layout
    _require_row_size(scales, layout, layout.block_count)
    if zero_points is not None:
        is_packed = zero_points.dtype == np.uint8
        packed_size = -(-layout.block_count * layout.bits // 8)
        _require_row_size(zero_points, layout, packed_size if is_packed else layout.block_count)
        spec = replace(spec, zero_point_type=ZeroPointType.U8 if is_packed else ZeroPointType.F32)
    loaders = [lambda: [load_values(scales).astype(np.float32).reshape(layout.columns, -1)]]
    if zero_points is not None:
        loaders.append(lambda: [_load_zero_points(zero_points, layout)])
    key = scales.name, zero_points and zero_points.name, layout
    return add_block_parameters(graph, scales.name, key, spec, loaders)


def _read_attributes(graph: Graph, node: Node) -> Linear:
    if (bits := node.attrs.get("bits", 4)) not in FORMATS:
        raise MatchFailure(f"bits={bits}, but the kernels take 4 or 8")
    if node.attrs.get("weight_prepacked"):
        raise MatchFailure("the weight is prepacked for one of onnxruntime's CUDA kernels")
    element_type = require_kernel_type(graph, node.inputs[2])
    try:
        return Linear(
            node.attrs.get("K", 0),
            node.attrs.get("N", 0),
            *(element_type, element_type, element_type),
            weight_layout=WeightLayout.NK,
            format=FORMATS[bits],
            block_size=node.attrs.get("block_size", 0),
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error


def _require_row_size(tensor: Tensor, layout: BlockLayout, row_size: int) -> None:
    if math.prod(tensor.shape) != layout.columns * row_size:
        raise MatchFailure(
            f"'{tensor.name}' has shape {list(tensor.shape)}, not {[layout.columns, row_size]}"
        )


def _load_zero_points(tensor: Tensor, layout: BlockLayout) -> Array:
    rows = load_values(tensor).reshape(layout.columns, -1)
    if rows.dtype != np.uint8:
        return rows.astype(np.float32)
    return unpack_bits(rows, layout.bits)[:, : layout.block_count]


RULE = Rule("matmul-nbits", ("MatMulNBits",), fuse_matmul_nbits)
