"""Regroups an image's pixels channels-last, where the model does it channels-first.

MobileViT unfolds an image into patches with two Transposes, and folds them back with two more. With
the layout transpose, each pair amounts to one that keeps the channels last, as `gather-rows` needs.
"""

from ...analysis.sizes import ONE, multiply_sizes
from ...analysis.views import StridedDim, View, iter_downstream_views
from ...ir.graph import Graph, NewNode, Node, Shape, Tensor, TensorInfo
from ...ir.rule import Replacement, Rule
from .boundaries import REARRANGING_OPS, is_layout_transpose


def merge_transposes(graph: Graph, node: Node) -> Replacement | None:
    source = node.inputs[0]
    for result, view, chain in reversed(list(iter_downstream_views(graph, source, node))):
        transposes = [member for member in chain if member.op == "Transpose"]
        if len(transposes) < 2 or not any(is_layout_transpose(graph, t) for t in transposes):
            return None
        if loops := _match_row_permutation(graph.get_shape(source) or (), view):
            return Replacement(chain, _make_single_transpose(graph, source, loops, result))
    return None


def _match_row_permutation(shape: Shape, view: View) -> tuple[StridedDim, ...] | None:
    """The view's loops, if only the batch varies and it stays first, with the channels last."""
    loops = view.loops
    if len(loops) < 2 or view.shape[-1] != shape[-1] or loops[-1][1] != 1:
        return None
    if _is_fixed(shape):  # the whole tensor is one batch item
        loops = (ONE, multiply_sizes(shape)), *loops
    counts, strides = zip(*loops, strict=True)
    is_fixed = _is_fixed((*view.shape[1:], *counts[1:], *strides))
    return loops if is_fixed and strides[0] == max(strides) else None


def _is_fixed(sizes: Shape) -> bool:
    return all(size.is_Integer and size > 0 for size in sizes)


def _make_single_transpose(
    graph: Graph, source: Tensor, loops: tuple[StridedDim, ...], result: Tensor
) -> list[NewNode]:
    source_loops = sorted(loops, key=lambda loop: -loop[1])
    shapes = [tuple(count for count, _ in nest) for nest in (source_loops, loops)]
    split, permuted = (
        graph.add_variable(f"{result.name}_tiles", TensorInfo(graph.get_dtype(source), shape))
        for shape in shapes
    )
    split_target, result_target = (
        graph.add_literal("sizes", [-1, *map(int, shape[1:])])
        for shape in (shapes[0], graph.get_shape(result) or ())
    )
    order = [source_loops.index(loop) for loop in loops]
    return [
        NewNode(Node("Reshape"), [source, split_target], [split]),
        NewNode(Node("Transpose", perm=order), [split], [permuted]),
        NewNode(Node("Reshape"), [permuted, result_target], [result]),
    ]


RULE = Rule("layout-edges", REARRANGING_OPS, merge_transposes)
