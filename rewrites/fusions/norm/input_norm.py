"""In a decoder with a cache, moves each norm into the Linear after it, to save a launch.

Other graphs keep their Norm nodes: with many rows, normalizing is a separate pass anyway.
"""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    ElementType,
    EpilogueOp,
    Format,
    InputNorm,
    Linear,
    Norm,
    NormKind,
    OperandKind,
    Operation,
    Term,
    TermKind,
)

from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import Graph, Node, TensorInfo, get_producer, get_sole_consumer
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import EpilogueMatch, append_epilogue, match_epilogue
from ..fused_op import FusedOp, as_fused

INPUT_NORMS = {NormKind.RMS: InputNorm.RMS, NormKind.LAYER: InputNorm.LAYER}


def absorb_norm(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    if not linear or linear.spec.input_norm is not InputNorm.NONE or not _has_cache(graph):
        return None
    if linear.spec.format is Format.AFFINE8:
        return None
    weight, data, *others = linear.inputs
    producer = get_producer(data)
    norm = as_fused(producer, Norm)
    if not producer or not norm or not _can_be_input_norm(norm, linear.spec):
        return None
    if not graph.is_used_only_by(data, [node]) or any(other is data for other in others):
        return None

    spec = replace(
        linear.spec,
        input_type=norm.spec.terms[0].element_type,
        input_norm=INPUT_NORMS[norm.spec.kind],
        epsilon=norm.spec.epsilon,
    )
    inputs = [weight, norm.inputs[0], *others]
    parameters = graph.add_literal(f"{norm.name}_parameters", _stack_parameters(norm), np.float32)
    inputs.insert(spec.norm_input - 1, parameters)
    fused = replace(
        linear, spec=spec, inputs=tuple(inputs), replaces=(*norm.replaces, *linear.replaces)
    )
    return Replacement([producer, node], [fused.build(graph)])


def absorb_residual(graph: Graph, node: Node) -> Replacement | None:
    """Takes the sums that `epilogue` left: those after an upcast, and those that a Norm adds."""
    linear = as_fused(node, Linear)
    if not linear or not _has_cache(graph):
        return None
    nodes = [node]
    cast = get_sole_consumer(graph, linear.outputs[0], "Cast")
    if cast and graph.get_dtype(cast.outputs[0]) == to_numpy_dtype(ElementType.F32):
        nodes.append(cast)
        upcast = append_epilogue(linear, EpilogueMatch([cast], []))
        linear = replace(upcast, spec=replace(upcast.spec, output_type=ElementType.F32))
        if get_sole_consumer(graph, cast.outputs[0], "Add") and (
            match := match_epilogue(graph, cast.outputs[0], linear.spec)
        ):
            return Replacement(nodes + match.nodes, [append_epilogue(linear, match).build(graph)])
    return _take_sum_from_norm(graph, linear, nodes)


def _take_sum_from_norm(
    graph: Graph, linear: FusedOp[Linear], nodes: list[Node]
) -> Replacement | None:
    result, sum_type = linear.outputs[0], linear.spec.output_type
    consumer = result.outputs[0] if len(result.outputs) == 1 else None
    norm, term = as_fused(consumer, Norm), Term(TermKind.TENSOR, sum_type)
    if (
        not consumer
        or not norm
        or norm.spec.terms != (term, term)
        or not graph.is_used_only_by(result, [consumer])
        or (norm.spec.outputs_sum and norm.spec.output_type is not sum_type)
    ):
        return None
    residual = norm.inputs[norm.inputs[0] is result]
    if norm.spec.outputs_sum:
        total = norm.outputs[1]
    else:
        info = TensorInfo(to_numpy_dtype(sum_type), graph.get_shape(norm.outputs[0]))
        total = graph.add_variable(f"{norm.name}_sum", info)
    add = EpilogueOp(Operation.ADD, OperandKind.TENSOR, sum_type)
    extended = append_epilogue(linear, EpilogueMatch([consumer], [add], (residual,)))
    with_sum = replace(extended, outputs=(total,), replaces=(*linear.replaces, "Add"))
    without_sum = replace(
        norm,
        spec=replace(norm.spec, terms=(term,), outputs_sum=False, length_term=0),
        inputs=(total, *norm.inputs[2:]),
        outputs=norm.outputs[:1],
        replaces=norm.replaces[norm.replaces[0] == "Add" :],
    )
    return Replacement([*nodes, consumer], [with_sum.build(graph), without_sum.build(graph)])


def _has_cache(graph: Graph) -> bool:
    return graph.get_cached_analysis(
        "has_cache", lambda: any(n.is_fused and n.op == "CachedAttention" for n in graph.nodes)
    )


def _can_be_input_norm(norm: FusedOp[Norm], linear: Linear) -> bool:
    spec = norm.spec
    return (
        (spec.kind is NormKind.LAYER or (spec.kind is NormKind.RMS and not spec.has_bias))
        and [term.kind for term in spec.terms] == [TermKind.TENSOR]
        and not spec.outputs_sum
        and spec.features == linear.in_features
        and all(map(is_constant, norm.inputs[1:]))
    )


def _stack_parameters(norm: FusedOp[Norm]) -> list[Array]:
    spec, values = norm.spec, (load_values(tensor) for tensor in norm.inputs[1:])
    scale = next(values) if spec.has_scale else np.ones(spec.features)
    bias = next(values) if spec.has_bias else np.zeros(spec.features)
    return [row.astype(np.float32) for row in (scale, bias)[: 1 + (spec.kind is NormKind.LAYER)]]


RESIDUAL_RULE = Rule("norm-linear", ("Linear",), absorb_residual)
RULE = Rule("norm-linear", ("Linear",), absorb_norm)
