"""Token packing: the two ops that let a region skip the padding of its sequences.

A sequence keeps its rows from its first unmasked token to its last. A packed [batch, length, width]
tensor has its usual shape and size, but holds only the kept rows, one after another from its start.
A line of a region's body with the attribute `packed:int=1` reads and writes such tensors, except
that an op which pools or masks tokens writes an ordinary one.

Packing changes no result, so it is not part of a region's definition. The library leaves it out for
shapes where a packed tensor's leading sizes differ from the mask's.
"""

from dataclasses import dataclass

from .base import Op, list_enabled, require
from .types import ElementType, IndexType, TensorType

PACKED_ATTRIBUTE = "packed"


@dataclass(frozen=True)
class RowMap(Op):
    """Finds the kept rows from a [batch, length] mask. A region has at most one.

    Its output holds int32 values: each sequence's first packed row, then the total row count, then
    each sequence's first kept position. A sequence keeps all its rows if its mask is all zeros, has
    a value other than 0 and 1, or would drop a row that the attributes or the index name.
    """

    SIGNATURE = "row-map-{mask_type}"
    PRECISIONS = ()
    IS_INTERNAL = True
    MASK_INPUT, INDEX_INPUT = 0, 1

    output_type: ElementType  # always f32, which has the size of an int32
    mask_type: IndexType
    leading_count: int = 0  # the first rows, which a head reads even if they are masked
    trailing_count: int = 0
    has_index: bool = False  # a second input, [batch]: the index of a TokenPool

    def __post_init__(self) -> None:
        require(self.output_type is ElementType.F32, f"output_type={self.output_type} is not f32")

    @property
    def input_types(self) -> list[TensorType]:
        return [self.mask_type, *[IndexType.I64] * self.has_index]

    @property
    def data_inputs(self) -> list[int]:
        return [self.MASK_INPUT]

    def describe(self) -> list[str]:
        options = {
            f"keeps {self.leading_count} leading rows": self.leading_count > 0,
            f"keeps {self.trailing_count} trailing rows": self.trailing_count > 0,
            "keeps the indexed row": self.has_index,
        }
        return [f"{self.mask_type} mask", *list_enabled(options)]


@dataclass(frozen=True)
class PackRows(Op):
    """Copies the kept rows of an ordinary tensor to a packed one."""

    SIGNATURE = "pack-rows"
    PRECISIONS = ()
    IS_INTERNAL = True
    PRESERVES_TYPE = True
    DATA_INPUT = 0

    output_type: ElementType

    @property
    def input_types(self) -> list[ElementType]:
        return [self.output_type]

    def describe(self) -> list[str]:
        return [str(self.output_type)]
