"""Turns each quantize-dequantize pair into one rounding op, which other rules treat as they do an
activation. `restore_pair` turns back those that nothing absorbed.
"""

import math

import numpy as np

from onnxopt.custom_ops.schema import ElementType, Format, Pointwise, WeightedGemm

from ...ir.constants import is_constant, match_scalar_multiply
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_consumers,
    get_producer,
)
from ...ir.qdq import DYNAMIC_ROUNDING, INT8_RULE_NAME, ROUNDED_SUFFIX, ROUNDING
from ...ir.rule import Replacement, Rule, Substitution
from ..epilogue.activations import match_activation_op
from ..fused_op import as_fused
from ..small_ops.adjacency import is_adjacent_to_fused_node, replace_nodes
from .gemm import match_affine_operands
from .parameters import (
    BYTE_TYPES,
    VIEW_OPS,
    Quantization,
    find_quantization,
    read_quantization,
    read_quantized_constant,
    skip_selections,
)

GEMM_OPS = "MatMul", "Gemm", "Conv"
# With fewer, most of an integer tile's K steps would be padding.
MIN_AFFINE_CHANNELS = 16
MAX_FOLDED_MATRIX_SIZE = 4096


def has_quantized_gemm(graph: Graph) -> bool:
    """Without one, onnxruntime's integer kernels for the other ops are not worth replacing."""
    return any(
        node.is_op(*GEMM_OPS)
        and (weight := read_quantized_constant(node.inputs[1]))
        and weight.values.dtype in BYTE_TYPES
        and _is_dequantized(node.inputs[0])
        for node in graph.nodes
    )


def _is_dequantized(tensor: Tensor) -> bool:
    source = skip_selections(tensor)
    return get_producer(source, "DequantizeLinear", ROUNDING, DYNAMIC_ROUNDING) is not None


def merge_pair(graph: Graph, node: Node, is_enabled: bool) -> Replacement | Substitution | None:
    if not is_enabled or node.domain or is_constant(node.inputs[0]):
        return None
    quantization = graph.quantizations[node.outputs[0].name] = read_quantization(graph, node)
    quantize = get_producer(node.inputs[0], "QuantizeLinear", "DynamicQuantizeLinear")
    if not quantize or is_constant(quantize.inputs[0]):
        return None
    source = quantize.inputs[0]
    if quantize.op == "DynamicQuantizeLinear":
        if list(map(id, node.inputs)) != list(map(id, quantize.outputs)):
            return None
        rounding = Node(DYNAMIC_ROUNDING, quantize.name)
    else:
        if not quantization or quantization != read_quantization(graph, quantize):
            return None
        is_redundant = find_quantization(graph, source) == quantization
        if is_redundant and node.outputs[0].name not in graph.externally_used:
            return Substitution([source])
        # A quantizer may give each consumer its own DequantizeLinear.
        for other in get_consumers(source):
            is_equal = other.is_op(ROUNDING) and Quantization(**other.attrs) == quantization
            if is_equal and node.outputs[0].name not in graph.externally_used:
                return Substitution([other.outputs[0]])
        rounding = Node(ROUNDING, node.name, **quantization._asdict())
    rounding.replaces = [quantize.op, node.op]
    return Replacement([node], [NewNode(rounding, [source], [node.outputs[0]])])


def move_before_view(graph: Graph, node: Node) -> Replacement | None:
    """So that it reaches an epilogue, unless the GEMMs after it round their input anyway.

    A multiplication by a number between the two, as of attention's queries, moves with it.
    """
    old, value = [node], node.inputs[0]
    multiply = get_producer(value, "Mul")
    if scaled := multiply and match_scalar_multiply(graph, multiply):
        old, value = [multiply, node], scaled[0]
    view = get_producer(value, *VIEW_OPS)
    if not view or not all(graph.is_used_only_by(n.outputs[0], old) for n in (view, *old[:-1])):
        return None
    consumers, (source, *others) = get_consumers(node.outputs[0]), view.inputs
    if consumers and all(n.is_op(*GEMM_OPS) and match_affine_operands(graph, n) for n in consumers):
        return None
    info, new = graph.get_type_info(source), []
    rounded = graph.add_variable(f"{source.name}{ROUNDED_SUFFIX}", info)
    if scaled:
        factors = [source, graph.add_literal("factor", scaled[1], np.float32)]
        source = graph.add_variable(f"{source.name}_scaled", info)
        new.append(NewNode(Node("Mul", old[0].name), factors, [source]))
    moved = Node(ROUNDING, node.name, **node.attrs)
    moved.replaces = node.replaces
    new += [
        NewNode(moved, [source], [rounded]),
        NewNode(Node(view.op, view.name, **view.attrs), [rounded, *others], [node.outputs[0]]),
    ]
    return Replacement([view, *old], new)


