"""The share of a model's work that is fused, and the reasons for the rest."""

import numpy as np
import pytest

import onnxopt
from tests.support.builder import Builder
from tests.support.cases import intermediate_read_in_branch


def make_partly_fused_model():
    b = Builder(17, sizes=[{"rows": 3}])
    hidden = b.linear(b.input("rows", 8), 8, 16)
    return b.build_case(b.op("MatMul", b.op("Sin", hidden), b.input(16, 24))).model


def test_shares_follow_the_shapes():
    model = make_partly_fused_model()
    shapes = {model.graph.input[0].name: (5, 8)}
    coverage = onnxopt.explain(model, device="cpu", shapes=shapes).coverage
    linear, sine, matmul = 5 * (8 + 16), 5 * (16 + 16), 5 * (16 + 24) + 16 * 24  # elements
    total = linear + sine + matmul
    assert coverage.fused_flop_share == pytest.approx(8 / (8 + 24))
    assert coverage.fused_traffic_share == pytest.approx(linear / total)
    assert [(op.op, op.traffic_share) for op in coverage.standard_ops] == [
        ("MatMul", pytest.approx(matmul / total)),
        ("Sin", pytest.approx(sine / total)),
    ]


def test_optimize_counts_the_largest_given_input_as_explain_does():
    model = make_partly_fused_model()
    x, weight = (value.name for value in model.graph.input)
    rng = np.random.default_rng(0)
    inputs = [
        {x: rng.random((rows, 8), np.float32), weight: rng.random((16, 24), np.float32)}
        for rows in (2, 300, 4)
    ]
    result = onnxopt.optimize(model, device="cpu", inputs=inputs, measure=False)
    explained = onnxopt.explain(result.model, device="cpu", shapes={x: (300, 8)})
    assert result.explanation.coverage.inputs == explained.coverage.inputs
    assert result.explanation.coverage.standard_ops == explained.coverage.standard_ops


def test_subgraphs_are_counted():
    result = onnxopt.optimize(intermediate_read_in_branch().model, device="cpu", measure=False)
    coverage = result.explanation.coverage
    assert {op.op for op in coverage.standard_ops} == {"Relu", "Neg"}
    assert coverage.fused_flop_share == 1 and coverage.uncounted_nodes == 0
    assert (result.ops_before["MatMul"], result.ops_after["ai.onnxopt.Linear"]) == (2, 2)


def test_shapes_that_depend_on_values_are_left_out():
    b = Builder(17)
    indices = b.op("NonZero", b.linear(b.input(2, 8), 8, 8))
    coverage = onnxopt.explain(b.build_case(indices).model, device="cpu").coverage
    assert coverage.uncounted_nodes == 1 and coverage.standard_ops == ()


def test_input_without_a_shape_has_no_coverage():
    model = make_partly_fused_model()
    model.graph.input[1].type.tensor_type.ClearField("shape")
    assert onnxopt.explain(model, device="cpu").coverage is None


def test_every_remaining_gemm_and_softmax_has_a_reason():
    b = Builder(17)
    x = b.input(2, 4, 8)
    integers = b.op("MatMul", b.op("Cast", x, to=6), b.const(np.ones((8, 8)), np.int32))
    outputs = b.op("Softmax", x, axis=1), integers, b.op("Relu", x), b.op("LpNormalization", x)
    coverage = onnxopt.explain(b.build_case(*outputs).model, device="cpu").coverage
    reasons = {node.op: node.reason for node in coverage.unfused}
    assert reasons.keys() == {"Softmax", "MatMul", "LpNormalization"}
    assert "int32" in reasons["MatMul"] and all(reasons.values())
