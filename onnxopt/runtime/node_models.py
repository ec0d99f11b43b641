"""Builds models that expose or isolate single fused nodes."""

from collections.abc import Iterable

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.rewrites.ir import protos


def expose_node_values(source: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    """A copy whose outputs include these nodes' outputs and non-constant inputs."""
    model = protos.copy(source)
    requested = {name: info for node in nodes for name, info in _get_value_infos(node).items()}
    present = {output.name for output in model.graph.output} | _get_constants(source).keys()
    model.graph.output.extend(info for name, info in requested.items() if name not in present)
    return model


def extract_node_model(source: onnx.ModelProto, node: onnx.NodeProto) -> onnx.ModelProto:
    """The node as a model. Its constants stay constants, and its other operands become inputs."""
    value_infos, constants = _get_value_infos(node), _get_constants(source)
    outputs = [value_infos.pop(name) for name in node.output]
    inputs = [info for name, info in value_infos.items() if name not in constants]
    weights = [constants[name] for name in value_infos if name in constants]
    model = protos.copy_without(source, "graph", "functions")
    model.functions.extend(
        function
        for function in source.functions
        if (function.domain, function.name, function.overload)
        == (node.domain, node.op_type, node.overload)
    )
    model.graph.CopyFrom(helper.make_graph([node], "node", inputs, outputs, weights))
    return model


def _get_value_infos(node: onnx.NodeProto) -> dict[str, onnx.ValueInfoProto]:
    spec = read_spec(node)
    typed = zip(
        (*node.input, *node.output),
        (*spec.input_types, *[spec.output_type] * spec.output_count),
        strict=True,
    )
    return {
        name: helper.make_tensor_value_info(name, tensor_type.onnx_type, None)
        for name, tensor_type in typed
    }


def _get_constants(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    inputs = {value.name for value in model.graph.input}
    return {tensor.name: tensor for tensor in model.graph.initializer if tensor.name not in inputs}
