"""BatchedMatMul's sizes and broadcasting, on every ISA."""

import itertools

import pytest

from onnxopt.custom_ops.schema import BatchedMatMul, ElementType, parse_epilogue
from tests.cpu.harness import assert_matches, open_session
from tests.support.linear import BatchedMatMulCase

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("transposed", [False, True])]


def open_case(transposed, dtype="f32", epilogue="", parameters=(), output=None):
    spec = BatchedMatMul(
        input_type=ElementType(dtype),
        output_type=ElementType(output or dtype),
        transpose_right=transposed,
        epilogue=parse_epilogue(epilogue, list(parameters)),
    )
    case = BatchedMatMulCase(spec)
    return case, open_session(case, threads=2)


@pytest.mark.parametrize("dtype", ElementType)
def test_batched_matmul_small_sizes(transposed, dtype):
    case, session = open_case(transposed, dtype, f"add.tensor.{dtype}")
    for sizes in itertools.product([0, 1, 3, 4, 13], [0, 1, 4, 7, 17], [0, 1, 8, 16, 17, 67]):
        assert_matches(case, session, case.make_feed((2,), *sizes))


@pytest.mark.parametrize(
    ("dtype", "epilogue", "parameters"),
    [("f32", "", []), ("f32", "mul.scalar", [0.5]), ("f16", "mul.scalar,gelu", [0.5])],
)
def test_batched_matmul_multiple_blocks_and_k_chunks(transposed, dtype, epilogue, parameters):
    case, session = open_case(transposed, dtype, epilogue, parameters, output="f32")
    sizes = [(2, 2, 3, 6000), (2, 1, 300, 530), (3, 5, 1100, 270), (70, 4, 64, 65), (2, 200, 9, 70)]
    for batch, *matrix_sizes in [*sizes, (1, 513, 9, 64), (2, 97, 513, 65)]:
        assert_matches(case, session, case.make_feed((batch,), *matrix_sizes))


@pytest.mark.parametrize("rows", [1, 9])
def test_batched_matmul_broadcasting(transposed, rows):
    case, session = open_case(transposed, epilogue="add.tensor.f32,tanh")
    batches = [(), (3,), (2, 1), (2, 3)]
    for left, right in itertools.product(batches, repeat=2):
        for operand in [None, (), (21,), (rows, 1), (*left, 1, 21), (*right, rows, 21)]:
            assert_matches(case, session, case.make_feed(left, rows, 5, 21, right, operand))
