"""Makes two models generate the same random numbers."""

import zlib

import onnx
from onnx import helper

from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array

SEED_LIMIT = 2**24  # a seed is a float32 attribute


def has_random_ops(model: onnx.ModelProto) -> bool:
    return bool(_list_random_nodes(model))


def fix_random_seeds(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each random node has a seed that follows from its output's name."""
    model = protos.copy(source)
    for node in _list_random_nodes(model):
        if node.op_type == "Dropout":
            del node.input[2:]  # onnxruntime's optimizer may remove it even in training mode
        elif all(attribute.name != "seed" for attribute in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) % SEED_LIMIT
            node.attribute.append(helper.make_attribute("seed", float(seed)))
    return model


def _list_random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = list(filter(protos.is_standard, protos.iter_nodes(model)))
    constants = protos.get_constant_tensors(*protos.iter_graphs(model))
    for value in model.graph.input:
        constants.pop(value.name, None)

    def may_be_in_training_mode(dropout: onnx.NodeProto) -> bool:
        training_mode = "".join(dropout.input[2:3])
        is_fixed = (
            training_mode in constants
            and constants[training_mode].data_type == onnx.TensorProto.BOOL
        )
        return bool(to_array(constants[training_mode]).any() if is_fixed else training_mode)

    return [
        node
        for node in nodes
        if node.op_type in protos.RANDOM_OPS
        or (node.op_type == "Dropout" and may_be_in_training_mode(node))
    ]
