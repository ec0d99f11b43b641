"""Models of one fused node, for testing kernels directly against float64 references."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import DOMAIN, OPSET_VERSION, ElementType, Op, get_attributes


def make_single_node_model(spec, names, constants, outputs=("y", "sum")):
    """Of the node's inputs `names`, those not in `constants` are graph inputs of any shape.

    It has as many of `outputs` as the node does. Sessions cannot exchange bfloat16 with NumPy,
    so it crosses as float32, through Cast nodes that stay on the host under the emulator.
    """
    nodes, inputs = [], {}

    def cast(source, target, onnx_type):
        nodes.append(helper.make_node("Cast", [source], [target], to=onnx_type))
        nodes[-1].metadata_props.add(key="layer_ann", value="host")

    def get_inner_name(name, element_type):
        return (
            f"{name}_bf16" if element_type is ElementType.BF16 and name not in constants else name
        )

    constants = {"output_type": np.empty(0, to_numpy_dtype(spec.output_type)), **constants}
    typed = list(zip(["output_type", *names], spec.input_types, strict=True))
    for name, element_type in dict(typed).items():
        if name not in constants:
            inputs[name] = _make_value_info(name, element_type)
            if element_type is ElementType.BF16:
                cast(name, get_inner_name(name, element_type), TensorProto.BFLOAT16)

    op_type, outputs = type(spec).__name__, outputs[: spec.output_count]
    results = [get_inner_name(name, spec.output_type) for name in outputs]
    operands = [get_inner_name(name, element_type) for name, element_type in typed]
    attributes = get_attributes(spec)
    nodes.append(
        helper.make_node(op_type, operands, results, op_type.lower(), None, DOMAIN, **attributes)
    )
    for result, name in zip(results, outputs, strict=True):
        if result != name:
            cast(result, name, TensorProto.FLOAT)

    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    boundary = [_make_value_info(name, spec.output_type) for name in outputs]
    graph = helper.make_graph(nodes, "node", list(inputs.values()), boundary, initializers)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, OPSET_VERSION)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def make_random_values(rng, shape, element_type, scale=1.0, mean=0.0):
    return np.asarray(rng.standard_normal(shape) * scale + mean).astype(
        to_numpy_dtype(element_type)
    )


def upcast_bfloat16(feed):
    bfloat16 = to_numpy_dtype(ElementType.BF16)
    return {name: a.astype(np.float32) if a.dtype == bfloat16 else a for name, a in feed.items()}


def _make_value_info(name, element_type):
    exchanged = ElementType.F32 if element_type is ElementType.BF16 else element_type
    return helper.make_tensor_value_info(name, exchanged.onnx_type, None)


@dataclass
class SingleInputCase:
    """The model and feed of an op whose only input, `x`, has the output's type."""

    spec: Op

    def make_model(self):
        return make_single_node_model(self.spec, ["x"], {})

    def make_feed(self, *shape):
        values = make_random_values(np.random.default_rng(0), shape, self.spec.output_type)
        return upcast_bfloat16({"x": values})
