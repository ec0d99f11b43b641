"""LSTM cells that are unrolled into matmuls and activations."""

from itertools import chain, pairwise

import numpy as np
import pytest

from onnxopt.custom_ops.schema import LSTM
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.lstm_graphs import Cell, add_split, add_unrolled_lstm, stack, unroll, unstack
from tests.support.running import join_reasons, list_specs, list_standard_ops, rewrite_and_verify

SIZES = [{"B": 3}, {"B": 1}]


def list_lstms(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, LSTM)]


def list_layer_counts(result):
    return [spec.layers for spec in list_lstms(result)]


@pytest.mark.parametrize("style", ["torch", "tensorflow", "gates", "keras"])
@pytest.mark.parametrize(("opset", "axis", "batch"), [(11, 0, 1), (13, 1, "B"), (18, 0, "B")])
def test_unrolled_stack_becomes_one_node(style, opset, axis, batch):
    b = Builder(opset, sizes=SIZES)
    x = b.input(*[3, batch][:: 1 - 2 * axis], 70)
    result = rewrite_and_verify(b.build_case(add_unrolled_lstm(b, x, 70, 64, 2, 3, style, axis)))
    assert (list_layer_counts(result), list_standard_ops(result)) == ([2], [])


def test_unrolled_lstm_fuses_in_float16():
    b = Builder(17, np.float16)
    y = add_unrolled_lstm(b, b.input(3, 3, 7), 7, 9, 2, 3, "tensorflow", axis=1)
    assert list_standard_ops(rewrite_and_verify(b.build_case(y))) == []


@pytest.mark.parametrize("style", ["torch", "tensorflow"])
@pytest.mark.parametrize("batch", [4, "B"])
def test_unrolled_lstm_keeps_initial_and_final_states(style, batch):
    b = Builder(17, sizes=SIZES)
    inputs, cells = unstack(b, b.input(3, batch, 9), 3), [Cell(b, 9, 9, style) for _ in range(2)]
    initial = zip(*(unstack(b, b.input(2, batch, 9), 2) for _ in "hc"), strict=True)
    outputs, final = unroll(b, cells, inputs, list(initial))
    result = rewrite_and_verify(b.build_case(stack(b, outputs), *final[0], *final[1]))
    assert list_layer_counts(result) == [2]
    if batch != "B":  # otherwise they may broadcast, and are expanded first
        graph = result.model.graph
        assert list(graph.node[0].input[3:]) == [value.name for value in graph.input]


def test_unrolled_lstm_broadcasts_learned_state():
    b = Builder(17, sizes=SIZES)
    states = [(b.param(1, 9), b.param(9))]
    outputs, _ = unroll(b, [Cell(b, 7, 9, "torch")], unstack(b, b.input(3, "B", 7), 3), states)
    assert list_layer_counts(rewrite_and_verify(b.build_case(outputs[1], outputs[2]))) == [1]


def test_unrolled_lstm_fuses_first_step_with_folded_zeros():
    b = Builder(17)
    cell, (first, *inputs) = Cell(b, 7, 9, "torch"), unstack(b, b.input(3, 2, 7), 3)
    matmul = b.op("Gemm", first, cell.weights[0], cell.biases[0], transB=1)
    i, _, g, o = add_split(
        b, b.op("Add", b.op("Expand", cell.biases[1], b.ints(2, 36)), matmul), 4, 1
    )
    c = b.op("Mul", b.op("Sigmoid", i), b.op("Tanh", g))
    h = b.op("Mul", b.op("Sigmoid", o), b.op("Tanh", c))
    outputs, _ = unroll(b, [cell], inputs, [(h, c)])
    assert list_standard_ops(rewrite_and_verify(b.build_case(stack(b, [h, *outputs])))) == []


def test_unrolled_lstm_fuses_two_bidirectional_layers():
    b = Builder(17, sizes=SIZES)
    steps = unstack(b, b.input(3, "B", 10), 3)
    for _ in range(2):
        sides = [unroll(b, [Cell(b, 10, 5, "torch")], steps[::by])[0][::by] for by in (1, -1)]
        steps = [b.op("Concat", *pair, axis=1) for pair in zip(*sides, strict=True)]
    result = rewrite_and_verify(b.build_case(stack(b, steps)))
    assert sorted(spec.direction for spec in list_lstms(result)) == 2 * ["forward"] + 2 * [
        "reverse"
    ]


@pytest.mark.parametrize("order", [(0, 0, 0), (0, 2, 1), (0, 1), (2, 1, 0)])
@pytest.mark.parametrize("side", ["input", "output"])
def test_unrolled_lstm_fuses_steps_in_another_order(side, order):
    b = Builder(17, sizes=SIZES)
    inputs, cells = unstack(b, b.input(3, "B", 9), 3), [Cell(b, 9, 9, "torch") for _ in range(2)]
    outputs, _ = unroll(b, cells, [inputs[t] for t in order] if side == "input" else inputs)
    picked = outputs if side == "input" else [outputs[t] for t in order]
    result = rewrite_and_verify(b.build_case(stack(b, picked), outputs[-1]))
    assert list_layer_counts(result) == [2]


@pytest.mark.parametrize("axis", [0, 1])
def test_unrolled_lstm_fuses_steps_concatenated_into_matrix(axis):
    b = Builder(17, sizes=SIZES)
    outputs, _ = unroll(b, [Cell(b, 7, 9, "gates")], unstack(b, b.input(3, "B", 7), 3))
    result = rewrite_and_verify(b.build_case(b.op("Concat", *outputs, axis=axis)))
    assert "Gather" not in list_standard_ops(result)


