"""Moves the query and key norms out of GroupQueryAttention, whose CPU kernel rejects them."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.rewrites.fusions.contrib.group_query_attention import (
    DEFAULT_NORM_EPSILON,
    KEY_NORM,
    QUERY_NORM,
)
from onnxopt.rewrites.ir import protos


def decompose_qk_norms(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with a node for each such norm, or the model itself if it has none."""
    if not any(map(_has_qk_norm, protos.iter_nodes(source))):
        return source
    model = protos.copy(source)
    used_names = protos.get_model_value_names(model)
    for graph in reversed(list(protos.iter_graphs(model))):  # subgraphs are copied with their nodes
        nodes: list[onnx.NodeProto] = []
        for node in map(protos.copy, graph.node):
            if _has_qk_norm(node):
                _move_norms(node, nodes, used_names)
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _has_qk_norm(node: onnx.NodeProto) -> bool:
    """Packed Q, K and V are left to fail, as onnxruntime-genai splits them before such a node."""
    has_inputs = len(node.input) > KEY_NORM and all(
        node.input[i] for i in (1, QUERY_NORM, KEY_NORM)
    )
    return node.op_type == "GroupQueryAttention" and has_inputs


def _move_norms(node: onnx.NodeProto, nodes: list[onnx.NodeProto], used_names: set[str]) -> None:
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    epsilon = attributes.get("qk_norm_epsilon", DEFAULT_NORM_EPSILON)

    def add_node(op_type: str, *inputs: str, **attrs: Any) -> str:
        output = protos.make_unique_name(f"{node.output[0]}_{op_type}", used_names)
        nodes.append(helper.make_node(op_type, inputs, [output], **attrs))
        return output

    def add_reshape(tensor: str, *sizes: int) -> str:
        target = add_node("Constant", value=numpy_helper.from_array(np.array(sizes, np.int64)))
        return add_node("Reshape", tensor, target)

    for index, scale_index, name in (0, QUERY_NORM, "num_heads"), (1, KEY_NORM, "kv_num_heads"):
        heads = add_reshape(node.input[index], 0, 0, attributes[name], -1)
        scale = node.input[scale_index]
        normalized = add_node("SimplifiedLayerNormalization", heads, scale, epsilon=epsilon)
        node.input[index], node.input[scale_index] = add_reshape(normalized, 0, 0, -1), ""
