"""Linear with `input_norm` on the CPU, and its definition."""

import numpy as np
import pytest

from onnxopt.rewrites.definitions import attach_definitions
from tests.cpu.harness import assert_matches, check_linear, open_session, run
from tests.support import running
from tests.support.linear import (
    LinearCase,
    compute_relative_error,
    make_block_spec,
    make_linear_spec,
    with_input_norm,
)

GATE = "silu,mul.product.f32,add.tensor.f32"

pytestmark = pytest.mark.parametrize("kind", ["rms", "layer"])


@pytest.mark.parametrize(
    ("input_type", "dtype"), [("f32", "f32"), ("f32", "f16"), ("f16", "f16"), ("bf16", "bf16")]
)
def test_input_norm_in_each_type(kind, input_type, dtype):
    spec = with_input_norm(make_linear_spec(70, 19, GATE, dtype=dtype), kind, input_type)
    check_linear(spec, [0, 1, 3, 300], threads=2)


def test_input_norm_broadcasts_rows_to_an_operand(kind):
    case = LinearCase(with_input_norm(make_linear_spec(21, 19, GATE), kind))
    assert_matches(case, open_session(case), case.make_feed(3, 1, operand_shape=(2, 3, 4, 19)))


@pytest.mark.parametrize(("format", "limit"), [("int16", 3e-4), ("int8", 3e-2), ("fp8", 8e-2)])
def test_input_norm_precedes_quantization(kind, format, limit):
    case = LinearCase(with_input_norm(make_linear_spec(70, 40, format=format), kind))
    feed = case.make_feed(9)
    error = compute_relative_error(run(open_session(case), feed), case.compute_expected(feed))
    assert limit / 20 < error < limit


def test_input_norm_with_block_weight(kind):
    check_linear(with_input_norm(make_block_spec(70, 19, GATE, zero_points="u8"), kind), [1, 9])


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_input_norm_definition_does_not_overflow_float16(kind, dtype, opset):
    spec = make_linear_spec(70, 19, GATE.replace("f32", dtype), dtype=dtype)
    case = LinearCase(with_input_norm(spec, kind))
    model, feed = case.make_model(), case.make_feed(5)
    model.opset_import[0].version = opset
    attach_definitions(model)
    feed["x"] *= 500
    actual = run(running.open_session(model), feed)
    running.assert_close(actual, case.compute_expected(feed).astype(actual.dtype))


def test_input_norm_rejects_parameters_of_another_shape(kind):
    case = LinearCase(with_input_norm(make_linear_spec(8, 4), kind))
    case.norm_constants["norm"] = np.ones((3, 8), np.float32)
    with pytest.raises(Exception, match=r"input norm's parameter.*\[3, 8\]"):
        open_session(case)