def test_unrolled_lstm_fuses_steps_stacked_on_last_axis():
    b = Builder(17)
    outputs, _ = unroll(b, [Cell(b, 3, 3, "torch")], unstack(b, b.input(3, 3, 3), 3))
    assert list_layer_counts(rewrite_and_verify(b.build_case(stack(b, outputs, axis=2)))) == [1]


def test_unrolled_lstm_passes_encoder_states_to_decoder():
    b = Builder(17, sizes=SIZES)
    inputs = unstack(b, b.input(3, "B", 9), 3)
    encoded, states = unroll(b, [Cell(b, 9, 9, "tensorflow")], inputs)
    outputs, _ = unroll(b, [Cell(b, 9, 9, "tensorflow")], encoded, states)
    assert list_layer_counts(rewrite_and_verify(b.build_case(stack(b, outputs)))) == [1, 1]


def _step_with_other_bias(b, cell, x, h, c):
    cell.biases[0] = b.param(36)
    return cell(x, h, c)


def _step_with_other_weight(b, cell, x, h, c):
    cell.weights[1] = b.param(36, 9, std=0.3)
    return cell(x, h, c)


def _make_step_with_gates(change):
    def step(b, cell, x, h, c):
        add_gates = cell.add_gates
        cell.add_gates = lambda x, h: change(b, c, *add_gates(x, h))
        return cell(x, h, c)

    return step


SECOND_STEPS = {
    "another bias": (_step_with_other_bias, "no next step"),
    "another weight": (_step_with_other_weight, "no next step"),
    "states swapped": (lambda b, cell, x, h, c: cell(x, c, h), "no next step"),
    "gates swapped": (_make_step_with_gates(lambda b, c, i, f, g, o: (f, i, g, o)), "no next step"),
    "a peephole": (
        _make_step_with_gates(
            lambda b, c, i, f, g, o: (b.op("Add", i, b.op("Mul", c, b.param(9))), f, g, o)
        ),
        "neither a bias nor a MatMul",
    ),
    "a bias for each sequence": (
        _make_step_with_gates(lambda b, c, i, f, g, o: (i, f, b.op("Add", g, b.param(2, 9)), o)),
        "neither a bias nor a MatMul",
    ),
    "feedback": (lambda b, cell, x, h, c: cell(b.op("Neg", h), h, c), "depends on an earlier"),
    "its own output": (lambda b, cell, x, h, c: cell(h, h, c), "once each"),
}


@pytest.mark.parametrize("name", SECOND_STEPS)
def test_unrolled_lstm_rejects_lookalikes(name):
    b = Builder(17)
    second_step, reason = SECOND_STEPS[name]
    cell, inputs = Cell(b, 9, 9, "torch"), unstack(b, b.input(2, 2, 9), 2)
    _, (states,) = unroll(b, [cell], inputs[:1])
    result = rewrite_and_verify(b.build_case(*second_step(b, cell, inputs[1], *states)))
    assert not list_lstms(result)
    assert reason in join_reasons(result)


@pytest.mark.parametrize(("batches", "layer_counts"), [((2, 1), [1]), ((1, 2), [])])
def test_unrolled_lstm_broadcasts_input_only_within_first_batch(batches, layer_counts):
    b = Builder(17)
    outputs, _ = unroll(b, [Cell(b, 9, 9, "torch")], [b.input(batch, 9) for batch in batches])
    result = rewrite_and_verify(b.build_case(*outputs))
    assert list_layer_counts(result) == layer_counts
    assert layer_counts or "one batch size" in join_reasons(result)


@pytest.mark.parametrize("extra", ["cell", "weight"])
def test_unrolled_lstm_rejects_values_with_other_consumers(extra):
    b = Builder(17)
    cell, inputs = Cell(b, 7, 9, "torch"), unstack(b, b.input(2, 2, 7), 2)
    _, states = unroll(b, [cell], inputs[:1])
    (y,), _ = unroll(b, [cell], inputs[1:], states)
    other = states[0][1] if extra == "cell" else b.op("Mul", cell.weights[0], b.input(7))
    result = rewrite_and_verify(b.build_case(y, other))
    assert not list_lstms(result)
    assert {"cell": "is also read by", "weight": "would hold it twice"}[extra] in join_reasons(
        result
    )


def test_skipping_lstm_rule_leaves_no_lstm_node():
    b = Builder(17)
    case = b.build_case(add_unrolled_lstm(b, b.input(2, 1, 7), 7, 9, 1, 2, "torch"))
    assert "LSTM" not in [
        node.op_type for node in rewrite_model(case.model, ["lstm"]).model.graph.node
    ]


@pytest.mark.parametrize("seed", range(8))
def test_unrolled_lstm_fuses_random_networks(seed):
    rng = np.random.default_rng(seed)
    b = Builder(int(rng.choice([11, 13, 18])), sizes=SIZES)
    steps, axis = int(rng.integers(2, 4)), int(rng.integers(2))
    widths = rng.choice([3, 3, 5], rng.integers(2, 4)).tolist()
    styles = rng.choice(["torch", "tensorflow", "gates", "keras"], len(widths) - 1)
    cells = [Cell(b, *sizes, style) for sizes, style in zip(pairwise(widths), styles, strict=True)]
    x = b.input(*[steps, "B"][:: 1 - 2 * axis], widths[0])
    inputs = unstack(b, x, steps, axis, styles[0])[:: rng.choice([1, -1])]
    initial_states = [[b.input("B", cell.size) for _ in "hc"] for cell in cells]
    outputs, final = unroll(b, cells, inputs, initial_states if rng.integers(2) else None)
    others = [value for value in (*outputs[:-1], *chain(*final)) if rng.integers(2)]
    result = rewrite_and_verify(b.build_case(stack(b, outputs, int(rng.integers(2))), *others))
    assert sum(list_layer_counts(result)) == len(cells)
    assert len(list_lstms(result)) == len(set(widths[1:]))
