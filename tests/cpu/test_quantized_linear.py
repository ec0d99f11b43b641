"""Linear quantized to int16 and int8, on every ISA."""

import numpy as np
import pytest

from onnxopt.custom_ops.quantization import quantize_weight
from tests.cpu.harness import has_integer_gemm, open_session, run
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec

RELATIVE_ERRORS = {"int16": 2e-4, "int8": 1.8e-2}  # of a GEMM of normally distributed values

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("format", RELATIVE_ERRORS)]


@pytest.fixture
def integer_gemm(isa, format):
    if not has_integer_gemm(isa, format):
        pytest.skip(f"{isa} does not quantize inputs to {format}")


def assert_close(case, session, feed):
    """Allows several standard deviations per element. An indexing bug gives a far larger error."""
    actual, expected = run(session, feed).astype(float), case.compute_expected(feed)
    assert actual.shape == expected.shape
    limit = 6 * RELATIVE_ERRORS[case.spec.format] * max(1, abs(expected).max() / 3)
    assert abs(actual - expected).max() < limit, (case.spec.signature, expected.shape)


def measure_row_errors(case, x):
    actual, expected = run(open_session(case), {"x": x}), case.compute_expected({"x": x})
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_quantized_linear_tile_shapes(format):
    for columns in 1, 8, 16, 33, 48, 70:
        case = LinearCase(make_linear_spec(70, columns, "add.column.f32", format=format))
        session = open_session(case)
        for rows in *range(1, 10), 17:
            assert_close(case, session, case.make_feed(rows))


def test_quantized_linear_k_at_word_vector_block_and_chunk_boundaries(format):
    for k in 1, 2, 3, 5, 15, 17, 31, 33, 63, 64, 65, 255, 256, 257, 2049, 4100, 9001:
        case = LinearCase(make_linear_spec(k, 20, format=format))
        assert_close(case, open_session(case), case.make_feed(19))


@pytest.mark.usefixtures("integer_gemm")
def test_quantized_linear_error_matches_format(format):
    case = LinearCase(make_linear_spec(768, 64, format=format))
    feed = case.make_feed(16)
    error = compute_relative_error(run(open_session(case), feed), case.compute_expected(feed))
    # Weight quantization alone gives 0.55.
    assert 0.6 * RELATIVE_ERRORS[format] < error < RELATIVE_ERRORS[format]


@pytest.mark.usefixtures("integer_gemm")
def test_quantized_linear_agrees_across_isas(format, monkeypatch):
    case = LinearCase(make_linear_spec(500, 64, format=format))
    feed = case.make_feed(64)
    actual = run(open_session(case), feed)
    monkeypatch.setenv("ONNXOPT_CPU_ISA", "portable-wide")
    assert (
        compute_relative_error(actual, run(open_session(case), feed))
        < 0.1 * RELATIVE_ERRORS[format]
    )


@pytest.mark.parametrize(
    ("epilogue", "operand_shape"),
    [
        ("add.column.f32,add.tensor.f32,relu", None),
        ("add.column.f32,gelu", None),
        ("silu,mul.product.f32", None),
        ("silu,mul.product.f32,add.tensor.f32", (2, 50, 40)),
    ],
)
def test_quantized_linear_epilogues_and_threads(format, epilogue, operand_shape):
    case = LinearCase(make_linear_spec(4200, 40, epilogue, format=format))
    feed = case.make_feed(50, operand_shape=operand_shape)
    session = open_session(case)
    assert_close(case, session, feed)
    np.testing.assert_array_equal(run(open_session(case, threads=3), feed), run(session, feed))


def test_quantized_linear_float16_input(format):
    case = LinearCase(make_linear_spec(100, 24, dtype="f16", output="f32", format=format))
    assert_close(case, open_session(case), case.make_feed(7))


