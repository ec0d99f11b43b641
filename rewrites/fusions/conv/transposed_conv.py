"""ConvTranspose becomes a Conv that writes a patch for each pixel, and a Col2Im of the patches.

Where the stride divides the kernel size, the Conv sums the overlapping taps, and a patch is one
stride long. Elsewhere it has one tap, and Col2Im sums. Neither multiplies by inserted zeros.
"""

from dataclasses import dataclass, replace

import numpy as np

from onnxopt.custom_ops.schema import Col2Im, Conv, Padding, WindowAxis

from ...ir.constants import Array, load_values
from ...ir.graph import Graph, MatchFailure, Node, Size, TensorInfo
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement
from ..fused_op import FusedOp
from .convolution import make_bias_epilogue, pack_weight, require_weight, require_window
from .transposes import replace_with_fused, to_nhwc

# A Conv with several taps also computes overhanging windows, which are costly on a small image.
MAX_OVERHANG_FRACTION = 1 / 8


@dataclass(frozen=True)
class TransposedConv:
    gemm: Conv
    col2im: Col2Im


def read_transposed_conv(graph: Graph, node: Node) -> TransposedConv:
    """The fused form of a ConvTranspose. Raises MatchFailure if there is none."""
    weight, element_type = require_weight(graph, node)
    in_channels, channels, *kernel = weight.shape
    window, padding = require_window(node, kernel)
    if (groups := node.attrs.get("group", 1)) != 1:
        raise MatchFailure(f"group={groups} is not supported")
    if padding is not Padding.EXPLICIT or "output_shape" in node.attrs:
        raise MatchFailure("its pads come from auto_pad or output_shape")
    output_padding = node.attrs.get("output_padding") or [0] * len(kernel)
    sizes = (graph.get_shape(node.inputs[0]) or ())[2:]
    epilogue = make_bias_epilogue(node.get_optional_input(2), element_type)
    try:
        axes = [_split_axis(*axis) for axis in zip(window, output_padding, sizes, strict=True)]
        gemm_window, patch_window = zip(*axes, strict=True)
        col2im = Col2Im(channels, patch_window, element_type, element_type, epilogue)
        types = element_type, element_type, element_type
        gemm = Conv(in_channels, col2im.patch_size, gemm_window, *types)
    except ValueError as error:
        raise MatchFailure(str(error)) from error
    is_padded = any(axis.pad_before or axis.pad_after for axis in gemm.window)
    if is_padded and not graph.get_cached_analysis(
        ("finite", weight.name), lambda: np.isfinite(load_values(weight)).all()
    ):
        raise MatchFailure(f"the weight '{weight.name}' is not finite, so padding would give NaN")
    return TransposedConv(gemm, col2im)


def _split_axis(axis: WindowAxis, output_padding: int, size: Size) -> tuple[WindowAxis, WindowAxis]:
    """The windows of the Conv and of Col2Im along one axis of `size` input pixels."""
    if not 0 <= output_padding < axis.stride:
        raise MatchFailure(f"output_padding={output_padding} is not below stride={axis.stride}")
    if axis.size % axis.stride == 0 and 1 in (axis.stride, axis.dilation):
        taps = WindowAxis(axis.size // axis.stride, dilation=axis.dilation)
        gemm, patch = _add_pads(axis, output_padding, taps, WindowAxis(axis.stride, axis.stride))
        overhang = gemm.pad_before + gemm.pad_after - (gemm.dilated_size - 1)
        if not size.is_Integer or overhang <= MAX_OVERHANG_FRACTION * int(size):
            return gemm, patch
    gemm, patch = _add_pads(axis, output_padding, WindowAxis(), axis)
    has_output_if_empty = patch.dilated_size - patch.pad_before - patch.pad_after > patch.stride
    if has_output_if_empty and not size.is_Integer and not gemm.pad_after:  # Conv needs a window
        return WindowAxis(pad_after=1), replace(patch, pad_after=patch.pad_after + patch.stride)
    return gemm, patch


def _add_pads(
    axis: WindowAxis, output_padding: int, gemm: WindowAxis, patch: WindowAxis
) -> tuple[WindowAxis, WindowAxis]:
    """The Conv omits the patches that are cropped whole, and adds one for a negative crop."""
    full_pad = gemm.dilated_size - 1
    crops = axis.pad_before, axis.pad_after - output_padding
    before, after = (min(full_pad, crop // axis.stride) for crop in crops)
    return replace(gemm, pad_before=full_pad - before, pad_after=full_pad - after), replace(
        patch, pad_before=crops[0] - before * axis.stride, pad_after=crops[1] - after * axis.stride
    )


def _to_columns_last(weight: Array, taps: list[int]) -> Array:
    """[input, output, *kernel] as [*taps, input, *patch, output]. The taps run backwards."""
    split = weight.reshape(
        *weight.shape[:2],
        *(
            size
            for count, n in zip(taps, weight.shape[2:], strict=True)
            for size in (count, n // count)
        ),
    )
    tap_axes = tuple(range(2, split.ndim, 2))
    return np.flip(split, tap_axes).transpose(*tap_axes, 0, *range(3, split.ndim, 2), 1)


def fuse_transposed_conv(graph: Graph, node: Node) -> Replacement:
    parts, (data, weight, *bias) = read_transposed_conv(graph, node), node.inputs
    gemm, col2im, taps = parts.gemm, parts.col2im, [axis.size for axis in parts.gemm.window]
    packed = pack_weight(graph, weight, gemm, lambda values: _to_columns_last(values, taps))
    inputs, operands = (packed, to_nhwc(graph, data)), bias[: len(col2im.epilogue)]
    if all(axis == WindowAxis() for axis in col2im.window):
        spec = replace(gemm, epilogue=col2im.epilogue)
        return replace_with_fused(graph, node, spec, *inputs, *operands)

    patches = graph.add_variable(f"{node.outputs[0].name}_patches", TensorInfo(weight.dtype))
    name = make_unique_name(f"{node.label}_patches", graph.used_names)
    first = FusedOp(name, gemm, inputs, (patches,), ()).build(graph)
    rest = replace_with_fused(graph, node, col2im, patches, *operands)
    return Replacement([node], [first, *rest.new])
