"""Group and instance normalization, in any pattern variant, become a channels-last GroupNorm.

Exporters reshape the image so that each group has its own axis, normalize that, and reshape it
back. Constant scales and biases on the way become the op's parameters.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onnxopt.custom_ops.schema import GroupNorm, NormKind

from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.sizes import ONE, multiply_sizes
from ...ir.constants import Array, get_integer_list, is_constant, load_values
from ...ir.graph import (
    Graph,
    MatchFailure,
    Node,
    Shape,
    Size,
    Tensor,
    get_producer,
    get_sole_consumer,
)
from ...ir.rule import Replacement, Rule
from ..conv.channels_last import CONVOLUTION_CONVERTERS, REGION_OP_CONVERTERS
from ..conv.regions import evaluate_regions
from ..conv.transposes import add_nhwc_tensor, is_transpose_to_nchw, make_nchw_transpose, to_nhwc
from ..fused_op import FusedOp, list_replaced_ops, make_fused_name, require_kernel_type
from .formulas import DECOMPOSED_PATTERNS, REDUCTIONS, require_mean_count
from .normalization import get_epsilon, require_aligned_rows

ROOTS = ("InstanceNormalization", "GroupNormalization", "Add", "Div", "Mul")
MIN_CHANNELS = 8  # fewer leave the CPU's vectors mostly empty
MIN_OPSET_WITH_CHANNEL_PARAMETERS = 21  # before, GroupNormalization has one scale per group


@dataclass(frozen=True)
class AffineOp:
    """A Mul or an Add by a constant, which broadcasts to a tensor of `shape`."""

    op_type: str
    values: Array
    shape: Shape


@dataclass(frozen=True)
class GroupNormMatch:
    nodes: tuple[Node, ...]
    source: Tensor
    grouped: Tensor  # the reshaped source, over which the statistics are computed
    result: Tensor
    groups: int
    epsilon: float
    affine_ops: tuple[AffineOp, ...]
    is_channels_last: bool = False


def fuse_group_norm(graph: Graph, node: Node, rejections: dict[Node, str]) -> Replacement | None:
    if (folded := _match_whole(graph, node)) is None:
        return None
    match, parameters = folded
    if (channels := parameters.shape[1]) < MIN_CHANNELS:
        raise MatchFailure(f"onnxruntime's own is faster for channels={channels}")
    producer = get_producer(match.source)
    needs_transposes = not (match.is_channels_last or (producer and is_transpose_to_nchw(producer)))
    if needs_transposes and rejections.get(node) != "":
        raise MatchFailure("no fused convolution is adjacent, so it would need two transposes")
    return _make_replacement(graph, node, match, parameters)


def evaluate_norm_regions(graph: Graph) -> dict[Node, str]:
    """The rejection reasons of the channels-last regions, if all norms were to join them."""
    norm_nodes: set[Node] = set()
    if any(node.is_op(*CONVOLUTION_CONVERTERS) for node in graph.nodes):
        for root in (node for node in graph.nodes if node.op in ROOTS):
            with suppress(MatchFailure):
                if folded := _match_whole(graph, root):
                    norm_nodes.update(folded[0].nodes, _list_leading_reshapes(folded[0]))
    return evaluate_regions(graph, REGION_OP_CONVERTERS, norm_nodes) if norm_nodes else {}


def _list_leading_reshapes(match: GroupNormMatch) -> list[Node]:
    """Those before its source too, since pixels may be flattened first."""
    return [tensor.inputs[0] for tensor in list(_iter_reshaped_sources(match.grouped))[:-1]]


def _match_whole(graph: Graph, node: Node) -> tuple[GroupNormMatch, Array] | None:
    """The longest match around the normalization that ends at `node`, and its parameters."""
    if node.domain:
        return None
    is_one_op = node.op.endswith("Normalization")
    core = _match_standard_op(graph, node) if is_one_op else _match_decomposed(graph, node)
    if core is None:
        return None
    # Unless its groups have several channels, a decomposed norm of the last axis is a LayerNorm.
    may_be_layer_norm = not is_one_op and len(graph.get_shape(core.grouped) or ()) == 3
    sources = list(_iter_reshaped_sources(core.source))
    for extended, source in reversed(list(product(_iter_extensions(graph, core), sources))):
        match = replace(extended, source=source)
        parameters = _fold_parameters(graph, match)
        if parameters is None or _is_inside_reshapes(graph, match):
            continue
        if not may_be_layer_norm or parameters.shape[1] > match.groups:
            return match, parameters
    if may_be_layer_norm:
        return None
    raise MatchFailure(
        "it does not normalize groups of a fixed number of channels in a 1-D or 2-D image, "
        "with one scale and bias per channel"
    )


def _match_standard_op(graph: Graph, node: Node) -> GroupNormMatch:
    x, scale, bias = node.inputs
    shape = graph.get_shape(x) or ()
    if not is_constant(scale) or not is_constant(bias):
        raise MatchFailure("its scale or bias is not a constant")
    if len(shape) < 3 or not shape[1].is_Integer:
        raise MatchFailure(f"'{x.name}' is not known to be an image with a fixed channel count")
    channels = int(shape[1])
    groups = node.attrs.get("num_groups", channels)
    count = channels if graph.opset >= MIN_OPSET_WITH_CHANNEL_PARAMETERS else groups
    if groups < 1 or channels % groups or not scale.shape == bias.shape == (count,):
        raise MatchFailure(f"its scale or bias does not fit channels={channels}, groups={groups}")
    affine_ops = tuple(
        AffineOp(op_type, load_values(t).repeat(channels // count)[:, None], (*shape[:2], ONE))
        for op_type, t in (("Mul", scale), ("Add", bias))
    )
    return GroupNormMatch((node,), x, x, node.outputs[0], groups, get_epsilon(node), affine_ops)


def _match_decomposed(graph: Graph, root: Node) -> GroupNormMatch | None:
    match = DECOMPOSED_PATTERNS[NormKind.LAYER].match(graph, root.outputs[0])
    if match is None or len(shape := graph.get_shape(x := match.tensors["x"]) or ()) < 3:
        return None
    rank, kept_axes = len(shape), set()
    for node in (node for node in match.nodes if node.op in REDUCTIONS):
        is_pool = node.op == "GlobalAveragePool"
        axes = range(2, rank) if is_pool else get_integer_list(node, "axes", 1) or ()
        kept_axes.add(tuple(sorted(set(range(rank)) - {axis % rank for axis in axes})))
    if kept_axes not in ({(0, 1)}, {(0, rank - 2)}):
        return None
    ((_, group_axis),) = kept_axes
    groups = shape[group_axis]
    if not groups.is_Integer or groups < 1:
        return None
    if match.scalars.keys() & {"count", "inverse_count"}:
        count = multiply_sizes(shape[1:]) / groups
        if not count.is_Integer or count < 1:
            raise MatchFailure(f"a sum of {count} values is divided by a constant")
        require_mean_count(match, int(count))
    statistics = tuple(size if i in (0, group_axis) else ONE for i, size in enumerate(shape))
    require_aligned_rows(graph, match, [statistics, (shape[0], groups)])
    parameters = {"Mul": match.tensors.get("scale"), "Add": match.tensors.get("bias")}
    if not all(tensor is None or is_constant(tensor) for tensor in parameters.values()):
        raise MatchFailure("its scale or bias is not a constant")
    affine_ops = tuple(
        AffineOp(op_type, load_values(t), shape)
        for op_type, t in parameters.items()
        if t is not None
    )
    epsilon = match.scalars["epsilon"]
    return GroupNormMatch(
        match.nodes, x, x, root.outputs[0], int(groups), epsilon, affine_ops, group_axis != 1
    )


def _iter_reshaped_sources(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    while reshape := get_producer(tensor, *RESHAPING_OPS):
        yield (tensor := reshape.inputs[0])


def _iter_extensions(graph: Graph, match: GroupNormMatch) -> Iterator[GroupNormMatch]:
    """The match, and then with each following reshape, constant scale or bias."""
    yield match
    while node := get_sole_consumer(graph, match.result, *RESHAPING_OPS, "Mul", "Add"):
        shape, affine_ops = graph.get_shape(match.result) or (), match.affine_ops
        if node.op in ("Mul", "Add"):
            operand = node.inputs[node.inputs[0] is match.result]
            if not is_constant(operand):
                return
            affine_ops += (AffineOp(node.op, load_values(operand), shape),)
        nodes = (*match.nodes, node)
        yield (match := replace(match, nodes=nodes, result=node.outputs[0], affine_ops=affine_ops))


def _fold_parameters(graph: Graph, match: GroupNormMatch) -> Array | None:
    """The [2, channels] scale and bias, if the match is a GroupNorm from its source's shape."""
    shape = graph.get_shape(match.source) or ()
    grouped = graph.get_shape(match.grouped) or ()
    if len(shape) not in (3, 4) or shape != graph.get_shape(match.result) or shape[0] != grouped[0]:
        return None
    channels = shape[-1 if match.is_channels_last else 1]
    if not channels.is_Integer or channels < 1 or channels % match.groups:
        return None
    if match.is_channels_last and channels != multiply_sizes(grouped[-2:]):
        return None
    parameters = np.stack([np.ones(int(channels)), np.zeros(int(channels))])
    for op in match.affine_ops:
        column = _to_column(op, shape[0], int(channels), match.is_channels_last)
        if column is None:
            return None
        with np.errstate(all="ignore"):
            parameters = (
                parameters * column if op.op_type == "Mul" else parameters + [[0], [1]] * column
            )
    return parameters if (np.abs(parameters) <= np.finfo(np.float32).max).all() else None


