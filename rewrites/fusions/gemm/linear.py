"""MatMul or Gemm with a constant weight becomes Linear. Later rules extend and pack it."""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    ElementType,
    EpilogueOp,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
)

from ...ir.constants import is_column, is_constant
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from ..quantized.gemm import match_affine_operands
from .weights import require_constant_weight


def fuse_linear(graph: Graph, matmul: Node) -> Replacement | None:
    if matmul.domain:
        return None
    data, weight = matmul.inputs[:2]
    transposed = bool(matmul.attrs.get("transB"))
    if affine := match_affine_operands(graph, matmul):
        data, weight = affine.data, affine.weight.values
    # A tied weight's Transpose is not folded, so that the file holds the weight once.
    elif (transpose := get_producer(weight, "Transpose")) and is_constant(transpose.inputs[0]):
        weight = transpose.inputs[0]
        transposed ^= transpose.attrs.get("perm", [1, 0]) == [1, 0]
    if (
        matmul.op == "MatMul"
        and not any(map(is_constant, (data, weight)))
        and weight.name not in graph.overridable
    ):
        return None
    _require_weight(graph, data, weight)
    element_type = require_kernel_type(graph, matmul.inputs[1] if affine else weight)
    in_features, out_features = weight.shape[::-1] if transposed else weight.shape
    if matmul.attrs.get("transA"):
        data = graph.add_shared_op("Transpose", [data], perm=[1, 0])

    epilogue, inputs = [], [weight, data]
    if (alpha := matmul.attrs.get("alpha", 1.0)) != 1:
        epilogue.append(EpilogueOp(Operation.MUL, OperandKind.SCALAR, parameters=(alpha,)))
    addend, beta = matmul.get_optional_input(2), matmul.attrs.get("beta", 1.0)
    if addend is not None and beta != 0:
        operand = OperandKind.COLUMN if is_column(addend, out_features) else OperandKind.TENSOR
        epilogue.append(EpilogueOp(Operation.ADD, operand, element_type))
        inputs.append(addend if beta == 1 else _scale_addend(graph, addend, beta, element_type))

    layout = WeightLayout.NK if transposed else WeightLayout.KN
    spec = Linear(
        in_features, out_features, element_type, element_type, element_type, layout, tuple(epilogue)
    )
    if affine:
        spec = affine.apply_to(replace(spec, weight_layout=WeightLayout.PANELS))
        inputs[0], *inputs[2:2] = affine.add_weight_tensors(graph, spec)
    linear = FusedOp(
        make_fused_name(graph, matmul), spec, tuple(inputs), (matmul.outputs[0],), (matmul.op,)
    )
    return Replacement([matmul], [linear.build(graph)])


def _require_weight(graph: Graph, data: Tensor, weight: Tensor) -> None:
    require_constant_weight(graph, data, weight)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise MatchFailure(
            f"the weight has shape {list(weight.shape)}, and is not a non-empty matrix"
        )


def _scale_addend(graph: Graph, addend: Tensor, beta: float, element_type: ElementType) -> Tensor:
    """For a constant addend, the last `fold-constants` removes this Mul."""
    with np.errstate(over="ignore"):
        rounded = float(np.array(beta).astype(to_numpy_dtype(element_type)))
    if not np.isclose(rounded, beta, rtol=1e-2, atol=0):
        raise MatchFailure(f"beta = {beta:g} does not fit {element_type}")
    return graph.add_shared_op(
        "Mul", [addend, graph.add_literal("beta", beta, to_numpy_dtype(element_type))]
    )


RULE = Rule("linear", ("MatMul", "Gemm"), fuse_linear)
