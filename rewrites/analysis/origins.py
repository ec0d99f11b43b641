"""Where a value comes from: zeros, views of constants, or certain nodes."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..ir.constants import Array, is_constant, load_values, to_array
from ..ir.graph import Graph, Node, Tensor, get_producer, skip_producers
from .views import MAX_CHAIN_LENGTH, VIEW_OPS, View, iter_upstream_views


def is_zero(tensor: Tensor) -> bool:
    """Whether every element is zero, whatever the shape."""
    tensor = skip_producers(tensor, *VIEW_OPS, "Tile", "Cast", "CastLike")
    if node := get_producer(tensor, "ConstantOfShape"):
        return "value" not in node.attrs or not to_array(node.attrs["value"]).any()
    return (
        is_constant(tensor)
        and load_values(tensor).dtype != object
        and not load_values(tensor).any()
    )


def depends_on(graph: Graph, tensors: Iterable[Tensor], nodes: Collection[Node]) -> bool:
    """Whether one of the nodes may have to run first."""
    pending, seen = list(tensors), set()
    while pending:
        node = get_producer(pending.pop())
        if node is not None and node not in seen:
            if node in nodes:
                return True
            seen.add(node)
            pending += node.inputs
            if node.captured:
                pending += [t for n in graph.nodes for t in n.outputs if t.name in node.captured]
    return False


@dataclass(frozen=True)
class ConstantView:
    """A view of constants, which `fold-constants` left unfolded to avoid copying them."""

    key: Hashable  # equal for equal values
    shape: tuple[int, ...]
    load: Callable[[], Array]  # still works when the nodes are gone
    tensors: tuple[Tensor, ...]  # the constants, and every tensor between them and the value


def as_constant_view(graph: Graph, tensor: Tensor, max_depth: int = 2) -> ConstantView | None:
    """Follows views, and up to `max_depth` levels of Concat."""
    views = list(iter_upstream_views(graph, tensor))
    if not views or not all(size.is_Integer for size in views[-1][1].shape):
        return None
    source, view = views[-1]
    if is_constant(source):
        key: Hashable = source.name
        load, tensors = partial(load_values, source), [source]
    elif max_depth and (concat := get_producer(source, "Concat")):
        resolved = [as_constant_view(graph, part, max_depth - 1) for part in concat.inputs]
        parts, axis = [part for part in resolved if part], concat.attrs["axis"]
        if len(parts) < len(resolved):
            return None
        key, load = (axis, *(part.key for part in parts)), partial(_concatenate_parts, parts, axis)
        tensors = [source, *(member for part in parts for member in part.tensors)]
    else:
        return None
    if not all(size.is_Integer for size in (view.offset, *sum(view.loops, ()))):
        return None
    for _ in range(MAX_CHAIN_LENGTH):
        if tensor is not source:
            tensors.append(tensor)
            tensor = tensor.inputs[0].inputs[0]
    shape = tuple(map(int, view.shape))
    return ConstantView((key, view), shape, lambda: _apply_view(view, load()), tuple(tensors))


def find_other_consumer(
    graph: Graph, value: ConstantView, allowed: Callable[[Node], bool]
) -> str | None:
    """Names something that would keep the value's constants in the file."""
    inner = {get_producer(tensor) for tensor in value.tensors}
    for tensor in value.tensors:
        if tensor.name in graph.externally_used:
            return "the caller or a subgraph"
        for node in tensor.outputs:
            if node not in inner and not allowed(node):
                return f"{node.op} '{node.label}'"
    return None


def _concatenate_parts(parts: list[ConstantView], axis: int) -> Array:
    return np.concatenate([part.load() for part in parts], axis)


def _apply_view(view: View, values: Array) -> Array:
    flat = np.ascontiguousarray(values).ravel()
    counts = [int(count) for count, _ in view.loops]
    strides = [int(stride) * flat.itemsize for _, stride in view.loops]
    # Unlike `as_strided`, the constructor checks that the view lies within the buffer.
    offset = int(view.offset) * flat.itemsize
    elements: Array = np.ndarray(counts, flat.dtype, flat.view(np.uint8), offset, strides)
    return elements.reshape([int(size) for size in view.shape])
