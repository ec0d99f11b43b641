"""Proves that a region's padded token rows reach none of its outputs.

A masked key reaches no other token, and row-wise ops keep rows apart. So a tensor's padded rows are
dead if each of its consumers ignores them, or only turns them into dead rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import (
    Attention,
    Causality,
    ElementType,
    HeadLayout,
    IndexType,
    MaskKind,
    MaskRows,
    Op,
    Rotary,
    RowMap,
    TokenPool,
    TokenPoolKind,
)

from ..analysis.bounds import MagnitudeBounds
from ..analysis.compared_masks import TypedMask
from ..analysis.rows import get_row_inputs, reads_all_rows
from ..ir.graph import MatchFailure

# As for the kernels' skipping of masked keys: no real score makes up for such a fill.
MAX_PACKABLE_FILL = -30000.0
# A larger bias may act as a second mask. If that hides every unmasked key, masked ones get weight.
MAX_PACKABLE_BIAS = 1000.0

ConstantShapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Packing:
    mask: str
    row_map: RowMap
    # By node index, for the nodes that run packed: the indices of their packed inputs.
    token_inputs: dict[int, list[int]]
    pool_index: str | None = None  # the index that TokenPools read


def find_packing(
    nodes: Sequence[onnx.NodeProto],
    outer_uses: Mapping[str, str],
    constants: ConstantShapes,
    bounds: MagnitudeBounds,
    mask_sources: Mapping[str, TypedMask],
) -> Packing | None:
    """None if no attention has a padding mask. Raises MatchFailure if padded rows are live.

    `outer_uses` describes, for each output of the region, something that reads it.
    """
    specs = list(map(read_spec, nodes))
    masked = {i: s for i, s in enumerate(specs) if type(s) is Attention and s.has_key_mask}
    if not masked:
        return None
    last = max(masked)
    mask, mask_type = nodes[last].input[-1], masked[last].mask_type
    masks = [mask]  # the first is the RowMap's, and any other is equal to it in a packed sequence
    if mask in mask_sources and any(mask_sources[mask][0] in node.input for node in nodes):
        mask, mask_type = mask_sources[mask]
        masks.insert(0, mask)
    if mask in constants or any(mask in node.output for node in nodes):
        raise MatchFailure(f"the mask '{mask}' is not an input of the region")

    live = dict(outer_uses)  # by value: why its padded rows are live
    token_inputs: dict[int, list[int]] = {}
    causes: dict[int, str] = {}
    for index in reversed(range(len(nodes))):
        node, spec = nodes[index], specs[index]
        try:
            indices = _list_token_inputs(node, spec, masks, constants)
            if isinstance(spec, Attention) and spec.has_bias:
                _require_small_bias(node, bounds.get_bound(node.input[spec.BIAS_INPUT]))
            live_outputs = [] if is_packing_sink(spec) else [n for n in node.output if n in live]
            if live_outputs:
                raise MatchFailure(live[live_outputs[0]])
            token_inputs[index] = indices
        except MatchFailure as failure:
            indices, causes[index] = [], str(failure)
        for position, name in enumerate(node.input):
            if position not in indices:
                live.setdefault(name, causes.get(index) or _describe_use(node, "reads every row"))

    if not token_inputs.keys() & masked.keys():
        raise MatchFailure(causes[last])
    _unpack_leading_nodes(nodes, specs, token_inputs)
    row_map = _make_row_map([specs[index] for index in token_inputs], mask_type)
    reads_inner_row = row_map.has_index or max(row_map.leading_count, row_map.trailing_count) > 1
    if reads_inner_row and any(spec.masks_queries for spec in masked.values()):
        raise MatchFailure("the head may read a masked token, which attends to the padding too")
    if reads_inner_row and any(spec.sliding_window for spec in masked.values()):
        # If every key in its window is masked, it attends to all keys, the padded ones included.
        raise MatchFailure("the head may read a masked token, whose sliding window may be empty")
    pool_index = _find_pool_index([nodes[index] for index in token_inputs])
    return Packing(mask, row_map, token_inputs, pool_index)


def is_packing_sink(spec: Op) -> bool:
    """It can read a packed tensor, and writes an ordinary one."""
    return isinstance(spec, TokenPool | MaskRows)


def _describe_use(node: onnx.NodeProto, action: str) -> str:
    return f"{node.op_type} '{node.name}' {action}"


def _list_token_inputs(
    node: onnx.NodeProto, spec: Op, masks: Sequence[str], constants: ConstantShapes
) -> list[int]:
    """The inputs with a row for each token. Raises MatchFailure if the node needs all rows."""
    if reads_all_rows(spec):
        raise MatchFailure(_describe_use(node, "takes its input's scale from all rows"))
    constant_shapes = {i: constants[name] for i, name in enumerate(node.input) if name in constants}
    indices = get_row_inputs(spec, constant_shapes)
    if type(spec) is Attention:  # a cache keeps the padded rows
        _require_masked_attention(node, spec, masks)
        indices = [spec.QUERY_INPUT, spec.KEY_INPUT, spec.VALUE_INPUT]
    elif isinstance(spec, Rotary):  # it reads cos and sin at each row's padded position
        indices = [spec.DATA_INPUT]
    elif isinstance(spec, TokenPool):
        is_masked = spec.has_mask and node.input[spec.MASK_INPUT] in masks
        if not is_masked and not spec.reads_one_token:
            raise MatchFailure(_describe_use(node, f"pools without the mask '{masks[0]}'"))
        indices = [spec.DATA_INPUT]
    elif isinstance(spec, MaskRows):
        if node.input[spec.MASK_INPUT] not in masks:
            raise MatchFailure(_describe_use(node, f"does not mask its rows by '{masks[0]}'"))
        indices = [spec.DATA_INPUT]
    if not indices or constant_shapes.keys() & indices:
        raise MatchFailure(_describe_use(node, "reads every row"))
    return indices


def _require_masked_attention(node: onnx.NodeProto, spec: Attention, masks: Sequence[str]) -> None:
    if not spec.has_key_mask or node.input[-1] not in masks:
        raise MatchFailure(_describe_use(node, f"does not mask its keys by '{masks[0]}'"))
    layouts = {spec.query_layout, spec.key_layout, spec.value_layout, spec.output_layout}
    if layouts != {HeadLayout.MERGED}:
        raise MatchFailure(_describe_use(node, "has heads that standard nodes split or merge"))
    fill = spec.fill if spec.mask is MaskKind.KEYS else spec.weight_fill
    if not fill <= MAX_PACKABLE_FILL:
        action = f"masks with {fill:g}, which a score could outweigh (over {MAX_PACKABLE_FILL:g})"
        raise MatchFailure(_describe_use(node, action))


def _require_small_bias(node: onnx.NodeProto, bound: float) -> None:
    if not bound <= MAX_PACKABLE_BIAS:
        action = (
            f"has a bias that does not come from a table of values within {MAX_PACKABLE_BIAS:g}"
        )
        raise MatchFailure(_describe_use(node, action))


def _unpack_leading_nodes(
    nodes: Sequence[onnx.NodeProto], specs: Sequence[Op], token_inputs: dict[int, list[int]]
) -> None:
    """Packing starts at an attention, or at a GEMM of one tensor.

    An earlier node is not worth a copy, and may broadcast an input such as position embeddings.
    """
    packed: set[str] = set()
    for index in sorted(token_inputs):
        spec, names = specs[index], {nodes[index].input[i] for i in token_inputs[index]}
        can_start = isinstance(spec, Attention) or (spec.has_gemm and len(names) == 1)
        if not can_start and packed.isdisjoint(names):
            del token_inputs[index]
        elif not is_packing_sink(spec):
            packed.update(nodes[index].output)


def _find_pool_index(nodes: Sequence[onnx.NodeProto]) -> str | None:
    """It is an input of the region, since no fused node writes integers."""
    names = {
        node.input[TokenPool.INDEX_INPUT]
        for node in nodes
        if isinstance(spec := read_spec(node), TokenPool) and spec.kind is TokenPoolKind.INDEX
    }
    if len(names) > 1:
        raise MatchFailure(f"tokens are selected by more than one index: {sorted(names)}")
    return min(names, default=None)


def _make_row_map(specs: Sequence[Op], mask_type: IndexType) -> RowMap:
    pools = [spec for spec in specs if isinstance(spec, TokenPool)]
    positions = [pool.position for pool in pools if pool.kind is TokenPoolKind.POSITION]
    # Under a causal mask that gives NaN, left padding makes the original's whole sequence NaN.
    if any(map(_gives_nan_for_left_padding, specs)):
        positions.append(0)
    return RowMap(
        ElementType.F32,
        mask_type,
        leading_count=max((position + 1 for position in positions if position >= 0), default=0),
        trailing_count=max((-position for position in positions if position < 0), default=0),
        has_index=any(pool.kind is TokenPoolKind.INDEX for pool in pools),
    )


def _gives_nan_for_left_padding(spec: Op) -> bool:
    return (
        isinstance(spec, Attention)
        and spec.causal is not Causality.NONE
        and spec.fill == -math.inf
        and not spec.zeros_nan_rows
    )
