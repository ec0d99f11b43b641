"""Removes reshapes, transposes, casts and the like that change nothing."""

from ..analysis.shape_rules import RESHAPING_OPS
from ..ir.constants import get_integer_list
from ..ir.graph import Graph, Node
from ..ir.rule import Rule, Substitution


def drop_no_op(graph: Graph, node: Node) -> Substitution | None:
    source, result = node.inputs[0], node.outputs[0]
    if node.domain or len(node.outputs) > 1 or result.name in graph.externally_used:
        return None
    shape, dtype = graph.get_shape(source), graph.get_dtype(source)
    if node.op in ("Cast", "CastLike"):
        is_no_op = dtype is not None and dtype == graph.get_dtype(result)
    elif node.op == "Transpose":
        is_no_op = "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"])
    elif node.op == "Pad":
        pads = get_integer_list(node, "pads", 1)
        is_no_op = pads is not None and not any(pads)
    elif node.op == "Dropout":
        is_no_op = graph.opset >= 7 and node.get_optional_input(2) is None  # not in training mode
    else:
        is_no_op = node.op == "Identity" or (shape is not None and shape == graph.get_shape(result))
    return Substitution([source]) if is_no_op else None


RULE = Rule(
    "drop-no-ops",
    (*RESHAPING_OPS, "Cast", "CastLike", "Dropout", "Expand", "Pad", "Transpose"),
    drop_no_op,
)
