"""Lowers integer ops to float ops between DequantizeLinear and QuantizeLinear.

This runs before shape inference, which then needs no rules for onnxruntime's own quantized ops.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ...analysis.contrib_shapes import CONTRIB_DOMAIN
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Tensor, get_producer, get_sole_consumer
from ...ir.qdq import DEQUANTIZED_SUFFIX, INT8_RULE_NAME
from ...ir.rule import Replacement, Rule, Substitution
from .parameters import get_selection, read_quantization

# By domain and op type: the float op, and its number of quantized inputs.
QLINEAR_OPS = {
    ("", "QLinearConv"): ("Conv", 2),
    ("", "QLinearMatMul"): ("MatMul", 2),
    (CONTRIB_DOMAIN, "QGemm"): ("Gemm", 2),
    **{(CONTRIB_DOMAIN, f"QLinear{op}"): (op, 2) for op in ("Add", "Mul")},
    **{
        (CONTRIB_DOMAIN, f"QLinear{op}"): (op, 1)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
}
DYNAMIC_OPS = {
    ("", "MatMulInteger"): "MatMul",
    ("", "ConvInteger"): "Conv",
    (CONTRIB_DOMAIN, "DynamicQuantizeMatMul"): "MatMul",
    (CONTRIB_DOMAIN, "MatMulIntegerToFloat"): "MatMul",
}


class _Builder:
    """Collects the nodes that replace `root`."""

    def __init__(self, graph: Graph, root: Node) -> None:
        self.graph, self.root = graph, root
        self.nodes: list[NewNode] = []

    def add_op(
        self, op: str, inputs: Sequence[Tensor | None], output: Tensor | None = None, **attrs: Any
    ) -> Tensor:
        if output is None:
            output = self.graph.add_variable(f"{self.root.outputs[0].name}_{op}")
        operands = [tensor for tensor in inputs if tensor is not None]
        self.nodes.append(NewNode(Node(op, **attrs), operands, [output]))
        return output

    def add_float_op(
        self, op: str, inputs: Sequence[Tensor | None], output: Tensor | None
    ) -> Tensor:
        """It has the root's name and attributes. If it is a GEMM, a later rule must fuse it."""
        attrs = {name: x for name, x in self.root.attrs.items() if name != "channels_last"}
        result = self.add_op(op, inputs, output, **attrs)
        node = self.nodes[-1].node
        node.name, node.replaces = self.root.name, [self.root.op]
        if op in ("MatMul", "Gemm", "Conv"):
            node.lowered_from = self.root.outputs[0].name
        return result

    def dequantize(
        self, values: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None = None
    ) -> Tensor:
        """Only a constant with an `axis` may have more than one scale or zero point."""
        parameters = [scale, *filter(None, [zero_point])]
        if not all(map(is_constant, parameters)):
            raise MatchFailure(f"the scale or zero point of '{values.name}' is not a constant")
        if scale.dtype != np.float32:
            raise MatchFailure(f"the scale '{scale.name}' is {scale.dtype}, not float32")
        size = max(math.prod(x.shape) for x in parameters)
        if size > 1 and (axis is None or not is_constant(values) or size != values.shape[axis]):
            raise MatchFailure(f"'{values.name}' has {size} scales or zero points")
        shape, attrs = ((size,), {"axis": axis}) if size > 1 else ((), {})
        literals = (
            self.graph.add_literal(f"{x.name}_", np.resize(load_values(x), shape), x.dtype)
            for x in parameters
        )
        result = self.graph.add_variable(f"{values.name}{DEQUANTIZED_SUFFIX}")
        return self.add_op("DequantizeLinear", [values, *literals], result, **attrs)


def lower_qlinear_op(graph: Graph, node: Node) -> Replacement | None:
    if (node.domain, node.op) not in QLINEAR_OPS or node.attrs.get("channels_last"):
        return None
    op, input_count = QLINEAR_OPS[node.domain, node.op]
    inputs = [node.get_optional_input(index) for index in range(9)]
    bias = inputs.pop(6 if op == "Gemm" else 8)
    output_scale, output_zero_point = inputs[3 * input_count :][:2]
    if not graph.get_cached_analysis("qlinear", lambda: any(map(_is_qlinear_gemm, graph.nodes))):
        return None
    if op == "MatMul" and not _is_qlinear_gemm(node):
        return None
    if node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"):
        raise MatchFailure("it divides an overhanging window by its full size, unlike AveragePool")
    required = [*inputs[: 3 * input_count], *[output_zero_point] * bool(output_scale)]
    if any(tensor is None for tensor in required):
        raise MatchFailure("a zero point is absent")

    builder = _Builder(graph, node)
    axes = None, {"Conv": 0, "MatMul": 1, "Gemm": int(not node.attrs.get("transB"))}.get(op)
    triples = (inputs[3 * i : 3 * i + 3] for i in range(input_count))
    operands = [builder.dequantize(x, s, z, axes[i]) for i, (x, s, z) in enumerate(triples)]
    if bias is not None:
        operands.append(_dequantize_bias(graph, node, bias))
    output = node.outputs[0]
    result = graph.add_variable(f"{output.name}{DEQUANTIZED_SUFFIX}") if output_scale else output
    builder.add_float_op(op, operands, result)
    if output_scale:
        builder.add_op("QuantizeLinear", [result, output_scale, output_zero_point], output)
    return Replacement([node], builder.nodes)


