"""Tokens that become an image for a convolution, and tokens again, as in SegFormer's MLP."""

from contextlib import suppress
from dataclasses import replace

from onnxopt.custom_ops.schema import Conv

from ...ir.graph import Graph, MatchFailure, NewNode, Node, get_producer, get_sole_consumer
from ...ir.protos import MIN_OPSET_WITH_ALLOWZERO
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import append_epilogue, match_epilogue
from ..fused_op import as_fused
from .transposes import add_nhwc_tensor, is_transpose_to_nchw, make_nchw_transpose, permute_to_nhwc


def is_reshape_of_tokens(graph: Graph, node: Node) -> bool:
    """Whether it unflattens transposed tokens to an image, which channels-last needs no copy."""
    transpose = get_producer(node.inputs[0]) if node.is_op("Reshape") else None
    if not transpose or not is_transpose_to_nchw(transpose):
        return False
    before, after = (graph.get_shape(x) or () for x in (node.inputs[0], node.outputs[0]))
    if (len(before), len(after)) != (3, 4) or before[:2] != after[:2]:
        return False
    return graph.opset >= MIN_OPSET_WITH_ALLOWZERO or all(size.is_Integer for size in after[1:])


def convert_reshape(graph: Graph, node: Node) -> Replacement:
    """Starts a region. `layout-edges` cancels the Transposes on both sides of the Reshape."""
    result = node.outputs[0]
    image = graph.add_variable(f"{result.name}_image", graph.get_type_info(result))
    nhwc = add_nhwc_tensor(graph, result)
    new_nodes = [
        NewNode(Node("Reshape", node.name, **node.attrs), node.inputs[:], [image]),
        NewNode(Node("Transpose", perm=permute_to_nhwc(range(4))), [image], [nhwc]),
        make_nchw_transpose(graph, nhwc, result),
    ]
    return Replacement([node], new_nodes)


def move_reshape_last(graph: Graph, node: Node) -> Replacement | None:
    """An activation of the flattened pixels joins the Conv's epilogue."""
    conv, match = as_fused(node, Conv), None
    reshape = get_sole_consumer(graph, node.outputs[0], "Reshape")
    if not conv or not reshape:
        return None
    with suppress(MatchFailure):  # `epilogue` does not promise to look past a Reshape
        match = match_epilogue(graph, reshape.outputs[0], conv.spec)
    if not match or match.operands:
        return None
    extended = append_epilogue(conv, match)
    image = graph.add_variable(f"{conv.name}_activated", graph.get_type_info(conv.outputs[0]))
    moved = Node("Reshape", reshape.name, **reshape.attrs)
    new_nodes = [
        replace(extended, outputs=(image,)).build(graph),
        NewNode(moved, [image, reshape.inputs[1]], extended.outputs),
    ]
    return Replacement([node, reshape, *match.nodes], new_nodes)


EPILOGUE_RULE = Rule("epilogue", ("Conv",), move_reshape_last, repeats=True)
