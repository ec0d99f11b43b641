"""Follows reshapes, transposes and slices as strides into one dense tensor.

Two chains of such ops are equivalent if they end in equal views.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import sympy

from ..ir.graph import (
    Graph,
    Node,
    Shape,
    Size,
    Tensor,
    get_producer,
    get_sole_consumer,
)
from .inference import get_tensor_info
from .shape_rules import (
    RESHAPING_OPS,
    get_slice_bounds,
    require_shape,
    require_value,
)
from .sizes import ONE, Undecidable, divide_sizes, multiply_sizes

VIEW_OPS = (*RESHAPING_OPS, "Transpose", "Expand", "Split", "Slice", "Gather")
MAX_CHAIN_LENGTH = 16

StridedDim = tuple[Size, Size]  # an extent and a stride


@dataclass(frozen=True)
class View:
    """In row-major order, its elements are those that the nested `loops` address."""

    shape: Shape
    loops: tuple[StridedDim, ...]
    offset: Size = sympy.S.Zero

    @staticmethod
    def make_contiguous(shape: Shape) -> "View":
        return View(shape, coalesce_loops([(multiply_sizes(shape), ONE)]))

    def split_by_axis(self) -> list[list[StridedDim]]:
        """The loops that make up each axis."""
        remaining = list(self.loops)
        loops_by_axis: list[list[StridedDim]] = []
        for size in reversed(self.shape):
            axis: list[StridedDim] = []
            while size != 1:
                if not remaining:
                    raise Undecidable
                count, stride = remaining.pop()
                if not divide_sizes(size, count).is_integer:
                    if not divide_sizes(count, size).is_integer:
                        raise Undecidable
                    remaining.append((divide_sizes(count, size), multiply_sizes([stride, size])))
                    count = size
                axis.insert(0, (count, stride))
                size = divide_sizes(size, count)
            loops_by_axis.insert(0, axis)
        if remaining:
            raise Undecidable
        return loops_by_axis

    def transpose(self, order: Iterable[int]) -> "View":
        loops_by_axis, order = self.split_by_axis(), list(order)
        loops = coalesce_loops(chain.from_iterable(loops_by_axis[axis] for axis in order))
        return View(tuple(self.shape[axis] for axis in order), loops, self.offset)

    def expand(self, shape: Shape) -> "View":
        padded = replace(self, shape=(ONE,) * (len(shape) - len(self.shape)) + self.shape)
        loops = []
        for axis, size, expected in zip(padded.split_by_axis(), padded.shape, shape, strict=True):
            if size not in (expected, 1):
                raise Undecidable
            loops += axis if size == expected else [(expected, sympy.S.Zero)]
        return View(shape, coalesce_loops(loops), self.offset)

    def slice_axis(self, axis: int, start: Size, length: Size) -> "View":
        loops_by_axis, shape = self.split_by_axis(), list(self.shape)
        if len(loops_by_axis[axis]) > 1:
            raise Undecidable
        stride = loops_by_axis[axis][0][1] if loops_by_axis[axis] else ONE
        loops_by_axis[axis], shape[axis] = [(length, stride)], length
        return View(
            tuple(shape),
            coalesce_loops(chain.from_iterable(loops_by_axis)),
            self.offset + start * stride,
        )


def coalesce_loops(loops: Iterable[StridedDim]) -> tuple[StridedDim, ...]:
    """The canonical form: no loop of extent 1, and contiguous neighbors merged."""
    result: list[StridedDim] = []
    for loop in loops:
        count, stride = (multiply_sizes([size]) for size in loop)  # in factored form
        if result and result[-1][1] == multiply_sizes([count, stride]) and count != 1:
            result[-1] = multiply_sizes([result[-1][0], count]), stride
        elif count != 1:
            result.append((count, stride))
    return tuple(result)


def apply_view_op(graph: Graph, view: View, result: Tensor) -> View:
    """Apply the op that computes `result` to a view of its first input."""
    node = get_producer(result, *VIEW_OPS)
    if node is None:
        raise Undecidable
    shape = require_shape(get_tensor_info(graph, result))
    if node.op == "Transpose":
        view = view.transpose(node.attrs.get("perm", reversed(range(len(shape)))))
    elif node.op == "Expand":
        view = view.expand(shape)
    elif node.op not in RESHAPING_OPS:
        for axis, (start, length) in get_subview_bounds(graph, node, result).items():
            view = view.slice_axis(axis, start, length)
    return replace(view, shape=shape)


def iter_upstream_views(graph: Graph, tensor: Tensor) -> Iterator[tuple[Tensor, View]]:
    """The tensor as a view: of itself, then of ever earlier tensors."""
    results: list[Tensor] = []
    for _ in range(MAX_CHAIN_LENGTH):
        with suppress(Undecidable):
            view = View.make_contiguous(require_shape(get_tensor_info(graph, tensor)))
            for result in reversed(results):
                view = apply_view_op(graph, view, result)
            yield tensor, view
        if (node := get_producer(tensor, *VIEW_OPS)) is None:
            return
        results.append(tensor)
        tensor = node.inputs[0]


def iter_downstream_views(
    graph: Graph, tensor: Tensor, first: Node | None = None
) -> Iterator[tuple[Tensor, View, list[Node]]]:
    """The tensor, then each that only rearranges it: with its view, and the nodes on the way.

    The tensor may have other consumers only if `first` selects one.
    """
    nodes: list[Node] = []
    with suppress(Undecidable):
        view = View.make_contiguous(require_shape(get_tensor_info(graph, tensor)))
        yield tensor, view, nodes
        while node := first or get_sole_consumer(graph, tensor, *RESHAPING_OPS, "Transpose"):
            tensor, nodes, first = node.outputs[0], [*nodes, node], None
            view = apply_view_op(graph, view, tensor)
            yield tensor, view, nodes


def find_split_sources(graph: Graph, parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor and axis of which these are the equal parts, in order, whatever their shapes."""
    views = [{source.name: view for source, view in iter_upstream_views(graph, p)} for p in parts]
    for source, _ in iter_upstream_views(graph, parts[0]):
        part_views = [by_source[source.name] for by_source in views if source.name in by_source]
        whole = View.make_contiguous(graph.get_shape(source) or ())
        for axis, size in enumerate(whole.shape if len(part_views) == len(parts) else ()):
            if not (length := divide_sizes(size, sympy.Integer(len(parts)))).is_Integer:
                continue
            with suppress(Undecidable):
                bounds = (
                    whole.slice_axis(axis, index * length, length) for index in range(len(parts))
                )
                if [(v.loops, v.offset) for v in bounds] == [
                    (v.loops, v.offset) for v in part_views
                ]:
                    yield source, axis


