"""A stack of LSTM or GRU nodes, with the reshapes between and around them, becomes one node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.custom_ops.lstm_weights import pack_lstm_bias, pack_lstm_weight
from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    LSTM,
    MAX_LAYERS,
    PANEL_WIDTH,
    CellType,
    Direction,
    SequenceLayout,
)

from ...analysis.origins import (
    ConstantView,
    as_constant_view,
    depends_on,
    find_other_consumer,
)
from ...analysis.sizes import Undecidable
from ...analysis.views import View, iter_downstream_views
from ...ir.constants import Array
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Tensor,
    get_producer,
    get_sole_consumer,
)
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, make_fused_name, require_kernel_type
from . import states

ACTIVATIONS = {CellType.LSTM: ["Sigmoid", "Tanh", "Tanh"], CellType.GRU: ["Sigmoid", "Tanh"]}
LENGTHS_INPUT, PEEPHOLES_INPUT = 4, 7


@dataclass(frozen=True)
class Layer:
    node: Node
    direction: Direction
    input_weight: ConstantView  # [directions, gates * hidden, K]
    recurrent_weight: ConstantView
    bias: ConstantView | None

    @property
    def hidden_size(self) -> int:
        return self.recurrent_weight.shape[2]

    @property
    def key(self) -> object:
        return self.input_weight.key, self.recurrent_weight.key


@dataclass(frozen=True)
class Destination:
    """A later form of a layer's output that the fused node can write."""

    tensor: Tensor
    layout: SequenceLayout
    absorbed: list[Node]


def fuse_stack(graph: Graph, first: Node) -> Replacement | None:
    if first.domain:
        return None
    element_type = require_kernel_type(graph, first.inputs[1])
    layers, old = [_read_layer(graph, first)], [first]
    while len(layers) < MAX_LAYERS and (following := _match_next_layer(graph, layers, old)):
        layers.append(following[0])
        old += [*following[1], following[0].node]
    nodes = [layer.node for layer in layers]

    data, input_layout = first.inputs[0], SequenceLayout.TIME_MAJOR
    if (transpose := get_producer(data, "Transpose")) and transpose.attrs.get("perm") == [1, 0, 2]:
        data, input_layout = transpose.inputs[0], SequenceLayout.BATCH_MAJOR
    lengths = first.get_optional_input(LENGTHS_INPUT)
    initial = states.make_initial_states(graph, nodes)
    spec = LSTM(
        *(
            layers[0].input_weight.shape[2],
            layers[0].hidden_size,
            len(layers),
            element_type,
            element_type,
            element_type,
        ),
        direction=layers[0].direction,
        input_layout=input_layout,
        has_lengths=lengths is not None,
        has_initial_states=bool(initial),
        cell=states.get_cell_type(first),
    )

    after: list[NewNode] = []
    if destinations := _list_destinations(graph, nodes[-1]):
        last = destinations[-1]
        output, spec = last.tensor, replace(spec, output_layout=last.layout)
        old += last.absorbed
    else:
        output = graph.add_variable(f"{first.name or spec.cell}_output")
        after += _split_directions(graph, spec, output, nodes[-1])
    final = states.make_final_states(graph, nodes, spec.direction_count)
    old += final.absorbed
    fused = FusedOp(
        make_fused_name(graph, first),
        replace(spec, outputs_states=bool(final.outputs)),
        (*_make_constants(graph, spec, layers), data, *[lengths] * spec.has_lengths, *initial),
        (output, *final.outputs),
        tuple(op for node in old for op in node.replaces or [node.op]),
    )
    return Replacement(old, [fused.build(graph), *after, *final.added])


def _read_layer(graph: Graph, node: Node) -> Layer:
    _require_default_attributes(node)
    input_weight, recurrent_weight, bias = (
        _read_parameter(graph, node, index) for index in (1, 2, 3)
    )
    direction = node.attrs.get("direction", "forward")
    if not input_weight or not recurrent_weight or direction not in tuple(Direction):
        raise MatchFailure(f"it lacks a weight, or direction={direction} is invalid")
    hidden = node.attrs.get("hidden_size", 0)
    gate_count = states.get_cell_type(node).gate_count
    leading = 1 + (direction == Direction.BIDIRECTIONAL), gate_count * hidden
    if (
        recurrent_weight.shape != (*leading, hidden)
        or input_weight.shape[:-1] != leading
        or 0 in input_weight.shape
        or (bias and bias.shape != (leading[0], 2 * leading[1]))
    ):
        raise MatchFailure(
            f"its weights are empty, or do not fit hidden_size={hidden} and direction={direction}"
        )
    if not np.isfinite(recurrent_weight.load()).all():
        raise MatchFailure(
            "its recurrent weight is not finite, and the kernels skip its product with a zero state"
        )
    for weight in (
        input_weight,
        recurrent_weight,
    ):  # another LSTM will come to share the packed weight
        if consumer := find_other_consumer(graph, weight, lambda other: other.is_op(node.op)):
            raise MatchFailure(f"{consumer} reads a weight too, so the file would hold it twice")
    return Layer(node, Direction(direction), input_weight, recurrent_weight, bias)


