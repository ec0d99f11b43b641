"""Bounds the magnitude of a value that only rearranges the elements of a constant."""

import math

import numpy as np
import onnx

from ..ir import protos
from ..ir.constants import to_array

# Each output element is an element of input 0, in the same or another float type.
REARRANGING_OPS = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"}
    | {"Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)


class MagnitudeBounds:
    def __init__(self, graph: onnx.GraphProto) -> None:
        inputs = {value.name for value in graph.input}
        constants = protos.get_constant_tensors(graph).items()
        self._constants = {name: tensor for name, tensor in constants if name not in inputs}
        self._sources = {
            node.output[0]: node.input[0]
            for node in graph.node
            if node.op_type in REARRANGING_OPS and protos.is_standard(node)
        }

    def get_bound(self, name: str) -> float:
        """Infinity if it is unknown, and NaN if the constant holds one."""
        while name in self._sources:
            name = self._sources[name]
        if name not in self._constants:
            return math.inf
        return float(np.abs(to_array(self._constants[name]).astype(np.float64)).max(initial=0))
