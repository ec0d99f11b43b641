"""Linear nodes, their operands and their weights."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt import OnnxoptError
from onnxopt.custom_ops.schema import MAX_EPILOGUE_OPS
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("addend", [(), (1,), (20,), (1, 20), (6, 1), (6, 20), "input"])
def test_linear_fuses_gemm(trans_a, trans_b, addend, dtype):
    b = Builder(13, dtype)
    x, weight = b.input(*(6, 9)[:: 1 - 2 * trans_a]), b.weight(*(9, 20)[:: 1 - 2 * trans_b])
    c = b.input(6, 20) if addend == "input" else b.param(*addend)
    y = b.op("Gemm", x, weight, c, alpha=0.3, beta=-1.5, transA=trans_a, transB=trans_b)
    result = rewrite_and_verify(b.build_case(b.op("Relu", y)))
    kind = "column" if addend in ((20,), (1, 20)) else "tensor"
    assert list_epilogues(result) == [f"mul.scalar,add.{kind},relu"]


def test_linear_ignores_addend_with_zero_beta():
    b = Builder(13)
    y = b.op("Gemm", b.input(6, 9), b.weight(9, 20), b.const(np.full(20, np.nan)), beta=0.0)
    assert list_epilogues(rewrite_and_verify(b.build_case(y))) == [""]


def test_linear_broadcasts_residual_either_way():
    sizes = [{"A": 2, "B": 2}, {"A": 3, "B": 1}, {"A": 1, "B": 3}, {"A": 0, "B": 1}]
    b = Builder(17, sizes=sizes)
    y = b.op("Add", b.input("B", 5, 20), b.linear(b.input("A", 5, 9), 9, 20))
    assert list_epilogues(rewrite_and_verify(b.build_case(y))) == ["add.column,add.tensor"]


@pytest.mark.parametrize(("n", "residual"), [(20, (4, 5, 20)), (1, (5, 7))])
def test_epilogue_rejects_operand_that_enlarges_result(n, residual):
    b = Builder(17)
    matmul = b.op("MatMul", b.input(5, 9), b.weight(9, n))
    result = rewrite_and_verify(b.build_case(b.op("Add", matmul, b.input(*residual))))
    assert list_standard_ops(result) == ["Add"]
    assert "larger shape" in join_reasons(result)


def test_epilogue_stops_at_max_op_count():
    b = Builder(17)
    h = b.op("MatMul", b.input(5, 9), b.weight(9, 20))
    for _ in range(MAX_EPILOGUE_OPS + 1):
        h = b.op("Add", h, b.param(20))
    result = rewrite_and_verify(b.build_case(h))
    assert list_standard_ops(result) == ["Add"]
    assert "full" in join_reasons(result)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.op("MatMul", b.input(5, 9), b.input(9, 4)), "no operand is a constant"),
        (lambda b: b.op("MatMul", b.weight(5, 9), b.input(9, 4)), "left operand"),
        (lambda b: b.op("MatMul", b.input(2, 5, 9), b.weight(2, 9, 4)), "not a non-empty matrix"),
        (lambda b: b.op("MatMul", b.input(5, 0), b.param(0, 4)), "not a non-empty matrix"),
        (lambda b: b.op("MatMul", b.weight(5, 9), b.weight(9, 4)), "both operands"),
    ],
)
def test_linear_reports_match_failures(build, reason):
    b = Builder(17)
    case = b.build_case(build(b))
    result = rewrite_and_verify(case)
    assert result.model == case.model
    assert reason in join_reasons(result)


def test_linear_rejects_old_opset():
    b = Builder(10)
    result = rewrite_model(b.build_case(b.linear(b.input(5, 9), 9, 20)).model)
    assert list_standard_ops(result) == ["MatMul", "Add"]
    assert "opset 10" in join_reasons(result)


def list_stored_sizes(model):
    return sorted(
        np.prod(tensor.dims) for tensor in model.graph.initializer if len(tensor.dims) > 1
    )


def test_linear_stores_tied_weight_once():
    b = Builder(17)
    table = b.weight(50, 16)
    embedded = b.op("Gather", table, b.input_with_values([3], np.array([4, 0, 49])))
    case = b.build_case(b.op("MatMul", embedded, b.op("Transpose", table)))
    result = rewrite_and_verify(case, skip=["embedding"])
    assert list_standard_ops(result) == ["Gather"]
    assert list_specs(result.model)[0].weight_layout == "nk"
    assert list_stored_sizes(result.model) == [800]


@pytest.mark.parametrize("constant_nodes", [False, True])
@pytest.mark.parametrize(
    ("second", "layouts"), [("Identity", {"panels"}), ("Transpose", {"kn", "nk"})]
)
def test_linear_stores_weight_of_two_layers_once(second, layouts, constant_nodes):
    b = Builder(17, constant_nodes=constant_nodes)
    weight = b.weight(32, 32)
    h = b.op("MatMul", b.input(5, 32), weight)
    result = rewrite_and_verify(b.build_case(b.op("MatMul", h, b.op(second, weight))))
    assert {spec.weight_layout for spec in list_specs(result.model)} == layouts
    assert result.model.ByteSize() < 2 * 32 * 32 * 4


def test_linear_accepts_weight_behind_cast():
    b = Builder(17)
    weight = b.op("Cast", b.const(b.random(9, 20), np.float16), to=onnx.TensorProto.FLOAT)
    result = rewrite_and_verify(b.build_case(b.op("MatMul", b.input(5, 9), weight)))
    assert list_standard_ops(result) == []


def rewrite_flattened_gemm(target):
    """GPT-2's pattern variant. `target` gives the sizes to restore, from those of the input."""
    b = Builder(17, sizes=[{"B": 2, "S": 6}, {"B": 4, "S": 3}])
    x = b.input("B", "S", 9)
    gemm = b.op("Gemm", b.op("Reshape", x, b.ints(-1, 9)), b.weight(9, 20), b.param(20))
    restored = b.op("Reshape", gemm, target(b, b.op("Shape", x, end=2)))
    case = b.build_case(b.op("Tanh", restored))
    case.model.graph.output[0].type.tensor_type.shape.CopyFrom(
        b.value_info("", "abc").type.tensor_type.shape
    )
    return rewrite_and_verify(case)


