"""Pooling over the tokens of each sequence."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

from .base import MAX_FEATURES, SIGNED, Op, require, require_sizes, to_words
from .types import ElementType, IndexType, MaskType, TensorType


class TokenPoolKind(StrEnum):
    POSITION = auto()  # row `position`; a negative one counts from the end
    INDEX = auto()  # likewise, row `index[sequence]`
    MEAN = auto()  # 0 for an empty sequence
    # The kinds from here on read a mask, whose sum over a sequence is its `count`.
    MASKED_MEAN = auto()  # sum(input * mask) / max(count, min_count)
    SELECTED_MEAN = auto()  # sum(where(mask != 0, input, 0)) / max(count, min_count)
    MASKED_MAX = auto()  # max(where(mask != 0, input, fill))


class MaskExpansion(StrEnum):
    """The length to which a mask of one column is expanded before it is counted."""

    NONE = auto()
    TOKENS = auto()  # the input's
    REFERENCE = auto()  # that of a further input, [batch, length], of which only the shape is read


@dataclass(frozen=True)
class TokenPool(Op):
    """Reduces [batch, length, features] to [batch, features].

    Inputs: the input, then the mask and the reference if any. The mask is [batch, length], and
    broadcasts with the input along both axes.

    INDEX takes an int64 vector instead of a mask, and has an output row for each of its elements.
    The input has at least that many sequences, or one that broadcasts.
    """

    SIGNATURE = "token-pool-{kind}-{input_type}-{output_type}"
    PRECISIONS = ()
    DATA_INPUT, MASK_INPUT, REFERENCE_INPUT = 1, 2, 3
    INDEX_INPUT = 2

    kind: TokenPoolKind
    features: int
    input_type: ElementType
    output_type: ElementType
    position: int = field(default=0, metadata=SIGNED)
    mask_type: MaskType = MaskType.I64
    min_count: float = -math.inf
    fill: float = -math.inf
    mask_expansion: MaskExpansion = MaskExpansion.NONE
    reference_type: MaskType = MaskType.I64

    def __post_init__(self) -> None:
        require_sizes(features=self.features)
        require(
            abs(self.position) <= MAX_FEATURES,
            f"position={self.position} is not between -{MAX_FEATURES} and {MAX_FEATURES}",
        )
        require(
            self.mask_expansion is MaskExpansion.NONE or self.is_masked_mean,
            f"kind={self.kind} cannot have mask_expansion={self.mask_expansion}",
        )

    @property
    def has_mask(self) -> bool:
        return not self.reads_one_token and self.kind is not TokenPoolKind.MEAN

    @property
    def reads_one_token(self) -> bool:
        return self.kind in (TokenPoolKind.POSITION, TokenPoolKind.INDEX)

    @property
    def is_masked_mean(self) -> bool:
        return self.kind in (TokenPoolKind.MASKED_MEAN, TokenPoolKind.SELECTED_MEAN)

    @property
    def input_types(self) -> list[TensorType]:
        return [
            self.output_type,
            self.input_type,
            *[IndexType.I64] * (self.kind is TokenPoolKind.INDEX),
            *[self.mask_type] * self.has_mask,
            *[self.reference_type] * (self.mask_expansion is MaskExpansion.REFERENCE),
        ]

    def describe(self) -> list[str]:
        position = f" {self.position}" * (self.kind is TokenPoolKind.POSITION)
        return [f"{self.output_type} {to_words(self.kind)}{position} of {self.features} features"]
