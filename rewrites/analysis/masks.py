"""Proves that a subgraph builds a causal, sliding-window or key-padding mask."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import sympy

from onnxopt.custom_ops.schema import MAX_FEATURES, Causality, MaskIndexing

from ..ir.graph import Graph, Shape, Size, Tensor
from .elements import Element, ElementEvaluator, Index, OrZero, make_broadcast_index
from .inference import SHAPE_ERRORS, get_tensor_info
from .sizes import ONE, Undecidable, broadcast_shapes, can_broadcast_to, remove_cap

MAX_THRESHOLDS = 4
MAX_GUESSES = 2
KEY_ELEMENT = sympy.Symbol("key_entry", real=True)
# Indices into the scores, once they are broadcast with every mask and bias.
SCORE_INDEX = BATCH, _, QUERY, KEY = sympy.symbols(
    "batch_index head_index query_index key_index", integer=True, nonnegative=True
)


@dataclass(frozen=True)
class ScoreGeometry:
    shape: Shape  # [batch, heads, queries, keys], by the sizes of the query and the key alone
    may_broadcast_queries: bool = False  # a mask or bias may have more rows than the query
    may_broadcast_keys: bool = False
    # BOTTOM_RIGHT moves the diagonal right by this too: a reference's rows minus the past's.
    extra_shift: Size = sympy.S.Zero

    @property
    def is_square(self) -> bool:
        """Whether there are as many queries as keys, and no operand enlarges either."""
        may_broadcast = self.may_broadcast_queries or self.may_broadcast_keys
        return self.shape[2] == self.shape[3] and not may_broadcast


@dataclass(frozen=True)
class Mask:
    """A tensor whose elements are `visible_value`, or `masked_value` for an excluded key."""

    visible_value: float
    masked_value: float | None = None  # None if nothing is masked
    causal: Causality = Causality.NONE
    keys: Tensor | None = None  # [batch, keys]
    # A key is visible where `keys` holds this; by default, where it is not zero.
    visible_key: int | None = None
    is_weighted: bool = False  # the elements are (1 - keys) * masked_value
    indexing: MaskIndexing = MaskIndexing.BROADCAST  # of `keys`
    causal_uses_mask_columns: bool = False
    sliding_window: int = 0

    @property
    def is_banded(self) -> bool:
        return self.causal is not Causality.NONE or bool(self.sliding_window)


@dataclass(frozen=True)
class _KeyMask:
    tensor: Tensor
    indexing: MaskIndexing
    shape: Shape  # [batch, keys], as far as it broadcasts with the scores
    is_sliced: bool = False  # to the number of keys


@dataclass
class _MaskState:
    alignment: Causality  # of the diagonal, from which a key's offset counts
    # Each t of a comparison `offset > t`. The mask is constant between them.
    thresholds: set[int] = field(default_factory=set)
    offset_shape: Shape | None = None  # the sizes of the axes that it takes as queries and keys
    keys: _KeyMask | None = None
    # The one number that elements of `keys` are compared with.
    compared_value: Element | None = None


class _OpenComparison(Exception):
    """The scenario does not decide a comparison, and has no guess left for it."""


class _ScenarioEvaluator(ElementEvaluator):
    """Evaluates the mask at SCORE_INDEX, assuming the key's `offset` and `is_equal`."""

    def __init__(
        self, graph: Graph, scores: ScoreGeometry, state: _MaskState, offset: int, is_equal: bool
    ) -> None:
        super().__init__(graph)
        self._scores, self._state = scores, state
        self._offset, self._is_equal = offset, is_equal
        self._guesses: list[bool] = []

    def evaluate_for_any_guess(
        self, tensor: Tensor, index: Index, guesses: tuple[bool, ...] = ()
    ) -> Element:
        """The element, if it is the same however the open comparisons turn out."""
        self._steps, self._guesses = 0, list(guesses)
        with suppress(_OpenComparison):
            return self.evaluate(tensor, index)
        if len(guesses) == MAX_GUESSES:
            raise Undecidable
        first, second = (
            self.evaluate_for_any_guess(tensor, index, (*guesses, x)) for x in (False, True)
        )
        if first != second:
            raise Undecidable
        return first

    def _guess(self) -> bool:
        if not self._guesses:
            raise _OpenComparison
        return self._guesses.pop(0)

    def evaluate(self, tensor: Tensor, index: Index) -> Element:
        if not self._regroups_rows(tensor):
            return super().evaluate(tensor, index)
        reshape = tensor.inputs[0]
        batch, width = self._scores.shape[0], self._get_shape(tensor)[1]
        target = get_tensor_info(self._graph, reshape.inputs[1]).value
        expected_index = make_broadcast_index(BATCH, batch), make_broadcast_index(KEY, width)
        source = reshape.inputs[0]
        if (
            target is not None
            and (list(target), index) == ([batch, -1], expected_index)
            and len(self._get_shape(source)) == 2
        ):
            return self._read_key(_KeyMask(source, MaskIndexing.RESHAPED, (ONE, width)))
        return self.evaluate_opaque(tensor, index)

    def evaluate_opaque(self, tensor: Tensor, index: Index) -> Element:
        if len(index) != 2:
            raise Undecidable
        (row, column), (rows, width) = index, self._get_shape(tensor)
        batch, _, _, keys = self._scores.shape
        is_broadcast_column = width == 1 or column == make_broadcast_index(KEY, width)
        is_key_column = column == make_broadcast_index(KEY, keys)
        is_sliced_column = column == make_broadcast_index(KEY, sympy.Min(keys, width))
        if not is_broadcast_column and (
            self._scores.may_broadcast_keys or not (is_key_column or is_sliced_column)
        ):
            raise Undecidable
        columns = width if is_broadcast_column else ONE
        is_sliced = not (is_broadcast_column or is_key_column)
        if rows == 1 or row == make_broadcast_index(BATCH, rows):
            return self._read_key(
                _KeyMask(tensor, MaskIndexing.BROADCAST, (rows, columns), is_sliced)
            )
        if row != make_broadcast_index(BATCH, batch):
            raise Undecidable
        is_flat = is_key_column and not is_broadcast_column
        indexing = MaskIndexing.FLAT if is_flat else MaskIndexing.ROWS
        return self._read_key(_KeyMask(tensor, indexing, (ONE, columns), is_sliced))

    def _read_key(self, keys: _KeyMask) -> Element:
        known = self._state.keys
        if known and (known.tensor is not keys.tensor or known != keys):
            raise Undecidable
        self._state.keys = keys
        if self._graph.get_dtype(keys.tensor) == np.bool_:
            return sympy.Integer(not self.is_zero(KEY_ELEMENT))
        return KEY_ELEMENT

    def is_zero(self, difference: Element) -> bool:
        if difference.free_symbols != {KEY_ELEMENT}:
            return super().is_zero(difference)
        slope = difference.diff(KEY_ELEMENT)
        root = -difference.subs(KEY_ELEMENT, 0) / slope
        if (
            not slope.is_Rational
            or root not in (0, 1)
            or self._state.compared_value not in (None, root)
        ):
            return self._guess()
        self._state.compared_value = root
        return self._is_equal

    def is_positive(self, difference: Element) -> bool:
        if difference.is_extended_positive is not None:
            return bool(difference.is_extended_positive)
        state, (_, _, queries, keys) = self._state, self._scores.shape
        height, width = (
            _get_axis_size(difference, QUERY, queries),
            _get_axis_size(difference, KEY, keys),
        )
        key = make_broadcast_index(KEY, width)
        if sympy.expand(difference - (width - key)).is_nonnegative:  # a key lies within its axis
            return True
        offset = key - make_broadcast_index(QUERY, height)
        if state.alignment is Causality.BOTTOM_RIGHT:
            offset -= keys - queries + self._scores.extra_shift
        for sign in 1, -1:
            number, sizes = sympy.expand(difference - sign * offset).as_coeff_Add()
            is_comparable = number.is_Integer and not sizes.has(*SCORE_INDEX, KEY_ELEMENT)
            if is_comparable and state.offset_shape in (None, (height, width)):
                state.offset_shape = height, width
                state.thresholds.add(int(-number if sign > 0 else number - 1))
                is_positive = bool(sign * self._offset + number > 0)
                is_decided = sizes.is_nonnegative if is_positive else sizes.is_nonpositive
                return is_positive if is_decided else self._guess()
        raise Undecidable