def fold_constant(graph: Graph, node: Node, is_enabled: bool) -> Substitution | None:
    """Dequantizes biases and other small constants, and the weights of float32 convolutions."""
    result, constant = node.outputs[0], read_quantized_constant(node.outputs[0])
    if not is_enabled or not constant or result.name in graph.externally_used:
        return None
    if result.name in graph.excluded_nodes:
        raise MatchFailure(graph.excluded_nodes[result.name])
    shape, consumers = constant.values.shape, get_consumers(result)
    gemms = [other for other in consumers if other.is_op(*GEMM_OPS)]
    if any(gemm.inputs[1] is result for gemm in gemms):
        if not all(_needs_float_weight(graph, other, shape) for other in consumers):
            return None
    elif math.prod(shape) > max(MAX_FOLDED_MATRIX_SIZE, *shape, 1):
        return None
    for gemm in gemms:  # if it stays, onnxruntime needs the integers to use its own int8 kernel
        gemm.lowered_from = gemm.lowered_from or result.name
    values = LazyArray(constant.dequantize, shape, np.dtype(np.float32))
    return Substitution([graph.add_constant(f"{result.name}_", ("float", constant.key), values)])


def _needs_float_weight(graph: Graph, node: Node, weight_shape: tuple[int, ...]) -> bool:
    return (
        node.is_op("Conv")
        and match_affine_operands(graph, node) is not None
        and (node.attrs.get("group", 1) > 1 or weight_shape[1] < MIN_AFFINE_CHANNELS)
    )


def drop_before_gemms(graph: Graph, node: Node) -> Substitution | None:
    """A rounding that only AFFINE8 nodes read, since they repeat it."""
    result = node.outputs[0]
    if result.name in graph.externally_used:
        return None
    for consumer in get_consumers(result):
        gemm = as_fused(consumer, WeightedGemm)  # type: ignore[type-abstract]
        if not gemm or gemm.spec.format is not Format.AFFINE8:
            return None
        quantization = gemm.spec.input_scale, gemm.spec.input_zero_point
        if quantization != Quantization(**node.attrs) or any(x is result for x in gemm.inputs[2:]):
            return None
    return Substitution([node.inputs[0]])


def start_pointwise(graph: Graph, node: Node) -> Replacement | None:
    """A rounding that no epilogue took, as after a Norm."""
    source, shape = node.inputs[0], graph.get_shape(node.inputs[0])
    if not shape or not shape[-1].is_Integer or shape[-1] == 0:
        return None
    if not is_adjacent_to_fused_node(source, node.outputs[0]):
        return None
    epilogue = tuple(filter(None, [match_activation_op(graph, node, source)]))
    spec = Pointwise(int(shape[-1]), ElementType.F32, ElementType.F32, epilogue=epilogue)
    return replace_nodes(graph, [node], spec, [source])


def restore_pair(graph: Graph, node: Node) -> Replacement:
    source, result = node.inputs[0], node.outputs[0]
    info = TensorInfo(np.dtype(np.uint8), graph.get_shape(source))
    values = graph.add_variable(f"{result.name}_bytes", info)
    if node.op == DYNAMIC_ROUNDING:
        parameters = [graph.add_variable(f"{result.name}_{x}") for x in Quantization._fields]
        quantize = NewNode(Node("DynamicQuantizeLinear"), [source], [values, *parameters])
    else:
        parameters = [
            graph.add_literal("scale", node.attrs["scale"], np.float32),
            graph.add_literal("zero_point", node.attrs["zero_point"], np.uint8),
        ]
        quantize = NewNode(Node("QuantizeLinear"), [source, *parameters], [values])
    dequantize = NewNode(Node("DequantizeLinear"), [values, *parameters], [result])
    return Replacement([node], [quantize, dequantize])


_ROOTS = ("DequantizeLinear",)
NORMALIZING_RULES = (
    Rule(INT8_RULE_NAME, _ROOTS, merge_pair, make_state=has_quantized_gemm),
    Rule(INT8_RULE_NAME, (ROUNDING,), move_before_view, repeats=True),
    Rule(INT8_RULE_NAME, _ROOTS, fold_constant, make_state=has_quantized_gemm),
)
DROP_RULE = Rule(INT8_RULE_NAME, (ROUNDING,), drop_before_gemms)
POINTWISE_RULE = Rule(INT8_RULE_NAME, (ROUNDING,), start_pointwise)
RESTORE_RULE = Rule(INT8_RULE_NAME, (ROUNDING, DYNAMIC_ROUNDING), restore_pair)
