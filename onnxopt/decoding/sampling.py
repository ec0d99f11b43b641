"""Selects the next token from its logits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxopt.custom_ops.support.errors import OnnxoptError

_NUMBER_TYPES = int, float, np.integer, np.floating
_BLOCK_SIZE = 256
_MAX_INVERSE_TEMPERATURE = 1e30  # finite in float32


def select_greedily(logits: NDArray[Any]) -> NDArray[np.int64]:
    """The index of each row's maximum."""
    if logits.itemsize != 2:
        return np.asarray(logits.argmax(-1))
    # NumPy does not vectorize 16-bit floats. Their bits are ordered as integers are, and in
    # reverse if negative.
    bits = logits.view(np.int16)
    return np.asarray(np.where(bits.max(-1) >= 0, bits.argmax(-1), bits.argmin(-1)))


class Sampler:
    """Applies the temperature, then `top_k`, then `top_p`. Each sequence has its own generator."""

    def __init__(
        self,
        batch_size: int,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not (isinstance(temperature, _NUMBER_TYPES) and 0 <= temperature < math.inf):
            raise OnnxoptError(f"temperature={temperature!r} is invalid. Give 0 or more.")
        if top_p is not None and not (isinstance(top_p, _NUMBER_TYPES) and 0 < top_p <= 1):
            raise OnnxoptError(f"top_p={top_p!r} is invalid. Give a number in (0, 1].")
        if top_k is not None:
            require_integer("top_k", top_k, 1)
        if seed is not None:
            require_integer("seed", seed, 0)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, top_p
        self._generators = np.random.default_rng(seed).spawn(batch_size)

    def select_tokens(self, logits: NDArray[Any]) -> NDArray[np.int64]:
        tokens = select_greedily(logits)
        maxima = [float(logits[row, token]) for row, token in enumerate(tokens.tolist())]
        if not math.isfinite(sum(maxima)):
            raise OnnxoptError(f"The logits are not finite: their maxima are {maxima}.")
        if not self._temperature:
            return tokens
        return np.array(list(map(self._draw_token, logits, maxima, self._generators)))

    def _draw_token(self, logits: NDArray[Any], maximum: float, rng: np.random.Generator) -> int:
        weights = np.subtract(logits, maximum, dtype=np.float32)
        candidates = None
        if self._top_k and self._top_k < len(weights):
            threshold = np.partition(weights, -self._top_k)[-self._top_k]
            weights = weights[candidates := np.flatnonzero(weights >= threshold)]
        with np.errstate(over="ignore"):  # a tiny temperature gives -inf, and so a weight of 0
            weights *= min(1 / self._temperature, _MAX_INVERSE_TEMPERATURE)
        np.exp(weights, out=weights)
        if self._top_p and self._top_p < 1:
            weights *= weights >= _find_nucleus_threshold(weights, self._top_p)
        # A block and then an element of it, because a cumulative sum is not vectorized.
        block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE))
        start = _BLOCK_SIZE * _draw_index(block_sums, rng)
        index = start + _draw_index(weights[start : start + _BLOCK_SIZE], rng)
        return index if candidates is None else int(candidates[index])


def _find_nucleus_threshold(weights: NDArray[np.float32], top_p: float) -> float:
    """The smallest of the fewest weights that have the share `top_p` of the total."""
    total = float(weights.sum())
    # All smaller weights have a share below 1 - top_p, so they need no sorting.
    largest = np.sort(weights[weights >= min((1 - top_p) * total / len(weights), 1)])[::-1]
    count = np.searchsorted(largest.cumsum(dtype=np.float64), top_p * total)
    return float(largest[min(int(count), len(largest) - 1)])


def _draw_index(weights: NDArray[np.float32], rng: np.random.Generator) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, rng.random() * sums[-1], side="right"))


def require_integer(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int | np.integer) or int(value) < minimum:
        raise OnnxoptError(f"{name}={value!r} is invalid. Give an integer of at least {minimum}.")
