"""A reshape between fused nodes becomes a View, or a DynamicView if its sizes do not follow."""

from onnxopt.custom_ops.nodes import to_element_type
from onnxopt.custom_ops.schema import (
    MAX_FEATURES,
    MAX_VIEW_RANK,
    DynamicView,
    View,
    ViewAxis,
    ViewAxisKind,
)

from ...analysis.inference import get_tensor_info
from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.sizes import multiply_sizes
from ...ir.constants import is_constant
from ...ir.graph import Graph, MatchFailure, Node, Shape, Size
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_between_fused_nodes, replace_nodes


def fuse_reshape(graph: Graph, node: Node) -> Replacement | None:
    source, result = node.inputs[0], node.outputs[0]
    dtype = graph.get_dtype(source)
    if node.domain or is_constant(source) or dtype is None or to_element_type(dtype) is None:
        return None
    if not is_between_fused_nodes(source, result):
        return None
    before, after = graph.get_shape(source), graph.get_shape(result)
    if before is None or after is None or max(len(before), len(after)) > MAX_VIEW_RANK:
        raise MatchFailure(f"the rank of its input or output is unknown, or over {MAX_VIEW_RANK}")
    element_type = require_kernel_type(graph, source)
    try:
        if _may_copy_other_size(graph, node, before, after):
            raise MatchFailure("a computed size of 0 would copy another axis")
        spec = View(element_type, _encode_target(before, after), len(before))
    except MatchFailure:
        if node.op != "Reshape":
            raise
        dynamic = DynamicView(element_type, bool(node.attrs.get("allowzero")))
        return replace_nodes(graph, [node], dynamic, [node.inputs[1], source])
    return replace_nodes(graph, [node], spec, [source])


def _may_copy_other_size(graph: Graph, node: Node, before: Shape, after: Shape) -> bool:
    """A Reshape reads 0 as the input's size at that index. With one varying size, it then fails."""
    varying_count = sum(not size.is_positive for size in after)
    if node.op != "Reshape" or node.attrs.get("allowzero") or varying_count < 2:
        return False
    entries = get_tensor_info(graph, node.inputs[1]).value
    return entries is None or any(
        not (entry.is_Integer or entry.is_positive) and before[index : index + 1] != (entry,)
        for index, entry in enumerate(entries)
    )


def _encode_target(before: Shape, after: Shape) -> tuple[ViewAxis, ...]:
    uncopied, target = dict(enumerate(before)), []
    for size in after:
        axis = next((index for index, other in uncopied.items() if other == size), None)
        if size.is_Integer and 0 < size <= MAX_FEATURES:
            target.append(ViewAxis(ViewAxisKind.SIZE, int(size)))
        elif axis is not None:
            target.append(ViewAxis(ViewAxisKind.AXIS, axis))
            del uncopied[axis]
        else:
            target.append(ViewAxis(ViewAxisKind.INFERRED))
    if (count := target.count(ViewAxis(ViewAxisKind.INFERRED))) > 1:
        raise MatchFailure(f"{count} sizes of its output are neither fixed nor the input's")
    if count and not _is_inferable(list(uncopied.values()), after, target):
        raise MatchFailure("a size of its output does not follow from the input's shape")
    return tuple(target)


def _is_inferable(uncopied: list[Size], after: Shape, target: list[ViewAxis]) -> bool:
    """If a copied size is 0, the element count leaves the inferred one open, so it needs proof."""
    pairs = zip(after, target, strict=True)
    others = [size for size, axis in pairs if axis.kind is not ViewAxisKind.AXIS]
    return len(others) == len(after) or bool(multiply_sizes(others) == multiply_sizes(uncopied))


RULE = Rule("view", RESHAPING_OPS, fuse_reshape)
