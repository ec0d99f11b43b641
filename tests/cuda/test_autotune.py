"""The tuning and timing that `run_tuning_job` does on a GPU, with scripted times."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from rich.console import Console

import onnxopt
from onnxopt.api.latency import EMULATOR_NOTE
from onnxopt.cli.tune_report import render_tune, render_tuning_summary
from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.support import tuning_records as records
from onnxopt.profiling import timing
from onnxopt.tuning import autotune, l2_cache, tuner, variant_trials
from onnxopt.tuning import harness as trials
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE
from tests.cuda.tuning_candidates import DEFAULT, FASTER, WRONG, call_with_few_variants
from tests.support.builder import Builder
from tests.support.tuning import ScriptedTimer

THIRD = WRONG  # no bug is injected in this module
FUSION_WINS = {"fused": 1, "before": 3000, "after": 1000}


@pytest.fixture
def run_tuning_job(gpu_for, tmp_path):
    def run_job(job, *arguments):
        return gpu_for("sm_80").apply(call_with_few_variants, tmp_path, job, *arguments)

    return run_job


def make_case(dtype="float16", layer_count=1):
    b = Builder(17, dtype, sizes=[{"rows": 7}])
    x = b.op("Relu", b.linear(b.input("rows", 64), 64, 32))
    return b.build_case(b.linear(x, 32, 16) if layer_count == 2 else x)


def optimize_twice(case, timer, options):
    """Returns each result with the comparisons that it made."""
    calls = []
    with mock.patch.object(variant_trials, "VARIANTS_PER_FATBIN", 2):
        for _ in range(2):
            start = len(timer.compared)
            result = onnxopt.optimize(case.model, inputs=case.feeds[0], stopwatch=timer, **options)
            calls.append((result, timer.compared[start:]))
    return calls


def test_optimize_tunes_once_and_is_then_reproducible(run_tuning_job):
    # In the second batch the clock has halved: THIRD is faster than FASTER only after scaling.
    timer = ScriptedTimer({FASTER: 32, THIRD: 16}, {FASTER: 64, THIRD: 32}, FUSION_WINS)
    (first, compared), (second, compared_again) = run_tuning_job(
        optimize_twice, make_case(), timer, {}
    )
    kernel, fusion = first.tunings[0].trials
    assert compared[0][0] == DEFAULT and compared[1][0] == compared[0][1]
    assert compared[2:] == [["fused", "unfused"], ["before", "after"]]
    assert kernel.microseconds == {DEFAULT: 100 / 16, FASTER: 2, THIRD: 1}
    assert (kernel.choice, fusion.choice) == (THIRD, "fused")
    assert f"{THIRD}: 7-8 rows" in first.explanation.fused[0].kernels
    assert first.latency.comparisons[0].speedup == 3
    assert compared_again == [["before", "after"]] and not second.tunings
    assert second.model.SerializeToString() == first.model.SerializeToString()


def optimize_without_record_directory(case, directory):
    with (
        mock.patch.dict(os.environ, {records.DIRECTORY_VARIABLE: str(directory)}),
        pytest.warns(UserWarning, match="Tuning is skipped. Cannot write tuning records"),
    ):
        return onnxopt.optimize(case.model, stopwatch=ScriptedTimer(), measure=False)


def test_optimize_skips_tuning_when_records_cannot_be_written(run_tuning_job, tmp_path):
    (tmp_path / "file").touch()
    result = run_tuning_job(
        optimize_without_record_directory, make_case(), tmp_path / "file/records"
    )
    assert result.check.passed and result.explanation.fused and not result.tunings


def tune_twice(case):
    """Returns the first batch of each call."""
    timers = [ScriptedTimer({THIRD: 1}) for _ in range(2)]
    with mock.patch.object(variant_trials, "VARIANTS_PER_FATBIN", 2):
        for timer in timers:
            onnxopt.tune(case.model, inputs=case.feeds[0], stopwatch=timer)
    return [timer.compared[0] for timer in timers]


def test_tune_times_recorded_choice_in_first_batch(run_tuning_job):
    first, second = run_tuning_job(tune_twice, make_case())
    assert THIRD not in first and second == [DEFAULT, THIRD]


def test_optimize_leaves_slower_fusion_unfused(run_tuning_job):
    timer = ScriptedTimer({"unfused": 50, "losers unfused": 50})
    (first, _), (second, compared) = run_tuning_job(
        optimize_twice, make_case(), timer, {"measure": False}
    )
    assert first.ops_after == first.ops_before and first.latency is None
    assert second.model == first.model and not compared


def test_optimize_tunes_kernels_of_downcast_model(run_tuning_job, tmp_path):
    options = {"precision": "fp16", "measure": False}
    (first, _), (second, compared) = run_tuning_job(
        optimize_twice, make_case("float32"), ScriptedTimer({FASTER: 1}), options
    )
    (record,) = records.read_directory(tmp_path)
    assert record.choice == FASTER and record.specs[0].weight_type == "f16"
    assert [node.tuning for node in first.explanation.fused if node.op == "Linear"] == ["tuned"]
    assert second.model == first.model and not compared


def test_optimize_spends_short_budget_on_first_batch_of_every_node(run_tuning_job):
    options = {"tune_budget": 2, "measure": False}
    (first, _), _ = run_tuning_job(
        optimize_twice, make_case(layer_count=2), ScriptedTimer({}, step=1), options
    )
    kernels = [trial for trial in first.tunings[0].trials if trial.kind == "kernel"]
    assert [trial.note for trial in kernels] == ["had time for 2 of 3 variants"] * 2
    assert "64 -> 32" in kernels[0].name


def run_twice_then_deploy(case, timer):
    """The last two launches are those of a session that reads the cached plans."""
    with mock.patch.object(autotune, "time_variants", return_value=[]):
        calls = optimize_twice(case, timer, {"measure": False})
    jobs.create_session(calls[0][0].model.SerializeToString(), jobs.create_options()).run(
        None, case.feeds[0]
    )
    return calls


@pytest.mark.parametrize(
    ("prefetch_microseconds", "choice", "sizes"),
    [(99, "prefetch", "1-1024"), (100, "no_prefetch", "1-6, 9-1024")],
)
def test_optimize_keeps_prefetch_only_if_whole_model_is_faster(
    run_tuning_job, gpu_for, prefetch_microseconds, choice, sizes
):
    timer = ScriptedTimer({"prefetch": prefetch_microseconds})
    (first, compared), (_, compared_again) = run_tuning_job(
        run_twice_then_deploy, make_case(layer_count=2), timer
    )
    assert compared[-1] == ["prefetch", "no_prefetch"] and not compared_again
    assert first.tunings[0].trials[-1].choice == choice
    descriptions = [node.kernels[-1] for node in first.explanation.fused]
    assert descriptions == [f"L2 prefetch: {sizes} rows", "L2 prefetch: 1-1024 rows"]
    if not ON_HARDWARE:
        assert bool(gpu_for("sm_80").read_launches()[-2].prefetched_bytes) == (choice == "prefetch")


class PrefetchRecordingTimer(ScriptedTimer):
    """Records whether a kernel of each timed run prefetches, which needs a region."""

    def __init__(self, *tables):
        super().__init__(*tables)
        self.has_prefetched = {}

    def compare(self, runs, seconds):
        log = Path(os.environ[emulator.LOG_VARIABLE])
        for name, run in runs.items():
            log.write_text("")
            run()
            launches = emulator.read_launches(log)
            self.has_prefetched[name] = any(launch.prefetched_bytes for launch in launches)
        return super().compare(runs, seconds)


def tune_without_variants(case):
    timer = PrefetchRecordingTimer({"prefetch": 50, "unfused": 50})
    with mock.patch.object(tuner, "time_variants", return_value=[]):
        return onnxopt.tune(case.model, inputs=case.feeds[0], stopwatch=timer), timer.has_prefetched


@pytest.mark.skipif(ON_HARDWARE, reason="needs the emulator's launch log")
def test_tune_times_whole_model_with_regions(run_tuning_job, tmp_path):
    result, has_prefetched = run_tuning_job(tune_without_variants, make_case(layer_count=2))
    assert [name for name in has_prefetched if has_prefetched[name]] == ["prefetch", "all fused"]
    assert "no_prefetch" in has_prefetched
    (record,) = (r for r in records.read_directory(tmp_path) if r.kind == "prefetch")
    assert (record.specs[0].in_features, record.sizes, record.choice) == (64, (7, 8), "prefetch")
    with (console := Console(width=200)).capture() as capture:
        console.print(render_tune(result), render_tuning_summary(result.tunings))
    assert "Over no prefetch" in capture.get() and "at 1 of 1 shapes" in capture.get()


def test_optimize_skips_tuning_with_zero_budget(run_tuning_job, tmp_path):
    (_, compared), _ = run_tuning_job(
        optimize_twice, make_case(), ScriptedTimer({}), {"tune_budget": 0}
    )
    assert compared == [["before", "after"]] and not records.read_directory(tmp_path)


@pytest.mark.skipif(ON_HARDWARE, reason="a GPU is timed")
def test_optimize_reports_that_emulator_cannot_be_timed(run_tuning_job):
    result = run_tuning_job(onnxopt.optimize, make_case().model)
    assert result.latency.notes == (EMULATOR_NOTE,)
    assert not result.latency.comparisons and not result.tunings


def optimize_with_real_timer(case, resident_fraction):
    """Returns the result, and the number of L2 flushes."""
    call_driver = l2_cache.L2Flush._call_driver
    with (
        mock.patch.object(l2_cache, "_RESIDENT_FRACTION", resident_fraction),
        mock.patch.object(timing, "MIN_ALTERNATING_ROUNDS", 2),
        mock.patch.object(
            l2_cache.L2Flush, "_call_driver", autospec=True, side_effect=call_driver
        ) as spy,
    ):
        result = onnxopt.optimize(
            case.model, inputs=case.feeds[0], tune_budget=1e6, stopwatch=trials.Timer()
        )
    return result, sum(call.args[1] == "cuMemsetD8_v2" for call in spy.call_args_list)


@pytest.mark.parametrize(("resident_fraction", "expects_flush"), [(0, True), (0.5, False)])
def test_timer_flushes_l2_only_if_weights_exceed_it(
    run_tuning_job, resident_fraction, expects_flush
):
    result, flush_count = run_tuning_job(optimize_with_real_timer, make_case(), resident_fraction)
    assert flush_count >= 2 * (3 + 2) if expects_flush else flush_count == 0
    assert len(result.tunings[0].trials[0].microseconds) == 3
    assert np.isfinite(result.latency.comparisons[0].speedup)
