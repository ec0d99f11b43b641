"""A chain of unrolled cells becomes one of ONNX's LSTM nodes, which `lstm.py` then fuses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import sympy

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import LSTM_GATES, Direction, ElementType

from ...analysis.origins import depends_on, find_other_consumer, is_zero
from ...analysis.size_sources import expand_axis
from ...analysis.sizes import ONE
from ...analysis.views import find_split_sources
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Shape,
    Size,
    Tensor,
    TensorInfo,
    get_producer,
)
from ...ir.rule import Replacement, Rule
from ..fused_op import (
    list_replaced_ops,
    make_fused_name,
    require_kernel_type,
)
from .cells import (
    Cell,
    GateInput,
    iter_next_cells,
    match_cell,
    try_match_cell,
)
from .steps import add_reshape, make_reshape_target, stack_steps


@dataclass(frozen=True)
class TimeStep:
    cell: Cell
    inputs: list[GateInput]  # in the same order at every step
    recurrent: GateInput | None  # None where a MatMul with zeros has been folded away


def fuse_chain(graph: Graph, root: Node) -> Replacement | None:
    first = match_cell(graph, root)
    if not first or _has_previous_step(graph, first):
        return None
    element_type, steps = require_kernel_type(graph, first.hidden), _match_chain(graph, first)
    hidden = [step.cell.hidden for step in steps]
    old = _list_replaced_nodes(steps)
    shape = graph.get_shape(first.hidden) or ()
    _require_fusable(graph, steps, old, shape)

    inputs = [[step.inputs[i].value for step in steps] for i in range(len(steps[0].inputs))]
    is_reverse = any(find_split_sources(graph, inputs[0][::-1]))
    if is_reverse:
        inputs, hidden = [item[::-1] for item in inputs], hidden[::-1]
    initial = steps[0].recurrent and steps[0].recurrent.value, first.previous_cell
    data = _concat_features(graph, [_stack_inputs(graph, item, shape[0], root) for item in inputs])
    states = [_make_initial_state(graph, state, shape, root) for state in initial]

    def add_variable(prefix: str, *leading: int) -> Tensor:
        sizes = (*map(sympy.Integer, leading), *shape)
        return graph.add_variable(f"lstm_{prefix}", TensorInfo(to_numpy_dtype(element_type), sizes))

    direction = Direction.REVERSE if is_reverse else Direction.FORWARD
    node = Node(
        "LSTM", make_fused_name(graph, root), hidden_size=int(shape[1]), direction=str(direction)
    )
    node.replaces = list(list_replaced_ops(old))
    y, sequence = add_variable("y", len(steps), 1), add_variable("sequence", len(steps))
    final = add_variable("hidden", 1), add_variable("cell", 1)
    operands = [
        data,
        *_make_parameters(graph, steps[1], element_type),
        gs.Variable.empty(),
        *states,
    ]
    new = [
        NewNode(node, operands, [y, *final]),
        NewNode(Node("Reshape"), [y, make_reshape_target(graph, sequence)], [sequence]),
    ]
    old_nodes = set(old)
    gathers = [(sequence, time, value) for time, value in enumerate(hidden)]
    for source, index, value in (*gathers, (final[1], 0, steps[-1].cell.cell)):
        if not graph.is_used_only_by(value, old_nodes):
            new.append(NewNode(Node("Gather"), [source, graph.add_literal("step", index)], [value]))
    return Replacement(old, new)


def _has_previous_step(graph: Graph, cell: Cell) -> bool:
    """Such a cell is left to the chain's first, which has already reported any match failure."""
    roots = (get_producer(term.value, "Mul") for term in cell.gate_inputs)
    earlier = (try_match_cell(graph, root) for root in roots if root)
    return any(before and _match_next_step(before, cell) for before in earlier)


def _match_chain(graph: Graph, first: Cell) -> list[TimeStep]:
    steps: list[TimeStep] = []
    cell = first
    while pair := next(
        filter(None, (_match_next_step(cell, later) for later in iter_next_cells(graph, cell))),
        None,
    ):
        matching, step = pair
        if steps:  # keep the order of the inputs
            order = [
                matching.inputs.index(term) for term in steps[-1].inputs if term in matching.inputs
            ]
            if len(order) < len(step.inputs):
                break
            step = TimeStep(step.cell, [step.inputs[index] for index in order], step.recurrent)
        steps += [step] if steps else [matching, step]
        cell = step.cell
    if not steps:
        raise MatchFailure("no next step takes this cell's states and has the same weights")
    return steps


