"""Evaluates one element of a tensor as a formula of its indices, without computing the tensor.

Masks and position ids are built from ranges, comparisons and lookups; this recovers their meaning.
Elements are exact SymPy numbers or expressions, and truth values are 1 and 0.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import chain, takewhile
from typing import TypeAlias

import numpy as np
import sympy

from ..ir.constants import Array, is_constant, load_values, to_array
from ..ir.graph import Graph, Node, Shape, Size, Tensor, get_producer
from .inference import get_tensor_info
from .shape_rules import (
    RESHAPING_OPS,
    require_shape,
    require_value,
)
from .sizes import Broadcast, Quotient, Undecidable, multiply_sizes, remove_cap
from .views import get_subview_bounds

Element: TypeAlias = sympy.Expr
Index = tuple[Size, ...]

ZERO, ONE = sympy.S.Zero, sympy.S.One
MAX_STEPS = 500  # a mask takes a few dozen

# `OrZero(index, size)` is 0 if `size` is 1, and otherwise `index`: an index into a broadcast axis.
OrZero = sympy.Function("or_zero", integer=True, nonnegative=True)

ARITHMETIC: dict[str, Callable[..., Element]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "And": operator.mul,
    "Or": sympy.Max,
    "Not": lambda x: 1 - x,
}
# Op type: whether to swap the operands of `a > b`, and whether to negate the answer.
COMPARISONS = {
    "Greater": (False, False),
    "Less": (True, False),
    "LessOrEqual": (False, True),
    "GreaterOrEqual": (True, True),
}


def to_exact(number: float) -> Element:
    return sympy.Rational(number) if np.isfinite(number) else sympy.Float(number)


def broadcast_index(index: Index, shape: Shape, operand_shape: Shape) -> Index:
    """The index into `operand_shape` that `index` into the broadcast `shape` reads."""
    if len(operand_shape) > len(shape):
        raise Undecidable
    start = len(shape) - len(operand_shape)
    return tuple(
        i if size != 1 and remove_cap(size) == remove_cap(full) else _rebroadcast(i, full, size)
        for i, full, size in zip(index[start:], shape[start:], operand_shape, strict=True)
    )


def make_broadcast_index(index: Size, size: Size) -> Size:
    return ZERO if size == 1 else OrZero(index, remove_cap(size))


def _rebroadcast(index: Size, full: Size, size: Size) -> Size:
    """Only the innermost size matters in a chain of broadcasts."""
    is_chained = isinstance(index, OrZero) and index.args[1] == remove_cap(full)
    return make_broadcast_index(index.args[0] if is_chained else index, size)


class ElementEvaluator:
    """Subclasses give the elements of opaque tensors, and decide open comparisons."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps = 0

    def evaluate_opaque(self, tensor: Tensor, index: Index) -> Element:
        raise Undecidable

    def is_positive(self, difference: Element) -> bool:
        if difference.is_extended_positive is None:
            raise Undecidable
        return bool(difference.is_extended_positive)

    def is_zero(self, difference: Element) -> bool:
        if difference.is_zero is None:
            raise Undecidable
        return bool(difference.is_zero)

    def evaluate(self, tensor: Tensor, index: Index) -> Element:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise Undecidable
        value, node = get_tensor_info(self._graph, tensor).value, get_producer(tensor)
        if value is not None and all(
            i.is_Integer and i < n for i, n in zip(index, value.shape, strict=True)
        ):
            return value[tuple(map(int, index))]
        if is_constant(tensor):
            element = self._evaluate_constant(load_values(tensor), index)
        else:
            element = self._evaluate_node(node, tensor, index) if node and not node.domain else None
        if element is sympy.nan:
            raise Undecidable
        return self.evaluate_opaque(tensor, index) if element is None else element

    def _get_shape(self, tensor: Tensor) -> Shape:
        return require_shape(get_tensor_info(self._graph, tensor))

    def _regroups_rows(self, tensor: Tensor) -> bool:
        """Whether this is a matrix like `mask.view(batch, -1)`, with another tensor's `batch`."""
        shape = self._graph.get_shape(tensor) or ()
        is_reshaped = get_producer(tensor, "Reshape") is not None
        return is_reshaped and len(shape) == 2 and isinstance(shape[1], Quotient)

    def _evaluate_constant(self, values: Array, index: Index) -> Element:
        """Any at a fixed index; otherwise those that are uniform, count up, or are banded."""
        if values.size == 0 or values.dtype.hasobject:
            raise Undecidable
        if all(i.is_Integer for i in index):
            return to_exact(float(values[tuple(map(int, index))]))
        varying = [i for i, size in zip(index, values.shape, strict=True) if size != 1]
        values = values.astype(np.float64).squeeze()
        first = to_exact(values.flat[0])
        if (values == values.flat[0]).all():
            return first
        if values.ndim == 1 and (np.diff(values) == 1).all():
            return first + varying[0]
        if values.ndim != 2 or (values[1:, 1:] != values[:-1, :-1]).any():
            raise Undecidable
        diagonals = np.concatenate([values[:0:-1, 0], values[0]])
        edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]).tolist()
        if len(edges) > 2:
            raise Undecidable
        diagonal = varying[1] - varying[0] + len(values) - 1
        band_ends = [edge for edge in edges if not self.is_positive(diagonal - edge)]
        return to_exact(diagonals[min(band_ends, default=-1)])

    def _evaluate_operand(self, node: Node, index: Index, input_index: int) -> Element:
        operand = node.inputs[input_index]
        shapes = self._get_shape(node.outputs[0]), self._get_shape(operand)
        return self.evaluate(operand, broadcast_index(index, *shapes))

    def _evaluate_node(self, node: Node, result: Tensor, index: Index) -> Element | None:
        """None for an op that this class cannot evaluate."""
        shape, evaluate_operand = (
            self._get_shape(result),
            partial(self._evaluate_operand, node, index),
        )

        if node.op in ARITHMETIC:
            return ARITHMETIC[node.op](*map(evaluate_operand, range(len(node.inputs))))
        if node.op in COMPARISONS:
            swapped, negated = COMPARISONS[node.op]
            return ONE * (
                self.is_positive(evaluate_operand(swapped) - evaluate_operand(not swapped))
                != negated
            )
        if node.op in RESHAPING_OPS:
            source = node.inputs[0]
            while earlier := get_producer(source, *RESHAPING_OPS):
                if self._regroups_rows(source):
                    break
                source = earlier.inputs[0]
            return self.evaluate(
                source, _get_index_before_reshape(index, shape, self._get_shape(source))
            )
        match node.op:
            case "Equal":
                return ONE * self.is_zero(evaluate_operand(0) - evaluate_operand(1))
            case "Where":
                return evaluate_operand(2 if self.is_zero(evaluate_operand(0)) else 1)
            case "Abs" if get_producer(node.inputs[0], "Sub"):  # a distance; others may be a mask
                operand = evaluate_operand(0)
                return operand if self.is_positive(operand) else -operand
            case "Expand":
                return evaluate_operand(0)
            case "Cast":
                return self._evaluate_cast(node, evaluate_operand(0))
            case "ConstantOfShape":
                fill = node.attrs.get("value")
                return ZERO if fill is None else to_exact(float(to_array(fill).item()))
            case "Range":
                return self.evaluate(node.inputs[0], ()) + index[0] * self.evaluate(
                    node.inputs[2], ()
                )
            case "Trilu":
                above = (
                    index[-1]
                    - index[-2]
                    - (self._get_scalar(node, 1) if node.get_optional_input(1) else 0)
                )
                dropped = self.is_positive(-above if node.attrs.get("upper", 1) else above)
                return ZERO if dropped else evaluate_operand(0)
        origin = self._get_source_index(node, result, index)
        return None if origin is None else self.evaluate(*origin)

    def _get_scalar(self, node: Node, input_index: int) -> Element:
        return require_value(get_tensor_info(self._graph, node.inputs[input_index])).item()

    def _evaluate_cast(self, node: Node, element: Element) -> Element:
        source, target = (
            self._graph.get_dtype(node.inputs[0]),
            self._graph.get_dtype(node.outputs[0]),
        )
        if target == np.bool_:
            return ONE * (not self.is_zero(element))
        if source is None or target is None or target.hasobject:
            raise Undecidable
        if element.is_number:
            with np.errstate(all="ignore"):
                return to_exact(float(np.array(float(element)).astype(target)))
        # Positions would be rounded by a small type, and fractions by an integer one.
        is_position = element.is_integer
        if (is_position and target.itemsize < 4) or (
            target.kind in "iu" and source.kind not in "biu"
        ):
            raise Undecidable
        return element

    def _get_source_index(
        self, node: Node, result: Tensor, index: Index
    ) -> tuple[Tensor, Index] | None:
        """For ops that only move elements: the tensor and index that this one comes from."""
        if not node.inputs:
            return None
        data = node.inputs[0]
        if node.op == "Transpose":
            order = node.attrs.get("perm", range(len(index))[::-1])
            return data, tuple(index[list(order).index(axis)] for axis in range(len(index)))
        if node.op == "Tile":
            sizes = zip(index, self._get_shape(result), self._get_shape(data), strict=True)
            return data, tuple(i if size == full else i % size for i, full, size in sizes)
        if node.op == "GatherElements":
            axis = node.attrs.get("axis", 0) % len(index)
            gathered = self._evaluate_index(node.inputs[1], index)
            return data, (*index[:axis], gathered, *index[axis + 1 :])
        if node.op in ("Slice", "Split"):
            bounds = get_subview_bounds(self._graph, node, result)
            return data, tuple(
                i + remove_cap(bounds[a][0]) if a in bounds else i for a, i in enumerate(index)
            )
        if node.op == "Gather":
            axis = node.attrs.get("axis", 0) % len(self._get_shape(data))
            end = axis + len(self._get_shape(node.inputs[1]))
            gathered = self._evaluate_index(node.inputs[1], index[axis:end])
            return data, (*index[:axis], gathered, *index[end:])
        if node.op == "GatherND" and not node.attrs.get("batch_dims"):
            *leading, index_depth = self._get_shape(node.inputs[1])
            if not index_depth.is_Integer:
                raise Undecidable
            head = [
                self._evaluate_index(node.inputs[1], (*index[: len(leading)], ONE * d))
                for d in range(index_depth)
            ]
            return data, (*head, *index[len(leading) :])
        if node.op == "ScatterND" and self._overwrites_in_order(node):
            return node.inputs[2], index
        if node.op == "Concat" and (position := index[node.attrs["axis"]]).is_Integer:
            axis = node.attrs["axis"] % len(index)
            for part in node.inputs:
                if self.is_positive(self._get_shape(part)[axis] - position):
                    return part, (*index[:axis], position, *index[axis + 1 :])
                position -= self._get_shape(part)[axis]
        return None

    def _overwrites_in_order(self, scatter: Node) -> bool:
        """Whether it is `data[:] = updates`, which TorchScript exports with explicit indices."""
        shape, indices_shape, updates_shape = map(self._get_shape, scatter.inputs)
        if scatter.attrs.get("reduction", "none") != "none":
            return False
        if (updates_shape, indices_shape) != (shape, (*shape, len(shape))):
            return False
        index = make_index_symbols(shape)
        return all(
            ElementEvaluator(self._graph).evaluate(scatter.inputs[1], (*index, ONE * axis)) == i
            for axis, i in enumerate(index)
        )

    def _evaluate_index(self, indices: Tensor, index: Index) -> Size:
        position = self.evaluate(indices, index)
        if not position.is_nonnegative:
            raise Undecidable
        return position


