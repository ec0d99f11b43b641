"""Joins the initial and final states of a stack's layers, as the fused LSTM has them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import CellType

from ...analysis.origins import is_zero
from ...analysis.views import find_split_sources
from ...ir.graph import Graph, NewNode, Node, Tensor, get_sole_consumer
from ..fused_op import require_kernel_type

STATE_INPUTS = 5, 6


def get_cell_type(node: Node) -> CellType:
    return CellType(node.op.lower())


def list_nonzero_states(node: Node) -> list[Tensor]:
    """Those of an ONNX LSTM's initial states that may be other than zero."""
    return [
        state for index in STATE_INPUTS if (state := _get_nonzero_state(node, index)) is not None
    ]


def _get_nonzero_state(node: Node, index: int) -> Tensor | None:
    state = node.get_optional_input(index)
    return None if state is None or is_zero(state) else state


def make_initial_states(graph: Graph, layers: Sequence[Node]) -> list[Tensor]:
    """The hidden and any cell states of all layers, or nothing if they are zero."""
    nonzero = [state for layer in layers for state in list_nonzero_states(layer)]
    if not nonzero:
        return []
    zero = graph.add_literal(
        "zero", 0, to_numpy_dtype(require_kernel_type(graph, layers[0].inputs[1]))
    )
    zeros = graph.add_shared_op(
        "Expand", [zero, graph.add_shared_op("Shape", nonzero[:1])], graph.get_type_info(nonzero[0])
    )
    indices = STATE_INPUTS[: len(get_cell_type(layers[0]).state_names)]
    states = ([_get_nonzero_state(layer, index) for layer in layers] for index in indices)
    return [_join_states(graph, [zeros if s is None else s for s in parts]) for parts in states]


def _join_states(graph: Graph, parts: list[Tensor]) -> Tensor:
    """Exporters slice one tensor into the layers' states."""
    if len(parts) == 1:
        return parts[0]
    shape = graph.get_shape(parts[0])
    for source, axis in find_split_sources(graph, parts):
        if shape and (axis, graph.get_shape(source)) == (0, (len(parts) * shape[0], *shape[1:])):
            return source
    return graph.add_shared_op("Concat", parts, axis=0)


@dataclass
class FinalStates:
    outputs: list[Tensor] = field(default_factory=list)  # of the fused node; none if unread
    absorbed: list[Node] = field(default_factory=list)
    added: list[NewNode] = field(default_factory=list)


def make_final_states(graph: Graph, layers: Sequence[Node], directions: int) -> FinalStates:
    state_names = dict(enumerate(get_cell_type(layers[0]).state_names, 1))
    used_outputs = {
        index: {
            layer_index: layer.outputs[index]
            for layer_index, layer in enumerate(layers)
            if index < len(layer.outputs) and graph.is_used(layer.outputs[index])
        }
        for index in state_names
    }
    final = FinalStates()
    for index, parts in used_outputs.items() if any(used_outputs.values()) else ():
        if len(parts) == len(layers) == 1:
            final.outputs.append(parts[0])
        elif len(parts) == len(layers) and (concat := _match_concat(graph, list(parts.values()))):
            final.outputs.append(concat.outputs[0])
            final.absorbed.append(concat)
        else:
            final.outputs.append(stack := graph.add_variable(f"lstm_{state_names[index]}"))
            for layer_index, part in parts.items():
                bounds = (
                    graph.add_literal("sizes", [n * directions])
                    for n in (layer_index, layer_index + 1)
                )
                final.added.append(NewNode(Node("Slice"), [stack, *bounds], [part]))
    return final


def _match_concat(graph: Graph, parts: list[Tensor]) -> Node | None:
    concat = get_sole_consumer(graph, parts[0], "Concat")
    fits = concat and concat.attrs["axis"] in (0, -3) and list(concat.inputs) == parts
    return (
        concat
        if concat and fits and all(graph.is_used_only_by(p, [concat]) for p in parts)
        else None
    )
