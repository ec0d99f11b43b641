"""Reads the scales and zero points of quantized activations and constants."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxopt.custom_ops.schema import INT8_OFFSET

from ...analysis.shape_rules import RESHAPING_OPS
from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import Graph, Node, Tensor, get_producer
from ...ir.qdq import DYNAMIC_ROUNDING, ROUNDING

BYTE_TYPES = np.dtype(np.uint8), np.dtype(np.int8)
# Within these, quantizing a dequantized value gives the same integer again.
MIN_SCALE, MAX_SCALE = 1e-30, 1e30
VIEW_OPS = (*RESHAPING_OPS, "Transpose")
SELECTING_OPS = (*VIEW_OPS, "MaxPool", "Slice", "Gather", "Expand")


class Quantization(NamedTuple):
    """Of an activation, as uint8. A scale of 0 stands for DynamicQuantizeLinear's parameters."""

    scale: float
    zero_point: int


DYNAMIC = Quantization(0.0, 0)


@dataclass(frozen=True)
class QuantizedConstant:
    """`(values - zero_points) * scales`. The parameters broadcast with the values."""

    values: Tensor
    scales: Array
    zero_points: Array
    key: tuple[object, ...]  # equal for equal constants

    def dequantize(self) -> Array:
        centered = load_values(self.values).astype(np.int64) - self.zero_points
        return np.asarray(centered.astype(np.float32) * self.scales, np.float32)

    def get_parameters_along(self, axis: int) -> tuple[Array, Array] | None:
        """The scale and the uint8 zero point of each index, if they vary along no other axis."""
        if self.scales.size not in (1, self.scales.shape[axis]):
            return None
        offset = INT8_OFFSET * (self.values.dtype == np.int8)
        scales, zero_points = (
            np.resize(x, self.values.shape[axis]) for x in (self.scales, self.zero_points + offset)
        )
        return scales, zero_points.astype(np.uint8)

    def load_signed_values(self) -> Array:
        """As int8, to which the uint8 zero points apply after adding 128."""
        values = load_values(self.values)
        return values if values.dtype == np.int8 else (values ^ INT8_OFFSET).view(np.int8)


def read_quantization(graph: Graph, node: Node) -> Quantization | None:
    """Of a per-tensor QuantizeLinear or DequantizeLinear between float32 and bytes."""
    scale, zero_point = node.inputs[1], node.get_optional_input(2)
    parameters = [scale, *filter(None, [zero_point])]
    if not all(is_constant(x) and tuple(x.shape) in ((), (1,)) for x in parameters):
        return None
    pair = node.inputs[0], node.outputs[0]
    real, quantized = pair if node.op == "QuantizeLinear" else pair[::-1]
    dtype = graph.get_dtype(quantized) if zero_point is None else zero_point.dtype
    if dtype is None or dtype not in BYTE_TYPES or not _computes_in_float32(node):
        return None
    real_dtype = graph.get_dtype(real)
    value = float(load_values(scale).item())
    if (real_dtype is not None and real_dtype != np.float32) or not MIN_SCALE < value < MAX_SCALE:
        return None
    stored = 0 if zero_point is None else int(load_values(zero_point).item())
    return Quantization(value, stored + INT8_OFFSET * (dtype == np.int8))


def _computes_in_float32(node: Node) -> bool:
    """With at most one scale per index of an axis."""
    types = "precision", *["output_dtype"] * (node.op == "DequantizeLinear")
    return (
        node.inputs[1].dtype == np.float32
        and not node.attrs.get("block_size")
        and all(node.attrs.get(name, 0) in (0, 1) for name in types)
    )


def get_selection(tensor: Tensor) -> Node | None:
    """The producer of `tensor`, if each of its elements is an element of that node's input 0."""
    node = get_producer(tensor, *SELECTING_OPS)
    if not node or node.outputs[0] is not tensor:
        return None
    # A dilated MaxPool's window may hold only padding, which gives the type's lowest value.
    return node if set(node.attrs.get("dilations", ())) <= {1} else None


def skip_selections(tensor: Tensor) -> Tensor:
    while node := get_selection(tensor):
        tensor = node.inputs[0]
    return tensor


def find_quantization(graph: Graph, tensor: Tensor) -> Quantization | None:
    """Parameters with which quantizing and dequantizing `tensor` changes no element.

    The graph remembers them, since a rule may fuse the nodes that prove it. It also has those of
    each DequantizeLinear that `merge_pair` left.
    """
    source = skip_selections(tensor)
    quantization: Quantization | None = graph.quantizations.get(tensor.name)
    if node := get_producer(source, ROUNDING):
        quantization = Quantization(**node.attrs)
    quantization = quantization or graph.quantizations.get(source.name)
    graph.quantizations[tensor.name] = quantization
    return quantization


def find_dynamic_source(tensor: Tensor) -> Tensor | None:
    """What `tensor` is the dynamic rounding of."""
    rounding = get_producer(tensor, DYNAMIC_ROUNDING)
    return rounding.inputs[0] if rounding else None


def read_quantized_constant(tensor: Tensor) -> QuantizedConstant | None:
    """If `tensor` is a DequantizeLinear of constant integers."""
    node = get_producer(tensor, "DequantizeLinear")
    return read_dequantization(node, node.inputs[0]) if node else None


def read_dequantization(node: Node, values: Tensor) -> QuantizedConstant | None:
    """`values` with the parameters of the DequantizeLinear `node`."""
    scale, zero_point = node.inputs[1], node.get_optional_input(2)
    tensors = [values, scale, *filter(None, [zero_point])]
    if not all(map(is_constant, tensors)) or not _computes_in_float32(node):
        return None
    if values.dtype not in (*BYTE_TYPES, np.dtype(np.int32)):
        return None
    shape, axis, size = [1] * len(values.shape), node.attrs.get("axis", 1), math.prod(scale.shape)
    if size != 1:
        if not -len(shape) <= axis < len(shape) or tuple(scale.shape) != (values.shape[axis],):
            return None
        shape[axis] = size
    zero_points = np.zeros(size) if zero_point is None else load_values(zero_point)
    if zero_points.size != size:
        return None
    scales, key = load_values(scale).reshape(shape), (*(x.name for x in tensors), axis)
    return QuantizedConstant(values, scales, zero_points.astype(np.int64).reshape(shape), key)
