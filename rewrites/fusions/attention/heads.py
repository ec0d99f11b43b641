"""Finds the tensors from which Attention can read its operands in place, and the one to write."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import sympy
from onnx import helper

from onnxopt.custom_ops.schema import HEAD_ALIGNMENT, HeadLayout

from ...analysis.inference import get_tensor_info
from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.sizes import Quotient, Undecidable
from ...analysis.views import VIEW_OPS, View, apply_view_op, coalesce_loops
from ...ir.constants import match_scalar_multiply
from ...ir.graph import (
    Graph,
    NewNode,
    Node,
    Shape,
    Size,
    Tensor,
    TensorInfo,
    get_producer,
    get_sole_consumer,
)

MAX_CHAIN_LENGTH = 16


@dataclass(frozen=True)
class HeadGeometry:
    batch: Size
    heads: int
    length: Size
    head_size: int


@dataclass(frozen=True)
class Source:
    tensor: Tensor
    layout: HeadLayout
    heads: int  # that it holds; each may serve a group of query heads
    offset: int = 0
    scale: float = 1.0


def find_sources(
    graph: Graph,
    tensor: Tensor,
    geometry: HeadGeometry,
    *,
    transposed: bool = False,
    scaled: bool = False,
) -> list[Source]:
    """The tensors from which the op could read these heads in place, the earliest first.

    `tensor` ends in the axes [length, head size], or if `transposed` in the reverse.
    """
    sources: list[Source] = []
    for start, view, scale in _iter_scaled_views(graph, tensor, scaled):
        with suppress(Undecidable):
            if transposed:
                rank = len(view.shape)
                view = view.transpose([*range(rank - 2), rank - 1, rank - 2])
            start = _merge_heads_of_regrouped(graph, start, geometry)
            sources += _match_sources(graph, start, view, geometry, scale)
    return sources[::-1]


def _merge_heads_of_regrouped(graph: Graph, tensor: Tensor, geometry: HeadGeometry) -> Tensor:
    """A Reshape to another tensor's batch size may move rows, so the op reads it, not its input."""
    expected = geometry.batch, geometry.length, geometry.heads, geometry.head_size
    if not isinstance(geometry.length, Quotient) or graph.get_shape(tensor) != expected:
        return tensor
    width = geometry.heads * geometry.head_size
    info = TensorInfo(graph.get_dtype(tensor), (*expected[:2], sympy.Integer(width)))
    return graph.add_shared_op("Reshape", [tensor, graph.add_literal("sizes", [0, 0, width])], info)


def list_source_batch_sizes(graph: Graph, tensor: Tensor) -> list[Size]:
    """The first axis of each tensor that this one is a view of."""
    return [
        shape[0]
        for start, _, _ in _iter_scaled_views(graph, tensor, True)
        if (shape := graph.get_shape(start))
    ][::-1]


def _iter_scaled_views(
    graph: Graph, tensor: Tensor, scaled: bool
) -> Iterator[tuple[Tensor, View, float]]:
    """`tensor` as a multiple of a view: of itself, then of ever earlier tensors."""
    results: list[Tensor] = []
    scale = 1.0
    for _ in range(MAX_CHAIN_LENGTH):
        with suppress(Undecidable):
            if (shape := graph.get_shape(tensor)) is not None:
                view = View.make_contiguous(shape)
                for result in reversed(results):
                    view = apply_view_op(graph, view, result)
                yield tensor, view, scale
        node = get_producer(tensor)
        if node and scaled and (scaling := match_scalar_multiply(graph, node)):
            tensor, scale = scaling[0], scale * scaling[1]
        elif node and node.is_op(*VIEW_OPS):
            results.append(tensor)
            tensor = node.inputs[0]
        else:
            return


