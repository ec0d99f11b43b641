"""Works out each value's type and symbolic shape from the graph's inputs alone.

The file's own `value_info` is often stale, and ONNX's inference cannot add or multiply symbols.
Axis names prove nothing, since onnxruntime does not enforce them. Each input axis has its own
symbol, and two sizes are equal only if a node fails on every run on which they differ.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import sympy
from onnx import helper, numpy_helper

from ..ir.constants import is_constant, load_values
from ..ir.graph import Graph, Node, Shape, Size, Tensor, TensorInfo
from ..ir.protos import get_constant_tensors, iter_direct_subgraphs
from .branches import list_forwarded_names
from .contrib_shapes import infer_contrib_outputs, is_contrib_op
from .declared_types import MAX_SHAPE_TENSOR_SIZE
from .equalities import SizeEqualities
from .shape_rules import SHAPE_RULES, VALUE_OPS, infer_value
from .sizes import (
    Quotient,
    Undecidable,
    as_sizes,
    divide_sizes,
    format_size,
    make_size_symbol,
    map_sizes,
    multiply_sizes,
)
from .windows import WINDOW_RULES

# What shape arithmetic raises on a branch that no valid input takes.
SHAPE_ERRORS = (Undecidable, IndexError, ValueError, TypeError, ZeroDivisionError)
MAX_SIZE_OPERATIONS = 24  # keeps expressions from growing with the depth of the graph
MAX_INFERENCE_PASSES = 6  # stopping earlier only leaves some equalities unused


def infer_tensor_infos(graph: Graph) -> None:
    """Fill in `graph.tensor_infos`."""
    equalities = SizeEqualities()
    graph.simplify_size = equalities.simplify
    for _ in range(MAX_INFERENCE_PASSES):  # an equality also holds before the node that proves it
        count = equalities.count
        _Inference(graph, equalities).run()
        if equalities.count == count:
            break


def get_tensor_info(graph: Graph, tensor: Tensor) -> TensorInfo:
    if not is_constant(tensor):
        return graph.tensor_infos.get(tensor.name, TensorInfo())
    info = TensorInfo(graph.get_dtype(tensor), graph.get_shape(tensor))
    return replace(info, value=as_sizes(load_values(tensor))) if _can_have_value(info) else info


def is_past_cache(graph: Graph, tensor: Tensor) -> bool:
    """Whether new rows are appended to this [batch, heads, rows, head size] tensor."""
    return len(graph.get_shape(tensor) or ()) == 4 and any(
        node.inputs[0] is tensor and node.attrs["axis"] in (2, -2)
        if node.is_op("Concat")
        else node.op == "CachedAttention"
        for node in tensor.outputs
    )


def infer_with_onnx(graph: Graph, node: Node, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
    """ONNX's own inference for one standard node. A size that it cannot tell is a new symbol."""
    symbols = {format_size(size): size for info in inputs for size in info.shape or ()}
    types, data = {}, {}
    for tensor, info in zip(node.inputs, inputs, strict=True):
        if tensor.is_empty():
            continue
        if info.dtype is None:
            raise Undecidable
        dims = info.shape and [
            int(size) if size.is_Integer else format_size(size) for size in info.shape
        ]
        element_type = helper.np_dtype_to_tensor_dtype(info.dtype)
        types[tensor.name] = helper.make_tensor_type_proto(element_type, dims)
        if is_constant(tensor) and math.prod(tensor.shape) <= MAX_SHAPE_TENSOR_SIZE:
            data[tensor.name] = numpy_helper.from_array(load_values(tensor))
        elif info.value is not None and all(size.is_Integer for size in info.value.flat):
            data[tensor.name] = numpy_helper.from_array(info.value.astype(info.dtype))
    # A lowered integer op has per-axis scales in any opset, until a fused node absorbs them.
    opset = max(graph.opset, 13) if node.op == "DequantizeLinear" else graph.opset
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, opset),
            node.to_proto(),
            types,
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
    ):
        raise Undecidable from None
    return [_read_type_proto(tensor, inferred.get(tensor.name), symbols) for tensor in node.outputs]


