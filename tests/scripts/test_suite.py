import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from suite import backends, cases, inputs, layers, padding, publishing, report

from onnxopt.inputs.generation import generate_feeds
from onnxopt.profiling.flops import count_flops
from onnxopt.runtime.model_run import ModelRun
from tests.support.builder import Builder
from tests.support.decoders import make_decoder
from tests.support.models import load_two_layer_model

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


class TestCases:
    def test_case_names_are_unique(self):
        names = [case.name for case in cases.match_cases("*", "cuda")]
        assert len(names) == len(set(names)) == sum(map(len, cases.GROUPS.values()))

    @pytest.mark.parametrize("case", dict.fromkeys(case.make_tiny() for case in cases.LAYER_CASES))
    def test_layer_model_flops_match_case(self, case):
        model = layers.make_layer_model(case, "float32", copy_count=3)
        assert count_flops(model, generate_feeds(model)[0], "cpu") == {"float": 3 * case.flops}

    @pytest.mark.parametrize(("causal", "means"), [(False, [1.5] * 3), (True, [1, 1.5, 1.5])])
    def test_masked_attention_hides_padding_and_later_keys(self, causal, means):
        model = layers.make_masked_attention_model(1, 1, causal)
        zeros, values = np.float32([[0, 0, 0], [1, 2, 9]]).reshape(2, 1, 1, 3, 1)
        arrays = [np.array([[1, 1, 0]]), zeros, zeros, values]
        feed = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
        assert ModelRun(model, feed, "cpu").get_outputs()[0].ravel() == pytest.approx(means)

    def test_batchings_hold_the_same_sequences(self):
        masks = [np.arange(4) < np.array(lengths)[:, None] for lengths in ([4, 1], [2, 4])]
        feeds = [
            {"attention_mask": mask * 1, "ids": mask * (np.arange(8).reshape(2, 4) + 10 * index)}
            for index, mask in enumerate(masks)
        ]
        expected_shapes = {"": [(2, 4)] * 2, "sorted": [(2, 2), (2, 4)]}
        expected_shapes["unpadded"] = [(1, 4), (1, 1), (1, 2), (1, 4)]
        for batching in padding.Batching:
            batches = padding.rebatch_feeds(feeds, batching)
            assert [batch["ids"].shape for batch in batches] == expected_shapes[batching]
            live = padding.gather_live_outputs(batches, [b["ids"][..., None] for b in batches])
            assert live.ravel().tolist() == [4, 10, 11, 0, 1, 2, 3, 14, 15, 16, 17]

    def test_bert_large_is_gpu_only(self):
        assert {case.network for case in cases.match_cases("bert*", "cpu")} == {"bert"}
        assert {case.network for case in cases.match_cases("bert*", "cuda")} == {
            "bert",
            "bert_large",
        }