def _get_index_before_reshape(index: Index, shape: Shape, source: Shape) -> Index:
    changed = [
        axis for axis, pair in enumerate(zip(shape, source, strict=False)) if len(set(pair)) > 1
    ]
    if (
        len(shape) == len(source)
        and len(changed) == 1
        and isinstance(source[changed[0]], Broadcast)
    ):
        # The other sizes are not 0, since an element is read, so these two are equal.
        axis = changed[0]
        return (
            *index[:axis],
            _rebroadcast(index[axis], shape[axis], source[axis]),
            *index[axis + 1 :],
        )
    non_unit_axes = [(i, size) for i, size in zip(index, shape, strict=True) if size != 1]
    sizes = [size for size in source if size != 1]
    if [remove_cap(size) for _, size in non_unit_axes] == list(map(remove_cap, sizes)):
        indices = [i for i, _ in non_unit_axes]
    elif (unraveled := _unravel_fixed_index(non_unit_axes, sizes)) is not None:
        indices = unraveled
    else:
        # A flattened matrix that is read at `row * width + column`, as exporters index one.
        flat = sympy.Add(
            *(
                i * multiply_sizes(s for _, s in non_unit_axes[n + 1 :])
                for n, (i, _) in enumerate(non_unit_axes)
            )
        )
        indices = _split_flat_index(flat, sizes)
    remaining = iter(indices)
    return tuple(ZERO if size == 1 else next(remaining) for size in source)


