"""onnxruntime's Attention and MultiHeadAttention become ours, after their projection and bias."""

import math
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.schema import Attention, Causality, HeadLayout, MaskKind

from ...analysis.sizes import ONE
from ...ir.constants import is_constant, load_values
from ...ir.graph import MatchFailure, Size, Tensor
from ..fused_op import require_kernel_type
from .lowering import Lowering
from .masks import add_visibility_mask

SUPPORTED_ATTRIBUTES = "num_heads", "scale", "mask_filter_value", "unidirectional"
DEFAULT_FILL = -10000.0
LOWEST = float(np.finfo(np.float32).min)


def lower_attention(lowering: Lowering) -> None:
    node = lowering.node
    lowering.require_attributes(
        (*SUPPORTED_ATTRIBUTES, "qkv_hidden_sizes", "rotary_embedding_dim"),
        {"do_rotary": [0], "past_present_share_buffer": [0]},
    )
    lowering.require_absent_inputs({4: "past"})
    lowering.require_unused_outputs({1: "present"})
    x, weight = node.inputs[:2]
    batch, length, _ = lowering.require_shape(x, 3)
    width = lowering.require_shape(weight, 2)[1]
    if len(set(sizes := node.attrs.get("qkv_hidden_sizes", ()))) > 1:
        raise MatchFailure(f"qkv_hidden_sizes={sizes} are not equal")
    spec = _make_spec(lowering, width / 3)
    spec = replace(spec, key_offset=int(width / 3), value_offset=int(2 * width / 3))
    packed = lowering.add_op("MatMul", [x, weight], shape=(batch, length, width))
    if (bias := node.get_optional_input(2)) is not None:
        packed = lowering.add_op("Add", [packed, bias])
    _add_attention(lowering, spec, [packed] * 3, length, mask_index=3)


def lower_multi_head_attention(lowering: Lowering) -> None:
    node = lowering.node
    lowering.require_attributes(SUPPORTED_ATTRIBUTES)
    lowering.require_absent_inputs(
        {6: "past_key", 7: "past_value", 8: "past_sequence_length", 9: "cache_indirection"}
    )
    lowering.require_unused_outputs({1: "present_key", 2: "present_value", 3: "qk"})
    _, length, width = lowering.require_shape(node.inputs[0], 3)
    qkv = [node.inputs[0], lowering.require_input(1, "key"), lowering.require_input(2, "value")]
    key_shape, value_shape = (lowering.require_shape(tensor, 3, 4) for tensor in qkv[1:])
    spec, is_split = _make_spec(lowering, width), len(key_shape) == 4
    if value_shape[-1] != (spec.head_size if is_split else width):
        raise MatchFailure(f"'{qkv[2].name}' may have another head size than the query")
    if node.attrs.get("unidirectional") == 1 and key_shape[-2] != length:
        raise MatchFailure("it is unidirectional, and the keys may not match the queries")
    if is_split:
        spec = replace(spec, key_layout=HeadLayout.SPLIT, value_layout=HeadLayout.SPLIT)
    if (bias := node.get_optional_input(3)) is not None:
        if not is_constant(bias) or bias.shape != (3 * width,):
            raise MatchFailure(f"'{bias.name}' is not a constant of shape [{3 * width}]")
        parts = np.split(load_values(bias), 3)[: 1 if is_split else 3]  # split ones have theirs
        for index, part in enumerate(parts):
            column = lowering.graph.add_literal("bias", part, part.dtype)
            qkv[index] = lowering.add_op("Add", [qkv[index], column]) if part.any() else qkv[index]
    _add_attention(lowering, spec, qkv, key_shape[-2], mask_index=4)


def _make_spec(lowering: Lowering, width: Size) -> Attention:
    node, heads = lowering.node, lowering.node.attrs["num_heads"]
    element_type = require_kernel_type(lowering.graph, node.inputs[0])
    head_size = lowering.require_head_size(width / (ONE * heads))
    return Attention(element_type, heads, heads, head_size, lowering.get_scale(head_size))


def _add_attention(
    lowering: Lowering, spec: Attention, inputs: list[Tensor], key_count: Size, mask_index: int
) -> None:
    node = lowering.node
    if (bias := node.get_optional_input(5)) is not None:
        spec, inputs = replace(spec, has_bias=True), [*inputs, bias]
    if is_causal := node.attrs.get("unidirectional") == 1:
        spec = replace(spec, causal=Causality.TOP_LEFT, fill=-math.inf)
    if (mask := node.get_optional_input(mask_index)) is not None:
        visible, kind = add_visibility_mask(lowering, mask, key_count)
        inputs, fill = [*inputs, visible], node.attrs.get("mask_filter_value", DEFAULT_FILL)
        # onnxruntime masks later keys with LOWEST, whatever the fill.
        if not is_causal or fill == LOWEST:
            spec = replace(spec, mask=kind, fill=fill)
        elif kind is MaskKind.KEYS and math.isfinite(fill):
            spec = replace(spec, mask=MaskKind.KEY_WEIGHTS, weight_fill=fill)
        else:
            raise MatchFailure(f"it is unidirectional, and masks with mask_filter_value={fill:g}")
    lowering.add_fused(spec, inputs, node.outputs[:1])
