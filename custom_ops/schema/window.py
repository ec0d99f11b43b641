"""What the NHWC ops share: layouts, and the windows of convolutions and pools.

Their tensors are [batch, height, width, channels], or [batch, width, channels] with one spatial
axis.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

from .base import require

MAX_WINDOW = 2**15  # of a kernel size, stride, dilation or pad


class ImageLayout(StrEnum):
    CHANNELS_LAST = auto()
    CHANNELS_FIRST = auto()  # as in standard ONNX; only at the boundary of a fused region


class Padding(StrEnum):
    EXPLICIT = auto()
    SAME_UPPER = auto()  # enough for ceil(size / stride) outputs, with an odd pad at the end
    SAME_LOWER = auto()


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one spatial axis, stored as its five numbers: `3.2.1.1.1`."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    def __post_init__(self) -> None:
        lowest = min(self.size - 1, self.stride - 1, self.dilation - 1, *self.numbers)
        require(lowest >= 0 and max(self.numbers) <= MAX_WINDOW, f"malformed window {self}")

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.size, self.stride, self.dilation, self.pad_before, self.pad_after

    @property
    def dilated_size(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def __str__(self) -> str:
        return ".".join(map(str, self.numbers))


def parse_window(text: str) -> tuple[WindowAxis, ...]:
    axes = [axis_text.split(".") for axis_text in text.split(",")] if text else []
    require(all(len(numbers) == 5 for numbers in axes), f"window={text!r} is malformed")
    return tuple(WindowAxis(*map(int, numbers)) for numbers in axes)


def require_window_rank(window: tuple[WindowAxis, ...]) -> None:
    require(len(window) in (1, 2), f"the window has {len(window)} axes, not 1 or 2")


def describe_window(window: tuple[WindowAxis, ...]) -> str:
    def join_axes(field: str) -> str:
        return "x".join(str(getattr(axis, field)) for axis in window)

    shown = [f for f in ("stride", "dilation") if any(getattr(a, f) > 1 for a in window)]
    return " ".join([join_axes("size"), *(f"{field} {join_axes(field)}" for field in shown)])
