"""The standard Attention op (opset 23) becomes ours, with the head splits around it."""

import math

import numpy as np

from onnxopt.custom_ops.schema import Causality

from ...analysis.sizes import ONE
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Shape, Tensor, TensorInfo
from ...ir.rule import Replacement, Rule
from .decomposed import AttentionMatch, make_replacement
from .scores import ScoreAddition, ScoreSelection

SUPPORTED_ATTRIBUTES = {
    "is_causal",
    "scale",
    "softcap",
    "q_num_heads",
    "kv_num_heads",
    "softmax_precision",
}
NEUTRAL_VALUES = {
    "qk_matmul_output_mode": 0,
    "left_window_size": -1,
    "right_window_size": -1,
}
MASK, PAST_KEY, PAST_VALUE, NONPAD_KV_SEQLEN = range(3, 7)


def fuse_standard_op(graph: Graph, node: Node) -> Replacement | None:
    if node.domain:
        return None
    _require_supported(graph, node)
    query, key, value = node.inputs[:3]
    mask, new_key_length = node.get_optional_input(MASK), _require_4d_shape(graph, key)[2]
    query_length, head_size = _require_4d_shape(graph, query)[2:]
    if not head_size.is_Integer or head_size == 0:
        raise MatchFailure(f"head_size={head_size} is not a fixed positive number")

    caches = []
    if node.get_optional_input(PAST_KEY) is not None:
        caches = [
            _append_to_cache(graph, node, 1, PAST_KEY),
            _append_to_cache(graph, node, 2, PAST_VALUE),
        ]
        key, value = (cache.outputs[0] for cache in caches)
    causal = Causality.NONE
    if node.attrs.get("is_causal"):
        if caches and new_key_length != query_length:
            raise MatchFailure(
                "it is causal with a cache, and the new keys may not match the queries"
            )
        causal = Causality.BOTTOM_RIGHT if caches else Causality.TOP_LEFT

    scale = node.attrs.get("scale", 1 / math.sqrt(head_size))
    match = AttentionMatch(node, [node], query, key, value, node.outputs[0], False, scale)
    match.softcap = max(node.attrs.get("softcap", 0.0), 0.0)  # onnxruntime ignores a negative one
    if mask is not None:
        match.zeros_nan_rows = match.zeros_only_masked_rows = True
        scores_shape = (*_require_4d_shape(graph, query)[:3], _require_4d_shape(graph, key)[2])
        # Opset 24 pads a mask that is shorter than the keys, but onnxruntime rejects one.
        width = (graph.get_shape(mask) or (ONE,))[-1]
        if graph.opset > 23 and width.is_Integer and width != scores_shape[-1]:
            raise MatchFailure(f"'{mask.name}' has {width} columns, and there may be more keys")
        match.score_ops.append((_make_mask_op(graph, mask), scores_shape))
    replacement = make_replacement(graph, match, causal)
    return Replacement(replacement.old, [*caches, *replacement.new])


def _make_mask_op(graph: Graph, mask: Tensor) -> ScoreAddition | ScoreSelection:
    if graph.get_dtype(mask) == np.bool_:
        return ScoreSelection(mask, True, -math.inf, replaces=False)
    dtype = graph.get_dtype(mask)
    if dtype is None or dtype not in (np.float32, np.float16):
        return ScoreAddition(mask)
    # onnxruntime gives zeros for a row of the type's lowest value, as it does for a row of -inf.
    lowest, negative_infinity = (
        graph.add_literal("fill", x, dtype) for x in (np.finfo(dtype).min, -np.inf)
    )
    is_lowest = graph.add_shared_op(
        "Equal", [mask, lowest], TensorInfo(np.dtype(np.bool_), graph.get_shape(mask))
    )
    return ScoreAddition(
        graph.add_shared_op(
            "Where", [is_lowest, negative_infinity, mask], graph.get_type_info(mask)
        )
    )