def _require_default_attributes(node: Node) -> None:
    names = [
        name.decode() if isinstance(name, bytes) else name
        for name in node.attrs.get("activations", [])
    ]
    expected = ACTIVATIONS[states.get_cell_type(node)]
    if [name.capitalize() for name in names] not in ([], expected, 2 * expected):
        raise MatchFailure(f"its activations are {', '.join(names)}, not {', '.join(expected)}")
    unsupported = {
        "it has linear_before_reset=0, which needs two dependent GEMMs in each step": (
            node.is_op("GRU") and not node.attrs.get("linear_before_reset")
        ),
        "it has peepholes": node.get_optional_input(PEEPHOLES_INPUT) is not None,
        "it has a clip": "clip" in node.attrs,
        "it couples the input and forget gates (input_forget)": node.attrs.get("input_forget"),
        "it has layout=1, which onnxruntime cannot run for the check": node.attrs.get("layout"),
    }
    if reason := next(filter(unsupported.get, unsupported), None):
        raise MatchFailure(reason)


def _read_parameter(graph: Graph, node: Node, index: int) -> ConstantView | None:
    if (tensor := node.get_optional_input(index)) is None:
        return None
    if not (value := as_constant_view(graph, tensor)):
        raise MatchFailure(f"'{tensor.name}' is not a constant")
    return value


def _match_next_layer(
    graph: Graph, layers: list[Layer], old: list[Node]
) -> tuple[Layer, list[Node]] | None:
    """The layer that is the last one's only consumer, and the nodes between them."""
    top = layers[-1]
    for destination in _list_destinations(graph, top.node):
        node = get_sole_consumer(graph, destination.tensor, top.node.op)
        if not node or destination.layout is not SequenceLayout.TIME_MAJOR:
            continue
        try:
            layer = _read_layer(graph, node)
        except MatchFailure:  # reported when the rule visits that node
            return None
        fits = (
            (layer.direction, layer.hidden_size) == (top.direction, top.hidden_size)
            and layer.input_weight.shape[2] == top.recurrent_weight.shape[0] * top.hidden_size
            and _get_lengths_key(node) == _get_lengths_key(top.node)
            and all(layer.key != other.key for other in layers)  # or it would be stored twice
            and node.outputs[0].name not in graph.excluded_nodes
            and not depends_on(
                graph, states.list_nonzero_states(node), [*old, *destination.absorbed]
            )
        )
        return (layer, destination.absorbed) if fits else None
    return None


def _get_lengths_key(node: Node) -> str:
    """Each layer may have its own cast of the same lengths."""
    lengths = node.get_optional_input(LENGTHS_INPUT)
    if lengths is None:
        return ""
    cast = get_producer(lengths, "Cast")
    return str((cast.inputs[0] if cast else lengths).name)


def _list_destinations(graph: Graph, node: Node) -> list[Destination]:
    shape = graph.get_shape(node.outputs[0])
    if shape is None or len(shape) != 4:
        return []
    steps, directions, batch, hidden = shape
    forms = {
        SequenceLayout.TIME_MAJOR: ([0, 2, 1, 3], (steps, batch, directions * hidden)),
        SequenceLayout.BATCH_MAJOR: ([2, 0, 1, 3], (batch, steps, directions * hidden)),
    }
    try:
        layouts = {
            replace(View.make_contiguous(shape).transpose(order), shape=merged): layout
            for layout, (order, merged) in reversed(forms.items())
        }
    except Undecidable:
        return []
    return [
        Destination(tensor, layouts[view], absorbed)
        for tensor, view, absorbed in iter_downstream_views(graph, node.outputs[0])
        if view in layouts
    ]


def _split_directions(graph: Graph, spec: LSTM, output: Tensor, node: Node) -> list[NewNode]:
    """Gives the node's own [steps, directions, batch, hidden] output, if that is read."""
    if not graph.is_used(node.outputs[0]):
        return []
    split = graph.add_variable(f"{output.name}_directions")
    sizes = graph.add_literal("sizes", [0, 0, spec.direction_count, spec.hidden_size])
    return [
        NewNode(Node("Reshape"), [output, sizes], [split]),
        NewNode(Node("Transpose", perm=[0, 2, 1, 3]), [split], [node.outputs[0]]),
    ]


def _make_constants(graph: Graph, spec: LSTM, layers: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    def pack() -> Array:
        pairs = (zip(x.input_weight.load(), x.recurrent_weight.load(), strict=True) for x in layers)
        matrices = (matrix.T for sides in pairs for side in sides for matrix in side)
        return pack_lstm_weight(matrices, spec.cell)

    no_bias = np.zeros((spec.direction_count, 2, spec.cell.gate_count * spec.hidden_size))
    halves = [x.bias.load().reshape(no_bias.shape) if x.bias else no_bias for x in layers]
    bias = pack_lstm_bias(np.concatenate([half.astype(float) for half in halves]), spec.cell)
    weight = LazyArray(pack, (spec.weight_rows, PANEL_WIDTH), to_numpy_dtype(spec.weight_type))
    key = "lstm", *(layer.key for layer in layers)
    return graph.add_constant("lstm_weight", key, weight), graph.add_literal(
        "lstm_bias", bias, np.float32
    )


RULE = Rule("lstm", ("LSTM", "GRU"), fuse_stack)
