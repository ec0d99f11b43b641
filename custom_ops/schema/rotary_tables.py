"""The cosines and sines that rotary position embeddings read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, Self

from .base import Op, require, require_sizes, to_words
from .types import ElementType, IndexType


class TableSource(StrEnum):
    FREQUENCIES = auto()  # one float32 input, [width]: `scale * cos(position * frequency)`
    LOOKUP = auto()  # two inputs of the output's type, [rows, width]: row `position` of each


@dataclass(frozen=True)
class RotaryTables(Op):
    """cos and sin at each position. Inputs: the positions, then those of `source`.

    The positions have any shape, and both outputs that shape and a last axis of `width`. An angle
    is one float32 product. In a lookup, a negative position counts from the end.
    """

    SIGNATURE = "rotary-tables-{source}-{position_type}-{output_type}"
    PRECISIONS = ()
    DATA_INPUT, SOURCE_INPUT = 1, 2
    MAX_OUTPUT_COUNT = 2

    source: TableSource
    width: int
    position_type: IndexType
    output_type: ElementType
    scale: float = 1.0  # a lookup ignores it

    def __post_init__(self) -> None:
        require_sizes(width=self.width)
        require(
            self.position_type in (IndexType.I32, IndexType.I64),
            f"position_type={self.position_type} is not i32 or i64",
        )

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        is_lookup = self.source is TableSource.LOOKUP
        source_types = [self.output_type] * 2 if is_lookup else [ElementType.F32]
        return [self.output_type, self.position_type, *source_types]

    @property
    def output_count(self) -> int:
        return self.MAX_OUTPUT_COUNT

    def describe(self) -> list[str]:
        return [f"{self.output_type} {self.width} wide", to_words(self.source)]

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        return replace(self, output_type=output_type)
