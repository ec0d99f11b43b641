"""An epilogue on its own."""

from dataclasses import dataclass

from .base import require, require_sizes, to_words
from .epilogue import EpilogueOp, OperandKind, WithEpilogue
from .types import ElementType, IndexType
from .window import ImageLayout


@dataclass(frozen=True)
class Pointwise(WithEpilogue):
    """`output = epilogue(input)`, which may also change the type and the layout.

    The epilogue ops see the value channels-last, at any rank, and their operands broadcast to that.
    """

    SIGNATURE = (
        "pointwise-{input_type}-{output_type}-{input_layout}-{output_layout}"
        "-c{channels:d}-{epilogue}"
    )
    PRECISIONS = ()
    DATA_INPUT = 1

    channels: int
    input_type: ElementType
    output_type: ElementType
    input_layout: ImageLayout = ImageLayout.CHANNELS_LAST
    output_layout: ImageLayout = ImageLayout.CHANNELS_LAST
    epilogue: tuple[EpilogueOp, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(channels=self.channels)
        require(
            ImageLayout.CHANNELS_LAST in (self.input_layout, self.output_layout),
            "input_layout and output_layout are both channels_first",
        )
        self._reject_operands(OperandKind.GEMM)

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        return [self.output_type, self.input_type, *self.operand_types]

    @property
    def column_count(self) -> int:
        return self.channels

    def describe(self) -> list[str]:
        transpose = f"{to_words(self.input_layout)} -> {to_words(self.output_layout)}"
        return [
            f"{self.output_type} {self.channels} channels",
            *[transpose] * (self.input_layout is not self.output_layout),
            *self._describe_epilogue(),
        ]