def _get_axis_size(element: Element, index: Size, default: Size) -> Size:
    """The size of the axis that `element` reads at `index`."""
    sizes = {atom.args[1] for atom in element.atoms(OrZero) if atom.args[0] == index}
    return sizes.pop() if len(sizes) == 1 else remove_cap(default)


def recover_mask(graph: Graph, tensor: Tensor, scores: ScoreGeometry) -> Mask | None:
    """The mask that has the tensor's effect on the scores, including their shape."""
    shape, (_, _, queries, keys) = graph.get_shape(tensor), scores.shape
    if shape is None or len(shape) > len(SCORE_INDEX):
        return None
    has_shift = keys - queries + scores.extra_shift != 0
    for alignment in (Causality.TOP_LEFT, Causality.BOTTOM_RIGHT)[: 1 + has_shift]:
        with suppress(*SHAPE_ERRORS, RecursionError):
            return _recover_aligned_mask(graph, tensor, scores, _MaskState(alignment))
    return None


def _recover_aligned_mask(
    graph: Graph, tensor: Tensor, scores: ScoreGeometry, state: _MaskState
) -> Mask:
    rows_by_offset = _evaluate_scenarios(graph, tensor, scores, state)
    inside = rows_by_offset[0]
    outside = next((row for row in rows_by_offset.values() if row != inside), inside)
    table = {
        (is_outside, equal): (outside if is_outside else inside)[equal]
        for is_outside in (False, True)
        for equal in (False, True)
    }
    mask = _match_mask(table, state, graph.get_dtype(tensor))
    if mask is None or len(set(rows_by_offset.values())) > 2:
        raise Undecidable

    keys = state.keys if mask.keys is not None else None
    rows, columns = keys.shape if keys else (ONE, ONE)
    masked_shape = broadcast_shapes(scores.shape, (rows, ONE, ONE, columns))
    shape = graph.get_shape(tensor) or ()
    if keys and keys.is_sliced:  # that is at most the number of keys
        columns = sympy.Min(scores.shape[3], (graph.get_shape(keys.tensor) or ())[1])
        shape = (*shape[:-1], ONE) if shape[-1] == columns else shape
    if not can_broadcast_to(graph, shape, masked_shape):
        raise Undecidable
    if keys:
        mask = replace(mask, indexing=keys.indexing)
    if mask.causal is Causality.NONE:
        return mask
    mask = _match_band(mask, {offset: row == inside for offset, row in rows_by_offset.items()})
    if not _can_apply_band(mask, scores):
        raise Undecidable
    query_count, key_count = map(remove_cap, scores.shape[2:])
    if state.offset_shape == (query_count, key_count):
        return mask
    # With one column in the key mask, every key has the first one's offset.
    if mask.sliding_window:
        is_square = query_count == key_count and state.offset_shape == (columns, columns)
        sees_first_key = is_square and mask.causal is Causality.NONE
    else:
        sees_first_key = state.offset_shape == (query_count, columns) and (
            mask.causal is Causality.TOP_LEFT
            or (key_count - query_count + scores.extra_shift).is_nonnegative
        )
    if not (keys and sees_first_key):
        raise Undecidable
    return replace(mask, causal_uses_mask_columns=True)