class TestSuite:
    def run_suite(self, tmp_path, *arguments):
        options = ["--models", tmp_path, "--json", tmp_path / "suite.json", "--seconds=0.001"]
        command = [sys.executable, SCRIPTS / "run_suite.py", *options, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def test_suite_measures_layer_when_model_is_missing(self, tmp_path):
        process = self.run_suite(tmp_path, "minilm-1x32", "linear-512x77x512-gelu")
        assert process.returncode == 1
        model, layer = json.loads((tmp_path / "suite.json").read_text())["cases"]
        assert "scripts/export_models.py minilm_dynamo" in model["failure"]
        assert layer["failure"] is None
        for name in ("onnxruntime", "onnxopt"):
            assert layer["errors"][name] < 1e-5
            timing = layer["timings"][name]
            flops = timing["tflops"] * timing["latency"]["median_ms"] * 1e9
            assert flops == pytest.approx(2 * 512 * 77 * 512)
        assert "| Speedup | onnxruntime | onnxopt |" in process.stdout
        assert "minilm-1x32 FAILED" in process.stdout

    def test_suite_dry_run_checks_outputs_without_timing(self, tmp_path):
        process = self.run_suite(tmp_path, "--rehearse", "--no-memory", "layers")
        assert process.returncode == 0 and "Speedup" not in process.stdout
        suite = json.loads((tmp_path / "suite.json").read_text())
        assert suite["hardware"] is None and len(suite["cases"]) == 4
        assert all(
            case["errors"]["onnxopt"] < 1e-5 and not case["timings"] for case in suite["cases"]
        )

    def test_suite_resumes_and_measures_startup(self, tmp_path):
        b = Builder(17)
        onnx.save(
            b.build_case(b.linear(b.input(2, 8), 8, 8)).model, tmp_path / "lstm_unrolled_ts.onnx"
        )
        for case in "lstm_unrolled-*", "linear-512x77x512-bias":
            assert self.run_suite(tmp_path, "--resume", "--without=*", case).returncode == 0
        model, layer = json.loads((tmp_path / "suite.json").read_text())["cases"]
        assert list(model["timings"]) == list(layer["timings"]) == ["onnxruntime", "onnxopt"]
        assert model["optimizations"]["onnxopt"]["gemm_counts"] == {"float": 1}
        assert all(value["load_ms"] > 0 for value in model["footprints"].values())
        rejected = self.run_suite(tmp_path, "--resume", "--export=ts")
        assert rejected.returncode == 2 and "differs from this run in its export" in rejected.stderr

    def test_suite_compares_every_batching_of_a_padded_case(self, tmp_path):
        onnx.save(load_two_layer_model("bert_dynamo_half"), tmp_path / "bert_dynamo_half.onnx")
        process = self.run_suite(tmp_path, "--rehearse", "--export=dynamo_half", "bert-padded")
        assert process.returncode == 0, process.stderr
        (case,) = json.loads((tmp_path / "suite.json").read_text())["cases"]
        assert {"onnxruntime, unpadded", "onnxopt, sorted"} < case["errors"].keys()
        assert max(case["errors"].values()) < 1e-2 and case["padding_share"] > 0

    def test_suite_measures_and_publishes_decoders_alone(self, tmp_path):
        for stem, style in ("smollm2", "concat"), ("smollm2_genai_fp32", "gqa"):
            onnx.save(make_decoder(style, max_length=300), tmp_path / f"{stem}.onnx")
        process = self.run_suite(tmp_path, "--threads=1", "smollm2-*-128")
        assert process.returncode == 0, process.stderr
        suite = json.loads((tmp_path / "suite.json").read_text())
        for case in suite["cases"]:
            assert list(case["timings"]) == ["onnxruntime", "onnxopt", "genai, onnxruntime"]
            assert max(case["errors"].values()) < 1e-5 and len(case["absent"]) == 2
        decode = suite["cases"][0]
        seconds = decode["timings"]["onnxopt"]["latency"]["median_ms"] / 1e3
        rate = decode["bandwidth_shares"]["onnxopt"] * decode["memory_bandwidth"] * 1e9
        assert rate * seconds == pytest.approx(4 * 32 * (3 * 32 + 100 + 2 * 128))

        page = Path(shutil.copy(SCRIPTS.parent / "docs/reference" / publishing.PAGE, tmp_path))
        before = page.read_text().split("<!-- decoding -->")[0]
        publishing.publish_suite(suite, tmp_path)
        assert page.read_text().startswith(before) and process.stdout in page.read_text()
        assert "| Decode, 128 past tokens |" in process.stdout

    def test_suite_rejects_unknown_case(self, tmp_path):
        process = self.run_suite(tmp_path, "bret-*")
        assert process.returncode == 2 and "no case matches bret-*" in process.stderr


class TestPublishing:
    def make_results(self, **ratios):
        def make_case(name):
            timings = {
                n: {"speedup": x, "latency": {"median_ms": 8 / x}} for n, x in ratios.items()
            }
            empty = {key: {} for key in ("errors", "footprints", "optimizations", "absent")}
            return {"name": name, "failure": None, "timings": timings, **empty}

        setup = {"ran_on": "the CPU", "hardware": {"name": "A CPU"}, "export": "ts", "versions": {}}
        return setup | {"cases": [make_case("bert-1x128"), make_case("resnet50-8")]}

    def test_publish_replaces_old_results(self, tmp_path):
        page = Path(shutil.copy(SCRIPTS.parent / "docs/reference" / publishing.PAGE, tmp_path))
        for ratio in 1.234, 4.321:
            publishing.publish_suite(self.make_results(onnxruntime=1, onnxopt=ratio), tmp_path)
        text = page.read_text()
        assert (
            "| ResNet-50, batch 8 | 8.00 ms | 4.32x |" in text and "| 8.00 ms | 1.23x" not in text
        )
        assert "| Geometric mean |  | 4.32x |" in text and "## Method" in text
        assert ">4.3</text>" in (tmp_path / publishing.CHART).read_text()

    def test_padded_tables_compare_equal_batchings(self):
        ratios = {"onnxruntime, unpadded": 2, "onnxruntime, sorted": 2.5, "onnxopt, sorted": 4}
        results = self.make_results(onnxruntime=1, onnxopt=3, **ratios)
        results["cases"][0] |= {"name": "reranker-padded", "padding_share": 0.7}
        sections = report.format_sections(results)
        assert "| Reranker, 32 passages | 70% | 1.50x | 1.60x |" in sections["padded"]
        assert "Reranker" not in sections["models"]

    def test_gpu_baseline_is_fastest_onnxruntime_configuration(self):
        case = cases.match_cases("resnet50-1", "cuda")[0]
        ratios = {entry.name: 9 for entry in backends.list_backends(case, "cuda", "float16")}
        ratios |= {"onnxruntime": 1, "onnxruntime, CUDA graph": 2}
        ratios |= {"prefer_nhwc": 1.5, "prefer_nhwc, CUDA graph": 3}
        ratios |= {"onnxruntime, NumPy": 0.5, "GEMM auto-tune, CUDA graph": 2.5}
        value = report.compute_speedups(self.make_results(**ratios)["cases"])
        assert value["ResNet-50, batch 8"][report.BEST] == 3

    def test_precision_search_excludes_timed_input(self):
        b = Builder(17, sizes=[{"batch": 1}])
        model = b.build_case(b.op("Relu", b.input("batch", 80, 3000))).model
        (case,) = cases.match_cases("whisper*", "cpu")
        feeds = [
            inputs.make_timed_feed(case, model),
            *inputs.make_search_feeds(case, model),
        ]
        assert len({x.tobytes() for feed in feeds for x in feed.values()}) == len(feeds) == 5
