"""Finds the values of a fused graph that have a row for each position of a padding mask."""

from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import Attention, ElementType, HeadLayout, IndexType, Rotary

from .compared_masks import find_mask_sources
from .rows import get_row_inputs
from .union_find import UnionFind


@dataclass(frozen=True)
class TokenValue:
    """Describes a value of shape [batch, length, features]."""

    element_type: ElementType
    mask: str
    mask_type: IndexType


def find_token_values(graph: onnx.GraphProto) -> dict[str, TokenValue]:
    """The results of masked self-attentions, and what row-wise nodes compute from those."""
    inputs = {value.name for value in graph.input}
    constants = {t.name: t.dims for t in graph.initializer if t.name not in inputs}
    same_rows, values = UnionFind[str](), dict[str, TokenValue]()
    mask_sources = find_mask_sources(graph)
    for node in filter(is_fused, graph.node):
        spec = read_spec(node)
        shapes = {i: constants[name] for i, name in enumerate(node.input) if name in constants}
        sources = [node.input[index] for index in get_row_inputs(spec, shapes) or ()]
        if isinstance(spec, Rotary):
            sources = [node.input[spec.DATA_INPUT]]
        masks = [(values[n].mask, values[n].mask_type) for n in sources if n in values]
        if type(spec) is Attention and spec.output_layout is HeadLayout.MERGED:
            query, value = node.input[spec.QUERY_INPUT], node.input[spec.VALUE_INPUT]
            sources, mask = [query], node.input[-1]
            # In a cross-attention, or after a cache, the mask's positions are not the query's.
            is_self_attention = same_rows.find_root(query) == same_rows.find_root(value)
            if is_self_attention and spec.has_key_mask and mask not in constants:
                masks = [mask_sources.get(mask, (mask, spec.mask_type))]
        same_rows.union([*sources, *node.output])
        if len(set(masks)) == 1:
            values |= dict.fromkeys(node.output, TokenValue(spec.output_type, *masks[0]))
    return values
