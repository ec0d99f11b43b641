"""Moves what follows a fused node (bias, scale, activation, gate, residual) into its epilogue."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from onnxopt.custom_ops.schema import (
    MAX_EPILOGUE_OPS,
    BatchedMatMul,
    EpilogueOp,
    Linear,
    OperandKind,
    Operation,
    Pointwise,
    WithEpilogue,
)

from ...analysis.sizes import can_broadcast_to
from ...ir.constants import get_scalar, is_column, is_constant
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_consumers
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, list_replaced_ops
from .activations import match_activation_op
from .formulas import match_decomposed_activation

ARITHMETIC_OPS = {
    "Add": Operation.ADD,
    "Sum": Operation.ADD,
    "Sub": Operation.SUB,
    "Mul": Operation.MUL,
    "Div": Operation.DIV,
}
NEGATE = EpilogueOp(Operation.MUL, OperandKind.SCALAR, parameters=(-1.0,))


@dataclass
class EpilogueMatch:
    """Nodes that consume a value, and the equivalent epilogue ops."""

    nodes: list[Node]
    ops: list[EpilogueOp]
    operands: tuple[Tensor, ...] = ()


def extend_epilogue(graph: Graph, node: Node) -> Replacement | None:
    fused = as_fused(node, WithEpilogue)  # type: ignore[type-abstract]
    if any(r.is_fused and not _as_constant_pointwise(r) for r in node.outputs[0].outputs):
        return None  # a residual stream, which has to be stored anyway
    if (
        fused
        and isinstance(fused.spec, Pointwise)
        and node.outputs[0].name not in graph.channels_last_names
    ):
        return None
    match = fused and match_epilogue(graph, fused.outputs[0], fused.spec)
    if not fused or not match:
        return None
    return Replacement([node, *match.nodes], [append_epilogue(fused, match).build(graph)])


def append_epilogue(fused: FusedOp[Any], match: EpilogueMatch) -> FusedOp[Any]:
    ops = (*fused.spec.epilogue, *match.ops)
    if len(ops) > MAX_EPILOGUE_OPS:
        raise MatchFailure(f"the epilogue is full, at {MAX_EPILOGUE_OPS} ops")
    last = match.nodes[-1]
    if last.is_op("Sigmoid") and any(node.is_op("Log") for node in last.outputs[0].outputs):
        raise MatchFailure(
            f"Log reads Sigmoid '{last.label}', which onnxruntime flushes to 0 from -18 down"
        )
    return replace(
        fused,
        spec=replace(fused.spec, epilogue=ops),
        inputs=fused.inputs + match.operands,
        outputs=(last.outputs[0],),
        replaces=fused.replaces + list_replaced_ops(match.nodes),
    )


def match_epilogue(graph: Graph, value: Tensor, spec: WithEpilogue) -> EpilogueMatch | None:
    """`Graph.replace` checks later that no one else needs the values in between."""
    if activation := match_decomposed_activation(graph, value, spec.output_type):
        return EpilogueMatch(*activation)
    matches = (_match_node(graph, node, value, spec) for node in get_consumers(value))
    return next(filter(None, matches), None)


def match_epilogue_through(
    graph: Graph, node: Node, value: Tensor, spec: WithEpilogue
) -> EpilogueMatch | None:
    """A match that includes `node`, whatever other consumers `value` has."""
    activation = match_decomposed_activation(graph, value, spec.output_type)
    if activation and node in activation[0]:
        return EpilogueMatch(*activation)
    return _match_node(graph, node, value, spec)


def _match_node(
    graph: Graph, node: Node, value: Tensor, spec: WithEpilogue
) -> EpilogueMatch | None:
    if node.is_op("Neg", "Identity"):
        return EpilogueMatch([node], [NEGATE] if node.op == "Neg" else [])
    if op := match_activation_op(graph, node, value):
        return EpilogueMatch([node], [op])
    if node.is_op(*ARITHMETIC_OPS) and len(node.inputs) == 2:
        return _match_arithmetic(graph, node, value, spec)
    if pointwise := _as_constant_pointwise(node):
        return EpilogueMatch([node], list(pointwise.spec.epilogue), pointwise.inputs[1:])
    return None


def _as_constant_pointwise(node: Node) -> FusedOp[Pointwise] | None:
    """A Pointwise whose operands are all constants, as from batch normalization."""
    fused = as_fused(node, Pointwise) if node.source is None else None
    if not fused or fused.spec.input_layout is not fused.spec.output_layout:
        return None
    return fused if all(map(is_constant, fused.inputs[1:])) else None


def _match_arithmetic(graph: Graph, node: Node, value: Tensor, spec: WithEpilogue) -> EpilogueMatch:
    left, right = node.inputs
    operation, ops = ARITHMETIC_OPS[node.op], []
    operand = right if left is value else left
    if operand is value:
        raise MatchFailure(f"{node.op} '{node.label}' takes the result as both operands")
    if right is value and operation is Operation.DIV:
        raise MatchFailure(f"Div '{node.label}' divides by the result")
    if right is value and operation is Operation.SUB:
        operation, ops = Operation.ADD, [NEGATE]

    if (number := get_scalar(graph, operand, value)) is not None:
        if number == 1 and operation in (Operation.MUL, Operation.DIV):  # as diffusers rescales
            return EpilogueMatch([node], [])
        scalar = EpilogueOp(operation, OperandKind.SCALAR, parameters=(number,))
        return EpilogueMatch([node], [*ops, scalar])
    raises_rank = not isinstance(spec, Linear) and _may_enlarge(graph, operand, value, spec)
    per_column = (
        bool(spec.column_count and is_column(operand, spec.column_count)) and not raises_rank
    )
    operand_kind = OperandKind.COLUMN if per_column else OperandKind.TENSOR
    if operand_kind is OperandKind.TENSOR and _may_enlarge(graph, operand, value, spec):
        raise MatchFailure(f"'{operand.name}' may broadcast the result to a larger shape")
    return EpilogueMatch(
        [node], [*ops, EpilogueOp(operation, operand_kind, spec.output_type)], (operand,)
    )


def _may_enlarge(graph: Graph, operand: Tensor, value: Tensor, spec: WithEpilogue) -> bool:
    """A GEMM can broadcast its rows at run time, but would repeat its work for each copy."""
    shape, operand_shape = graph.get_shape(value), graph.get_shape(operand)
    if isinstance(spec, Linear):
        if spec.out_features == 1 and (
            operand_shape is None or operand_shape[-1:] not in ((), (1,))
        ):
            return True
    else:
        first_fixed_axis = -1 if isinstance(spec, BatchedMatMul) else 0
        if shape is None or operand_shape is None or len(operand_shape) > len(shape):
            return True
        if not can_broadcast_to(graph, operand_shape[first_fixed_axis:], shape[first_fixed_axis:]):
            return True
    if shape is None or operand_shape is None:
        return False
    sizes = zip_longest(shape[::-1], operand_shape[::-1], fillvalue=1)
    return any(size == 1 and other != 1 for size, other in sizes)


RULE = Rule(
    "epilogue",
    ("Linear", "BatchedMatMul", "Conv", "Pointwise", "GroupNorm", "Col2Im"),
    extend_epilogue,
    repeats=True,
)
