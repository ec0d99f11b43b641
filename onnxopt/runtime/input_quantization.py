"""Finds the nodes that may quantize their input to int8, and makes onnxruntime's exact."""

import onnx

from onnxopt.custom_ops.nodes import is_fused
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.qdq import INT8_ACCURACY_LEVEL

CONFIG_KEY = "onnxopt.quantize_inputs"  # a session in which it is "0" keeps our kernels exact


def may_quantize_inputs(model: onnx.ModelProto) -> bool:
    """For a model without regions."""
    return any(map(_find_permission, protos.iter_nodes(model)))


def remove_int8_accuracy_levels(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which every MatMulNBits is exact, or the model itself if they all are."""
    if not may_quantize_inputs(source):
        return source
    model = protos.copy(source)
    for node in protos.iter_nodes(model):
        if not is_fused(node) and (attribute := _find_permission(node)):
            attribute.i = 0
    return model


def _find_permission(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    if node.op_type == "MatMulNBits":
        expected = "accuracy_level", INT8_ACCURACY_LEVEL
    elif is_fused(node):
        expected = "may_quantize_input", 1
    else:
        return None
    return next((item for item in node.attribute if (item.name, item.i) == expected), None)