def _unravel_fixed_index(axes: list[tuple[Size, Size]], sizes: list[Size]) -> list[Size] | None:
    """For a Reshape of only the last axes, whose indices and sizes are fixed."""
    kept = list(takewhile(lambda axis: not axis[0].is_Integer, axes))
    fixed, fixed_sizes = axes[len(kept) :], sizes[len(kept) :]
    numbers = (*chain.from_iterable(fixed), *fixed_sizes)
    if [size for _, size in kept] != sizes[: len(kept)] or not all(x.is_Integer for x in numbers):
        return None
    flat = np.ravel_multi_index([int(i) for i, _ in fixed], [int(size) for _, size in fixed])
    unraveled = np.unravel_index(flat, list(map(int, fixed_sizes)))
    return [*(i for i, _ in kept), *map(sympy.Integer, unraveled)]


def _split_flat_index(flat: Size, sizes: list[Size]) -> list[Size]:
    if len(sizes) == 1:
        return [flat]
    if len(sizes) == 2:
        for term in sympy.Add.make_args(flat):
            row, column = term / sizes[1], flat - term
            if all(isinstance(part, sympy.Dummy | OrZero) for part in (row, column)):
                return [row, column]
    raise Undecidable


def make_index_symbols(shape: Shape) -> Index:
    """One variable for each axis whose size is not 1."""
    return tuple(
        ZERO if size == 1 else sympy.Dummy(integer=True, nonnegative=True) for size in shape
    )
