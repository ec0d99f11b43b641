"""Lets a caller bind each past and its present to one buffer, where that cannot change a result.

The past's shape is then the buffer's capacity, so a length that the graph reads from it is
computed from the mask's width instead.
"""

from dataclasses import replace
from functools import partial, reduce

from onnxopt.custom_ops.schema import CachedAttention, CacheKind, MaskIndexing

from ...analysis.origins import depends_on
from ...analysis.size_sources import require_size
from ...ir.constants import get_integer_list
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Tensor, get_consumers
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused
from .kv_cache import LENGTH_AXIS


def allow_shared_buffers(graph: Graph, node: Node) -> Replacement | None:
    attention = as_fused(node, CachedAttention)
    if not attention or attention.spec.cache is not CacheKind.CONCAT:
        return None
    # A layer may read another's past length, so all layers share their buffers or none does.
    changes = graph.get_cached_analysis("shared caches", partial(_plan_all_layers, graph))
    if isinstance(changes, MatchFailure):
        if attention.spec.has_key_mask:
            raise MatchFailure(f"past and present cannot be one buffer, because {changes}")
        return None
    return changes[node]


def _plan_all_layers(graph: Graph) -> dict[Node, Replacement] | MatchFailure:
    try:
        return {
            node: _plan_layer(graph, node, attention)
            for node in graph.sort_nodes()
            if (attention := as_fused(node, CachedAttention))
            and attention.spec.cache is CacheKind.CONCAT
        }
    except MatchFailure as failure:
        return failure


def _plan_layer(graph: Graph, node: Node, attention: FusedOp[CachedAttention]) -> Replacement:
    spec, index = attention.spec, attention.spec.past_key_input
    if not spec.has_key_mask:
        raise MatchFailure(f"'{node.label}' has no key mask, whose width would give the length")
    for present in attention.outputs[1:]:
        is_captured = any(present.name in other.captured for other in graph.nodes)
        if present.name not in graph.output_names or present.outputs or is_captured:
            raise MatchFailure(f"'{present.name}' is not only an output of the model")
    gathers = [
        gather for offset in (0, 1) for gather in _list_length_readers(graph, node, index + offset)
    ]
    new = [item for gather in gathers for item in _read_length_from_mask(graph, attention, gather)]
    shared = replace(attention, spec=replace(spec, cache=CacheKind.CONCAT_OR_SHARED))
    return Replacement([*gathers, node], [*new, shared.build(graph)])


def _list_length_readers(graph: Graph, owner: Node, input_index: int) -> list[Node]:
    """The Gather nodes that read a past's length. Raises MatchFailure if it has another use."""
    past, gathers = owner.inputs[input_index], []
    if past not in graph.inputs or past.name in graph.externally_used | graph.overridable:
        raise MatchFailure(f"'{past.name}' is not only an input of the model")
    for node in get_consumers(past):
        indices = {i for i, tensor in enumerate(node.inputs) if tensor is past}
        if (attention := as_fused(node, CachedAttention)) and attention.spec.has_past_reference:
            indices.discard(len(node.inputs) - 1)
        if indices <= ({input_index} if node is owner else set()):
            continue
        shape = node.outputs[0]
        if not node.is_op("Shape") or node.attrs or shape.name in graph.externally_used:
            raise MatchFailure(f"{node.op} '{node.label}' reads '{past.name}'")
        for gather in get_consumers(shape):
            axes = get_integer_list(gather, "indices", 1) if gather.is_op("Gather") else None
            if axes is None or len(axes) != 1 or gather.inputs[1].shape != (1,):
                raise MatchFailure(f"{gather.op} '{gather.label}' reads the shape of '{past.name}'")
            gathers += [gather] * (axes[0] % 4 == LENGTH_AXIS)
    return gathers


def _read_length_from_mask(
    graph: Graph, attention: FusedOp[CachedAttention], gather: Node
) -> list[NewNode]:
    """`mask width - length` under the op's own condition for a shared buffer."""
    mask = attention.inputs[attention.spec.mask_input - 1]
    key_shape = graph.get_shape(attention.inputs[1]) or ()
    reason = "the number of new tokens does not follow from the inputs"
    batch, length = (require_size(graph, key_shape[i], gather, reason) for i in (0, -2))
    if depends_on(graph, (mask, batch, length), [gather]):
        raise MatchFailure(f"'{mask.name}' is computed from the length of a past")

    def add_op(op: str, *inputs: Tensor) -> Tensor:
        return graph.add_shared_op(op, inputs)

    zero, one = (graph.add_literal("sizes", [number]) for number in (0, 1))
    rows, width = (add_op("Gather", add_op("Shape", mask), axis) for axis in (zero, one))
    conditions = [add_op("Equal", rows, batch), add_op("Less", zero, add_op("Mul", batch, length))]
    if attention.spec.mask_indexing is not MaskIndexing.FLAT:
        conditions.append(add_op("Not", add_op("Equal", width, one)))
    past_rows, is_shorter, is_shared = map(graph.add_variable, ("rows", "is_shorter", "is_shared"))
    valid_rows = add_op("Sub", width, length)
    return [
        NewNode(Node("Gather"), gather.inputs[:], [past_rows]),
        NewNode(Node("Less"), [valid_rows, past_rows], [is_shorter]),
        NewNode(Node("And"), [reduce(partial(add_op, "And"), conditions), is_shorter], [is_shared]),
        NewNode(Node("Where"), [is_shared, valid_rows, past_rows], gather.outputs[:]),
    ]


RULE = Rule("kv-cache", ("CachedAttention",), allow_shared_buffers)
