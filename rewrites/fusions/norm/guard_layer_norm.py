"""Keeps onnxruntime from misreading a LayerNormalization over several axes.

Its default optimizer fuses Add + LayerNormalization into an op that normalizes the last axis
alone, whatever `axis` says. It leaves Sum, which means the same as Add, alone.
"""

from ...ir.graph import Graph, NewNode, Node, get_producer
from ...ir.rule import Replacement, Rule


def replace_residual_add(graph: Graph, norm: Node) -> Replacement | None:
    add = get_producer(norm.inputs[0])
    while add and add.is_op("Cast", "Identity", "Reshape", "Transpose"):  # these may cancel out
        add = get_producer(add.inputs[0])
    if norm.domain or add is None or not add.is_op("Add"):
        return None
    shape = graph.get_shape(norm.inputs[0])
    if shape is None or norm.attrs.get("axis", -1) in (-1, len(shape) - 1):
        return None
    return Replacement([add], [NewNode(Node("Sum", add.name), list(add.inputs), list(add.outputs))])


RULE = Rule("guard-layer-norm", ("LayerNormalization",), replace_residual_add)
