"""A fused node as rules see it: its spec, and its inputs without the one that gives its type."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from onnxopt.custom_ops.nodes import to_element_type, to_numpy_dtype
from onnxopt.custom_ops.schema import DOMAIN, OPS, ElementType, Op, get_attributes, parse_attributes

from ..ir.graph import Graph, MatchFailure, NewNode, Node, Tensor
from ..ir.protos import make_unique_name

MIN_OPSET = 11

Spec = TypeVar("Spec", bound=Op)


@dataclass(frozen=True)
class FusedOp(Generic[Spec]):
    name: str
    spec: Spec
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    replaces: tuple[str, ...]

    def build(self, graph: Graph) -> NewNode:
        element_type = self.spec.output_type
        type_tag = graph.add_literal(
            f"onnxopt_{element_type}", np.empty(0), to_numpy_dtype(element_type)
        )
        node = Node(type(self.spec).__name__, self.name, DOMAIN, **get_attributes(self.spec))
        node.replaces = list(self.replaces)
        return NewNode(node, [type_tag, *self.inputs], self.outputs)


def as_fused(node: Node | None, op_class: type[Spec]) -> FusedOp[Spec] | None:
    if node is None or not node.is_fused or not issubclass(OPS[node.op], op_class):
        return None
    spec = parse_attributes(OPS[node.op], node.attrs)
    assert isinstance(spec, op_class)
    return FusedOp(
        node.name, spec, tuple(node.inputs[1:]), tuple(node.outputs), tuple(node.replaces)
    )


def make_fused_name(graph: Graph, node: Node) -> str:
    return str(node.name or make_unique_name(f"fused_{node.label}", graph.used_names))


def list_replaced_ops(nodes: list[Node]) -> tuple[str, ...]:
    ordered = sorted(nodes, key=lambda node: node.position)
    return tuple(op for node in ordered for op in node.replaces or [node.op])


def require_kernel_type(graph: Graph, tensor: Tensor) -> ElementType:
    """The tensor's element type. Raises MatchFailure if no fused node can take it."""
    if graph.opset < MIN_OPSET:
        raise MatchFailure(f"opset {graph.opset} is older than {MIN_OPSET}")
    dtype = graph.get_dtype(tensor)
    if dtype is None:
        raise MatchFailure(f"the type of '{tensor.name}' is unknown")
    if (element_type := to_element_type(dtype)) is None:
        raise MatchFailure(f"no kernel takes {dtype}")
    return element_type
