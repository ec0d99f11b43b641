"""Removes an If that always passes on outer values, as DeBERTa's test of its lengths does."""

from ..analysis.branches import list_forwarded_names
from ..analysis.inference import get_tensor_info
from ..ir.graph import Graph, Node, Tensor
from ..ir.rule import Rule, Substitution


def list_computed_tensors(graph: Graph) -> dict[str, Tensor]:
    outputs = (tensor for node in graph.nodes for tensor in node.outputs)
    return {tensor.name: tensor for tensor in (*graph.inputs, *outputs)}


def drop_branch(graph: Graph, node: Node, tensors: dict[str, Tensor]) -> Substitution | None:
    if node.domain or any(tensor.name in graph.externally_used for tensor in node.outputs):
        return None
    names = list_forwarded_names(node, get_tensor_info(graph, node.inputs[0]))
    if names is None or not tensors.keys() >= set(names):
        return None
    return Substitution([tensors[name] for name in names])


RULE = Rule("drop-no-ops", ("If",), drop_branch, make_state=list_computed_tensors)
