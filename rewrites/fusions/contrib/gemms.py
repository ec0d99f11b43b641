"""GEMMs and activations that include a bias, a scale or each other become separate nodes."""

from typing import Any

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype

from ...analysis.contrib_shapes import CONTRIB_DOMAIN, get_matmul_operand_shapes
from ...ir.graph import MatchFailure, Tensor
from ..fused_op import require_kernel_type
from .lowering import Lowering

# By op type: the attributes that FusedConv's `activation_params` give, in order.
ACTIVATION_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
MIN_OPSET_WITH_HARD_SWISH = 14


def lower_bias_gelu(lowering: Lowering) -> None:
    node = lowering.node
    lowering.require_attributes(())
    if len(node.inputs) == 1:  # an epilogue takes this form as it is
        return
    x = node.inputs[0]
    if (bias := node.get_optional_input(1)) is not None:
        x = lowering.add_op("Add", [x, bias])
    op = "Gelu" if node.op == "BiasGelu" else node.op
    lowering.add_op(op, [x], node.outputs[0], domain=CONTRIB_DOMAIN)


def lower_fused_matmul(lowering: Lowering) -> None:
    graph, node = lowering.graph, lowering.node
    lowering.require_attributes(
        ("alpha", "transA", "transB"), {"transBatchA": [0], "transBatchB": [0]}
    )
    operands, result = list(node.inputs), node.outputs[0]
    shapes = get_matmul_operand_shapes(node, [lowering.require_shape(x, 2, 3, 4) for x in operands])
    for index, name in enumerate(("transA", "transB")):
        if node.attrs.get(name):
            rank = len(shapes[index])
            perm = [*range(rank - 2), rank - 1, rank - 2]
            operands[index] = lowering.add_op(
                "Transpose", [operands[index]], shape=shapes[index], perm=perm
            )
    if (alpha := node.attrs.get("alpha", 1.0)) == 1:
        lowering.add_op("MatMul", operands, result)
        return
    product = lowering.add_op("MatMul", operands, shape=graph.get_shape(result))
    lowering.add_op("Mul", [product, _add_scalar(lowering, "alpha", alpha)], result)


def lower_fused_gemm(lowering: Lowering) -> None:
    node, prefix = lowering.node, "activation_"
    attributes = {k: v for k, v in node.attrs.items() if not k.startswith("activation")}
    parameters = {k.removeprefix(prefix): v for k, v in node.attrs.items() if k.startswith(prefix)}
    inputs = [tensor for tensor in node.inputs if not tensor.is_empty()]
    shape = lowering.require_shape(node.outputs[0], 2)
    _add_activation(
        lowering, lowering.add_op("Gemm", inputs, shape=shape, **attributes), parameters
    )


def lower_fused_conv(lowering: Lowering) -> None:
    node = lowering.node
    attributes = {k: v for k, v in node.attrs.items() if not k.startswith("activation")}
    inputs = [tensor for tensor in node.inputs[:3] if not tensor.is_empty()]
    addend, activation = node.get_optional_input(3), node.attrs.get("activation")
    shape, last = (
        lowering.require_shape(node.outputs[0], 3, 4),
        None if activation else node.outputs[0],
    )
    x = lowering.add_op("Conv", inputs, last if addend is None else None, shape=shape, **attributes)
    if addend is not None:
        x = lowering.add_op("Add", [x, addend], last)
    if activation:
        names, values = (
            ACTIVATION_PARAMETERS.get(activation, ()),
            node.attrs.get("activation_params"),
        )
        _add_activation(lowering, x, dict(zip(names, values if names else (), strict=True)))


def _add_activation(lowering: Lowering, x: Tensor, parameters: dict[str, float]) -> None:
    op, opset = lowering.node.attrs.get("activation"), lowering.graph.opset
    if op not in ACTIVATION_PARAMETERS or (op == "HardSwish" and opset < MIN_OPSET_WITH_HARD_SWISH):
        raise MatchFailure(f"no epilogue takes activation={op} in opset {opset}")
    inputs, attributes = [x], dict[str, Any]()
    if op == "Clip":
        inputs += [_add_scalar(lowering, name, parameters[name]) for name in ("min", "max")]
    else:
        attributes = {name: parameters[name] for name in ACTIVATION_PARAMETERS[op]}
    lowering.add_op(op, inputs, lowering.node.outputs[0], **attributes)


def _add_scalar(lowering: Lowering, name: str, number: float) -> Tensor:
    dtype = to_numpy_dtype(require_kernel_type(lowering.graph, lowering.node.outputs[0]))
    with np.errstate(over="ignore"):
        rounded = float(np.array(number).astype(dtype))
    if not np.isclose(rounded, number, rtol=1e-2, atol=0):
        raise MatchFailure(f"{name}={number:g} does not fit {dtype}")
    return lowering.graph.add_literal(name, number, dtype)
