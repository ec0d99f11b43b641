"""Converts between a sequence and its steps, so that nothing is left between unrolled layers."""

from collections.abc import Sequence

import sympy

from onnxopt.custom_ops.schema import Direction

from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.sizes import multiply_sizes
from ...analysis.views import find_split_sources
from ...ir.constants import get_integer_list
from ...ir.graph import (
    Graph,
    NewNode,
    Node,
    Shape,
    Tensor,
    TensorInfo,
    get_consumers,
    get_producer,
    skip_producers,
)
from ...ir.rule import Replacement, Rule

SWAP_LEADING_AXES = [1, 0, 2]


def make_reshape_target(graph: Graph, result: Tensor) -> Tensor:
    """The target of the Reshape that gives `result`, of whose sizes only the batch may vary."""
    return _make_sizes(graph, graph.get_shape(result) or ())


def _make_sizes(graph: Graph, shape: Shape) -> Tensor:
    return graph.add_literal("sizes", [int(size) if size.is_Integer else -1 for size in shape])


def add_reshape(graph: Graph, tensor: Tensor, shape: Shape) -> Tensor:
    info = TensorInfo(graph.get_dtype(tensor), shape)
    return graph.add_shared_op("Reshape", [tensor, _make_sizes(graph, shape)], info)


def _swap_leading_axes(graph: Graph, sequence: Tensor) -> Tensor:
    first, second, width = graph.get_shape(sequence) or ()
    info = TensorInfo(graph.get_dtype(sequence), (second, first, width))
    return graph.add_shared_op("Transpose", [sequence], info, perm=SWAP_LEADING_AXES)


def stack_steps(graph: Graph, steps: Sequence[Tensor]) -> Tensor:
    """A time-major sequence of these [batch, width] values: where possible, their source."""
    batch, width = graph.get_shape(steps[0]) or ()
    count = sympy.Integer(len(steps))
    for source, axis in find_split_sources(graph, steps):
        if (axis, graph.get_shape(source)) == (0, (count, batch, width)):
            return source
        if (axis, graph.get_shape(source)) == (1, (batch, count, width)):
            return _swap_leading_axes(graph, source)
    return add_reshape(graph, graph.add_shared_op("Concat", steps, axis=0), (count, batch, width))


def _get_generated_lstm(sequence: Tensor) -> Node | None:
    """The LSTM that replaced unrolled cells, if `sequence` is its time-major output."""
    reshape = get_producer(sequence, "Reshape")
    if reshape is None or reshape.source is not None:
        return None
    node = get_producer(reshape.inputs[0], "LSTM")
    return node if node and node.source is None else None


def replace_concat_of_steps(graph: Graph, concat: Node) -> Replacement | None:
    """A Concat of all the steps is the sequence itself, in one of two orders."""
    result, parts = concat.outputs[0], list(concat.inputs)
    gather = get_producer(skip_producers(parts[0], *RESHAPING_OPS), "Gather")
    if concat.domain or not gather or not _get_generated_lstm(gather.inputs[0]):
        return None
    shape, part = graph.get_shape(result), graph.get_shape(parts[0])
    if not shape or not part or sum(not size.is_Integer for size in shape) > 1:
        return None
    for sequence, axis in find_split_sources(graph, parts):
        if axis != 0 or not _get_generated_lstm(sequence):
            continue
        steps, batch, _ = graph.get_shape(sequence) or ()
        outer = multiply_sizes(part[: concat.attrs["axis"]])
        if steps == len(parts) and outer in (1, batch):
            ordered = sequence if outer == 1 else _swap_leading_axes(graph, sequence)
            reshape = NewNode(
                Node("Reshape"), [ordered, make_reshape_target(graph, result)], [result]
            )
            return Replacement([concat], [reshape])
    return None


def read_final_state(graph: Graph, gather: Node) -> Replacement | None:
    """The last step is also the final state. Read so, it lets the next layer join the stack."""
    sequence = gather.inputs[0]
    node = _get_generated_lstm(sequence) if gather.source is None else None
    if node is None or not any(consumer.is_op("LSTM") for consumer in get_consumers(sequence)):
        return None
    last = (
        0
        if node.attrs["direction"] == Direction.REVERSE
        else (graph.get_shape(sequence) or ())[0] - 1
    )
    if get_integer_list(gather, "indices", 1) != [last]:
        return None
    inputs = [node.outputs[1], graph.add_literal("step", 0)]
    return Replacement([gather], [NewNode(Node("Gather"), inputs, list(gather.outputs))])


RULES = (
    Rule("lstm", ("Concat",), replace_concat_of_steps),
    Rule("lstm", ("Gather",), read_final_state),
)
