"""Moves a norm that stands between the heads' Transpose and a rotation, as in Gemma 3, before both.

Rotary can then read the heads merged, and absorb the norm.
"""

from dataclasses import replace

from ...ir.constants import get_integer_list, is_constant
from ...ir.graph import Graph, NewNode, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from .rotary import RULE as ROTARY_RULE
from .rotary import SWAP_HEADS_AND_LENGTH
from .rotation import match_rotation

ELEMENTWISE_OPS = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Cast")
MAX_NORM_NODES = 16


def move_norm_first(graph: Graph, root: Node) -> Replacement | None:
    if root.is_op("RotaryEmbedding"):
        result = root.inputs[0]
    elif rotation := match_rotation(graph, root.outputs[0]):
        result = rotation.input
    else:
        return None
    nodes: list[Node] = []
    transposes: set[Node] = set()
    if not _collect_nodes(graph, result, nodes, transposes) or not nodes or len(transposes) != 1:
        return None
    (transpose,) = transposes
    moved, new = {transpose.outputs[0].name: transpose.inputs[0]}, []
    for node in nodes:
        (output,) = node.outputs
        info = graph.get_type_info(output)
        shape = info.shape and tuple(info.shape[axis] for axis in SWAP_HEADS_AND_LENGTH)
        moved[output.name] = graph.add_variable(f"{output.name}_heads", replace(info, shape=shape))
        inputs = [moved.get(tensor.name, tensor) for tensor in node.inputs]
        new.append(NewNode(Node(node.op, node.name, **node.attrs), inputs, [moved[output.name]]))
    last = NewNode(Node("Transpose", perm=SWAP_HEADS_AND_LENGTH), [moved[result.name]], [result])
    return Replacement([transpose, *nodes], [*new, last])


def _collect_nodes(
    graph: Graph, tensor: Tensor, nodes: list[Node], transposes: set[Node], depth: int = 0
) -> bool:
    """Lists the nodes after the Transposes in order. False if one mixes heads or tokens."""
    node = get_producer(tensor)
    if node is None:
        return tensor.is_empty() or (is_constant(tensor) and len(tensor.shape) <= 1)
    if node.is_op("Transpose") and node.attrs.get("perm") == SWAP_HEADS_AND_LENGTH:
        transposes.add(node)
        return True
    if node in nodes:
        return True
    if (
        depth == MAX_NORM_NODES
        or len(graph.get_shape(tensor) or ()) != 4
        or not _works_on_last_axis(node)
    ):
        return False
    is_closed = all(_collect_nodes(graph, x, nodes, transposes, depth + 1) for x in node.inputs)
    nodes.append(node)
    return is_closed


def _works_on_last_axis(node: Node) -> bool:
    if node.is_op("ReduceMean"):
        return get_integer_list(node, "axes", 1) in ([-1], [3])
    if node.is_op("LayerNormalization", "RMSNormalization"):
        return len(node.outputs) == 1 and node.attrs.get("axis", -1) in (-1, 3)
    return node.is_op(*ELEMENTWISE_OPS)


RULE = Rule("rotary", ROTARY_RULE.roots, move_norm_first)
