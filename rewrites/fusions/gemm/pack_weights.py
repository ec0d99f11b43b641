"""Stores a Linear's weight in the layout that CPU kernels read in place.

A weight that other nodes read too stays as it is, so that the file holds it once.
"""

from onnxopt.custom_ops.schema import Linear, WeightLayout

from ...ir.graph import Graph, Node
from ...ir.rule import Replacement, Rule
from ..fused_op import as_fused
from .weights import Columns, can_rearrange, get_operands, rearrange_weight


def pack_weight(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    if (
        not linear
        or linear.spec.weight_layout is WeightLayout.PANELS
        or not can_rearrange(graph, linear)
    ):
        return None
    gemms = [[Columns.select_all(linear)]]
    packed = rearrange_weight(graph, linear, "panels", gemms, get_operands(linear), is_packed=True)
    return Replacement([node], [packed.build(graph)])


RULE = Rule("pack-weights", ("Linear",), pack_weight)
