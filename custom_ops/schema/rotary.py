"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass

from .attention import HEAD_ALIGNMENT
from .base import MAX_FEATURES, Op, list_enabled, require, require_sizes
from .types import ElementType


@dataclass(frozen=True)
class Rotary(Op):
    """Rotates pairs of columns in each head. Inputs: the input, cos, sin, and the scale if any.

    The input is [batch, length, width], with the heads side by side from `offset` on. The output is
    [batch, length, heads * head_size]. A pair (a, b) becomes (a cos - b sin, b cos + a sin), and a
    head's columns from `rotary_size` on are copied. cos and sin are [batch, length, table_width].
    The batch and length axes of those three inputs broadcast.

    With `has_norm`, each head first gets an RMSNorm, whose scale is [heads, head_size] in float32.
    """

    SIGNATURE = (
        "rotary-{input_type}-{table_type}-{output_type}-d{head_size:d}-r{rotary_size:d}"
        "-i{is_interleaved:d}-h{has_half_tables:d}-n{has_norm:d}"
    )
    PRECISIONS = ()
    DATA_INPUT, COS_INPUT, SIN_INPUT, SCALE_INPUT = 1, 2, 3, 4

    input_type: ElementType
    table_type: ElementType  # of cos and sin
    output_type: ElementType
    heads: int
    head_size: int
    rotary_size: int
    offset: int = 0
    is_interleaved: bool = False  # pair i is columns (2i, 2i + 1), not (i, i + rotary_size / 2)
    has_half_tables: bool = False  # cos and sin have a value for each pair, not for each column
    has_norm: bool = False
    epsilon: float = 0.0  # is added to the norm's mean square

    def __post_init__(self) -> None:
        require_sizes(heads=self.heads, head_size=self.head_size, output_width=self.output_width)
        for name in "head_size", "offset":
            value = getattr(self, name)
            require(
                0 <= value <= MAX_FEATURES and value % HEAD_ALIGNMENT == 0,
                f"{name}={value} is not a multiple of {HEAD_ALIGNMENT} up to {MAX_FEATURES}",
            )
        require(
            0 < self.rotary_size <= self.head_size and self.rotary_size % 4 == 0,
            f"rotary_size={self.rotary_size} is not a positive multiple of 4 "
            f"up to head_size={self.head_size}",
        )
        # On CUDA a head's threads reduce by shuffles within a warp.
        require(
            not self.has_norm
            or (self.head_size in (16, 32, 64, 128, 256) and self.rotary_size % 16 == 0),
            f"with a norm, head_size={self.head_size} must be a power of 2 from 16 to 256, "
            f"and rotary_size={self.rotary_size} a multiple of 16",
        )

    @property
    def output_width(self) -> int:
        return self.heads * self.head_size

    @property
    def table_width(self) -> int:
        return self.rotary_size // 2 if self.has_half_tables else self.rotary_size

    @property
    def input_types(self) -> list[ElementType]:
        scale = [ElementType.F32] * self.has_norm
        return [self.output_type, self.input_type, self.table_type, self.table_type, *scale]

    def describe(self) -> list[str]:
        options = {
            f"first {self.rotary_size} columns": self.rotary_size < self.head_size,
            "interleaved": self.is_interleaved,
            "rms norm": self.has_norm,
        }
        sizes = f"{self.output_type} {self.heads} heads of {self.head_size}"
        return [sizes, *list_enabled(options)]
