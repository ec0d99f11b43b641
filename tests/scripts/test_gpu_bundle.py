import contextlib
import csv
import ctypes
import json
import shutil
import struct
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import fit_cost_model
import numpy as np
import onnx
import psutil
import pytest
from bundle import host, layout, parts, publishing, runner, skeletons, slim_onnxruntime
from bundle.parts import RESULT, Part, Stage, plan_stages
from hypothesis import given
from hypothesis import strategies as st
from measurements import gemm_sweep
from suite import backends, cases
from suite.timing_lock import TimingLock

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.planning.cost_model import DEFAULT_PARAMETERS
from onnxopt.custom_ops.cuda.planning.gemm_variants import INT8_VARIANTS, VARIANTS
from onnxopt.custom_ops.support.errors import OnnxoptError
from tests.support.builder import Builder


def make_python_command(code, *arguments):
    return (sys.executable, "-c", code, *arguments)


class TestPlan:
    def get_parts(self, is_dry_run=False):
        return [part for stage in plan_stages(is_dry_run) for part in stage.parts]

    def test_plan_fills_each_model_before_a_part_reads_it(self):
        filled = set()
        for stage in plan_stages(False):
            for part in stage.parts:
                export = "dynamo" if "--export=dynamo" in part.commands[-1] else "dynamo_half"
                used_cases = (case for case in cases.MODEL_CASES if case.name in part.commands[-1])
                filled_by_part = {
                    Path(c[-1]).stem for c in part.commands if "bundle.skeletons" in c
                }
                assert {
                    cases.get_export_name(case, export) for case in used_cases
                } <= filled | filled_by_part
            commands = (command for part in stage.parts for command in part.commands)
            filled |= {Path(c[-1]).stem for c in commands if "bundle.skeletons" in c}
        assert filled == {*parts.EXPORT_NAMES, *parts.DECODER_EXPORT_NAMES}

    def test_plan_times_every_case(self):
        groups = "float16-", "deployed-", "decoding-", "layer-"
        timed = (p for p in self.get_parts() if p.name.startswith(groups))
        expected = [case.name for case in cases.match_cases("*", "cuda")]
        assert sorted(part.commands[0][-1] for part in timed) == sorted(expected)

    def test_plan_fits_in_ten_minutes_and_starts_with_tests_and_two_models(self):
        stages = plan_stages(False)
        assert sum(stage.seconds for stage in stages) <= 10 * 60 - 30
        assert sum(stage.seconds for stage in stages[:2]) <= 2 * 60
        first_names = {part.name for stage in stages[:2] for part in stage.parts}
        assert first_names >= {"kernel-tests", "first-bert-1x128", "first-resnet50-1"}

    def test_deployed_pattern_selects_cases_with_their_preparations(self):
        stages = host.select_parts(plan_stages(False), ["*deployed-*"])
        names = {part.name for stage in stages for part in stage.parts}
        assert names == {f"deployed-{case.name}" for case in cases.DEPLOYED_CASES} | {
            f"prepare-deployed-{cases.get_export_name(case, 'dynamo_half')}"
            for case in cases.DEPLOYED_CASES
        }

    def test_dry_run_has_every_group_of_parts_under_unique_names(self):
        full_names, dry_run_names = (
            [part.name for part in self.get_parts(is_dry)] for is_dry in (False, True)
        )
        assert len(set(full_names)) == len(full_names) and set(dry_run_names) <= set(full_names)
        assert {name.split("-")[0] for name in full_names} == {
            name.split("-")[0] for name in dry_run_names
        }