def _is_qlinear_gemm(node: Node) -> bool:
    if node.op not in ("QLinearConv", "QLinearMatMul", "QGemm") or len(node.inputs) < 4:
        return False
    weight = node.inputs[3]
    return is_constant(weight) and (node.op == "QLinearConv" or len(weight.shape) == 2)


def _dequantize_bias(graph: Graph, node: Node, bias: Tensor) -> Tensor:
    if not is_constant(bias):
        raise MatchFailure(f"the bias '{bias.name}' is not a constant")
    input_scale, weight_scales = (load_values(node.inputs[index]).ravel() for index in (1, 4))
    scales = input_scale * weight_scales * np.float32(node.attrs.get("alpha", 1))
    values = load_values(bias).astype(np.float32) * scales
    return graph.add_literal(f"{bias.name}_", values, np.float32)


def move_dequantization(graph: Graph, node: Node) -> Replacement | Substitution | None:
    """Moves a lowered op's DequantizeLinear before an op that only selects bytes."""
    selection = get_selection(node.inputs[0])
    if node.source is not None or not selection or len(selection.outputs) > 1:
        return None
    source, *others = selection.inputs
    if is_constant(source) or not read_quantization(graph, node):
        return None
    # Each consumer has its own DequantizeLinear, and they share the float op.
    key = "dequantized", selection.outputs[0].name, read_quantization(graph, node)
    if earlier := graph.analysis_cache.get(key):
        return Substitution([earlier])
    graph.analysis_cache[key] = node.outputs[0]
    builder = _Builder(graph, node)
    dequantized = builder.dequantize(source, node.inputs[1], node.get_optional_input(2))
    builder.add_op(selection.op, [dequantized, *others], node.outputs[0], **selection.attrs)
    return Replacement([node], builder.nodes)


def lower_dynamic_op(graph: Graph, node: Node) -> Replacement | None:
    if (op := DYNAMIC_OPS.get((node.domain, node.op))) is None or len(node.inputs) < 2:
        return None
    data, weight = node.inputs[:2]
    if not is_constant(weight):
        raise MatchFailure(f"the right operand '{weight.name}' is not a constant")
    if len(weight.shape) not in ((2,) if op == "MatMul" else (3, 4)):
        raise MatchFailure(f"the weight has shape {list(weight.shape)}")
    builder, old, bias = _Builder(graph, node), [node], None
    if node.op == "DynamicQuantizeMatMul":
        scales, zero_points, bias = map(node.get_optional_input, (2, 3, 4))
        roles = "bytes", "scale", "zero_point"
        quantized = [graph.add_variable(f"{data.name}_{role}") for role in roles]
        builder.nodes.append(NewNode(Node("DynamicQuantizeLinear"), [data], quantized))
    elif node.op == "MatMulIntegerToFloat":
        scale, scales, zero_point, zero_points, bias = map(node.get_optional_input, range(2, 7))
        quantized = [data, scale, zero_point]
    else:
        zero_point, zero_points = map(node.get_optional_input, (2, 3))
        scale, scales, *scaling_nodes = _match_scaling(graph, node)
        quantized, old = [data, scale, zero_point], [node, *scaling_nodes]
    quantize = get_producer(data, "DynamicQuantizeLinear")
    if builder.nodes or (quantize and list(map(id, quantize.outputs)) == list(map(id, quantized))):
        x = builder.add_op("DequantizeLinear", quantized)
    else:
        x = builder.dequantize(*quantized)
    operands = [x, builder.dequantize(weight, scales, zero_points, int(op == "MatMul"))]
    result = builder.add_float_op(op, operands, None if bias else old[-1].outputs[0])
    if bias:
        builder.add_op("Add", [result, bias], node.outputs[0])
    return Replacement(old, builder.nodes)


def _match_scaling(graph: Graph, node: Node) -> tuple[Tensor, Tensor, Node, Node]:
    """`Cast(node) * (input scale * weight scales)`: both scales, the Cast and the outer Mul."""
    cast = get_sole_consumer(graph, node.outputs[0], "Cast")
    multiply = cast and get_sole_consumer(graph, cast.outputs[0], "Mul")
    if not cast or not multiply or cast.attrs.get("to") != TensorProto.FLOAT:
        raise MatchFailure("its result is not only cast to float32 and scaled")
    product = get_producer(multiply.inputs[multiply.inputs[0] is cast.outputs[0]], "Mul")
    scale, scales = sorted(product.inputs, key=is_constant) if product else (None, None)
    if scale is None or scales is None or not is_constant(scales):
        raise MatchFailure(f"Mul '{multiply.label}' does not apply an input and a weight scale")
    weight_shape = tuple(node.inputs[1].shape)
    is_conv = node.op == "ConvInteger"
    channels = (weight_shape[0], *[1] * (len(weight_shape) - 2)) if is_conv else weight_shape[1:]
    if tuple(scales.shape) not in ((), (1,), channels, (1, *channels) if is_conv else ()):
        raise MatchFailure(f"the scale '{scales.name}' has shape {list(scales.shape)}")
    return scale, scales, cast, multiply


QLINEAR_RULE = Rule(INT8_RULE_NAME, tuple(op for _, op in QLINEAR_OPS), lower_qlinear_op)
RULES = (
    Rule(INT8_RULE_NAME, tuple(op for _, op in DYNAMIC_OPS), lower_dynamic_op),
    QLINEAR_RULE,
    Rule(INT8_RULE_NAME, ("DequantizeLinear",), move_dequantization, repeats=True),
)