def split_heads(graph: Graph, node: Node) -> Replacement | None:
    """Rewrite the form with three axes as the one with four, whose reshapes then fuse away."""
    if node.domain or len(graph.get_shape(node.inputs[0]) or ()) != 3:
        return None
    _require_supported(graph, node)
    counts = node.attrs["q_num_heads"], *[node.attrs["kv_num_heads"]] * 2
    inputs = [
        _split_input_heads(graph, t, heads) for t, heads in zip(node.inputs, counts, strict=False)
    ]
    batch, heads, length, _ = _require_4d_shape(graph, inputs[0])
    head_size, dtype = _require_4d_shape(graph, inputs[2])[3], graph.get_dtype(node.inputs[0])
    context = graph.add_variable("context", TensorInfo(dtype, (batch, heads, length, head_size)))
    transposed = graph.add_variable("context", TensorInfo(dtype, (batch, length, heads, head_size)))
    graph.tensor_infos[node.outputs[0].name] = TensorInfo(dtype, (batch, length, heads * head_size))
    attributes = {name: value for name, value in node.attrs.items() if "num_heads" not in name}
    merged = graph.add_literal("sizes", [0, 0, int(heads * head_size)])
    new = [
        NewNode(
            Node("Attention", node.name, **attributes),
            [*inputs, *node.inputs[3:]],
            [context, *node.outputs[1:]],
        ),
        NewNode(Node("Transpose", perm=[0, 2, 1, 3]), [context], [transposed]),
        NewNode(Node("Reshape"), [transposed, merged], node.outputs[:1]),
    ]
    return Replacement([node], new)


def _split_input_heads(graph: Graph, tensor: Tensor, count: int) -> Tensor:
    shape = graph.get_shape(tensor) or ()
    if len(shape) != 3 or not (head_size := shape[2] / count).is_Integer:
        raise MatchFailure(f"the head size of '{tensor.name}' is not fixed")
    batch, length, heads, dtype = shape[0], shape[1], shape[2] / head_size, graph.get_dtype(tensor)
    target = graph.add_literal("sizes", [0, 0, count, int(head_size)])
    reshaped = graph.add_shared_op(
        "Reshape", [tensor, target], TensorInfo(dtype, (batch, length, heads, head_size))
    )
    return graph.add_shared_op(
        "Transpose",
        [reshaped],
        TensorInfo(dtype, (batch, heads, length, head_size)),
        perm=[0, 2, 1, 3],
    )


def _require_supported(graph: Graph, node: Node) -> None:
    for name, value in node.attrs.items():
        if name not in SUPPORTED_ATTRIBUTES and NEUTRAL_VALUES.get(name) != value:
            raise MatchFailure(f"the kernels do not support {name}={value}")
    if node.get_optional_input(NONPAD_KV_SEQLEN) is not None:
        raise MatchFailure("the kernels have no nonpad_kv_seqlen")
    if any(graph.is_used(tensor) for tensor in node.outputs[3:]):
        raise MatchFailure("the scores are an output")


def _require_4d_shape(graph: Graph, tensor: Tensor) -> Shape:
    shape = graph.get_shape(tensor)
    if shape is None or len(shape) != 4:
        raise MatchFailure(f"the shape of '{tensor.name}' is unknown")
    return shape


def _append_to_cache(graph: Graph, node: Node, input_index: int, past_index: int) -> NewNode:
    """The cache with the new keys or values after it, which is also an output of the op."""
    batch, heads, length, head_size = _require_4d_shape(graph, node.inputs[input_index])
    is_output = input_index < len(node.outputs) and not node.outputs[input_index].is_empty()
    present = node.outputs[input_index] if is_output else graph.add_variable("present")
    total = _require_4d_shape(graph, node.inputs[past_index])[2] + length
    graph.tensor_infos[present.name] = TensorInfo(
        graph.get_dtype(node.inputs[input_index]), (batch, heads, total, head_size)
    )
    return NewNode(
        Node("Concat", axis=2), [node.inputs[past_index], node.inputs[input_index]], [present]
    )


SPLIT_HEADS = Rule("attention", ("Attention",), split_heads)
RULE = Rule("attention", ("Attention",), fuse_standard_op)
