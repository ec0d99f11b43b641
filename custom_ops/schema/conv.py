"""Convolution."""

import math
from dataclasses import dataclass

from .base import Shapes, list_enabled, require, require_sizes
from .epilogue import EpilogueOp, OperandKind
from .formats import QuantizedLayout, WeightedGemm
from .types import ElementType, Format, ZeroPointType
from .window import ImageLayout, Padding, WindowAxis, describe_window, require_window_rank


@dataclass(frozen=True)
class Conv(WeightedGemm):
    """`output = epilogue(convolution)`, channels-last.

    The weight is a matrix in panels, with a column for each output channel. Its rows run over the
    window's height, its width and then one group's input channels. Operands broadcast to the
    output.
    """

    SIGNATURE = (
        "conv-{input_type}-{weight_type}-{output_type}-{input_layout}"
        "-c{in_channels:d}-n{out_channels:d}-g{groups:d}-{window}-{padding}-{epilogue}"
        "[zero_point_type?-z{zero_point_type}][input_scale?-static]"
    )

    in_channels: int
    out_channels: int
    window: tuple[WindowAxis, ...]
    input_type: ElementType
    weight_type: ElementType
    output_type: ElementType
    groups: int = 1
    padding: Padding = Padding.EXPLICIT  # if automatic, the window's own pads are ignored
    input_layout: ImageLayout = ImageLayout.CHANNELS_LAST
    epilogue: tuple[EpilogueOp, ...] = ()
    format: Format = Format.FLOAT
    # Of AFFINE8.
    zero_point_type: ZeroPointType = ZeroPointType.NONE
    input_scale: float = 0.0
    input_zero_point: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.format.is_block_format, f"format={self.format} is not supported by Conv")
        channels = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        require_sizes(**channels, groups=self.groups)
        require_window_rank(self.window)
        for name, count in channels.items():
            require(
                count % self.groups == 0, f"{name}={count} is not divisible by groups={self.groups}"
            )
        require_sizes(gemm_k=self.gemm_k)
        self._reject_operands(OperandKind.GEMM)
        self._validate_affine_attributes()

    @property
    def gemm_k(self) -> int:
        """The reduction length of the implicit GEMM."""
        taps = self.window[0].size * (self.window[1].size if len(self.window) == 2 else 1)
        return taps * self.in_channels // self.groups

    @property
    def quantized_layout(self) -> QuantizedLayout:
        features = self.in_channels // self.groups
        taps = self.gemm_k // features
        return QuantizedLayout(self.format, self.out_channels, features, taps, self.groups)

    @property
    def column_count(self) -> int:
        return self.out_channels

    @property
    def feature_axis(self) -> int:
        return 1 if self.input_layout is ImageLayout.CHANNELS_FIRST else -1

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        return math.prod(outputs[0]) * self.gemm_k

    def describe(self) -> list[str]:
        options = {
            f"{self.groups} groups": self.groups > 1,
            "from channels first": self.input_layout is ImageLayout.CHANNELS_FIRST,
        }
        return [
            f"{self._describe_type()} {self.in_channels} -> {self.out_channels}",
            describe_window(self.window),
            *list_enabled(options),
            *self._describe_epilogue(),
        ]
