"""The latency at the end of `optimize`'s report."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.api import latency
from onnxopt.api import optimize as optimize_api
from onnxopt.profiling import timing
from onnxopt.runtime.runner import RunFailed
from onnxopt.runtime.sessions import LoadFailed
from tests.support.builder import Builder
from tests.support.tuning import ScriptedTimer


@pytest.fixture
def model(tmp_path):
    b = Builder(17, sizes=[{"rows": 3}])
    model = b.build_case(b.op("Relu", b.linear(b.input("rows", 16), 16, 8))).model
    onnx.save(model, tmp_path / "in.onnx")
    return model


@pytest.mark.parametrize(("after", "is_slower"), [(500, False), (1020, False), (2000, True)])
def test_optimize_report_ends_with_latency(run_cli, model, tmp_path, monkeypatch, after, is_slower):
    monkeypatch.setattr(
        optimize_api, "Timer", lambda: ScriptedTimer({"before": 1000, "after": after})
    )
    options = "--device", "cpu", "--shape", "input_1=5x16", "--json", "report.json"
    status, stdout, _ = run_cli("optimize", "in.onnx", "out.onnx", *options)
    report = json.loads((tmp_path / "report.json").read_text())["latency"]
    row = {"inputs": "input_1=5x16", "before_ms": 1, "after_ms": after / 1e3}
    assert status == 0 and report["comparisons"] == [row | {"speedup": pytest.approx(1e3 / after)}]
    assert f"{1e3 / after:.2f}x" in stdout.partition("Wrote out.onnx")[2]
    assert ("SLOWER" in stdout) == report["is_slower"] == is_slower


def test_no_measure_skips_the_timing(run_cli, model):
    status, stdout, _ = run_cli(
        "optimize", "in.onnx", "out.onnx", "--device", "cpu", "--no-measure"
    )
    assert status == 0 and stdout.endswith("Wrote out.onnx.\n")


@pytest.mark.parametrize("error", [LoadFailed("The model", "no kernel"), RunFailed("no kernel")])
def test_optimize_keeps_result_when_baseline_fails(model, tmp_path, monkeypatch, error):
    def open_run(*arguments, library, open_model_run=latency.ModelRun, **options):
        def fail():
            raise error

        if library:
            return open_model_run(*arguments, **options)
        return fail() if isinstance(error, LoadFailed) else fail

    monkeypatch.setattr(latency, "ModelRun", open_run)
    result = onnxopt.optimize(
        model, tmp_path / "out.onnx", device="cpu", stopwatch=ScriptedTimer({})
    )
    (row,) = result.latency.comparisons
    assert (row.before_ms, row.after_ms, row.speedup) == (None, 0.1, None)
    assert "no kernel" in result.latency.notes[0] and (tmp_path / "out.onnx").exists()
    assert pickle.loads(pickle.dumps(result)).latency == result.latency


def test_latency_is_measured_at_three_sizes(model):
    inputs = [{"input_1": np.ones((rows, 16))} for rows in (4, 9, 1, 2, 9, 7)]
    result = onnxopt.optimize(model, device="cpu", inputs=inputs, stopwatch=ScriptedTimer({}))
    timed = [row.inputs for row in result.latency.comparisons]
    assert timed == [f"input_1={rows}x16" for rows in (1, 4, 9)]


def test_latency_uses_checked_input_when_typical_input_fails(model, monkeypatch):
    monkeypatch.setattr(latency, "get_timing_feeds", lambda *_: [{"input_1": np.ones((1, 5))}])
    result = onnxopt.optimize(model, device="cpu", stopwatch=ScriptedTimer({}))
    assert result.latency.comparisons[0].speedup == 1


@pytest.mark.parametrize(("seconds", "is_brief"), [(0.25, True), (2**-10, False)])
def test_brief_timing_repeats_long_run_three_times(monkeypatch, seconds, is_brief):
    calls = []
    clock = SimpleNamespace(perf_counter=lambda: seconds * len(calls))
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    (measured,) = timing.time_interleaved_briefly([lambda: calls.append(None)], 0.25)
    assert measured.median_ms == pytest.approx(seconds * 1e3)
    assert len(calls) == 3 if is_brief else len(calls) > 200


@pytest.mark.parametrize("budget", [-1, float("inf"), float("nan")])
def test_optimize_rejects_invalid_tune_budget(model, budget):
    with pytest.raises(onnxopt.OnnxoptError, match="tune budget"):
        onnxopt.optimize(model, device="cpu", tune_budget=budget)
