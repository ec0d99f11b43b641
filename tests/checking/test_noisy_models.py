"""Models that are random or amplify rounding pass the check, but only with correct fusions."""

from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.checking import checker
from onnxopt.checking.randomness import has_random_ops
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.progress import ignore_progress
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.devices import Device
from tests.support.builder import Builder
from tests.support.checking import check, inject_wrong_epilogue

RANDOM_OPS = {
    "like": lambda b, h: b.op("Add", h, b.op("RandomNormalLike", h)),
    "shaped": lambda b, h: b.op("Mul", h, b.op("RandomUniform", shape=[24])),
    "bernoulli": lambda b, h: b.op("Mul", h, b.op("Bernoulli", b.op("Softmax", h))),
    "dropout": lambda b, h: b.op("Dropout", h, 0.5, b.const(True, np.bool_)),
}


def make_model_around(add_middle):
    b = Builder(20, sizes=[{"rows": 2}])
    h = b.op("Gelu", b.linear(b.input("rows", 300), 300, 24))
    return b.build_case(b.op("Gelu", b.linear(add_middle(b, h), 24, 24))).model


def add_oscillator(b, h):
    """As a vocoder turns a pitch into a phase."""
    return b.op("Sin", b.op("Mul", b.op("Abs", h), 1e4))


@pytest.mark.parametrize("add_random_op", RANDOM_OPS.values(), ids=RANDOM_OPS)
def test_check_seeds_random_ops_and_compares_each_node(add_random_op):
    model = make_model_around(add_random_op)
    result = onnxopt.optimize(model, device="cpu", measure=False, threads=1)
    assert result.check.error < 1e-5
    assert "draws random numbers" in str(result.check)
    assert f"Each of {len(result.explanation.fused)} fused" in str(result.check)
    assert all(a.name != "seed" for node in result.model.graph.node for a in node.attribute)
    fused, names = inject_wrong_epilogue(model, 1)
    assert check(model, fused).culprit == names[1]


def test_check_fails_on_wrong_graph_with_random_op():
    model = make_model_around(RANDOM_OPS["like"])
    fused = rewrite_model(model).model
    next(n for n in fused.graph.node if n.op_type == "RandomNormalLike").attribute.append(
        helper.make_attribute("scale", 1.01)
    )
    assert not check(model, fused).passed


def test_has_random_ops_ignores_inference_dropout():
    assert not has_random_ops(
        make_model_around(lambda b, h: b.op("Dropout", h, 0.5, b.const(False, np.bool_)))
    )


def test_check_runs_only_single_nodes_of_random_model_on_gpu(monkeypatch):
    devices = []
    monkeypatch.setattr(checker, "find_first_failing_node", lambda *args: devices.append(args[2]))
    monkeypatch.setattr(checker, "check_variants", lambda *args: ())
    gpu = Device(SimpleNamespace(name="gpu", arch="sm_90", is_emulated=False))
    model = make_model_around(RANDOM_OPS["like"])
    result = checker.Checker(model, gpu, None, None, None, 1, ignore_progress).check(
        rewrite_model(model).model
    )
    assert result.passed and devices == ["cuda"]


def test_check_accepts_amplified_rounding_unless_tolerance_is_set():
    model = make_model_around(add_oscillator)
    result = onnxopt.optimize(model, device="cpu", measure=False, threads=1).check
    assert 1e-4 < result.error < 0.1 and result.outputs[0].evidence.error < 1e-5
    assert "judged on the values before Sin" in str(result).splitlines()[0]
    assert "amplifies rounding" in str(result)
    assert not check(model, rewrite_model(model).model, tolerance=1e-4).passed


def test_noise_floor_does_not_hide_slightly_wrong_kernel():
    model = make_model_around(add_oscillator)
    fused = rewrite_model(model).model
    last = fused.graph.node[-1]
    epilogue = next(a for a in last.attribute if a.name == "epilogue")
    epilogue.s = epilogue.s.replace(b"gelu", b"gelu_tanh")
    result = check(model, fused)
    assert (result.passed, result.culprit) == (False, last.name)


def test_noise_floor_does_not_hide_wrong_graph():
    fused = rewrite_model(make_model_around(add_oscillator)).model
    next(node for node in fused.graph.node if node.op_type == "Sin").op_type = "Cos"
    assert not check(make_model_around(add_oscillator), fused).passed


def test_check_passes_chaotic_model_only_with_equal_weights():
    model = make_model_around(lambda b, h: add_oscillator(b, add_oscillator(b, h)))
    fused = rewrite_model(model).model
    result = check(model, fused)
    assert result.passed and result.error > 0.1
    bias = next(tensor for tensor in fused.graph.initializer if tensor.dims == [24])
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * 0.9, bias.name))
    result = check(model, fused)
    assert not result.passed and f"{bias.name!r} differs" in result.diagnosis


def test_check_passes_piper_voice():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    inputs = {"input": [[1, 0, 20, 0, 59, 0, 2]], "input_lengths": [7], "scales": [0.667, 1, 0.8]}
    path = hf_hub_download("rhasspy/piper-voices", voice)
    result = onnxopt.optimize(path, device="cpu", measure=False, inputs=inputs, threads=1)
    assert result.explanation.fused and "draws random numbers" in str(result.check)


def add_logistic_map(b, h):
    """Chaotic, although no single node is unstable."""
    x = b.op("Sigmoid", h)
    for _ in range(40):
        x = b.op("Mul", b.op("Mul", x, b.op("Sub", 1.0, x)), 3.99)
    return x


def test_check_compares_chaotic_model_by_subgraph():
    model = make_model_around(add_logistic_map)
    result = check(model, rewrite_model(model).model)
    assert result.passed and result.error > 0.1 and result.outputs[0].noise > 0.1
    headline = str(result).splitlines()[0]
    assert "judged on each changed subgraph" in headline and "e-07 over" in headline


@pytest.mark.parametrize("add_middle", [add_logistic_map, add_oscillator])
@pytest.mark.parametrize("index", [0, 1])
def test_check_detects_small_error_in_packed_weight_of_chaotic_model(add_middle, index):
    model = make_model_around(add_middle)
    fused = rewrite_model(model).model
    name = list(filter(is_fused, fused.graph.node))[index].input[1]
    weight = next(tensor for tensor in fused.graph.initializer if tensor.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.002, name))
    result = check(model, fused)
    assert not result.passed and "Rounding does not explain it" in result.diagnosis


def test_check_detects_wrong_kernel_in_chaotic_model():
    model = make_model_around(add_logistic_map)
    fused, names = inject_wrong_epilogue(model, 0)
    assert check(model, fused).culprit == names[0]


def test_check_never_accepts_shape_mismatch():
    def make_model(threshold_op):
        b = Builder(17)
        noise = b.op("Sin", b.op("Mul", b.linear(b.input(8, 32), 32, 32), 1e7))
        return b.build_case(b.op("NonZero", b.op(threshold_op, noise, 0.5))).model

    reference, candidate = make_model("Greater"), make_model("Less")
    result = check(reference, candidate)
    assert not result.passed and "shape [2, " in str(result)


def test_check_passes_quantized_minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    ids = np.random.default_rng(0).integers(1000, 29000, (2, 64))
    inputs = {"input_ids": ids, "attention_mask": ids > 0, "token_type_ids": 0 * ids}
    result = onnxopt.optimize(path, device="cpu", measure=False, inputs=inputs, threads=1)
    assert result.explanation.fused and result.check.passed
