"""A region's definition, which calls those of its nodes."""

from collections.abc import Callable
from itertools import count

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.region_nodes import read_body
from onnxopt.custom_ops.schema import DOMAIN, OPSET_VERSION, REGION_OP_TYPE, Op
from onnxopt.custom_ops.support.cache import hash_contents

from ..ir import protos


def make_region_function(
    region: onnx.NodeProto,
    define_op: Callable[[Op], onnx.FunctionProto],
    callees: dict[str, onnx.FunctionProto],
) -> onnx.FunctionProto:
    """It has none of the model's names, so the regions of equal layers share it.

    Adds the functions that it calls to `callees`. They are told apart by name, because onnxruntime
    drops the overloads of the nodes in a function when it inlines that.
    """
    inputs = [f"input_{index}" for index in range(len(region.input))]
    outputs = [f"output_{index}" for index in range(len(region.output))]
    value_indices = count()
    nodes = read_body(region).bind_names(inputs, outputs, lambda _: f"value_{next(value_indices)}")
    for node in nodes:
        definition = define_op(read_spec(node))
        node.op_type = name = definition.overload
        node.ClearField("name")
        if name not in callees:
            callees[name] = protos.copy_without(definition, "overload")
            callees[name].name = name
    opsets = [helper.make_opsetid(DOMAIN, OPSET_VERSION)]
    attributes = [attribute.name for attribute in region.attribute]
    function = helper.make_function(
        DOMAIN, REGION_OP_TYPE, inputs, outputs, nodes, opsets, attributes
    )
    digest = hash_contents(function.SerializeToString(deterministic=True))
    function.overload = f"region_{digest[:16]}"
    return function
