"""Equalities between sizes that hold on every run that the graph does not reject."""

from collections import defaultdict
from itertools import permutations

import sympy

from ..ir.graph import Size
from .sizes import Broadcast, Quotient, broadcast_sizes, get_broadcast_operands

MAX_MATCHED_FACTORS = 4  # every permutation of the factors is tried


class SizeEqualities:
    """Rewrites sizes so that equal ones compare equal. Equalities of other forms are ignored."""

    def __init__(self) -> None:
        self.count = 0
        self._aliases: dict[Size, Size] = {}
        # For a size: each set of sizes whose broadcast it cannot change.
        self._absorbers: defaultdict[Size, list[set[Size]]] = defaultdict(list)
        self._cache: dict[Size, Size] = {}
        self._quotients: dict[Size, Size] = {}  # by size: the fraction that it equals exactly

    def simplify(self, size: Size) -> Size:
        if not self.count or size.is_Integer:
            return size
        if size not in self._cache:
            self._cache[size] = size.xreplace(self._aliases).replace(Broadcast, self._broadcast)
        return self._cache[size]

    def add_equality(self, a: Size, b: Size) -> None:
        a, b = self.simplify(a), self.simplify(b)
        if a == b:
            return
        if (a.is_positive and a.is_Integer) or (b.is_positive and b.is_Integer):
            self.add_unit_ratio(a / b)
            return
        terms = sympy.Add.make_args(sympy.expand(a - b))  # `past + length` on both sides cancels
        if len(terms) == 2:
            left, right = sorted(terms, key=lambda term: term.could_extract_minus_sign())
            (left_factor, left), (right_factor, right) = left.as_coeff_Mul(), right.as_coeff_Mul()
            if left_factor == -right_factor:
                self._equate(left, right)
        self._equate(a, b)

    def add_unit_ratio(self, ratio: Size) -> None:
        """A quotient of two nonzero products is 1.

        A nonzero broadcast is at least each of its operands. So if each factor on one side is a
        broadcast of one on the other side, the factors are equal pairwise.
        """
        above, below = map(_list_factors, ratio.as_numer_denom())
        if len(above) != len(below) or len(above) > MAX_MATCHED_FACTORS:
            return
        for order in permutations(below):
            pairs = list(zip(above, order, strict=True))
            if (
                len(pairs) == 1
                or all(self._absorbs(a, b) for a, b in pairs)
                or all(self._absorbs(b, a) for a, b in pairs)
            ):
                for pair in pairs:
                    self._equate(*pair)
                return

    def add_exact_quotient(self, symbol: Size, fraction: Size) -> None:
        self._quotients[symbol] = fraction

    def add_broadcast(self, size: Size, fixed: Size) -> None:
        """`size` is 1 or `fixed`. It is not 1 if another exact quotient would then be fractional.

        That fixes the query's head count `4 * a / b` if the key's is `2 * a / b`.
        """
        if size not in self._quotients or not fixed.is_Integer or fixed < 2:
            return
        ratios = (other / self._quotients[size] for other in self._quotients.values())
        if any(ratio.is_Rational and not ratio.is_Integer for ratio in ratios):
            self.add_unit_ratio(self._quotients[size] / fixed)
            self.add_unit_ratio(size / fixed)

    def add_multiples(self, fraction: Size, other: Size) -> None:
        """Two sizes broadcast. If both are multiples of a number over 1, neither is 1.

        That fixes `2 * batch * broadcast(a, b) / a`, which a Reshape by a mask's sizes gives.
        """
        (factor, rest), (other_factor, other_rest) = fraction.as_coeff_Mul(), other.as_coeff_Mul()
        numerator, denominator = rest.as_numer_denom()
        is_divisible = denominator.is_Symbol and any(
            self._absorbs(x, denominator) for x in _list_factors(numerator)
        )
        has_common_factor = factor == other_factor and factor.is_Integer and factor > 1
        if has_common_factor and is_divisible and other_rest.is_integer:
            self.add_unit_ratio(rest / other_rest)

    def _absorbs(self, size: Size, other: Size) -> bool:
        """Whether `other` is 1 or `size`."""
        return bool(self._broadcast(size, other) == size)

    def _equate(self, a: Size, b: Size) -> None:
        a, b = self.simplify(a), self.simplify(b)
        smaller, larger = sorted(map(get_broadcast_operands, (a, b)), key=len)
        if smaller < larger:
            for size in larger - smaller:
                self._absorbers[size].append(smaller)
        elif a != b and a.is_Symbol and b.is_Symbol:
            self._add_alias(*sorted((a, b), key=sympy.default_sort_key))
        elif _can_stand_for(a, b):
            self._add_alias(a, b)
        elif _can_stand_for(b, a):
            self._add_alias(b, a)
        else:
            return
        self.count += 1
        self._cache.clear()

    def _add_alias(self, kept: Size, replaced: Size) -> None:
        for operand in get_broadcast_operands(replaced) - {replaced}:
            self._absorbers[operand].append({kept})
        alias = {replaced: kept}
        self._aliases = {old: alias.get(new, new) for old, new in self._aliases.items()} | alias
        absorbers, self._absorbers = self._absorbers, defaultdict(list)
        for size, sets in absorbers.items():
            renamed = ({member.xreplace(alias) for member in members} for members in sets)
            self._absorbers[size.xreplace(alias)] += renamed

    def _broadcast(self, *sizes: Size) -> Size:
        operands = get_broadcast_operands(broadcast_sizes(*sizes))
        for size in sorted(operands, key=sympy.default_sort_key):
            if any(members <= operands - {size} for members in self._absorbers.get(size, ())):
                operands.remove(size)
        return broadcast_sizes(*operands)


def _list_factors(product: Size) -> list[Size]:
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(product))
    return [base for base, exponent in powers for _ in range(exponent)]


def _can_stand_for(kept: Size, replaced: Size) -> bool:
    """Whether `replaced` is derived from other sizes, and `kept` is simpler."""
    if isinstance(replaced, Quotient):
        return bool(kept.is_Integer)
    return isinstance(replaced, Broadcast) and kept.is_Symbol
