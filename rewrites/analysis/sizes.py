"""Sizes that vary between runs, as SymPy expressions."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from onnxopt.custom_ops.support.cache import hash_contents

from ..ir.graph import Graph, Shape, Size, TensorInfo

SizeMap = Callable[[Size], Size]

ONE = sympy.Integer(1)
OPEN_SLICE_END = 2**31 - 1  # exporters end an open slice at this or more

# What sizes that may differ broadcast to. Its arguments are sorted and never nested.
Broadcast = sympy.Function("broadcast", integer=True, nonnegative=True)


class Quotient(sympy.Symbol):  # type: ignore[misc]
    """The rounded-down quotient of unrelated sizes, which SymPy cannot prove to be nonnegative."""


class Undecidable(Exception):
    """The analysis cannot decide."""


def make_size_symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def make_derived_symbol(*definition: object, symbol_class: type = sympy.Symbol) -> Size:
    """Equal for equal definitions. The name is a hash, since nested names grow exponentially."""
    name = f"size_{hash_contents(repr(definition))[:16]}"
    return symbol_class(name, integer=True, nonnegative=True)


def clamp_to_zero(size: Size) -> Size:
    """`Max(size, 0)`, as a symbol, so that a chain of crops does not nest."""
    if size.is_Integer or size.is_nonnegative:
        return sympy.Max(size, 0)
    return make_derived_symbol("clamped", size)


@lru_cache(maxsize=4096)
def format_size(size: Size) -> str:
    """Cached, because SymPy is slow to print."""
    return str(size)


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    return _factor_size(sympy.Mul(*sizes))


def divide_sizes(size: Size, divisor: Size) -> Size:
    return _factor_size(size / divisor)


def floor_divide_sizes(size: Size, divisor: Size) -> Size:
    quotient = divide_sizes(size, divisor)
    if quotient.as_numer_denom()[1].is_Integer:
        return sympy.floor(quotient)
    return make_derived_symbol("quotient", quotient, symbol_class=Quotient)


@lru_cache(maxsize=4096)
def _factor_size(size: Size) -> Size:
    """SymPy spreads numbers over sums, after which `past + length` would no longer cancel."""
    return sympy.factor(size) if size.has(sympy.Add) else size


def get_broadcast_operands(size: Size) -> set[Size]:
    return set(size.args) if isinstance(size, Broadcast) else {size}


def remove_cap(size: Size) -> Size:
    """`n` for `Min(n, 512)`: a table cut to length n fits a length n, or the run fails."""
    if isinstance(size, sympy.Min) and len(size.args) == 2:
        cap, other = sorted(size.args, key=lambda part: not part.is_Integer)
        if cap.is_Integer and cap > 1:
            return other
    return size


def broadcast_sizes(*sizes: Size) -> Size:
    distinct = set(sizes) - {ONE}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ONE
    if fixed := [size for size in distinct if size.is_Integer]:
        return max(fixed)
    parts = set().union(*map(get_broadcast_operands, distinct))
    parts -= {
        p for p in parts if remove_cap(p) != p and get_broadcast_operands(remove_cap(p)) <= parts
    }
    return parts.pop() if len(parts) == 1 else Broadcast(*sorted(parts, key=sympy.default_sort_key))


def broadcast_shapes(*shapes: Shape) -> Shape:
    aligned = zip_longest(*map(reversed, shapes), fillvalue=ONE)
    return tuple(broadcast_sizes(*sizes) for sizes in aligned)[::-1]


def can_broadcast_to(graph: Graph, shape: Shape, target: Shape) -> bool:
    """Whether broadcasting with `shape` provably leaves `target` as it is."""
    return tuple(map(graph.simplify_size, broadcast_shapes(shape, target))) == tuple(
        map(graph.simplify_size, target)
    )


@lru_cache(maxsize=4096)
def clamp_slice(size: Size, start: Size, end: Size) -> tuple[Size, Size]:
    """Where a slice with step 1 begins, and its length."""

    def clamp(bound: Size) -> Size:
        if bound.is_Integer and abs(bound) >= OPEN_SLICE_END:
            return size if bound > 0 else sympy.Integer(0)
        if bound.is_nonnegative:
            return sympy.Min(bound, size)
        if bound.is_negative:
            return sympy.Max(size + bound, 0)
        raise Undecidable

    first = clamp(start)
    has_fixed_start = start.is_Integer and 0 <= start < OPEN_SLICE_END
    if has_fixed_start and end.is_Integer and (end >= OPEN_SLICE_END or end < 0):
        # A crop by fixed margins gets the same size as a Conv without padding.
        return first, clamp_to_zero(size - start + min(end, 0))
    return first, sympy.Max(clamp(end) - first, 0)


def as_sizes(values: Any) -> NDArray[Any]:
    """An array of SymPy integers and expressions; true and false become 1 and 0."""
    convert = np.frompyfunc(
        lambda x: x if isinstance(x, sympy.Expr) else sympy.Integer(int(x)), 1, 1
    )
    return np.asarray(convert(values), object)


def map_sizes(info: TensorInfo, function: SizeMap) -> TensorInfo:
    value = None if info.value is None else as_sizes(np.frompyfunc(function, 1, 1)(info.value))
    return TensorInfo(info.dtype, info.shape and tuple(map(function, info.shape)), value)
