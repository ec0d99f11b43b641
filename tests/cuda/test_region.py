"""Regions on CUDA: direct launches, graph creation and replay give the results of single nodes."""

from unittest import mock

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.schema import MAX_REGION_PLAN_COUNT
from onnxopt.inputs.configs import InputConfig, Padding
from onnxopt.inputs.generation import generate_feeds
from tests.cuda import jobs, region_jobs
from tests.cuda.harness import ON_HARDWARE, emulator_only
from tests.support.builder import Builder
from tests.support.models import load_two_layer_model
from tests.support.regions import (
    fuse_with_regions,
    list_ops,
    make_encoder,
    make_encoder_feed,
    make_mlp,
    make_mlp_feed,
)
from tests.support.running import assert_close, open_session

ENCODER = make_encoder(np.float16)
ENCODER_KERNEL_COUNT = 3 * 4
REPLAY_VARIABLE = "ONNXOPT_CUDA_REPLAY"


def prepare_model(gpu, model, feeds):
    """Returns the model as one region, and the outputs of its nodes when they run one by one."""
    fused, deployed = fuse_with_regions(model)
    assert list_ops(deployed.graph) == ["Region"]
    gpu.apply(onnxopt.library_path, deployed)
    expected = gpu.call(jobs.run_each, fused, feeds)
    assert_close(expected[0], open_session(model).run(None, feeds[0])[0], 5e-3)
    return deployed, expected


def make_feeds(*sizes):
    return [make_encoder_feed(ENCODER, *size, seed) for seed, size in enumerate(sizes)]


def assert_one_graph_launch(calls):
    if not ON_HARDWARE:
        assert calls["cuGraphLaunch"] == 1 and calls.total() <= 1 + 10, calls


def test_recurring_shape_replays_one_graph(gpu):
    feeds = make_feeds(*[(2, 5)] * 4)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    outputs, calls = zip(*gpu.call(region_jobs.run_and_count_calls, deployed, feeds), strict=True)
    np.testing.assert_equal(list(outputs), expected)
    assert_one_graph_launch(calls[-1])
    if not ON_HARDWARE:
        launches = gpu.read_launches()
        assert [launch.replayed for launch in launches[::ENCODER_KERNEL_COUNT]] == [0, 1, 1, 1]
        has_pdl_edge = [launch.dependent for launch in launches[-ENCODER_KERNEL_COUNT + 1 :]]
        assert set(has_pdl_edge) == {gpu.arch == "sm_90"}
        assert not any(name.startswith("cuGraph") for name in calls[0])


@pytest.mark.parametrize("network", ["embedder", "reranker", "bert", "vit", "resnet50"])
def test_exported_network_is_one_graph_launch(gpu_for, network):
    gpu, model = gpu_for("sm_90"), load_two_layer_model(f"{network}_dynamo_half")
    feeds = generate_feeds(model, configs=[InputConfig(1, 6, 224, Padding.RIGHT)]) * 3
    fused, deployed = fuse_with_regions(model)
    assert list_ops(deployed.graph) == ["Region"]
    gpu.apply(onnxopt.library_path, deployed)
    (expected,) = gpu.call(jobs.run_each, fused, feeds[:1])
    results = gpu.call(region_jobs.run_and_count_calls, deployed, feeds)
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_equal([output for output, _ in results], [expected] * 3)
    assert_one_graph_launch(results[-1][1])


def test_graph_follows_moving_inputs_and_outputs(gpu):
    feeds = make_feeds(*[(2, 5)] * 6)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    outputs, calls = zip(*gpu.call(region_jobs.run_at_new_addresses, deployed, feeds), strict=True)
    np.testing.assert_equal(list(outputs), expected)
    assert_one_graph_launch(calls[-1])


def test_graph_follows_changing_alignment(gpu):
    feeds = make_feeds(*[(2, 5)] * 7)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    results = gpu.call(region_jobs.run_at_new_addresses, deployed, feeds, [0, 0, 1, 1, 0, 3, 0])
    np.testing.assert_equal([output for output, _ in results], expected)


def test_graph_survives_workspace_growth(gpu_for):
    gpu, model = gpu_for("sm_90"), make_mlp(width=256)
    feeds = [make_mlp_feed(model, 1, rows, i) for i, rows in enumerate([2, 2, 1100, 1100, 2, 2])]
    deployed, expected = prepare_model(gpu, model, feeds)
    results = gpu.call(region_jobs.run_and_count_calls, deployed, feeds)
    np.testing.assert_equal([output for output, _ in results], expected)
    assert_one_graph_launch(results[-1][1])


