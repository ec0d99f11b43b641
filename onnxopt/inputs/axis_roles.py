"""Infers the role of each input axis from the nodes that consume it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

import onnx
from onnx import helper

from onnxopt.rewrites.ir.protos import get_constant_tensors, iter_graphs, iter_nodes

# Axes are counted from the last, so these ops do not move the relevant ones.
AXIS_PRESERVING_OPS = frozenset(
    {"Add", "BatchNormalization", "Cast", "Div", "Dropout", "Identity", "Mul", "Pad", "Sub"}
    | {"DequantizeLinear", "QuantizeLinear", "Slice", "Split", "Unsqueeze"}
)
RECURRENT_OPS = ("LSTM", "GRU", "RNN")


class AxisRole(StrEnum):
    BATCH = auto()
    LENGTH = auto()
    PAST = auto()  # the length of a key-value cache
    HEIGHT = auto()
    WIDTH = auto()
    AUDIO = auto()  # the samples of a waveform


InputAxis = tuple[str, int]  # an input's name, and a negative axis


@dataclass
class AxisRoles:
    axes: dict[InputAxis, AxisRole | int] = field(default_factory=dict)  # or the one size that fits
    length_inputs: set[str] = field(default_factory=set)  # inputs that give each sequence's length


def infer_axis_roles(model: onnx.ModelProto) -> AxisRoles:
    roles = AxisRoles()
    weights = {n: tuple(t.dims) for n, t in get_constant_tensors(*iter_graphs(model)).items()}
    origins: dict[str, dict[int, InputAxis]] = {
        value.name: {a: (value.name, a) for a in range(-len(value.type.tensor_type.shape.dim), 0)}
        for value in model.graph.input
        if value.name not in weights
    }
    for node in iter_nodes(model):
        inputs = [origins.get(name, {}) for name in node.input]
        if not any(inputs):
            continue
        attributes = {
            a.name: helper.get_attribute_value(a) for a in node.attribute if a.i or a.ints
        }
        input_roles: dict[int, dict[int, AxisRole | int]] = {}
        if node.op_type in AXIS_PRESERVING_OPS:
            origins |= dict.fromkeys(node.output, inputs[0])
        elif node.op_type == "Transpose" and (perm := attributes.get("perm")):
            axis_pairs = ((new - len(perm), old - len(perm)) for new, old in enumerate(perm))
            origins[node.output[0]] = {
                new: inputs[0][old] for new, old in axis_pairs if old in inputs[0]
            }
        elif node.op_type == "Gather" and len(weights.get(node.input[0], ())) == 2:
            origins[node.output[0]] = {axis - 1: origin for axis, origin in inputs[1].items()}
        elif node.op_type in RECURRENT_OPS:
            batch, time = (-3, -2) if attributes.get("layout") else (-2, -3)
            input_roles = {
                0: {batch: AxisRole.BATCH, time: AxisRole.LENGTH},
                4: {-1: AxisRole.BATCH},
            }
            input_roles |= {5: {batch: AxisRole.BATCH}, 6: {batch: AxisRole.BATCH}}
            roles.length_inputs.update(name for x in inputs[4:5] for name, _ in x.values())
        elif node.op_type == "Conv" and len(node.input) > 1:
            input_roles = {
                0: _get_conv_input_roles(weights.get(node.input[1], ()), attributes.get("group", 1))
            }
        for index, axis_origins in enumerate(inputs):
            for axis in axis_origins.keys() & input_roles.get(index, {}).keys():
                roles.axes.setdefault(axis_origins[axis], input_roles[index][axis])
    return roles


def _get_conv_input_roles(weight: tuple[int, ...], groups: int) -> dict[int, AxisRole | int]:
    if len(weight) == 4:
        return {-3: weight[1] * groups, -2: AxisRole.HEIGHT, -1: AxisRole.WIDTH}
    if len(weight) == 3:  # a waveform often comes without its channel axis
        return {-1: AxisRole.AUDIO} if weight[1] * groups == 1 else {-2: weight[1] * groups}
    return {}