def get_subview_bounds(graph: Graph, node: Node, result: Tensor) -> dict[int, tuple[Size, Size]]:
    inputs = [get_tensor_info(graph, tensor) for tensor in node.inputs]
    if node.op == "Slice":
        return get_slice_bounds(node, inputs)
    shape = require_shape(inputs[0])
    axis = node.attrs.get("axis", 0) % len(shape)
    if node.op == "Gather":
        index = require_value(inputs[1])
        if index.size != 1 or not index.item().is_Integer:
            raise Undecidable
        if shape[axis].is_Integer and not -shape[axis] <= index.item() < shape[axis]:
            raise Undecidable
        return {axis: (index.item() if index.item() >= 0 else index.item() + shape[axis], ONE)}
    lengths = [require_shape(get_tensor_info(graph, tensor))[axis] for tensor in node.outputs]
    output_index = list(node.outputs).index(result)
    return {axis: (sympy.Add(*lengths[:output_index]), lengths[output_index])}


def get_column_range(graph: Graph, result: Tensor) -> tuple[int, int] | None:
    """The first column and the width, if a Split or Slice takes `result` from the last axis."""
    node = get_producer(result, "Split", "Slice")
    try:
        bounds = get_subview_bounds(graph, node, result) if node else {}
        columns = bounds.get(len(require_shape(get_tensor_info(graph, result))) - 1)
    except Undecidable:
        return None
    if len(bounds) != 1 or not columns or not all(size.is_Integer for size in columns):
        return None
    return int(columns[0]), int(columns[1])