def test_skeleton_keeps_graph_masks_and_weight_statistics(tmp_path):
    b, rng = Builder(17), np.random.default_rng(0)
    model = b.build_case(b.op("Relu", b.input(2))).model
    arrays = {
        "weight": rng.normal(1, 0.1, (300, 300)).astype(np.float16),
        "variance": rng.exponential(1, 4096).astype(np.float32),
        "mask": np.tril(np.ones((32, 32), np.float32)),
        "quantized": rng.integers(0, 256, 9000).astype(np.uint8),
        "indices": np.arange(100),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    source, skeleton, output = (tmp_path / name for name in ("in.onnx", "skeleton", "out.onnx"))
    onnx.save(model, source)
    skeletons.strip_weights(source, skeleton)
    skeletons.fill_weights(skeleton, output)

    assert skeleton.stat().st_size < 2000
    graph = onnx.load(output).graph
    filled = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert graph.node == model.graph.node
    assert filled["weight"].dtype == np.float16 and filled["weight"].shape == (300, 300)
    weight = filled["weight"].astype(np.float64)
    assert (weight.mean(), weight.std()) == pytest.approx((1, 0.1), rel=0.02)
    assert filled["variance"].min() > 0
    assert filled["quantized"].mean() == pytest.approx(128, rel=0.03)
    for name in "mask", "indices":
        np.testing.assert_array_equal(filled[name], arrays[name])


def test_timing_lock_waits_for_a_process_that_is_loading(tmp_path):
    loading, timing = TimingLock(tmp_path / "lock"), TimingLock(tmp_path / "lock")
    thread = threading.Thread(target=timing.acquire_exclusive)
    thread.start()
    thread.join(0.1)
    assert thread.is_alive()
    del loading
    thread.join()


def test_timing_lock_times_out(tmp_path):
    hung_lock, timing = TimingLock(tmp_path / "lock"), TimingLock(tmp_path / "lock")
    assert not timing.acquire_exclusive(timeout=0)
    del timing
    assert hung_lock.acquire_exclusive(timeout=0)


def test_gemm_sweep_runs_every_variant_on_the_emulator(tmp_path):
    environment = emulator.environment("sm_90") | {
        "PYTHONPATH": str(layout.CHECKOUT / "scripts"),
        emulator.LOG_VARIABLE: str(tmp_path / "log"),
    }
    command = [sys.executable, "-m", "measurements.gemm_sweep", "--json", "sweep.json"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    expected = {name for name, variant in VARIANTS.items() if not variant.is_3xtf32}
    expected -= {variant.name for variant in INT8_VARIANTS}
    assert {(row[-2], row[-1]) for row in rows} == {(name, None) for name in expected}
    launched = {launch.kernel for launch in emulator.read_launches(tmp_path / "log")}
    assert launched == {f"onnxopt_linear_{name}" for name in expected}


def test_gemm_sweep_rejects_outdated_argument_layout(monkeypatch):
    fields = list(gemm_sweep._GemmArguments._fields_)
    fields[2:4] = fields[3], fields[2]
    outdated = type("Outdated", (ctypes.Structure,), {"_fields_": fields})
    monkeypatch.setattr(gemm_sweep, "_GemmArguments", outdated)
    monkeypatch.setattr(gemm_sweep, "MMA_VARIANTS", gemm_sweep.MMA_VARIANTS[:1])
    monkeypatch.setattr(gemm_sweep, "list_candidates", lambda spec, gpu: [])
    with pytest.raises(OnnxoptError, match=r"expects offsetof\(GemmArguments, weight\) = 256"):
        gemm_sweep.compile_variants(gemm_sweep.SHAPES[:1], gemm_sweep.get_gpu_spec("sm_80"))


def test_only_replay_backends_launch_graphs_on_the_emulator(tmp_path):
    b = Builder(17, "float16")
    x = b.input(2, 8)
    for _ in range(4):
        x = b.op("Relu", b.linear(x, 8, 8))
    onnx.save(b.build_case(x).model, tmp_path / "lstm_unrolled_ts_half.onnx")
    environment = emulator.environment("sm_80") | {
        emulator.LOG_VARIABLE: str(tmp_path / "log"),
        "ONNXOPT_CUDA_VARIANT": "mma_64x64",
    }
    options = ["--device=cuda", "--rehearse", "--models=.", "--optimized=.", "--json=suite.json"]
    command = [sys.executable, layout.CHECKOUT / "scripts/run_suite.py", *options]
    command += ["--without=*graph", "--without=onnxruntime,*", "lstm_unrolled-*"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    (case,) = json.loads((tmp_path / "suite.json").read_text())["cases"]
    names = ["onnxopt", "onnxopt, NumPy", "onnxopt, no replay", "onnxopt, no replay, NumPy"]
    assert list(case["errors"])[1:] == names and list(case["optimizations"]) == ["onnxopt"]
    # Each backend runs twice. Three kernels of a run prefetch, and only inside a region.
    launches = [each for each in emulator.read_launches(tmp_path / "log") if each.prefetched_bytes]
    second_runs = launches[-3 * 2 * len(names) + 3 :: 3 * 2]
    assert [launch.replayed for launch in second_runs] == [True, True, False, False]


def test_fit_parameters_recovers_sweep_parameters():
    actual = replace(DEFAULT_PARAMETERS, launch_cycles=4000, load_rate=30)
    names = dict.fromkeys(["wgmma_64x32", "wgmma_64x64_split2", "wgmma_128x128_cooperative"], 0)
    problems = {(shape, rows): names for shape in gemm_sweep.SHAPES[:8] for rows in (1, 128, 2048)}
    sweep = fit_cost_model.estimate_sweep(problems, actual)
    assert max(map(abs, fit_cost_model.compute_log_errors(sweep, DEFAULT_PARAMETERS))) > 0.2
    fitted = fit_cost_model.fit_parameters(sweep, DEFAULT_PARAMETERS)
    assert max(map(abs, fit_cost_model.compute_log_errors(sweep, fitted))) < 0.02


class TestPublishing:
    def write_results(self, directory, ran_on):
        case = cases.match_cases("bert-1x128", "cuda")[0]
        milliseconds = {e.name: 9 for e in backends.list_backends(case, "cuda", "float16")} | {
            "onnxruntime, NumPy": 8,
            "onnxopt, NumPy": 4,
            "onnxruntime": 6,
            "onnxopt": 2,
            "onnxopt, no replay": 3,
            "onnxopt, no replay, NumPy": 7,
            "transformer optimizer, CUDA graph": 5,
            "onnxopt, CUDA graph": 1,
            "torch.compile, CUDA graph": 0.5,
        }
        timings = {name: {"latency": {"median_ms": ms}} for name, ms in milliseconds.items()}
        without_graph = {name: timing for name, timing in timings.items() if "graph" not in name}
        rows = [[8, 16, "bias", 128, *pair] for pair in (("a", 4), ("b", 2), ("cublas", 3))]
        ends = {"onnxopt_linear_a": 3, "onnxopt_norm_warp": 4, "onnxopt_linear_b": 9, "Copy": 11}
        decode = {
            "name": "smollm2-decode-128",
            "timings": {"onnxopt": {"latency": {"median_ms": 4}, "speedup": 3}},
            "errors": {},
            "memory_bandwidth": None,
        }
        results = {
            "float16-bert-1x128": {"cases": [{"name": case.name, "timings": timings}]},
            "float16-vit-1": None,
            "deployed-yolo-1": {"cases": [{"name": "yolo-1", "timings": without_graph}]},
            "decoding-smollm2-decode-128": {"cases": [decode]},
            "float16-gpt2-1x128": {"cases": [{"name": "gpt2-1x128", "timings": without_graph}]},
            "gemm-sweep": {"columns": gemm_sweep.COLUMNS, "rows": rows},
            "timeline": {case.name: [{"name": n, "end_us": end} for n, end in ends.items()]},
        }
        content = {"ran_on": ran_on, "parts": {n: {"result": r} for n, r in results.items()}}
        (directory / "results.json").write_text(json.dumps(content))

    def test_publish_replaces_the_tables_of_the_parts_that_ran(self, tmp_path):
        for directory in "docs/reference", "scripts/measurements", "custom_ops", "tuned":
            (tmp_path / directory).mkdir(parents=True)
        page = Path(shutil.copy(layout.CHECKOUT / publishing.PAGE, tmp_path / publishing.PAGE))
        page.write_text(page.read_text().replace("<!-- layers -->\n", "<!-- layers -->\nkept\n"))
        (tmp_path / "tuned/gpu.jsonl").write_text("records")
        self.write_results(tmp_path, "gpu")
        publishing.publish_results(tmp_path, tmp_path)

        text = page.read_text()
        assert "| 8.00 / 4.00 = 2.00x | 6.00 / 2.00 = 3.00x | 5.00 / 1.00 = 5.00x |" in text
        assert "| distilgpt2, 1x128 | 8.00 / 4.00 = 2.00x | 6.00 / 2.00 = 3.00x |  |" in text
        assert "| 7.00 / 4.00 = 1.75x | 3.00 / 2.00 = 1.50x | 1.00 / 2.00 = 0.50x |" in text
        assert "| YOLO, batch 1 | 8.00 / 4.00 = 2.00x |" in text.split("<!-- deployed -->")[1]
        assert "| 8 x 16, bias | 2.00 (1.50x) |" in text
        assert "| bert-1x128 | 8 (2) | 1 (1) | 2 (1) |" in text
        assert "| Decode, 128 past tokens | 250 (3.00x) |" in text
        assert "\nkept\n" in text
        with (tmp_path / gemm_sweep.SWEEP_FILE).open() as file:
            assert [row["variant"] for row in csv.DictReader(file)] == ["a", "b", "cublas"]
        assert (tmp_path / "custom_ops/tuned/gpu.jsonl").read_text() == "records"

    def test_publish_rejects_dry_run(self, tmp_path):
        self.write_results(tmp_path, "emulator")
        with pytest.raises(OnnxoptError, match="dry run"):
            publishing.publish_results(tmp_path, tmp_path)


class TestHost:
    def run_stages(self, tmp_path, *stages):
        host.run_stages(stages, tmp_path, {}, tmp_path / "out", is_dry_run=False)
        return json.loads((tmp_path / "out/results.json").read_text())["parts"]

    def test_run_stages_continues_after_failures(self, tmp_path):
        write_result = make_python_command(
            "import sys; open(sys.argv[1], 'w').write('[1]')", RESULT
        )
        failures = (
            Part("fails", (make_python_command("exit('wrong answer')"), write_result)),
            Part("crashes", (make_python_command("import os; os.kill(os.getpid(), 9)"),)),
            Part("absent", ((str(tmp_path / "no-such-tool"),),)),
            Part("skipped", (write_result,), "needs a GPU"),
        )
        parts = self.run_stages(
            tmp_path, Stage(60, failures), Stage(60, (Part("ok", (write_result,)),))
        )
        assert {name: (part["status"], part["result"]) for name, part in parts.items()} == {
            "fails": ("failed", None),
            "crashes": ("failed", None),
            "absent": ("failed", None),
            "skipped": ("skipped", None),
            "ok": ("passed", [1]),
        }
        assert parts["crashes"]["last_line"] == "Ended by signal 9"
        assert "wrong answer" in (tmp_path / "out/logs.txt").read_text()

    def test_run_stages_kills_hung_part_and_children(self, tmp_path):
        hang = ("/bin/sh", "-c", "/bin/sleep 600 & echo $!; wait")
        part = self.run_stages(tmp_path, Stage(1, (Part("hangs", (hang,)),)))["hangs"]
        assert part["status"] == "timed out"
        with contextlib.suppress(psutil.NoSuchProcess):
            child = psutil.Process(int(part["last_line"]))
            for _ in range(500):
                if child.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.01)
            assert child.status() == psutil.STATUS_ZOMBIE

    def test_run_stages_keeps_output_of_timed_out_part(self, tmp_path):
        code = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: print('report')"
        part = self.run_stages(tmp_path, Stage(2, (Part("slow", (make_python_command(code),)),)))[
            "slow"
        ]
        assert (part["status"], part["last_line"]) == ("timed out", "report")

    def test_stage_without_limit_runs_only_in_unused_time(self, tmp_path):
        first, second = (Stage(0, (Part(name, (("/bin/true",),)),)) for name in ("first", "second"))
        parts = self.run_stages(tmp_path, first, Stage(60, ()), second)
        assert [part["status"] for part in parts.values()] == ["skipped", "passed"]

    def test_run_stages_keeps_results_on_interrupt(self, tmp_path, monkeypatch):
        monkeypatch.setattr(runner, "interrupted", interrupted := threading.Event())
        interrupted.set()
        parts = self.run_stages(tmp_path, Stage(600, (Part("long", (("/bin/sleep", "600"),)),)))
        assert parts["long"]["status"] == "interrupted"

    def test_find_bundle_problem_reports_missing_or_stale_bundle(self, tmp_path, monkeypatch):
        monkeypatch.setattr(host, "BUNDLE", tmp_path)
        monkeypatch.setattr(host, "HOST_PYTHON", "{}.{}".format(*sys.version_info))
        assert "There is no bundle" in host.find_bundle_problem()
        (tmp_path / layout.SOURCE_DIGEST).write_text("of other sources")
        assert "have changed" in host.find_bundle_problem()
        (tmp_path / layout.SOURCE_DIGEST).write_text(layout.hash_sources())
        assert host.find_bundle_problem() is None

    def test_hash_sources_ignores_bytecode(self, tmp_path):
        (tmp_path / "custom_ops/__pycache__").mkdir(parents=True)
        (tmp_path / "custom_ops/kernel.cuh").write_text("old")
        before = layout.hash_sources(tmp_path)
        (tmp_path / "custom_ops/__pycache__/a.pyc").touch()
        assert layout.hash_sources(tmp_path) == before
        (tmp_path / "custom_ops/kernel.cuh").write_text("new")
        assert layout.hash_sources(tmp_path) != before


def make_fatbin(architectures, padded_to=None):
    """Each image has 32 bytes of header, then its architecture's number as 8 bytes of code."""
    images = b"".join(struct.pack("<4xIQ12xIQ", 32, 8, arch, arch) for arch in architectures)
    header = struct.pack("<IHHQ", slim_onnxruntime.FATBIN_MAGIC, 1, 16, len(images))
    return header + images.ljust(40 * len(padded_to or architectures), b"\0") + bytes(8)


@given(st.lists(st.lists(st.sampled_from([75, 80, 90, 120]), min_size=1)))
def test_slimming_keeps_hopper_offsets_and_fatbins_without_hopper_code(fatbins):
    outside_section = make_fatbin([80, 90])
    section = b"".join(map(make_fatbin, fatbins))
    library = bytearray(outside_section + section + outside_section)
    span = range(len(outside_section), len(outside_section) + len(section))
    slim_onnxruntime.blank_other_architectures(library, span, lambda fatbin: False)
    slim = b"".join(
        make_fatbin([90] * architectures.count(90) or architectures, padded_to=architectures)
        for architectures in fatbins
    )
    assert library == outside_section + slim + outside_section


def test_slimming_blanks_unused_hopper_code():
    library = bytearray(make_fatbin([80, 90]))
    slim_onnxruntime.blank_other_architectures(library, range(len(library)), lambda fatbin: True)
    assert library == make_fatbin([75], padded_to=[80, 90])[:48].ljust(len(library), b"\0")