def _evaluate_scenarios(
    graph: Graph, tensor: Tensor, scores: ScoreGeometry, state: _MaskState
) -> dict[int, tuple[Element, ...]]:
    """At offset 0 and on both sides of each threshold: the element, indexed by `is_equal`."""
    shape = graph.get_shape(tensor) or ()
    index = tuple(map(make_broadcast_index, SCORE_INDEX[::-1], shape[::-1]))[::-1]
    rows: dict[int, tuple[Element, ...]] = {}
    while pending := {0, *state.thresholds, *(t + 1 for t in state.thresholds)} - rows.keys():
        if len(state.thresholds) > MAX_THRESHOLDS:
            raise Undecidable
        rows[min(pending)] = tuple(
            _ScenarioEvaluator(graph, scores, state, min(pending), equal).evaluate_for_any_guess(
                tensor, index
            )
            for equal in (False, True)
        )
    return rows


def _match_band(mask: Mask, is_visible: dict[int, bool]) -> Mask:
    """`is_visible` is by offset, and the first and last offsets stand for all beyond them."""
    edges = [a for a, b in pairwise(sorted(is_visible)) if is_visible[a] != is_visible[b]]
    if edges == [0]:
        return mask
    if len(edges) == 2 and -MAX_FEATURES <= edges[0] < 0:
        window = -edges[0]
        if edges[1] == 0:
            return replace(mask, sliding_window=window)
        if edges[1] == window - 1 and mask.causal is Causality.TOP_LEFT:
            return replace(mask, causal=Causality.NONE, sliding_window=window)
    raise Undecidable


