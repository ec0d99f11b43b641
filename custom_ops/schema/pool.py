"""Pooling."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from .base import Op, require, require_sizes, stored_as, to_words
from .types import ElementType, IndexType
from .window import Padding, WindowAxis, describe_window, require_window_rank


class PoolKind(StrEnum):
    MAX = auto()
    AVERAGE = auto()  # of the values inside the image
    PADDED_AVERAGE = auto()  # the pads count as zeros
    GLOBAL_MAX = auto()
    GLOBAL_AVERAGE = auto()


@dataclass(frozen=True)
class Pool(Op):
    """Reduces windows of a channels-last image. A global pool leaves spatial axes of size 1."""

    SIGNATURE = "pool-{kind}-{input_type}-{output_type}-c{channels:d}-{window}"
    PRECISIONS = ()
    DATA_INPUT = 1

    kind: PoolKind
    channels: int
    window: tuple[WindowAxis, ...]  # for a global pool, only its length counts
    input_type: ElementType
    output_type: ElementType
    padding: Padding = Padding.EXPLICIT
    # Whether a last window may overhang the pad, if it starts in the image.
    ceil_mode: bool = field(default=False, metadata=stored_as("rounds_up"))

    def __post_init__(self) -> None:
        require_sizes(channels=self.channels)
        require_window_rank(self.window)
        for axis in self.window:
            require(axis.dilation == 1, f"dilation={axis.dilation} is not supported")
            pad = max(axis.pad_before, axis.pad_after)
            require(pad < axis.size, f"pad={pad} is not smaller than kernel size {axis.size}")

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        return [self.output_type, self.input_type]

    def describe(self) -> list[str]:
        window = [] if self.kind.startswith("global") else [describe_window(self.window)]
        return [f"{self.output_type} {to_words(self.kind)} of {self.channels} channels", *window]
