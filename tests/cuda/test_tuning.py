"""`tune` and CUDA graph sessions, run in the child process that has the GPU."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import onnxopt
from onnxopt.bench import roofline
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.profiling.hardware import Hardware
from onnxopt.profiling.timing import Latency
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime import sessions as runtime
from onnxopt.runtime.devices import select_device
from onnxopt.tuning import variant_trials
from tests.cuda.harness import ON_HARDWARE
from tests.cuda.tuning_candidates import DEFAULT, FASTER, WRONG, call_with_few_variants
from tests.support.builder import Builder
from tests.support.running import assert_close, open_session
from tests.support.tuning import ScriptedTimer


@pytest.fixture
def gpu(gpu_for):
    return gpu_for("sm_80")


@pytest.fixture
def case():
    b = Builder(17, "float16", sizes=[{"rows": rows} for rows in (7, 2, 7, 2, 3, 7)])
    return b.build_case(b.op("Relu", b.linear(b.input("rows", 64), 64, 32)))


def tune_and_run(model, feeds):
    def make_broken_plan(spec, gpu_spec, name, make_plan=variant_trials.make_candidate_plan):
        plan = make_plan(spec, gpu_spec, name)
        preamble = plan.preamble.replace("return x;", "return x + 1;")
        return replace(plan, preamble=preamble) if name == WRONG else plan

    timer = ScriptedTimer({FASTER: 32, WRONG: 1}, {"fused": 1})
    with mock.patch.object(variant_trials, "make_candidate_plan", make_broken_plan):
        result = onnxopt.tune(model, inputs=feeds[0], stopwatch=timer)
    session = onnxopt.session(rewrite_model(model).model)
    outputs = [session.run(None, feed)[0] for feed in feeds]
    return result, timer.compared, onnxopt.explain(model), outputs


def assert_matches_reference(case, outputs):
    reference = open_session(case.model)
    for feed, actual in zip(case.feeds, outputs, strict=False):
        assert_close(actual, reference.run(None, feed)[0])


def test_tune_selects_fastest_correct_variant_for_later_sessions(gpu, case, tmp_path):
    results = gpu.apply(call_with_few_variants, tmp_path, tune_and_run, case.model, case.feeds[:2])
    result, compared, explanation, outputs = results
    kernel, fusion = result.tunings[0].trials
    assert compared == [[DEFAULT, FASTER], ["fused", "unfused"]]
    assert (kernel.default, kernel.choice, kernel.size) == (DEFAULT, FASTER, "7 rows")
    assert kernel.microseconds == {DEFAULT: 100 / 16, FASTER: 2}  # of each of 16 copies
    assert kernel.wrong[0].startswith(f"{WRONG}: an error of") and not result.passed
    assert fusion.choice == "fused" and explanation.fused[0].tuning == "tuned"
    assert_matches_reference(case, outputs)
    if not ON_HARDWARE:
        launched = [launch.kernel.removeprefix("onnxopt_linear_") for launch in gpu.read_launches()]
        assert set(launched) >= {DEFAULT, FASTER, WRONG} and launched[-2:] == [FASTER, DEFAULT]


@pytest.mark.skipif(ON_HARDWARE, reason="a GPU is timed")
def test_tune_rejects_emulator(gpu, case):
    with pytest.raises(OnnxoptError, match="emulator says nothing about speed"):
        gpu.apply(onnxopt.tune, case.model)


def time_nodes(model, feed):
    def mock_time_interleaved(runs, seconds):
        runs[0]()
        return [Latency.from_seconds([1e-3, 1e-3])]

    with mock.patch.object(roofline, "time_interleaved", mock_time_interleaved):
        hardware = Hardware("", {"float16": 1e-6})
        return roofline.time_nodes(model, feed, select_device(), None, hardware, 1)


def test_time_nodes_reports_time_per_copy(gpu, case, tmp_path):
    model = rewrite_model(case.model).model
    (node,) = gpu.apply(call_with_few_variants, tmp_path, time_nodes, model, case.feeds[0])
    assert (node.ms, node.flops, node.bound) == (
        pytest.approx(1 / 16),
        2 * 7 * 64 * 32,
        "arithmetic",
    )


def run_with_graphs(model, feeds, threads, max_graphs):
    session = onnxopt.session(model, cuda_graph=True, max_graphs=max_graphs)
    names = [output.name for output in session.get_outputs()]

    def run_feed(feed):
        return session.run(names, {name: np.asfortranarray(x) for name, x in feed.items()})[0]

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(threads or 1) as pool:
        warnings.simplefilter("always")
        outputs = list((pool.map if threads else map)(run_feed, feeds))
    return [*outputs, run_feed(feeds[0])], session.graph_count, [str(w.message) for w in caught]


def test_graph_session_captures_each_shape_once_up_to_max_graphs(gpu, case, tmp_path):
    model, job = (
        rewrite_model(case.model).model,
        (call_with_few_variants, tmp_path, run_with_graphs),
    )
    outputs, graph_count, messages = gpu.apply(*job, model, case.feeds, 0, 2)
    assert_matches_reference(case, outputs)
    assert graph_count == 2 and len(messages) == 1 and "has 2 CUDA graphs" in messages[0]
    if not ON_HARDWARE:
        # Two shapes warm up and are captured. Then come two replays, a third shape, and two more.
        replayed = [launch.replayed for launch in gpu.read_launches()]
        assert replayed[-6:] == [True, True, True, False, True, True]


def test_graph_session_is_thread_safe(gpu, case, tmp_path):
    case.feeds *= 4
    job = call_with_few_variants, tmp_path, run_with_graphs
    outputs, graph_count, messages = gpu.apply(
        *job, rewrite_model(case.model).model, case.feeds, 4, 8
    )
    assert_matches_reference(case, outputs)
    assert graph_count == 3 and not messages and np.array_equal(outputs[0], outputs[-1])


def run_without_host_nodes(*arguments):
    """A Reshape only copies, so the emulator can run it too."""
    with mock.patch.object(runtime, "_assign_standard_nodes_to_host", lambda model: model):
        return run_with_graphs(*arguments)


def test_graph_session_captures_graph_per_host_input_value(gpu):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        main (bfloat16[6] x, int64[2] sizes) => (bfloat16[a, b] y) { y = Reshape(x, sizes) }""")
    feeds = [
        {"x": np.arange(start, start + 6).astype(ml_dtypes.bfloat16), "sizes": np.array(sizes)}
        for start, sizes in enumerate([(2, 3), (3, 2), (2, 3)])
    ]
    outputs, graph_count, _ = gpu.apply(run_without_host_nodes, model, feeds, 0, 8)
    assert graph_count == 2
    for feed, output in zip(feeds, outputs, strict=False):
        assert output.tolist() == feed["x"].reshape(feed["sizes"]).tolist()


