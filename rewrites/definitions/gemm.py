"""The definitions of the ops that have an epilogue."""

import math
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    ARITHMETIC,
    BatchedMatMul,
    ElementType,
    EpilogueOp,
    InputNorm,
    Linear,
    NormKind,
    OperandKind,
    Operation,
    WithEpilogue,
)

from .builder import FunctionBuilder
from .norm import add_normalization
from .weights import add_rounding, add_weight_and_input

MIN_OPSET_WITH_GELU = 20


def define_linear(spec: Linear, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(get_compute_type(replace(spec, input_norm=InputNorm.NONE)), opset)
    weights, x = add_weight_and_input(builder, spec)
    if spec.input_norm is not InputNorm.NONE:
        x = _normalize_input(builder, spec, x)
    return apply_epilogue(builder, spec, *(builder("MatMul", x, weight) for weight in weights))


def _normalize_input(builder: FunctionBuilder, spec: Linear, x: str) -> str:
    """In float32, whatever the type of the GEMM."""
    gemm_type, builder.compute_type = builder.compute_type, ElementType.F32
    stacked = builder.add_input("norm_parameters")
    parameters = [
        builder("Gather", stacked, builder.add_constant(row, np.int64))
        for row in range(2 if spec.input_norm is InputNorm.LAYER else 1)
    ]
    upcast = builder.cast(x, gemm_type, ElementType.F32)
    value = add_normalization(builder, NormKind(spec.input_norm), spec.epsilon, upcast, *parameters)
    builder.compute_type = gemm_type
    return builder.cast(value, ElementType.F32, gemm_type)


def define_batched_matmul(spec: BatchedMatMul, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(get_compute_type(spec), opset)
    left, right = (
        builder.add_input("left", spec.input_type),
        builder.add_input("right", spec.input_type),
    )
    if spec.transpose_right:  # Transpose needs the rank, so go through a stack with three axes
        shape = builder("Shape", right)
        n_size, k_size = builder("Gather", shape, [-2]), builder("Gather", shape, [-1])
        batch = builder("Slice", shape, [0], [-2])
        count = builder("ReduceProd", builder("Concat", batch, [1], axis=0))
        stack = builder(
            "Reshape", right, builder("Concat", count, n_size, k_size, axis=0), allowzero=1
        )
        transposed = builder("Transpose", stack, perm=[0, 2, 1])
        right = builder(
            "Reshape", transposed, builder("Concat", batch, k_size, n_size, axis=0), allowzero=1
        )
    return apply_epilogue(builder, spec, builder("MatMul", left, right))


def apply_epilogue(
    builder: FunctionBuilder, spec: WithEpilogue, value: str, gate: str = ""
) -> tuple[FunctionBuilder, list[str]]:
    for index, op in enumerate(spec.epilogue):
        if op.reads_input:
            operand = builder.add_input(f"operand_{index}", op.operand_type)
            if op.kind is OperandKind.GEMM:
                operand = builder("Add", gate, operand)
            value = builder(op.operation.title(), value, operand)
        elif op.operation in ARITHMETIC:
            value = builder(op.operation.title(), value, *op.parameters)
        else:
            value = _apply_activation(builder, op, value)
    return builder, [builder.cast(value, builder.compute_type, spec.output_type)]


def get_compute_type(spec: WithEpilogue) -> ElementType:
    """float16 if that rounds no operand or scale. Few runtimes compute in bfloat16."""
    element_type = spec.output_type
    scalars = np.array([s.parameters for s in spec.epilogue if s.kind is OperandKind.SCALAR])
    with np.errstate(over="ignore"):
        is_exact = (scalars.astype(to_numpy_dtype(element_type)).astype(float) == scalars).all()
    is_exact &= all(op.operation is not Operation.QUANTIZE for op in spec.epilogue)
    return (
        element_type if is_exact and set(spec.input_types) == {ElementType.F16} else ElementType.F32
    )


def _apply_activation(builder: FunctionBuilder, op: EpilogueOp, x: str) -> str:
    def add_hard_sigmoid(alpha: float, beta: float) -> str:
        return builder("Clip", builder("Add", builder("Mul", x, alpha), beta), 0.0, 1.0)

    def add_gelu_scaling(erf_value: str) -> str:
        return builder("Mul", builder("Mul", x, 0.5), builder("Add", erf_value, 1.0))

    match op.operation:
        case Operation.RELU | Operation.TANH:
            return builder(op.operation.title(), x)
        case Operation.SIGMOID:  # onnxruntime's Sigmoid loses the negative tail, unlike the kernels
            return builder("Reciprocal", builder("Add", builder("Exp", builder("Neg", x)), 1.0))
        case Operation.CLIP:
            return builder("Clip", x, *op.parameters)
        case Operation.LEAKY_RELU:
            return builder("LeakyRelu", x, alpha=op.parameters[0])
        case Operation.GELU | Operation.GELU_TANH if builder.opset >= MIN_OPSET_WITH_GELU:
            return builder(
                "Gelu", x, approximate="none" if op.operation is Operation.GELU else "tanh"
            )
        case Operation.GELU:
            return add_gelu_scaling(builder("Erf", builder("Div", x, math.sqrt(2))))
        case Operation.GELU_TANH:
            inner = builder(
                "Add", x, builder("Mul", builder("Mul", builder("Mul", x, x), x), 0.044715)
            )
            return add_gelu_scaling(builder("Tanh", builder("Mul", inner, math.sqrt(2 / math.pi))))
        case Operation.QUICK_GELU:
            return builder("Mul", x, builder("Sigmoid", builder("Mul", x, *op.parameters)))
        case Operation.SILU:
            return builder("Mul", x, builder("Sigmoid", x))
        case Operation.HARD_SIGMOID:
            return add_hard_sigmoid(*op.parameters)
        case Operation.HARD_SWISH:
            return builder("Mul", x, add_hard_sigmoid(1 / 6, 0.5))
        case Operation.QUANTIZE:
            return add_rounding(builder, x, *op.parameters)
    raise AssertionError(f"{op} has no definition")
