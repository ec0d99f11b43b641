"""Gated MLPs, horizontal fusion, and matmuls of two run-time values."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import BatchedMatMul
from tests.support.builder import Builder
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("n", [20, 32])
def test_gate_fuses_gated_mlp(n, gate_first, dtype):
    b = Builder(20, dtype)
    x = b.input(2, 5, 9)
    gate, up = [b.linear(x, 9, n), b.linear(x, 9, n)][:: 1 if gate_first else -1]
    y = b.op("Add", b.op("Mul", b.op("Gelu", gate), up), b.input(2, 5, n))
    result = rewrite_and_verify(b.build_case(y))
    assert list_epilogues(result) == ["add.column,gelu,mul.product,add.tensor"]
    assert list_standard_ops(result) == []


@pytest.mark.parametrize("gate_first", [False, True])
def test_gate_fuses_halves_of_one_linear(gate_first):
    b = Builder(18)
    halves = b.multi_output_op(
        "Split", 2, b.op("MatMul", b.input(5, 9), b.weight(9, 40)), axis=-1, num_outputs=2
    )
    gate, up = halves[:: 1 if gate_first else -1]
    assert list_epilogues(rewrite_and_verify(b.build_case(b.op("Mul", up, b.silu(gate))))) == [
        "silu,mul.product"
    ]


@pytest.mark.parametrize(
    "second",
    [
        lambda b, x: [b.linear(b.input(5, 9), 9, 20)],
        lambda b, x: [b.op("Relu", b.linear(x, 9, 20))],
        lambda b, x: [b.linear(x, 9, 1)],
        lambda b, x: 2 * [b.linear(x, 9, 20)],
    ],
    ids=["another input", "two activations", "one column", "also an output"],
)
def test_gate_rejects_lookalikes(second):
    b = Builder(17)
    x = b.input(5, 9)
    gate = b.silu(b.linear(x, 9, 20))
    up, *others = second(b, x)
    result = rewrite_and_verify(b.build_case(b.op("Mul", gate, up), *others))
    assert [spec.is_gated for spec in list_specs(result.model)] == [False, False]


@pytest.mark.parametrize("opset", [12, 18])
def test_horizontal_fusion_merges_linears(opset):
    b = Builder(opset)
    x = b.input(2, 3, 256)
    first = b.op("Softsign", b.linear(x, 256, 16))
    result = rewrite_and_verify(
        b.build_case(first, b.op("MatMul", x, b.weight(256, 40)), b.linear(x, 256, 8))
    )
    assert [spec.out_features for spec in list_specs(result.model)] == [64]
    assert list_standard_ops(result) == ["Split", "Softsign"]


def test_horizontal_fusion_rejects_activation_and_shared_weight():
    b = Builder(17)
    x, shared = b.input(3, 256), b.weight(256, 16)
    outputs = [b.op("MatMul", t, shared) for t in (x, b.input(3, 256))]
    outputs += [b.op("Relu", b.linear(x, 256, 16)), b.linear(x, 256, 16)]
    assert len(list_specs(rewrite_and_verify(b.build_case(*outputs)).model)) == 4


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("right_batch", [("B", 3), (3,), ()])
def test_batched_matmul_fuses_epilogue(right_batch, transposed):
    b = Builder(
        17, sizes=[{"B": 2, "M": 5, "K": 7}, {"B": 1, "M": 1, "K": 1}, {"B": 0, "M": 2, "K": 3}]
    )
    left, right = (
        b.input("B", 3, "M", "K"),
        b.input(*right_batch, *("K", 6)[:: -1 if transposed else 1]),
    )
    if transposed:
        rank = len(right_batch)
        right = b.op("Transpose", right, perm=[*range(rank), rank + 1, rank])
    y = b.op("Add", b.op("Mul", b.op("MatMul", left, right), 0.5), b.input("M", 6))
    result = rewrite_and_verify(b.build_case(b.op("Relu", y)))
    (spec,) = list_specs(result.model)
    assert isinstance(spec, BatchedMatMul) and spec.transpose_right == transposed
    assert (list_epilogues(result), list_standard_ops(result)) == (
        ["mul.scalar,add.tensor,relu"],
        [],
    )


@pytest.mark.parametrize(
    ("shape", "columns", "operand_shape"),
    [((1, 5, 7), 6, ("B", 5, 6)), ((5, 7), "A", (5, "B")), ((5, 7), 6, (1, 5, 6))],
)
def test_batched_matmul_rejects_operand_that_enlarges_result(shape, columns, operand_shape):
    b = Builder(17, sizes=[{"A": 1, "B": 3}])
    y = b.op("Add", b.op("MatMul", b.input(*shape), b.input(7, columns)), b.input(*operand_shape))
    assert "larger shape" in join_reasons(rewrite_and_verify(b.build_case(y)))


def test_outer_product_becomes_mul():
    b = Builder(17)
    y = b.op("MatMul", b.input(2, 5, 1), b.input(1, 6))
    assert list_standard_ops(rewrite_and_verify(b.build_case(y))) == ["Mul"]
