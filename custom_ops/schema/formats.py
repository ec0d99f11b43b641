"""How quantized weights are stored, and the base classes of the ops that have a weight."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar

from .base import PANEL_WIDTH, Op, require
from .epilogue import WithEpilogue
from .types import ElementType, Format, Precision, TensorType, ZeroPointType

WORD_BYTES = 4
INT8_OFFSET = 128  # is added to a stored weight: x86 multiplies unsigned bytes by signed ones
FP8_MAX = 448

# Features that share a scale.
INT16_BLOCK = 256
INT8_BLOCK = 64
# Bounds on both operands' L2 norms, so by Cauchy-Schwarz a dot product fits its accumulator.
INT16_NORM = 46340  # of a block, whose accumulator has 32 bits
INT8_NORM = 181  # of a block's even feature pairs, and of its odd ones: 16-bit accumulators
MIN_BLOCK_SIZE = 16  # of the block formats
UINT8_MAX = 255
MAX_AFFINE_K = (2**31 - 1) // UINT8_MAX**2  # no int32 accumulator of AFFINE8 can overflow
MAX_AFFINE_TAPS = 256  # an AFFINE8 Conv's tile sums all its taps at once


class WeightLayout(StrEnum):
    """PANELS is read in place on the CPU. The others serve weights that other nodes read too."""

    PANELS = auto()  # [ceil(N / PANEL_WIDTH), K, PANEL_WIDTH], padded with zeros
    KN = auto()  # [K, N]
    NK = auto()  # [N, K]


@dataclass(frozen=True)
class BlockLayout:
    """A [features, columns] weight as `(value - zero_point) * scale`, both per column and block.

    Values are unsigned, and padded with anything to whole blocks. In panels they are like a float32
    weight whose every element is a word of consecutive features. With 4 bits, byte i of a word has
    feature i in its low half and feature i + 4 in its high half, so a mask gives four adjacent
    features. WeightLayout.NK is the input B of MatMulNBits. Scales and zero points are always in
    panels.
    """

    bits: int
    columns: int
    features: int
    block_size: int

    @property
    def default_zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def block_count(self) -> int:
        return -(-self.features // self.block_size)

    @property
    def scales_shape(self) -> tuple[int, int, int]:
        """Of the zero points too."""
        return -(-self.columns // PANEL_WIDTH), self.block_count, PANEL_WIDTH

    def get_values_shape(self, weight_layout: WeightLayout) -> tuple[int, ...]:
        block_bytes = self.block_size * self.bits // 8
        if weight_layout is WeightLayout.NK:
            return self.columns, self.block_count, block_bytes
        words = self.block_count * block_bytes // WORD_BYTES
        return self.scales_shape[0], words, PANEL_WIDTH, WORD_BYTES


@dataclass(frozen=True)
class QuantizedLayout:
    """A [taps * features, columns] weight as `value * scale * smoothing_scale`, in three tensors.

    Values are in panels, like a float32 weight whose every element is a word of consecutive
    features. Each tap is padded with zeros to whole words and has its own blocks, except that FP8
    and AFFINE8 have one block in all. There is a smoothing scale for each feature of each group of
    columns. AFFINE8 has none, and is `(value + 128 - zero_point) * scale`.
    """

    format: Format
    columns: int
    features: int
    taps: int = 1
    groups: int = 1

    @property
    def elements_per_word(self) -> int:
        return WORD_BYTES // self.format.size

    @property
    def block_size(self) -> int:
        """Of the integer formats."""
        return INT16_BLOCK if self.format is Format.INT16 else INT8_BLOCK

    @property
    def panel_count(self) -> int:
        return -(-self.columns // PANEL_WIDTH)

    @property
    def values_shape(self) -> tuple[int, int, int, int]:
        words = self.taps * -(-self.features // self.elements_per_word)
        return self.panel_count, words, PANEL_WIDTH, self.elements_per_word

    @property
    def scales_shape(self) -> tuple[int, int, int]:
        has_one_block = self.format in (Format.FP8, Format.AFFINE8)
        blocks = 1 if has_one_block else self.taps * -(-self.features // self.block_size)
        return self.panel_count, blocks, PANEL_WIDTH

    @property
    def smoothing_scales_shape(self) -> tuple[int]:
        return (self.groups * self.features,)


class WithWeight(Op):
    """An op whose GEMMs multiply its data input by a constant weight."""

    OPTIONAL: ClassVar[tuple[str, ...]] = ("format",)
    WEIGHT_INPUT = 1
    HAS_HOST_INPUT = True

    input_type: ElementType
    weight_type: ElementType  # a device that lacks the format dequantizes the weight to it

    @property
    @abstractmethod
    def quantized_layout(self) -> QuantizedLayout:
        """Of the weight that multiplies the data input."""

    @property
    @abstractmethod
    def scales_input(self) -> int:
        """The index of a quantized weight's scales. Its smoothing scales follow."""

    @property
    def feature_axis(self) -> int:
        """The axis of the data input that the weight contracts."""
        return -1

    def _get_operand_type(self) -> TensorType:
        return self.weight_type


