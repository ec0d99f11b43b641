"""Attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, ClassVar, Self

from .base import MAX_FEATURES, Op, Shapes, list_enabled, require, require_sizes, to_words
from .types import ElementType, Format, IndexType, Precision

MAX_HEAD_SIZE = 256
HEAD_ALIGNMENT = 8  # of head sizes, offsets and row widths: 16 bytes of a 16-bit type


class HeadLayout(StrEnum):
    MERGED = auto()  # [batch, length, width]; the heads lie side by side from some offset on
    SPLIT = auto()  # [batch, heads, length, head size]


class MaskKind(StrEnum):
    NONE = auto()
    KEYS = auto()  # broadcasts to [batch, keys], or has extra keys: zero masks a key
    KEY_WEIGHTS = auto()  # of that shape: adds (1 - mask) * weight_fill to a key's scores
    FULL = auto()  # broadcasts to [batch, heads, queries, keys]: zero masks a score


class MaskIndexing(StrEnum):
    """How a KEYS or KEY_WEIGHTS mask is read. All are equal on a mask of shape [batch, keys]."""

    BROADCAST = auto()  # as MaskKind describes
    # In the others the mask has a row for each of the query's batch entries, and never enlarges it.
    ROWS = auto()  # its leading rows
    FLAT = auto()  # element `row * width + key` of the flattened mask, so no column broadcasts
    RESHAPED = auto()  # reshaped to [the query's batch, -1]


class Causality(StrEnum):
    NONE = auto()
    TOP_LEFT = "start"  # query i sees the keys up to i
    BOTTOM_RIGHT = "end"  # the last query sees every key, as after a key-value cache


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scores) @ value`. Inputs: query, key, value, then the bias or the position tables
    and their indices, and the mask if any.

    A score is `scale * query . key + bias`, with a bias that broadcasts as a FULL mask does.
    Where the mask, causality or the sliding window excludes it, `fill` is added to it or replaces
    it. KEY_WEIGHTS come last.

    Query head h reads key and value head `h // (heads // key_value_heads)`. The batch axes
    of all inputs broadcast. One query broadcasts to the rows of the bias or a FULL mask, and one
    key to the length of the value.

    With `is_disentangled`, the bias of query i and key j is, as in DeBERTa,
    `scale * (query[i] . tables[0, h, indices[0, d]] + key[j] . tables[1, h, indices[1, d]])`.
    The tables are [2, heads, rows, head_size], the int32 indices are [2, 2 * max_distance + 1],
    and `d = clamp(i - j, -max_distance, max_distance) + max_distance`.
    """

    SIGNATURE = (
        "attention-{output_type}-d{head_size:d}-b{has_bias:d}-{mask}-{mask_type}-{causal}"
        "-r{fill_replaces:d}-z{zeros_nan_rows:d}[sliding_window?-window][softcap?-softcap]"
        "[is_disentangled?-disentangled][masks_queries?-queries]"
    )
    OPTIONAL = (
        *("format", "mask_indexing", "causal_uses_mask_columns", "zeros_only_masked_rows"),
        *("sliding_window", "softcap", "is_disentangled", "masks_queries", "keeps_query_batch"),
    )
    PRECISIONS: ClassVar[tuple[Precision, ...]] = (Precision.FP16, Precision.BF16, Precision.INT16)
    QUERY_INPUT, KEY_INPUT, VALUE_INPUT, BIAS_INPUT = 1, 2, 3, 4
    TABLES_INPUT, INDICES_INPUT = 4, 5

    output_type: ElementType  # of the query, key, value and bias too
    heads: int
    key_value_heads: int
    head_size: int
    scale: float
    query_layout: HeadLayout = HeadLayout.MERGED
    key_layout: HeadLayout = HeadLayout.MERGED
    value_layout: HeadLayout = HeadLayout.MERGED
    output_layout: HeadLayout = HeadLayout.MERGED
    query_offset: int = 0
    key_offset: int = 0
    value_offset: int = 0
    has_bias: bool = False
    mask: MaskKind = MaskKind.NONE
    mask_type: IndexType = IndexType.BOOL
    causal: Causality = Causality.NONE
    fill: float = 0.0
    fill_replaces: bool = False
    weight_fill: float = 0.0
    zeros_nan_rows: bool = False  # weights that come out as NaN, as for all -inf, become zeros
    format: Format = Format.FLOAT  # of both GEMMs, on a device that has it
    mask_indexing: MaskIndexing = MaskIndexing.BROADCAST
    # Causality or a window compares the key mask's column index, so one column disables it.
    causal_uses_mask_columns: bool = False
    zeros_only_masked_rows: bool = False  # limits `zeros_nan_rows` to rows whose scores are -inf
    # If not 0, excludes keys this far or farther from the query's diagonal, on either side.
    # The diagonal of query i is key i, or as BOTTOM_RIGHT aligns it.
    sliding_window: int = 0
    softcap: float = (
        0.0  # if not 0, `x = scale * query . key` becomes `softcap * tanh(x / softcap)`
    )
    # The next two need as many queries as keys.
    is_disentangled: bool = False
    masks_queries: bool = False  # the key mask also excludes all scores of the query at its index
    # The merged output is reshaped to [the query's batch, -1, width]. That matters only if another
    # input enlarges the batch.
    keeps_query_batch: bool = False

    def __post_init__(self) -> None:
        require_sizes(
            heads=self.heads, key_value_heads=self.key_value_heads, head_size=self.head_size
        )
        require(
            self.heads % self.key_value_heads == 0,
            f"heads={self.heads} is not divisible by key_value_heads={self.key_value_heads}",
        )
        require(
            self.head_size <= MAX_HEAD_SIZE and self.head_size % HEAD_ALIGNMENT == 0,
            f"head_size={self.head_size} is not a multiple of {HEAD_ALIGNMENT} "
            f"up to {MAX_HEAD_SIZE}",
        )
        require(0 <= self.softcap < math.inf, f"softcap={self.softcap} is negative or not finite")
        require(
            0 <= self.sliding_window <= MAX_FEATURES,
            f"sliding_window={self.sliding_window} is not between 0 and {MAX_FEATURES}",
        )
        require(
            not (self.sliding_window and self.causal_uses_mask_columns)
            or self.causal is Causality.NONE,
            f"with causal={self.causal}, sliding_window={self.sliding_window} "
            "excludes causal_uses_mask_columns",
        )
        require(
            not self.is_disentangled or (self.heads == self.key_value_heads and not self.has_bias),
            "is_disentangled needs key_value_heads equal to heads, and excludes has_bias",
        )
        require(
            not self.masks_queries
            or (self.mask is MaskKind.KEYS and self.fill_replaces and not self.is_banded),
            f"masks_queries needs mask={MaskKind.KEYS} and fill_replaces, "
            "and excludes causal and sliding_window",
        )
        require(
            not self.keeps_query_batch or self.output_layout is HeadLayout.MERGED,
            f"keeps_query_batch excludes output_layout={self.output_layout}",
        )
        for name in "query_offset", "key_offset", "value_offset":
            offset = getattr(self, name)
            require(
                0 <= offset <= MAX_FEATURES and offset % HEAD_ALIGNMENT == 0,
                f"{name}={offset} is not a multiple of {HEAD_ALIGNMENT} up to {MAX_FEATURES}",
            )

    @property
    def required_opset(self) -> int | None:
        if self.is_disentangled or self.masks_queries or self.keeps_query_batch:
            return 4
        return 3 if self.sliding_window or self.softcap else None

    @property
    def is_banded(self) -> bool:
        """Whether causality or a sliding window excludes keys by their distance from the query."""
        return self.causal is not Causality.NONE or bool(self.sliding_window)

    @property
    def has_key_mask(self) -> bool:
        return self.mask in (MaskKind.KEYS, MaskKind.KEY_WEIGHTS)

    @property
    def mask_input(self) -> int:
        return self.BIAS_INPUT + self.has_bias + 2 * self.is_disentangled

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        mask = [] if self.mask is MaskKind.NONE else [self.mask_type]
        tables: list[ElementType | IndexType] = [self.output_type, IndexType.I32]
        return [*[self.output_type] * (4 + self.has_bias), *tables * self.is_disentangled, *mask]

    @property
    def data_inputs(self) -> Sequence[int]:
        return range(self.QUERY_INPUT, self.BIAS_INPUT + self.has_bias + self.is_disentangled)

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        key_count = inputs[self.KEY_INPUT][2 if self.key_layout is HeadLayout.SPLIT else 1]
        return (4 if self.is_disentangled else 2) * math.prod(outputs[0]) * key_count

    def describe(self) -> list[str]:
        options = {
            f"{self.key_value_heads} key-value heads": self.key_value_heads != self.heads,
            "bias": self.has_bias,
            "disentangled": self.is_disentangled,
            "causal": self.causal is not Causality.NONE,
            f"mask of {to_words(self.mask)}": self.mask in (MaskKind.KEYS, MaskKind.KEY_WEIGHTS),
            "masks queries": self.masks_queries,
            "full mask": self.mask is MaskKind.FULL,
            f"window of {self.sliding_window}": bool(self.sliding_window),
            f"softcap {self.softcap:g}": bool(self.softcap),
        }
        sizes = f"{self._describe_type()} {self.heads} heads of {self.head_size}"
        return [sizes, *list_enabled(options)]

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        return replace(self, output_type=output_type)
