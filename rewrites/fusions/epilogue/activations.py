"""Activations that the graph has as one op."""

import math

from onnxopt.custom_ops.schema import EpilogueOp, Operation

from ...analysis.contrib_shapes import CONTRIB_DOMAIN
from ...ir.constants import get_scalar
from ...ir.graph import Graph, MatchFailure, Node, Tensor
from ...ir.qdq import ROUNDING

# Op type: its operation, and its parameters as attribute names with their defaults.
STANDARD_OPS: dict[str, tuple[Operation, dict[str, float]]] = {
    "Relu": (Operation.RELU, {}),
    "LeakyRelu": (Operation.LEAKY_RELU, {"alpha": 0.01}),
    "Sigmoid": (Operation.SIGMOID, {}),
    "Tanh": (Operation.TANH, {}),
    "HardSigmoid": (Operation.HARD_SIGMOID, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (Operation.HARD_SWISH, {}),
    "Swish": (Operation.QUICK_GELU, {"alpha": 1.0}),
    ROUNDING: (Operation.QUANTIZE, {"scale": 1.0, "zero_point": 0}),
}
# What onnxruntime's own optimizers leave in a saved model.
CONTRIB_OPS: dict[str, tuple[Operation, dict[str, float]]] = {
    "Gelu": (Operation.GELU, {}),
    "FastGelu": (Operation.GELU_TANH, {}),
    "QuickGelu": (Operation.QUICK_GELU, {"alpha": 1.702}),
}
GELU_FORMS = {"none": Operation.GELU, "tanh": Operation.GELU_TANH}


def match_activation_op(graph: Graph, node: Node, value: Tensor) -> EpilogueOp | None:
    table = {"": STANDARD_OPS, CONTRIB_DOMAIN: CONTRIB_OPS}.get(node.domain, {})
    if node.op in table and len(node.inputs) == 1:
        operation, defaults = table[node.op]
        parameters = tuple(node.attrs.get(name, default) for name, default in defaults.items())
        return EpilogueOp(operation, parameters=parameters)
    if node.is_op("Gelu") and (form := GELU_FORMS.get(node.attrs.get("approximate", "none"))):
        return EpilogueOp(form)
    if node.is_op("PRelu") and node.inputs[0] is value:
        return EpilogueOp(
            Operation.LEAKY_RELU, parameters=(_require_scalar(graph, node, 1, value),)
        )
    if node.is_op("Clip") and node.inputs[0] is value:
        return _make_clip(
            _require_scalar(graph, node, 1, value, -math.inf),
            _require_scalar(graph, node, 2, value),
        )
    if node.is_op("Max", "Min") and len(node.inputs) == 2:
        bound = _require_scalar(graph, node, int(node.inputs[0] is value), value)
        return _make_clip(bound, math.inf) if node.op == "Max" else _make_clip(-math.inf, bound)
    return None


def _make_clip(low: float, high: float) -> EpilogueOp:
    if (low, high) == (0, math.inf):
        return EpilogueOp(Operation.RELU)
    return EpilogueOp(Operation.CLIP, parameters=(low, high))


def _require_scalar(
    graph: Graph, node: Node, index: int, value: Tensor, default: float = math.inf
) -> float:
    operand = node.get_optional_input(index)
    number = default if operand is None else get_scalar(graph, operand, value)
    if number is None or math.isnan(number):
        raise MatchFailure(f"input {index} of {node.op} '{node.label}' is not one constant number")
    return number
