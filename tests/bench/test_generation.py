import json

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.bench.generation import GenerationRun
from tests.support.decoders import make_decoder
from tests.support.models import make_mlp_case


@pytest.mark.parametrize("style", ["concat", "gqa"])
def test_decode_steps_restart_from_the_prompt(style):
    decoder = onnxopt.Decoder(make_decoder(style), device="cpu", threads=1)
    run = GenerationRun(decoder, np.array([4, 5, 6]), step_count=3)
    run.prefill()
    tokens = [run.decode().argmax() for _ in range(60)]  # more than the context holds
    assert tokens == decoder.generate([4, 5, 6, 4], max_new_tokens=3) * 20


def test_bench_reports_token_rates(run_cli, tmp_path):
    for style in "concat", "gqa":
        onnx.save(make_decoder(style), tmp_path / f"{style}.onnx")
    command = "bench", "concat.onnx", "gqa.onnx", "--device=cpu", "--threads=1", "--seconds=0.001"
    command += "--prompt-length=10", "--new-tokens=4"
    status, stdout, _ = run_cli(*command, "--json=result.json", "--plot=plot.svg")
    assert status == 0 and "Decode tokens/s" in stdout and (tmp_path / "plot.svg").exists()
    result = json.loads((tmp_path / "result.json").read_text())
    generation = result["generation"]
    assert (generation["prompt_length"], generation["new_token_count"]) == (10, 4)
    assert [row["shares_cache"] for row in generation["measurements"]] == [False, True]
    for row in generation["measurements"]:
        for rate, token_count in (row["prefill"], 10), (row["decode"], 1):
            seconds = rate["latency"]["median_ms"] / 1e3
            assert rate["tokens_per_second"] * seconds == pytest.approx(token_count)
            rate["latency"]["median_ms"] = 1e9

    row["decode"]["latency"]["median_ms"] = 1e-9
    (tmp_path / "baseline.json").write_text(json.dumps(result))
    status, _, stderr = run_cli(*command, "--baseline=baseline.json")
    assert status == 1 and stderr.startswith("onnxopt: gqa.onnx on the decode of 10 + 4 tokens is")


def test_default_sizes_fit_the_context_and_keep_the_latency_table():
    options = {"device": "cpu", "threads": 1, "seconds": 0.001, "brief": True}
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (1, 8))
    result = onnxopt.bench.bench([make_decoder()], shapes=shapes, **options)
    assert (result.generation.prompt_length, result.generation.new_token_count) == (20, 20)
    assert len(result.comparisons) == 1


def test_failed_generation_leaves_a_note_beside_the_latency_table():
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (1, 8))
    model = make_decoder(has_positions=False)  # the default prompt exceeds its table
    result = onnxopt.bench.bench([model], shapes=shapes, device="cpu", seconds=0.001, brief=True)
    assert result.generation is None and "no token rates" in result.comparisons[0].notes[0]


def test_generation_options_need_a_decoder_and_must_fit_it():
    for model, options, message in (
        (make_mlp_case().model, {"new_tokens": 4}, "is not a decoder"),
        (make_decoder(), {"prompt_length": 0}, "prompt_length=0 is invalid"),
        (make_decoder(), {"prompt_length": 40}, "exceed the 40 positions"),
    ):
        with pytest.raises(onnxopt.OnnxoptError, match=message):
            onnxopt.bench.bench([model], device="cpu", **options)
