"""A Concat, Slice or Split among fused nodes becomes fused nodes, which a region may elide."""

from collections.abc import Iterator, Sequence

from onnxopt.custom_ops.nodes import to_element_type
from onnxopt.custom_ops.schema import MAX_FEATURES, Concat, Slice

from ...analysis.sizes import Undecidable
from ...analysis.views import get_subview_bounds
from ...ir.constants import is_constant
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Tensor, get_consumers, get_producer
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, make_fused_name, require_kernel_type
from .adjacency import is_between_fused_nodes, replace_nodes

COPY_OPS = ("Concat", "Slice", "Split")


def fuse_slice(graph: Graph, node: Node) -> Replacement | None:
    source, results = node.inputs[0], list(filter(graph.is_used, node.outputs))
    if not results or not all(_should_fuse(graph, node, source, result) for result in results):
        return None
    new_nodes: list[NewNode] = []
    for result in results:
        name = make_fused_name(graph, node)
        if new_nodes:
            name = make_unique_name(f"{name}_part", graph.used_names)
        replaced_ops = () if new_nodes else (node.op,)
        fused = FusedOp(name, _read_slice(graph, node, result), (source,), (result,), replaced_ops)
        new_nodes.append(fused.build(graph))
    return Replacement([node], new_nodes)


def _read_slice(graph: Graph, node: Node, result: Tensor) -> Slice:
    shape = graph.get_shape(node.inputs[0]) or ()
    try:
        bounds = get_subview_bounds(graph, node, result)
    except Undecidable:
        raise MatchFailure("its bounds are unknown, or a step is not 1") from None
    bounds = {axis: pair for axis, pair in bounds.items() if pair != (0, shape[axis])} or bounds
    if len(bounds) != 1:
        raise MatchFailure(f"it slices {len(bounds)} axes, not 1")
    [(axis, (start, size))] = bounds.items()
    if not all(x.is_Integer for x in (start, size, shape[axis])) or not 0 < size <= MAX_FEATURES:
        raise MatchFailure(f"the size of axis {axis} or its range varies, or the range is empty")
    return Slice(require_kernel_type(graph, result), int(size), int(start), axis)


def fuse_concat(graph: Graph, node: Node) -> Replacement | None:
    result = node.outputs[0]
    if not any(_should_fuse(graph, node, source, result) for source in node.inputs):
        return None
    shape = graph.get_shape(result)
    if not shape or any(len(graph.get_shape(x) or ()) != len(shape) for x in node.inputs):
        raise MatchFailure("the ranks of its inputs are unknown, or differ")
    axis = node.attrs["axis"] % len(shape)
    # A key-value cache has another length in each step, so each step would need a new plan.
    if not shape[axis].is_Integer and result.name not in graph.channels_last_names:
        raise MatchFailure(f"the size of axis {axis} varies")
    inputs, pending = [], list(node.inputs)
    while pending:
        whole, part_count = max(_iter_wholes(graph, pending, axis), key=lambda pair: pair[1])
        inputs.append(whole)
        del pending[:part_count]
    spec = Concat(require_kernel_type(graph, result), len(inputs), axis)
    return replace_nodes(graph, [node], spec, inputs)


def _iter_wholes(graph: Graph, parts: Sequence[Tensor], axis: int) -> Iterator[tuple[Tensor, int]]:
    """Each tensor that equals the concatenation of the first parts, and the number of those.

    A tensor is in place in only one other, so YOLO's blocks must concatenate what they have split,
    and DenseNet's layers the previous layer's Concat.
    """
    yield parts[0], 1
    first, end = as_fused(get_producer(parts[0]), Slice), 0
    for count, part in enumerate(parts if first else (), 1):
        current = as_fused(get_producer(part), Slice)
        if not first or not current or current.inputs[0] is not first.inputs[0]:
            break
        if (current.spec.axis, current.spec.start) != (axis, end):
            break
        end += current.spec.size
        if end == (graph.get_shape(first.inputs[0]) or ())[axis]:
            yield first.inputs[0], count
    # Earlier Concats have been shortened in the same way, so each adds to the previous one.
    whole, count = parts[0], 1
    while concat := _find_concat(graph, [whole, *parts[count:]], axis):
        whole, count = concat.outputs[0], count + len(concat.inputs) - 1
        yield whole, count


def _find_concat(graph: Graph, parts: Sequence[Tensor], axis: int) -> FusedOp[Concat] | None:
    """A fused Concat of two or more of the first parts."""
    for concat in filter(None, (as_fused(node, Concat) for node in get_consumers(parts[0]))):
        names = [x.name for x in concat.inputs]
        if concat.spec.axis != axis or len(names) < 2:
            continue
        # With equal other sizes, it does not matter which inputs are empty.
        shapes = (graph.get_shape(x) or () for x in concat.inputs)
        has_equal_sizes = len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1
        if has_equal_sizes and names == [x.name for x in parts[: len(names)]]:
            return concat
    return None


def _should_fuse(graph: Graph, node: Node, source: Tensor, result: Tensor) -> bool:
    dtype = graph.get_dtype(source)
    if node.domain or is_constant(source) or dtype is None or to_element_type(dtype) is None:
        return False
    is_image = result.name in graph.channels_last_names
    return is_image or is_between_fused_nodes(source, result, *COPY_OPS)


SLICE_RULE = Rule("slice", ("Slice", "Split"), fuse_slice)
CONCAT_RULE = Rule("concat", ("Concat",), fuse_concat)