def _match_next_step(before: Cell, cell: Cell) -> tuple[TimeStep, TimeStep] | None:
    """Both cells as steps, if the second continues the first."""
    recurrent = next((term for term in cell.gate_inputs if term.value is before.hidden), None)
    if cell.previous_cell is not before.cell or recurrent is None:
        return None
    if any(np.any(bias != cell.biases[gate]) for gate, bias in before.biases.items()):
        return None
    inputs, unmatched, earlier = (
        [t for t in cell.gate_inputs if t is not recurrent],
        list(before.gate_inputs),
        [],
    )
    for term in inputs:
        if not (matching := next((item for item in unmatched if item.has_weights_of(term)), None)):
            return None
        unmatched.remove(matching)
        earlier.append(matching)
    if (
        not inputs
        or len(unmatched) > 1
        or (unmatched and not unmatched[0].has_weights_of(recurrent))
    ):
        return None
    return TimeStep(before, earlier, unmatched[0] if unmatched else None), TimeStep(
        cell, inputs, recurrent
    )


def _list_replaced_nodes(steps: Sequence[TimeStep]) -> list[Node]:
    """A Concat of inputs alone may serve another chain too, and goes when nothing reads it."""
    hidden = {step.cell.hidden.name for step in steps}
    nodes = dict.fromkeys(node for step in steps for node in step.cell.nodes)
    return [n for n in nodes if n.op != "Concat" or any(t.name in hidden for t in n.inputs)]


def _require_fusable(
    graph: Graph, steps: Sequence[TimeStep], old: list[Node], shape: Shape
) -> None:
    inputs, old_nodes = [term.value for step in steps for term in step.inputs], set(old)
    if depends_on(graph, inputs, old_nodes):
        raise MatchFailure("a step's input depends on an earlier step's output")
    shapes = [graph.get_shape(value) or () for value in inputs]
    if any(len(item) != 2 or not item[1].is_Integer for item in shapes) or any(
        graph.get_shape(step.cell.hidden) != shape for step in steps
    ):
        raise MatchFailure("the steps are not known to have one batch size and fixed widths")
    if not all(np.isfinite(term.load()).all() for term in steps[1].cell.gate_inputs):
        raise MatchFailure("a weight is not finite, so a matmul with a zero state is not zero")
    weights = {
        block.weight.tensors[-1].name: block.weight
        for step in steps
        for term in step.cell.gate_inputs
        for block in term.blocks.values()
    }
    old_nodes.update(
        filter(None, (get_producer(t) for weight in weights.values() for t in weight.tensors))
    )
    for weight in weights.values():
        if consumer := find_other_consumer(graph, weight, old_nodes.__contains__):
            raise MatchFailure(f"{consumer} reads a weight too, so the file would hold it twice")


def _concat_features(graph: Graph, sequences: list[Tensor]) -> Tensor:
    if len(sequences) == 1:
        return sequences[0]
    shapes = [graph.get_shape(sequence) or () for sequence in sequences]
    shape = (*shapes[0][:2], sum(item[2] for item in shapes))
    return graph.add_shared_op(
        "Concat", sequences, TensorInfo(graph.get_dtype(sequences[0]), shape), axis=2
    )


def _stack_inputs(graph: Graph, steps: list[Tensor], batch: Size, root: Node) -> Tensor:
    """The cells broadcast their operands over the batch, which ONNX's LSTM does not do."""
    if len({graph.get_shape(step) for step in steps}) > 1:
        steps = [expand_axis(graph, step, -2, batch, root) for step in steps]
    return expand_axis(graph, stack_steps(graph, steps), -2, batch, root)


def _make_initial_state(graph: Graph, state: Tensor | None, shape: Shape, root: Node) -> Tensor:
    if state is None or is_zero(state):
        return gs.Variable.empty()
    state_shape = graph.get_shape(state)
    if state_shape is None:
        raise MatchFailure(f"the shape of '{state.name}' is unknown")
    if state_shape == shape:
        return add_reshape(graph, state, (ONE, *shape))
    rows = (ONE, ONE, *state_shape)[-2]
    sizes = graph.add_literal("sizes", [1, 1, int(shape[1])])
    info = TensorInfo(graph.get_dtype(state), (ONE, rows, shape[1]))
    return expand_axis(
        graph, graph.add_shared_op("Expand", [state, sizes], info), -2, shape[0], root
    )


def _make_parameters(graph: Graph, step: TimeStep, element_type: ElementType) -> list[Tensor]:
    """ONNX's W, R and B."""
    assert step.recurrent
    dtype, biases = to_numpy_dtype(element_type), step.cell.biases
    total = np.concatenate([biases[gate] for gate in range(LSTM_GATES)])
    rounded = total.astype(dtype).astype(float)  # the second bias takes what the first cannot hold
    bias = graph.add_literal("lstm_b", np.concatenate([rounded, total - rounded])[None], dtype)

    def add_weight(prefix: str, terms: list[GateInput]) -> Tensor:
        k_size = sum(int((graph.get_shape(term.value) or ())[1]) for term in terms)
        values = LazyArray(
            lambda: np.hstack([term.load() for term in terms])[None], (1, len(total), k_size), dtype
        )
        return graph.add_constant(prefix, (prefix, step.cell.hidden.name), values)

    return [add_weight("lstm_w", step.inputs), add_weight("lstm_r", [step.recurrent]), bias]


RULE = Rule("lstm", ("Mul",), fuse_chain)
