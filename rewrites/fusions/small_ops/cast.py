"""A Cast between float types, between fused nodes, becomes a Pointwise with no epilogue."""

from onnxopt.custom_ops.nodes import to_element_type
from onnxopt.custom_ops.schema import Pointwise

from ...ir.constants import is_constant
from ...ir.graph import Graph, Node
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_between_fused_nodes, replace_nodes, require_feature_count


def fuse_cast(graph: Graph, node: Node) -> Replacement | None:
    source, result = node.inputs[0], node.outputs[0]
    dtypes = graph.get_dtype(source), graph.get_dtype(result)
    if node.domain or any(dtype is None or to_element_type(dtype) is None for dtype in dtypes):
        return None
    if is_constant(source) or not is_between_fused_nodes(source, result):
        return None
    types = require_kernel_type(graph, source), require_kernel_type(graph, result)
    spec = Pointwise(require_feature_count(graph, source), *types)
    return replace_nodes(graph, [node], spec, [source])


RULE = Rule("cast", ("Cast",), fuse_cast)