class WeightedGemm(WithWeight, WithEpilogue):
    """Inputs: weight, input, then those of `scale_types`, then the epilogue's operands.

    In AFFINE8 the input is quantized to uint8 with `input_scale` and `input_zero_point`. Without
    a scale, both come from the whole input's range, as in DynamicQuantizeLinear.
    """

    OPTIONAL = (*WithWeight.OPTIONAL, "zero_point_type", "input_scale", "input_zero_point")
    PRECISIONS = tuple(precision for precision in Precision if precision is not Precision.INT4)
    DATA_INPUT, SCALES_INPUT, SMOOTHING_SCALES_INPUT = 2, 3, 4

    zero_point_type: ZeroPointType
    input_scale: float
    input_zero_point: int

    @property
    def has_dynamic_input_scale(self) -> bool:
        """Every output row then depends on every input row."""
        return self.format is Format.AFFINE8 and not self.input_scale

    @property
    def required_opset(self) -> int | None:
        return 4 if self.format is Format.AFFINE8 else None

    @property
    def input_types(self) -> list[TensorType]:
        weight_type = self.weight_type if self.format is Format.FLOAT else self.format
        gemm_types = [weight_type, self.input_type, *self.scale_types]
        return [self.output_type, *gemm_types, *self.operand_types]

    @property
    def scale_types(self) -> list[TensorType]:
        """Of a quantized weight's scales, and of its smoothing scales or zero points."""
        if self.format is Format.AFFINE8:
            has_zero_points = self.zero_point_type is not ZeroPointType.NONE
            return [ElementType.F32, *[self.zero_point_type] * has_zero_points]
        return [] if self.format is Format.FLOAT else [ElementType.F32, ElementType.F32]

    @property
    def scales_input(self) -> int:
        return self.SCALES_INPUT

    @property
    def signature(self) -> str:
        """CUDA kernels get an int16 weight dequantized, so that format needs no suffix."""
        has_suffix = self.format in (Format.INT8, Format.FP8, Format.AFFINE8)
        return super().signature + f"-{self.format}" * has_suffix

    def _validate_affine_attributes(self) -> None:
        scale, zero_point = self.input_scale, self.input_zero_point
        if self.format is not Format.AFFINE8:
            require(
                not scale and not zero_point,
                f"input_scale={scale} and input_zero_point={zero_point} need format=affine8",
            )
            return
        require(0 <= scale < math.inf, f"input_scale={scale} is negative or not finite")
        require(
            0 <= zero_point <= UINT8_MAX,
            f"input_zero_point={zero_point} is not between 0 and {UINT8_MAX}",
        )
        require(
            self.zero_point_type is not ZeroPointType.F32,
            "zero_point_type=f32 is not supported by format=affine8",
        )
        layout = self.quantized_layout
        require(layout.groups == 1, f"groups={layout.groups} is not supported by format=affine8")
        require(layout.taps <= MAX_AFFINE_TAPS, f"{layout.taps} taps are over {MAX_AFFINE_TAPS}")
        k_size = layout.taps * layout.features
        require(k_size <= MAX_AFFINE_K, f"K={k_size} is over {MAX_AFFINE_K}, and could overflow")

    def _describe_type(self) -> str:
        return super()._describe_type() + " (dynamic)" * self.has_dynamic_input_scale
