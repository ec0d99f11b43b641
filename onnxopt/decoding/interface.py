"""Reads from a decoder's graph how its tokens and its key-value cache are fed."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import inliner

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import list_inner_nodes
from onnxopt.custom_ops.schema.cached_attention import CachedAttention, CacheKind
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.cache_sizes import infer_cache_sizes
from onnxopt.inputs.signature import ModelInput, get_table_sizes, list_model_inputs
from onnxopt.rewrites.ir.protos import (
    get_constant_tensors,
    get_consumed_names,
    iter_direct_subgraphs,
)

TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
CACHE_POSITION, CACHE_BRANCH, LOGITS = "cache_position", "use_cache_branch", "logits"
STEP_INPUTS = TOKENS, MASK, POSITIONS, CACHE_POSITION, CACHE_BRANCH

GQA = "GroupQueryAttention"
_COS_INPUTS = {GQA: 7, "RotaryEmbedding": 2}  # the standard op has sin there, of the same shape
_EXPORT_HINT = "Export it with a cache, as Optimum's task text-generation-with-past does."


class NotADecoder(OnnxoptError):
    """The model lacks the inputs or outputs that generation needs."""


@dataclass(frozen=True)
class CacheTensor:
    """The keys or the values of one layer: [batch, head_count, rows, head_size]."""

    past: str
    present: str
    dtype: np.dtype[Any]
    head_count: int
    head_size: int

    @property
    def is_cross_attention(self) -> bool:
        """Then the first run computes it, and later runs return a placeholder."""
        return ".encoder." in self.past

    def get_shape(self, batch_size: int, row_count: int) -> tuple[int, int, int, int]:
        return batch_size, self.head_count, row_count, self.head_size


@dataclass(frozen=True)
class DecoderInterface:
    step_inputs: dict[str, ModelInput]  # those of STEP_INPUTS that the model has
    extra_inputs: dict[str, ModelInput]  # which the caller must give
    logits: str
    caches: tuple[CacheTensor, ...]
    shares_buffers: bool  # whether each past and its present may be one preallocated buffer
    pads_right: bool
    selects_tables: bool  # by the mask's width, as Phi-3 selects its rotary tables
    vocabulary_size: int | None
    max_length: int | None  # the rows of its shortest position table

    @property
    def accepts_batches(self) -> bool:
        # GroupQueryAttention's sequences are prefilled separately, into slices of one buffer.
        is_dynamic = not isinstance(self.get_token_dim(0), int)
        return is_dynamic and (self.shares_buffers or not self.pads_right)

    @property
    def accepts_padding(self) -> bool:
        """Left padding would shift positions that the graph derives from the cache's length."""
        keeps_positions = self.pads_right or POSITIONS in self.step_inputs
        return MASK in self.step_inputs and keeps_positions and not self.selects_tables

    @property
    def accepts_chunks(self) -> bool:
        """A merged decoder's branch with a cache may have been traced without a causal mask."""
        return CACHE_BRANCH not in self.step_inputs and not self.selects_tables

    def get_token_dim(self, axis: int) -> int | str:
        return (self.step_inputs[TOKENS].dims or ("", ""))[axis]


def read_interface(model: onnx.ModelProto, name: str) -> DecoderInterface:
    """`name` is for error messages. The model's weights are not read."""
    inputs = {spec.name: spec for spec in list_model_inputs(model)}
    outputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.output}
    if TOKENS not in inputs or len(inputs[TOKENS].dims or ("", "")) != 2:
        raise NotADecoder(
            f"{name} is not a decoder: it has no input {TOKENS!r} of shape [batch, length]. "
            f"Its inputs are {list(inputs)[:5]}."
        )
    nodes = [inner for node in model.graph.node for inner in list_inner_nodes(node)]
    pasts = [spec.name for spec in inputs.values() if len(spec.dims or ()) == 4]
    presents = _match_presents([p for p in pasts if p != MASK], list(outputs), nodes)
    other_outputs = [output for output in outputs if output not in presents.values()]
    if not presents or not other_outputs:
        raise NotADecoder(
            f"{name} is not a decoder with a key-value cache: it needs logits, and past inputs of "
            f"shape [batch, heads, length, head size] with present outputs.\n{_EXPORT_HINT}"
        )
    _require_dynamic_lengths([inputs[past] for past in presents], inputs, name)

    logits = LOGITS if LOGITS in outputs else other_outputs[0]
    inlined = inliner.inline_local_functions(model) if model.functions else model
    table_sizes = get_table_sizes(inlined)
    logit_count = outputs[logits][-1].dim_value if outputs[logits] else 0
    position_limits = [table_sizes.get(POSITIONS), *_iter_rotary_row_counts(model, nodes)]
    cache_kinds = {past: kind for node in nodes for past, kind in _get_cache_kinds(node).items()}
    shares_buffers = all(_iter_sharing_conditions(nodes, presents, cache_kinds))
    return DecoderInterface(
        step_inputs={key: inputs[key] for key in STEP_INPUTS if key in inputs},
        extra_inputs={k: v for k, v in inputs.items() if k not in (*STEP_INPUTS, *presents)},
        logits=logits,
        caches=tuple(_iter_caches(model, nodes, inputs, presents, name)),
        shares_buffers=shares_buffers and MASK in inputs and CACHE_BRANCH not in inputs,
        pads_right=CacheKind.LENGTHS in cache_kinds.values(),
        selects_tables=any(map(_is_table_selection, nodes)),
        vocabulary_size=table_sizes.get(TOKENS) or logit_count or None,
        max_length=min(filter(None, position_limits), default=None),
    )


