"""Why a GEMM, a convolution, a softmax or a norm stays standard where no rule came close."""

from collections.abc import Collection, Mapping

import onnx

from onnxopt.custom_ops.nodes import to_element_type
from onnxopt.rewrites.ir.graph import TensorInfo

GEMM_OPS = ("MatMul", "Gemm")
# Parts of op types, so that onnxruntime's own and quantized variants are included.
REPORTED_OP_NAMES = (
    *GEMM_OPS,
    *("Conv", "Softmax", "Normalization", "Attention", "Einsum", "LSTM", "GRU", "RNN"),
)


def find_unfused_reason(
    node: onnx.NodeProto, infos: Mapping[str, TensorInfo], constants: Collection[str]
) -> str | None:
    """None for other ops. `infos` has the node's inputs."""
    if not any(name in node.op_type for name in REPORTED_OP_NAMES):
        return None
    data = infos[node.input[0]]
    if data.dtype is not None and to_element_type(data.dtype) is None:
        return f"no kernel takes {data.dtype} inputs"
    if node.op_type in (*GEMM_OPS, "Conv") and data.shape is None:
        return "the rank of its input is unknown"
    if node.op_type in GEMM_OPS and node.input[1] not in constants:
        return "its right operand is not a constant, and no attention or epilogue takes it"
    if node.op_type == "Softmax":
        return "it is not part of a fused attention, and would gain nothing alone"
    return f"no enabled rule matches this {node.op_type}"
