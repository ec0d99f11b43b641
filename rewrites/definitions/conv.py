"""The definitions of Conv and the ops around it, which transpose to NCHW and back."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxopt.custom_ops.schema import (
    Conv,
    ElementType,
    ImageLayout,
    Padding,
    Pointwise,
    Pool,
    PoolKind,
    Resize,
    Sampling,
)

from .builder import FunctionBuilder
from .gemm import apply_epilogue, get_compute_type
from .weights import SLICE_END, add_weight_and_input

MIN_OPSET_WITH_OPTIONAL_SCALES = 13
SAMPLINGS = {
    Sampling.NEAREST: ("nearest", "asymmetric"),
    Sampling.LINEAR: ("linear", "half_pixel"),
    Sampling.LINEAR_CORNERS: ("linear", "align_corners"),
}


def define_conv(spec: Conv, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder, spatial_rank = FunctionBuilder(get_compute_type(spec), opset), len(spec.window)
    (matrix,), x = add_weight_and_input(builder, spec)
    taps = builder("Reshape", matrix, [*(axis.size for axis in spec.window), -1, spec.out_channels])
    weight = builder("Transpose", taps, perm=[spatial_rank + 1, spatial_rank, *range(spatial_rank)])
    if spec.input_layout is ImageLayout.CHANNELS_LAST:
        x = _to_channels_first(builder, x, spatial_rank)
    dilations = [axis.dilation for axis in spec.window]
    accumulators = builder(
        "Conv", x, weight, group=spec.groups, dilations=dilations, **_get_window_attributes(spec)
    )
    return apply_epilogue(builder, spec, _to_channels_last(builder, accumulators, spatial_rank))


def define_pool(spec: Pool, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder, spatial_rank = FunctionBuilder(ElementType.F32, opset), len(spec.window)
    x = _to_channels_first(builder, builder.add_input("input", spec.input_type), spatial_rank)
    if spec.kind in (PoolKind.GLOBAL_MAX, PoolKind.GLOBAL_AVERAGE):
        # Unlike the global pools, these accept an empty image.
        reduction = "ReduceMax" if spec.kind is PoolKind.GLOBAL_MAX else "ReduceMean"
        pooled = builder(reduction, x, axes=list(range(2, spatial_rank + 2)))
    else:
        window = _get_window_attributes(spec) | {"ceil_mode": int(spec.ceil_mode)}
        if spec.kind is PoolKind.PADDED_AVERAGE:
            window["count_include_pad"] = 1
        pooled = builder("MaxPool" if spec.kind is PoolKind.MAX else "AveragePool", x, **window)
    return builder, [
        builder.cast(
            _to_channels_last(builder, pooled, spatial_rank), builder.compute_type, spec.output_type
        )
    ]


def define_resize(spec: Resize, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    sizes = builder.add_input("sizes")
    x = _to_channels_first(builder, builder.add_input("input", spec.input_type), 2)
    shape = builder("Shape", x)
    if spec.uses_scales:
        sizes = builder("Mul", sizes, builder("Gather", shape, [2, 3]))
    target = builder("Concat", builder("Gather", shape, [0, 1]), sizes, axis=0)
    unused = "" if opset >= MIN_OPSET_WITH_OPTIONAL_SCALES else builder.add_constant([], np.float32)
    mode, coordinates = SAMPLINGS[spec.sampling]
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    resized = builder("Resize", x, unused, unused, target, **options)
    return builder, [
        builder.cast(_to_channels_last(builder, resized, 2), builder.compute_type, spec.output_type)
    ]


def define_pointwise(spec: Pointwise, opset: int) -> tuple[FunctionBuilder, list[str]]:
    """Transpose needs the rank, so a layout change goes through a tensor with three axes."""
    builder = FunctionBuilder(get_compute_type(spec), opset)
    x = builder("Identity", builder.add_input("input", spec.input_type))

    def transpose_stack(tensor: str, stack: list[str], result: list[str]) -> str:
        flat = builder.reshape(tensor, builder("Concat", *stack, axis=0))
        transposed = _to_channels_last(builder, flat, 1)
        return builder.reshape(transposed, builder("Concat", *result, axis=0))

    if spec.input_layout is spec.output_layout:
        return apply_epilogue(builder, spec, x)
    is_to_channels_last, shape = (
        spec.input_layout is ImageLayout.CHANNELS_FIRST,
        builder("Shape", x),
    )
    batch, channels = builder("Gather", shape, [0]), builder.add_constant([spec.channels])
    spatial = builder("Slice", shape, *(([2], [SLICE_END]) if is_to_channels_last else ([1], [-1])))
    pixels = builder("ReduceProd", builder("Concat", spatial, [1], axis=0))
    if is_to_channels_last:
        x = transpose_stack(x, [batch, channels, pixels], [batch, spatial, channels])
        return apply_epilogue(builder, spec, x)
    _, (y,) = apply_epilogue(builder, replace(spec, output_type=builder.compute_type), x)
    y = transpose_stack(y, [batch, pixels, channels], [batch, channels, spatial])
    return builder, [builder.cast(y, builder.compute_type, spec.output_type)]


def _get_window_attributes(spec: Conv | Pool) -> dict[str, Any]:
    sizes, strides, _, before, after = zip(*(axis.numbers for axis in spec.window), strict=True)
    explicit = spec.padding is Padding.EXPLICIT
    padding = {"pads": before + after} if explicit else {"auto_pad": spec.padding.name}
    return {"kernel_shape": sizes, "strides": strides, **padding}


def _to_channels_first(builder: FunctionBuilder, tensor: str, spatial_rank: int) -> str:
    return builder("Transpose", tensor, perm=[0, spatial_rank + 1, *range(1, spatial_rank + 1)])


def _to_channels_last(builder: FunctionBuilder, tensor: str, spatial_rank: int) -> str:
    return builder("Transpose", tensor, perm=[0, *range(2, spatial_rank + 2), 1])
