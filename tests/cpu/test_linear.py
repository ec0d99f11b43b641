"""Linear's sizes, dtypes, layouts, broadcasting and threading, on every ISA."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.custom_ops.schema import (
    ARITHMETIC,
    MAX_EPILOGUE_OPS,
    ElementType,
    EpilogueOp,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
    get_parameter_count,
)
from tests.cpu.harness import assert_matches, check_linear, open_session, run
from tests.support.linear import LinearCase, make_linear_spec

pytestmark = pytest.mark.usefixtures("isa")

BIAS_AND_RESIDUAL = "add.column.f32,add.tensor.f32"


def list_boundary_sizes(*sizes):
    return sorted({size + offset for size in sizes for offset in (-1, 0, 1)})


def iter_epilogue_ops(operand_types=ElementType):
    for operation in Operation:
        if operation is Operation.QUANTIZE:
            continue  # a rounding error would flip it; test_affine.py gives it exact inputs
        if operation not in ARITHMETIC:
            count = get_parameter_count(operation, OperandKind.NONE)
            yield EpilogueOp(operation, parameters=(0.25, 0.75)[:count])
            continue
        yield EpilogueOp(operation, OperandKind.SCALAR, parameters=(-1.5,))
        for kind in (OperandKind.COLUMN, OperandKind.TENSOR):
            yield from (EpilogueOp(operation, kind, operand_type) for operand_type in operand_types)


@pytest.mark.parametrize("dtype", ElementType)
def test_linear_tile_shapes(dtype):
    for n in [1, *list_boundary_sizes(8, 16, 24, 32, 48, 64, 96)]:
        check_linear(make_linear_spec(7, n, BIAS_AND_RESIDUAL, dtype=dtype), range(1, 19))


def test_linear_k_at_unroll_and_chunk_boundaries():
    for k in [1, 2, *list_boundary_sizes(4, 16, 256, 512, 768, 1024, 2048), 3100]:
        check_linear(make_linear_spec(k, 67, BIAS_AND_RESIDUAL), [1, 2, 13])


@pytest.mark.parametrize("k", [5, 1100])
def test_linear_rows_at_block_boundaries(k):
    check_linear(
        make_linear_spec(k, 50, BIAS_AND_RESIDUAL),
        [*list_boundary_sizes(32, 48, 96, 144, 192, 288), 1000],
    )


@pytest.mark.parametrize("k", [3, 1100])
def test_linear_multiple_column_blocks(k):
    check_linear(make_linear_spec(k, 1001, BIAS_AND_RESIDUAL), [1, 2, 7, 33, 150])


@pytest.mark.parametrize("layout", WeightLayout)
def test_linear_dtype_combinations(layout):
    for types in itertools.product(ElementType, repeat=3):
        check_linear(Linear(70, 37, *types, layout), [1, 11, 70])


@pytest.mark.parametrize("dtype", ElementType)
def test_linear_epilogue_ops(dtype):
    for epilogue_op in iter_epilogue_ops():
        check_linear(
            replace(make_linear_spec(9, 53, dtype=dtype), epilogue=(epilogue_op,)), [1, 11]
        )


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_linear_accumulates_in_float32(dtype):
    # The accumulator exceeds float16's range, and both dtypes' precision, before it cancels to 1.
    case = LinearCase(make_linear_spec(4097, 20, dtype=dtype))
    case.weight[:2048], case.weight[2048], case.weight[2049:] = 64, 1, -64
    feed = {"x": np.ones_like(case.make_feed(9)["x"])}
    np.testing.assert_array_equal(run(open_session(case), feed), np.ones((9, 20)))


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (2, 3, 4)])
def test_linear_leading_axes(leading):
    case = LinearCase(make_linear_spec(10, 20, BIAS_AND_RESIDUAL))
    assert_matches(case, open_session(case), case.make_feed(*leading))


@pytest.mark.parametrize("dtype", ElementType)
@pytest.mark.parametrize("n", [1, 37, 1030])
def test_linear_broadcasting(dtype, n):
    case = LinearCase(
        make_linear_spec(6, n, f"add.column.{dtype},sub.tensor.{dtype},relu", dtype=dtype)
    )
    session = open_session(case, threads=2)
    leading_shapes = [(), (5,), (3, 1), (1, 5), (3, 5), (2, 1, 5), (2, 3, 1)]
    for leading, operand in itertools.product(leading_shapes, repeat=2):
        for width in (1, n):
            assert_matches(case, session, case.make_feed(*leading, operand_shape=(*operand, width)))
    assert_matches(case, session, case.make_feed(3, 5, operand_shape=()))


@pytest.mark.parametrize("dtype", ElementType)
def test_gated_linear_sizes(dtype):
    epilogue = f"add.column.{dtype},silu,mul.product.{dtype}"
    for k, n in [(5, 1), (5, 16), (9, 49), (3, 1001), (1100, 70)]:
        check_linear(make_linear_spec(k, n, epilogue, dtype=dtype), [1, 2, 7, 33, 200], threads=2)


@pytest.mark.parametrize("epilogue", ["add.product.f32,relu", "gelu,sub.product.f16"])
def test_gated_linear_broadcasting(epilogue):
    case = LinearCase(make_linear_spec(6, 37, f"{epilogue},add.tensor.f32"))
    session = open_session(case)
    for leading, operand in [((3, 5), (3, 5)), ((3, 5), (5,)), ((3, 1), (3, 5))]:
        assert_matches(case, session, case.make_feed(*leading, operand_shape=(*operand, 37)))


def test_linear_confines_non_finite_values_to_their_rows():
    case = LinearCase(make_linear_spec(21, 37))
    feed = case.make_feed(13)
    feed["x"][3, 20], feed["x"][7, 0] = np.nan, np.inf
    assert_matches(case, open_session(case), feed)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_linear_is_bitwise_independent_of_thread_and_row_count(dtype, monkeypatch):
    monkeypatch.setenv("ONNXOPT_CPU_PAIRED_GEMM", "0")
    case = LinearCase(make_linear_spec(1100, 200, f"add.column.{dtype},gelu", dtype=dtype))
    feed = case.make_feed(160)
    session = open_session(case)
    expected = run(session, feed)
    for threads in (2, 5):
        np.testing.assert_array_equal(run(open_session(case, threads), feed), expected)
    for rows in (1, 2, 7, 33):
        np.testing.assert_array_equal(run(session, {"x": feed["x"][:rows]}), expected[:rows])


def test_linear_concurrent_runs():
    case = LinearCase(make_linear_spec(300, 200, "add.tensor.f16", dtype="f16"))
    session = open_session(case, threads=3)
    feeds = [case.make_feed(rows, operand_shape=(rows, 1)) for rows in range(1, 120, 7)] * 2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feed: assert_matches(case, session, feed), feeds))


types = st.sampled_from(ElementType)


@settings(max_examples=80)
@given(
    spec=st.builds(
        Linear,
        st.integers(1, 1300),
        st.integers(1, 150),
        types,
        types,
        types,
        st.sampled_from(WeightLayout),
        st.lists(st.sampled_from(list(iter_epilogue_ops())), max_size=MAX_EPILOGUE_OPS).map(tuple),
    ),
    rows=st.integers(0, 170),
    threads=st.integers(1, 3),
)
def test_linear_random_specs(spec, rows, threads):
    check_linear(spec, [rows], threads)


def test_linear_many_rows_with_small_weight():
    """With many rows and a small weight, each block has few rows and all columns."""
    check_linear(make_linear_spec(300, 72, "add.column.f32,relu"), [8001], threads=2)
