"""Standard ops that work on NHWC tensors once their axes are renumbered."""

import numpy as np

from ...ir.constants import get_integer_list
from ...ir.graph import Graph, NewNode, Node
from ...ir.qdq import ROUNDING
from ...ir.rule import Replacement
from ..quantized.gemm import match_affine_operands
from .transposes import (
    get_nhwc_axis,
    operand_to_nhwc,
    permute_to_nhwc,
    replace_with_nhwc_op,
    require_image_rank,
    to_nhwc,
)

ELEMENTWISE_OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Where", "Greater", "Less"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Swish"),
    *("Gelu", "Erf", "Exp", "Neg", "Abs", "Sqrt", "Reciprocal", "Elu", "Selu", "Softplus", "Mish"),
    *("Cast", "Identity", ROUNDING),
)


def convert_elementwise(graph: Graph, node: Node) -> Replacement:
    rank = require_image_rank(graph, node.outputs[0])
    inputs = [x if x.is_empty() else operand_to_nhwc(graph, x, rank) for x in node.inputs]
    return replace_with_nhwc_op(graph, node, inputs)


def convert_dynamic_rounding(graph: Graph, node: Node) -> Replacement | None:
    """One before an int8 Conv becomes part of it."""
    convs = (other for other in node.outputs[0].outputs if other.is_op("Conv"))
    is_absorbed = any(match_affine_operands(graph, conv) for conv in convs)
    return None if is_absorbed else convert_elementwise(graph, node)


def convert_concat(graph: Graph, node: Node) -> Replacement:
    rank = require_image_rank(graph, node.outputs[0])
    inputs = [to_nhwc(graph, x) for x in node.inputs]
    return replace_with_nhwc_op(graph, node, inputs, axis=get_nhwc_axis(node.attrs["axis"], rank))


def convert_split(graph: Graph, node: Node) -> Replacement:
    data, *rest = node.inputs
    rank = require_image_rank(graph, data)
    axis = get_nhwc_axis(node.attrs.get("axis", 0), rank)
    return replace_with_nhwc_op(graph, node, [to_nhwc(graph, data), *rest], axis=axis)


def convert_slice(graph: Graph, node: Node) -> Replacement | None:
    data, starts, ends = node.inputs[:3]
    rank, axes = require_image_rank(graph, data), get_integer_list(node, "axes", 3)
    if axes is None:
        return None
    permuted = graph.add_literal(
        "axes", [get_nhwc_axis(axis, rank) for axis in axes], node.inputs[3].dtype
    )
    inputs = [to_nhwc(graph, data), starts, ends, permuted, *node.inputs[4:]]
    return replace_with_nhwc_op(graph, node, inputs)


def convert_pad(graph: Graph, node: Node) -> Replacement | None:
    data, pads = node.inputs[0], get_integer_list(node, "pads", 1)
    rank = require_image_rank(graph, data)
    if pads is None or len(pads) != 2 * rank or node.get_optional_input(3):
        return None
    permuted = graph.add_literal(
        "pads", permute_to_nhwc(pads[:rank]) + permute_to_nhwc(pads[rank:])
    )
    return replace_with_nhwc_op(graph, node, [to_nhwc(graph, data), permuted, *node.inputs[2:]])


def convert_reduction(graph: Graph, node: Node, axes: list[int]) -> Replacement:
    rank = require_image_rank(graph, node.inputs[0])
    data, permuted = to_nhwc(graph, node.inputs[0]), [get_nhwc_axis(axis, rank) for axis in axes]
    if "axes" in node.attrs:
        return replace_with_nhwc_op(graph, node, [data], axes=permuted)
    return replace_with_nhwc_op(graph, node, [data, graph.add_literal("axes", permuted)])


def convert_shape(graph: Graph, node: Node) -> Replacement:
    rank = require_image_rank(graph, node.inputs[0])
    axes = np.arange(rank)[node.attrs.get("start") : node.attrs.get("end")]
    sizes = graph.add_shared_op("Shape", [to_nhwc(graph, node.inputs[0])])
    indices = graph.add_literal("axes", [get_nhwc_axis(axis, rank) for axis in axes])
    return Replacement(
        [node], [NewNode(Node("Gather", node.name), [sizes, indices], [node.outputs[0]])]
    )
