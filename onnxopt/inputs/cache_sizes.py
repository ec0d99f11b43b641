"""Infers a KV cache's head count and head size where the model declares them as dynamic."""

import onnx

from onnxopt.inputs.axis_roles import InputAxis
from onnxopt.inputs.cost import import_for_inference
from onnxopt.rewrites.analysis.contrib_shapes import get_gqa_head_size
from onnxopt.rewrites.analysis.inference import infer_tensor_infos
from onnxopt.rewrites.analysis.sizes import ONE
from onnxopt.rewrites.ir.graph import Graph, Node, Size

GQA_CACHE_INPUTS = slice(3, 5)


def infer_cache_sizes(model: onnx.ModelProto) -> dict[InputAxis, int]:
    """The sizes follow from the new keys and values that are appended to the cache."""
    graph = import_for_inference(model, {}).graph
    infer_tensor_infos(graph)
    sizes: dict[InputAxis, int] = {}
    for node in graph.nodes:
        if node.op == "GroupQueryAttention":
            caches, node_sizes = node.inputs[GQA_CACHE_INPUTS], _get_gqa_sizes(graph, node)
        elif node.is_op("Concat"):
            caches, node_sizes = node.inputs[:1], _get_concat_sizes(graph, node)
        else:
            continue
        sizes |= {
            (cache.name, axis): int(size)
            for cache in caches
            for axis, size in node_sizes.items()
            if size.is_Integer
        }
    return sizes


def _get_gqa_sizes(graph: Graph, node: Node) -> dict[int, Size]:
    if not (query_shape := graph.get_shape(node.inputs[0])):
        return {}
    sizes = {-1: get_gqa_head_size(node, query_shape[-1])}
    if node.attrs.get("sliding_window_cache"):  # a fixed buffer that holds at least the window
        sizes[-2] = ONE * node.attrs.get("local_window_size", 0)
    return sizes


def _get_concat_sizes(graph: Graph, node: Node) -> dict[int, Size]:
    shape = graph.get_shape(node.inputs[-1]) or ()
    axes = range(1 - len(shape), 0)
    return {axis: shape[axis] for axis in axes if (axis - node.attrs["axis"]) % len(shape)}
