"""Two Linears of one input whose results are multiplied (SwiGLU, GeGLU) become one gated Linear."""

from dataclasses import replace

from onnxopt.custom_ops.schema import (
    MAX_EPILOGUE_OPS,
    EpilogueOp,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
)

from ...ir.graph import Graph, MatchFailure, Node, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import as_fused
from .weights import Columns, can_combine, get_bias, get_operands, rearrange_weight


def fuse_gate(graph: Graph, node: Node) -> Replacement | None:
    outer = as_fused(node, Linear)
    if not outer:
        return None
    ops, element_type = outer.spec.epilogue, outer.spec.output_type
    multiply = EpilogueOp(Operation.MUL, OperandKind.TENSOR, element_type)
    if multiply not in ops:
        return None
    index = ops.index(multiply)
    outer_operands, operand_index = get_operands(outer), sum(op.reads_input for op in ops[:index])
    inner_node = get_producer(outer_operands[operand_index])
    inner = as_fused(inner_node, Linear)
    if not inner or not inner_node or inner.inputs[1] is not outer.inputs[1]:
        return None
    if inner.spec.out_features != outer.spec.out_features:
        return None

    # The gate's second GEMM may have only a bias. Either Linear can be the one that has more.
    if (bias := get_bias(inner, inner.spec.epilogue)) is not None:
        first, second, before, operands = outer, inner, ops[:index], outer_operands[:operand_index]
    elif (bias := get_bias(outer, ops[:index])) is not None:
        first, second, before, operands = inner, outer, inner.spec.epilogue, get_operands(inner)
    else:
        raise MatchFailure("both operands of the gate have more than a bias")
    epilogue = (*before, replace(multiply, kind=OperandKind.GEMM), *ops[index + 1 :])
    if len(epilogue) > MAX_EPILOGUE_OPS:
        raise MatchFailure(f"the epilogue is full: {len(epilogue)} ops exceed {MAX_EPILOGUE_OPS}")
    if not can_combine(graph, [first, second]):
        names = f"'{first.inputs[0].name}' and '{second.inputs[0].name}'"
        raise MatchFailure(f"the weights {names} are shared with other nodes, or differ in format")
    if sum(tensor is inner.outputs[0] for tensor in outer.inputs) > 1:
        raise MatchFailure(f"'{inner.outputs[0].name}' is used outside the gate too")

    column = graph.add_literal("gate_bias", bias, bias.dtype)
    spec = replace(outer.spec, weight_layout=WeightLayout.PANELS, epilogue=epilogue)
    gated = rearrange_weight(
        graph,
        replace(outer, spec=spec, replaces=inner.replaces + outer.replaces),
        "gated",
        [[Columns.select_all(first)], [Columns.select_all(second)]],
        (*operands, column, *outer_operands[operand_index + 1 :]),
        is_packed=True,
    )
    return Replacement([inner_node, node], [gated.build(graph)])


RULE = Rule("gate", ("Linear",), fuse_gate)
