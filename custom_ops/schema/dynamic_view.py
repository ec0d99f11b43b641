"""A reshape whose target is an input."""

from dataclasses import dataclass

from .base import Op
from .types import ElementType, IndexType


@dataclass(frozen=True)
class DynamicView(Op):
    """ONNX's Reshape, as a node that can join a region. Inputs: sizes, input."""

    SIGNATURE = "view"
    PRECISIONS = ()
    SIZES_INPUT, DATA_INPUT = 1, 2
    HAS_HOST_INPUT = True
    IS_VIEW = True
    PRESERVES_TYPE = True

    output_type: ElementType
    allows_zero: bool = False  # otherwise a size of 0 copies the input's at that index

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        return [self.output_type, IndexType.I64, self.output_type]

    def describe(self) -> list[str]:
        return [f"{self.output_type} with run-time sizes"]
