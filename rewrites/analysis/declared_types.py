"""Types and shapes as the file declares them and ONNX infers them. They may be out of date."""

import math

import onnx
from onnx import helper

from ..ir import protos

MAX_SHAPE_TENSOR_SIZE = 64  # inference reads the values of small constants only
GENERATED_SYMBOL = "unk__"


def infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Run ONNX's inference on a copy that leaves the weights out."""
    stripped = protos.copy_without_graph_fields(model, "initializer")
    inputs = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if tensor.name in inputs:
            continue
        if math.prod(tensor.dims) <= MAX_SHAPE_TENSOR_SIZE:
            stripped.graph.initializer.append(tensor)
        else:
            info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            stripped.graph.input.append(info)
    try:
        graph = onnx.shape_inference.infer_shapes(stripped, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = stripped.graph  # shapes only refine rules that are right without them

    types = {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
    for value_type in types.values():
        for dim in value_type.tensor_type.shape.dim:
            if dim.dim_param.startswith(GENERATED_SYMBOL):
                dim.Clear()
    return types
