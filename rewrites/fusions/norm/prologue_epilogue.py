"""Fuses into a Norm its epilogue (scale, bias, casts) and its prologue (sums and lookups)."""

from contextlib import suppress
from dataclasses import replace

from onnxopt.custom_ops.nodes import to_element_type, to_numpy_dtype
from onnxopt.custom_ops.schema import MAX_TERMS, ElementType, IndexType, Norm, Term, TermKind

from ...analysis.elements import ElementEvaluator, make_index_symbols
from ...analysis.inference import SHAPE_ERRORS
from ...analysis.sizes import broadcast_shapes, can_broadcast_to, remove_cap
from ...ir.constants import is_constant
from ...ir.graph import Graph, Node, Shape, Tensor, get_producer, get_sole_consumer
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused
from .normalization import as_parameter

Addend = tuple[Term, tuple[Tensor, ...]]


def absorb_epilogue(graph: Graph, node: Node) -> Replacement | None:
    norm = as_fused(node, Norm)
    following = get_sole_consumer(graph, node.outputs[0], "Cast", "Mul", "Add")
    if not norm or not following or norm.spec.outputs_sum:
        return None
    spec, result, inputs = norm.spec, norm.outputs[0], norm.inputs
    element_type = _get_float_type(graph, following.outputs[0])
    if element_type is None:
        return None
    if following.op == "Cast":
        if spec.output_type is not ElementType.F32:  # that would skip a rounding that was asked for
            return None
        spec = replace(spec, output_type=element_type)
    else:
        parameter = as_parameter(
            graph, following.inputs[following.inputs[0] is result], spec.features, result
        )
        has_free_slot = not spec.has_bias and not (spec.has_scale and following.op == "Mul")
        if (
            parameter is None
            or not has_free_slot
            or (spec.has_scale and spec.parameter_type is not element_type)
        ):
            return None
        is_scale = following.op == "Mul"
        spec = replace(
            spec,
            parameter_type=element_type,
            has_scale=spec.has_scale or is_scale,
            has_bias=not is_scale,
        )
        inputs += (parameter,)
    extended = FusedOp(
        norm.name, spec, inputs, (following.outputs[0],), (*norm.replaces, following.op)
    )
    return Replacement([node, following], [extended.build(graph)])


def absorb_prologue(graph: Graph, node: Node) -> Replacement | None:
    norm = as_fused(node, Norm)
    if (
        not norm
        or [term.kind for term in norm.spec.terms] != [TermKind.TENSOR]
        or norm.spec.outputs_sum
    ):
        return None
    spec, total = norm.spec, norm.inputs[0]
    nodes: list[Node] = []
    cast = get_producer(total, "Cast") if spec.terms[0].element_type is ElementType.F32 else None
    if cast and graph.is_used_only_by(total, [node]) and _get_float_type(graph, cast.inputs[0]):
        nodes, total = [cast], cast.inputs[0]
    outputs_sum = not graph.is_used_only_by(total, [node, *nodes])
    if (element_type := _get_float_type(graph, total)) is None:
        return None

    tensors = [total]
    if not outputs_sum or element_type is spec.output_type:
        tensors = _split_sum(graph, total, spec.features, nodes)
    if outputs_sum and len(tensors) == 1:
        outputs_sum, addends = False, [(Term(TermKind.TENSOR, element_type), (total,))]
    else:
        addends, length_term = _make_addends(graph, tensors, element_type, nodes)
        spec = replace(spec, terms=tuple(term for term, _ in addends), length_term=length_term)
    if not nodes:
        return None
    inputs = (*(tensor for _, term_inputs in addends for tensor in term_inputs), *norm.inputs[1:])
    spec = replace(spec, terms=tuple(term for term, _ in addends), outputs_sum=outputs_sum)
    outputs = (*norm.outputs, *[total] * outputs_sum)
    replaces = (*(absorbed.op for absorbed in reversed(nodes)), *norm.replaces)
    return Replacement(
        [node, *nodes], [FusedOp(norm.name, spec, inputs, outputs, replaces).build(graph)]
    )


def _get_float_type(graph: Graph, tensor: Tensor) -> ElementType | None:
    dtype = graph.get_dtype(tensor)
    return None if dtype is None else to_element_type(dtype)


def _split_sum(graph: Graph, total: Tensor, features: int, nodes: list[Node]) -> list[Tensor]:
    """Splits `((a + b) + c) + d`. The op adds in that order, so it rounds no worse."""
    tensors = [total]
    while len(tensors) < MAX_TERMS and (add := get_producer(tensors[0], "Add")):
        if tensors[0] is not total and not graph.is_used_only_by(tensors[0], nodes[-1:]):
            break
        if tensors[0] in tensors[1:] or any(
            (graph.get_shape(t) or ())[-1:] != (features,) for t in add.inputs
        ):
            break
        nodes.append(add)
        tensors[:1] = add.inputs
    return tensors


def _make_addends(
    graph: Graph, tensors: list[Tensor], element_type: ElementType, nodes: list[Node]
) -> tuple[list[Addend], int]:
    """The addends, and the Norm's `length_term`."""
    addends: list[Addend] = []
    length_term = 0
    for index, tensor in enumerate(tensors):
        gather = get_producer(tensor, "Gather")
        is_exclusive = graph.is_used_only_by(tensor, nodes) if nodes else len(tensor.outputs) == 1
        if (
            not gather
            or not is_exclusive
            or gather in nodes
            or tensors.count(tensor) > 1
            or not _is_lookup(graph, gather)
        ):
            addends.append((Term(TermKind.TENSOR, element_type), (tensor,)))
            continue
        nodes.append(gather)
        table, indices = gather.inputs
        others = {i + 1: graph.get_shape(t) for i, t in enumerate(tensors) if i != index}
        is_first = all(term.kind is not TermKind.POSITION for term, _ in addends)
        if is_first and (matched := _match_positions(graph, indices, others)) is not None:
            length_term = matched
            addends.append((Term(TermKind.POSITION, element_type), (table,)))
        else:
            index_type = (
                IndexType.I64
                if graph.get_dtype(indices) == to_numpy_dtype(IndexType.I64)
                else IndexType.I32
            )
            addends.append((Term(TermKind.LOOKUP, element_type, index_type), (table, indices)))
    return addends, length_term


def _is_lookup(graph: Graph, gather: Node) -> bool:
    table, indices = gather.inputs
    is_table = is_constant(table) and len(table.shape) == 2 and gather.attrs.get("axis", 0) == 0
    return is_table and graph.get_dtype(indices) is not None


def _match_positions(graph: Graph, indices: Tensor, others: dict[int, Shape | None]) -> int | None:
    """The `length_term` if the indices count 0, 1, 2, ... along the other terms' last leading axis.

    `others` has the shape of each other term, by its 1-based index.
    """
    shape = graph.get_shape(indices)
    known = {term: other[:-1] for term, other in others.items() if other is not None}
    if not shape or not others or len(known) < len(others):
        return None
    leading = tuple(map(graph.simplify_size, broadcast_shapes(*known.values())))
    if not can_broadcast_to(graph, shape, leading):
        return None
    with suppress(*SHAPE_ERRORS):
        index = make_index_symbols(shape)
        if ElementEvaluator(graph).evaluate(indices, index) == index[-1]:
            length, candidates = remove_cap(shape[-1]), {0: leading} | known
            return next((term for term, s in candidates.items() if s[-1:] == (length,)), None)
    return None


EPILOGUE_RULE = Rule("norm", ("Norm",), absorb_epilogue, repeats=True)
PROLOGUE_RULE = Rule("norm-terms", ("Norm",), absorb_prologue)
