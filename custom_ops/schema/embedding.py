"""An embedding lookup in a Linear's weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from .base import Op, list_enabled, require
from .formats import WeightLayout
from .linear import Linear
from .types import ElementType, Format, IndexType, TensorType, ZeroPointType


@dataclass(frozen=True)
class Embedding(Op):
    """`scale * weight[:, indices]`, with the features last. A negative index counts from the end.

    Inputs: the weight, the indices, then a block format's scales and any zero points. All but the
    indices are stored as those of `tied_linear`, so that a language model's head can share them.
    """

    SIGNATURE = (
        "embedding-{weight_type}-{output_type}-{index_type}-{format}-{scale_type}-{zero_point_type}"
    )
    PRECISIONS = ()
    HAS_HOST_INPUT = True
    WEIGHT_INPUT, DATA_INPUT, SCALES_INPUT = 1, 2, 3

    vocabulary_size: int
    features: int
    weight_type: ElementType
    output_type: ElementType
    index_type: IndexType
    weight_layout: WeightLayout
    scale: float = 1.0
    # The rest are Linear's.
    format: Format = Format.FLOAT
    block_size: int = 0
    scale_type: ElementType = ElementType.F32
    zero_point_type: ZeroPointType = ZeroPointType.NONE

    def __post_init__(self) -> None:
        require(
            self.index_type in (IndexType.I32, IndexType.I64),
            f"index_type={self.index_type} is not i32 or i64",
        )
        require(
            self.tied_linear.format.is_block_format or self.format is Format.FLOAT,
            f"format={self.format} is not supported by Embedding",
        )

    @property
    def tied_linear(self) -> Linear:
        """The Linear that multiplies by the same weight."""
        return Linear(
            self.features,
            self.vocabulary_size,
            *(self.weight_type, self.weight_type, self.weight_type),
            weight_layout=self.weight_layout,
            format=self.format,
            block_size=self.block_size,
            scale_type=self.scale_type,
            zero_point_type=self.zero_point_type,
        )

    @property
    def input_types(self) -> list[TensorType]:
        _, weight_type, _, *scale_types = self.tied_linear.input_types
        return [self.output_type, weight_type, self.index_type, *scale_types]

    def describe(self) -> list[str]:
        sizes = f"{self._describe_type()} {self.vocabulary_size} rows of {self.features}"
        return [sizes, *list_enabled({f"times {self.scale:g}": self.scale != 1})]

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        is_float = self.format is Format.FLOAT
        weight_type = input_types[self.WEIGHT_INPUT] if is_float else self.weight_type
        return replace(self, weight_type=weight_type, output_type=output_type)
