"""The overlap-add that completes a transposed convolution."""

from dataclasses import dataclass

from .base import require_sizes
from .epilogue import EpilogueOp, OperandKind, WithEpilogue
from .types import ElementType
from .window import WindowAxis, describe_window, require_window_rank


@dataclass(frozen=True)
class Col2Im(WithEpilogue):
    """`output = epilogue(sum of overlapping patches)`, channels-last.

    Each input pixel holds a patch of [window height, window width, channels]. Along an axis, tap j
    of pixel i is added to output `i * stride + j * dilation - pad_before`, so the pads crop. Where
    size and stride are equal, that is a depth-to-space.
    """

    SIGNATURE = "col2im-{input_type}-{output_type}-c{channels:d}-{window}-{epilogue}"
    PRECISIONS = ()
    DATA_INPUT = 1

    channels: int
    window: tuple[WindowAxis, ...]
    input_type: ElementType
    output_type: ElementType
    epilogue: tuple[EpilogueOp, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_window_rank(self.window)
        require_sizes(channels=self.channels, patch_size=self.patch_size)
        self._reject_operands(OperandKind.GEMM)

    @property
    def patch_size(self) -> int:
        """The input's channels."""
        height = self.window[0].size if len(self.window) == 2 else 1
        return height * self.window[-1].size * self.channels

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type, self.input_type, *self.operand_types]

    @property
    def column_count(self) -> int:
        return self.channels

    def describe(self) -> list[str]:
        return [
            f"{self.output_type} {self.channels} channels",
            describe_window(self.window),
            *self._describe_epilogue(),
        ]
