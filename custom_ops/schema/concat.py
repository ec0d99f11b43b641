"""Concatenation."""

from dataclasses import dataclass

from .base import Op, require, require_sizes
from .types import ElementType


@dataclass(frozen=True)
class Concat(Op):
    """Its inputs, one after another along `axis`. Their other sizes must be equal.

    As in onnxruntime, they are ignored for an input of size 0 along `axis`, or if all are empty.
    In a region, the producers write into the output where they can, and nothing is copied.
    """

    SIGNATURE = "concat"
    PRECISIONS = ()
    DATA_INPUT = 1
    PRESERVES_TYPE = True

    output_type: ElementType
    input_count: int
    axis: int = 0

    def __post_init__(self) -> None:
        require_sizes(input_count=self.input_count)
        require(self.axis >= 0, f"axis={self.axis} is negative")

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type] * (1 + self.input_count)

    @property
    def data_inputs(self) -> range:
        return range(self.DATA_INPUT, self.DATA_INPUT + self.input_count)

    def describe(self) -> list[str]:
        return [f"{self.output_type} of {self.input_count} along axis {self.axis}"]
