"""Gives Format.AFFINE8 to a GEMM or convolution whose input and weight are both quantized."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from onnxopt.custom_ops.nodes import pack_rows
from onnxopt.custom_ops.quantization import pack_affine_values
from onnxopt.custom_ops.schema import INT8_OFFSET, Conv, Format, Linear, ZeroPointType

from ...ir.graph import Graph, LazyArray, MatchFailure, Node, Tensor
from .parameters import (
    BYTE_TYPES,
    DYNAMIC,
    Quantization,
    QuantizedConstant,
    find_dynamic_source,
    find_quantization,
    read_quantized_constant,
)

Spec = TypeVar("Spec", Linear, Conv)


@dataclass(frozen=True)
class AffineOperands:
    data: Tensor  # for the fused node, which rounds it
    quantization: Quantization
    weight: QuantizedConstant
    output_axis: int  # of the weight

    def apply_to(self, spec: Spec) -> Spec:
        """Raises MatchFailure if the kernels cannot take these operands."""
        if (parameters := self.weight.get_parameters_along(self.output_axis)) is None:
            raise MatchFailure(
                f"the scales of '{self.weight.values.name}' vary along an axis that is summed"
            )
        is_symmetric = (parameters[1] == INT8_OFFSET).all()
        try:
            return replace(
                spec,
                format=Format.AFFINE8,
                zero_point_type=ZeroPointType.NONE if is_symmetric else ZeroPointType.U8,
                input_scale=self.quantization.scale,
                input_zero_point=self.quantization.zero_point,
            )
        except ValueError as error:
            raise MatchFailure(str(error)) from error

    def add_weight_tensors(self, graph: Graph, spec: Linear | Conv) -> list[Tensor]:
        """The stored values, scales and any zero points, for a result of `apply_to`."""
        weight, axis, layout = self.weight, self.output_axis, spec.quantized_layout

        def load() -> np.typing.NDArray[np.int8]:
            by_column = np.moveaxis(weight.load_signed_values(), axis, 0)
            return pack_affine_values([np.moveaxis(by_column, 1, -1)], layout.taps)

        vectors = (weight.get_parameters_along(axis) or ())[: len(spec.scale_types)]
        arrays = [
            LazyArray(load, layout.values_shape, np.dtype(np.int8)),
            *(LazyArray.from_array(pack_rows([vector[:, None]])) for vector in vectors),
        ]
        return [
            graph.add_constant(f"{weight.values.name}_{role}", (role, axis, weight.key), array)
            for role, array in zip(("panels", "scales", "zero_points"), arrays, strict=False)
        ]


def match_affine_operands(graph: Graph, node: Node) -> AffineOperands | None:
    """For a MatMul, Gemm or Conv."""
    data, weight = node.inputs[0], read_quantized_constant(node.inputs[1])
    if not weight or weight.values.dtype not in BYTE_TYPES or 0 in weight.values.shape:
        return None
    if len(weight.values.shape) not in ((3, 4) if node.op == "Conv" else (2,)):
        return None
    source = find_dynamic_source(data)
    quantization = find_quantization(graph, data) if source is None else DYNAMIC
    output_axis = 0 if node.op == "Conv" or node.attrs.get("transB") else 1
    return (
        AffineOperands(source or data, quantization, weight, output_axis) if quantization else None
    )
