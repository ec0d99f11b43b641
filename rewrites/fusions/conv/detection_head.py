"""The Reshapes of a detector's head, through which its tensors stay channels-last."""

import numpy as np

from onnxopt.custom_ops.nodes import pack_panels
from onnxopt.custom_ops.schema import NormKind, Op, View, WindowAxis, parse_view_target

from ...analysis.sizes import ONE
from ...ir.constants import load_values
from ...ir.graph import Graph, MatchFailure, Node, Tensor, TensorInfo, get_sole_consumer
from ...ir.rule import Replacement
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from ..small_ops.normalization import get_softmax_axis, make_plain_norm
from .convolution import read_conv
from .transposes import add_nhwc_tensor, make_nchw_transpose, replace_with_fused, to_nhwc

BIN_AXIS = 2  # of [batch, sides, bins, anchors]


def convert_reshape(graph: Graph, node: Node) -> Replacement | None:
    """`node` reads a tensor that is available channels-last."""
    before, after = (graph.get_shape(x) or () for x in (node.inputs[0], node.outputs[0]))
    if not all(size.is_Integer and size > 0 for size in (*before[1:2], *after[1:2])):
        return None
    if len(before) == 4 and after == (*before[:2], before[2] * before[3]):
        return _convert_flattening(graph, node, int(before[1]))
    if len(after) == 4 and before == (after[0], after[1] * after[2], after[3]):
        return _fuse_box_distribution(graph, node, int(after[1]), int(after[2]))
    return None


def _convert_flattening(graph: Graph, node: Node, channels: int) -> Replacement | None:
    """Each scale's pixels become a list of anchors, and a Concat joins the lists."""
    if not get_sole_consumer(graph, node.outputs[0], "Concat"):
        return None
    target = parse_view_target(f"axis.0,inferred.0,size.{channels}")
    spec = View(require_kernel_type(graph, node.inputs[0]), target, input_rank=4)
    return replace_with_fused(graph, node, spec, to_nhwc(graph, node.inputs[0]))


def _fuse_box_distribution(graph: Graph, node: Node, sides: int, bins: int) -> Replacement | None:
    """YOLO's distribution focal loss: each side of a box is the mean of a softmax over bins.

    The softmax and the mean do not depend on the order of the other axes, so no Transpose is left.
    """
    nodes, order = [node], [0, 1, 2, 3]
    softmax = _follow_transposes(graph, nodes, order, "Softmax")
    axis = get_softmax_axis(graph, softmax, len(order)) if softmax else None
    if not softmax or axis is None or order[axis] != BIN_AXIS:
        return None
    conv = _follow_transposes(graph, nodes, order, "Conv")
    flatten = conv and get_sole_consumer(graph, conv.outputs[0], "Reshape")
    if not conv or not flatten or order != [0, BIN_AXIS, 1, 3]:
        return None
    mean, source, result = read_conv(graph, conv), node.inputs[0], flatten.outputs[0]
    batch, _, anchors = graph.get_shape(source) or ()
    if (mean.in_channels, mean.out_channels, mean.window) != (bins, 1, (WindowAxis(),) * 2):
        raise MatchFailure(f"Conv '{conv.label}' is not one weighted sum of {bins} bins")
    if graph.get_shape(result) != (batch, sides, anchors):
        raise MatchFailure(f"Reshape '{flatten.label}' does more than remove the bins' axis")

    element_type, dtype = mean.output_type, graph.get_dtype(source)
    weight = pack_panels(np.reshape(load_values(conv.inputs[1]), (bins, 1)))
    new_nodes = []

    def add_node(original: Node, spec: Op, inputs: list[Tensor], output: Tensor) -> None:
        name = make_fused_name(graph, original)
        new_nodes.append(FusedOp(name, spec, tuple(inputs), (output,), (original.op,)).build(graph))

    logits, probabilities, means = (
        graph.add_variable(
            f"{original.outputs[0].name}_by_anchor",
            TensorInfo(dtype, (batch, anchors, sides * ONE, width * ONE)),
        )
        for original, width in ((node, bins), (softmax, bins), (conv, 1))
    )
    split, merged = (
        View(element_type, parse_view_target(f"axis.0,axis.1,{sizes}"), rank)
        for sizes, rank in ((f"size.{sides},size.{bins}", 3), (f"size.{sides}", 4))
    )
    packed, bias = graph.add_literal("bins", weight, weight.dtype), conv.inputs[2:]
    add_node(node, split, [to_nhwc(graph, source)], logits)
    add_node(
        softmax, make_plain_norm(NormKind.SOFTMAX, bins, element_type), [logits], probabilities
    )
    add_node(conv, mean, [packed, probabilities, *bias[: len(mean.epilogue)]], means)
    add_node(flatten, merged, [means], nhwc := add_nhwc_tensor(graph, result))
    return Replacement([*nodes, flatten], [*new_nodes, make_nchw_transpose(graph, nhwc, result)])


def _follow_transposes(graph: Graph, nodes: list[Node], order: list[int], op: str) -> Node | None:
    """Extends `nodes` up to an `op`, which it returns, and permutes `order` along the way."""
    while node := get_sole_consumer(graph, nodes[-1].outputs[0], "Transpose", op):
        if node.inputs[0] is not nodes[-1].outputs[0]:
            break
        nodes.append(node)
        if node.op == op:
            return node
        order[:] = [order[axis] for axis in node.attrs.get("perm", reversed(range(len(order))))]
    return None