def _match_presents(
    pasts: Sequence[str], outputs: Sequence[str], nodes: Sequence[onnx.NodeProto]
) -> dict[str, str]:
    """Each past's output: the one with the corresponding name, or else that of its consumer."""

    def get_suffix(name: str) -> tuple[str, ...]:
        return tuple(re.findall(r"[a-z]+|\d+", re.sub("(past|present)(_key_values)?", "", name)))

    by_suffix = {get_suffix(output): output for output in outputs if "present" in output}
    presents = {past: by_suffix.get(get_suffix(past)) for past in pasts}
    output_names = set(outputs)
    for node in nodes:
        node_pasts = [name for name in node.input if name in presents]
        node_presents = [name for name in node.output if name in output_names]
        if len(node_pasts) == len(node_presents):
            for past, present in zip(node_pasts, node_presents, strict=True):
                presents[past] = presents[past] or present
    return {past: present for past, present in presents.items() if present}


def _require_dynamic_lengths(
    pasts: Sequence[ModelInput], inputs: dict[str, ModelInput], name: str
) -> None:
    fixed = [s for s in pasts if ".encoder." not in s.name and isinstance((s.dims or ())[2], int)]
    tokens = inputs[TOKENS]
    if tokens.dims and isinstance(tokens.dims[1], int) and tokens.dims[1] != 1:
        fixed.append(tokens)
    if fixed:
        raise NotADecoder(
            f"Input {fixed[0].name!r} of {name} is {fixed[0]}, and generation needs a dynamic "
            f"length.\n{_EXPORT_HINT}"
        )
    if MASK in inputs and len(inputs[MASK].dims or ("", "")) != 2:
        raise NotADecoder(
            f"Input {MASK!r} of {name} is {inputs[MASK]}, and generation needs [batch, length]."
        )


def _is_table_selection(node: onnx.NodeProto) -> bool:
    """Whether the node is an If that outputs a constant matrix."""
    for branch in iter_direct_subgraphs(node) if node.op_type == "If" else ():
        constants = get_constant_tensors(branch)
        if any(len(constants[v.name].dims) == 2 for v in branch.output if v.name in constants):
            return True
    return False


def _read_cached_attention(node: onnx.NodeProto) -> CachedAttention | None:
    spec = read_spec(node) if is_fused(node) else None
    return spec if isinstance(spec, CachedAttention) else None


def _get_cache_kinds(node: onnx.NodeProto) -> dict[str, CacheKind]:
    """By the name of each past that the node appends to."""
    if spec := _read_cached_attention(node):
        return dict.fromkeys(node.input[spec.past_key_input :][:2], spec.cache)
    return dict.fromkeys(node.input[3:5], CacheKind.LENGTHS) if node.op_type == GQA else {}


def _iter_sharing_conditions(
    nodes: Sequence[onnx.NodeProto], presents: dict[str, str], cache_kinds: dict[str, CacheKind]
) -> Iterator[bool]:
    consumer_counts = Counter(name for node in nodes for name in get_consumed_names([node]))
    sources = {output: node.input for node in nodes for output in node.output}
    for past, present in presents.items():
        yield past in sources.get(present, ())
        if cache_kinds.get(past) is CacheKind.LENGTHS:
            # Another consumer, such as Shape, would read the capacity as the length.
            yield (consumer_counts[past], consumer_counts[present]) == (1, 0)
        else:  # the rule that selects this kind has checked the consumers
            yield cache_kinds.get(past) is CacheKind.CONCAT_OR_SHARED


def _iter_rotary_row_counts(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]
) -> Iterator[int]:
    constants = get_constant_tensors(model.graph)
    for node in nodes:
        index = _COS_INPUTS.get(node.op_type, len(node.input))
        if (spec := _read_cached_attention(node)) and spec.cache is CacheKind.LENGTHS:
            index = spec.past_key_input + 4
        for name in node.input[index : index + 1]:
            if name in constants and len(constants[name].dims) == 2:
                yield constants[name].dims[0]


def _iter_caches(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: dict[str, ModelInput],
    presents: dict[str, str],
    name: str,
) -> Iterator[CacheTensor]:
    sizes = {
        (past, axis): size
        for past in presents
        for axis, size in zip((-3, -1), (inputs[past].dims or ())[1::2], strict=True)
        if isinstance(size, int)
    }
    for node in nodes:
        if spec := _read_cached_attention(node):
            for past in _get_cache_kinds(node):
                sizes |= {(past, -3): spec.key_value_heads, (past, -1): spec.head_size}
    if len(sizes) < 2 * len(presents):
        sizes = infer_cache_sizes(model) | sizes
    for past, present in presents.items():
        if not {(past, -3), (past, -1)} <= sizes.keys():
            raise NotADecoder(
                f"Input {past!r} of {name} is {inputs[past]}, and the graph does not determine its "
                "head count and head size.\nExport it with those axes fixed."
            )
        yield CacheTensor(past, present, inputs[past].dtype, sizes[past, -3], sizes[past, -1])
