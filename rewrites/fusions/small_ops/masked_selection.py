"""Selects a token of `tokens * mask` as the product of a token and its mask value.

The Mul then reads no padded row, so it does not prevent packing.
"""

from dataclasses import replace

from onnx import helper

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import TokenPool

from ...analysis.size_sources import require_size
from ...analysis.sizes import ONE, broadcast_sizes
from ...ir.graph import Graph, NewNode, Node, Size, Tensor, TensorInfo
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement
from ..fused_op import FusedOp, list_replaced_ops, make_fused_name
from .token_indices import TokenSelection
from .token_masks import trace_weights


def select_masked_tokens(
    graph: Graph, root: Node, spec: TokenPool, selection: TokenSelection
) -> Replacement:
    assert selection.weights is not None
    mask = trace_weights(graph, selection.weights)
    assert mask is not None
    token_shape, weight_shape, mask_shape = (
        graph.get_shape(tensor) or () for tensor in (selection.tokens, selection.weights, mask)
    )
    length = graph.simplify_size(broadcast_sizes(token_shape[1], weight_shape[1]))
    dtype, index = to_numpy_dtype(spec.input_type), selection.build_index(graph, root)
    to = helper.np_dtype_to_tensor_dtype(dtype)
    weights = graph.add_shared_op("Cast", [mask], TensorInfo(dtype, mask_shape), to=to)
    weights = graph.add_axes_op("Unsqueeze", weights, [2], (*mask_shape, ONE))

    name, pools = make_fused_name(graph, root), []
    for tensor in selection.tokens, weights:
        _, rows, features = graph.get_shape(tensor) or ()
        row_index = index if rows == length else _zero_if_broadcast(graph, index, rows, root)
        info = TensorInfo(dtype, (selection.batch, features))
        pooled = graph.add_variable(f"{tensor.name}_pooled", info)
        pool_spec, replaced = replace(spec, features=int(features)), list_replaced_ops([root])
        pools.append(FusedOp(name, pool_spec, (tensor, row_index), (pooled,), replaced))
        name = make_unique_name(name, graph.used_names)
    mul = NewNode(Node("Mul"), [pool.outputs[0] for pool in pools], [root.outputs[0]])
    return Replacement([root], [*(pool.build(graph) for pool in pools), mul])


def _zero_if_broadcast(graph: Graph, index: Tensor, length: Size, consumer: Node) -> Tensor:
    """The index into an axis of `length`, which may be 1 where the product's is larger."""
    reason = f"'{index.name}' indexes an axis of unknown length"
    size = require_size(graph, length, consumer, reason)
    zero, one = (graph.add_literal("sizes", [value]) for value in (0, 1))
    is_broadcast = graph.add_shared_op("Equal", [size, one])
    return graph.add_shared_op("Where", [is_broadcast, zero, index], graph.get_type_info(index))
