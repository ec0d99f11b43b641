"""The definitions of the views, GatherRows, PrependTokens, MaskRows and TokenPool."""

import math

import numpy as np
from onnx import TensorProto

from onnxopt.custom_ops.schema import (
    DynamicView,
    ElementType,
    GatherRows,
    MaskExpansion,
    MaskRows,
    PrependTokens,
    TokenPool,
    TokenPoolKind,
    View,
    ViewAxis,
    ViewAxisKind,
)

from .builder import FunctionBuilder


def define_view(spec: View, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    x, copied = builder.add_input("input"), spec.get_values(ViewAxisKind.AXIS)
    is_in_place = all(
        spec.target[index : index + 1] == (ViewAxis(ViewAxisKind.AXIS, index),) for index in copied
    )
    if not copied or (is_in_place and not spec.get_values(ViewAxisKind.INFERRED)):
        entries = {ViewAxisKind.AXIS: 0, ViewAxisKind.INFERRED: -1}
        sizes = [entries.get(axis.kind, axis.value) for axis in spec.target]
        return builder, [builder("Reshape", x, sizes)]
    shape = builder("Shape", x)
    parts: list[str | list[int]] = []
    for axis in spec.target:
        if axis.kind is ViewAxisKind.SIZE:
            parts.append([axis.value])
        elif axis.kind is ViewAxisKind.AXIS:
            parts.append(builder("Gather", shape, [axis.value]))
        else:  # -1 would be ambiguous where a copied size is 0
            product = builder.add_constant([1])  # the size analysis follows Mul, not ReduceProd
            for index in sorted(set(range(spec.input_rank)) - set(copied)):
                product = builder("Mul", product, builder("Gather", shape, [index]))
            divisor = math.prod(spec.get_values(ViewAxisKind.SIZE))
            parts.append(builder("Div", product, [divisor]))
    return builder, [builder.reshape(x, builder("Concat", *parts, axis=0))]


def define_dynamic_view(spec: DynamicView, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    sizes, x = builder.add_input("sizes"), builder.add_input("input")
    return builder, [
        builder.reshape(x, sizes) if spec.allows_zero else builder("Reshape", x, sizes)
    ]


def define_gather_rows(spec: GatherRows, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    indices, x = builder.add_input("indices"), builder.add_input("input")
    items = builder("Reshape", x, [-1, spec.row_count, spec.row_size])
    inner_sizes = builder("Slice", builder("Shape", indices), [1], [-1])
    width = builder("Mul", builder.add_size(indices, -1), [spec.row_size])
    target = builder("Concat", [-1], inner_sizes, width, axis=0)
    return builder, [builder("Reshape", builder("Gather", items, indices, axis=1), target)]


def define_prepend_tokens(spec: PrependTokens, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    prefix, x = builder.add_input("prefix"), builder.add_input("input")
    shape = builder("Concat", builder.add_size(x, 0), [1, 1], axis=0)
    return builder, [builder("Concat", builder("Expand", prefix, shape), x, axis=1)]


def define_mask_rows(spec: MaskRows, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    x, mask = builder.add_input("input", spec.output_type), builder.add_input("mask")
    result = add_row_masking(builder, x, mask)
    return builder, [builder.cast(result, builder.compute_type, spec.output_type)]


def add_row_masking(builder: FunctionBuilder, x: str, mask: str) -> str:
    is_unmasked = builder("Cast", builder("Unsqueeze", mask, axes=[2]), to=TensorProto.BOOL)
    return builder("Where", is_unmasked, x, 0.0)


def define_token_pool(spec: TokenPool, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    x = builder.add_input("input")
    if spec.reads_one_token:
        if spec.kind is TokenPoolKind.INDEX:
            row = _gather_rows(builder, x, builder.add_input("index"))
        else:
            row = builder("Gather", x, builder.add_constant(spec.position, np.int64), axis=1)
        return builder, [builder.cast(row, spec.input_type, spec.output_type)]
    x = builder.cast(x, spec.input_type, builder.compute_type)
    if spec.kind is TokenPoolKind.MEAN:
        result = builder("ReduceMean", x, axes=[1], keepdims=0)
    else:
        mask = builder("Cast", builder.add_input("mask"), to=TensorProto.FLOAT)
        result = _reduce(builder, spec, x, mask)
    return builder, [builder.cast(result, builder.compute_type, spec.output_type)]


def _gather_rows(builder: FunctionBuilder, x: str, index: str) -> str:
    zero, one = (builder.add_constant(value, np.int64) for value in (0, 1))
    batch, count = (builder("Gather", builder("Shape", tensor), zero) for tensor in (x, index))
    stride = builder("Cast", builder("Greater", batch, one), to=TensorProto.INT64)  # 0 broadcasts
    sequences = builder("Mul", builder("Range", zero, count, one), stride)
    columns = (builder("Unsqueeze", vector, axes=[1]) for vector in (sequences, index))
    return builder("GatherND", x, builder("Concat", *columns, axis=1))


def _reduce(builder: FunctionBuilder, spec: TokenPool, x: str, mask: str) -> str:
    weights, is_max = builder("Unsqueeze", mask, axes=[2]), spec.kind is TokenPoolKind.MASKED_MAX
    if spec.kind is TokenPoolKind.MASKED_MEAN:
        masked = builder("Mul", x, weights)
    else:
        is_selected = builder("Cast", weights, to=TensorProto.BOOL)
        masked = builder("Where", is_selected, x, spec.fill if is_max else 0.0)
    result = builder("ReduceMax" if is_max else "ReduceSum", masked, axes=[1], keepdims=0)
    if is_max:
        return result
    if spec.mask_expansion is not MaskExpansion.NONE:
        has_reference = spec.mask_expansion is MaskExpansion.REFERENCE
        reference = builder.add_input("reference") if has_reference else x
        mask = builder("Expand", mask, builder.add_size(reference, 1))
    count = builder("Max", builder("ReduceSum", mask, axes=[1]), spec.min_count)
    return builder("Div", result, count)
