"""A full mask `mask[query] * mask[key]`, as DeBERTa's, becomes the key mask that it is made of."""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.schema import Attention, IndexType, MaskKind

from ...analysis.masks import ScoreGeometry
from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.sizes import ONE
from ...ir.graph import Graph, Tensor, get_producer, skip_producers
from ..fused_op import FusedOp

MASK_TYPES = {np.dtype(np.bool_): IndexType.BOOL, np.dtype(np.int64): IndexType.I64}


def factor_full_mask(
    graph: Graph, attention: FusedOp[Attention], scores: ScoreGeometry
) -> FusedOp[Attention]:
    """The node with `masks_queries` if its mask is such a product, and otherwise as it is."""
    spec = attention.spec
    if spec.mask is not MaskKind.FULL or not spec.fill_replaces or spec.is_banded:
        return attention
    mask = _find_factor(graph, attention.inputs[-1]) if scores.is_square else None
    dtype = mask and graph.get_dtype(mask)
    if mask is None or dtype not in MASK_TYPES:
        return attention
    spec = replace(spec, mask=MaskKind.KEYS, mask_type=MASK_TYPES[dtype], masks_queries=True)
    return replace(attention, spec=spec, inputs=(*attention.inputs[:-1], mask))


def _find_factor(graph: Graph, visible: Tensor) -> Tensor | None:
    is_negated = False
    while node := get_producer(visible, "Not", "Cast"):
        if graph.get_dtype(visible) != np.bool_:
            return None
        visible, is_negated = node.inputs[0], is_negated != (node.op == "Not")
    product = get_producer(visible, "Mul", "And")
    if product is None or is_negated:
        return None
    first, second = (skip_producers(x, *RESHAPING_OPS) for x in product.inputs)
    if first is not second or len(shape := graph.get_shape(first) or ()) != 2:
        return None
    expected = {(shape[0], ONE, ONE, shape[1]), (shape[0], ONE, shape[1], ONE)}
    return first if set(map(graph.get_shape, product.inputs)) == expected else None
