import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt.checking.comparison import compare_values


@pytest.fixture
def values():
    return np.random.default_rng(0).standard_normal((50, 2000), np.float32)


@given(st.floats(1e-6, 0.1), st.floats(1e-20, 1e20))
def test_compare_is_scale_invariant(error, scale):
    expected = np.random.default_rng(0).standard_normal((4, 30)) * scale
    assert compare_values(expected * (1 + error), expected).relative_l2 == pytest.approx(
        error, rel=1e-3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_compare_detects_error_under_common_offset(values, dtype):
    logits = values * 3.5 - 69
    flat = np.broadcast_to(logits.mean(-1, keepdims=True), logits.shape).astype(dtype)
    assert np.linalg.norm(flat - logits) / np.linalg.norm(logits) < 0.06
    assert compare_values(flat, logits).relative_l2 > 0.99


def test_compare_accepts_rounding_of_constant_rows(values):
    expected = np.full_like(values, 1000.1)
    actual = np.where(values > 2, np.nextafter(expected, 2000), expected)
    assert compare_values(actual, expected).severity() < 1e-4


def test_compare_detects_single_wrong_element(values):
    actual = values.copy()
    actual[7, 7] += 0.02
    difference = compare_values(actual, values)
    assert difference.relative_l2 < 1e-4 < difference.severity()
    assert difference.largest == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_compare_detects_error_beside_mask_fill(values, fill):
    expected, actual = (np.where(values > 1, np.float32(fill), x) for x in (values, values * 1.5))
    assert compare_values(expected, expected).severity() == 0
    assert compare_values(actual, expected).relative_l2 == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("actual", "expected", "mismatch"),
    [
        ([1, np.nan], [1, 2.0], "NaN"),
        ([1, 2.0], [1, np.nan], "NaN"),
        ([np.nan, 2], [1, np.nan], "NaN"),
        ([1, np.inf], [1, 2.0], "infinities"),
        ([1, -np.inf], [1, np.inf], "infinities"),
        ([1, 3e38], [1, np.inf], "infinities"),
        ([[1.0, 2]], [1.0, 2], "shape [1, 2] instead of [2]"),
    ],
)
def test_compare_reports_mismatches(actual, expected, mismatch):
    assert mismatch in compare_values(np.float32(actual), np.float32(expected)).mismatch


def test_compare_accepts_equal_values():
    special = np.float32([np.nan, np.inf, 0, 1])
    for value in (
        special,
        np.zeros(3),
        np.zeros((0, 2)),
        np.array(["a"], object),
        [special],
        [{"a": 0.5}],
    ):
        assert compare_values(value, value).severity() == 0
    assert compare_values(np.float16([np.inf, 1]), np.float32([1e6, 1])).severity() == 0


def test_compare_handles_integers_zeros_and_sequences():
    assert compare_values(np.array([1, 2, 3, 5]), np.array([1, 2, 3, 4])).relative_l2 == 0.25
    assert compare_values(np.float32([1e-9]), np.float32([0])).severity() == np.inf
    assert compare_values([{"a": 0.6}], [{"a": 0.5}]).relative_l2 == pytest.approx(0.2)
    assert compare_values([np.ones(2)], []).mismatch
