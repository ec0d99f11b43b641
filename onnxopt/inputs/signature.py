"""A model's inputs, and what its graph reveals about their valid values."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.protos import get_constant_tensors, iter_graphs, iter_nodes

# Ops whose result holds values of their first input, only rearranged.
VALUE_PRESERVING_OPS = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile"}
    | {"Gather", "Split", "Transpose", "Unsqueeze", "DequantizeLinear"}
)


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...] | None  # a string, maybe empty, stands for a size that varies
    is_sequence: bool = False  # a list of such tensors
    key_type: np.dtype[Any] | None = None  # for a map, whose values are numbers or strings

    def __str__(self) -> str:
        sizes = "any shape" if self.dims is None else "x".join(str(d) or "?" for d in self.dims)
        if self.key_type is not None:
            return f"a map from {self.key_type} to {self.dtype}"
        return f"{'a list of ' * self.is_sequence}{self.dtype} {sizes or 'scalar'}"

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return self.dims is None or (
            len(shape) == len(self.dims)
            and all(
                isinstance(d, str) or d == size for d, size in zip(self.dims, shape, strict=True)
            )
        )


def list_model_inputs(model: onnx.ModelProto, *, optional: bool = False) -> list[ModelInput]:
    """The inputs that a run must give, or with `optional` those that have a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [
        _read_input(value) for value in model.graph.input if (value.name in defaults) == optional
    ]


def _read_input(value: onnx.ValueInfoProto) -> ModelInput:
    value_type, key_type = value.type, None
    if value_type.HasField("optional_type"):
        value_type = value_type.optional_type.elem_type
    if is_sequence := value_type.HasField("sequence_type"):
        value_type = value_type.sequence_type.elem_type
    elif value_type.HasField("map_type"):
        key_type = onnx.helper.tensor_dtype_to_np_dtype(value_type.map_type.key_type)
        value_type = value_type.map_type.value_type
    tensor = value_type.tensor_type
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise OnnxoptError(
            f"Input {value.name!r} is sparse, nested or untyped, so it cannot be fed.\n"
            "Export the model with tensors, or lists of tensors, as its inputs."
        )
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor.shape.dim
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    has_shape = tensor.HasField("shape") or key_type is not None
    return ModelInput(value.name, dtype, dims if has_shape else None, is_sequence, key_type)


def get_table_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """For each input that indexes constant tables, the length of the shortest one."""
    constants = get_constant_tensors(*iter_graphs(model))
    tables = {name: tuple(tensor.dims) for name, tensor in constants.items()}
    source_inputs: dict[str, set[str]] = defaultdict(set)
    source_inputs.update({value.name: {value.name} for value in model.graph.input})
    sizes: dict[str, int] = {}
    for node in iter_nodes(model):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Reshape" and node.input[0] in tables and node.input[-1] in constants:
            shape = tuple(to_array(constants[node.input[-1]]).tolist())
            if min(shape, default=0) > 0:  # as where a tied embedding is stored as a GEMM's weight
                tables[node.output[0]] = shape
        elif node.op_type == "Transpose" and len(tables.get(node.input[0], ())) == 2:
            order = attributes["perm"].ints if "perm" in attributes else (1, 0)
            tables[node.output[0]] = tuple(tables[node.input[0]][axis % 2] for axis in order)
        elif (
            node.op_type.startswith("Gather") and len(node.input) > 1 and tables.get(node.input[0])
        ):
            axis = next((attributes[n].i for n in ("axis", "gather_axis") if n in attributes), 0)
            size = tables[node.input[0]][axis % len(tables[node.input[0]])]
            for name in source_inputs[node.input[1]]:
                sizes[name] = min(size, sizes.get(name, size))
        elif node.op_type in VALUE_PRESERVING_OPS and node.input and node.output:
            for output in node.output:
                source_inputs[output] = source_inputs[node.input[0]]
            if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in tables:
                tables[node.output[0]] = tables[node.input[0]]
        elif node.op_type in ("Where", "Concat") and node.output:
            source_inputs[node.output[0]] = set().union(*(source_inputs[n] for n in node.input))
    return sizes
