"""Adds a mask for each window to the scores at rank 4, where Attention can take it.

Swin reshapes [batch * windows, heads, queries, keys] to [batch, windows, ...], adds the mask, and
reshapes back. Tiling the mask along the batch does the same. Newer exports expand the mask instead,
and add it to the position bias; as booleans, it stays apart from that.
"""

import numpy as np

from ...analysis.size_sources import require_size
from ...analysis.sizes import ONE, multiply_sizes
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Shape, Size, Tensor, TensorInfo
from ...ir.pattern import Var, op
from ...ir.rule import Replacement, Rule, Substitution

PATTERN = op("Softmax", op("Reshape", op("Add", op("Reshape", Var("scores")), Var("mask"))))
EXPANDED_PATTERN = op("Reshape", op("Expand", Var("mask")))


def tile_window_mask(graph: Graph, softmax: Node) -> Replacement | None:
    for match in PATTERN.iter_matches(graph, softmax.outputs[0]):
        scores, mask, nodes = match.tensors["scores"], match.tensors["mask"], match.nodes[1:]
        merge, add, split = nodes
        shape, grouped = graph.get_shape(scores) or (), graph.get_shape(split.outputs[0]) or ()
        if (len(shape), len(grouped)) != (4, 5):
            continue
        merged = multiply_sizes(grouped[:2]), *grouped[2:]
        if not shape == merged == graph.get_shape(merge.outputs[0]):
            raise MatchFailure(f"Reshape '{split.label}' does more than split the batch axis")
        if not is_constant(mask) or len(mask.shape) > 5:
            raise MatchFailure(f"the window mask '{mask.name}' is not a constant of rank 5 or less")
        mask_shape = (1,) * (5 - len(mask.shape)) + tuple(mask.shape)
        sizes = zip(mask_shape[2:], shape[1:], strict=True)
        if mask_shape[:2] != (1, grouped[1]) or any(size not in (1, full) for size, full in sizes):
            raise MatchFailure(
                f"'{mask.name}' has shape {list(mask.shape)}, not one mask per window"
            )
        tiled = _add_tiled_mask(graph, mask, mask_shape[1:], grouped[0], add)
        return Replacement(
            nodes, [NewNode(Node("Add", add.name), [scores, tiled], merge.outputs[:])]
        )
    return None


def tile_expanded_mask(graph: Graph, reshape: Node) -> Substitution | None:
    result = reshape.outputs[0]
    match = EXPANDED_PATTERN.match(graph, result)
    if not match or not is_constant(mask := match.tensors["mask"]) or len(mask.shape) != 5:
        return None
    batch, *sizes = graph.get_shape(reshape.inputs[0]) or (ONE,)
    if (1, *sizes) != tuple(mask.shape) or not all(node.is_op("Add") for node in result.outputs):
        return None
    if graph.get_shape(result) != (multiply_sizes([batch, sizes[0]]), *sizes[1:]):
        return None
    return Substitution([_add_tiled_mask(graph, mask, tuple(mask.shape[1:]), batch, reshape)])


def _add_tiled_mask(
    graph: Graph, mask: Tensor, shape: Shape, batch: Size, consumer: Node
) -> Tensor:
    """A mask of zeros and one negative fill is tiled as booleans, which Attention reads."""
    values = load_values(mask).reshape(shape)
    is_visible, fill = values == 0, values.min(initial=0)
    is_boolean = fill < 0 and (is_visible | (values == fill)).all()
    tiled = graph.add_literal(
        "window_mask", *((is_visible, np.bool_) if is_boolean else (values, mask.dtype))
    )
    if batch != 1:
        reason = f"no earlier tensor has the batch size {batch}"
        parts = [
            require_size(graph, batch, consumer, reason),
            graph.add_literal("sizes", [1, 1, 1]),
        ]
        first, *others = graph.get_shape(tiled) or ()
        info = TensorInfo(tiled.dtype, (multiply_sizes([batch, first]), *others))
        repeats = graph.add_shared_op("Concat", parts, axis=0)
        tiled = graph.add_shared_op("Tile", [tiled, repeats], info)
    if not is_boolean:
        return tiled
    choices = [graph.add_literal("fill", number, mask.dtype) for number in (0, fill)]
    info = TensorInfo(mask.dtype, graph.get_shape(tiled))
    return graph.add_shared_op("Where", [tiled, *choices], info)


RULE = Rule("window-mask", ("Softmax",), tile_window_mask)
EXPANDED_RULE = Rule("window-mask", ("Reshape",), tile_expanded_mask)
