"""Epilogues: the short programs that follow a GEMM."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, Self

from .base import Op, require, to_attribute_value
from .types import ElementType

MAX_EPILOGUE_OPS = 8  # keeps a signature short enough to be a file name


class Operation(StrEnum):
    """What an epilogue op does to the running value. `common/epilogue.h` has the arithmetic."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    RELU = auto()
    CLIP = auto()
    LEAKY_RELU = auto()
    SIGMOID = auto()
    TANH = auto()
    GELU = auto()
    GELU_TANH = auto()
    QUICK_GELU = auto()
    SILU = auto()
    HARD_SIGMOID = auto()
    HARD_SWISH = auto()
    QUANTIZE = auto()  # QuantizeLinear to uint8, then DequantizeLinear


class OperandKind(StrEnum):
    """The right-hand side of an arithmetic op."""

    NONE = auto()  # the op is an activation
    SCALAR = auto()  # one entry of the node's parameters
    COLUMN = auto()  # a node input with one value per output feature
    TENSOR = auto()  # a node input of any shape that broadcasts with the result
    GEMM = "product"  # a second GEMM of the same input, plus a node input as its bias column


ARITHMETIC = (Operation.ADD, Operation.SUB, Operation.MUL, Operation.DIV)

ACTIVATION_PARAMETERS = {
    Operation.CLIP: ("min", "max"),
    Operation.LEAKY_RELU: ("alpha",),
    Operation.QUICK_GELU: ("alpha",),
    Operation.HARD_SIGMOID: ("alpha", "beta"),
    Operation.QUANTIZE: ("scale", "zero_point"),
}


def get_parameter_count(operation: Operation, kind: OperandKind) -> int:
    return 1 if kind is OperandKind.SCALAR else len(ACTIVATION_PARAMETERS.get(operation, ()))


@dataclass(frozen=True)
class EpilogueOp:
    """One op of an epilogue, stored as `gelu`, `mul.scalar` or `add.column.f16`."""

    operation: Operation
    kind: OperandKind = OperandKind.NONE
    operand_type: ElementType | None = None
    parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if (
            (self.operation in ARITHMETIC) == (self.kind is OperandKind.NONE)
            or self.reads_input != (self.operand_type is not None)
            or len(self.parameters) != get_parameter_count(self.operation, self.kind)
        ):
            raise ValueError(f"malformed epilogue op {self}")

    @property
    def reads_input(self) -> bool:
        return self.kind in (OperandKind.COLUMN, OperandKind.TENSOR, OperandKind.GEMM)

    def __str__(self) -> str:
        parts = (self.operation, self.kind, self.operand_type)
        return ".".join(part for part in parts if part and part is not OperandKind.NONE)


def parse_epilogue(text: str, parameters: list[float]) -> tuple[EpilogueOp, ...]:
    """Read comma-separated ops, each of which takes its `parameters` in order."""
    ops = []
    for op_text in text.split(",") if text else []:
        name, *operand = op_text.split(".", 2)
        operation = Operation(name)
        kind = OperandKind(operand[0]) if operand else OperandKind.NONE
        operand_type = ElementType(operand[1]) if len(operand) == 2 else None
        count = get_parameter_count(operation, kind)
        ops.append(EpilogueOp(operation, kind, operand_type, tuple(parameters[:count])))
        parameters = parameters[count:]
    if parameters:
        raise ValueError(f"epilogue={text!r} leaves {len(parameters)} parameters unused")
    return tuple(ops)


class WithEpilogue(Op):
    """Its nodes also have a `parameters` attribute, and end with the epilogue's operands."""

    epilogue: tuple[EpilogueOp, ...]

    def __post_init__(self) -> None:
        count = len(self.epilogue)
        require(count <= MAX_EPILOGUE_OPS, f"the epilogue has {count} ops, over {MAX_EPILOGUE_OPS}")

    @property
    @abstractmethod
    def column_count(self) -> int | None:
        """The size of the output's last axis; None if it is known only at run time."""

    @property
    def operand_types(self) -> list[ElementType]:
        return [op.operand_type for op in self.epilogue if op.operand_type]

    @property
    def epilogue_text(self) -> str:
        return str(to_attribute_value(self.epilogue))

    @property
    def parameters(self) -> list[float]:
        return [float(value) for op in self.epilogue for value in op.parameters]

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        operands = iter(input_types[len(input_types) - len(self.operand_types) :])
        epilogue = tuple(
            replace(op, operand_type=next(operands)) if op.reads_input else op
            for op in self.epilogue
        )
        changes: Any = {"epilogue": epilogue}
        return replace(super().with_types(input_types, output_type), **changes)

    def _reject_operands(self, *kinds: OperandKind) -> None:
        for op in self.epilogue:
            require(op.kind not in kinds, f"{type(self).__name__} cannot take the epilogue op {op}")

    def _describe_epilogue(self) -> list[str]:
        return list(map(str, self.epilogue))
