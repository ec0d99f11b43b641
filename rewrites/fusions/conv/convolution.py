"""Conv with a constant weight."""

import math
from collections.abc import Callable

import numpy as np

from onnxopt.custom_ops.nodes import pack_panels
from onnxopt.custom_ops.schema import (
    PANEL_WIDTH,
    Conv,
    ElementType,
    EpilogueOp,
    OperandKind,
    Operation,
    Padding,
    WindowAxis,
)

from ...analysis.windows import read_window
from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    Node,
    Size,
    Tensor,
)
from ...ir.rule import Replacement
from ..fused_op import require_kernel_type
from ..gemm.weights import require_constant_weight
from ..quantized.gemm import match_affine_operands
from .transposes import (
    replace_with_fused,
    require_image_rank,
    to_nhwc,
)


def read_conv(graph: Graph, node: Node) -> Conv:
    """The fused form of a standard Conv. Raises MatchFailure if there is none."""
    if affine := match_affine_operands(graph, node):
        require_image_rank(graph, node.inputs[0])
        weight, element_type = affine.weight.values, require_kernel_type(graph, node.inputs[0])
    else:
        weight, element_type = require_weight(graph, node)
    out_channels, group_channels, *kernel = weight.shape
    groups = node.attrs.get("group", 1)
    window, padding = require_window(node, kernel)
    sizes = (graph.get_shape(node.inputs[0]) or ())[2:]
    if any(_can_pad_negatively(*pair, padding) for pair in zip(sizes, window, strict=False)):
        raise MatchFailure(
            f"auto_pad={padding.name} with a stride above the kernel size may give a negative "
            "padding, on which runtimes disagree"
        )
    try:
        spec = Conv(
            group_channels * groups,
            out_channels,
            window,
            input_type=element_type,
            weight_type=element_type,
            output_type=element_type,
            groups=groups,
            padding=padding,
            epilogue=make_bias_epilogue(node.get_optional_input(2), element_type),
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error
    return affine.apply_to(spec) if affine else spec


def _can_pad_negatively(size: Size, axis: WindowAxis, padding: Padding) -> bool:
    """Whether onnxruntime may start the first window after pixel 0, which the kernels never do."""
    if padding is Padding.EXPLICIT:
        return False
    last_span = (int(size) - 1) % axis.stride + 1 if size.is_Integer else axis.stride
    total_pad = axis.dilated_size - last_span
    return total_pad + (padding is Padding.SAME_LOWER) <= -2  # its half is truncated toward 0


def fuse_conv(graph: Graph, node: Node) -> Replacement:
    spec, (data, weight, *bias) = read_conv(graph, node), node.inputs
    if affine := match_affine_operands(graph, node):
        data, (packed, *scales) = affine.data, affine.add_weight_tensors(graph, spec)
    else:
        packed = pack_weight(graph, weight, spec, lambda w: np.moveaxis(w, (0, 1), (-1, -2)))
        scales = []
    return replace_with_fused(
        graph, node, spec, packed, to_nhwc(graph, data), *scales, *bias[: len(spec.epilogue)]
    )


def require_window(node: Node, kernel: list[int]) -> tuple[tuple[WindowAxis, ...], Padding]:
    try:
        return read_window(node, kernel)
    except ValueError as error:
        raise MatchFailure(f"its window is malformed or too large ({error})") from error


def require_weight(graph: Graph, node: Node) -> tuple[Tensor, ElementType]:
    data, weight = node.inputs[:2]
    require_constant_weight(graph, data, weight)
    if len(weight.shape) != require_image_rank(graph, data) or 0 in weight.shape:
        raise MatchFailure(f"the weight has shape {list(weight.shape)}")
    uses_as_weight = (
        r.is_op(node.op) and list(r.inputs).count(weight) == 1 and r.inputs[1] is weight
        for r in weight.outputs
    )
    if weight.name in graph.externally_used or not graph.get_cached_analysis(
        ("alike", weight.name), lambda: all(uses_as_weight)
    ):
        raise MatchFailure(
            f"other nodes read the weight '{weight.name}', which would be stored twice"
        )
    return weight, require_kernel_type(graph, weight)


def make_bias_epilogue(bias: Tensor | None, element_type: ElementType) -> tuple[EpilogueOp, ...]:
    operand = OperandKind.COLUMN if is_constant(bias) else OperandKind.TENSOR
    return () if bias is None else (EpilogueOp(Operation.ADD, operand, element_type),)


def pack_weight(
    graph: Graph, weight: Tensor, spec: Conv, to_columns_last: Callable[[Array], Array]
) -> Tensor:
    shape = math.ceil(spec.out_channels / PANEL_WIDTH), spec.gemm_k, PANEL_WIDTH

    def load() -> Array:
        return pack_panels(to_columns_last(load_values(weight)).reshape(spec.gemm_k, -1))

    key = "window panels", weight.name, *(axis.size for axis in spec.window)
    return graph.add_constant(f"{weight.name}_panels", key, LazyArray(load, shape, weight.dtype))
