"""Zeros at padded positions."""

from dataclasses import dataclass

from .base import Op, require_sizes
from .types import ElementType, IndexType, TensorType


@dataclass(frozen=True)
class MaskRows(Op):
    """`where(mask[:, :, None] != 0, input, 0)`.

    Inputs: the input, [batch, length, features], and the mask, [batch, length]. They broadcast
    along both of the mask's axes.
    """

    SIGNATURE = "mask-rows-{mask_type}"
    PRECISIONS = ()
    DATA_INPUT, MASK_INPUT = 1, 2
    PRESERVES_TYPE = True

    output_type: ElementType
    features: int
    mask_type: IndexType

    def __post_init__(self) -> None:
        require_sizes(features=self.features)

    @property
    def input_types(self) -> list[TensorType]:
        return [self.output_type, self.output_type, self.mask_type]

    def describe(self) -> list[str]:
        return [f"{self.output_type} {self.features}", f"{self.mask_type} mask"]
