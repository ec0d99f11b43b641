"""Linear with 4-bit and 8-bit block-quantized weights, on every ISA."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cpu.harness import assert_matches, check_linear, open_session, run
from tests.support.linear import LinearCase, compute_relative_error, make_block_spec

pytestmark = pytest.mark.usefixtures("isa")

GATE = "silu,mul.product.f32,add.tensor.f32"
ROW_COUNTS = [1, 2, 3, 4, 7, 16, 17]  # on both sides of each change of algorithm
MAX_QUANTIZED = {4: 127, 8: 32767}  # of the inputs that weights of these bits multiply


def make_exactly_quantizable_feed(case, rows):
    """Each 16 features are integers times a power of 2, and span the integer type's range."""
    feed, k, rng = case.make_feed(rows), case.spec.in_features, np.random.default_rng(rows)
    limit, chunk_size = MAX_QUANTIZED[case.spec.block_layout.bits], min(case.spec.block_size, 32)
    integers = rng.integers(-limit, limit + 1, (rows, k))
    integers[:, ::16] = rng.choice([-limit, limit], integers[:, ::16].shape)
    scales = 2.0 ** rng.integers(-3, 1, (rows, k))[:, np.arange(k) // chunk_size] / (limit + 1)
    return feed | {"x": (integers * scales).astype(np.float32)}


def check_block_linear(spec, row_counts, threads=1):
    """Where the input may be quantized, it is one that loses nothing, so float32's limit holds."""
    if not spec.may_quantize_input:
        return check_linear(spec, row_counts, threads)
    case = LinearCase(spec)
    session = open_session(case, threads)
    for rows in row_counts:
        assert_matches(case, session, make_exactly_quantizable_feed(case, rows))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_block_linear_stored_types(bits, int8):
    for scales, zero_points in itertools.product(["f32", "f16", "bf16"], ["none", "u8", "f32"]):
        spec = make_block_spec(70, 37, GATE, bits, 32, scales, zero_points, int8)
        check_block_linear(spec, [1, 6, 17])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    k=st.integers(1, 300) | st.sampled_from([1030, 2100]),
    n=st.integers(1, 150),
    bits=st.sampled_from([4, 8]),
    block_size=st.sampled_from([16, 32, 64, 128, 2048]),
    zero_points=st.sampled_from(["none", "u8"]),
    int8=st.booleans(),
    form=st.sampled_from([("panels", GATE), ("panels", ""), ("nk", "add.column.f32,relu")]),
)
def test_block_linear_random_sizes(k, n, bits, block_size, zero_points, int8, form):
    layout, epilogue = form
    spec = make_block_spec(
        k, n, epilogue, bits, block_size, "f32", zero_points, int8, layout=layout
    )
    check_block_linear(spec, ROW_COUNTS, threads=2)


@pytest.mark.parametrize("int8", [False, True])
def test_block_linear_many_tasks(int8):
    check_block_linear(make_block_spec(32, 4200, GATE, int8=int8), [1, 5, 131], threads=2)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_block_linear_16_bit_tensors(dtype):
    spec = make_block_spec(70, 37, f"silu,mul.product.{dtype}", scales=dtype, dtype=dtype)
    check_linear(spec, [1, 17])


def test_block_linear_broadcasts_its_input():
    case = LinearCase(make_block_spec(70, 37, GATE, zero_points="u8"))
    assert_matches(case, open_session(case), case.make_feed(2, 1, operand_shape=(2, 5, 37)))


@pytest.mark.parametrize(("bits", "limit"), [(4, 7e-3), (8, 3e-5)])
def test_quantized_input_has_the_error_of_rounding_each_32_features(bits, limit):
    case = LinearCase(make_block_spec(256, 64, bits=bits, block_size=128, int8=True))
    feed = case.make_feed(40)
    actual = run(open_session(case), feed)
    assert compute_relative_error(actual, case.compute_expected(feed)) < limit


@pytest.mark.parametrize("block_size", [16, 32])
def test_chunk_with_an_outlier_is_corrected_whatever_the_other_rows_hold(block_size, isa):
    if isa == "portable":
        pytest.skip("it does not quantize inputs")
    case = LinearCase(make_block_spec(500, 150, block_size=block_size, zero_points="u8", int8=True))
    session, x = open_session(case), case.make_feed(7)["x"]
    x[::2, [40, 499]] = 300, -200
    actual, expected = run(session, {"x": x}), case.compute_expected({"x": x})
    assert compute_relative_error(actual[::2], expected[::2]) < 1e-3  # 1e-2 without the correction
    np.testing.assert_array_equal([run(session, {"x": row}) for row in x], actual)


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_accumulators_do_not_overflow(bits):
    case = LinearCase(make_block_spec(128, 16, bits=bits, block_size=128, int8=True))
    (weight,) = case.block_weights
    weight.values[:], weight.scales[:] = 255, 2**-10
    x = np.float32([[1], [-1]]).repeat(128, axis=1)
    expected = x[:, :16] * 128 * (2 ** (bits - 1) - 1) * 2**-10
    np.testing.assert_allclose(run(open_session(case), {"x": x}), expected, rtol=1e-6)


@pytest.mark.parametrize("magnitude", [0, 1e-36, 1e-20, 1e20, 1e36])
def test_float32_accuracy_at_any_magnitude(magnitude):
    case = LinearCase(make_block_spec(96, 32))
    feed = {"x": abs(case.make_feed(2)["x"]) * np.float32(magnitude)}  # all of one sign
    actual = run(open_session(case), feed).astype(np.float64)
    assert compute_relative_error(actual, case.compute_expected(feed)) < 3e-6


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_non_finite_input_affects_only_its_row(value, int8):
    case = LinearCase(make_block_spec(96, 32, int8=int8))
    feed = make_exactly_quantizable_feed(case, 3)
    feed["x"][1, 40] = value
    actual, expected = run(open_session(case), feed), case.compute_expected(feed)
    assert not np.isfinite(actual[1]).any()
    compared_rows = [0, 2] if int8 else [0, 1, 2]
    np.testing.assert_allclose(actual[compared_rows], expected[compared_rows], atol=1e-5)


@pytest.mark.parametrize("int8", [False, True])
def test_block_linear_does_not_depend_on_the_thread_count(int8):
    case = LinearCase(make_block_spec(300, 500, GATE, int8=int8))
    for feed in map(case.make_feed, [1, 40]):
        np.testing.assert_array_equal(*(run(open_session(case, n), feed) for n in (1, 3)))
