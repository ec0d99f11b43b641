"""Whether a small node is adjacent to fused nodes, directly or through reshapes and casts."""

from collections.abc import Sequence

from onnxopt.custom_ops.schema import Op

from ...analysis.shape_rules import RESHAPING_OPS
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer, skip_producers
from ...ir.rule import Replacement
from ..fused_op import FusedOp, list_replaced_ops, make_fused_name

_CHAINED_OPS = (*RESHAPING_OPS, "Cast")


def _list_chain_consumers(tensor: Tensor, chained_ops: Sequence[str]) -> list[Node]:
    pending, visited = list(tensor.outputs), set()
    while pending:
        if (node := pending.pop()) not in visited and node.is_op(*chained_ops):
            pending += (consumer for result in node.outputs for consumer in result.outputs)
        visited.add(node)
    return [node for node in visited if not node.is_op(*chained_ops)]


def is_computed_by_fused_node(tensor: Tensor) -> bool:
    producer = get_producer(skip_producers(tensor, *_CHAINED_OPS))
    return producer is not None and producer.is_fused


def is_read_by_fused_node(tensor: Tensor) -> bool:
    return any(node.is_fused for node in _list_chain_consumers(tensor, _CHAINED_OPS))


def is_adjacent_to_fused_node(source: Tensor, result: Tensor) -> bool:
    return is_computed_by_fused_node(source) or is_read_by_fused_node(result)


def is_between_fused_nodes(source: Tensor, result: Tensor, *more_chained_ops: str) -> bool:
    """Whether one side is a fused node, and the other is one too or the graph's boundary.

    Next to a standard node, onnxruntime can alias a reshape or cancel a cast, which is faster.
    """
    chained_ops = *_CHAINED_OPS, *more_chained_ops
    producer = get_producer(skip_producers(source, *chained_ops))
    consumers = _list_chain_consumers(result, chained_ops)
    if any(node.is_fused for node in consumers):
        return producer is None or producer.is_fused
    return not consumers and producer is not None and producer.is_fused


def require_feature_count(graph: Graph, tensor: Tensor) -> int:
    shape = graph.get_shape(tensor)
    if not shape or not shape[-1].is_Integer or shape[-1] == 0:
        raise MatchFailure(f"the last axis of '{tensor.name}' has no fixed, positive size")
    return int(shape[-1])


def replace_nodes(
    graph: Graph, nodes: Sequence[Node], spec: Op, inputs: Sequence[Tensor]
) -> Replacement:
    """One fused node that computes the output of `nodes[0]`."""
    name, outputs = make_fused_name(graph, nodes[0]), (nodes[0].outputs[0],)
    fused = FusedOp(name, spec, tuple(inputs), outputs, list_replaced_ops(list(nodes)))
    return Replacement(nodes, [fused.build(graph)])
