"""Builds the nodes of an ONNX function."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import ElementType, IndexType

from ..ir.protos import MIN_OPSET_WITH_ALLOWZERO

MIN_OPSET_WITH_AXES_INPUT = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), 13),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceL2"), 18),
}

Operand = str | float | list[int]


class FunctionBuilder:
    """Nodes that compute in one element type. Numbers among their inputs become constants."""

    def __init__(self, compute_type: ElementType, opset: int) -> None:
        self.compute_type, self.opset = compute_type, opset
        self.inputs = ["output_type"]
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_node(1, op_type, *inputs, **attributes)[0]

    def add_node(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        if "axes" in attributes and self.opset >= MIN_OPSET_WITH_AXES_INPUT[op_type]:
            inputs = (*inputs, attributes.pop("axes"))
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        first = f"{op_type.lower()}_{len(self.nodes)}"
        outputs = [first, *(f"{first}_{index}" for index in range(1, count))]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs

    def add_input(self, name: str, element_type: ElementType | None = None) -> str:
        """Declare the function's next input. Given its type, return it cast to the compute type."""
        self.inputs.append(name)
        return self.cast(name, element_type, self.compute_type) if element_type else name

    def cast(
        self, value: str, source: ElementType | IndexType, target: ElementType | IndexType
    ) -> str:
        return value if source == target else self("Cast", value, to=target.onnx_type)

    def add_constant(self, value: float | list[int], dtype: Any = None) -> str:
        dtype = dtype or (
            np.int64 if isinstance(value, list) else to_numpy_dtype(self.compute_type)
        )
        return self("Constant", value=numpy_helper.from_array(np.array(value).astype(dtype)))

    def add_size(self, value: str, axis: int) -> str:
        """One size of a value, as a tensor of one element."""
        return self("Gather", self("Shape", value), [axis])

    def add_scalar_size(self, value: str, axis: int) -> str:
        return self("Gather", self("Shape", value), self.add_constant(axis, np.int64))

    def add_range(self, count: str) -> str:
        zero, one = (self.add_constant(number, np.int64) for number in (0, 1))
        return self("Range", zero, count, one)

    def reshape(self, tensor: str, target: str) -> str:
        """A Reshape in which 0 is a size, and does not copy the input's."""
        if self.opset >= MIN_OPSET_WITH_ALLOWZERO:
            return self("Reshape", tensor, target, allowzero=1)
        # An empty tensor is padded to the target with 1 for each 0, and then cropped.
        is_zero = self("Cast", self("Equal", target, [0]), to=TensorProto.INT64)
        nonzero = self("Add", target, is_zero)
        missing = self("Sub", self("ReduceProd", nonzero), self("ReduceProd", target))
        pads = self("Concat", [0], missing, axis=0)
        padded = self("Pad", self("Reshape", tensor, [-1]), pads)
        return self("Slice", self("Reshape", padded, nonzero), self("Mul", target, [0]), target)
