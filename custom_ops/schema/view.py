"""A reshape whose target is in its attributes."""

from dataclasses import dataclass
from enum import StrEnum, auto

from .base import Op, require, require_sizes
from .types import ElementType

MAX_VIEW_RANK = 8


class ViewAxisKind(StrEnum):
    SIZE = auto()  # `value` is the size
    AXIS = auto()  # `value` is the index of the input axis whose size it copies
    # The product of the input axes that are not copied, divided by that of the fixed sizes.
    INFERRED = auto()


@dataclass(frozen=True)
class ViewAxis:
    """One axis of a View's output, stored as `size.64`, `axis.0` or `inferred.0`."""

    kind: ViewAxisKind
    value: int = 0

    def __str__(self) -> str:
        return f"{self.kind}.{self.value}"


def parse_view_target(text: str) -> tuple[ViewAxis, ...]:
    axis_parts = (axis_text.split(".") for axis_text in text.split(",") if text)
    return tuple(ViewAxis(ViewAxisKind(kind), int(value)) for kind, value in axis_parts)


@dataclass(frozen=True)
class View(Op):
    """The input's elements, in the same order, with the shape `target`."""

    SIGNATURE = "view"
    PRECISIONS = ()
    DATA_INPUT = 1
    IS_VIEW = True
    PRESERVES_TYPE = True

    output_type: ElementType
    target: tuple[ViewAxis, ...]
    input_rank: int = 0

    def __post_init__(self) -> None:
        for rank in (self.input_rank, len(self.target)):
            require(0 <= rank <= MAX_VIEW_RANK, f"rank {rank} is not from 0 to {MAX_VIEW_RANK}")
        for size in self.get_values(ViewAxisKind.SIZE):
            require_sizes(size=size)
        axes = self.get_values(ViewAxisKind.AXIS)
        require(
            len(set(axes) & set(range(self.input_rank))) == len(axes),
            f"the copied axes {axes} are not distinct axes of input_rank={self.input_rank}",
        )
        inferred_count = len(self.get_values(ViewAxisKind.INFERRED))
        require(inferred_count <= 1, f"the target has {inferred_count} inferred axes, over 1")

    def get_values(self, kind: ViewAxisKind) -> list[int]:
        return [axis.value for axis in self.target if axis.kind is kind]

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type] * 2

    def describe(self) -> list[str]:
        formats = {"size": "{}", "axis": "axis {}", "inferred": "-1"}
        sizes = (formats[axis.kind].format(axis.value) for axis in self.target)
        return [f"{self.output_type} as [{', '.join(sizes)}]"]
