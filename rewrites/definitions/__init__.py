"""Each fused node's meaning in standard ONNX, stored in the model as a local function."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.region_nodes import is_region
from onnxopt.custom_ops.schema import DOMAIN, OPSET_VERSION, Op, get_attributes
from onnxopt.custom_ops.support.cache import hash_contents
from onnxopt.custom_ops.support.errors import OnnxoptError

from ..ir import protos
from .attention import define_attention
from .builder import FunctionBuilder
from .cached_attention import define_cached_attention
from .col2im import define_col2im
from .conv import (
    define_conv,
    define_pointwise,
    define_pool,
    define_resize,
)
from .copies import define_concat, define_slice
from .embedding import define_embedding
from .gemm import define_batched_matmul, define_linear
from .group_norm import define_group_norm
from .lstm import define_lstm
from .norm import define_norm
from .region import make_region_function
from .rotary import define_rotary, define_rotary_tables
from .tokens import (
    define_dynamic_view,
    define_gather_rows,
    define_mask_rows,
    define_prepend_tokens,
    define_token_pool,
    define_view,
)

MIN_IR_WITH_OVERLOADS = 10

# Each takes a spec and an opset, and returns a builder and its outputs.
DEFINITIONS: dict[str, Callable[[Any, int], tuple[FunctionBuilder, list[str]]]] = {
    "Linear": define_linear,
    "BatchedMatMul": define_batched_matmul,
    "Attention": define_attention,
    "CachedAttention": define_cached_attention,
    "Rotary": define_rotary,
    "RotaryTables": define_rotary_tables,
    "Norm": define_norm,
    "Embedding": define_embedding,
    "LSTM": define_lstm,
    "Conv": define_conv,
    "Pool": define_pool,
    "Resize": define_resize,
    "Pointwise": define_pointwise,
    "GroupNorm": define_group_norm,
    "Col2Im": define_col2im,
    "Concat": define_concat,
    "Slice": define_slice,
    "View": define_view,
    "DynamicView": define_dynamic_view,
    "GatherRows": define_gather_rows,
    "TokenPool": define_token_pool,
    "MaskRows": define_mask_rows,
    "PrependTokens": define_prepend_tokens,
}


def restore_definitions(source: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy with the definitions that onnxruntime dropped on saving it."""
    defined = {(f.name, f.overload) for f in source.functions if f.domain == DOMAIN}
    if all((node.op_type, node.overload) in defined for node in protos.iter_op_calls(source)):
        return source
    attach_definitions(model := protos.copy(source))
    return model


def attach_definitions(model: onnx.ModelProto) -> None:
    """Point each fused node at a function generated from its attributes."""
    opset = protos.get_standard_opset(model)
    define_op = cache(partial(_make_function, opset=opset))
    functions: dict[str, onnx.FunctionProto] = {}  # by overload
    callees: dict[str, onnx.FunctionProto] = {}  # of the regions' functions, by name
    for node in protos.iter_op_calls(model):
        if is_region(node):
            function = make_region_function(node, define_op, callees)
        else:
            function = define_op(read_spec(node))
        node.overload = functions.setdefault(function.overload, function).overload
    if not functions:
        return
    protos.delete_if(model.functions, lambda function: function.domain == DOMAIN)
    names = dict.fromkeys(function.name for function in functions.values())
    model.functions.extend(_make_guard_function(name, "first") for name in names)
    model.functions.extend([*callees.values(), *functions.values()])
    model.functions.extend(_make_guard_function(name, "last") for name in names)
    imports = (entry for entry in model.opset_import if entry.domain == DOMAIN)
    (next(imports, None) or model.opset_import.add(domain=DOMAIN)).version = OPSET_VERSION
    model.ir_version = max(model.ir_version, MIN_IR_WITH_OVERLOADS)


def _make_function(spec: Op, opset: int) -> onnx.FunctionProto:
    name, attributes = type(spec).__name__, get_attributes(spec)
    if spec.IS_INTERNAL:
        raise OnnxoptError(f"A {name} node is outside a region.\nUse the original model.")
    builder, outputs = DEFINITIONS[name](spec, opset)
    opsets = [helper.make_opsetid("", opset)]
    overload = f"{name.lower()}_{hash_contents(repr(attributes))[:16]}"
    return helper.make_function(
        DOMAIN,
        name,
        builder.inputs,
        outputs,
        builder.nodes,
        opsets,
        list(attributes),
        overload=overload,
    )


def _make_guard_function(name: str, position: str) -> onnx.FunctionProto:
    """A runtime that ignores overloads picks the first or last function; this makes it fail."""
    node = helper.make_node("NeedsFunctionOverloads", ["input"], ["output"], domain=DOMAIN)
    opsets = [helper.make_opsetid(DOMAIN, OPSET_VERSION)]
    return helper.make_function(
        DOMAIN, name, ["input"], ["output"], [node], opsets, overload=f"unused_{position}"
    )
