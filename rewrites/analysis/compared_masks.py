"""Finds the masks that are `source == 1`, as ModernBERT's is.

Such a mask differs from its source only at values other than 0 and 1, which prevent packing.
"""

import onnx

from onnxopt.custom_ops.schema import IndexType

from ..ir import protos
from ..ir.constants import to_array

TypedMask = tuple[str, IndexType]


def find_mask_sources(graph: onnx.GraphProto) -> dict[str, TypedMask]:
    """Maps the name of each such mask to its source's name and type."""
    inputs = {value.name for value in graph.input}
    constants, types = protos.get_constant_tensors(graph), {t.onnx_type: t for t in IndexType}
    sources = {}
    for node in graph.node:
        if node.op_type != "Equal" or not protos.is_standard(node) or node.input[1] in inputs:
            continue
        number = constants.get(node.input[1])
        if number and not number.dims and number.data_type in types and to_array(number) == 1:
            sources[node.output[0]] = node.input[0], types[number.data_type]
    return sources
