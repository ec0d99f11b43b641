"""Group and instance normalization."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from .base import MAX_FEATURES, list_enabled, require, require_sizes
from .epilogue import EpilogueOp, OperandKind, WithEpilogue
from .types import ElementType


@dataclass(frozen=True)
class GroupNorm(WithEpilogue):
    """`output = epilogue(normalize(input + addend) * scale + bias)`, channels-last.

    The input is [batch, ..., channels]. Each sample has one mean and variance per group of adjacent
    channels. The parameters are a float32 [2, channels]: the scale and the bias. The addend is
    [batch or 1, width], of which the op reads `channels` columns from `addend_offset` on.
    """

    SIGNATURE = (
        "group_norm-{input_type}-{output_type}-c{channels:d}-g{groups:d}-{addend_type}-{epilogue}"
    )
    PRECISIONS = ()
    DATA_INPUT, PARAMETERS_INPUT, ADDEND_INPUT = 1, 2, 3

    channels: int
    groups: int
    epsilon: float
    input_type: ElementType
    output_type: ElementType
    has_addend: bool = False
    addend_type: ElementType = ElementType.F32
    addend_offset: int = 0
    epilogue: tuple[EpilogueOp, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(channels=self.channels, groups=self.groups)
        require(
            self.channels % self.groups == 0,
            f"channels={self.channels} is not divisible by groups={self.groups}",
        )
        require(
            0 <= self.addend_offset <= MAX_FEATURES,
            f"addend_offset={self.addend_offset} is not between 0 and {MAX_FEATURES}",
        )
        self._reject_operands(OperandKind.GEMM)

    @property
    def input_types(self) -> list[ElementType]:
        addend = [self.addend_type] * self.has_addend
        return [self.output_type, self.input_type, ElementType.F32, *addend, *self.operand_types]

    @property
    def column_count(self) -> int:
        return self.channels

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        addend_type = input_types[self.ADDEND_INPUT] if self.has_addend else self.addend_type
        return replace(super().with_types(input_types, output_type), addend_type=addend_type)

    def describe(self) -> list[str]:
        return [
            f"{self.output_type} {self.channels} channels in {self.groups} groups",
            *list_enabled({"addend per sample": self.has_addend}),
            *self._describe_epilogue(),
        ]
