"""onnxruntime runs a float op between quantization nodes as an integer op, unless we take it."""

from collections.abc import Sequence

from onnxopt.custom_ops.schema import Format

from .graph import MatchFailure, NewNode, Node, Tensor, get_producer

INT8_RULE_NAME = "int8"
# Op types that exist only between that rule's passes. Each stands for a DequantizeLinear of a
# QuantizeLinear, with the attributes `scale` and `zero_point`, or of a DynamicQuantizeLinear.
ROUNDING, DYNAMIC_ROUNDING = "QuantizeDequantize", "DynamicQuantizeDequantize"
DEQUANTIZED_SUFFIX = "_dequantized"  # of a float32 value that rounds to a tensor of bytes
ROUNDED_SUFFIX = "_rounded"  # of a value with the scaling and the rounding that follow its views

GEMM_OPS = ("MatMul", "Gemm", "Conv", "Einsum")
FLOAT_ONLY_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# onnxruntime moves quantization nodes through these, or drops them.
TRANSPARENT_OPS = ("Cast", "Clip", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
MAX_TRANSPARENT_OPS = 3
INT8_ACCURACY_LEVEL = 4  # a MatMulNBits with it may quantize its input


def require_unquantized(old: Sequence[Node], new: Sequence[NewNode]) -> None:
    if any(item.node.attrs.get("format") == Format.AFFINE8 for item in new):
        return
    for node in old:
        if node.domain or node.op in FLOAT_ONLY_OPS:
            continue
        if any(map(_is_dequantized, node.inputs)) and (
            node.op in GEMM_OPS or any(map(_is_quantized_next, node.outputs))
        ):
            raise MatchFailure(f"onnxruntime runs {node.op} '{node.label}' on quantized values")


def _is_dequantized(tensor: Tensor) -> bool:
    node = get_producer(tensor)
    for _ in range(MAX_TRANSPARENT_OPS):
        if node and node.is_op(*TRANSPARENT_OPS):
            node = get_producer(node.inputs[0])
    return node is not None and node.op == "DequantizeLinear"  # in either domain


def _is_quantized_next(tensor: Tensor, max_depth: int = MAX_TRANSPARENT_OPS) -> bool:
    return any(
        node.op == "QuantizeLinear"
        or (
            max_depth
            and node.is_op(*TRANSPARENT_OPS)
            and _is_quantized_next(node.outputs[0], max_depth - 1)
        )
        for node in tensor.outputs
    )
