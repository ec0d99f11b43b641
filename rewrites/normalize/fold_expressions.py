"""Folds whole expressions of constants: Swin's shift masks and DeBERTa's position projections.

`fold-constants` would stop at the first result that is larger than the operands that it frees.
"""

from collections.abc import Callable
from functools import partial

from ..ir.constants import is_constant
from ..ir.graph import Graph, Node, Tensor, get_producer
from ..ir.rule import Rule, Substitution
from .fold_constants import FOLDABLE_OPS, fold_node

MAX_RESULT_SIZE = 2**21  # elements; the mask of 64 windows of 12 x 12 tokens has 1.3 million
PROJECTION_OPS = ("MatMul", "Gemm", "LayerNormalization", "ReduceMean")


def _builds_mask(graph: Graph, node: Node) -> bool:
    """A Where counts if its dense mask is stored already, so that the file does not grow.

    So does one on the differences of stored labels, whose windows are small.
    """
    shape = graph.get_shape(node.outputs[0]) or ()
    if node.op != "Where" or len(shape) <= 2:
        return node.is_op("ScatterND")
    dense = [t for t in node.inputs if graph.get_shape(t) == shape]
    return any(is_constant(t) or _is_label_difference(t) for t in dense)


def _is_label_difference(tensor: Tensor) -> bool:
    """`labels[:, None, :] - labels[:, :, None]`, of a constant [windows, tokens]."""
    node = get_producer(tensor, "Sub")
    return node is not None and all(is_constant(t) and len(t.shape) == 3 for t in node.inputs)


def _is_projection(graph: Graph, node: Node) -> bool:
    return node.op in PROJECTION_OPS


def find_expression_nodes(
    graph: Graph, op_types: tuple[str, ...], is_key: Callable[[Graph, Node], bool]
) -> set[Node]:
    """The nodes of each constant expression of `op_types` that contains a key node."""
    constant_nodes: dict[Node, list[Node]] = {}  # with the producers of their inputs
    selected: set[Node] = set()
    for node in graph.sort_nodes():
        computed = [t for t in node.inputs if not t.is_empty() and not is_constant(t)]
        producers = [p for p in map(get_producer, computed) if p and p in constant_nodes]
        if node.is_op(*op_types) and len(producers) == len(computed):
            constant_nodes[node] = producers
            if is_key(graph, node) or selected.intersection(producers):
                selected.add(node)
    for node, producers in reversed(constant_nodes.items()):
        if node in selected:
            selected.update(producers)
    return selected


def fold_expression_node(graph: Graph, node: Node, selected: set[Node]) -> Substitution | None:
    return fold_node(graph, node, MAX_RESULT_SIZE) if node in selected else None


def _make_rule(name: str, is_key: Callable[[Graph, Node], bool], *further_ops: str) -> Rule:
    op_types = *FOLDABLE_OPS, *further_ops
    make_state = partial(find_expression_nodes, op_types=op_types, is_key=is_key)
    return Rule(name, op_types, fold_expression_node, make_state=make_state)


MASK_RULE = _make_rule("fold-masks", _builds_mask, "ScatterND")
PROJECTION_RULE = _make_rule("fold-projections", _is_projection, *PROJECTION_OPS)
