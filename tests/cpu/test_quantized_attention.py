"""Attention quantized to int16, on every ISA."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Causality, Format, MaskKind
from tests.cpu.harness import has_integer_gemm, make_attention_case, open_session, run
from tests.support.attention import LOWEST
from tests.support.linear import compute_relative_error

MAX_RELATIVE_ERROR = 3e-4


@pytest.fixture(autouse=True)
def require_int16_gemm(isa):
    if not has_integer_gemm(isa, "int16"):
        pytest.skip(f"{isa} runs attention in float32")


def measure_error(case, feed):
    return compute_relative_error(run(open_session(case), feed), case.compute_expected(feed))


@pytest.mark.parametrize(("head_size", "format"), [(56, "int16"), (72, "int8"), (128, "int16")])
def test_quantized_attention_sizes(format, head_size):
    case = make_attention_case(heads=1, head_size=head_size, format=Format(format))
    for queries, keys in (74, 147), (75, 255), (80, 257), (81, 531):
        assert 1e-5 < measure_error(case, case.make_feed(1, queries, keys)) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("mask", [MaskKind.NONE, MaskKind.KEYS, MaskKind.FULL])
def test_quantized_attention_masks_and_grouped_query_heads(mask):
    options = {"mask": mask, "causal": Causality.BOTTOM_RIGHT, "fill": LOWEST, "has_bias": True}
    case = make_attention_case(group_size=2, head_size=64, format=Format.INT16, **options)
    assert 1e-5 < measure_error(case, case.make_feed(5, 35, 301)) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize(
    ("head_size", "queries", "keys"), [(64, 5, 200), (64, 70, 20), (16, 70, 600)]
)
def test_quantized_attention_keeps_small_gemms_in_float32(head_size, queries, keys):
    case = make_attention_case(head_size=head_size, format=Format.INT16)
    assert measure_error(case, case.make_feed(1, queries, keys)) < 1e-6


def test_quantized_attention_weights_outlier_value_accurately():
    case = make_attention_case(head_size=64, has_bias=True, format=Format.INT16)
    feed = case.make_feed(1, 64, 130)
    feed["value"][0, 7] *= 1e30
    feed["bias"][..., :32, 7], feed["bias"][..., 32:, 7] = -1000, -30
    actual, expected = run(open_session(case), feed), case.compute_expected(feed)
    for rows in slice(32), slice(32, None):
        assert compute_relative_error(actual[0, rows], expected[0, rows]) < 2 * MAX_RELATIVE_ERROR


@pytest.mark.parametrize("role", ["query", "key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantized_attention_propagates_non_finite_values(role, value):
    case = make_attention_case(heads=1, head_size=64, format=Format.INT16)
    feed = case.make_feed(2, 64, 130)
    feed[role][0, 9, 3] = value
    actual, expected = run(open_session(case), feed), case.compute_expected(feed)
    assert not np.isfinite(actual[~np.isfinite(expected)]).any()
    assert 1e-5 < compute_relative_error(actual[1], expected[1]) < MAX_RELATIVE_ERROR
