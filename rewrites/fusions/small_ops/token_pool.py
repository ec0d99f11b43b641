"""Formulas that reduce [batch, length, features] to [batch, features] become TokenPool."""

from dataclasses import dataclass, field
from typing import Any

from onnxopt.custom_ops.schema import MAX_FEATURES, MaskExpansion, TokenPool, TokenPoolKind

from ...analysis.sizes import ONE, broadcast_shapes, broadcast_sizes, can_broadcast_to
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Shape, Size, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_adjacent_to_fused_node, replace_nodes, require_feature_count
from .formulas import reduces_axis
from .masked_selection import select_masked_tokens
from .token_indices import TokenSelection, match_flat_index, match_index_pairs, match_repeated_index
from .token_masks import (
    is_compute_cast,
    match_selection,
    require_mask_type,
    trace_count,
    trace_weights,
)


@dataclass
class Pooling:
    kind: TokenPoolKind
    nodes: list[Node]  # from the root to the consumer of `tokens`; the mask's may have other uses
    tokens: Tensor
    mask: Tensor | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    counted_length: Size | None = None
    selection: TokenSelection | None = None


def fuse_token_pool(graph: Graph, root: Node) -> Replacement | None:
    pooling = None if root.domain else _MATCHERS[root.op](graph, root)
    if not pooling or len(graph.get_shape(pooling.tokens) or ()) != 3:
        return None
    tokens, result = pooling.tokens, root.outputs[0]
    if is_constant(tokens) or not is_adjacent_to_fused_node(tokens, result):
        return None
    dtype = graph.get_dtype(tokens)
    if dtype is None or dtype.kind in "biu":
        return None
    inputs, attributes = [tokens], pooling.attributes
    if pooling.mask is not None:
        shape = _require_broadcast_shape(graph, pooling, pooling.mask)
        inputs.append(pooling.mask)
        attributes["mask_type"] = require_mask_type(graph, pooling.mask)
        if pooling.counted_length is not None:
            attributes["mask_expansion"], reference = _find_expansion(
                graph, pooling.mask, pooling.counted_length, shape[1]
            )
            if reference is not None:
                inputs.append(reference)
                attributes["reference_type"] = require_mask_type(graph, reference)
    types = require_kernel_type(graph, tokens), require_kernel_type(graph, result)
    spec = TokenPool(pooling.kind, require_feature_count(graph, tokens), *types, **attributes)
    if selection := pooling.selection:
        if selection.weights is not None:
            return select_masked_tokens(graph, root, spec, selection)
        inputs.append(selection.build_index(graph, root))
    return replace_nodes(graph, pooling.nodes, spec, inputs)


def _require_broadcast_shape(graph: Graph, pooling: Pooling, mask: Tensor) -> Shape:
    """That of the tokens and the mask. No Expand in the formula may enlarge it."""
    mask_shape = (*(graph.get_shape(mask) or ()), ONE)
    shape = broadcast_shapes(graph.get_shape(pooling.tokens) or (), mask_shape)
    for node in pooling.nodes:
        actual = graph.get_shape(node.outputs[0])
        expected = shape if len(actual or ()) == 3 else shape[::2]
        if actual is None or not can_broadcast_to(graph, actual, expected):
            raise MatchFailure(f"{node.op} '{node.label}' may enlarge the tokens and the mask")
    return shape


def _find_expansion(
    graph: Graph, mask: Tensor, counted_length: Size, token_length: Size
) -> tuple[MaskExpansion, Tensor | None]:
    """Exporters read the length from any input that has it, and those may differ at run time."""
    width = (graph.get_shape(mask) or ())[1]
    candidates: list[tuple[Size, MaskExpansion, Tensor | None]] = [
        (token_length, MaskExpansion.TOKENS, None),
        (width, MaskExpansion.NONE, None),
    ]
    for tensor in graph.inputs:
        if len(shape := graph.get_shape(tensor) or ()) == 2:
            candidates.append((broadcast_sizes(width, shape[1]), MaskExpansion.REFERENCE, tensor))
    for length, expansion, reference in candidates:
        if graph.simplify_size(length) == graph.simplify_size(counted_length):
            return expansion, reference
    raise MatchFailure(f"'{mask.name}' is expanded to a length that no input has")


