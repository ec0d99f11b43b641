"""Computes each shape once, from the first tensors that have its sizes.

Exporters read sizes off the very values that a fusion would remove.
"""

import numpy as np

from ..analysis.inference import get_tensor_info
from ..analysis.shape_rules import VALUE_OPS
from ..analysis.size_sources import SizeSources, build_size, find_size_sources
from ..analysis.sizes import Undecidable
from ..ir.graph import Graph, Node
from ..ir.rule import Rule, Substitution

MIN_OPSET = 11


def rebuild_value(graph: Graph, node: Node, sources: SizeSources) -> Substitution | None:
    result = node.outputs[0]
    info = get_tensor_info(graph, result)
    if info.value is None or info.dtype is None or graph.opset < MIN_OPSET:
        return None
    if all(size.is_Integer for size in info.value.flat):
        return Substitution([graph.add_literal("sizes", info.value, info.dtype)])
    if info.dtype != np.int64 or info.value.ndim > 1 or node.source is None:  # or built here
        return None
    try:
        parts = [build_size(graph, sources, size, node) for size in info.value.flat]
    except Undecidable:
        return None
    if info.value.ndim == 0:
        rebuilt = graph.add_shared_op(
            "Reshape", [parts[0], graph.add_literal("scalar", np.empty(0))]
        )
    else:
        rebuilt = parts[0] if len(parts) == 1 else graph.add_shared_op("Concat", parts, axis=0)
    graph.tensor_infos[rebuilt.name] = info
    return Substitution([rebuilt])


RULE = Rule("fold-shapes", VALUE_OPS, rebuild_value, make_state=find_size_sources)
