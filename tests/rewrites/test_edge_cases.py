"""Graphs on which a rewrite can pass a check at usual sizes and still be wrong."""

import time

import numpy as np
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt.rewrites.analysis.inference import infer_tensor_infos
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.pipeline import MAX_OPSET, rewrite_model
from tests.support.attention_graphs import make_non_finite_attention_case
from tests.support.builder import Builder
from tests.support.edge_cases import EDGE_CASES, INT64_MAX
from tests.support.lstm_graphs import Cell, unroll, unstack
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_standard_ops,
    rewrite_and_verify,
)

# The cases that need a fusion which no rule has. Every other case keeps this fused op.
UNFUSED_CASES = {"attention_opset_24_with_mask_input"}
FUSED_OPS = {
    "attention_op_nan_in_visible_key": "Attention",
    "unrolled_lstm_with_shared_initial_state": "LSTM",
    "max_pool_window_larger_than_image": "Pool",
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_rewrite_keeps_edge_case_outputs(name):
    fused_ops = list_fused_ops(rewrite_and_verify(EDGE_CASES[name]()))
    assert fused_ops or name in UNFUSED_CASES
    assert name not in FUSED_OPS or FUSED_OPS[name] in fused_ops


@pytest.mark.parametrize("name", EDGE_CASES)
def test_optimize_passes_its_own_check_on_edge_case(name):
    model = EDGE_CASES[name]().model
    assert onnxopt.optimize(model, device="cpu", measure=False, threads=1).check.passed


def test_size_symbols_stay_short_in_a_deep_stack():
    model = EDGE_CASES["cropped_residual_stack"]().model
    start = time.process_time()
    graph = ImportedModel(model).graph
    infer_tensor_infos(graph)
    assert max(len(str(info.shape)) for info in graph.tensor_infos.values()) < 100
    assert list_epilogues(rewrite_model(model)).count("add.column,add.tensor,tanh") == 30
    assert time.process_time() - start < 20


def test_expand_is_dropped_where_the_graph_enforces_the_size():
    b = Builder(17, sizes=[{"K": 3}, {"K": 1}])
    left, right = b.input(2, "K"), b.input("K", 9)
    target = b.op("Concat", b.op("Shape", left, start=1), b.ints(9), axis=0)
    expanded = b.linear(b.op("Expand", right, target), 9, 4)
    result = rewrite_and_verify(b.build_case(b.op("MatMul", left, right), expanded))
    assert "Expand" not in list_standard_ops(result)


def test_concat_enforces_no_size_of_an_empty_part():
    b = Builder(17, sizes=[{"B": 3, "P": 2}, {"B": 3, "P": 0}])
    past = b.input_with_values(["B", "P", 9], b.random(3, 2, 9), b.random(1, 0, 9))
    present = b.op("Concat", past, b.input("B", 1, 9), axis=1)
    shapes = (b.op("Neg", b.op("Shape", x)) for x in (past, present))
    rewrite_and_verify(b.build_case(b.linear(present, 9, 4), *shapes))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", ["guarded", "op", "op with bool mask", "op with float mask"])
@pytest.mark.parametrize("length", [4, 40])
def test_attention_keeps_visible_non_finite_values(form, dtype, length):
    result = rewrite_and_verify(make_non_finite_attention_case(form, dtype, length))
    assert list_fused_ops(result) == ["Attention"]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (1, 3), (1, 4), (2, 4), (2, 5), (3, 4)])
@pytest.mark.parametrize("width", ["W", 9, 12])
def test_conv_fuses_unless_same_padding_can_be_negative(auto_pad, kernel, stride, width):
    b = Builder(17, sizes=[{"W": size} for size in range(1, 7)])
    x = b.conv(b.input(1, 32, width), 32, 32, (3,))
    y = b.conv(x, 32, 32, (kernel,), strides=[stride], auto_pad=auto_pad)
    result = rewrite_and_verify(b.build_case(y))
    assert ("Conv" in list_standard_ops(result)) == ("negative padding" in join_reasons(result))
    if stride <= kernel + 1 or (width == 9 and stride in (2, 4)):
        assert "Conv" not in list_standard_ops(result)


