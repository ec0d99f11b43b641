"""`--precision int4`, and the quantizer behind it."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.block_weights import dequantize_blocks, quantize_blocks
from onnxopt.custom_ops.schema import BlockLayout, Format
from tests.support.builder import Builder
from tests.support.linear import compute_relative_error
from tests.support.running import list_specs, open_session


def round_trip(matrix, mean_squares=None):
    layout = BlockLayout(4, matrix.shape[1], matrix.shape[0], 32)
    return dequantize_blocks(quantize_blocks(matrix, layout, mean_squares), layout)


def round_to_nearest(matrix):
    """As onnxruntime's quantizer: each block's largest magnitude becomes -8."""
    blocks = matrix.reshape(-1, 32, matrix.shape[1])
    scales = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -8
    return (np.clip(np.rint(blocks / scales), -8, 7) * scales).reshape(matrix.shape)


@pytest.mark.parametrize("magnitude", [1e-30, 1e-4, 1, 1e30])
def test_scale_search_beats_round_to_nearest(magnitude):
    matrix = np.random.default_rng(0).standard_normal((256, 300)) * magnitude
    error = compute_relative_error(round_trip(matrix.astype(np.float32)), matrix)
    assert error < 0.96 * compute_relative_error(round_to_nearest(matrix), matrix)


def test_features_with_large_inputs_get_smaller_errors():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((70, 200), np.float32)
    x = rng.standard_normal((100, 70)) * np.where(np.arange(70) % 16, 1, 30)
    plain, weighted = (
        compute_relative_error(x @ round_trip(matrix, squares), x @ matrix)
        for squares in (None, np.square(x).mean(0))
    )
    assert weighted < 0.6 * plain


def test_zeros_stay_zeros_and_non_finite_weights_are_rejected():
    matrix = np.zeros((40, 3), np.float32)
    matrix[:, 0] = 1
    np.testing.assert_allclose(round_trip(matrix), matrix, rtol=1e-3)
    matrix[0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        round_trip(matrix)


def make_gated_mlp(dtype=np.float32):
    b = Builder(18, dtype, sizes=[{"rows": 40}])
    x = b.input("rows", 70)
    gated = b.op("Mul", b.gelu_erf(b.linear(x, 70, 90)), b.linear(x, 70, 90))
    return b.build_case(b.op("Add", b.linear(gated, 90, 70), x))


def optimize(case, output=None, **options):
    options = {"device": "cpu", "threads": 1, "measure": False, "inputs": case.feeds} | options
    return onnxopt.optimize(case.model, output, precision="int4", **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_int4_quantizes_every_linear(dtype, tmp_path):
    case, path = make_gated_mlp(dtype), tmp_path / "out.onnx"
    result = optimize(case, path)
    specs = list_specs(result.model)
    assert [(s.format, s.scale_type, s.is_gated) for s in specs] == [
        (Format.BLOCK4, "f16", True),
        (Format.BLOCK4, "f16", False),
    ]
    (actual,) = open_session(result.model, library=True).run(None, case.feeds[0])
    (expected,) = open_session(case.model).run(None, case.feeds[0])
    assert 0.02 < compute_relative_error(actual.astype(float), expected.astype(float)) < 0.12
    recheck = onnxopt.check(case.model, path, device="cpu", inputs=case.feeds)
    assert (recheck.passed, recheck.tolerance) == (True, 0.2)


def test_int4_falls_back_to_int8_for_a_sensitive_node():
    b = Builder(18, sizes=[{"rows": 40}])
    x = b.linear(b.input("rows", 64), 64, 64)
    for _ in range(3):
        x = b.op("Add", x, b.op("Mul", b.linear(x, 64, 64), 0.1))
    result = optimize(b.build_case(x), tolerance=0.04)
    assert [node.precision for node in result.precision.nodes] == ["int8", *["int4"] * 3]


def test_int4_fails_with_the_tolerance_that_would_do():
    with pytest.raises(onnxopt.CheckFailed, match=r"With --tolerance 0\.\d+, all of it can"):
        optimize(make_gated_mlp(), tolerance=1e-3)


def test_int4_needs_inputs():
    with pytest.raises(onnxopt.OnnxoptError, match="int4 needs --inputs"):
        optimize(make_gated_mlp(), inputs=None)