@pytest.mark.parametrize(
    "target",
    [lambda b, rows: b.op("Concat", rows, b.ints(20), axis=0), lambda b, rows: b.ints(3, -1, 20)],
)
def test_reshape_first_passes_reshape_that_keeps_rows(target):
    assert list_epilogues(rewrite_flattened_gemm(target)) == ["add.column,tanh"]


@pytest.mark.parametrize("sizes", [(12, 2, 10), (6, 1, 40), (0, 1, 20), (6, 2, -1)])
def test_reshape_first_rejects_other_reshapes(sizes):
    assert list_epilogues(rewrite_flattened_gemm(lambda b, rows: b.ints(*sizes))) == ["add.column"]


def test_reshape_first_rejects_residual():
    b = Builder(17)
    h = b.op("Add", b.linear(b.input(6, 9), 9, 20), b.input(6, 20))
    result = rewrite_and_verify(b.build_case(b.op("Relu", b.op("Reshape", h, b.ints(2, 3, 20)))))
    assert list_standard_ops(result) == ["Reshape", "Relu"]
    assert "varies by row" in join_reasons(result)


def test_rewrite_skips_rules_by_name():
    b = Builder(17)
    case = b.build_case(b.linear(b.input(6, 9), 9, 20))
    assert list_standard_ops(rewrite_and_verify(case, ["epilogue"])) == ["Add"]
    assert list_standard_ops(rewrite_and_verify(case, ["linear"])) == ["MatMul", "Add"]
    with pytest.raises(OnnxoptError, match=r"Choose from .*linear, "):
        rewrite_model(case.model, ["lineal"])


@settings(max_examples=120)
@given(st.data())
def test_epilogue_keeps_outputs_of_random_chains(data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    b = Builder(choose(11, 13, 18, 23), constant_nodes=choose(False, True))
    leading = data.draw(st.lists(st.integers(1, 4), max_size=3))
    k, n = choose(1, 7, 32), choose(1, 4, 16, 35)
    values = [b.op("MatMul", b.input(*leading, k), b.weight(k, n))]
    for _ in range(data.draw(st.integers(0, 6))):
        op_type = choose("Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Sigmoid", "Neg", "Softsign")
        operands = [values[-1]]
        if op_type in ("Add", "Sub", "Mul", "Div"):
            shape = [choose(size, 1) for size in (2, *leading, n)][data.draw(st.integers(0, 5)) :]
            source = choose(b.param, b.input, None) if op_type != "Div" else b.param
            other = source(*shape, std=0.2, mean=2.0) if source else choose(*values)
            operands.insert(1 if op_type == "Div" else choose(0, 1), other)
        values.append(b.op(op_type, *operands))
    outputs = dict.fromkeys([values[-1], choose(values[-1], *values)])
    assert len(list_specs(rewrite_and_verify(b.build_case(*outputs)).model)) == 1
