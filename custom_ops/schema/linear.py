"""A GEMM with a constant weight."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from .base import PANEL_WIDTH, Shapes, require, require_sizes
from .epilogue import EpilogueOp, OperandKind
from .formats import MIN_BLOCK_SIZE, BlockLayout, QuantizedLayout, WeightedGemm, WeightLayout
from .types import ElementType, Format, Precision, TensorType, ZeroPointType


class InputNorm(StrEnum):
    """A normalization of each input row, whose float32 parameters precede the epilogue operands."""

    NONE = auto()
    RMS = auto()  # [1, K]: the scale
    LAYER = auto()  # [2, K]: the scale and the bias


@dataclass(frozen=True)
class Linear(WeightedGemm):
    """`output = epilogue(input_norm(input) @ weight)`, broadcast as NumPy does.

    A gated node has one epilogue op with a GEMM operand. Its weight has twice the panels: those of
    the first GEMM at even indices, each followed by the second GEMM's for the same columns.
    """

    SIGNATURE = (
        "linear-{input_type}-{weight_type}-{output_type}"
        "-k{in_features:d}-n{out_features:d}-{epilogue}[input_norm?-{input_norm}]"
        "[block_size?-{format}x{block_size:d}][scale_type?-s{scale_type}]"
        "[zero_point_type?-z{zero_point_type}][input_scale?-static]"
    )
    OPTIONAL = (*WeightedGemm.OPTIONAL, "input_norm", "epsilon")
    OPTIONAL += ("block_size", "scale_type", "may_quantize_input")
    PRECISIONS = tuple(Precision)

    in_features: int
    out_features: int
    input_type: ElementType
    weight_type: ElementType
    output_type: ElementType
    weight_layout: WeightLayout = WeightLayout.PANELS
    epilogue: tuple[EpilogueOp, ...] = ()
    format: Format = Format.FLOAT
    input_norm: InputNorm = InputNorm.NONE
    epsilon: float = 0.0  # of `input_norm`
    # The rest are of the block formats.
    block_size: int = 0
    scale_type: ElementType = ElementType.F32
    zero_point_type: ZeroPointType = ZeroPointType.NONE
    may_quantize_input: bool = False  # to int8 with a scale per block, as accuracy_level=4 permits
    # Of AFFINE8.
    input_scale: float = 0.0
    input_zero_point: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(in_features=self.in_features, out_features=self.out_features)
        gate_count = sum(op.kind is OperandKind.GEMM for op in self.epilogue)
        require(gate_count <= 1, f"the epilogue has {gate_count} GEMM operands, not 0 or 1")
        is_block_format, size = self.format.is_block_format, self.block_size
        is_nk = self.weight_layout is WeightLayout.NK
        require(
            self.weight_layout is WeightLayout.PANELS
            or (not gate_count and (self.format is Format.FLOAT or (is_block_format and is_nk))),
            f"weight_layout={self.weight_layout}, but a gated or quantized weight needs panels",
        )
        if is_block_format:
            require_sizes(block_size=size)
            require(
                size >= MIN_BLOCK_SIZE and size.bit_count() == 1,
                f"block_size={size} is not a power of 2 of at least {MIN_BLOCK_SIZE}",
            )
        else:
            require(not size, f"block_size={size}, but format={self.format} has no such blocks")
        self._validate_affine_attributes()
        require(
            self.format is not Format.AFFINE8 or self.input_norm is InputNorm.NONE,
            f"input_norm={self.input_norm} is not supported by format=affine8",
        )

    @property
    def required_opset(self) -> int | None:
        needs_opset_3 = self.input_norm is not InputNorm.NONE or self.format.is_block_format
        return 3 if needs_opset_3 else super().required_opset

    @property
    def scale_types(self) -> list[TensorType]:
        if not self.format.is_block_format:
            return super().scale_types
        has_zero_points = self.zero_point_type is not ZeroPointType.NONE
        return [self.scale_type, *[self.zero_point_type] * has_zero_points]

    @property
    def input_types(self) -> list[TensorType]:
        types = super().input_types
        if self.input_norm is not InputNorm.NONE:
            types.insert(self.norm_input, ElementType.F32)
        return types

    @property
    def norm_input(self) -> int:
        """The index of `input_norm`'s parameters."""
        return len(super().input_types) - len(self.operand_types)

    @property
    def is_gated(self) -> bool:
        return any(op.kind is OperandKind.GEMM for op in self.epilogue)

    @property
    def quantized_layout(self) -> QuantizedLayout:
        gated_columns = 2 * (self.out_features + -self.out_features % PANEL_WIDTH)
        return QuantizedLayout(
            self.format, gated_columns if self.is_gated else self.out_features, self.in_features
        )

    @property
    def block_layout(self) -> BlockLayout:
        bits = 4 if self.format is Format.BLOCK4 else 8
        return BlockLayout(bits, self.quantized_layout.columns, self.in_features, self.block_size)

    @property
    def column_count(self) -> int:
        return self.out_features

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        return math.prod(outputs[0]) * self.in_features * (1 + self.is_gated)

    def describe(self) -> list[str]:
        sizes = f"{self._describe_type()} {self.in_features} -> {self.out_features}"
        norm = [f"{self.input_norm} norm first"] * (self.input_norm is not InputNorm.NONE)
        return [sizes, *norm, *self._describe_epilogue()]
