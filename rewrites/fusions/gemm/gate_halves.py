"""A Linear whose two halves gate each other becomes two Linears, which `gate` then joins."""

from dataclasses import replace

from onnxopt.custom_ops.schema import Linear

from ...analysis.views import get_column_range
from ...ir.graph import (
    Graph,
    Node,
    Tensor,
    get_consumers,
    get_sole_consumer,
)
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import match_epilogue
from ..fused_op import FusedOp, as_fused
from .weights import Columns, can_rearrange, get_bias, rearrange_weight


def split_halves(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    splits = get_consumers(node.outputs[0])
    if not linear or not splits or not all(split.is_op("Split", "Slice") for split in splits):
        return None
    half = linear.spec.out_features // 2
    parts = {
        get_column_range(graph, tensor): tensor for split in splits for tensor in split.outputs
    }
    if (
        parts.keys() != {(0, half), (half, half)}
        or sum(len(split.outputs) for split in splits) != 2
    ):
        return None
    low, high = parts[0, half], parts[half, half]
    if not (
        _is_gated_by(graph, low, high, linear.spec) or _is_gated_by(graph, high, low, linear.spec)
    ):
        return None
    if get_bias(linear, linear.spec.epilogue) is None or not can_rearrange(graph, linear):
        return None
    halves = (
        _slice_columns(graph, linear, 0, half, low),
        _slice_columns(graph, linear, half, half, high),
    )
    return Replacement([node, *splits], [part.build(graph) for part in halves])


def _is_gated_by(graph: Graph, gate: Tensor, value: Tensor, spec: Linear) -> bool:
    """Whether `value` is only multiplied by an activation of `gate`."""
    multiply = get_sole_consumer(graph, value, "Mul")
    activation = match_epilogue(graph, gate, spec)
    return bool(multiply and activation and activation.nodes[-1].outputs[0] in multiply.inputs)


def _slice_columns(
    graph: Graph, linear: FusedOp[Linear], first: int, count: int, result: Tensor
) -> FusedOp[Linear]:
    operands = []
    if linear.spec.epilogue and (bias := get_bias(linear, linear.spec.epilogue)) is not None:
        operands.append(graph.add_literal("bias", bias[first : first + count], bias.dtype))
    half = rearrange_weight(graph, linear, "half", [[Columns(linear, first, count)]], operands)
    name = make_unique_name(f"{linear.name}_half", graph.used_names)
    return replace(half, name=name, outputs=(result,), replaces=() if first else linear.replaces)


RULE = Rule("gate-halves", ("Linear",), split_halves)