def _to_column(op: AffineOp, batch: Size, channels: int, is_channels_last: bool) -> Array | None:
    """The constant's value for each channel, if it depends on nothing else."""
    if op.values.ndim > len(op.shape):
        return None
    values = op.values.astype(float).reshape(
        (1,) * (len(op.shape) - op.values.ndim) + op.values.shape
    )
    varying = [axis for axis, size in enumerate(values.shape) if size != 1]
    if not varying:
        return np.full(channels, values.item())
    # These axes must enumerate whole channels, or equal runs of adjacent ones.
    axes = slice(varying[0], None) if is_channels_last else slice(1, varying[-1] + 1)
    sizes = op.shape[axes]
    if varying[0] == 0 or op.shape[0] != batch or not all(size.is_Integer for size in sizes):
        return None
    count = math.prod(map(int, sizes))
    if count == 0 or channels % count or any(values.shape[i] != op.shape[i] for i in varying):
        return None
    column = np.broadcast_to(values.reshape(values.shape[axes]), tuple(map(int, sizes))).ravel()
    repeats = channels // count
    return np.tile(column, repeats) if is_channels_last else column.repeat(repeats)


def _is_inside_reshapes(graph: Graph, match: GroupNormMatch) -> bool:
    """Whether the groups of some other tensor, such as a video, would be read as the channels."""
    if match.source is not match.grouped or not get_producer(match.source, "Reshape"):
        return False
    return any(m.nodes[-1].op == "Reshape" for m in _iter_extensions(graph, match))


def _make_replacement(
    graph: Graph, root: Node, match: GroupNormMatch, parameters: Array
) -> Replacement:
    element_type = require_kernel_type(graph, match.source)
    spec = GroupNorm(parameters.shape[1], match.groups, match.epsilon, element_type, element_type)
    source, result, transposes = match.source, match.result, []
    if not match.is_channels_last:
        source, result = to_nhwc(graph, source), add_nhwc_tensor(graph, result)
        transposes.append(make_nchw_transpose(graph, result, match.result))
    inputs = source, graph.add_literal(f"{root.label}_parameters", parameters, np.float32)
    replaced = list_replaced_ops(list(match.nodes))
    fused = FusedOp(make_fused_name(graph, root), spec, inputs, (result,), replaced)
    return Replacement(match.nodes, [fused.build(graph), *transposes])


RULE = Rule("group-norm", ROOTS, fuse_group_norm, make_state=evaluate_norm_regions)
