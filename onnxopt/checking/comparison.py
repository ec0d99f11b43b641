"""Computes the error of one output against its reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxopt.checking.slices import PooledScales, find_worst_slice
from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import Format, Op
from onnxopt.inputs.samples import is_float

RUN_FAILED = "the run failed"  # how the mismatch of a failed run starts

FLOAT32_TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
FORMAT_TOLERANCES = {Format.FLOAT: 0.0, Format.INT16: 1e-2, Format.INT8: 5e-2, Format.FP8: 5e-2}

# One wrong value hides in the norm of a large tensor, so the largest error has its own limit.
MAX_ERROR_ALLOWANCE = 10
# The worst of many slices has a few times the tensor's error, by chance alone.
SLICE_ERROR_ALLOWANCE = 3
MIN_CENTERED_FRACTION = 1e-6  # below that, the centered norm is lost to cancellation in float64
# An extreme value this large that agrees exactly is a mask fill, which would swamp the norm.
MIN_MASK_FILL = 1e4


@dataclass(frozen=True)
class Difference:
    relative_l2: float = 0.0  # the worse of the plain figure and the one with row means removed
    largest: float = 0.0
    largest_relative: float = 0.0  # to the largest reference value
    mismatch: str | None = None  # of shapes, NaN positions or the like
    slice_error: float = 0.0  # the relative L2 error of `worst_slice`
    worst_slice: str | None = None  # as a NumPy index
    changed_count: int = 0  # of integers, booleans or strings; `relative_l2` is their fraction

    def severity(self) -> float:
        """The smallest tolerance that passes."""
        return max(self.get_tensor_severity(), self.slice_error / SLICE_ERROR_ALLOWANCE)

    def get_tensor_severity(self) -> float:
        """The smallest tolerance that passes if slices are not judged."""
        if self.mismatch:
            return math.inf
        return max(self.relative_l2, self.largest_relative / MAX_ERROR_ALLOWANCE)

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if self.changed_count:
            return f"{self.changed_count} elements differ ({self.relative_l2:.2%})"
        text = f"relative L2 error {self.relative_l2:.1e}, largest error {self.largest:.1e}"
        worst_slice = f", worst slice {self.worst_slice} with error {self.slice_error:.1e}"
        return text + worst_slice * bool(self.worst_slice)


def get_op_tolerance(spec: Op) -> float:
    """The tolerance for a fused node's types and format. Its definition rounds no input."""
    types = (
        TOLERANCES.get(to_numpy_dtype(input_type).name, 0.0)
        for index, input_type in enumerate(spec.input_types)
        if index not in spec.exact_inputs
    )
    return max(FORMAT_TOLERANCES.get(spec.format, 0.0), *types)


def compare_values(
    actual: Any,
    expected: Any,
    dtype: np.dtype[Any] | None = None,
    scales: PooledScales | None = None,
) -> Difference:
    """`dtype` is the type that the output is rounded to, if the arrays have been upcast.

    With `scales`, each slice is also judged against its own scale.
    """
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if list(actual) != list(expected):
            return Difference(mismatch=f"keys {list(actual)} instead of {list(expected)}")
        return compare_values(np.array(list(actual.values())), np.array(list(expected.values())))
    if isinstance(expected, list) and isinstance(actual, list):
        if len(actual) != len(expected):
            return Difference(mismatch=f"{len(actual)} items instead of {len(expected)}")
        parts = [compare_values(a, e, None, scales) for a, e in zip(actual, expected, strict=True)]
        return max(parts, key=Difference.severity, default=Difference())

    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return Difference(mismatch=f"shape {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.size == 0:
        return Difference()
    if not is_float(expected.dtype):
        changed_count = int(np.count_nonzero(actual != expected))
        return Difference(changed_count / expected.size, changed_count=changed_count)
    return _compare_floats(actual, expected, np.dtype(dtype or actual.dtype), scales)


def _get_absmax(values: NDArray[Any]) -> float:
    """NaN if any value is."""
    with np.errstate(invalid="ignore"):
        return float(np.maximum(values.max(), -values.min()))


def _find_compared_elements(
    actual: NDArray[Any], expected: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[np.bool_]:
    """All but the NaNs, infinities and mask fills on which both agree."""
    with np.errstate(over="ignore"):
        rounded = expected.astype(dtype)  # an upcast reference holds values that overflow dtype
    is_fill = (abs(expected) >= MIN_MASK_FILL) & _is_extreme(actual)
    return np.asarray(~(np.isnan(expected) | ((actual == rounded) & (is_fill | np.isinf(rounded)))))


def _compare_floats(
    actual: NDArray[Any], expected: NDArray[Any], dtype: np.dtype[Any], scales: PooledScales | None
) -> Difference:
    actual, expected = np.atleast_1d(actual, expected)
    row_lengths: Any = expected.shape[-1]
    if not (_get_absmax(actual) < MIN_MASK_FILL and _get_absmax(expected) < MIN_MASK_FILL):
        if (np.isnan(actual) != np.isnan(expected)).any():
            counts = f"{np.isnan(actual).sum()} against {np.isnan(expected).sum()}"
            return Difference(mismatch=f"NaN at different positions ({counts})")
        is_compared = _find_compared_elements(actual, expected, dtype)
        actual, expected = (np.where(is_compared, x, 0) for x in (actual, expected))
        if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
            return Difference(mismatch="infinities at different positions")
        row_lengths = np.maximum(is_compared.sum(-1), 1)

    expected = expected.astype(np.float64)
    error = actual.astype(np.float64) - expected
    norm, max_error = float(np.linalg.norm(expected)), _get_absmax(error)
    relative = _divide_error(np.linalg.norm(error), norm)
    if expected.shape[-1] > 1:
        # A variation as small as the output's own rounding error cannot be matched.
        rounding = float(np.spacing(np.ones((), dtype))) / 2
        fraction = rounding / TOLERANCES.get(dtype.name, FLOAT32_TOLERANCE)
        floor = norm * max(fraction, MIN_CENTERED_FRACTION)
        centered_norm = max(_compute_centered_norm(expected, row_lengths), floor)
        relative = max(
            relative, _divide_error(_compute_centered_norm(error, row_lengths), centered_norm)
        )
    max_relative_error = _divide_error(max_error, _get_absmax(expected))
    worst_slice = find_worst_slice(error, expected, dtype, scales) if scales else (0.0, None)
    return Difference(relative, max_error, max_relative_error, None, *worst_slice)


def _is_extreme(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Where a value is the tensor's lowest or highest finite one, as a fill would be."""
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=0), values.max(where=finite, initial=0)
    return np.asarray((values == low) | (values == high))


def _compute_centered_norm(values: NDArray[np.float64], row_lengths: Any) -> float:
    """The norm with each row's mean removed, so that a common offset cannot hide an error."""
    mean_squares = (values.sum(-1) ** 2 / row_lengths).sum()
    return math.sqrt(max(np.vdot(values, values) - mean_squares, 0))


def _divide_error(error: Any, scale: Any) -> float:
    if error == 0:
        return 0.0
    return float(error / scale) if scale else math.inf
