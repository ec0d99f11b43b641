"""Finds the regions that convolutions start, and decides whether channels-last pays in each."""

import math
from collections.abc import Collection
from contextlib import suppress

from onnxopt.custom_ops.schema import PANEL_WIDTH, Conv

from ...analysis.union_find import UnionFind
from ...ir.constants import is_constant
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_consumers, get_producer
from .convolution import read_conv
from .tokens import is_reshape_of_tokens
from .transposed_conv import read_transposed_conv
from .transposes import is_transpose_to_nchw

TYPICAL_SIZE = 32  # stands in for sizes that vary
MIN_MULTIPLY_ADDS_PER_TRANSPOSED_ELEMENT = {1: 16, 2: 32}  # by the number of spatial axes
# Parts of the activations that cost onnxruntime a pass of their own, and an epilogue none.
EPILOGUE_SAVING_OPS = ("HardSwish", "Swish", "Gelu", "Erf", "Mul")
# A Conv with fewer of both leaves our vectors mostly empty.
MIN_IN_CHANNELS, MIN_OUT_CHANNELS = (
    16,
    8,
)
SMALL_GROUPS = (1, 2, 4, 8)  # which have a kernel of their own


def evaluate_regions(
    graph: Graph, region_ops: Collection[str], norm_nodes: Collection[Node] = ()
) -> dict[Node, str]:
    """For each node of a region: the reason to leave it unconverted, or "".

    A model's own Transpose to channels-first joins the region that reads it. `region_ops` are the
    op types that join the region of their input, and `norm_nodes` always join one. A Conv that
    cannot be fused is in no region.
    """
    convs: dict[Node, Conv] = {}
    for node in (node for node in graph.nodes if node.is_op("Conv", "ConvTranspose")):
        with suppress(MatchFailure):
            convs[node] = (
                read_conv(graph, node)
                if node.op == "Conv"
                else read_transposed_conv(graph, node).gemm
            )
    regions: UnionFind[Node] = UnionFind()
    for node in graph.sort_nodes() if convs else ():
        before = [
            source for source in map(get_producer, node.inputs) if source and source in regions
        ]
        if _reads_channels_last(graph, node):
            regions.union([node])
        elif node in convs or node in norm_nodes or (before and node.is_op(*region_ops)):
            regions.union([*before, node])
    rejections: dict[Node, str] = {}
    for region in regions.get_sets().values():
        if region_convs := {node: convs[node] for node in region if node in convs}:
            rejections |= dict.fromkeys(
                region, _get_rejection_reason(graph, set(region), region_convs)
            )
    return rejections


def _reads_channels_last(graph: Graph, node: Node) -> bool:
    return is_transpose_to_nchw(node) or is_reshape_of_tokens(graph, node)


def _get_rejection_reason(graph: Graph, region: set[Node], convs: dict[Node, Conv]) -> str:
    multiply_adds = sum(
        _count_multiply_adds(graph, node, spec)
        for node, spec in convs.items()
        if _has_fast_kernel(spec)
    )
    transposed = sum(
        _count_elements(graph, tensor) for tensor in _get_boundary_tensors(graph, region).values()
    )
    saved = sum(
        _count_elements(graph, node.outputs[0])
        for node in region
        if node.op in EPILOGUE_SAVING_OPS and not any(map(is_constant, node.inputs))
    )
    min_ratio = max(
        MIN_MULTIPLY_ADDS_PER_TRANSPOSED_ELEMENT[len(spec.window)] for spec in convs.values()
    )
    if multiply_adds >= min_ratio * max(transposed - saved, transposed / 2):
        return ""
    if not multiply_adds:
        return "onnxruntime's own is faster for these numbers of channels and groups"
    return (
        f"its region has {multiply_adds / transposed:.1f} multiply-adds "
        "for each value that would change "
        "layout, so onnxruntime's own is faster"
    )


def _count_multiply_adds(graph: Graph, node: Node, spec: Conv) -> int:
    if node.op == "Conv":
        return _count_elements(graph, node.outputs[0]) * spec.gemm_k
    _, channels, *kernel = node.inputs[1].shape
    if channels < MIN_OUT_CHANNELS:  # Col2Im then costs more than the GEMM saves
        return 0
    return _count_elements(graph, node.inputs[0]) * math.prod([channels, *kernel])


def _has_fast_kernel(spec: Conv) -> bool:
    """Whether our kernel gains any time to pay for a transpose."""
    if spec.in_channels < MIN_IN_CHANNELS and spec.out_channels < MIN_OUT_CHANNELS:
        return False
    inputs, outputs = spec.in_channels // spec.groups, spec.out_channels // spec.groups
    is_small = inputs == outputs and outputs in SMALL_GROUPS
    return spec.groups == 1 or is_small or outputs % PANEL_WIDTH == 0


def _get_boundary_tensors(graph: Graph, region: set[Node]) -> dict[str, Tensor]:
    boundary = {}
    for node in (node for node in region if not _reads_channels_last(graph, node)):
        for tensor in node.inputs:
            source = get_producer(tensor)
            if (
                source not in region
                and not is_constant(tensor)
                and not get_producer(tensor, "Transpose")
            ):
                boundary[tensor.name] = tensor
        for tensor in node.outputs:
            outside = (consumer for consumer in get_consumers(tensor) if consumer not in region)
            if tensor.name in graph.externally_used or not all(map(_needs_no_transpose, outside)):
                boundary[tensor.name] = tensor
    return boundary


def _needs_no_transpose(consumer: Node) -> bool:
    """Pixels that become tokens are flattened before they are transposed."""
    if consumer.is_op("Reshape"):
        return any(map(is_transpose_to_nchw, get_consumers(consumer.outputs[0])))
    return consumer.is_op("Transpose", "Shape")


def _count_elements(graph: Graph, tensor: Tensor) -> int:
    """The elements in one item of the batch."""
    sizes = (graph.get_shape(tensor) or ())[1:]
    return math.prod(int(size) if size.is_Integer else TYPICAL_SIZE for size in sizes)
