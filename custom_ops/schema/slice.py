"""A fixed range of one axis."""

from dataclasses import dataclass

from .base import Op, require, require_sizes
from .types import ElementType


@dataclass(frozen=True)
class Slice(Op):
    """`size` indices of `axis` from `start` on, all of which must exist.

    In a region, the consumers read the input where they can, and nothing is copied.
    """

    SIGNATURE = "slice"
    PRECISIONS = ()
    DATA_INPUT = 1
    PRESERVES_TYPE = True

    output_type: ElementType
    size: int
    start: int = 0
    axis: int = 0

    def __post_init__(self) -> None:
        require_sizes(size=self.size)
        require(self.start >= 0, f"start={self.start} is negative")
        require(self.axis >= 0, f"axis={self.axis} is negative")

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type] * 2

    def describe(self) -> list[str]:
        return [f"{self.output_type} {self.start}:{self.start + self.size} of axis {self.axis}"]
