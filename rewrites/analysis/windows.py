"""The windows of convolutions and pools, and the output sizes of those and of Resize."""

from collections.abc import Sequence

import sympy

from onnxopt.custom_ops.schema import Padding, WindowAxis

from ..ir.constants import is_constant, load_values
from ..ir.graph import Graph, Node, Shape, Size, TensorInfo
from .shape_rules import make_unknown_shape, require_shape, require_value
from .sizes import Undecidable, clamp_to_zero, make_derived_symbol, make_size_symbol

PADDINGS = {
    "NOTSET": Padding.EXPLICIT,
    "VALID": Padding.EXPLICIT,
    "SAME_UPPER": Padding.SAME_UPPER,
    "SAME_LOWER": Padding.SAME_LOWER,
}


def read_window(node: Node, sizes: Sequence[int]) -> tuple[tuple[WindowAxis, ...], Padding]:
    """Raises ValueError if the attributes are malformed, or beyond what the schema allows."""
    count, auto_pad = len(sizes), node.attrs.get("auto_pad") or "NOTSET"
    if auto_pad not in PADDINGS or list(node.attrs.get("kernel_shape", sizes)) != list(sizes):
        raise ValueError(f"auto_pad={auto_pad!r} or kernel_shape does not fit sizes {sizes}")
    pads = (auto_pad == "NOTSET" and node.attrs.get("pads")) or [0] * 2 * count
    strides, dilations = (node.attrs.get(name) or [1] * count for name in ("strides", "dilations"))
    numbers = zip(sizes, strides, dilations, pads[:count], pads[count:], strict=True)
    return tuple(WindowAxis(*map(int, axis)) for axis in numbers), PADDINGS[auto_pad]


def get_integer_scales(node: Node) -> list[int] | None:
    """A Resize's scales, if they are constant integers."""
    scales = node.get_optional_input(2)
    values = load_values(scales).ravel().tolist() if is_constant(scales) else []
    are_integers = values and all(value >= 1 and float(value).is_integer() for value in values)
    return [int(value) for value in values] if are_integers else None


def count_unresolved_geometries(graph: Graph) -> int:
    """How many size inputs of Pad and Resize nodes have values that the analysis lacks.

    Each Ceil and Floor counts too, since it may round a size in floating point, as in MobileViT.
    """
    nodes = (node for node in graph.nodes if node.is_op("Pad", "Resize"))
    operands = (
        x for node in nodes for x in node.inputs[1:] if not x.is_empty() and not is_constant(x)
    )
    return sum(node.is_op("Ceil", "Floor") for node in graph.nodes) + sum(
        graph.tensor_infos.get(tensor.name, TensorInfo()).value is None for tensor in operands
    )


def _floor_divide(size: Size, divisor: int) -> Size:
    """In one form, so that branches which shrink an image in different steps agree on its size."""
    offset, rest = size.as_coeff_Add()
    if isinstance(rest, sympy.floor):
        size = rest.args[0] + offset
    offset, rest = sympy.expand(size / divisor).as_coeff_Add()
    return sympy.floor(rest + offset % 1) + sympy.floor(offset)


def _get_output_size(size: Size, axis: WindowAxis, padding: Padding) -> Size:
    """The number of windows inside the padded input. A Conv fails where there are none."""
    offset = (
        axis.pad_before + axis.pad_after - axis.dilated_size if padding is Padding.EXPLICIT else -1
    )
    count = _floor_divide(size + offset + axis.stride, axis.stride)
    if count.is_Integer and count <= 0:
        raise Undecidable
    return clamp_to_zero(count)


def can_overhang(size: Size, axis: WindowAxis) -> bool:
    """Whether a pool may have one window that is larger than its padded, non-empty input.

    onnxruntime counts windows with a division that truncates, so it keeps a window that overhangs
    by less than the stride.
    """
    min_size = axis.dilated_size - axis.pad_before - axis.pad_after
    return axis.stride > 1 and min_size > 1 and not (size - min_size).is_nonnegative


def _get_pooled_size(size: Size, axis: WindowAxis, padding: Padding, ceil_mode: bool) -> Size:
    if padding is not Padding.EXPLICIT:
        return _get_output_size(size, axis, padding)
    offset = axis.pad_before + axis.pad_after - axis.dilated_size
    if ceil_mode:  # but no window starts after the image
        last_start = size + min(offset + axis.stride, axis.pad_before) - 1
        return clamp_to_zero(_floor_divide(last_start + axis.stride, axis.stride))
    if size.is_Integer:
        return clamp_to_zero(sympy.Integer((size + offset) / axis.stride) + 1)  # truncates
    if can_overhang(size, axis):
        return make_derived_symbol("truncated", size + offset, axis.stride)
    return _get_output_size(size, axis, padding)


def _infer_conv(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    channels, _, *kernel = weight = require_shape(inputs[1])
    unknown = (make_size_symbol(f"{node.inputs[0].name!r}[{axis}]") for axis in range(len(weight)))
    batch, _, *sizes = inputs[0].shape or unknown  # the weight tells the rank
    window, padding = read_window(node, [int(size) for size in kernel])
    return (
        batch,
        channels,
        *(_get_output_size(*x, padding) for x in zip(sizes, window, strict=True)),
    )


def _infer_transposed_conv(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    (batch, _, *sizes), (_, channels, *kernel) = map(require_shape, inputs[:2])
    window, padding = read_window(node, [int(size) for size in kernel])
    if padding is not Padding.EXPLICIT or "output_shape" in node.attrs:
        raise Undecidable
    output_padding = node.attrs.get("output_padding") or [0] * len(kernel)
    output_sizes = (
        (size - 1) * axis.stride + axis.dilated_size - axis.pad_before - axis.pad_after + extra
        for size, axis, extra in zip(sizes, window, output_padding, strict=True)
    )
    return batch, channels * node.attrs.get("group", 1), *map(clamp_to_zero, output_sizes)


def _infer_pool(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    batch, channels, *sizes = require_shape(inputs[0])
    window, padding = read_window(node, node.attrs.get("kernel_shape", ()))
    ceil_mode, pairs = bool(node.attrs.get("ceil_mode")), zip(sizes, window, strict=True)
    if padding is not Padding.EXPLICIT and any(axis.dilation > 1 for axis in window):
        # onnxruntime pads as for an undilated window.
        return batch, channels, *make_unknown_shape(node, 2 + len(sizes))[2:]
    return batch, channels, *(_get_pooled_size(*pair, padding, ceil_mode) for pair in pairs)


def _infer_resize(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    if "axes" in node.attrs or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Undecidable
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Undecidable
    if scales := get_integer_scales(node):
        return tuple(a * b for a, b in zip(require_shape(inputs[0]), scales, strict=True))
    sizes = tuple(require_value(inputs[3]))
    if not sizes or not all(size.is_nonnegative for size in sizes):
        raise Undecidable
    return sizes


WINDOW_RULES = {
    "Conv": _infer_conv,
    "ConvTranspose": _infer_transposed_conv,
    "MaxPool": _infer_pool,
    "AveragePool": _infer_pool,
    "Resize": _infer_resize,
}