def _read_type_proto(
    tensor: Tensor,
    value_type: onnx.TypeProto | None,
    symbols: dict[str, Size],
    uses_sizes: bool = True,
) -> TensorInfo:
    if value_type is None or not value_type.tensor_type.elem_type:
        return TensorInfo()
    dtype = helper.tensor_dtype_to_np_dtype(value_type.tensor_type.elem_type)
    if not value_type.tensor_type.HasField("shape"):
        return TensorInfo(dtype)
    shape = (
        sympy.Integer(dim.dim_value)
        if uses_sizes and dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols[dim.dim_param]
        if dim.dim_param in symbols
        else make_size_symbol(f"{tensor.name!r}[{axis}]")
        for axis, dim in enumerate(value_type.tensor_type.shape.dim)
    )
    return TensorInfo(dtype, tuple(shape))


def _can_have_value(info: TensorInfo) -> bool:
    return (
        info.dtype in (np.int64, np.int32, np.bool_)
        and info.shape is not None
        and all(size.is_Integer for size in info.shape)
        and math.prod(info.shape) <= MAX_SHAPE_TENSOR_SIZE
    )


@lru_cache(maxsize=4096)
def _is_tractable(size: Size, dtype: Any = np.int64) -> bool:
    """Whether a size is short enough to work with, and does not wrap around in its type."""
    if size.is_Integer:
        return dtype == np.bool_ or bool(np.iinfo(dtype).min <= size <= np.iinfo(dtype).max)
    return bool(size.is_Atom or size.count_ops() < MAX_SIZE_OPERATIONS)


def _infer_selected_constants(node: onnx.NodeProto) -> list[TensorInfo]:
    """The outputs of an If for which both branches have constants, as Phi-3's rotary tables do."""
    branches = [(graph, get_constant_tensors(graph)) for graph in iter_direct_subgraphs(node)]
    infos = [TensorInfo()] * len(node.output)
    for index, name in enumerate(node.output):
        tensors = [
            constants[value.name]
            for graph, constants in branches
            for value in graph.output[index : index + 1]
            if value.name in constants
        ]
        if len(tensors) == 2 and len(tensors[0].dims) == len(tensors[1].dims):
            shape = tuple(
                sympy.Integer(a) if a == b else make_size_symbol(f"{name!r}[{axis}]")
                for axis, (a, b) in enumerate(zip(tensors[0].dims, tensors[1].dims, strict=True))
            )
            infos[index] = TensorInfo(helper.tensor_dtype_to_np_dtype(tensors[0].data_type), shape)
    return infos


