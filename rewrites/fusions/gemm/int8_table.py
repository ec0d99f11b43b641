"""Reads an int8 embedding table as a BLOCK8 weight, whose blocks repeat their row's scale."""

import numpy as np

from onnxopt.custom_ops.schema import (
    INT8_OFFSET,
    MIN_BLOCK_SIZE,
    ElementType,
    Format,
    Linear,
    WeightLayout,
    ZeroPointType,
)

from ...ir.constants import Array
from ...ir.graph import Graph, LazyArray, Node, Tensor, get_sole_consumer
from ..fused_op import require_kernel_type
from ..quantized.parameters import BYTE_TYPES, read_dequantization, read_quantized_constant
from .weights import add_block_parameters


def match_int8_table(
    graph: Graph, gather: Node
) -> tuple[tuple[Linear, list[Tensor]], list[Node]] | None:
    """The table and the lookup's nodes. DequantizeLinear may come before or after the Gather."""
    nodes, table = [gather], read_quantized_constant(gather.inputs[0])
    if not table and (
        dequantize := get_sole_consumer(graph, gather.outputs[0], "DequantizeLinear")
    ):
        nodes, table = [gather, dequantize], read_dequantization(dequantize, gather.inputs[0])
        if table and table.scales.size > 1:
            return None
    if not table or table.values.dtype not in BYTE_TYPES or len(table.values.shape) != 2:
        return None
    if 0 in table.values.shape or gather.attrs.get("axis", 0) not in (0, -2):
        return None
    if (vectors := table.get_parameters_along(0)) is None:
        return None
    require_kernel_type(graph, nodes[-1].outputs[0])

    rows, features = table.values.shape
    is_symmetric = (vectors[1] == INT8_OFFSET).all()
    spec = Linear(
        features,
        rows,
        *(ElementType.F32, ElementType.F32, ElementType.F32),
        weight_layout=WeightLayout.NK,
        format=Format.BLOCK8,
        block_size=max(features & -features, MIN_BLOCK_SIZE),
        zero_point_type=ZeroPointType.NONE if is_symmetric else ZeroPointType.U8,
    )
    shape = spec.block_layout.get_values_shape(WeightLayout.NK)

    def load() -> Array:
        unsigned = table.load_signed_values().view(np.uint8) ^ INT8_OFFSET
        return np.pad(unsigned, ((0, 0), (0, -features % spec.block_size))).reshape(shape)

    name, array = table.values.name, LazyArray(load, shape, np.dtype(np.uint8))
    values = graph.add_constant(f"{name}_blocks", ("blocks", name), array)
    loaders = [lambda x=x: [np.repeat(x[:, None], shape[1], 1)] for x in vectors]
    spec, parameters = add_block_parameters(graph, name, table.key, spec, loaders)
    return (spec, [values, *parameters]), nodes
