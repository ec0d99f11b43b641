"""Reading constants. After `fold-constants`, every constant is an initializer."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from onnxopt.custom_ops.support.errors import OnnxoptError

from .graph import Graph, Node, Tensor
from .weight_store import read_tensor

Array = NDArray[Any]


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return read_tensor(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise OnnxoptError(
            f"Tensor {tensor.name!r} is corrupt ({error}). Export the model again."
        ) from error


def is_constant(tensor: Tensor | None) -> bool:
    return isinstance(tensor, gs.Constant)


def load_values(constant: Tensor) -> Array:
    """Unlike `Constant.values`, this neither copies the array nor keeps it."""
    values: Array = constant._values.load()
    return values


def get_scalar(graph: Graph, tensor: Tensor, other_operand: Tensor) -> float | None:
    """The tensor as a number, if it is one and cannot raise the rank of `other_operand`."""
    shape = graph.get_shape(other_operand)
    rank = 1 if shape is None else len(shape)
    if not is_constant(tensor) or len(tensor.shape) > rank or set(tensor.shape) - {1}:
        return None
    return float(load_values(tensor).astype(np.float64).item())


def match_scalar_multiply(graph: Graph, node: Node) -> tuple[Tensor, float] | None:
    """For a Mul or Div by one constant number: the other operand, and what multiplies it."""
    if not node.is_op("Mul", "Div"):
        return None
    for value, other in [node.inputs, node.inputs[::-1]][: 2 if node.op == "Mul" else 1]:
        number = get_scalar(graph, other, value)
        if number and np.isfinite(number):
            return value, number if node.op == "Mul" else 1 / number
    return None


def is_column(tensor: Tensor, width: int) -> bool:
    """Whether the tensor is a constant with one value for each index of a last axis of `width`."""
    return (
        is_constant(tensor) and tensor.shape[-1:] == (width,) and not set(tensor.shape[:-1]) - {1}
    )


def get_integer_list(node: Node, name: str, index: int) -> list[int] | None:
    """Axes or sizes, which were an attribute before they became an input. None if unknown."""
    if name in node.attrs:
        return list(node.attrs[name])
    tensor = node.get_optional_input(index)
    return load_values(tensor).ravel().tolist() if is_constant(tensor) else None
