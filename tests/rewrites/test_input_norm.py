"""`norm-linear`: norms and residuals move into the Linears of a decoder."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt.custom_ops.schema import Linear
from onnxopt.rewrites.fusions.norm import input_norm
from tests.support.builder import Builder
from tests.support.linear import compute_relative_error
from tests.support.running import (
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)

N = 48


@pytest.fixture
def as_decoder(monkeypatch):
    monkeypatch.setattr(input_norm, "_has_cache", lambda graph: True)


def make_builder(dtype=np.float32):
    return Builder(23, dtype, sizes=[{"S": 40}, {"S": 1}, {"S": 7}])


def add_rms_norm(b, x):
    return b.op("RMSNormalization", x, b.param(N, std=0.3, mean=1.0), epsilon=0.01)


def add_layer_norm(b, x):
    return b.op("LayerNormalization", x, *b.norm_params(N), epsilon=0.01)


def add_gated_mlp(b, x):
    gate, up = (b.op("MatMul", x, b.weight(N, 64)) for _ in range(2))
    hidden = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
    return b.op("MatMul", hidden, b.weight(64, N))


def make_stack_case(add_norm=add_rms_norm, std=1.0):
    b = make_builder()
    x = b.input(2, "S", N, std=std)
    for _ in range(2):
        x = b.op("Add", x, add_gated_mlp(b, add_norm(b, x)))
    return b.build_case(b.linear(add_norm(b, x), N, 33))


def list_input_norms(model):
    return [spec.input_norm for spec in list_specs(model) if isinstance(spec, Linear)]


@pytest.mark.usefixtures("as_decoder")
@pytest.mark.parametrize(
    ("add_norm", "kind"),
    [(add_rms_norm, "rms"), (add_layer_norm, "layer"), (Builder.normalize, "layer")],
)
def test_norm_linear_fuses_every_norm_of_a_stack(add_norm, kind):
    result = rewrite_and_verify(make_stack_case(add_norm))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["Linear"] * 5, [])
    assert list_input_norms(result.model) == [kind, "none", kind, "none", kind]


def test_norm_linear_leaves_a_graph_without_a_cache():
    assert list_fused_ops(rewrite_and_verify(make_stack_case())).count("Norm") == 3


@pytest.mark.usefixtures("as_decoder")
def test_norm_linear_keeps_a_float32_residual_beside_float16_weights():
    b = make_builder(np.float16)

    def add_norm(x):
        variance = b.mean(b.op("Pow", x, b.const(2, np.float32)), -1)
        rms = b.op("Sqrt", b.op("Add", variance, b.const(0.01, np.float32)))
        downcast = b.op("Cast", b.op("Div", x, rms), to=TensorProto.FLOAT16)
        return b.op("Mul", b.param(N, std=0.3, mean=1.0), downcast)

    values = (b.random(2, length, N).astype(np.float32) for length in (40, 1, 7))
    x = b.input_with_values((2, "S", N), *values)
    for _ in range(2):
        x = b.op("Add", x, b.op("Cast", add_gated_mlp(b, add_norm(x)), to=TensorProto.FLOAT))
    result = rewrite_and_verify(b.build_case(b.op("MatMul", add_norm(x), b.weight(N, 33))))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["Linear"] * 5, [])
    assert list_epilogues(result)[1::2] == ["add.tensor"] * 2
    types = [(spec.input_type, spec.output_type) for spec in list_specs(result.model)]
    assert types == [("f32", "f16"), ("f16", "f32")] * 2 + [("f32", "f16")]


@pytest.mark.usefixtures("as_decoder")
def test_norm_linear_takes_the_sum_that_a_norm_outputs():
    result = rewrite_and_verify(make_stack_case(), skip=["epilogue"])
    assert "Norm" in list_fused_ops(result)  # the gate is not fused, so norms have two consumers
    assert list_epilogues(result).count("add.tensor") == 2
    assert list_input_norms(result.model)[-1] == "rms"


LOOKALIKES = {
    "second_linear": lambda b, x: [
        b.op("MatMul", normalized := add_rms_norm(b, x), b.weight(N, 8)),
        b.op("Relu", b.op("MatMul", normalized, b.weight(N, 8))),
    ],
    "graph_output": lambda b, x: [normalized := add_rms_norm(b, x), b.linear(normalized, N, 8)],
    "residual_operand": lambda b, x: [
        b.op("Add", normalized := add_layer_norm(b, x), b.linear(normalized, N, N))
    ],
    "two_terms": lambda b, x: [b.linear(add_rms_norm(b, b.op("Add", x, b.op("Abs", x))), N, 8)],
    "rms_with_bias": lambda b, x: [b.linear(b.op("Add", add_rms_norm(b, x), b.param(N)), N, 8)],
    "softmax": lambda b, x: [b.linear(b.op("Softmax", b.linear(x, N, N)), N, 8)],
}


@pytest.mark.usefixtures("as_decoder")
@pytest.mark.parametrize("name", LOOKALIKES)
def test_norm_linear_rejects_lookalikes(name):
    b = make_builder()
    result = rewrite_and_verify(b.build_case(*LOOKALIKES[name](b, b.input(2, "S", N))))
    assert set(list_input_norms(result.model)) == {"none"}


@pytest.mark.usefixtures("as_decoder")
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("fp16", 4e-3),
        ("bf16", 4e-2),
        ("int16", 1e-3),
        ("int8", 5e-2),
        ("fp8", 2e-1),
        ("int4", 0.25),
    ],
)
def test_precision_lowers_a_linear_whose_input_exceeds_float16(tmp_path, precision, tolerance):
    case = make_stack_case(std=1e5)
    result = onnxopt.optimize(
        case.model,
        inputs=case.feeds[:2],
        device="cpu",
        precision=precision,
        tolerance=tolerance,
        measure=False,
    )
    specs = list_specs(result.model)
    assert list_input_norms(result.model) == ["rms", "none", "rms", "none", "rms"]
    assert len(specs) == 5
    assert {node.precision for node in result.precision.nodes} == {precision}
    (expected,) = open_session(case.model).run(None, case.feeds[2])
    onnxopt.unfuse(result.model, tmp_path / "unfused.onnx")
    unfused = onnx.load(tmp_path / "unfused.onnx")
    for session in onnxopt.session(result.model, device="cpu"), open_session(unfused):
        (actual,) = session.run(None, case.feeds[2])
        assert tolerance / 100 < compute_relative_error(actual, expected) < tolerance
