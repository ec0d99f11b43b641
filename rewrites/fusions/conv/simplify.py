"""Simplifies a Conv whose epilogue is complete."""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.nodes import pack_panels
from onnxopt.custom_ops.schema import (
    Conv,
    ElementType,
    EpilogueOp,
    Format,
    ImageLayout,
    Linear,
    OperandKind,
    Operation,
    WindowAxis,
)

from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import Graph, LazyArray, Node
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused

# Beyond this, a scaled weight could overflow or vanish where the scaled sum does not.
MAX_SCALE = 2.0**30


def fold_scale(graph: Graph, node: Node) -> Replacement | None:
    """Leading constant ops, as from batch normalization, become the weight's scale and a bias."""
    conv = as_fused(node, Conv)
    if not conv or conv.spec.format is not Format.FLOAT or node.source is not None:
        return None
    weight = conv.inputs[0]
    # A 16-bit weight would be rounded a second time, and a shared one stored twice.
    if conv.spec.weight_type is not ElementType.F32 or len(weight.outputs) > 1:
        return None
    scale, bias, op_count, operand_count = _fold_leading_affine(conv)
    magnitudes = np.abs(scale[scale != 0])
    is_safe = ((magnitudes < MAX_SCALE) & (magnitudes > 1 / MAX_SCALE)).all() and np.isfinite(
        bias
    ).all()
    if not is_safe or (op_count < 2 and (scale == 1).all()):
        return None

    packed_scale = pack_panels(scale[None])
    scaled = LazyArray(
        lambda: (load_values(weight) * packed_scale).astype(np.float32), weight.shape, weight.dtype
    )
    inputs = (
        graph.add_constant(f"{weight.name}_scaled", ("scaled", node.outputs[0].name), scaled),
        conv.inputs[1],
        graph.add_literal(f"{weight.name}_bias", bias, np.float32),
        *conv.inputs[2 + operand_count :],
    )
    add_bias = EpilogueOp(Operation.ADD, OperandKind.COLUMN, ElementType.F32)
    spec = replace(conv.spec, epilogue=(add_bias, *conv.spec.epilogue[op_count:]))
    return Replacement([node], [replace(conv, spec=spec, inputs=inputs).build(graph)])


def _fold_leading_affine(conv: FusedOp[Conv]) -> tuple[Array, Array, int, int]:
    """The scale and bias that the first epilogue ops amount to, and the ops and operands used."""
    scale, bias = np.ones(conv.spec.out_channels), np.zeros(conv.spec.out_channels)
    op_count = operand_count = 0
    for op in conv.spec.epilogue:
        if op.kind is OperandKind.SCALAR:
            value = np.array(op.parameters)
        elif op.kind is OperandKind.COLUMN and is_constant(conv.inputs[2 + operand_count]):
            value = load_values(conv.inputs[2 + operand_count]).astype(float).ravel()
        else:
            break
        with np.errstate(all="ignore"):
            if op.operation in (Operation.ADD, Operation.SUB):
                bias = bias + (value if op.operation is Operation.ADD else -value)
            else:
                factor = value if op.operation is Operation.MUL else 1 / value
                scale, bias = scale * factor, bias * factor
        op_count, operand_count = op_count + 1, operand_count + op.reads_input
    return scale, bias, op_count, operand_count


def convert_to_linear(graph: Graph, node: Node) -> Replacement | None:
    """Channels-last, a 1x1 convolution is a Linear on the pixels."""
    conv = as_fused(node, Conv)
    if not conv or node.source is not None or conv.spec.input_layout is ImageLayout.CHANNELS_FIRST:
        return None
    spec = conv.spec
    if spec.groups > 1 or any(replace(axis, dilation=1) != WindowAxis() for axis in spec.window):
        return None
    types = spec.input_type, spec.weight_type, spec.output_type
    names = "epilogue", *Conv.OPTIONAL
    shared = {name: getattr(spec, name) for name in names if name in Linear.__dataclass_fields__}
    linear = Linear(spec.in_channels, spec.out_channels, *types, **shared)
    replacement = FusedOp(conv.name, linear, conv.inputs, conv.outputs, conv.replaces)
    return Replacement([node], [replacement.build(graph)])


FOLD_SCALE = Rule("fold-scale", ("Conv",), fold_scale)
AS_LINEAR = Rule("conv", ("Conv",), convert_to_linear)
