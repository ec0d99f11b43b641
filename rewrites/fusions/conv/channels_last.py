"""Converts each region's nodes to channels-last, one at a time, starting at its convolutions."""

from collections.abc import Callable
from functools import partial

from ...ir.graph import Graph, MatchFailure, Node
from ...ir.qdq import DYNAMIC_ROUNDING
from ...ir.rule import Replacement, Rule
from . import (
    convolution,
    detection_head,
    pointwise,
    pool,
    resize,
    standard_ops,
    tokens,
    transposed_conv,
)
from .regions import evaluate_regions
from .transposes import get_nhwc_source

CONVOLUTION_CONVERTERS = {
    "Conv": convolution.fuse_conv,
    "ConvTranspose": transposed_conv.fuse_transposed_conv,
}
REGION_OP_CONVERTERS: dict[str, Callable[[Graph, Node], Replacement | None]] = {
    **dict.fromkeys(standard_ops.ELEMENTWISE_OPS, standard_ops.convert_elementwise),
    **dict.fromkeys(("MaxPool", "AveragePool"), pool.fuse_pool),
    **dict.fromkeys(pool.GLOBAL_KINDS, pool.fuse_global_pool),
    DYNAMIC_ROUNDING: standard_ops.convert_dynamic_rounding,
    "BatchNormalization": pointwise.fuse_batch_norm,
    "Concat": standard_ops.convert_concat,
    "Pad": standard_ops.convert_pad,
    "Resize": resize.fuse_resize,
    "Slice": standard_ops.convert_slice,
    "Split": standard_ops.convert_split,
}


def convert_node(graph: Graph, node: Node, rejections: dict[Node, str]) -> Replacement | None:
    if node.is_op("Transpose"):
        if rejections.get(node) == "":
            graph.channels_last_names.add(node.inputs[0].name)
        return None
    if rejections.get(node) == "" and tokens.is_reshape_of_tokens(graph, node):
        return tokens.convert_reshape(graph, node)
    if node.is_op(*CONVOLUTION_CONVERTERS):
        if rejection := rejections.get(node):
            raise MatchFailure(rejection)
        return CONVOLUTION_CONVERTERS[node.op](graph, node)
    has_several_inputs = node.op == "Concat" or node.op in standard_ops.ELEMENTWISE_OPS
    if node.domain or not any(
        map(partial(get_nhwc_source, graph), node.inputs[: None if has_several_inputs else 1])
    ):
        return None
    if node.op == "Reshape":
        return detection_head.convert_reshape(graph, node)
    return REGION_OP_CONVERTERS.get(node.op, standard_ops.convert_shape)(graph, node)


RULE = Rule(
    "conv",
    ("Reshape", "Shape", "Transpose", *CONVOLUTION_CONVERTERS, *REGION_OP_CONVERTERS),
    convert_node,
    make_state=partial(evaluate_regions, region_ops=REGION_OP_CONVERTERS),
)
