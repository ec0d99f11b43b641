"""Reshapes a Linear's input instead of its result, so that the epilogue can reach what follows.

GPT-2 flattens to two axes around each Gemm, and restores the shape before its activation. Where
that only undoes the flattening, both reshapes go.
"""

from dataclasses import replace

from onnxopt.custom_ops.schema import Linear, OperandKind

from ...analysis.inference import get_tensor_info
from ...ir.constants import is_constant, load_values
from ...ir.graph import (
    Graph,
    MatchFailure,
    Node,
    Shape,
    Tensor,
    get_consumers,
    get_producer,
)
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import match_epilogue
from ..fused_op import FusedOp, as_fused
from .weights import get_operands


def reshape_input(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    reshape = next((r for r in get_consumers(node.outputs[0]) if r.is_op("Reshape")), None)
    shape = reshape and graph.get_shape(reshape.outputs[0])
    if not linear or not reshape or not shape or shape[-1] != linear.spec.out_features:
        return None
    weight, data, *operands = linear.inputs
    source = _find_source_with_shape(graph, data, (*shape[:-1], linear.spec.in_features))
    if source is None and not match_epilogue(graph, reshape.outputs[0], linear.spec):
        return None
    _require_rows_only(graph, linear, reshape, len(shape))
    if source is None:
        source = graph.add_shared_op(
            "Reshape", [data, _make_reshape_target(graph, reshape, linear.spec)], **reshape.attrs
        )
    moved = replace(linear, inputs=(weight, source, *operands), outputs=(reshape.outputs[0],))
    return Replacement([node, reshape], [moved.build(graph)])


def _find_source_with_shape(graph: Graph, data: Tensor, shape: Shape) -> Tensor | None:
    while graph.get_shape(data) != shape:
        if (node := get_producer(data, "Reshape", "Flatten")) is None:
            return None
        data = node.inputs[0]
    return data


def _require_rows_only(graph: Graph, linear: FusedOp[Linear], reshape: Node, rank: int) -> None:
    """Regrouping rows must not change which operand values each row is combined with."""
    if any(op.kind is OperandKind.TENSOR for op in linear.spec.epilogue):
        raise MatchFailure(f"Reshape '{reshape.label}' comes after an operand that varies by row")
    shapes = map(graph.get_shape, get_operands(linear))
    if any(shape is None or len(shape) > rank for shape in shapes):
        raise MatchFailure(f"Reshape '{reshape.label}' comes after an operand that sets the rank")


def _make_reshape_target(graph: Graph, reshape: Node, spec: Linear) -> Tensor:
    """The Reshape's target with the input's width as its last size."""
    target = reshape.inputs[1]
    sizes = get_tensor_info(graph, target).value
    if sizes is None or (0 in list(sizes) and not reshape.attrs.get("allowzero")):
        raise MatchFailure(f"Reshape '{reshape.label}' may copy sizes from the result")
    if is_constant(target):
        return graph.add_literal("sizes", [*load_values(target)[:-1], spec.in_features])
    rows = graph.add_shared_op(
        "Slice", [target, graph.add_literal("sizes", [0]), graph.add_literal("sizes", [-1])]
    )
    return graph.add_shared_op(
        "Concat", [rows, graph.add_literal("sizes", [spec.in_features])], axis=0
    )


RULE = Rule("reshape-first", ("Linear",), reshape_input)
