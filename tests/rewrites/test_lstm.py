"""ONNX's LSTM and GRU nodes, alone and in stacks."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import LSTM
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.lstm_graphs import (
    add_gru_node,
    add_lstm_node,
    add_slice,
    add_torch_lstm,
    add_zeros,
    merge_directions,
)
from tests.support.running import join_reasons, list_specs, list_standard_ops, rewrite_and_verify

SIZES = [{"T": 5, "B": 3}, {"T": 1, "B": 1}, {"T": 3, "B": 3}]


def swap_leading_axes(b, x):
    return b.op("Transpose", x, perm=[1, 0, 2])


def add_ragged_lengths(b, dtype=np.int32):
    return b.input_with_values(["B"], *(np.array(n, dtype) for n in ([5, 0, 2], [1], [1, 2, 2])))


def list_layer_counts(result):
    return [spec.layers for spec in list_specs(result.model) if isinstance(spec, LSTM)]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("exporter", "opset"), [("ts", 11), ("ts", 20), ("dynamo", 18)])
def test_lstm_fuses_stack_with_zero_states(exporter, opset, direction):
    b = Builder(opset, sizes=SIZES)
    y, _, _ = add_torch_lstm(b, b.input("T", "B", 70), 70, 66, 3, exporter, direction)
    case = b.build_case(y)
    del case.model.graph.node[-2:]  # exporters drop the states that nothing reads
    result = rewrite_and_verify(case)
    (spec,) = list_specs(result.model)
    assert (spec.layers, spec.has_initial_states, spec.outputs_states) == (3, False, False)
    assert list_standard_ops(result) == []
    assert result.model.ByteSize() < 1.3 * case.model.ByteSize()  # 66 units are padded to 80


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("exporter", ["ts", "dynamo"])
def test_lstm_fuses_batch_first_with_lengths_and_states(exporter, dtype):
    b = Builder(17, dtype, sizes=SIZES)
    x, states = swap_leading_axes(b, b.input("B", "T", 7)), [b.input(4, "B", 20) for _ in "hc"]
    y, *final = add_torch_lstm(
        b, x, 7, 20, 2, exporter, "bidirectional", add_ragged_lengths(b), states
    )
    result = rewrite_and_verify(b.build_case(swap_leading_axes(b, y), *final))
    (spec,) = list_specs(result.model)
    assert (spec.input_layout, spec.output_layout) == ("batch_major", "batch_major")
    assert list_standard_ops(result) == []


def test_lstm_joins_states_of_single_layers():
    b = Builder(14, sizes=SIZES)
    x = b.input("T", "B", 7)
    y, hidden, _ = add_lstm_node(b, x, 7, 9, "", b.input(1, "B", 9))
    _, _, cell = add_lstm_node(b, merge_directions(b, y), 9, 9, "", "", b.input(1, "B", 9))
    assert list_layer_counts(rewrite_and_verify(b.build_case(hidden, cell))) == [2]


def test_lstm_joins_states_sliced_in_another_order():
    b = Builder(14, sizes=SIZES)
    x, states, final = b.input("T", "B", 9), b.input(2, "B", 9), []
    for layer in 1, 0:
        y, hidden, _ = add_lstm_node(b, x, 9, 9, "", add_slice(b, states, layer, layer + 1))
        x, final = merge_directions(b, y), [hidden, *final]
    assert list_layer_counts(rewrite_and_verify(b.build_case(b.op("Concat", *final, axis=0)))) == [
        2
    ]


def test_lstm_keeps_nonzero_states():
    b = Builder(14, sizes=SIZES)
    x = b.input("T", "B", 7)
    state = b.op("Add", add_zeros(b, x, 1, 1, None, 9), b.param(9))
    (spec,) = list_specs(
        rewrite_and_verify(b.build_case(*add_lstm_node(b, x, 7, 9, "", state, state))).model
    )
    assert spec.has_initial_states


def test_lstm_fuses_without_bias_and_sequence_output():
    b = Builder(14, sizes=SIZES)
    _, hidden = b.multi_output_op(
        "LSTM", 2, b.input("T", "B", 7), *b.lstm_params(7, 9)[:2], hidden_size=9
    )
    case = b.build_case(hidden)
    case.model.graph.node[0].output[0] = ""
    assert list_standard_ops(rewrite_and_verify(case)) == []


def test_lstm_stacks_layers_that_each_cast_lengths():
    b = Builder(14, sizes=SIZES)
    x, lengths = b.input("T", "B", 9), add_ragged_lengths(b, np.int64)
    for _ in range(2):
        x = merge_directions(b, add_lstm_node(b, x, 9, 9, b.op("Cast", lengths, to=6))[0])
    assert list_layer_counts(rewrite_and_verify(b.build_case(x))) == [2]


def test_lstm_shares_weight_between_identical_stacks():
    b = Builder(14, sizes=SIZES)
    params, outputs = [b.lstm_params(16, 16) for _ in range(2)], []
    for x in b.input("T", "B", 16), b.input("T", "B", 16):
        for item in params:
            x = merge_directions(b, b.op("LSTM", x, *item, hidden_size=16))
        outputs.append(x)
    first, second = rewrite_and_verify(b.build_case(*outputs)).model.graph.node
    assert first.input[1] == second.input[1]


def test_lstm_shares_weight_between_tied_layers():
    b = Builder(14, sizes=SIZES)
    x, params = b.input("T", "B", 16), b.lstm_params(16, 16)
    for _ in range(2):
        x = merge_directions(b, b.op("LSTM", x, *params, hidden_size=16))
    first, second = rewrite_and_verify(b.build_case(x)).model.graph.node
    assert first.input[1] == second.input[1]


UNSTACKABLE_LAYERS = {
    "another size": lambda b, x, h: add_lstm_node(b, x, 9, 10)[:1],
    "another direction": lambda b, x, h: add_lstm_node(b, x, 9, 9, direction="reverse")[:1],
    "other lengths": lambda b, x, h: add_lstm_node(b, x, 9, 9, add_ragged_lengths(b))[:1],
    "a state from below": lambda b, x, h: add_lstm_node(b, x, 9, 9, "", b.op("Neg", h))[:1],
    "also an output": lambda b, x, h: [x, add_lstm_node(b, x, 9, 9)[0]],
    "time and batch swapped": lambda b, x, h: add_lstm_node(b, swap_leading_axes(b, x), 9, 9)[:1],
    "an activation between": lambda b, x, h: add_lstm_node(b, b.op("Relu", x), 9, 9)[:1],
}


@pytest.mark.parametrize("name", UNSTACKABLE_LAYERS)
def test_lstm_does_not_stack_incompatible_layers(name):
    b = Builder(14, sizes=SIZES)
    y, hidden, _ = add_lstm_node(b, b.input("T", "B", 7), 7, 9)
    result = rewrite_and_verify(
        b.build_case(*UNSTACKABLE_LAYERS[name](b, merge_directions(b, y), hidden))
    )
    assert list_layer_counts(result) == [1, 1]


def test_lstm_does_not_stack_across_reshape_that_mixes_axes():
    b = Builder(14)
    y, _, _ = add_lstm_node(b, b.input(4, 2, 7), 7, 9, direction="bidirectional")
    y, _, _ = add_lstm_node(
        b, b.op("Reshape", y, b.ints(4, 2, 18)), 18, 9, direction="bidirectional"
    )
    assert list_layer_counts(rewrite_and_verify(b.build_case(y))) == [1, 1]


@pytest.mark.parametrize(
    ("attrs", "reason"),
    [
        ({"clip": 0.5}, "it has a clip"),
        ({"input_forget": 1}, "input_forget"),
        ({"activations": ["Sigmoid", "Tanh", "Relu"]}, "its activations are Sigmoid, Tanh, Relu"),
        ({}, "it has peepholes"),
    ],
)
def test_lstm_reports_unsupported_attributes(attrs, reason):
    b = Builder(14, sizes=SIZES)
    default_activations = {"activations": ["Sigmoid", "Tanh", "Tanh"]}
    x = merge_directions(b, add_lstm_node(b, b.input("T", "B", 7), 7, 9, **default_activations)[0])
    peepholes = () if attrs else ("", "", "", b.param(1, 27))
    result = rewrite_and_verify(b.build_case(*add_lstm_node(b, x, 9, 9, *peepholes, **attrs)))
    assert (list_layer_counts(result), list_standard_ops(result)) == ([1], ["LSTM"])
    assert reason in join_reasons(result)


def test_lstm_rejects_weights_that_cannot_be_packed():
    b = Builder(14, sizes=[{}, {}])
    x, (w, r, _) = b.input(3, 2, 7), b.lstm_params(7, 9)
    replaceable = b.overridable(b.random(1, 36, 7), b.random(1, 36, 7))
    outputs = [b.op("LSTM", x, item, r, hidden_size=9) for item in (replaceable, w)]
    result = rewrite_and_verify(b.build_case(*outputs, b.op("Mul", w, b.input(7))))
    assert list_standard_ops(result).count("LSTM") == 2
    assert "is not a constant" in join_reasons(result)
    assert "would hold it twice" in join_reasons(result)


@pytest.mark.parametrize(
    ("dtype", "attrs", "reason"),
    [
        (np.float64, {"hidden_size": 9}, "no kernel takes float64"),
        (np.float32, {"hidden_size": 8}, "do not fit hidden_size"),
        (np.float32, {"hidden_size": 9, "layout": 1}, "layout=1"),
    ],
)
def test_lstm_rejects_nodes_that_onnxruntime_cannot_run(dtype, attrs, reason):
    b = Builder(14, dtype)
    result = rewrite_model(
        b.build_case(b.op("LSTM", b.input(3, 2, 7), *b.lstm_params(7, 9), **attrs)).model
    )
    assert not list_specs(result.model)
    assert reason in join_reasons(result)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("dtype", "has_lengths"), [(np.float32, True), (np.float16, False)])
def test_gru_fuses_stack_with_states(direction, dtype, has_lengths):
    b, count = Builder(17, dtype, sizes=SIZES), 1 + (direction == "bidirectional")
    x, width, final = swap_leading_axes(b, b.input("B", "T", 7)), 7, []
    states, lengths = b.input(2 * count, "B", 20), add_ragged_lengths(b) if has_lengths else ""
    for layer in range(2):
        state = add_slice(b, states, layer * count, (layer + 1) * count)
        y, hidden = add_gru_node(b, x, width, 20, lengths, state, direction=direction)
        x, width, final = merge_directions(b, y, "ts", count), count * 20, [*final, hidden]
    result = rewrite_and_verify(b.build_case(x, b.op("Concat", *final, axis=0)))
    (spec,) = list_specs(result.model)
    assert (spec.cell, spec.layers, spec.output_count) == ("gru", 2, 2)
    assert list_standard_ops(result) == []


def test_gru_and_lstm_layers_stay_separate():
    b = Builder(14, sizes=SIZES)
    x = merge_directions(b, add_gru_node(b, b.input("T", "B", 9), 9, 9)[0])
    x = merge_directions(b, add_lstm_node(b, x, 9, 9)[0])
    result = rewrite_and_verify(b.build_case(add_gru_node(b, x, 9, 9)[1]))
    assert [spec.cell for spec in list_specs(result.model)] == ["gru", "lstm", "gru"]


@pytest.mark.parametrize(
    ("attrs", "reason"),
    [
        ({"linear_before_reset": 0}, "linear_before_reset=0"),
        ({"clip": 0.5}, "it has a clip"),
        ({"activations": ["Sigmoid", "Relu"]}, "Sigmoid, Relu, not Sigmoid, Tanh"),
    ],
)
def test_gru_reports_unsupported_attributes(attrs, reason):
    b = Builder(14, sizes=SIZES)
    result = rewrite_and_verify(b.build_case(*add_gru_node(b, b.input("T", "B", 7), 7, 9, **attrs)))
    assert list_standard_ops(result) == ["GRU"]
    assert reason in join_reasons(result)
