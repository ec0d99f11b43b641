"""Finds the statically quantized convolutional networks that onnxruntime's CPU kernels run faster.

It keeps bytes between its convolutions, and fused nodes exchange four times as much in float32.
With int8 activations in QDQ form it runs many convolutions in float32, and loses that advantage.
"""

import onnx

from ...ir import protos


def find_cpu_int8_rejection(model: onnx.ModelProto) -> str | None:
    """The reason to skip the `int8` rule on the CPU, if any."""
    constants = protos.get_constant_tensors(*protos.iter_graphs(model))
    nodes = list(protos.iter_nodes(model))
    dequantizations = {n.output[0]: n for n in nodes if n.op_type == "DequantizeLinear"}
    convs = [n for n in nodes if n.op_type == "Conv" and set(n.input[:2]) <= dequantizations.keys()]
    qoperator_count = sum(node.op_type == "QLinearConv" for node in nodes)
    matmul_count = sum(node.op_type.endswith(("MatMul", "Gemm")) for node in nodes)
    if len(convs) + qoperator_count <= matmul_count:
        return None
    if qoperator_count:
        return "on the CPU, onnxruntime's QLinearConv is faster"
    for conv in convs:
        data, weight = (dequantizations[name].input for name in conv.input[:2])
        zero_point = constants.get(data[2]) if len(data) > 2 else None
        if zero_point is None or zero_point.data_type == onnx.TensorProto.UINT8:
            return "on the CPU, onnxruntime's convolutions of uint8 activations are faster"
        is_grouped = any(item.name == "group" and item.i > 1 for item in conv.attribute)
        if is_grouped and weight[0] in constants and constants[weight[0]].dims[1:2] == [1]:
            return "on the CPU, onnxruntime's int8 depthwise convolutions are faster"
    return None
