"""A GEMM of two run-time values."""

import math
from dataclasses import dataclass

from .base import Shapes
from .epilogue import EpilogueOp, OperandKind, WithEpilogue
from .types import ElementType, IndexType, Precision


@dataclass(frozen=True)
class BatchedMatMul(WithEpilogue):
    """`output = epilogue(left @ right)` for two run-time values. Inputs: left, right.

    Both have at least two axes, and the others broadcast. Operands broadcast with the result, and
    may enlarge every axis but the last.
    """

    SIGNATURE = "batched-{input_type}-{output_type}-t{transpose_right:d}-{epilogue}"
    PRECISIONS = (Precision.FP16, Precision.BF16)
    LEFT_INPUT, RIGHT_INPUT = 1, 2

    input_type: ElementType
    output_type: ElementType
    transpose_right: bool = False  # the right operand comes as [..., N, K]
    epilogue: tuple[EpilogueOp, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reject_operands(OperandKind.COLUMN, OperandKind.GEMM)

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        return [self.output_type, self.input_type, self.input_type, *self.operand_types]

    @property
    def data_inputs(self) -> list[int]:
        return [self.LEFT_INPUT, self.RIGHT_INPUT]

    @property
    def column_count(self) -> None:
        return None

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        return math.prod(outputs[0]) * inputs[self.LEFT_INPUT][-1]

    def describe(self) -> list[str]:
        transpose = ["transposed right"] * self.transpose_right
        return [self._describe_type(), *transpose, *self._describe_epilogue()]
