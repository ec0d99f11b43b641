"""Turns Constant nodes, and nodes that read only constants, into initializers."""

import math

import numpy as np

from ..analysis.inference import get_tensor_info, infer_with_onnx
from ..analysis.shape_rules import BROADCASTING_OPS, RESHAPING_OPS, require_shape
from ..analysis.sizes import Undecidable
from ..conversion import to_lazy_array
from ..ir.constants import is_constant
from ..ir.evaluation import evaluate_node
from ..ir.graph import Graph, LazyArray, Node
from ..ir.rule import Rule, Substitution
from ..ir.weight_store import make_tensor

# No random op, and no DequantizeLinear, which would undo a quantized file.
FOLDABLE_OPS = (
    *BROADCASTING_OPS,
    *RESHAPING_OPS,
    *("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Gather", "Neg", "Not", "Range"),
    *(
        "Reciprocal",
        "Slice",
        "Split",
        "Sqrt",
        "Tile",
        "Transpose",
        "Trilu",
        "Ceil",
        "Floor",
        "Clip",
    ),
)
SMALL_RESULT_SIZE = 4096  # elements that a result may always have


def fold_node(graph: Graph, node: Node, max_size: int | None = None) -> Substitution | None:
    """A result may have `max_size` elements, or as many as the operands that it frees."""
    if node.domain or any(tensor.name in graph.externally_used for tensor in node.outputs):
        return None
    if node.op == "Identity":
        return Substitution(node.inputs[:]) if is_constant(node.inputs[0]) else None
    if max_size is None:
        max_size = 0 if node.op == "Transpose" else SMALL_RESULT_SIZE
    results = (
        _read_constant_node(node) if node.op == "Constant" else _evaluate(graph, node, max_size)
    )
    if results is None:
        return None
    pairs = zip(node.outputs, results, strict=True)
    return Substitution([graph.add_constant(f"{t.name}_", ("folded", t.name), v) for t, v in pairs])


def _read_constant_node(node: Node) -> list[LazyArray] | None:
    for name, value in node.attrs.items():
        if name == "value":
            return [to_lazy_array(value)]
        if name.startswith(("value_float", "value_int")):
            return [
                LazyArray.from_array(np.array(value, np.float32 if "float" in name else np.int64))
            ]
    return None


def _evaluate(graph: Graph, node: Node, max_size: int) -> list[LazyArray] | None:
    operands = [tensor for tensor in node.inputs if not tensor.is_empty()]
    if not all(map(is_constant, operands)):
        return None
    try:
        outputs = infer_with_onnx(
            graph, node, [get_tensor_info(graph, tensor) for tensor in node.inputs]
        )
        element_count = sum(math.prod(map(int, require_shape(info))) for info in outputs)
    except (Undecidable, TypeError):  # a size is not a number
        return None
    # A weight that others read too would be stored twice.
    freed = sum(math.prod(t.shape) for t in operands if graph.is_used_only_by(t, [node]))
    if element_count > max(freed, max_size) or any(info.dtype == np.object_ for info in outputs):
        return None

    arrays = evaluate_node(graph, node, [info.dtype for info in outputs])
    if arrays is None:
        return None  # the run will say what is wrong, if it gets there
    if [(array.dtype, array.shape) for array in arrays] != [(f.dtype, f.shape) for f in outputs]:
        return None
    return [
        to_lazy_array(make_tensor("", array, graph.store))
        if graph.store and array.size > SMALL_RESULT_SIZE
        else LazyArray.from_array(array)
        for array in arrays
    ]


RULE = Rule("fold-constants", ("Constant", *FOLDABLE_OPS), fold_node)
