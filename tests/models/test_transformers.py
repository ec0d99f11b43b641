"""Real models, through the command line."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import onnxopt
from onnxopt.custom_ops import emulator
from tests.support.emulation import optimize_on_emulator
from tests.support.models import load_two_layer_model, make_padded_feed


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def optimize_on_cpu(model):
    result = onnxopt.optimize(
        model, device="cpu", measure=False, inputs=make_padded_feed(model), threads=1
    )
    assert {"MatMul", "Gemm", "Softmax", "LayerNormalization", "Attention"}.isdisjoint(
        result.ops_after
    )
    assert {"Conv", "Relu", "LSTM"}.isdisjoint(result.ops_after)
    assert {(o.with_library, o.passed) for o in result.check.outputs} == {
        (True, True),
        (False, True),
    }
    assert result.model.ByteSize() < 1.01 * model.ByteSize()
    return result


def test_minilm_on_cpu(minilm):
    result = optimize_on_cpu(onnx.load(minilm))
    assert Counter(f"{node.op} {node.summary}" for node in result.explanation.fused) == {
        "Norm f32 layer norm of 384, lookup + lookup + position": 1,
        "Linear f32 384 -> 1152, add.column.f32": 6,
        "Attention f32 12 heads of 32, mask of key weights": 6,
        "Linear f32 384 -> 384, add.column.f32, add.tensor.f32": 6,
        "Linear f32 384 -> 1536, add.column.f32, gelu": 6,
        "Linear f32 1536 -> 384, add.column.f32, add.tensor.f32": 6,
        "Norm f32 layer norm of 384, tensor": 12,
    }
    assert [len(region.nodes) for region in result.explanation.regions] == [43]
    assert len(result.model.graph.node) == 1
    onnxopt.testing.assert_equivalent(minilm, result.model, device="cpu")


@pytest.mark.parametrize("name", ["bert_ts", "bert_dynamo_half", "gpt2_ts", "gpt2_dynamo_half"])
def test_two_layer_transformer_on_cpu(name):
    result = optimize_on_cpu(load_two_layer_model(name))
    assert all(op.startswith("ai.onnxopt.") for op in result.ops_after)
    summaries = [node.summary for node in result.explanation.fused if node.op == "Attention"]
    assert [("causal" in s, "mask of keys" in s) for s in summaries] == 2 * [("gpt2" in name, True)]


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_minilm_on_emulator(minilm, arch, tmp_path, monkeypatch):
    assert len(optimize_on_emulator(minilm, arch, tmp_path, monkeypatch)) == 1 + 6 * 7


@pytest.mark.parametrize(
    ("name", "count"), [("bert_dynamo_half", 1 + 2 * 7), ("gpt2_dynamo_half", 3 + 2 * 7)]
)
def test_two_layer_transformer_on_emulator(name, count, tmp_path, monkeypatch):
    onnx.save(load_two_layer_model(name), tmp_path / "in.onnx")
    assert len(optimize_on_emulator(tmp_path / "in.onnx", "sm_90", tmp_path, monkeypatch)) == count


def test_emulator_runs_standard_float16_nodes_on_cpu(tmp_path, monkeypatch):
    onnx.save(load_two_layer_model("bert_dynamo_half"), tmp_path / "in.onnx")
    skip = "--skip", "attention", "--skip", "batched-matmul"
    launches = optimize_on_emulator(tmp_path / "in.onnx", "sm_90", tmp_path, monkeypatch, *skip)
    assert len(launches) == 1 + 2 * 6


CAPTURE_AND_REPLAY_SCRIPT = """
import sys, numpy as np, onnxruntime, onnxopt
model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(onnxopt.library_path(model))
provider = "CUDAExecutionProvider", {"enable_cuda_graph": "1"}
session = onnxruntime.InferenceSession(model, options, [provider])
binding = session.io_binding()
on_device = {n: onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda") for n, x in inputs.items()}
for name, value in on_device.items():
    binding.bind_ortvalue_input(name, value)
output = onnxruntime.OrtValue.ortvalue_from_shape_and_type((5, 6, 768), np.float16, "cuda")
binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
session.run_with_iobinding(binding)
first = output.numpy()
for name, value in on_device.items():
    value.update_inplace(inputs[name][::-1].copy())
session.run_with_iobinding(binding)
np.testing.assert_array_equal(output.numpy(), first[::-1])
"""


def test_whole_model_replays_as_a_cuda_graph(tmp_path, monkeypatch):
    model = load_two_layer_model("bert_dynamo_half")
    onnxopt.optimize(
        model, tmp_path / "out.onnx", device="cpu", measure=False, inputs=make_padded_feed(model)
    )
    np.savez(tmp_path / "inputs.npz", **make_padded_feed(model))
    monkeypatch.setenv(emulator.LOG_VARIABLE, str(tmp_path / "launches"))
    script = [
        sys.executable,
        "-c",
        CAPTURE_AND_REPLAY_SCRIPT,
        tmp_path / "out.onnx",
        tmp_path / "inputs.npz",
    ]
    subprocess.run(script, env=emulator.environment("sm_90"), check=True)
    assert [launch.replayed for launch in emulator.read_launches(tmp_path / "launches")[-15:]] == [
        True
    ] * 15