def test_sigmoid_op_before_log_stays_in_onnxruntime():
    b = Builder(17)
    sigmoid = b.op("Sigmoid", b.op("MatMul", b.input(9, 32, std=15.0), b.weight(32, 40)))
    result = rewrite_model(b.build_case(b.op("Log", sigmoid)).model)
    assert list_standard_ops(result) == ["Sigmoid", "Log"]
    assert "flushes to 0" in join_reasons(result)


CONSTANT_EXPRESSIONS = {
    "float Range": lambda b: b.op("Range", 0.0, 400.0, 0.1),
    "reverse Slice": lambda b: b.op("Slice", b.param(5), *map(b.ints, (-1, -9, 0, -1))),
    "negative Div": lambda b: b.op(
        "Cast", b.op("Div", b.const([-7, 7], np.int16), b.const(2, np.int16)), to=1
    ),
    "Mod": lambda b: b.op("Mod", b.const([-7.5, 7.5]), 2.0, fmod=1),
    "Clip with crossed bounds": lambda b: b.op("Clip", b.param(5), 1.0, -1.0),
    "bfloat16 Cast": lambda b: b.op(
        "Cast", b.op("Cast", b.param(5), to=TensorProto.BFLOAT16), to=1
    ),
}


@pytest.mark.parametrize("name", CONSTANT_EXPRESSIONS)
def test_folded_constant_equals_onnxruntime(name):
    b = Builder(17)
    y = b.op("Mul", CONSTANT_EXPRESSIONS[name](b), b.input_with_values([1], np.float32([1])))
    result = rewrite_and_verify(b.build_case(y, b.linear(b.input(2, 9), 9, 4)), tolerance=1e-6)
    assert list_standard_ops(result) == ["Mul"]


def test_shape_of_open_reverse_slice_is_not_folded_to_zero():
    b = Builder(17)
    reverse = b.op("Slice", b.input(5), *map(b.ints, (-1, INT64_MAX, 0, -1)))
    shape = b.op("Neg", b.op("Shape", reverse))
    result = rewrite_model(b.build_case(shape, b.linear(b.input(2, 9), 9, 4)).model)
    assert {"Slice", "Shape"} <= set(list_standard_ops(result))


def test_integer_division_by_zero_is_not_folded():
    b = Builder(17)
    quotient = b.op("Neg", b.op("Div", b.ints(1), b.ints(0)))
    result = rewrite_model(b.build_case(quotient, b.linear(b.input(2, 9), 9, 4)).model)
    assert "Div" in list_standard_ops(result)


@pytest.mark.parametrize("opset", [MAX_OPSET, MAX_OPSET + 1])
def test_rules_reject_unknown_opset(opset):
    b = Builder(17)
    model = b.build_case(b.op("Gemm", b.input(3, 9), b.weight(9, 4))).model
    model.opset_import[0].version = opset
    result = rewrite_model(model)
    assert (result.model is model) == (f"opset {opset} is newer" in join_reasons(result))
    assert list_fused_ops(result) == ["Linear"] * (opset == MAX_OPSET)


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_lstm_with_non_finite_recurrent_weight_is_not_fused(is_unrolled):
    b = Builder(17)
    x, recurrent = b.input(2, 3, 9), b.random(36, 9)
    recurrent[0, 0] = np.inf
    if is_unrolled:
        cell = Cell(b, 9, 9, "torch")
        cell.weights[1] = b.const(recurrent)
        outputs, _ = unroll(b, [cell], unstack(b, x, 2))
    else:
        outputs = [b.op("LSTM", x, b.param(1, 36, 9), b.const(recurrent[None]), hidden_size=9)]
    result = rewrite_and_verify(b.build_case(*outputs))
    assert "LSTM" not in list_fused_ops(result)
    assert "not finite" in join_reasons(result)
