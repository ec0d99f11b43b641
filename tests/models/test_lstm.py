"""The suite's two LSTMs as whole models, through `optimize` and its check."""

import json
import subprocess
from collections import Counter

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.schema import LSTM
from onnxopt.rewrites.definitions import attach_definitions
from tests.support.builder import Builder
from tests.support.emulation import ONNXOPT_WITHOUT_VARIANT_CHECK
from tests.support.lstm import LstmCase, make_lstm_spec
from tests.support.lstm_graphs import add_torch_lstm, add_unrolled_lstm
from tests.support.running import list_specs, open_session

HIDDEN_SIZE = 256


def make_stacked_case(exporter, steps):
    b = Builder(20)
    case = b.build_case(
        add_torch_lstm(b, b.input(steps, 1, HIDDEN_SIZE), HIDDEN_SIZE, HIDDEN_SIZE, 10, exporter)[0]
    )
    del case.model.graph.node[-2:]  # exporters drop the states that nothing reads
    return case


def make_unrolled_case(style, steps):
    b = Builder(20)
    return b.build_case(
        add_unrolled_lstm(
            b, b.input(steps, 1, HIDDEN_SIZE), HIDDEN_SIZE, HIDDEN_SIZE, 8, steps, style
        )
    )


def assert_one_node(model):
    result = onnxopt.optimize(model, device="cpu", measure=False, threads=1)
    assert result.check.passed
    assert [type(spec) for spec in list_specs(result.model)] == [LSTM]
    assert len(result.model.graph.node) == 1
    assert result.model.ByteSize() < 1.01 * model.ByteSize()

    (x,) = model.graph.input
    values = np.random.default_rng(0).standard_normal(
        [dim.dim_value for dim in x.type.tensor_type.shape.dim], np.float32
    )
    session = open_session(result.model, library=True)
    y, negated = (session.run(None, {x.name: sign * values})[0] for sign in (1, -1))
    assert np.linalg.norm(y - negated) > 0.1 * np.linalg.norm(y), "the check would prove little"


@pytest.mark.parametrize(
    ("make_case", "variant", "steps"),
    [
        (make_stacked_case, "ts", 100),
        (make_stacked_case, "dynamo", 100),
        (make_unrolled_case, "torch", 8),
        (make_unrolled_case, "tensorflow", 8),
    ],
)
def test_lstm_stack_becomes_one_node_on_cpu(make_case, variant, steps):
    assert_one_node(make_case(variant, steps).model)


def count_emulated_launches(directory, monkeypatch, *arguments):
    """Runs a command with an H100's SM count, and counts the launches of its check."""
    log, report = directory / "launches", directory / "report.json"
    log.unlink(missing_ok=True)
    monkeypatch.setenv(emulator.LOG_VARIABLE, str(log))
    monkeypatch.setenv(emulator.MULTIPROCESSORS_VARIABLE, "132")
    options = "--inputs", directory / "inputs.npz", "--json", report
    command = [*ONNXOPT_WITHOUT_VARIANT_CHECK, *arguments, *options]
    subprocess.run(command, env=emulator.environment("sm_90"), check=True)
    check = json.loads(report.read_text())
    check = check.get("check", check)
    assert (check["passed"], check["ran_on"], check["samples"]) == (True, "emulator", 1)
    return Counter(launch.kernel for launch in emulator.read_launches(log))


@pytest.mark.parametrize(
    ("make_case", "variant"), [(make_stacked_case, "dynamo"), (make_unrolled_case, "tensorflow")]
)
def test_lstm_launch_count_is_independent_of_sequence_length(
    make_case, variant, tmp_path, monkeypatch
):
    launches = []
    for steps in 2, 8:
        case = make_case(variant, steps)
        onnx.save(case.model, tmp_path / "in.onnx")
        np.savez(tmp_path / "inputs.npz", **case.feeds[0])
        files = tmp_path / "in.onnx", tmp_path / "out.onnx"
        launches.append(count_emulated_launches(tmp_path, monkeypatch, "optimize", *files))
    assert launches[0] == launches[1]
    assert launches[0].total() == 2


def test_lstm_int16_weight_is_dequantized_for_cuda(tmp_path, monkeypatch):
    for format in "float", "int16":
        case = LstmCase(make_lstm_spec(20, 24, 2, format=format))
        model, feed = case.make_model(), case.make_feed(3, 2)
        attach_definitions(model)
        onnx.save(model, tmp_path / f"{format}.onnx")
    np.savez(tmp_path / "inputs.npz", **feed)
    files = tmp_path / "float.onnx", tmp_path / "int16.onnx"
    assert count_emulated_launches(tmp_path, monkeypatch, "check", *files)