def _can_apply_band(mask: Mask, scores: ScoreGeometry) -> bool:
    """The kernels compare indices of the broadcast scores, and the graph those of its operands.

    They agree on a broadcast query only if it sees every key.
    """
    _, _, queries, keys = scores.shape
    is_last_query = mask.causal is Causality.BOTTOM_RIGHT or queries == keys
    sees_all_keys = is_last_query and not mask.sliding_window
    return not scores.may_broadcast_keys and (sees_all_keys or not scores.may_broadcast_queries)


def _match_mask(
    table: dict[tuple[bool, bool], Element], state: _MaskState, dtype: np.dtype[Any] | None
) -> Mask | None:
    if state.compared_value is None and any(element.has(KEY_ELEMENT) for element in table.values()):
        return _match_weighted_mask(set(table.values()), state)

    if state.compared_value is not None:
        table = {
            (outside, equal): x.subs(KEY_ELEMENT, state.compared_value) if equal else x
            for (outside, equal), x in table.items()
        }
    if not all(element.is_number for element in table.values()):
        return None
    with np.errstate(over="ignore"):
        numbers = {answers: float(np.array(float(x)).astype(dtype)) for answers, x in table.items()}
    return _match_binary_mask(numbers, state)


def _match_weighted_mask(elements: set[Element], state: _MaskState) -> Mask | None:
    element = next(iter(elements))
    fill = element.subs(KEY_ELEMENT, 0)
    if (
        len(elements) > 1
        or not fill.is_Rational
        or sympy.expand(element - (1 - KEY_ELEMENT) * fill) != 0
    ):
        return None
    return Mask(0, float(fill), keys=state.keys and state.keys.tensor, is_weighted=True)


def _match_binary_mask(numbers: dict[tuple[bool, bool], float], state: _MaskState) -> Mask | None:
    """`numbers` is keyed by whether the key is outside the band, and equals the compared value."""
    by_band = any(numbers[False, equal] != numbers[True, equal] for equal in (False, True))
    by_keys = any(numbers[outside, False] != numbers[outside, True] for outside in (False, True))
    mask = Mask(numbers[False, False], causal=state.alignment if by_band else Causality.NONE)
    if not (by_band or by_keys):
        return mask

    # A key outside the band is masked. Without a band, a mask of ones is taken to keep every key.
    for is_equal_visible in (state.compared_value == 1, state.compared_value != 1):
        visible_value = numbers[False, is_equal_visible]
        is_masked = {
            (outside, equal): (by_band and outside) or (by_keys and equal != is_equal_visible)
            for outside, equal in numbers
        }
        masked_value = {numbers[answers] for answers in numbers if is_masked[answers]}
        if len(masked_value) == 1 and (is_equal_visible or state.compared_value != 1):
            mask = replace(mask, visible_value=visible_value, masked_value=masked_value.pop())
            visible_key = int(state.compared_value or 0) if is_equal_visible else None
            keys = state.keys and state.keys.tensor
            return replace(mask, keys=keys, visible_key=visible_key) if by_keys else mask
    return None
