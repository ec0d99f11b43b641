"""Unpacks and dequantizes stored weights, in standard ops."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxopt.custom_ops.quantization import FP8_VALUES
from onnxopt.custom_ops.schema import (
    INT8_OFFSET,
    PANEL_WIDTH,
    UINT8_MAX,
    WORD_BYTES,
    ElementType,
    Format,
    Linear,
    QuantizedLayout,
    WeightedGemm,
    WeightLayout,
    ZeroPointType,
)

from .builder import FunctionBuilder

SLICE_END = 2**63 - 1


def add_weight_and_input(builder: FunctionBuilder, spec: WeightedGemm) -> tuple[list[str], str]:
    """Declares the inputs before the operands. Gives the [K, N] weights and the input."""
    layout, is_quantized = spec.quantized_layout, spec.format is not Format.FLOAT
    weight = builder.add_input("weight", None if is_quantized else spec.weight_type)
    x = builder.add_input("input", spec.input_type)
    gemm_weights = [[weight, builder.add_input("scales")] if is_quantized else [weight]]
    if spec.format is Format.AFFINE8:
        return _add_affine_weights(builder, spec, gemm_weights[0]), _round_input(builder, spec, x)
    if isinstance(spec, Linear) and spec.format.is_block_format:
        return _add_block_weights(builder, spec, gemm_weights[0]), x
    if isinstance(spec, Linear):
        if spec.weight_layout is WeightLayout.KN:
            return [weight], x
        if spec.weight_layout is WeightLayout.NK:
            return [builder("Transpose", weight, perm=[1, 0])], x
        if spec.is_gated:
            layout = replace(layout, columns=spec.out_features)
            gemm_weights = _split_gated_panels(builder, gemm_weights[0])
    if is_quantized:
        smoothing_scales = builder.add_input("smoothing_scales")
        return [
            add_dequantization(builder, layout, v, s, smoothing_scales) for v, s in gemm_weights
        ], x
    k_size = layout.taps * layout.features
    return [unpack_panels(builder, panels, k_size, layout.columns) for (panels,) in gemm_weights], x


def _split_gated_panels(builder: FunctionBuilder, tensors: list[str]) -> list[list[str]]:
    return [
        [builder("Slice", panels, [gemm_index], [SLICE_END], [0], [2]) for panels in tensors]
        for gemm_index in (0, 1)
    ]


def add_rounding(builder: FunctionBuilder, x: str, scale: float, zero_point: float) -> str:
    """A QuantizeLinear and DequantizeLinear pair, in ops that onnxruntime does not rewrite."""
    steps = builder("Clip", builder("Div", x, scale), -zero_point, UINT8_MAX - zero_point)
    return builder("Mul", builder("Round", steps), scale)


def _round_input(builder: FunctionBuilder, spec: WeightedGemm, x: str) -> str:
    if not spec.has_dynamic_input_scale:
        return add_rounding(builder, x, spec.input_scale, spec.input_zero_point)
    values, scale, zero_point = builder.add_node(3, "DynamicQuantizeLinear", x)
    upcast = (builder("Cast", tensor, to=TensorProto.FLOAT) for tensor in (values, zero_point))
    return builder("Mul", builder("Sub", *upcast), scale)


def _add_affine_weights(
    builder: FunctionBuilder, spec: WeightedGemm, tensors: list[str]
) -> list[str]:
    layout, columns = spec.quantized_layout, spec.column_count or 0
    if spec.zero_point_type is not ZeroPointType.NONE:
        tensors = [*tensors, builder.add_input("zero_points")]
    is_gated = isinstance(spec, Linear) and spec.is_gated
    matrices = []
    for stored in _split_gated_panels(builder, tensors) if is_gated else [tensors]:
        values, *parameters = (builder("Cast", x, to=TensorProto.FLOAT) for x in stored)
        scales, *zero_points = (unpack_panels(builder, x, 1, columns) for x in parameters)
        matrix = _unpack_words(builder, replace(layout, columns=columns), values)
        if zero_points:
            matrix = builder("Sub", matrix, builder("Sub", *zero_points, float(INT8_OFFSET)))
        matrices.append(builder("Reshape", builder("Mul", matrix, scales), [-1, columns]))
    return matrices


def _unpack_words(builder: FunctionBuilder, layout: QuantizedLayout, values: str) -> str:
    """The stored values as [taps, features, columns]."""
    transposed = builder("Transpose", values, perm=[1, 3, 0, 2])
    padded = builder("Reshape", transposed, [layout.taps, -1, layout.panel_count * PANEL_WIDTH])
    return builder("Slice", padded, [0, 0], [layout.features, layout.columns], [1, 2])


def _add_block_weights(builder: FunctionBuilder, spec: Linear, tensors: list[str]) -> list[str]:
    if spec.zero_point_type is not ZeroPointType.NONE:
        tensors = [*tensors, builder.add_input("zero_points")]
    by_gemm = _split_gated_panels(builder, tensors) if spec.is_gated else [tensors]
    return [_add_block_dequantization(builder, spec, *gemm_tensors) for gemm_tensors in by_gemm]


def _add_block_dequantization(
    builder: FunctionBuilder, spec: Linear, values: str, scales: str, zero_points: str = ""
) -> str:
    """The [K, N] matrix, in the builder's compute type. The inputs are the stored tensors."""
    layout, columns = spec.block_layout, spec.out_features
    is_nk = spec.weight_layout is WeightLayout.NK

    def unpack_parameters(panels: str) -> str:
        upcast = builder("Cast", panels, to=TensorProto.FLOAT)
        matrix = unpack_panels(builder, upcast, layout.block_count, columns)
        return builder("Reshape", matrix, [layout.block_count, 1, columns])

    if is_nk:
        by_word = builder("Transpose", builder("Reshape", values, [columns, -1, 1]), perm=[1, 2, 0])
    else:
        transposed = builder("Transpose", values, perm=[1, 3, 0, 2])
        padded = builder("Reshape", transposed, [0, WORD_BYTES, -1])
        by_word = builder("Slice", padded, [0], [columns], [2])
    if layout.bits == 4:
        radix = builder.add_constant(16, np.uint8)
        high = builder("BitShift", by_word, builder.add_constant(4, np.uint8), direction="RIGHT")
        by_word = builder("Concat", builder("Mod", by_word, radix), high, axis=1)
    by_block = builder("Reshape", by_word, [layout.block_count, layout.block_size, columns])
    centered = builder(
        "Sub",
        builder("Cast", by_block, to=TensorProto.FLOAT),
        unpack_parameters(zero_points)
        if zero_points
        else builder.add_constant(layout.default_zero_point, np.float32),
    )
    matrix = builder("Reshape", builder("Mul", centered, unpack_parameters(scales)), [-1, columns])
    if spec.in_features % layout.block_size:
        matrix = builder("Slice", matrix, [0], [spec.in_features], [0])
    return builder.cast(matrix, ElementType.F32, builder.compute_type)


