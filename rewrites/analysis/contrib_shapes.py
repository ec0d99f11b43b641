"""Types and symbolic shapes for onnxruntime's own ops, which ONNX's inference does not know."""

from collections.abc import Callable, Sequence

import sympy

from ..ir.graph import Node, Shape, Size, TensorInfo
from .shape_rules import SHAPE_RULES, require_shape
from .sizes import ONE, Undecidable, make_size_symbol
from .windows import WINDOW_RULES

CONTRIB_DOMAIN = "com.microsoft"
MIN_OPSET_WITH_LAYER_NORM = 17  # onnxruntime also has it in earlier ones

Infos = Sequence[TensorInfo]


def is_contrib_op(node: Node, opset: int) -> bool:
    if node.is_op("LayerNormalization"):
        return opset < MIN_OPSET_WITH_LAYER_NORM
    return bool(node.domain == CONTRIB_DOMAIN) or node.is_op("SimplifiedLayerNormalization")


def infer_contrib_outputs(node: Node, inputs: Infos) -> list[TensorInfo]:
    """One info for each output. Raises Undecidable for an op that has no rule here."""
    if node.op not in _OUTPUT_RULES:
        raise Undecidable
    try:
        outputs = _OUTPUT_RULES[node.op](node, inputs)
    except KeyError:  # a required attribute is missing
        raise Undecidable from None
    return [*outputs, *[TensorInfo()] * len(node.outputs)][: len(node.outputs)]


def get_gqa_head_size(node: Node, query_width: Size) -> Size:
    is_packed = node.get_optional_input(1) is None  # the query input holds Q, K and V
    return query_width / (node.attrs["num_heads"] + 2 * node.attrs["kv_num_heads"] * is_packed)


def get_matmul_operand_shapes(node: Node, shapes: Sequence[Shape]) -> list[Shape]:
    """Those of FusedMatMul's or FusedGemm's operands, after `transA` and `transB`."""
    return [
        (*shape[:-2], shape[-1], shape[-2]) if node.attrs.get(name) else shape
        for shape, name in zip(shapes, ("transA", "transB"), strict=True)
    ]


def _infer_fused_matmul(node: Node, inputs: Infos) -> Infos:
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        raise Undecidable
    shapes = get_matmul_operand_shapes(node, list(map(require_shape, inputs[:2])))
    operands = [TensorInfo(shape=shape) for shape in shapes]
    return [TensorInfo(inputs[0].dtype, SHAPE_RULES["MatMul"](node, operands))]


def _infer_fused_conv(node: Node, inputs: Infos) -> Infos:
    return [TensorInfo(inputs[1].dtype, WINDOW_RULES["Conv"](node, inputs))]


def _infer_attention(node: Node, inputs: Infos) -> Infos:
    batch, length, _ = require_shape(inputs[0])
    sizes = node.attrs.get("qkv_hidden_sizes")
    width = ONE * sizes[2] if sizes else sympy.floor(require_shape(inputs[1])[1] / 3)
    return [TensorInfo(inputs[0].dtype, (batch, length, width))]


def _infer_multi_head_attention(node: Node, inputs: Infos) -> Infos:
    (batch, length, _), value = require_shape(inputs[0]), require_shape(inputs[2])
    width = value[-1] * (node.attrs["num_heads"] if len(value) == 4 else 1)
    return [TensorInfo(inputs[0].dtype, (batch, length, width))]


def _infer_embed_layer_norm(node: Node, inputs: Infos) -> Infos:
    batch, length = require_shape(inputs[0])
    result = TensorInfo(inputs[2].dtype, (batch, length, require_shape(inputs[2])[1]))
    return [result, TensorInfo(inputs[0].dtype, (batch,)), result]


def _infer_like_input(node: Node, inputs: Infos) -> Infos:
    return [TensorInfo(inputs[0].dtype, inputs[0].shape)]


def _infer_skip_norm(node: Node, inputs: Infos) -> Infos:
    (result,) = _infer_like_input(node, inputs)
    return [result, TensorInfo(), TensorInfo(), result]


def _infer_matmul_nbits(node: Node, inputs: Infos) -> Infos:
    *rows, _ = require_shape(inputs[0])
    return [TensorInfo(inputs[0].dtype, (*rows, sympy.Integer(node.attrs["N"])))]


def _infer_gather_block_quantized(node: Node, inputs: Infos) -> Infos:
    shape = list(require_shape(inputs[0]))
    if inputs[0].dtype == "uint8":  # a byte holds several values
        shape[-1] *= 8 // node.attrs.get("bits", 4)
    axis = node.attrs.get("gather_axis", 0) % len(shape)
    shape[axis : axis + 1] = require_shape(inputs[1])
    return [TensorInfo(inputs[2].dtype, tuple(shape))]


def _infer_group_query_attention(node: Node, inputs: Infos) -> Infos:
    batch, length, width = require_shape(inputs[0])
    head_size = get_gqa_head_size(node, width)
    if not head_size.is_Integer:
        raise Undecidable
    rows = make_size_symbol(f"{node.outputs[0].name!r} cache rows")
    heads, cache_heads = (ONE * node.attrs[name] for name in ("num_heads", "kv_num_heads"))
    present = TensorInfo(inputs[0].dtype, (batch, cache_heads, rows, head_size))
    is_quantized = node.attrs.get("kv_cache_bit_width")
    context = TensorInfo(inputs[0].dtype, (batch, length, heads * head_size))
    return [context] if is_quantized else [context, present, present]


_OUTPUT_RULES: dict[str, Callable[[Node, Infos], Infos]] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), _infer_like_input),
    "Attention": _infer_attention,
    "EmbedLayerNormalization": _infer_embed_layer_norm,
    "FusedConv": _infer_fused_conv,
    "FusedGemm": _infer_fused_matmul,
    "FusedMatMul": _infer_fused_matmul,
    "GatherBlockQuantized": _infer_gather_block_quantized,
    "GroupQueryAttention": _infer_group_query_attention,
    "LayerNormalization": _infer_like_input,
    "MatMulNBits": _infer_matmul_nbits,
    "MultiHeadAttention": _infer_multi_head_attention,
    "RotaryEmbedding": _infer_like_input,
    "SimplifiedLayerNormalization": _infer_like_input,
    "SkipLayerNormalization": _infer_skip_norm,
    "SkipSimplifiedLayerNormalization": _infer_skip_norm,
}
