"""Removes the transposes at a region's boundary where it can, and fuses the rest."""

from dataclasses import replace
from itertools import combinations

from onnxopt.custom_ops.schema import Conv, ImageLayout, Pointwise

from ...analysis.inference import get_tensor_info
from ...analysis.origins import as_constant_view
from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.size_sources import require_size
from ...analysis.sizes import Undecidable, multiply_sizes
from ...analysis.views import View, apply_view_op
from ...ir.graph import (
    Graph,
    MatchFailure,
    NewNode,
    Node,
    Shape,
    Tensor,
    get_consumers,
    get_producer,
)
from ...ir.protos import MIN_OPSET_WITH_ALLOWZERO
from ...ir.rule import Replacement, Rule, Substitution
from ..fused_op import (
    FusedOp,
    as_fused,
    make_fused_name,
    require_kernel_type,
)
from .transposes import (
    get_nhwc_source,
    permute_to_nchw,
    permute_to_nhwc,
    require_channel_count,
)

REARRANGING_OPS = (*RESHAPING_OPS, "Transpose")
MAX_CHAIN_LENGTH = 4
FIRST, LAST = ImageLayout.CHANNELS_FIRST, ImageLayout.CHANNELS_LAST


def drop_round_trip(graph: Graph, node: Node) -> Replacement | Substitution | None:
    """A layout transpose and the reshapes and transposes around it may cancel out."""
    chain: list[Node] = []
    member = get_producer(node.outputs[0], *REARRANGING_OPS)
    while member is not None and len(chain) < MAX_CHAIN_LENGTH:
        chain.insert(0, member)
        member = get_producer(member.inputs[0], *REARRANGING_OPS)
    while any(is_layout_transpose(graph, member) for member in chain):
        source, result = chain[0].inputs[0], node.outputs[0]
        is_simplest = len(chain) == 1 and node.op != "Transpose"
        if not is_simplest and (target := _get_equivalent_reshape(graph, chain)):
            if (
                graph.get_shape(source) == graph.get_shape(result)
                and result.name not in graph.externally_used
            ):
                return Substitution([source])
            if _is_unambiguous(graph, chain, target):
                inputs = [source, graph.add_literal("shape", target)]
                return Replacement([node], [NewNode(Node("Reshape", node.name), inputs, [result])])
            if sizes := _compute_target(graph, chain):
                reshape = Node("Reshape", node.name, allowzero=1)
                return Replacement([node], [NewNode(reshape, [source, sizes], [result])])
        del chain[0]
    return None


def is_layout_transpose(graph: Graph, node: Node) -> bool:
    """It may have become a Reshape already, or be the model's own and join no region."""
    names = {node.inputs[0].name, node.outputs[0].name}
    is_to_nchw = node.attrs.get("perm") == permute_to_nchw(range(4))
    return is_to_nchw or not names.isdisjoint(graph.channels_last_names)


def _get_equivalent_reshape(graph: Graph, chain: list[Node]) -> list[int] | None:
    """The target of a Reshape that does all that the chain does, with -1 for each open size."""
    before = graph.get_shape(chain[0].inputs[0])
    if before is None:
        return None
    try:
        view = View.make_contiguous(before)
        for member in chain:
            view = apply_view_op(graph, view, member.outputs[0])
    except Undecidable:
        return None
    return (
        _encode_reshape_target(before, view.shape)
        if view == View.make_contiguous(view.shape)
        else None
    )


def _encode_reshape_target(before: Shape, after: Shape) -> list[int] | None:
    if 0 in after:
        return None
    target = [int(size) if size.is_Integer else -1 for size in after]
    if target.count(-1) > 1:  # 0 copies the size at that index
        target = [0 if before[i : i + 1] == (size,) else target[i] for i, size in enumerate(after)]
    return target


def _is_unambiguous(graph: Graph, chain: list[Node], target: list[int]) -> bool:
    if target.count(-1) != 1:
        return -1 not in target
    return 0 not in target or _rejects_empty(graph, chain, target)


def _rejects_empty(graph: Graph, chain: list[Node], target: list[int]) -> bool:
    """Whether the chain too fails if a size that `target` copies is 0, which leaves -1 open."""
    after = graph.get_shape(chain[-1].outputs[0]) or ()
    copied = {size for size, entry in zip(after, target, strict=True) if entry == 0}
    for member in (member for member in chain if member.op == "Reshape"):
        entries = get_tensor_info(graph, member.inputs[1]).value
        if entries is not None and -1 in list(entries):
            sizes = zip(graph.get_shape(member.outputs[0]) or (), entries, strict=False)
            copied -= {size for size, entry in sizes if entry != -1}
    return not copied


def _compute_target(graph: Graph, chain: list[Node]) -> Tensor | None:
    """The chain's output shape at run time, from products of adjacent sizes of its input.

    Where tokens become an image, its height and width come from earlier tensors.
    """
    source = chain[0].inputs[0]
    before, after = (graph.get_shape(t) or () for t in (source, chain[-1].outputs[0]))
    spans = {
        multiply_sizes(before[first:end]): list(range(first, end))
        for first, end in combinations(range(len(before) + 1), 2)
    }
    if graph.opset < MIN_OPSET_WITH_ALLOWZERO:
        return None
    if not all(size.is_Integer or size in spans for size in after):
        try:
            parts = [require_size(graph, size, chain[-1], "") for size in after]
        except MatchFailure:
            return None
        return graph.add_shared_op("Concat", parts, axis=0)
    shape, parts = graph.add_shared_op("Shape", [source]), []
    for size in after:
        if size.is_Integer:
            parts.append(graph.add_literal("sizes", [int(size)]))
        else:
            factors = graph.add_shared_op("Gather", [shape, graph.add_literal("axes", spans[size])])
            parts.append(graph.add_shared_op("ReduceProd", [factors]))
    return graph.add_shared_op("Concat", parts, axis=0)


def fuse_transpose(graph: Graph, node: Node) -> Replacement | None:
    source, result = node.inputs[0], node.outputs[0]
    leaves_region = get_nhwc_source(graph, result) is not None
    order = node.attrs.get("perm", ())
    enters_region = result.name in graph.channels_last_names and order == permute_to_nhwc(
        range(len(order))
    )
    if not leaves_region and not (enters_region and node.source is None):
        return None
    if as_constant_view(graph, source):  # a constant, which is transposed once and not on each run
        return None
    if enters_region and (conv := _get_sole_conv(result)):
        spec = replace(conv.spec, input_layout=FIRST)
        direct = replace(conv, spec=spec, inputs=(conv.inputs[0], source, *conv.inputs[2:]))
        return Replacement(get_consumers(result), [direct.build(graph)])
    element_type, channels = (
        require_kernel_type(graph, source),
        require_channel_count(graph, source if leaves_region else result),
    )
    transpose = Pointwise(
        channels, element_type, element_type, *((LAST, FIRST) if leaves_region else (FIRST, LAST))
    )
    fused = FusedOp(make_fused_name(graph, node), transpose, (source,), (result,), ("Transpose",))
    return Replacement([node], [fused.build(graph)])


def _get_sole_conv(nhwc: Tensor) -> FusedOp[Conv] | None:
    conv = as_fused(nhwc.outputs[0], Conv) if len(nhwc.outputs) == 1 else None
    return conv if conv and conv.inputs[1] is nhwc else None


ROUND_TRIPS = Rule("layout-edges", REARRANGING_OPS, drop_round_trip)
TRANSPOSES = Rule("layout-edges", ("Transpose",), fuse_transpose)
