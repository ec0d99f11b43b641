"""GroupQueryAttention becomes CachedAttention."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import CachedAttention, CacheKind, Causality, IndexType

from ...analysis.contrib_shapes import get_gqa_head_size
from ...analysis.inference import get_tensor_info
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Tensor, get_producer
from ..fused_op import require_kernel_type
from ..norm.normalization import get_epsilon
from .lowering import Lowering

KEY, VALUE, PAST_KEY, PAST_VALUE, LAST_INDICES, TOTAL_LENGTH, COS, SIN = range(1, 9)
QUERY_NORM, KEY_NORM = 14, 15
DEFAULT_NORM_EPSILON = float(np.float32(1e-6))
UNSUPPORTED_INPUTS = {
    9: "position_ids",
    10: "attention_bias",
    11: "head_sink",
    12: "k_scale",
    13: "v_scale",
    16: "query_seqlens",
}
SUPPORTED_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"),
    *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
)
NEUTRAL_VALUES: dict[str, list[int] | list[str]] = {
    "causal": [1],
    "smooth_softmax": [-1, 0],
    "sliding_window_cache": [0],
    "qk_output": [0],
    "kv_cache_bit_width": [0],
    "k_quant_type": ["NONE"],
    "v_quant_type": ["NONE"],
}


def lower_group_query_attention(lowering: Lowering) -> None:
    graph, node = lowering.graph, lowering.node
    lowering.require_attributes(SUPPORTED_ATTRIBUTES, NEUTRAL_VALUES)
    lowering.require_absent_inputs(UNSUPPORTED_INPUTS)
    lowering.require_unused_outputs({3: "output_qk"})
    spec = _make_spec(lowering)
    inputs = [node.inputs[0]] * 3
    if node.get_optional_input(KEY) is None:
        key_offset = spec.heads * spec.head_size
        value_offset = key_offset + spec.key_value_heads * spec.head_size
        spec = replace(spec, key_offset=key_offset, value_offset=value_offset)
    else:
        inputs[1:] = node.inputs[KEY], lowering.require_input(VALUE, "value")
        # With no new keys, onnxruntime attends to the past alone.
        if lowering.require_shape(inputs[KEY], 3)[1] != lowering.require_shape(inputs[0], 3)[1]:
            raise MatchFailure(f"'{inputs[KEY].name}' may have another length than the query")

    reference, reference_type = _get_reference(graph, node.inputs[TOTAL_LENGTH])
    spec = replace(spec, reference_type=reference_type)
    inputs += [lowering.require_input(PAST_KEY, "past_key"), node.inputs[PAST_VALUE]]
    inputs += [node.inputs[LAST_INDICES], reference]
    if node.attrs.get("do_rotary") == 1:
        inputs += [
            lowering.require_input(COS, "cos_cache"),
            lowering.require_input(SIN, "sin_cache"),
        ]
        spec = _add_rotation(lowering, spec)
    spec, inputs = _absorb_head_norms(lowering, spec, inputs)
    presents = [
        graph.add_variable("present") if present is None else present
        for present in map(lowering.get_used_output, (1, 2))
    ]
    lowering.add_fused(spec, inputs, [node.outputs[0], *presents])


def _make_spec(lowering: Lowering) -> CachedAttention:
    node, query = lowering.node, lowering.node.inputs[0]
    width = lowering.require_shape(query, 3)[2]
    head_size = lowering.require_head_size(get_gqa_head_size(node, width))
    if (window := node.attrs.get("local_window_size", -1)) == 0:
        raise MatchFailure("local_window_size=0 excludes every key")
    return CachedAttention(
        require_kernel_type(lowering.graph, query),
        node.attrs["num_heads"],
        node.attrs["kv_num_heads"],
        head_size,
        lowering.get_scale(head_size),
        causal=Causality.BOTTOM_RIGHT,
        fill=-math.inf,
        sliding_window=max(window, 0),
        softcap=node.attrs.get("softcap", 0.0),
        cache=CacheKind.LENGTHS,
    )


def _add_rotation(lowering: Lowering, spec: CachedAttention) -> CachedAttention:
    cos = lowering.node.inputs[COS]
    if not (width := lowering.require_shape(cos, 2)[1]).is_Integer or width < 1:
        raise MatchFailure(f"'{cos.name}' does not have a fixed positive number of columns")
    return replace(
        spec,
        rotary_size=2 * int(width),
        table_type=require_kernel_type(lowering.graph, cos),
        is_interleaved=lowering.node.attrs.get("rotary_interleaved") == 1,
        has_half_tables=True,
    )


class _HeadNorm(NamedTuple):
    input: Tensor  # [batch, length, width]
    scale: Tensor
    epsilon: float


def _absorb_head_norms(
    lowering: Lowering, spec: CachedAttention, inputs: list[Tensor]
) -> tuple[CachedAttention, list[Tensor]]:
    """The RMSNorms of each query and key head, which are inputs of the op or nodes before it."""
    graph, node = lowering.graph, lowering.node
    scales = [t for t in map(node.get_optional_input, (QUERY_NORM, KEY_NORM)) if t is not None]
    if scales:
        epsilon = node.attrs.get("qk_norm_epsilon", DEFAULT_NORM_EPSILON)
        norms = [_HeadNorm(x, scale, epsilon) for x, scale in zip(inputs, scales, strict=False)]
        return _add_head_norms(graph, spec, inputs, norms)
    if node.get_optional_input(KEY) is not None:
        matches = (_match_head_norm(graph, tensor, spec.head_size) for tensor in inputs[:2])
        with suppress(MatchFailure, ValueError):  # they can remain separate nodes
            return _add_head_norms(graph, spec, inputs, list(filter(None, matches)))
    return spec, inputs


def _match_head_norm(graph: Graph, tensor: Tensor, head_size: int) -> _HeadNorm | None:
    merge = get_producer(tensor, "Reshape")
    norm = merge and get_producer(merge.inputs[0], "SimplifiedLayerNormalization")
    split = norm and get_producer(norm.inputs[0], "Reshape")
    if not norm or not split or graph.get_shape(split.inputs[0]) != graph.get_shape(tensor):
        return None
    shape = graph.get_shape(norm.inputs[0]) or ()
    if shape[-1:] != (head_size,) or norm.attrs.get("axis", -1) not in (-1, len(shape) - 1):
        return None
    if graph.get_dtype(split.inputs[0]) != graph.get_dtype(tensor):
        return None
    return _HeadNorm(split.inputs[0], norm.inputs[1], get_epsilon(norm))


def _add_head_norms(
    graph: Graph, spec: CachedAttention, inputs: list[Tensor], norms: list[_HeadNorm]
) -> tuple[CachedAttention, list[Tensor]]:
    if len(norms) != 2 or norms[0].epsilon != norms[1].epsilon:
        raise MatchFailure("the query and the key do not both have a norm with one epsilon")
    if not all(is_constant(n.scale) and n.scale.shape == (spec.head_size,) for n in norms):
        raise MatchFailure(f"a norm's scale is not a constant of shape [{spec.head_size}]")
    spec = replace(spec, has_norm=True, epsilon=norms[0].epsilon)
    rows = np.stack([load_values(norm.scale) for norm in norms])
    scale = np.repeat(rows, [spec.heads, spec.key_value_heads], axis=0)
    scale_input = graph.add_literal("head_scale", scale, np.float32)
    return spec, [*(norm.input for norm in norms), *inputs[2:], scale_input]


def _get_reference(graph: Graph, total_length: Tensor) -> tuple[Tensor, IndexType]:
    """A tensor whose last axis has that size: the attention mask, or else an empty one."""
    value = get_tensor_info(graph, total_length).value
    sizes = () if value is None else tuple(value.flat)
    index_types = {to_numpy_dtype(member): member for member in IndexType}
    for tensor in graph.inputs:
        dtype, shape = graph.get_dtype(tensor), graph.get_shape(tensor)
        if shape and shape[-1:] == sizes and dtype in index_types and not is_constant(tensor):
            return tensor, index_types[dtype]
    width = graph.add_shared_op("Cast", [total_length], to=IndexType.I64.onnx_type)
    width = graph.add_shared_op("Reshape", [width, graph.add_literal("sizes", [1])])
    empty_shape = graph.add_shared_op("Concat", [graph.add_literal("sizes", [0]), width], axis=0)
    return graph.add_shared_op("ConstantOfShape", [empty_shape]), IndexType.F32
