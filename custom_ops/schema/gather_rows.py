"""A copy that rearranges rows."""

from dataclasses import dataclass

from .base import Op, require_sizes
from .types import ElementType, IndexType, TensorType


@dataclass(frozen=True)
class GatherRows(Op):
    """Copies the same rows of each batch item, and reshapes before and after.

    Inputs: the int32 indices, [a, ..., z] with at least two axes, and the input. That may have any
    shape, and is read as [batch, row_count, row_size]. The output is
    [batch * a, ..., z * row_size].
    """

    SIGNATURE = "gather-rows"
    PRECISIONS = ()
    INDICES_INPUT, DATA_INPUT = 1, 2
    PRESERVES_TYPE = True

    output_type: ElementType
    row_count: int
    row_size: int

    def __post_init__(self) -> None:
        require_sizes(row_count=self.row_count, row_size=self.row_size)

    @property
    def input_types(self) -> list[TensorType]:
        return [self.output_type, IndexType.I32, self.output_type]

    def describe(self) -> list[str]:
        return [f"{self.output_type} from {self.row_count} rows of {self.row_size}"]
