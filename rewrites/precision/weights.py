"""Downcasts or quantizes each weight once, however many candidate models use it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxopt.custom_ops.block_weights import pack_block_weights, quantize_blocks, select_scale_type
from onnxopt.custom_ops.lstm_weights import quantize_lstm_weight
from onnxopt.custom_ops.nodes import is_fused, read_spec, to_numpy_dtype, unpack_panels
from onnxopt.custom_ops.quantization import quantize_weight
from onnxopt.custom_ops.schema import (
    LSTM,
    ElementType,
    Format,
    Linear,
    Precision,
    WeightLayout,
    WithWeight,
)

from ..ir import protos
from ..ir.constants import Array, to_array
from ..ir.weight_store import WeightStore, make_tensor
from .choices import TensorStatistics, list_gemm_operands

INT4_BLOCK_SIZE = 32


class WeightConverter:
    """For one graph. Its methods raise ValueError for a weight that the precision cannot hold."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        statistics: Mapping[str, TensorStatistics],
        used_names: set[str],
        store: WeightStore | None,
    ) -> None:
        overridable = {value.name for value in graph.input}
        self.constants = {t.name: t for t in graph.initializer if t.name not in overridable}
        self._used_names, self._store = used_names, store
        self._converted: dict[object, list[str]] = {}
        self._mean_squares: defaultdict[object, list[Array]] = defaultdict(list)
        for node in filter(is_fused, graph.node):
            if isinstance(spec := read_spec(node), WithWeight) and node.output[0] in statistics:
                mean_squares = statistics[list_gemm_operands(node, spec)[0]].mean_squares
                if mean_squares is not None:
                    self._mean_squares[node.input[spec.WEIGHT_INPUT], len(mean_squares)].append(
                        mean_squares
                    )

    def downcast(self, name: str, half: ElementType) -> str:
        if (name, half) not in self._converted:
            values = to_array(self.constants[name])
            with np.errstate(over="ignore"):
                half_values = values.astype(to_numpy_dtype(half))
            if np.isfinite(half_values).sum() != np.isfinite(values).sum():
                raise ValueError(f"'{name}' would overflow {half}")
            self._converted[name, half] = [self._add_constant(f"{name}_{half}", half_values)]
        return self._converted[name, half][0]

    def quantize(self, name: str, spec: Any, precision: Precision) -> tuple[Any, list[str]]:
        """The spec in that format, and the names of its values and of those of `scale_types`."""
        if precision is Precision.INT4:
            return self._quantize_blocks(name, spec)
        layout = getattr(spec, "weight_layout", None)
        panels = {"weight_layout": WeightLayout.PANELS} if layout else {}
        quantized_spec = replace(spec, format=precision.gemm_format, **panels)
        quantized_layout = quantized_spec.quantized_layout
        key = name, layout, quantized_layout
        if key not in self._converted:
            weight = to_array(self.constants[name])
            mean_squares = self._get_mean_squares(name, quantized_layout.smoothing_scales_shape[0])
            activation_rms = None if mean_squares is None else np.sqrt(mean_squares)
            if isinstance(spec, LSTM):
                parts = quantize_lstm_weight(weight, quantized_spec, activation_rms)
            else:
                matrix = weight.T if layout is WeightLayout.NK else weight
                parts = quantize_weight(matrix, quantized_layout, activation_rms)
            self._converted[key] = [
                self._add_constant(f"{name}_{precision}_{role}", values)
                for role, values in parts._asdict().items()
            ]
        return quantized_spec, self._converted[key]

    def _quantize_blocks(self, name: str, spec: Linear) -> tuple[Linear, list[str]]:
        """Beside the error of 4-bit weights, that of int8 inputs is negligible."""
        quantized = replace(
            spec,
            weight_layout=WeightLayout.PANELS,
            format=Format.BLOCK4,
            block_size=INT4_BLOCK_SIZE,
            may_quantize_input=True,
        )
        layout = quantized.block_layout
        if (key := (name, spec.weight_layout, layout)) not in self._converted:
            matrix = to_array(self.constants[name])
            if spec.weight_layout is WeightLayout.PANELS:  # both GEMMs' columns, if it is gated
                matrix = unpack_panels(matrix, layout.columns)
            elif spec.weight_layout is WeightLayout.NK:
                matrix = matrix.T
            weight = quantize_blocks(matrix, layout, self._get_mean_squares(name, layout.features))
            scale_type = select_scale_type(weight.scales, allow_bfloat16=False)
            values, scales = pack_block_weights([weight], replace(quantized, scale_type=scale_type))
            self._converted[key] = [
                self._add_constant(f"{name}_int4_values", values),
                self._add_constant(f"{name}_int4_scales", scales),
            ]
        names = self._converted[key]
        is_half = self.constants[names[1]].data_type == ElementType.F16.onnx_type
        return replace(quantized, scale_type=ElementType.F16 if is_half else ElementType.F32), names

    def _get_mean_squares(self, name: str, feature_count: int) -> Array | None:
        """Of the inputs that the weight multiplies."""
        by_node = self._mean_squares[name, feature_count]
        return np.mean(by_node, axis=0) if by_node else None

    def get_type_tag(self, element_type: ElementType) -> str:
        if element_type not in self._converted:
            self._converted[element_type] = [
                self._add_constant(
                    f"onnxopt_{element_type}", np.empty(0, to_numpy_dtype(element_type))
                )
            ]
        return self._converted[element_type][0]

    def _add_constant(self, prefix: str, values: Array) -> str:
        name = protos.make_unique_name(prefix, self._used_names)
        self.constants[name] = make_tensor(name, values, self._store)
        return name