def unpack_panels(builder: FunctionBuilder, panels: str, k_size: int, columns: int) -> str:
    matrix = builder("Reshape", builder("Transpose", panels, perm=[1, 0, 2]), [k_size, -1])
    return matrix if columns % PANEL_WIDTH == 0 else builder("Slice", matrix, [0], [columns], [1])


def add_dequantization(
    builder: FunctionBuilder,
    layout: QuantizedLayout,
    values: str,
    scales: str,
    smoothing_scales: str,
) -> str:
    """The [K, N] matrix, in the builder's compute type. The inputs are the stored tensors."""
    taps, features, columns = layout.taps, layout.features, layout.columns

    def repeat_elements(tensor: str, times: int, total: int) -> str:
        """Repeats each element of axis 1."""
        indices = builder("Range", *(builder.add_constant(n, np.int64) for n in (0, total, 1)))
        return builder("Gather", tensor, builder("Div", indices, [times]), axis=1)

    stored = _unpack_words(builder, layout, values)
    block_scales = unpack_panels(builder, scales, layout.scales_shape[1], columns)
    if layout.format is Format.FP8:
        table = builder.add_constant(FP8_VALUES.tolist(), np.float32)
        float_values = builder("Gather", table, builder("Cast", stored, to=TensorProto.INT32))
    else:
        float_values = builder("Cast", stored, to=TensorProto.FLOAT)
        block_scales = repeat_elements(
            builder("Reshape", block_scales, [taps, -1, columns]), layout.block_size, features
        )
    if layout.format is Format.INT8:
        float_values = builder("Sub", float_values, builder.add_constant(INT8_OFFSET, np.float32))

    by_group = builder(
        "Transpose", builder("Reshape", smoothing_scales, [layout.groups, features]), perm=[1, 0]
    )
    if layout.groups > 1:
        by_group = repeat_elements(by_group, columns // layout.groups, columns)
    matrix = builder(
        "Reshape",
        builder("Mul", builder("Mul", float_values, block_scales), by_group),
        [-1, columns],
    )
    return builder.cast(matrix, ElementType.F32, builder.compute_type)
