"""Class tokens."""

from dataclasses import dataclass

from .base import Op, require_sizes
from .types import ElementType


@dataclass(frozen=True)
class PrependTokens(Op):
    """Puts the same rows before each sequence.

    Inputs: the prefix, [token_count, features], and the input, [batch, length, features].
    """

    SIGNATURE = "prepend-tokens"
    PRECISIONS = ()
    PREFIX_INPUT, DATA_INPUT = 1, 2
    PRESERVES_TYPE = True

    output_type: ElementType
    token_count: int
    features: int

    def __post_init__(self) -> None:
        require_sizes(token_count=self.token_count, features=self.features)

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type] * 3

    def describe(self) -> list[str]:
        return [f"{self.output_type} {self.token_count} x {self.features}"]
