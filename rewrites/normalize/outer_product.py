"""A MatMul with K = 1 is a Mul, which TF32 does not round. Rotary angles are computed so."""

from ..ir.constants import is_constant
from ..ir.graph import Graph, NewNode, Node
from ..ir.rule import Replacement, Rule


def convert_to_mul(graph: Graph, matmul: Node) -> Replacement | None:
    left, right = (graph.get_shape(tensor) or () for tensor in matmul.inputs)
    if matmul.domain or is_constant(matmul.inputs[1]):  # a weight makes it a Linear
        return None
    if min(len(left), len(right)) < 2 or (left[-1], right[-2]) != (1, 1):
        return None
    return Replacement(
        [matmul], [NewNode(Node("Mul", matmul.name), matmul.inputs[:], matmul.outputs[:])]
    )


RULE = Rule("outer-product", ("MatMul",), convert_to_mul)
