import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import onnx
import onnx.inliner
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper, parser
from rich.console import Console

import onnxopt
from onnxopt import bench
from onnxopt.bench import benchmark, roofline
from onnxopt.cli.baseline import Baseline
from onnxopt.cli.bench_report import render_bench
from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.schema import Format
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.profiling import timing
from onnxopt.profiling.flops import count_flops, get_compute_type
from onnxopt.profiling.hardware import Hardware, count_physical_cores, describe_cpu, describe_gpu
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime import devices
from onnxopt.runtime.model_run import ModelRun
from tests.support.cases import CASES
from tests.support.linear import make_linear_spec

QUICK_OPTIONS = {"device": "cpu", "seconds": 0.001, "brief": True}


def parse_model(graph, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {graph}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def make_layer():
    return parse_model(
        "g (float[rows, 24] x) => (float[rows, 40] y) { p = MatMul(x, w) y = Relu(p) }", w=(24, 40)
    )


class FakeClock:
    """After a run, a backend's thread pool spins and halves the other backends' speed."""

    def __init__(self, spin_seconds=0.0, slowdown_per_second=0.0):
        self.now = self.cpu_time = self.spinning_until = 0.0
        self.spin_seconds, self.slowdown_per_second = spin_seconds, slowdown_per_second
        self.last_run = None

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu_time

    def sleep(self, seconds):
        self.cpu_time += min(seconds, max(self.spinning_until - self.now, 0))
        self.now += seconds

    def make_backend_run(self, seconds):
        disturbed_until = 0

        def run():
            nonlocal disturbed_until
            if self.last_run is not run:
                disturbed_until = self.spinning_until
            contention_factor = 2 if self.now < disturbed_until else 1
            self.now += seconds * contention_factor * (1 + self.slowdown_per_second * self.now)
            self.last_run, self.spinning_until = run, self.now + self.spin_seconds

        return run


class TestInterleaving:
    def test_timing_waits_for_spinning_thread_pool(self, monkeypatch):
        monkeypatch.setattr(timing, "time", clock := FakeClock(spin_seconds=0.1))
        latencies = timing.time_interleaved(
            [clock.make_backend_run(0.002), clock.make_backend_run(0.001)], 1
        )
        assert [latency.upper_quartile_ms for latency in latencies] == pytest.approx([2, 1])

    def test_timing_spreads_clock_drift_evenly(self, monkeypatch):
        monkeypatch.setattr(timing, "time", clock := FakeClock(slowdown_per_second=0.5))
        first, second = timing.time_interleaved(
            [clock.make_backend_run(0.001) for _ in range(2)], 1
        )
        assert first.median_ms > 1.3
        assert second.median_ms == pytest.approx(first.median_ms, rel=0.03)

    def test_timing_ends_despite_busy_threads_and_slow_runs(self, monkeypatch):
        monkeypatch.setattr(timing, "time", clock := FakeClock(spin_seconds=1e9))
        (latency,) = timing.time_interleaved([clock.make_backend_run(10)], 1)
        assert (latency.runs, latency.median_ms) == (timing.MIN_ROUNDS, pytest.approx(1e4))

    def test_latency_percentiles_and_mean_include_outliers(self):
        latency = timing.Latency.from_seconds([1e-3] * 95 + [11e-3] * 5)
        statistics = latency.median_ms, latency.p90_ms, latency.p99_ms, latency.mean_ms
        assert statistics == pytest.approx((1, 1, 11, 1.5))

    def test_measure_backends_uses_medians(self, monkeypatch):
        monkeypatch.setattr(timing, "time", clock := FakeClock())
        backends = [
            benchmark.Backend("a", clock.make_backend_run(0.004), {"float": 2 * 10**9}),
            benchmark.Backend(
                "b", clock.make_backend_run(0.002), {"float": 10**9, "float16": 10**9}
            ),
            benchmark.Backend("c", clock.make_backend_run(0.008), {"int8": 8 * 10**9}),
            benchmark.Backend("d", clock.make_backend_run(0.001), {}),
        ]
        rows = benchmark.measure_backends(backends, Hardware("", {"float": 2, "float16": 4}), 0.1)
        assert [row.speedup for row in rows] == pytest.approx([1, 2, 0.5, 4])
        assert [row.runs_per_second for row in rows] == pytest.approx([250, 500, 125, 1000])
        assert [row.tflops for row in rows] == pytest.approx([0.5, 1, 1, None])
        assert [row.share_of_peak for row in rows] == pytest.approx([0.25, 0.375, None, None])


class TestCounting:
    @pytest.mark.parametrize(
        ("node", "x", "weights", "multiply_adds"),
        [
            ("MatMul(x, w)", (2, 3, 5), {"w": (5, 7)}, 2 * 3 * 5 * 7),
            ("MatMul(x, w)", (5,), {"w": (4, 5, 7)}, 4 * 5 * 7),
            ("Gemm<transA=1, transB=1>(x, w)", (5, 3), {"w": (7, 5)}, 3 * 5 * 7),
            ("Conv<group=2, strides=[2,2]>(x, w)", (1, 4, 9, 9), {"w": (6, 2, 3, 3)}, 96 * 18),
            ("ConvTranspose(x, w)", (1, 4, 5), {"w": (4, 6, 3)}, 20 * 18),
            ("LSTM<hidden_size=3>(x, w, r)", (5, 2, 7), {"w": (1, 12, 7), "r": (1, 12, 3)}, 1200),
            (
                "Attention(x, k, v)",
                (1, 2, 3, 8),
                {"k": (1, 2, 5, 8), "v": (1, 2, 5, 4)},
                2 * 3 * 5 * (8 + 4),
            ),
        ],
    )
    def test_count_flops_of_standard_ops(self, node, x, weights, multiply_adds):
        graph = parse_model(f"g (float[] x) => (float[] y) {{ y = {node} }}", **weights)
        feed = {"x": np.ones(x, np.float32)}
        assert count_flops(graph, feed, "cpu") == {"float": 2 * multiply_adds}

    def test_count_flops_counts_each_loop_iteration(self):
        loop = parse_model(
            """g (float[3, 3] x, int64 trips) => (float[3, 3] y) {
                y = Loop(trips, , x) <body = body (int64 i, bool go, float[3, 3] a)
                    => (bool again, float[3, 3] b) { again = Identity(go) b = MatMul(a, w) }>
            }""",
            w=(3, 3),
        )
        feed = {"x": np.ones((3, 3), np.float32), "trips": np.array(4)}
        assert count_flops(loop, feed, "cpu") == {"float": 4 * 2 * 27}

    @settings(max_examples=5)
    @given(st.integers(0, 50))
    def test_count_flops_excludes_weight_padding(self, rows):
        fused = onnxopt.optimize(make_layer(), device="cpu", measure=False).model
        assert [node.op_type for node in fused.graph.node] == ["Linear"]
        feed = {"x": np.ones((rows, 24), np.float32)}
        assert sum(count_flops(fused, feed, "cpu").values()) == 2 * rows * 24 * 40

    @pytest.mark.parametrize("name", sorted(CASES))
    def test_count_flops_is_same_after_fusion(self, name):
        case = CASES[name]()
        fused = rewrite_model(case.model).model
        inlined = onnx.inliner.inline_local_functions(fused)
        fused_flops, inlined_flops = (
            count_flops(m, case.feeds[0], "cpu") for m in (fused, inlined)
        )
        assert sum(fused_flops.values()) == sum(inlined_flops.values())


class TestRoofline:
    def test_roofline_uses_tighter_bound(self, monkeypatch):
        monkeypatch.setattr(roofline, "measure_cpu_bandwidth", lambda threads: 1e-6)
        graph = parse_model(
            """g (int64[5] i) => (float[5, 24] y) {
                x = Gather(table, i) p = MatMul(x, w) q = Relu(p) r = MatMul(q, v) y = Relu(r)
            }""",
            table=(1000, 24),
            w=(24, 24),
            v=(24, 24),
        )
        hardware, feed = Hardware("", {"float": 1e-9}), {"i": np.arange(5)}
        nodes = roofline.time_nodes(
            rewrite_model(graph).model, feed, devices.Device(), 1, hardware, 1
        )
        gather, linear = sorted(nodes, key=lambda node: node.name)
        assert (linear.name, linear.count) == ("Linear f32 24 -> 24, relu [5x24]", 2)
        assert (linear.bound, linear.roofline_ms) == ("arithmetic", pytest.approx(4 * 5 * 24 * 24))
        # Only the gathered rows of the table count.
        assert (gather.bound, gather.roofline_ms) == ("memory", pytest.approx(2 * 5 * 24 * 4 + 40))

    def test_peak_depends_on_format(self):
        spec = make_linear_spec(8, 8, "")
        cpu = describe_cpu(1).peak_tflops
        gpu = describe_gpu(Gpu("H100", "sm_90", 132, 1830, (13, 0))).peak_tflops

        def get_relative_peaks(peaks, device):
            formats = (replace(spec, format=each) for each in Format if not each.is_block_format)
            return [peaks[get_compute_type(each, device)] / peaks["float"] for each in formats]

        assert (get_relative_peaks(cpu, "cpu"), get_relative_peaks(gpu, "cuda")) == (
            [1, 2, 4, 1, 4],
            [1, 1, 1, 4, 1],
        )


class TestBaseline:
    def make_result(self, ms, name="a.onnx", hardware="here"):
        row = benchmark.Measurement(
            name, timing.Latency.from_seconds([ms / 1e3] * 2), 1, None, None, 1
        )
        return bench.BenchResult(Hardware(hardware, {}), (benchmark.Comparison("x=1", (row,), ()),))

    @pytest.fixture
    def baseline(self, tmp_path):
        write_json(self.make_result(10), tmp_path / "before.json")
        return Baseline(tmp_path / "before.json", 0.1)

    def test_baseline_reports_only_slowdowns_above_threshold(self, baseline):
        assert (
            baseline.find_slowdowns(self.make_result(5))
            == baseline.find_slowdowns(self.make_result(10.9))
            == []
        )
        (line,) = baseline.find_slowdowns(self.make_result(12))
        assert line.startswith("a.onnx on x=1 is 20% slower")

    def test_baseline_rejects_incomparable_results(self, baseline):
        with pytest.raises(OnnxoptError, match="has no time for b"):
            baseline.find_slowdowns(self.make_result(1, name="b.onnx"))
        with pytest.raises(OnnxoptError, match="measured on here, not there"):
            baseline.find_slowdowns(self.make_result(1, hardware="there"))

    @pytest.mark.parametrize(
        "text", ["", "[]", "{}", '{"hardware": {"name": 1}, "comparisons": 2}']
    )
    def test_baseline_rejects_other_files(self, tmp_path, text):
        (tmp_path / "other.json").write_text(text)
        with pytest.raises(OnnxoptError, match="is not a result of"):
            Baseline(tmp_path / "other.json", 0.1)

    def test_bench_command_writes_reports_before_failing(self, tmp_path):
        name = "$a^$ <b>.onnx"  # must not be parsed as mathtext or markup
        onnx.save(make_layer(), tmp_path / name)
        baseline_row = {"name": name, "latency": {"median_ms": 1e-9}}
        comparisons = [{"inputs": "x=1x24", "measurements": [baseline_row]}]
        hardware = {"name": describe_cpu(1).name}
        (tmp_path / "old.json").write_text(
            json.dumps({"hardware": hardware, "comparisons": comparisons})
        )
        options = "--threads 1 --device cpu --seconds 0.001 --baseline old.json --json new.json"
        command = [
            sys.executable,
            "-m",
            "onnxopt",
            "bench",
            name,
            "--plot=out.svg",
            *options.split(),
        ]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 1 and "slower than its baseline" in process.stderr
        assert all(word in process.stdout for word in ("p99", "Runs/s", "Peak MiB", "Of roofline"))
        (row,) = json.loads((tmp_path / "new.json").read_text())["comparisons"][0]["measurements"]
        assert row["footprint"]["peak_mib"] > 0 and row["footprint"]["load_ms"] > 0
        assert sum(node["flops"] for node in row["nodes"]) == 2 * 24 * 40
        assert ElementTree.parse(tmp_path / "out.svg").getroot().tag.endswith("svg")


class TestPeaks:
    @pytest.mark.parametrize(
        ("gpu", "datasheet_tflops"),
        [
            (Gpu("NVIDIA A100", "sm_80", 108, 1410, (13, 0)), 312),
            (Gpu("NVIDIA H100", "sm_90", 132, 1830, (13, 0)), 989),
            (Gpu("NVIDIA GeForce RTX 4090", "sm_89", 128, 2520, (13, 0)), 165),
        ],
    )
    def test_gpu_peaks_match_datasheets(self, gpu, datasheet_tflops):
        peaks = describe_gpu(gpu).peak_tflops
        assert (peaks["float16"], 2 * peaks["float"]) == pytest.approx(
            (datasheet_tflops,) * 2, rel=0.01
        )

    def test_turing_multiplies_float32_without_tensor_cores(self):
        peaks = describe_gpu(Gpu("Tesla T4", "sm_75", 40, 1590, (13, 0))).peak_tflops
        assert (peaks["float16"], peaks["float"]) == pytest.approx((65, 8.1), rel=0.01)

    def test_unknown_gpu_has_no_peak(self):
        assert (
            describe_gpu(Gpu("New", "sm_150", 1, 1, (15, 0))).get_min_time_ms({"float": 1}) is None
        )

    def test_cpu_peak_is_capped_by_core_count(self, monkeypatch):
        monkeypatch.setattr("onnxopt.profiling.hardware.measure_cpu_peak_gflops", lambda: 1000)
        peaks = [describe_cpu(threads).peak_tflops["float"] for threads in (1, None, 10_000)]
        assert peaks == [1, count_physical_cores(), count_physical_cores()]


class TestBench:
    def test_bench_command_times_each_model_on_each_input(self, tmp_path):
        onnx.save(make_layer(), tmp_path / "[red]a.onnx")
        onnxopt.optimize(make_layer(), tmp_path / "b.onnx", device="cpu", measure=False)
        np.savez(tmp_path / "in.npz", x=np.ones((3, 24)))
        options = "--inputs in.npz --shape x=5x24 --threads 1 --device cpu --seconds 0.001"
        options += " --brief"
        command = [sys.executable, "-m", "onnxopt", "bench", "[red]a.onnx", "b.onnx"]
        stdout = subprocess.check_output(
            [*command, *options.split(), "--json", "out.json"], cwd=tmp_path, text=True
        )
        assert "[red]a.onnx" in stdout and "1 thread\n" in stdout
        comparisons = json.loads((tmp_path / "out.json").read_text())["comparisons"]
        assert [comparison["inputs"] for comparison in comparisons] == ["x=3x24", "x=5x24"]
        for rows, comparison in zip((3, 5), comparisons, strict=True):
            assert [row["name"] for row in comparison["measurements"]] == ["[red]a.onnx", "b.onnx"]
            for row in comparison["measurements"]:
                flops = row["tflops"] * row["latency"]["median_ms"] * 1e9
                assert flops == pytest.approx(2 * rows * 24 * 40)

    def test_bench_converts_inputs_to_each_models_dtypes(self):
        graphs = [
            f"g ({dtype}[2, 3] x) => ({dtype}[2, 3] y) {{ y = Identity(x) }}"
            for dtype in ("float", "float16", "bfloat16")
        ]
        result = bench.bench([parse_model(graph) for graph in graphs], **QUICK_OPTIONS)
        assert [row.tflops for row in result.comparisons[0].measurements] == [None] * 3
        console = Console(width=200, record=True)
        console.print(render_bench(result))
        assert "model 3" in console.export_text()

    def test_model_run_binds_non_contiguous_inputs(self):
        upcast = parse_model("g (bfloat16[2, 3] x) => (float[2, 3] y) { y = Cast<to=1>(x) }")
        x = np.arange(6).reshape(3, 2).astype(ml_dtypes.bfloat16).T
        assert ModelRun(upcast, {"x": x}, "cpu").get_outputs()[0].tolist() == [[0, 2, 4], [1, 3, 5]]

    def test_bench_rejects_emulator(self, monkeypatch):
        emulated = Gpu("onnxopt emulator", "sm_90", 4, 1000, (13, 0))
        monkeypatch.setattr(devices, "get_gpu", lambda index: emulated)
        with pytest.raises(OnnxoptError, match="emulator says nothing about speed"):
            bench.bench([make_layer()])

    @pytest.mark.parametrize(
        ("models", "options", "message"),
        [
            ([], {}, "one or more models"),
            ("a.onnx", {}, "a list of"),
            ([make_layer(), "absent.onnx"], {}, "Cannot read absent.onnx"),
            ([make_layer()], {"seconds": float("nan")}, "positive number"),
            ([make_layer()], {"threads": 0}, "1 or more"),
            ([make_layer()], {"shapes": {"x": (3, 25)}}, "cannot be 3x25"),
            (
                [make_layer(), parse_model("g (float[2] z) => (float[2] y) { y = Relu(z) }")],
                {},
                "does not take the first model's inputs",
            ),
            (
                [
                    parse_model(
                        "g (float[a, b] x) => (float[a, 2] y) { y = MatMul(x, w) }", w=(3, 2)
                    )
                ],
                {},
                "fails on x=1x128.*\nGive valid --inputs",
            ),
        ],
    )
    def test_bench_reports_bad_input_briefly(self, models, options, message, capfd):
        with pytest.raises(OnnxoptError, match=message) as error:
            bench.bench(models, **QUICK_OPTIONS | options)
        assert len(str(error.value).splitlines()) <= 2
        assert not capfd.readouterr().err
