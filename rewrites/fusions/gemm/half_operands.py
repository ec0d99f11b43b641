"""A float32 Linear of upcast operands reads them in their 16-bit type.

TorchScript exports of float16 models upcast the attention's result and the weight after it.
"""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.nodes import to_element_type, to_numpy_dtype
from onnxopt.custom_ops.schema import ElementType, Format, Linear

from ...ir.constants import load_values
from ...ir.graph import Graph, LazyArray, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused


def drop_upcasts(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    if not linear:
        return None
    changed = _read_half_operands(graph, _read_half_input(graph, linear))
    return None if changed.spec == linear.spec else Replacement([node], [changed.build(graph)])


def _match_upcast(graph: Graph, tensor: Tensor) -> tuple[Tensor, ElementType] | None:
    cast = get_producer(tensor, "Cast")
    dtype = graph.get_dtype(cast.inputs[0]) if cast else None
    half = None if dtype is None else to_element_type(dtype)
    is_upcast = half and half.size == 2 and graph.get_dtype(tensor) == np.float32
    return (cast.inputs[0], half) if cast and half and is_upcast else None


def _read_half_input(graph: Graph, linear: FusedOp[Linear]) -> FusedOp[Linear]:
    """The products are the same, and are summed in float32 either way."""
    weight, data, *others = linear.inputs
    upcast = _match_upcast(graph, data)
    is_private = len(weight.outputs) == 1 and weight.name not in graph.externally_used
    if not upcast or not is_private or linear.spec.format is not Format.FLOAT:
        return linear
    source, half = upcast
    dtype = to_numpy_dtype(half)
    with np.errstate(over="ignore"):
        if not np.array_equal(values := load_values(weight), values.astype(dtype)):
            return linear
    downcast = LazyArray(lambda: load_values(weight).astype(dtype), weight.shape, dtype)
    inputs = graph.add_constant(f"{weight.name}_{half}", (half, weight.name), downcast), source
    spec = replace(linear.spec, input_type=half, weight_type=half)
    return replace(linear, spec=spec, inputs=(*inputs, *others))


def _read_half_operands(graph: Graph, linear: FusedOp[Linear]) -> FusedOp[Linear]:
    ops, inputs = list(linear.spec.epilogue), list(linear.inputs)
    readers = [index for index, op in enumerate(ops) if op.reads_input]
    for input_index, index in enumerate(readers, len(inputs) - len(readers)):
        if upcast := _match_upcast(graph, inputs[input_index]):
            inputs[input_index] = upcast[0]
            ops[index] = replace(ops[index], operand_type=upcast[1])
    return replace(linear, spec=replace(linear.spec, epilogue=tuple(ops)), inputs=tuple(inputs))


RULE = Rule("linear", ("Linear",), drop_upcasts)
