"""Pools of an NHWC tensor, and reductions that amount to one."""

from dataclasses import replace

from onnxopt.custom_ops.schema import Padding, Pool, PoolKind, WindowAxis

from ...analysis.sizes import ONE
from ...analysis.windows import can_overhang
from ...ir.constants import get_integer_list
from ...ir.graph import Graph, MatchFailure, NewNode, Node
from ...ir.rule import Replacement
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from .convolution import require_window
from .standard_ops import convert_reduction
from .transposes import (
    replace_with_fused,
    require_channel_count,
    require_image_rank,
    to_nhwc,
)

GLOBAL_KINDS = {
    "GlobalAveragePool": PoolKind.GLOBAL_AVERAGE,
    "ReduceMean": PoolKind.GLOBAL_AVERAGE,
    "GlobalMaxPool": PoolKind.GLOBAL_MAX,
    "ReduceMax": PoolKind.GLOBAL_MAX,
}
MIN_OPSET_WITH_DEFINED_OVERHANG = 19


def fuse_pool(graph: Graph, node: Node) -> Replacement:
    if len(node.outputs) > 1:
        raise MatchFailure("MaxPool's Indices output is used")
    nhwc, element_type = to_nhwc(graph, node.inputs[0]), require_kernel_type(graph, node.inputs[0])
    window, padding = require_window(node, node.attrs.get("kernel_shape", []))
    ceil_mode = bool(node.attrs.get("ceil_mode"))
    average = PoolKind.PADDED_AVERAGE if node.attrs.get("count_include_pad") else PoolKind.AVERAGE
    pooling = PoolKind.MAX if node.op == "MaxPool" else average
    has_auto_pad = (node.attrs.get("auto_pad") or "NOTSET") != "NOTSET"
    if (has_auto_pad and ceil_mode) or (
        padding is not Padding.EXPLICIT and any(axis.stride > axis.size for axis in window)
    ):
        raise MatchFailure("runtimes disagree on its automatic padding")
    if (
        ceil_mode
        and pooling is PoolKind.PADDED_AVERAGE
        and graph.opset < MIN_OPSET_WITH_DEFINED_OVERHANG
    ):
        raise MatchFailure("runtimes disagree on the divisor of a window that overhangs")
    sizes = zip((graph.get_shape(nhwc) or ())[1:-1], window, strict=False)
    if (
        pooling is PoolKind.PADDED_AVERAGE
        and padding is Padding.EXPLICIT
        and not ceil_mode
        and graph.opset >= MIN_OPSET_WITH_DEFINED_OVERHANG
        and any(can_overhang(*pair) for pair in sizes)
    ):
        # From this opset on, the overhang does not count in the divisor. In the kernels it does.
        if any(axis.pad_before or axis.pad_after for axis in window):
            raise MatchFailure("runtimes disagree on the divisor of a window that overhangs")
        pooling = PoolKind.AVERAGE
    try:
        spec = Pool(
            pooling,
            require_channel_count(graph, nhwc),
            window,
            element_type,
            element_type,
            padding,
            ceil_mode,
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error
    return replace_with_fused(graph, node, spec, nhwc)


def fuse_global_pool(graph: Graph, node: Node) -> Replacement | None:
    source, result = node.inputs[0], node.outputs[0]
    rank = require_image_rank(graph, source)
    spatial = list(range(2, rank))
    axes = spatial if node.op.startswith("Global") else get_integer_list(node, "axes", 1)
    if not axes:
        return None
    if sorted(axis % rank for axis in axes) != spatial:
        return convert_reduction(graph, node, axes) if node.attrs.get("keepdims", 1) else None
    nhwc, element_type = to_nhwc(graph, source), require_kernel_type(graph, source)
    channels = require_channel_count(graph, nhwc)
    spec = Pool(
        GLOBAL_KINDS[node.op], channels, (WindowAxis(),) * len(spatial), element_type, element_type
    )
    if node.attrs.get("keepdims", 1):
        return replace_with_fused(graph, node, spec, nhwc)

    batch, *_, width = graph.get_shape(nhwc) or ()
    info = replace(graph.get_type_info(nhwc), shape=(batch, *[ONE] * len(spatial), width))
    pooled = graph.add_variable(f"{result.name}_pooled", info)
    pool = FusedOp(make_fused_name(graph, node), spec, (nhwc,), (pooled,), (node.op,))
    flatten = NewNode(Node("Flatten"), [pooled], [result])
    return Replacement([node], [pool.build(graph), flatten])
