"""Resizing."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from .base import Op, require_sizes, stored_as, to_words
from .types import ElementType, IndexType


class Sampling(StrEnum):
    """Where output i reads, in float32 arithmetic with scale = output size / input size."""

    NEAREST = auto()  # at floor(i / scale)
    LINEAR = auto()  # around (i + 0.5) / scale - 0.5, clamped to the image
    LINEAR_CORNERS = auto()  # around i * (input size - 1) / (output size - 1), or at 0


@dataclass(frozen=True)
class Resize(Op):
    """Resamples a channels-last image with two spatial axes. Inputs: sizes, input."""

    SIGNATURE = "resize-{sampling}-{input_type}-{output_type}-c{channels:d}"
    PRECISIONS = ()
    SIZES_INPUT, DATA_INPUT = 1, 2
    HAS_HOST_INPUT = True

    sampling: Sampling
    channels: int
    input_type: ElementType
    output_type: ElementType
    # Whether the two sizes multiply the input's, instead of being the output's.
    uses_scales: bool = field(default=False, metadata=stored_as("multiplies"))

    def __post_init__(self) -> None:
        require_sizes(channels=self.channels)

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        return [self.output_type, IndexType.I64, self.input_type]

    def describe(self) -> list[str]:
        return [f"{self.output_type} {to_words(self.sampling)} of {self.channels} channels"]