class _Inference:
    def __init__(self, graph: Graph, equalities: SizeEqualities) -> None:
        self._graph, self._equalities = graph, equalities
        self._past_shapes: list[Shape] = []

    def run(self) -> None:
        for tensor in self._graph.inputs:
            if not is_constant(tensor):
                info = _read_type_proto(tensor, self._graph.declared_types[tensor.name], {})
                shape = self._graph.captured_shapes.get(tensor.name, info.shape)
                self._record_info(tensor, replace(info, shape=shape))
                if shape and is_past_cache(self._graph, tensor):
                    self._past_shapes.append(tuple(map(self._equalities.simplify, shape)))
        for node in self._graph.sort_nodes():
            self._add_enforced_equalities(node)
            for tensor, info in zip(node.outputs, self._infer_outputs(node), strict=True):
                self._record_info(tensor, info)
            if node.is_op("Reshape"):
                self._add_reshape_equality(node)
                self._add_exact_quotient(node)

    def _add_exact_quotient(self, reshape: Node) -> None:
        """A Reshape fails if the division that gives its -1 has a remainder."""
        before, after = map(self._graph.get_shape, (reshape.inputs[0], reshape.outputs[0]))
        for size in after or ():
            is_quotient = isinstance(size, Quotient) or not size.is_integer
            if before and after and is_quotient and size not in before:
                others = multiply_sizes(after) / size
                self._equalities.add_exact_quotient(size, multiply_sizes(before) / others)

    def _infer_outputs(self, node: Node) -> list[TensorInfo]:
        inputs = [get_tensor_info(self._graph, tensor) for tensor in node.inputs]
        declared = self._graph.declared_types
        outputs = [TensorInfo()] * len(node.outputs)
        is_opaque = node.domain or (
            node.source is not None and any(iter_direct_subgraphs(node.source))
        )
        if is_contrib_op(node, self._graph.opset):
            with suppress(*SHAPE_ERRORS):
                outputs = infer_contrib_outputs(node, inputs)
        elif node.is_op("If") and (names := list_forwarded_names(node, inputs[0])):
            outputs = [self._graph.tensor_infos.get(name, TensorInfo()) for name in names]
        elif node.is_op("If") and node.source is not None:
            outputs = _infer_selected_constants(node.source)
        elif not is_opaque:
            with suppress(Undecidable):
                outputs = infer_with_onnx(self._graph, node, inputs)
        for index, (tensor, new) in enumerate(zip(node.outputs, outputs, strict=True)):
            if new.shape is None:
                old = _read_type_proto(tensor, declared.get(tensor.name), {}, uses_sizes=False)
                outputs[index] = TensorInfo(new.dtype or old.dtype, old.shape)
        if is_opaque:
            return outputs
        with suppress(*SHAPE_ERRORS):
            if rule := SHAPE_RULES.get(node.op) or WINDOW_RULES.get(node.op):
                shape = rule(node, inputs)
                if all(map(_is_tractable, shape)):
                    outputs[0] = replace(outputs[0], shape=shape)
        with suppress(*SHAPE_ERRORS):
            if node.op in VALUE_OPS and _can_have_value(outputs[0]):
                value = as_sizes(infer_value(node, inputs, outputs[0]))
                if all(_is_tractable(size, outputs[0].dtype) for size in value.flat):
                    outputs[0] = replace(outputs[0], value=value)
        return outputs

    def _add_enforced_equalities(self, node: Node) -> None:
        is_nbits = node.op == "MatMulNBits" and is_contrib_op(node, self._graph.opset)
        if is_nbits and "K" in node.attrs and (shape := self._graph.get_shape(node.inputs[0])):
            self._equalities.add_equality(shape[-1], sympy.Integer(node.attrs["K"]))
        if not node.is_op("MatMul", "Gemm", "Concat", "Attention"):
            return
        shapes = [self._graph.get_shape(tensor) or () for tensor in node.inputs]
        if node.op == "Concat":
            self._add_concat_equalities(shapes, node.attrs["axis"])
        elif node.op == "Attention":
            self._add_attention_equalities(shapes)
        elif all(shapes[:2]):
            left, right = (
                shape[::-1] if node.attrs.get(flag) else shape
                for shape, flag in zip(shapes, ("transA", "transB"), strict=False)
            )
            self._equalities.add_equality(left[-1], right[-min(2, len(right))])
            for a, b in zip(left[-3::-1], right[-3::-1], strict=False):
                self._equalities.add_broadcast(a, b)
                self._equalities.add_multiples(a, b)

    def _add_attention_equalities(self, shapes: list[Shape]) -> None:
        """onnxruntime broadcasts neither the batch nor the last two axes of the mask."""
        query, key, value, mask, past_key, past_value = (*shapes, *[()] * 3)[:6]
        if min(map(len, (query, key, value))) < 3:
            return
        pairs = [(query[0], other[0]) for other in (key, value, past_key, past_value) if other]
        pairs.append((key[-2], value[-2]))
        has_past = len(past_key) == len(past_value) == 4
        if has_past:
            pairs.append((past_key[2], past_value[2]))
        if len(mask) > 1 and (has_past or len(shapes) < 5):
            pairs += (mask[-2], query[-2]), (mask[-1], key[-2] + (past_key[2] if has_past else 0))
        for pair in pairs:
            self._equalities.add_equality(*pair)

    def _add_reshape_equality(self, node: Node) -> None:
        """A -1 that stands for a known positive size relates the other sizes to the input's.

        So does a batch size that is read from a key-value cache, unless the step has no tokens.
        """
        before, after = (self._graph.get_shape(x) for x in (node.inputs[0], node.outputs[0]))
        target = get_tensor_info(self._graph, node.inputs[1]).value
        if not before or not after or target is None:
            return
        has_cache_batch = any(after[0] == shape[0] for shape in self._past_shapes)
        has_past_rows = any(shape[2] in before for shape in self._past_shapes)  # often none
        if (has_cache_batch and not has_past_rows) or any(
            t == -1 and s.is_Integer and s > 0 for t, s in zip(target.flat, after, strict=False)
        ):
            self._equalities.add_unit_ratio(divide_sizes(*map(multiply_sizes, (before, after))))

    def _add_concat_equalities(self, shapes: list[Shape], axis: int) -> None:
        """onnxruntime does not check a part that is empty, such as a first step's cache."""
        parts = [s for s in shapes if -len(s) <= axis < len(s) and s[axis].is_positive]
        for first, second in pairwise(parts):
            for index, sizes in enumerate(zip(first, second, strict=False)):
                if index != axis % len(first):
                    self._equalities.add_equality(*sizes)

    def _record_info(self, tensor: Tensor, info: TensorInfo) -> None:
        if not tensor.is_empty():
            self._graph.tensor_infos[tensor.name] = map_sizes(info, self._equalities.simplify)
