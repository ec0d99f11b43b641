"""The check on models with MatMulNBits, whose accuracy_level=4 permits int8 inputs."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.checking import run_check
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.runner import Runner
from tests.support.checking import check
from tests.support.matmul_nbits import NBitsBuilder


def make_model(level, dtype=np.float32, **options):
    b = NBitsBuilder(18, dtype, sizes=[{"rows": 5}])
    x = b.input(2, "rows", 64)
    for _ in range(2):
        hidden = b.silu(b.matmul_nbits(x, 64, 96, accuracy_level=level, **options))
        x = b.op("Add", x, b.matmul_nbits(hidden, 96, 64, accuracy_level=level, **options))
    return b.build_case(x).model


def optimize(model, **options):
    return onnxopt.optimize(model, device="cpu", threads=1, measure=False, **options)


@pytest.mark.parametrize("zero_points", [None, "packed"])
def test_int8_inputs_pass_with_the_error_of_onnxruntime(zero_points):
    result = optimize(make_model(4, zero_points=zero_points)).check
    (output,) = [output for output in result.outputs if output.with_library]
    assert result.tolerance == 1e-4
    assert 1e-3 < output.difference.severity() < 1.1 * output.noise
    assert output.evidence.error < 1e-5
    assert "accuracy_level=4 permits int8 inputs" in str(result)


@pytest.mark.parametrize(
    ("level", "dtype", "bits"), [(0, np.float32, 4), (4, np.float32, 8), (4, np.float16, 4)]
)
def test_optimize_passes_at_the_tolerance_of_the_model(level, dtype, bits):
    result = optimize(make_model(level, dtype, bits=bits)).check
    assert result.tolerance == (1e-4 if dtype is np.float32 else 1e-2)


def test_slightly_wrong_weights_fail_although_int8_rounding_is_larger():
    model = make_model(4)
    candidate = rewrite_model(model).model
    scales = next(t for t in candidate.graph.initializer if t.name.endswith("_scales"))
    wrong = numpy_helper.to_array(scales) * np.float32(1.001)
    scales.CopyFrom(numpy_helper.from_array(wrong, scales.name))
    assert not check(model, candidate).passed


def test_wrong_int8_kernel_fails(monkeypatch):
    class WrongWithInt8(Runner):
        def __init__(self, *arguments, library, quantizes_inputs, **options):
            super().__init__(*arguments, library=library, quantizes_inputs=quantizes_inputs)
            self.factor = np.float32(1.05 if library and quantizes_inputs else 1)

        def __call__(self, feed):
            return {name: y * self.factor for name, y in super().__call__(feed).items()}

    monkeypatch.setattr(run_check, "Runner", WrongWithInt8)
    model = make_model(4)
    result = check(model, rewrite_model(model).model)
    assert not result.passed
    assert result.diagnosis.startswith(run_check.INT8_INPUT_FAULT)


def test_int8_inputs_fail_where_the_model_does_not_permit_them():
    model = make_model(0)
    candidate = rewrite_model(model).model
    linear = next(filter(is_fused, candidate.graph.node))
    linear.attribute.append(helper.make_attribute("may_quantize_input", 1))
    assert not check(model, candidate).passed


def test_explicit_tolerance_applies_to_int8_inputs():
    with pytest.raises(onnxopt.CheckFailed, match="accuracy_level=4"):
        optimize(make_model(4), tolerance=1e-4)


def test_16_bit_scales_do_not_loosen_the_tolerance():
    b = NBitsBuilder(18)
    tensors = [b.weight_tensors(32, 16)[0], b.const(np.full((16, 1), 0.25)), ""]
    model = b.build_case(b.matmul_nbits(b.input(1, 3, 32), 32, 16, tensors=tensors)).model
    optimized = rewrite_model(model).model
    assert any(t.data_type == t.FLOAT16 for t in optimized.graph.initializer)
    result = check(optimized, model)
    assert (result.passed, result.tolerance) == (True, 1e-4)