@emulator_only
def test_variable_turns_replay_off(gpu_for):
    gpu, feeds = gpu_for("sm_90"), make_feeds(*[(2, 5)] * 3)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    outputs = gpu.call(jobs.run_each, deployed, feeds, environment={REPLAY_VARIABLE: "0"})
    np.testing.assert_equal(outputs, expected)
    assert [launch.replayed for launch in gpu.read_launches()] == [0] * 3 * ENCODER_KERNEL_COUNT


@pytest.mark.parametrize("session_count", [1, 3])
def test_concurrent_runs_match_single_runs(gpu_for, session_count):
    gpu = gpu_for("sm_90", allow_other_arch=True)
    feeds = make_feeds(*[(1, 3), (2, 5), (1, 9), (3, 2)] * (200 if ON_HARDWARE else 12))
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    outputs = gpu.apply(
        region_jobs.run_in_threads, deployed.SerializeToString(), feeds, session_count
    )
    np.testing.assert_equal(outputs, expected)
    assert ON_HARDWARE or any(launch.replayed for launch in gpu.read_launches())


def test_graph_replays_on_user_stream(gpu_for):
    gpu, feeds = gpu_for("sm_90", allow_other_arch=True), make_feeds(*[(2, 5)] * 4)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    results = gpu.apply(region_jobs.run_on_user_stream, deployed.SerializeToString(), feeds)
    np.testing.assert_equal([output for output, _ in results], expected)
    assert_one_graph_launch(results[-1][1])


def test_onnxruntime_captures_region(gpu):
    feeds = make_feeds(*[(2, 5)] * 4)
    deployed, expected = prepare_model(gpu, ENCODER, feeds)
    outputs = gpu.call(jobs.run_with_io_binding, deployed, feeds, expected[0], enable_cuda_graph=1)
    np.testing.assert_equal(outputs, expected)


def make_lstm_model():
    b = Builder(17, np.float16, sizes=[{"steps": 1}])
    x = b.op("Tanh", b.linear(b.input("steps", 2, 32), 32, 32))
    states = b.op("Squeeze", b.op("LSTM", x, *b.lstm_params(32, 32), hidden_size=32), b.ints(1))
    return b.build_case(b.linear(states, 32, 32)).model


@pytest.mark.parametrize("is_cooperative", [True, False])
def test_lstm_replays_in_graph(gpu_for, is_cooperative):
    gpu, model = gpu_for("sm_90", allow_other_arch=True), make_lstm_model()
    rng, name = np.random.default_rng(0), model.graph.input[0].name
    feeds = [{name: rng.standard_normal((4, 2, 32)).astype(np.float16)} for _ in range(4)]
    deployed, expected = prepare_model(gpu, model, feeds)
    environment = {"ONNXOPT_CUDA_COOPERATIVE_LAUNCH": f"{is_cooperative:d}"}
    results = gpu.call(region_jobs.run_at_new_addresses, deployed, feeds, environment=environment)
    np.testing.assert_equal([output for output, _ in results], expected)
    assert_one_graph_launch(results[-1][1])
    if not ON_HARDWARE:
        replayed = [launch for launch in gpu.read_launches() if launch.replayed]
        assert any(launch.cooperative for launch in replayed) == is_cooperative


@emulator_only
def test_shapes_that_are_evicted_stop_building_graphs(gpu_for):
    gpu, model = gpu_for("sm_90"), make_mlp()
    sizes = [(batch, length) for batch in range(1, 15) for length in range(1, 15)]
    feeds = [make_mlp_feed(model, *size) for size in sizes for _ in range(2)]
    deployed, _ = prepare_model(gpu, model, feeds[:1])
    results = gpu.call(region_jobs.run_and_count_calls, deployed, feeds)
    graph_count = sum(calls["cuGraphInstantiateWithFlags"] for _, calls in results)
    assert MAX_REGION_PLAN_COUNT <= graph_count <= MAX_REGION_PLAN_COUNT + 1 < len(sizes)


def check_encoder(feeds):
    with mock.patch("onnxopt.checking.checker.check_variants", lambda *arguments: ()):
        return onnxopt.optimize(ENCODER, device="cuda", inputs=feeds, measure=False).check.passed


@emulator_only
def test_check_covers_direct_launch_creation_and_replay(gpu_for):
    gpu = gpu_for("sm_90")
    assert gpu.apply(check_encoder, make_feeds((2, 5), (1, 7)))
    first_launches = gpu.read_launches()[::ENCODER_KERNEL_COUNT]
    assert [launch.replayed for launch in first_launches] == [0, 0, 1, 1, 1, 1]