def run_after_invalid_calls(model, feed):
    session = onnxopt.session(model, cuda_graph=True, max_graphs=1)
    ((name, x),) = feed.items()
    invalid_feeds = [
        {},
        {name: x[:, 1:]},
        {name: x.astype(np.float32)},
        {name: x.tolist()},
        {"z": x},
    ]
    errors = []
    for names, call_feed in [(["z"], feed), *((None, call_feed) for call_feed in invalid_feeds)]:
        try:
            session.run(names, call_feed)
        except Exception as error:
            errors.append(str(error))
    return errors, session.run(None, feed), session.graph_count


def test_graph_session_survives_invalid_inputs(gpu, case, tmp_path):
    job = call_with_few_variants, tmp_path, run_after_invalid_calls
    errors, outputs, graph_count = gpu.apply(*job, rewrite_model(case.model).model, case.feeds[0])
    assert len(errors) == 6 and graph_count == 1
    assert_matches_reference(case, outputs)


def test_graph_session_outlives_main_thread_and_stops_worker_when_deleted(case, tmp_path):
    onnx.save(case.model, tmp_path / "model.onnx")
    script = """if True:
        import threading, numpy, onnxopt
        from onnxopt.runtime.graph_session import GraphSession

        def serve():
            session = GraphSession(onnxopt.session("model.onnx", device="cpu"), 1)
            (worker,) = (thread for thread in threading.enumerate() if thread.daemon)
            threading.main_thread().join()
            (y,) = session.run(None, {session.get_inputs()[0].name: numpy.ones((3, 64), "f2")})
            del session
            worker.join(60)
            print(y.shape, worker.is_alive())

        onnxopt.session
        threading.Thread(target=serve).start()
    """
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert stdout == "(3, 32) False\n"


def test_graph_session_requires_gpu(case):
    with pytest.raises(OnnxoptError, match="cuda_graph needs a GPU"):
        onnxopt.session(case.model, device="cpu", cuda_graph=True)
