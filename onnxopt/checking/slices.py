"""Finds the slice of a tensor whose error is largest relative to the slice's own scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]

# A slice of few elements can be small by chance, while its rounding error is of the usual size.
# Its scale is therefore an upper confidence bound, which is too low with this probability.
UNDERESTIMATE_PROBABILITY = 1e-6
MIN_UNPOOLED_ELEMENTS = 64
# Of the median slice: float32's own rounding, where a slice is the result of a cancellation.
NEGLIGIBLE_ERROR = 1e-6
ACTIVATION_ERROR = 2e-7  # absolute, as in the tail of onnxruntime's Sigmoid
# Rounding turns only the few elements at a threshold into exact zeros.
MAX_ZEROED_FRACTION, MIN_ZEROED_COUNT = 0.25, 4


@dataclass(frozen=True)
class SliceSums:
    """One value for each slice along an axis."""

    squares: Sums
    nonzero_counts: Sums

    @staticmethod
    def from_array(values: NDArray[Any], axis: int) -> "SliceSums":
        counts = np.count_nonzero(_group_by_axis(values, axis), axis=(0, 2))
        return SliceSums(sum_squares(values, axis), counts.astype(np.float64))

    def get_norm_bounds(self) -> Sums:
        bounds = np.sqrt(self.squares) * UNDERESTIMATE_PROBABILITY ** (
            -1 / np.maximum(self.nonzero_counts, 1)
        )
        return np.where(self.nonzero_counts > 0, bounds, math.inf)


class PooledScales:
    """One output's slices over all samples, which bound their scales better than one does."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._arrays = [value for value in values if isinstance(value, np.ndarray) and value.size]
        self._rms_bounds: dict[int, Sums] = {}

    def get_rms_bounds(self, axis: int) -> Sums | float:
        """Infinite for an axis whose indices may mean something else in each sample."""
        layouts = {(array.ndim, array.shape[axis : axis + 1]) for array in self._arrays}
        if len(layouts) != 1 or (axis == 0 and self._arrays[0].ndim > 1):
            return math.inf
        if axis not in self._rms_bounds:
            parts = [SliceSums.from_array(array, axis) for array in self._arrays]
            pooled = SliceSums(
                np.sum([part.squares for part in parts], axis=0),
                np.sum([part.nonzero_counts for part in parts], axis=0),
            )
            bounds = pooled.get_norm_bounds() / np.sqrt(np.maximum(pooled.nonzero_counts, 1))
            self._rms_bounds[axis] = np.where(np.isnan(bounds), math.inf, bounds)
        return self._rms_bounds[axis]


def sum_squares(values: NDArray[Any], axis: int) -> Sums:
    grouped = _group_by_axis(values, axis)
    return np.asarray(np.einsum("aib,aib->i", grouped, grouped, dtype=np.float64))


def _group_by_axis(values: NDArray[Any], axis: int) -> NDArray[Any]:
    return values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)


def find_worst_slice(
    error: Sums, expected: Sums, dtype: np.dtype[Any], pooled: PooledScales
) -> tuple[float, str | None]:
    """The relative L2 error of the worst slice along any axis, and its index, as `[:, 4, :]`."""
    worst_error, worst_index = 0.0, None
    underflow = 2.0**-24 if dtype == np.float16 else float(np.finfo(np.float32).tiny)
    for axis, size in enumerate(expected.shape):
        if size == 1:
            continue
        sums, element_count = SliceSums.from_array(expected, axis), expected.size // size
        norms, bounds = np.sqrt(sums.squares), sums.get_norm_bounds()
        if element_count < MIN_UNPOOLED_ELEMENTS:
            bounds = np.minimum(bounds, pooled.get_rms_bounds(axis) * math.sqrt(element_count))
        if not (mean_norm := math.sqrt(sums.squares.mean())):
            break
        scales = np.maximum(norms, np.minimum(bounds, mean_norm))
        # A dead slice has no scale of its own.
        scales[norms == 0] = median_norm = float(np.median(norms[norms > 0]))
        absolute = min(ACTIVATION_ERROR * math.sqrt(element_count), NEGLIGIBLE_ERROR * mean_norm)
        negligible = max(
            NEGLIGIBLE_ERROR * median_norm, absolute, underflow * math.sqrt(element_count)
        )
        errors = (np.sqrt(sum_squares(error, axis)) - negligible) / scales
        if errors[index := int(errors.argmax())] > worst_error:
            indices = (str(index) if a == axis else ":" for a in range(expected.ndim))
            worst_error, worst_index = float(errors[index]), f"[{', '.join(indices)}]"
    if expected.size < MIN_UNPOOLED_ELEMENTS * max(expected.shape) and worst_error < 1:
        return _find_zeroed_element(error, expected, underflow) or (worst_error, worst_index)
    return worst_error, worst_index


def _find_zeroed_element(error: Sums, expected: Sums, underflow: float) -> tuple[float, str] | None:
    """Where slices are too small to have a scale, many exact zeros still show a fault."""
    magnitudes = abs(expected)
    is_live = magnitudes > max(underflow, NEGLIGIBLE_ERROR * magnitudes.max())
    zeroed = np.argwhere(is_live & (error == -expected))
    if len(zeroed) < max(MIN_ZEROED_COUNT, MAX_ZEROED_FRACTION * is_live.sum()):
        return None
    return 1.0, str(zeroed[0].tolist())