def test_quantized_linear_accumulators_do_not_overflow(format):
    """Each input row is parallel to a weight column, with 1 to 256 nonzero features."""
    case = LinearCase(make_linear_spec(256, 1024, format=format))
    signs = np.random.default_rng(0).choice([-1, 1], (256, 256))
    patterns = np.hstack([np.tri(256), -np.tri(256), np.tri(256) * signs, np.eye(256)])
    case.weight = np.float32(patterns * np.sqrt(1 / (patterns**2).sum(axis=1, keepdims=True)))
    case.activation_rms = np.ones(256)
    x = np.float32(patterns.T[::3])
    assert measure_row_errors(case, x).max() < 5 * RELATIVE_ERRORS[format]
    case.weight = np.ones((256, 1024), np.float32)
    assert (
        measure_row_errors(case, np.tri(256, dtype=np.float32)).max() < 5 * RELATIVE_ERRORS[format]
    )


def test_quantized_linear_random_distributions_stay_within_error_bound(format):
    """Heavy tails, sparse rows and offsets, against the bound that the scales give each output."""
    rng = np.random.default_rng(1)

    def sample_rows(count, k):
        values = rng.standard_t(rng.uniform(1, 9, (count, 1)), (count, k))
        is_nonzero = rng.random((count, k)) < rng.uniform(0.05, 2, (count, 1))
        return np.float32((values + rng.choice([0, 0, 9, -9], (count, 1))) * is_nonzero)

    for k in rng.integers(60, 600, 4):
        case = LinearCase(make_linear_spec(int(k), 50, format=format))
        case.weight, x = sample_rows(50, k).T, sample_rows(50, k)
        smoothing_scales = quantize_weight(case.weight, case.spec.quantized_layout).smoothing_scales
        norms = (
            np.linalg.norm(x * smoothing_scales, axis=1),
            np.linalg.norm(case.weight.T / smoothing_scales, axis=1),
        )
        error = abs(run(open_session(case), {"x": x}) - case.compute_expected({"x": x}))
        assert (error <= RELATIVE_ERRORS[format] * np.outer(*norms)).all()


def test_quantized_linear_scales_each_row(format):
    case = LinearCase(make_linear_spec(300, 64, format=format))
    scales = np.float32([1e-28, 1e-20, 1e-14, 1e-6, 1, 1e6, 1e14, 1e20, 1e36])
    errors = measure_row_errors(case, case.make_feed(len(scales))["x"] * scales[:, None])
    assert errors[2:-2].max() < 1.3 * RELATIVE_ERRORS[format]
    # Includes rows whose squares are outside float32's range.
    assert errors.max() < 5 * RELATIVE_ERRORS[format]


@pytest.mark.usefixtures("integer_gemm")
def test_quantized_linear_isolates_zero_denormal_outlier_and_non_finite_rows(format):
    case = LinearCase(make_linear_spec(300, 20, format=format))
    session, x = open_session(case), case.make_feed(24)["x"]
    before = run(session, {"x": x})
    x[0], x[1], x[2, 77] = 0, 1e-42, 1e30
    for row, feature in enumerate([0, 1, 2, 3, 63, 64, 258, 299]):
        x[3 + row, feature], x[11 + row, feature] = np.nan, np.inf * (-1) ** row
    y = run(session, {"x": x})
    assert not y[0].any() and abs(y[1]).max() < 1e-37
    assert compute_relative_error(y[2] / 1e30, case.weight[77]) < 2 * RELATIVE_ERRORS[format]
    assert np.isnan(y[3:19]).all()
    np.testing.assert_array_equal(y[19:], before[19:])


def test_quantized_linear_smoothing_handles_million_fold_feature_range(format):
    scales = np.float32(np.random.default_rng(0).permutation(np.logspace(-3, 3, 256)))
    case = LinearCase(make_linear_spec(256, 64, format=format), activation_rms=scales)
    case.weight /= scales[:, None]
    assert (
        measure_row_errors(case, case.make_feed(8)["x"] * scales).max()
        < 1.3 * RELATIVE_ERRORS[format]
    )
