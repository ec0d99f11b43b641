"""Names the axes of intermediate values so that equal names mean equal sizes.

onnxruntime's memory planner reuses a buffer for a value whose axes have the same names, and fails
the run if the sizes then differ. New nodes and lifetimes would otherwise cause such failures on
inputs that the original model accepts.
"""

from collections import defaultdict

import onnx
from onnx import helper

from ..ir.graph import Graph, Size, Tensor
from .sizes import format_size


def disambiguate_axis_names(graph: Graph, target: onnx.GraphProto) -> None:
    """Name each varying axis after its size, if input axes that may differ share a name."""
    if not _has_ambiguous_name(graph):
        return
    described = {info.name: info for info in target.value_info}
    outputs = {output.name for output in target.output}
    input_symbols = set().union(*(_get_symbols(graph, tensor) for tensor in graph.inputs))
    for tensor in (tensor for node in graph.sort_nodes() for tensor in node.outputs):
        dtype, shape = graph.get_dtype(tensor), graph.get_shape(tensor) or ()
        inherits_names = not input_symbols.isdisjoint(_get_symbols(graph, tensor))
        if tensor.name in outputs or dtype is None or not inherits_names:
            continue
        if tensor.name not in described:
            element_type = helper.np_dtype_to_tensor_dtype(dtype)
            info = helper.make_tensor_value_info(tensor.name, element_type, [None] * len(shape))
            target.value_info.append(info)
        dims = described.get(tensor.name, target.value_info[-1]).type.tensor_type.shape.dim
        for dim, size in zip(dims, shape, strict=False):
            if not (size.is_Integer or dim.HasField("dim_value")):
                dim.dim_param = format_size(size)


def _get_symbols(graph: Graph, tensor: Tensor) -> set[Size]:
    return {symbol for size in graph.get_shape(tensor) or () for symbol in size.free_symbols}


def _has_ambiguous_name(graph: Graph) -> bool:
    sizes: defaultdict[str, set[Size]] = defaultdict(set)
    for tensor in graph.inputs:
        dims = graph.declared_types[tensor.name].tensor_type.shape.dim
        for dim, size in zip(dims, graph.get_shape(tensor) or (), strict=False):
            if dim.dim_param:
                sizes[dim.dim_param].add(size)
    return any(len(distinct) > 1 for distinct in sizes.values())