def _match_sources(
    graph: Graph, start: Tensor, view: View, geometry: HeadGeometry, scale: float
) -> Iterator[Source]:
    shape, size = graph.get_shape(start) or (), geometry.head_size
    for heads in (n for n in range(1, geometry.heads + 1) if geometry.heads % n == 0):
        if len(shape) == 4 and shape == (geometry.batch, heads, geometry.length, size):
            layout, strides = (
                HeadLayout.SPLIT,
                (heads * geometry.length * size, geometry.length * size, size),
            )
        elif (
            len(shape) == 3
            and shape[:2] == (geometry.batch, geometry.length)
            and shape[2].is_Integer
        ):
            layout, strides = HeadLayout.MERGED, (geometry.length * shape[2], size, shape[2])
        else:
            continue
        counts = geometry.batch, heads, geometry.heads // heads, geometry.length, size
        steps = *strides[:2], 0, strides[2], 1
        loops = coalesce_loops(
            zip(map(sympy.sympify, counts), map(sympy.sympify, steps), strict=True)
        )
        if view.loops != loops or not view.offset.is_Integer:
            continue
        fits = (
            view.offset + heads * size <= shape[-1]
            if layout is HeadLayout.MERGED
            else view.offset == 0
        )
        is_aligned = view.offset % HEAD_ALIGNMENT == shape[-1] % HEAD_ALIGNMENT == 0
        if fits and (is_aligned or size % HEAD_ALIGNMENT):  # such heads get a padded projection
            yield Source(start, layout, heads, int(view.offset), scale)


@dataclass(frozen=True)
class Destination:
    layout: HeadLayout
    tensor: Tensor  # that the op writes
    absorbed: list[Node]
    added: list[NewNode]
    keeps_query_batch: bool = False


def find_destination(
    graph: Graph, context: Tensor, shape: Shape, geometry: HeadGeometry, query_batch: Size
) -> Destination | None:
    """Write the heads merged if the graph goes on to merge them, and otherwise as `context` is."""
    batch, length = geometry.batch, geometry.length
    heads, size = sympy.Integer(geometry.heads), sympy.Integer(geometry.head_size)
    split, merged = (batch, heads, length, size), (batch, length, heads * size)
    destination = None
    view, tensor = View.make_contiguous(shape), context
    absorbed: list[Node] = []
    with suppress(Undecidable):
        merged_loops = View.make_contiguous(split).transpose([0, 2, 1, 3]).loops
        while True:
            if view.shape == merged and view.loops == merged_loops:
                return Destination(HeadLayout.MERGED, tensor, absorbed, [])
            is_regrouped = view.loops == merged_loops and absorbed
            targets = [[query_batch, rows, merged[2]] for rows in (-1, length)]
            if is_regrouped and _get_target(graph, absorbed[-1]) in targets:
                return Destination(HeadLayout.MERGED, tensor, absorbed, [], keeps_query_batch=True)
            if view.shape == split and view.loops == View.make_contiguous(split).loops:
                destination = destination or Destination(HeadLayout.SPLIT, tensor, absorbed, [])
            elif is_regrouped and _is_input_independent_reshape(graph, absorbed[-1]):
                output = graph.add_variable(
                    f"{tensor.name}_merged", TensorInfo(graph.get_dtype(tensor), merged)
                )
                last = absorbed[-1]
                reshape = NewNode(
                    Node("Reshape", last.name, **last.attrs), [output, last.inputs[1]], [tensor]
                )
                destination = Destination(HeadLayout.MERGED, output, absorbed, [reshape])
            node = get_sole_consumer(graph, tensor, *RESHAPING_OPS, "Transpose")
            if node is None:
                break
            tensor, absorbed = node.outputs[0], [*absorbed, node]
            view = apply_view_op(graph, view, tensor)
    return destination


def cast_destination(graph: Graph, destination: Destination, operand: TensorInfo) -> Destination:
    """The op writes its operands' type, so a Cast follows it if the graph's result has another."""
    result = destination.tensor
    if (dtype := graph.get_dtype(result)) is None or dtype == operand.dtype:
        return destination
    output = graph.add_variable(
        f"{result.name}_half", replace(operand, shape=graph.get_shape(result))
    )
    cast = NewNode(Node("Cast", to=helper.np_dtype_to_tensor_dtype(dtype)), [output], [result])
    return replace(destination, tensor=output, added=[cast, *destination.added])


def _is_input_independent_reshape(graph: Graph, node: Node) -> bool:
    """Whether this is a Reshape that gives the same result from an input of another shape."""
    sizes = _get_target(graph, node)
    return sizes is not None and (bool(node.attrs.get("allowzero")) or 0 not in sizes)


def _get_target(graph: Graph, node: Node) -> list[Size] | None:
    sizes = get_tensor_info(graph, node.inputs[1]).value if node.is_op("Reshape") else None
    return None if sizes is None else list(sizes)
