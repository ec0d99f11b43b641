"""The paired float32 GEMM is as accurate as the plain one, or leaves the operands to it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.custom_ops.nodes import pack_panels
from onnxopt.custom_ops.schema import WindowAxis
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_cpu_kernel_name
from tests.cpu.harness import assert_matches, open_session, run
from tests.support.conv import ConvCase, make_conv_spec, make_square_window
from tests.support.linear import LinearCase, make_linear_spec

VARIABLE = "ONNXOPT_CPU_PAIRED_GEMM"
MIN_MACS = 2**24  # a smaller GEMM is not paired
ROWS, K, N = 130, 512, 256


@pytest.fixture(autouse=True, scope="module")
def force_paired_gemm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXOPT_CPU_ISA", "avx2")
        patch.setenv(VARIABLE, "1")
        try:
            get_cpu_kernel_name()
        except OnnxoptError:
            pytest.skip("this CPU lacks avx2")
        yield


def run_plain(case, feed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, "0")
        return run(open_session(case), feed)


def check_paired(case, feed):
    """Other last bits than the plain GEMM's prove that the paired one ran."""
    session = open_session(case)
    assert_matches(case, session, feed)
    actual = run(session, feed)
    assert np.mean(actual != run_plain(case, feed)) > 0.2
    np.testing.assert_array_equal(run(open_session(case, 3), feed), actual)


def make_operands():
    case = LinearCase(make_linear_spec(K, N))
    return case, case.make_feed(ROWS)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    extra_rows=st.integers(0, 100),
    k=st.integers(16, 280).map(lambda count: 8 * count),
    n=st.integers(128, 500),
    epilogue=st.sampled_from(
        ["", "add.column.f32,add.tensor.f32", "add.column.f32,gelu", "silu,mul.product.f32"]
    ),
)
def test_random_linears(extra_rows, k, n, epilogue):
    case = LinearCase(make_linear_spec(k, n, epilogue))
    check_paired(case, case.make_feed(max(20, MIN_MACS // (k * n) + 1) + extra_rows))


@pytest.mark.parametrize(("rows", "k"), [(12_001, 96), (2_003, 1_104)])
def test_many_row_blocks(rows, k):
    case = LinearCase(make_linear_spec(k, 132, "add.tensor.f32"))
    check_paired(case, case.make_feed(rows))


@pytest.mark.parametrize(("channels", "size"), [(32, 31), (136, 15), (32, 150), (136, 90)])
def test_strided_convolutions(channels, size):
    window = make_square_window(3, stride=2)
    case = ConvCase(make_conv_spec(channels, 144, window, "add.column.f32,silu"))
    check_paired(case, case.make_feed(2, size, size))


def test_window_row_that_is_split_into_k_blocks():
    window = WindowAxis(2, 1, 1, 0, 0), WindowAxis(95, 1, 1, 0, 0)
    case = ConvCase(make_conv_spec(32, 128, window))
    assert_matches(case, open_session(case), case.make_feed(1, 5, 110))


def test_nonzero_padding_of_partial_panel_is_not_stored(monkeypatch):
    case = LinearCase(make_linear_spec(K, 136))
    padded = np.hstack([case.weight, case.weight[:, :8]])
    monkeypatch.setattr("tests.support.linear.pack_panels", lambda _: pack_panels(padded))
    check_paired(case, case.make_feed(250))


def scale_rows_apart(x, weight):
    x *= np.logspace(-10, 10, ROWS, dtype=np.float32)[:, None]
    weight *= 1e-6


def keep_one_sign(x, weight):
    np.maximum(x, 0, out=x)
    np.abs(weight, out=weight)


def offset_input(x, weight):
    x += 50


def add_outliers(x, weight):
    x[:, 8:11:2] = 60


def scale_columns_apart(x, weight):
    weight *= np.tile(np.geomspace(0.2, 5, 16, dtype=np.float32), N // 16)


@pytest.mark.parametrize(
    "modify",
    [scale_rows_apart, keep_one_sign, offset_input, add_outliers, scale_columns_apart],
)
def test_accepted_operands_keep_their_accuracy(modify):
    case, feed = make_operands()
    modify(feed["x"], case.weight)
    actual, plain = run(open_session(case), feed), run_plain(case, feed)
    assert np.mean(actual != plain) > 0.2
    magnitudes = np.abs(feed["x"]).astype(np.float64) @ np.abs(case.weight)
    error, plain_error = (
        abs(y - case.compute_expected(feed)) / magnitudes for y in (actual, plain)
    )
    assert error.max() < 4 * plain_error.max()


def leave_features_unnormalized(x, weight):
    x[:, ::3] *= 1e6
    weight[::3] *= 1e-6


def ignore_one_large_feature(x, weight):
    x[:, 5] = 1e6
    weight[5, ::2] = 0


def add_adjacent_outliers(x, weight):
    x[:, 8:10] = 60


def make_block_diagonal(x, weight):
    x[:, : K // 2] *= 1e6
    weight[: K // 2, ::2] = weight[K // 2 :, 1::2] = 0


def shrink_some_columns(x, weight):
    weight[:, ::16] *= 1e-4


def zero_some_columns(x, weight):
    weight[:, ::16] = 0


def fill_with(value):
    def set_first_feature(x, weight):
        x[:, 0] = value

    return set_first_feature


def put_infinity_in_weight(x, weight):
    weight[3, ::16] = np.inf


def round_to_integers(x, weight):
    x[:] = x > 0
    weight[:] = np.rint(500 + 5000 * weight)


def underflow_squares(x, weight):
    x *= 1e-30


@pytest.mark.parametrize(
    "modify",
    [
        leave_features_unnormalized,
        ignore_one_large_feature,
        add_adjacent_outliers,
        make_block_diagonal,
        shrink_some_columns,
        zero_some_columns,
        put_infinity_in_weight,
        round_to_integers,
        underflow_squares,
        *map(fill_with, (np.inf, np.nan, 1e38)),
    ],
)
def test_rejected_operands_give_the_plain_result(modify):
    case, feed = make_operands()
    modify(feed["x"], case.weight)
    np.testing.assert_array_equal(run(open_session(case), feed), run_plain(case, feed))


def test_rejection_is_limited_to_one_tile_or_panel():
    case, feed = make_operands()
    feed["x"][7, 0], feed["x"][22] = -np.inf, 0
    case.weight[:, 40] = 0
    session = open_session(case)
    assert_matches(case, session, feed)
    is_plain = np.isclose(run(session, feed), run_plain(case, feed), 0, 0, equal_nan=True)
    assert np.flatnonzero(is_plain.all(1)).tolist() == [*range(5, 10), *range(20, 25)]
    assert np.flatnonzero(is_plain.all(0)).tolist() == [*range(32, 48)]


def test_invalid_setting_is_an_error(monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.raises(Exception, match=f"{VARIABLE} is 'off'"):
        open_session(make_operands()[0])
