"""Attention that appends to a key-value cache."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from .attention import Attention, Causality, HeadLayout, MaskKind
from .base import Shapes, list_enabled, require
from .rotary import Rotary
from .types import ElementType, IndexType


class CacheKind(StrEnum):
    """Where a node writes the new keys and values."""

    CONCAT = auto()  # after the past: `present = concat(past, new)`
    # As CONCAT, unless the key mask has fewer columns than that has rows. Then past and present
    # must be one buffer of any capacity, and the new rows end at the mask's width.
    CONCAT_OR_SHARED = auto()
    LENGTHS = auto()  # at each sequence's own length, as onnxruntime's GroupQueryAttention does


@dataclass(frozen=True)
class CachedAttention(Attention):
    """Rotates the queries and the new keys, appends to the cache, and attends to the result.

    Inputs: those of Attention, with the new keys and values; the past keys and values; with
    LENGTHS, the last indices and a reference; then cos, sin and the norm's scale, if any.
    With `has_past_reference`, another node's past keys come last.
    Outputs: that of Attention, and the present keys and values.

    A cache is [batch, key_value_heads, rows, head_size]. Keys, values and the past have one batch
    size, and keys and values one length. With a rotation, so do the queries. A past without rows
    may have any other sizes. cos and sin are [batch or 1, length or 1, table width]. The scale is
    [heads + key_value_heads, head_size].

    With LENGTHS, the queries always have the keys' batch size and length. The last indices are
    int32, one per sequence, and `total` is the size of the last axis of the reference, whose values
    are not read. The present has max(total, past rows) rows. If `total == length`, the new rows
    start at 0, and otherwise they end at the last index. Later rows are zero, or are left as they
    are where past and present are one buffer. The query in cache row i is masked as if it were in
    row min(i, last index), and reads row i of cos and sin, which are [positions, table width].
    """

    SIGNATURE = (
        "cached-" + Attention.SIGNATURE + "-{cache}-g{heads:d}x{key_value_heads:d}-{table_type}"
        "-r{rotary_size:d}-i{is_interleaved:d}-h{has_half_tables:d}-n{has_norm:d}"
    )
    PRECISIONS = ()  # a cache has the type of the model's inputs and outputs
    MAX_OUTPUT_COUNT = 3

    cache: CacheKind = CacheKind.CONCAT
    # These are Rotary's.
    rotary_size: int = 0  # 0 for no rotation
    table_type: ElementType = ElementType.F32
    is_interleaved: bool = False
    has_half_tables: bool = False
    has_norm: bool = False
    epsilon: float = 0.0
    # The ONNX type of the reference, with LENGTHS.
    reference_type: IndexType = IndexType.I64
    # Exporters size every layer's mask by one layer's past. Unless past and present are one buffer,
    # BOTTOM_RIGHT then moves the diagonal right by the reference's rows minus the past's. If those
    # differ, each must be at least 2 with the new rows. The reference's values are not read.
    has_past_reference: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.is_disentangled or self.masks_queries),
            "a cache excludes is_disentangled and masks_queries",
        )
        require(
            self.cache is not CacheKind.CONCAT_OR_SHARED or self.has_key_mask,
            f"cache={self.cache} needs a key mask, but mask={self.mask}",
        )
        require(
            self.cache is not CacheKind.LENGTHS
            or (self.causal, self.mask, self.has_bias)
            == (Causality.BOTTOM_RIGHT, MaskKind.NONE, False),
            f"cache={self.cache} needs causal={Causality.BOTTOM_RIGHT}, with no mask or bias",
        )
        require(
            self.cache is not CacheKind.LENGTHS or not self.has_past_reference,
            f"cache={self.cache} excludes has_past_reference",
        )
        require(bool(self.rotary_size) or not self.has_norm, "has_norm needs a rotary_size")
        require(
            self.key_rotation is None or self.query_layout is self.key_layout is HeadLayout.MERGED,
            f"rotary_size={self.rotary_size} needs merged queries and keys",
        )

    @property
    def has_gemm(self) -> bool:
        return True

    @property
    def key_rotation(self) -> Rotary | None:
        """The queries' rotation differs only in its heads and offset."""
        if not self.rotary_size:
            return None
        return Rotary(
            input_type=self.output_type,
            table_type=self.table_type,
            output_type=self.output_type,
            heads=self.key_value_heads,
            head_size=self.head_size,
            rotary_size=self.rotary_size,
            offset=self.key_offset,
            is_interleaved=self.is_interleaved,
            has_half_tables=self.has_half_tables,
            has_norm=self.has_norm,
            epsilon=self.epsilon,
        )

    @property
    def past_key_input(self) -> int:
        """The past values follow."""
        return len(super().input_types)

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        lengths = [IndexType.I32, self.reference_type] * (self.cache is CacheKind.LENGTHS)
        rotation = self.key_rotation
        tables = rotation.input_types[Rotary.COS_INPUT :] if rotation else []
        past, reference = [self.output_type] * 2, [self.output_type] * self.has_past_reference
        return [*super().input_types, *past, *lengths, *tables, *reference]

    @property
    def data_inputs(self) -> list[int]:
        return [*super().data_inputs, self.past_key_input, self.past_key_input + 1]

    @property
    def output_count(self) -> int:
        return self.MAX_OUTPUT_COUNT

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        return 2 * math.prod(outputs[0]) * outputs[1][2]

    def describe(self) -> list[str]:
        options = {"rotary": bool(self.rotary_size), "rms norm": self.has_norm}
        return [*super().describe(), *list_enabled(options)]
