"""The Concat that puts constant class tokens before each sequence becomes PrependTokens."""

import numpy as np

from onnxopt.custom_ops.schema import PrependTokens

from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_adjacent_to_fused_node, replace_nodes, require_feature_count


def fuse_concat(graph: Graph, node: Node) -> Replacement | None:
    *parts, tokens = node.inputs
    shape = graph.get_shape(tokens) or ()
    if node.domain or len(shape) != 3 or node.attrs["axis"] not in (1, -2) or is_constant(tokens):
        return None
    rows = [values for part in parts if (values := _load_shared_rows(graph, part)) is not None]
    if (
        not parts
        or len(rows) < len(parts)
        or not is_adjacent_to_fused_node(tokens, node.outputs[0])
    ):
        return None
    features = require_feature_count(graph, tokens)
    for part in parts:
        if (graph.get_shape(part) or ())[::2] != shape[::2]:
            raise MatchFailure(f"'{part.name}' and '{tokens.name}' may differ in batch or features")
    prefix = np.concatenate(rows)
    spec = PrependTokens(require_kernel_type(graph, tokens), len(prefix), features)
    inputs = graph.add_literal("prefix", prefix, prefix.dtype), tokens
    return replace_nodes(graph, [node], spec, inputs)


def _load_shared_rows(graph: Graph, part: Tensor) -> Array | None:
    """The rows of a constant that is at most repeated along the batch."""
    repeat = get_producer(part, "Expand", "Tile")
    constant = repeat.inputs[0] if repeat else part
    if not is_constant(constant) or len(constant.shape) != 3:
        return None
    if 0 in constant.shape or (graph.get_shape(part) or ())[1:] != constant.shape[1:]:
        return None
    values = load_values(constant)  # with a fixed batch, the Expand has been folded
    return values[0] if (values == values[0]).all() else None


RULE = Rule("prepend-tokens", ("Concat",), fuse_concat)
