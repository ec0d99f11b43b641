"""The definition of Col2Im, for opsets that may lack the standard op."""

import math

from onnxopt.custom_ops.schema import Col2Im, ElementType, WindowAxis

from .builder import FunctionBuilder
from .gemm import apply_epilogue
from .weights import SLICE_END


def define_col2im(spec: Col2Im, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder, spatial_rank = FunctionBuilder(ElementType.F32, opset), len(spec.window)
    taps = [axis.size for axis in spec.window]
    x = builder.add_input("input", spec.input_type)
    x = builder("Reshape", x, [0] * (1 + spatial_rank) + [*taps, spec.channels])
    if spatial_rank == 2:  # each spatial axis is then followed by its taps
        x = builder("Transpose", x, perm=[0, 1, 3, 2, 4, 5])
    for index, window in enumerate(spec.window):
        x = _add_overlaps(builder, x, 2 + 2 * spatial_rank - index, 1 + index, window)
    return apply_epilogue(builder, spec, x)


def _add_overlaps(
    builder: FunctionBuilder, x: str, rank: int, axis: int, window: WindowAxis
) -> str:
    """Merge the pixels on `axis` and the taps on the next one into one axis of output pixels."""
    tap_axis, stride = axis + 1, window.stride
    if window.dilation > 1:
        x = builder("Unsqueeze", x, axes=[tap_axis + 1])
        x = _pad_axis(builder, x, rank + 1, tap_axis + 1, 0, window.dilation - 1)
        x = _merge_axes(builder, x, tap_axis)
    part_count = math.ceil(window.size * window.dilation / stride)
    padded_size = part_count * stride
    x = _pad_axis(builder, x, rank, tap_axis, 0, padded_size - window.size * window.dilation)
    parts = []
    for index in range(part_count):  # each stride of a patch falls on the next pixel's first
        part = builder("Slice", x, [index * stride], [(index + 1) * stride], [tap_axis])
        parts.append(_pad_axis(builder, part, rank, axis, index, part_count - 1 - index))
    merged = _merge_axes(builder, builder("Sum", *parts), axis)
    end = window.dilated_size - padded_size - window.pad_after
    return builder("Slice", merged, [window.pad_before], [end or SLICE_END], [axis])


def _pad_axis(
    builder: FunctionBuilder, x: str, rank: int, axis: int, before: int, after: int
) -> str:
    pads = [0] * 2 * rank
    pads[axis], pads[rank + axis] = before, after
    return builder("Pad", x, pads) if before or after else x


def _merge_axes(builder: FunctionBuilder, x: str, axis: int) -> str:
    """Merge `axis` with the next one."""
    shape = builder("Shape", x)
    size = builder("Mul", *(builder("Gather", shape, [index]) for index in (axis, axis + 1)))
    before, after = (
        builder("Slice", shape, [0], [axis]),
        builder("Slice", shape, [axis + 2], [SLICE_END]),
    )
    return builder.reshape(x, builder("Concat", before, size, after, axis=0))
