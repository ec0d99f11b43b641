"""Matches a candidate's values with the reference's where a rule changed their layout or type.

A wrong match cannot pass a wrong model, since every replayed value is compared too.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import tensor_dtype_to_np_dtype

from onnxopt.checking.graph_diff import SHAPE_OPS, GraphDiff, find_data_dependent_values
from onnxopt.rewrites.fusions.conv.transposes import NHWC_SUFFIX
from onnxopt.rewrites.fusions.quantized.parameters import VIEW_OPS
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.qdq import DEQUANTIZED_SUFFIX, ROUNDED_SUFFIX

ByteParameters = tuple[NDArray[Any], NDArray[Any]]  # a scale and a zero point


@dataclass(frozen=True)
class MovedRounding:
    """What the reference applies after a value's views, and the candidate before them."""

    factor: NDArray[Any]
    parameters: ByteParameters

    def apply(self, value: Any, offset: float = 0.0) -> Any:
        """With `offset` in steps, and with the factor undone."""
        scale, zero_point = self.parameters
        limits = np.iinfo(zero_point.dtype)
        steps = np.rint(value * self.factor / scale + np.float32(offset))
        steps = np.clip(steps, limits.min - int(zero_point), limits.max - int(zero_point))
        return steps * scale / self.factor


@dataclass(frozen=True)
class Alias:
    name: str  # in the reference
    is_channels_last: bool = False  # and channels-first in the reference
    parameters: ByteParameters | None = None  # if the reference has bytes for its floats
    rounding: MovedRounding | None = None

    def convert(self, value: Any) -> Any:
        """The candidate's value in the reference's form."""
        if self.is_channels_last:
            value = np.ascontiguousarray(np.moveaxis(value, -1, 1))
        if self.rounding:
            return value / self.rounding.factor
        if self.parameters is None:
            return value
        scale, zero_point = self.parameters
        limits = np.iinfo(zero_point.dtype)
        steps = np.nan_to_num(np.rint(value / scale)) + zero_point
        return np.clip(steps, limits.min, limits.max).astype(zero_point.dtype)

    def dequantize(self, value: Any) -> Any:
        """A value in the reference's form, as floats."""
        if self.parameters is None:
            return value
        scale, zero_point = self.parameters
        return (value.astype(np.float32) - zero_point) * scale


def find_aliases(diff: GraphDiff) -> dict[str, Alias]:
    """By the candidate's name, for the values whose name the reference lacks."""
    originals = diff.reference_producers.keys()
    names = {name for node in diff.candidate.graph.node for name in node.output}
    stems = {name.removesuffix(NHWC_SUFFIX) for name in names}
    unrounded = {stem.removesuffix(ROUNDED_SUFFIX) for stem in stems} - stems
    roundings = _find_moved_roundings(diff, unrounded & originals)
    byte_parameters, aliases = _find_byte_parameters(diff.reference.graph), {}
    for name in names - originals:
        stem = name.removesuffix(NHWC_SUFFIX)
        quantized = re.sub(rf"{DEQUANTIZED_SUFFIX}(_\d+)?$", "", stem)
        if stem in originals:
            aliases[name] = Alias(stem, is_channels_last=True)
        elif quantized in originals and quantized in byte_parameters:
            aliases[name] = Alias(quantized, stem != name, byte_parameters[quantized])
        elif (source := stem.removesuffix(ROUNDED_SUFFIX)) in roundings:
            aliases[name] = Alias(source, stem != name, rounding=roundings[source])
    return aliases


def _find_moved_roundings(diff: GraphDiff, names: Collection[str]) -> dict[str, MovedRounding]:
    """For those of the reference's values that only a QuantizeLinear reads, through views and Muls.

    The parameters are the reference's, since its own rounding could not reveal a coarser one.
    """
    consumers, operands, zeros = defaultdict(list), {}, {}
    for node in diff.reference.graph.node:
        for name in node.input if node.op_type not in SHAPE_OPS else ():
            consumers[name].append(node)
    dependent = find_data_dependent_values(diff.reference.graph)
    for name in names:
        value, factors = name, list[str]()
        while len(consumers[value]) == 1:
            (node,) = consumers[value]
            others = [x for x in node.input if x not in (value, "")]
            if node.op_type == "QuantizeLinear" and dependent.isdisjoint(factors + others):
                operands[name] = factors, others
                dtype = next((a.i for a in node.attribute if a.name == "output_dtype"), 0)
                zeros[name] = np.zeros((), tensor_dtype_to_np_dtype(dtype) if dtype else np.uint8)
            if node.op_type not in (*VIEW_OPS, "Mul"):
                break
            value, factors = node.output[0], factors + others * (node.op_type == "Mul")
    values = diff.evaluate({x for pair in operands.values() for group in pair for x in group})
    roundings = {}
    for name, (factors, parameters) in operands.items():
        if all(values[x].size == 1 for x in factors + parameters):
            scale, zero_point, *_ = *(values[x].reshape(()) for x in parameters), zeros[name]
            factor = np.prod([values[x].item() for x in factors], dtype=np.float32)
            roundings[name] = MovedRounding(np.asarray(factor), (scale, np.asarray(zero_point)))
    return roundings


def _find_byte_parameters(graph: onnx.GraphProto) -> dict[str, ByteParameters]:
    """From the QOperator nodes, whose inputs are each followed by their scale and zero point."""
    constants, parameters = protos.get_constant_tensors(graph), {}
    for node in graph.node:
        if not node.op_type.startswith(("QLinear", "QGemm", "DequantizeLinear")):
            continue
        for name, *others in filter(None, (node.input[:3], node.input[3:6])):
            arrays = [to_array(constants[other]) for other in others if other in constants]
            if [array.size for array in arrays] == [1, 1] and arrays[1].dtype.kind in "iu":
                parameters[name] = arrays[0].reshape(()), arrays[1].reshape(())
    return parameters
