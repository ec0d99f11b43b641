"""Activations and 16-bit conversions, value by value, on every ISA."""

import numpy as np
import pytest

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import ARITHMETIC, ElementType, Linear, Operation, WeightLayout
from tests.cpu.harness import open_session, run
from tests.support.linear import LinearCase, make_linear_spec

pytestmark = pytest.mark.usefixtures("isa")

ACTIVATIONS = [operation for operation in Operation if operation not in ARITHMETIC]
PARAMETERS = {
    Operation.CLIP: (-1.0, 6.0),
    Operation.LEAKY_RELU: (0.125,),
    Operation.QUICK_GELU: (1.703125,),
    Operation.HARD_SIGMOID: (0.25, 0.5),
    Operation.QUANTIZE: (0.125, 100),
}
HALF_TYPES = [ElementType.F16, ElementType.BF16]
WIDTH = 50  # full panels and a partial one


def run_epilogue(values, epilogue_ops="", parameters=(), operand="f32", output="f32"):
    """Adds `values` to a zero GEMM and applies `epilogue_ops`. Returns actual and expected."""
    epilogue = ",".join(filter(None, [f"add.tensor.{operand}", epilogue_ops]))
    case = LinearCase(make_linear_spec(1, WIDTH, epilogue, parameters, output=output))
    matrix = np.resize(values, (-(-len(values) // WIDTH), WIDTH))
    feed = {"x": np.zeros((len(matrix), 1), np.float32), "operand_0": matrix}
    results = run(open_session(case), feed), case.compute_expected(feed)
    return [result.ravel()[: len(values)] for result in results]


def run_activation(operation, values):
    return run_epilogue(np.float32(values), operation, PARAMETERS.get(operation, ()))


def list_all_values(dtype):
    return np.arange(2**16, dtype=np.uint16).view(to_numpy_dtype(dtype))


@pytest.mark.parametrize("operation", ACTIVATIONS)
def test_activation_over_dense_sweep(operation):
    abs_values = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-30, 3e38, 4000)])
    actual, expected = run_activation(operation, np.concatenate([abs_values, -abs_values]))
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=2e-7)


@pytest.mark.parametrize("operation", ACTIVATIONS)
def test_activation_keeps_relative_accuracy_near_zero(operation):
    abs_values = np.geomspace(1e-30, 1, 3000)
    actual, expected = run_activation(operation, np.concatenate([abs_values, -abs_values]))
    np.testing.assert_allclose(actual, expected, rtol=2e-6)


@pytest.mark.parametrize(
    ("operation", "lowest"),
    [("sigmoid", -85), ("silu", -85), ("quick_gelu", -50), ("gelu_tanh", -9)],
)
def test_activation_keeps_relative_accuracy_in_negative_tail(operation, lowest):
    actual, expected = run_activation(Operation(operation), np.linspace(lowest, -1, 5000))
    np.testing.assert_allclose(actual, expected, rtol=2e-5)  # from rounding an exponent near 128


@pytest.mark.parametrize("operation", ACTIVATIONS)
def test_activation_of_non_finite_values(operation):
    actual, expected = run_activation(operation, [np.nan, -np.nan, np.inf, -np.inf, 0.0] * 21)
    np.testing.assert_array_equal(actual, expected)


def test_epilogue_division_by_zero():
    actual, expected = run_epilogue(np.float32([1, -1, 0, np.nan]), "div.scalar", [0.0])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_operand_upcast_is_exact(dtype):
    values = list_all_values(dtype)
    fed_values = values if dtype is ElementType.F16 else values.astype(np.float32)
    actual, expected = run_epilogue(fed_values, operand=dtype)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("rows", [1, 32])  # upcast inside the microkernel, and before it
def test_weight_upcast_is_exact(dtype, rows):
    f32 = ElementType.F32
    case = LinearCase(Linear(1, 2**16, f32, dtype, f32, WeightLayout.PANELS))
    case.weight[0] = list_all_values(dtype)
    actual = run(open_session(case), {"x": np.ones((rows, 1), np.float32)})
    np.testing.assert_array_equal(actual[-1], case.weight[0].astype(np.float32))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_output_downcast_rounds_to_nearest_even(dtype):
    with np.errstate(all="ignore"):
        representable = list_all_values(dtype).astype(np.float32)
        ties = np.append(
            representable[:-1] / 2 + representable[1:] / 2, np.float32([65520, 3.4e38])
        )
        neighbors = [np.nextafter(ties, np.float32(limit)) for limit in (np.inf, -np.inf)]
        payload_nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
        values = np.concatenate([representable, ties, *neighbors, payload_nans])
        expected = values.astype(to_numpy_dtype(dtype)).astype(np.float32)
    actual, _ = run_epilogue(values, output=dtype)
    np.testing.assert_array_equal(actual.astype(np.float32), expected)
