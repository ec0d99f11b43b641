"""Generates plausible values for an input of a known shape."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxopt.inputs.axis_roles import AxisRoles
from onnxopt.inputs.configs import (
    InputConfig,
    Padding,
)
from onnxopt.inputs.samples import is_float
from onnxopt.inputs.signature import ModelInput

WORDS = "one", "two", "three"


@dataclass(frozen=True)
class ValueGenerator:
    """Fills the inputs of one feed."""

    rng: np.random.Generator
    config: InputConfig
    table_sizes: dict[str, int]
    roles: AxisRoles
    sequence_length: int

    def generate(self, spec: ModelInput, shape: tuple[int, ...]) -> Any:
        def generate_array() -> NDArray[Any]:
            return np.asarray(self._generate_elements(spec, shape)).astype(spec.dtype)

        if spec.key_type is not None:
            keys = WORDS if spec.key_type.hasobject else range(len(WORDS))
            return {key: generate_array().item() for key in keys}
        return [generate_array(), generate_array()] if spec.is_sequence else generate_array()

    def _generate_elements(self, spec: ModelInput, shape: tuple[int, ...]) -> ArrayLike:
        rng, padding, name = self.rng, self.config.padding, spec.name.lower()
        if spec.dtype.hasobject:
            return rng.choice(WORDS, shape)
        if table_size := self.table_sizes.get(spec.name):
            limit = np.iinfo(spec.dtype).max if spec.dtype.kind in "iu" else table_size
            return rng.integers(min(table_size, limit) or 1, size=shape)
        if shape and "mask" in name:
            return _generate_mask(shape, padding, rng)
        if is_float(spec.dtype):
            is_setting = len(shape) < 2 and re.search("scale|speed|temperature", name)
            return rng.uniform(0.6, 1.0, shape) if is_setting else rng.standard_normal(shape)
        if spec.dtype.itemsize == 1 and spec.dtype.kind in "iu":  # pixels or quantized values
            return rng.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1, shape)
        if len(shape) == 1 and (
            spec.name in self.roles.length_inputs or re.search("lens|lengths", name)
        ):
            # Longest first, as packed sequences must be, and that one fills the axis.
            return np.linspace(
                self.sequence_length, max(self.sequence_length // 3, 1), shape[0]
            ).astype(int)
        if len(shape) > 1 and "position" in name:
            return np.broadcast_to(self.config.past + np.arange(shape[-1]), shape)
        if self.config.varies_integers and spec.dtype != np.bool_:
            if len(shape) < 2:
                return rng.integers(2, 6, shape)  # 0 would be invalid as a size or a divisor
            if padding is Padding.GAPS:
                return rng.integers(10, size=shape)
        if len(shape) > 1:
            return _generate_mask(shape, padding, rng)
        if spec.dtype == np.bool_:
            # Both sides of a branch. A merged decoder reads its cache in the true one.
            return np.full(shape, padding in (Padding.RIGHT, Padding.GAPS) or self.config.past > 0)
        return np.ones(shape)  # valid as a length, a size and a count


def _generate_mask(shape: tuple[int, ...], padding: Padding, rng: np.random.Generator) -> ArrayLike:
    """Every row keeps a position, and is padded if it has two."""
    length = shape[-1]
    position = np.broadcast_to(np.arange(length), shape)
    valid_lengths = rng.integers(max(length // 2, 1), max(length, 2), (*shape[:-1], 1))
    if padding is Padding.RIGHT:
        return position < valid_lengths
    if padding is Padding.LEFT:
        return position >= length - valid_lengths
    if padding is Padding.GAPS:
        gaps = (position == length // 2) | (rng.random(shape) < 0.2)
        return np.where(position == 0, True, ~gaps)
    return np.ones(shape, np.bool_)