def _reduces_tokens(graph: Graph, node: Node) -> bool:
    return reduces_axis(graph, node, 1) and not node.attrs.get("keepdims", 1)


def _match_position(graph: Graph, node: Node) -> Pooling | None:
    tokens, index = node.inputs
    if node.attrs.get("axis", 0) not in (1, -2) or not is_constant(index) or index.shape:
        return None
    if abs(position := int(load_values(index))) > MAX_FEATURES:
        return None
    return Pooling(TokenPoolKind.POSITION, [node], tokens, attributes={"position": position})


def _match_mean(graph: Graph, node: Node) -> Pooling | None:
    pooling = Pooling(TokenPoolKind.MEAN, [node], node.inputs[0])
    return pooling if _reduces_tokens(graph, node) else None


def _match_global_average(graph: Graph, node: Node) -> Pooling | None:
    """torch's AdaptiveAvgPool1d(1) of the transposed tokens, flattened."""
    pool = get_producer(node.inputs[0], "GlobalAveragePool")
    transpose = pool and get_producer(pool.inputs[0], "Transpose")
    if not pool or not transpose or transpose.attrs.get("perm") != [0, 2, 1]:
        return None
    tokens = transpose.inputs[0]
    if graph.get_shape(node.outputs[0]) != (graph.get_shape(tokens) or ())[::2]:
        return None
    return Pooling(TokenPoolKind.MEAN, [node, pool, transpose], tokens)


def _match_masked_max(graph: Graph, node: Node) -> Pooling | None:
    where = get_producer(node.inputs[0], "Where")
    if not where or not _reduces_tokens(graph, node):
        return None
    if not (selection := match_selection(graph, where)):
        return None
    tokens, mask, fill = selection
    return Pooling(TokenPoolKind.MASKED_MAX, [node, where], tokens, mask, {"fill": fill})


def _match_masked_mean(graph: Graph, root: Node) -> Pooling | None:
    nodes = [root]
    while node := get_producer(nodes[-1].inputs[0], "Cast", "ReduceSum"):
        nodes.append(node)
    sums = [node for node in nodes if node.op == "ReduceSum"]
    masking = get_producer(nodes[-1].inputs[0], "Mul", "Where")
    if not masking or len(sums) != 1 or not _reduces_tokens(graph, sums[0]):
        return None
    if not (pooling := _match_masking(graph, masking)):
        return None
    count = trace_count(graph, root.inputs[1], pooling.tokens)
    casts = [node for node in nodes if node.op == "Cast"]
    if (
        not count
        or count.mask is not pooling.mask
        or len(graph.get_shape(root.inputs[1]) or ()) != 2
        or not all(is_compute_cast(graph, cast, pooling.tokens) for cast in casts)
    ):
        return None
    pooling.nodes[:0], pooling.counted_length = nodes, count.length
    pooling.attributes["min_count"] = count.min_count
    return pooling


def _match_masking(graph: Graph, node: Node) -> Pooling | None:
    if node.op == "Where":
        selection = match_selection(graph, node)
        if selection and selection[2] == 0:
            return Pooling(TokenPoolKind.SELECTED_MEAN, [node], *selection[:2])
        return None
    for tokens, weights in (node.inputs, node.inputs[::-1]):
        mask = trace_weights(graph, weights)
        if mask is not None and len(graph.get_shape(weights) or ()) == 3:
            return Pooling(TokenPoolKind.MASKED_MEAN, [node], tokens, mask)
    return None


def _match_index(graph: Graph, node: Node) -> Pooling | None:
    matchers = {"Gather": match_flat_index, "GatherND": match_index_pairs}
    selection = matchers.get(node.op, match_repeated_index)(graph, node)
    if selection is None:
        return None
    return Pooling(TokenPoolKind.INDEX, [node], selection.tokens, selection=selection)


_MATCHERS = {
    "Gather": lambda graph, node: _match_position(graph, node) or _match_index(graph, node),
    "GatherND": _match_index,
    **dict.fromkeys(
        ("Squeeze", "Reshape"),
        lambda graph, node: _match_global_average(graph, node) or _match_index(graph, node),
    ),
    "Flatten": _match_global_average,
    "ReduceMean": _match_mean,
    "ReduceMax": _match_masked_max,
    "Div": _match_masked_mean,
}
RULE = Rule("token-pool", tuple(_MATCHERS), fuse_token_pool)
