import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxopt
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.tuning_records import read_directory
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.probing import make_feed, probe_inputs
from onnxopt.tuning import decisions
from onnxopt.tuning.partitions import Partitioning
from tests.support.builder import Builder
from tests.support.cases import CASES
from tests.support.running import assert_close, list_specs, open_session
from tests.support.tuning import ScriptedTimer

FUSED_FASTER, FUSED_SLOWER = {"fused": 1, "unfused": 2}, {"fused": 2, "unfused": 1}
MODEL_FASTER_UNFUSED, MODEL_SLOWER_UNFUSED = {"losers unfused": 90}, {"losers unfused": 110}


@pytest.fixture
def case():
    """Tuned in this order: the widest layer, the two identical last layers, the second layer."""
    b = Builder(17, sizes=[{"rows": 5}])
    x = b.op("Relu", b.linear(b.input("rows", 16), 16, 64))
    x = b.op("Tanh", b.linear(x, 64, 8))
    for _ in range(2):
        x = b.op("Sigmoid", b.linear(x, 8, 8))
    return b.build_case(x)


def tune(model, *tables, step=0, **options):
    result = onnxopt.tune(
        model, device="cpu", stopwatch=ScriptedTimer(*tables, step=step), **options
    )
    return [trial for tuning in result.tunings for trial in tuning.trials]


def list_fused_sizes(model):
    return [
        (s.in_features, s.out_features)
        for s in list_specs(onnxopt.optimize(model, device="cpu", measure=False).model)
    ]


def get_tuning_states(model):
    return {node.tuning for node in onnxopt.explain(model, device="cpu").fused}


def test_optimize_skips_slower_fusion_and_gives_reason(case):
    assert get_tuning_states(case.model) == {"modelled"}
    trials = tune(case.model, FUSED_FASTER, FUSED_SLOWER, FUSED_FASTER, MODEL_FASTER_UNFUSED)
    assert [(t.count, t.choice) for t in trials] == [(1, "fused"), (2, "unfused"), (1, "fused")]
    result = onnxopt.optimize(case.model, device="cpu", measure=False)
    assert result.ops_after == {"ai.onnxopt.Linear": 2, "MatMul": 2, "Add": 2, "Sigmoid": 2}
    assert "measured it fused at 0.50x" in result.explanation.near_misses[0].reason
    assert get_tuning_states(case.model) == get_tuning_states(result.model) == {"tuned"}
    again = onnxopt.optimize(case.model, device="cpu", measure=False)
    assert again.model.SerializeToString() == result.model.SerializeToString()


def test_tune_keeps_fusion_when_model_is_not_slower(case):
    trials = tune(case.model, FUSED_FASTER, FUSED_SLOWER, FUSED_FASTER, MODEL_SLOWER_UNFUSED)
    assert trials[1].choice == "fused" and "whole model runs at 0.91x" in trials[1].note
    assert len(list_fused_sizes(case.model)) == 4


def test_tune_treats_nhwc_region_as_one_partition():
    b = Builder(17)
    x = b.op("Relu", b.conv(b.input(1, 32, 8, 8), 32, 32))
    x = b.op("MaxPool", b.op("Add", b.conv(x, 32, 32), x), kernel_shape=[2, 2])
    model = b.build_case(b.op("Softmax", b.linear(b.op("Sin", b.conv(x, 32, 32)), 7, 4))).model
    partitioning = Partitioning(model, rewrite_model(model).model)
    region = [
        node.op_type
        for node in partitioning.extract_unfused_model(partitioning.partitions[0]).graph.node
    ]
    assert region[:6] == ["Conv", "Relu", "Conv", "Add", "MaxPool", "Conv"]
    assert [t.choice for t in tune(model, FUSED_SLOWER, FUSED_FASTER, MODEL_FASTER_UNFUSED)] == [
        "unfused",
        "fused",
    ]
    after = onnxopt.optimize(model, device="cpu", measure=False).ops_after
    assert [op for op in after if "onnxopt" in op] == ["ai.onnxopt.Linear"] and after["Conv"] == 3


