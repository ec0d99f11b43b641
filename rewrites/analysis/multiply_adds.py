"""Counts the multiply-adds of standard ops from their shapes."""

import math
from collections.abc import Callable

from onnxopt.custom_ops.schema import (
    Shapes,
)


def _count_matmul(inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0]) * inputs[0][-1]


def _count_transposed_matmul(inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0][:-2]) * math.prod(inputs[0][-2:]) * outputs[0][-1]


def _count_gemm(inputs: Shapes, outputs: Shapes) -> int:
    # The same whether or not the operands are transposed.
    return math.prod(inputs[0]) * outputs[0][1]


def _count_conv(inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0]) * math.prod(inputs[1][1:])


def _count_conv_transpose(inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(inputs[0]) * math.prod(inputs[1][1:])


def _count_recurrent(inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _count_attention(inputs: Shapes, outputs: Shapes) -> int:
    query, key = inputs[:2]
    if len(key) == 2:  # onnxruntime's own op of this name takes a weight, and projects first
        return math.prod(query) * key[1] + 2 * math.prod(outputs[0]) * query[1]
    keys = (outputs[1] if len(outputs) > 1 else key)[-2]  # a cache's new length, if it has one
    return (math.prod(query) + math.prod(outputs[0])) * keys


MULTIPLY_ADD_COUNTERS: dict[str, Callable[[Shapes, Shapes], int]] = {
    "MatMul": _count_matmul,
    "MatMulInteger": _count_matmul,
    "MatMulNBits": _count_matmul,
    "FusedMatMul": _count_transposed_matmul,
    "Gemm": _count_gemm,
    "FusedGemm": _count_gemm,
    "Conv": _count_conv,
    "FusedConv": _count_conv,
    "ConvInteger": _count_conv,
    "ConvTranspose": _count_conv_transpose,
    "LSTM": _count_recurrent,
    "GRU": _count_recurrent,
    "RNN": _count_recurrent,
    "Attention": _count_attention,
}
