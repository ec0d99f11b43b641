"""`where(mask != 0, tokens, 0)` on [batch, length, features] becomes MaskRows."""

import math

from onnxopt.custom_ops.nodes import to_element_type
from onnxopt.custom_ops.schema import IndexType, MaskRows

from ...analysis.sizes import ONE, broadcast_shapes, can_broadcast_to
from ...ir.constants import is_constant
from ...ir.graph import Graph, MatchFailure, Node, Tensor
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_adjacent_to_fused_node, replace_nodes, require_feature_count
from .token_masks import match_selection, require_mask_type


def fuse_mask_rows(graph: Graph, node: Node) -> Replacement | None:
    selection = None if node.domain else match_selection(graph, node, _is_attention_mask)
    if not selection:
        return None
    (tokens, mask, fill), result = selection, node.outputs[0]
    dtype, token_shape = graph.get_dtype(tokens), graph.get_shape(tokens) or ()
    is_positive_zero = fill == 0 and math.copysign(1, fill) > 0
    if not is_positive_zero or len(token_shape) != 3 or dtype is None or not to_element_type(dtype):
        return None
    if is_constant(tokens) or not is_adjacent_to_fused_node(tokens, result):
        return None
    shape = broadcast_shapes(token_shape, (*(graph.get_shape(mask) or ()), ONE))
    if not (actual := graph.get_shape(result)) or not can_broadcast_to(graph, actual, shape):
        raise MatchFailure(f"its condition may enlarge '{tokens.name}' and '{mask.name}'")
    if (mask_type := require_mask_type(graph, mask)).name not in IndexType.__members__:
        raise MatchFailure(f"no kernel takes '{mask.name}' as a mask of type {mask_type}")
    features = require_feature_count(graph, tokens)
    spec = MaskRows(require_kernel_type(graph, tokens), features, IndexType(mask_type))
    return replace_nodes(graph, [node], spec, [tokens, mask])


def _is_attention_mask(tensor: Tensor) -> bool:
    """Packing needs the same tensor as the attention reads, and not one that it derives from."""
    return any(node.is_fused and node.op == "Attention" for node in tensor.outputs)


RULE = Rule("mask-rows", ("Where",), fuse_mask_rows)