def test_tune_unfuses_node_inside_function():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "local": 1]>
        main (float[3, 2] x) => (float[3, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            y = local.Layer(x, w)
        }
        <domain: "local", opset_import: ["": 17]>
        Layer (a, b) => (c) { p = MatMul(a, b) c = Relu(p) }""")
    assert list_fused_sizes(model) == [(2, 2)]
    tune(model, FUSED_SLOWER | MODEL_FASTER_UNFUSED)
    assert list_fused_sizes(model) == []


def test_tune_ignores_slowdown_within_noise(case):
    assert {t.choice for t in tune(case.model, {"fused": 102, "unfused": 100})} == {"fused"}


def test_tune_keeps_fusion_that_is_faster_at_any_size(case):
    (name,) = case.feeds[0]
    tune(case.model, FUSED_SLOWER | MODEL_FASTER_UNFUSED, shapes={name: (1, 16)})
    assert list_fused_sizes(case.model) == []
    tune(case.model, FUSED_FASTER, FUSED_SLOWER | MODEL_FASTER_UNFUSED, shapes={name: (64, 16)})
    assert list_fused_sizes(case.model) == [(16, 64)]


def test_fusion_decision_is_specific_to_kernels_device_and_shapes(case, monkeypatch):
    tune(case.model, FUSED_SLOWER | MODEL_FASTER_UNFUSED)
    assert len(onnxopt.explain(case.model, arch="sm_90").fused) == 4
    b = Builder(17)
    assert list_fused_sizes(b.build_case(b.op("Relu", b.linear(b.input(9, 16), 16, 64))).model) == [
        (16, 64)
    ]
    monkeypatch.setattr(decisions, "_get_library_version", lambda: "a later one")
    assert len(list_fused_sizes(case.model)) == 4 and get_tuning_states(case.model) == {"stale"}


def test_tune_reports_but_does_not_record_untimed_partitions(case, records_directory):
    trials = tune(case.model, FUSED_FASTER, step=6, budget=10)
    assert [trial.choice for trial in trials] == ["fused", "fused", None]
    assert "budget was spent" in trials[2].note and len(read_directory(records_directory)) == 2


def test_tune_times_optimized_model_against_definitions_without_recording(case, records_directory):
    trials = tune(onnxopt.optimize(case.model, device="cpu", measure=False).model, FUSED_SLOWER)
    assert len(trials) == 3 and all("against its definition" in trial.note for trial in trials)
    assert not read_directory(records_directory)


def test_tune_command_measures_and_reports(case, tmp_path, records_directory):
    onnx.save(case.model, tmp_path / "in.onnx")
    options = "tune in.onnx --device cpu --threads 1 --json out.json --skip epilogue"
    command = [sys.executable, "-m", "onnxopt", *options.split(), "--budget", "2"]
    stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "Linear f32 16 -> 64" in stdout and str(records_directory) in stdout
    (tuning,) = json.loads((tmp_path / "out.json").read_text())["tunings"]
    timed = [trial for trial in tuning["trials"] if trial["choice"]]
    assert len(tuning["trials"]) == 3 and len(read_directory(records_directory)) == len(timed)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"budget": 0}, "positive"), ({"skip": ["x"]}, "No rule"), ({"threads": 0}, "1 or more")],
)
def test_tune_rejects_bad_options(case, options, message):
    with pytest.raises(OnnxoptError, match=message):
        onnxopt.tune(case.model, device="cpu", **options)


@pytest.mark.parametrize("name", sorted(CASES))
def test_partition_matches_original_nodes_and_can_be_excluded(name):
    case = CASES[name]()
    fused = rewrite_model(case.model).model
    partitioning = Partitioning(case.model, fused)
    assert Counter(
        spec for partition in partitioning.partitions for spec in partition.specs
    ) == Counter(list_specs(fused))
    for partition in partitioning.partitions:
        assert partitioning.can_extract(partition)
        models = (
            partitioning.extract_fused_model(partition),
            partitioning.extract_unfused_model(partition),
        )
        values = probe_inputs(case.model, models, case.feeds[0])
        sessions = (
            open_session(models[0], library=True),
            open_session(models[1], optimizations=False),
        )
        results = (s.run(None, make_feed(m, values)) for s, m in zip(sessions, models, strict=True))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, 5e-3 if actual.dtype == np.float16 else 1e-4)
    excluded = dict.fromkeys(partitioning.get_exclusive_nodes(partitioning.partitions), "it lost")
    assert not list_specs(rewrite_model(case.model, excluded_nodes=excluded).model)
