"""Matches the forms in which exporters write `tokens[arange(batch), index]`."""

from dataclasses import dataclass

import numpy as np

from ...analysis.inference import get_tensor_info
from ...analysis.shape_rules import RESHAPING_OPS
from ...analysis.size_sources import expand_axis
from ...analysis.sizes import ONE, multiply_sizes
from ...ir.constants import is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Size, Tensor, TensorInfo, get_producer
from ...ir.pattern import Var, op
from .token_masks import changes_trailing_ones, trace_weights

SEQUENCE_RANGE = op("Range", 0, Var("batch"), 1)


@dataclass(frozen=True)
class TokenSelection:
    tokens: Tensor
    index: Tensor  # only its first axis may have a size other than 1
    batch: Size  # of the result, to which the index broadcasts
    weights: Tensor | None = None  # a mask, repeated along the features, that multiplies the tokens

    def build_index(self, graph: Graph, consumer: Node) -> Tensor:
        """The index as a vector of `batch` elements."""
        index, shape = self.index, graph.get_shape(self.index) or ()
        if len(shape) != 1:
            info = TensorInfo(graph.get_dtype(index), (multiply_sizes(shape),))
            index = graph.add_shared_op("Reshape", [index, graph.add_literal("sizes", [-1])], info)
        return expand_axis(graph, index, -1, self.batch, consumer)


def match_index_pairs(graph: Graph, node: Node) -> TokenSelection | None:
    """A GatherND of [sequence, index] pairs."""
    concat = get_producer(node.inputs[1], "Concat")
    if not concat or node.attrs.get("batch_dims", 0) or concat.attrs["axis"] not in (1, -1):
        return None
    if [(graph.get_shape(part) or ())[1:] for part in concat.inputs] != [(1,), (1,)]:
        return None
    sequences, index = (_skip_index_broadcast(graph, part) for part in concat.inputs)
    return _make_selection(graph, node, node.inputs[0], concat.inputs[0], sequences, index)


def match_flat_index(graph: Graph, node: Node) -> TokenSelection | None:
    """TorchScript's `tokens.flatten(0, 1)[index + arange(batch) * length]`."""
    flatten = get_producer(node.inputs[0], *RESHAPING_OPS)
    if not flatten or node.attrs.get("axis", 0) not in (0, -2):
        return None
    tokens = flatten.inputs[0]
    shape, flat_shape, index_shape = (graph.get_shape(x) or () for x in (tokens, *node.inputs))
    if (len(shape), len(index_shape)) != (3, 1) or flat_shape[1:] != shape[2:]:
        return None
    if not (operands := _split_flat_index(graph, node.inputs[1], shape[1])):
        return None
    selection = _make_selection(graph, node, tokens, node.inputs[1], *operands)
    if selection and _find_index_limit(graph, selection.index) != shape[1]:
        raise MatchFailure(f"'{selection.index.name}' may select a row of another sequence")
    return selection


def match_repeated_index(graph: Graph, node: Node) -> TokenSelection | None:
    """`gather(tokens, 1, index).squeeze(1)`, with an index that repeats along the features.

    sentence-transformers gathers from `tokens * mask`.
    """
    gather = get_producer(node.inputs[0], "GatherElements")
    if not gather or gather.attrs.get("axis", 0) not in (1, -2):
        return None
    tokens, index = gather.inputs
    shape, result = (graph.get_shape(x) or () for x in (tokens, node.outputs[0]))
    if len(shape) != 3 or result[1:] != shape[2:] or graph.get_dtype(index) != np.int64:
        return None
    batch = result[0]
    if graph.get_shape(index) != (batch, ONE, shape[2]):
        return None
    while multiply_sizes((graph.get_shape(index) or ())[1:]) != 1:
        repeat = get_producer(index, "Tile", "Expand", *RESHAPING_OPS)
        if not repeat or not _keeps_first_axis(graph, repeat):
            return None
        index = repeat.inputs[0]
    mul = get_producer(tokens, "Mul")
    for factor, weights in (mul.inputs, mul.inputs[::-1]) if mul else ():
        shapes = [graph.get_shape(x) or () for x in (factor, weights)]
        is_mask = len(shapes[1]) == 3 and trace_weights(graph, weights) is not None
        if is_mask and shapes[0][2:] == shape[2:]:
            return TokenSelection(factor, index, batch, weights)
    return TokenSelection(tokens, index, batch)


def _keeps_first_axis(graph: Graph, node: Node) -> bool:
    before, after = (graph.get_shape(x) or () for x in (node.inputs[0], node.outputs[0]))
    return before[:1] == after[:1] and (node.op != "Expand" or len(before) == len(after))


def _split_flat_index(graph: Graph, tensor: Tensor, length: Size) -> tuple[Tensor, Tensor] | None:
    """`sequences` and `index` of `index + sequences * length`."""
    add = get_producer(tensor, "Add")
    for index, offsets in (add.inputs, add.inputs[::-1]) if add else ():
        mul = get_producer(offsets, "Mul")
        for sequences, factor in (mul.inputs, mul.inputs[::-1]) if mul else ():
            if _get_size_value(graph, factor) == length:
                return sequences, index
    return None


def _find_index_limit(graph: Graph, index: Tensor) -> Size | None:
    """A size n such that `0 <= index < n`."""
    if node := get_producer(index, "ArgMax"):
        shape = graph.get_shape(node.inputs[0])
        return shape[node.attrs.get("axis", 0)] if shape else None
    node = get_producer(index, "Mod")
    return _get_size_value(graph, node.inputs[1]) if node and not node.attrs.get("fmod") else None


def _get_size_value(graph: Graph, tensor: Tensor) -> Size | None:
    value = get_tensor_info(graph, tensor).value
    return value.item() if value is not None and value.size == 1 else None


def _make_selection(
    graph: Graph, node: Node, tokens: Tensor, broadcast: Tensor, sequences: Tensor, index: Tensor
) -> TokenSelection | None:
    """`broadcast` is the tensor to whose length the graph broadcasts `sequences`."""
    shapes = [graph.get_shape(tensor) for tensor in (tokens, broadcast, node.outputs[0])]
    if not all(shapes) or graph.get_shape(index) is None or graph.get_dtype(index) != np.int64:
        return None
    if not _is_sequence_range(graph, sequences):
        return None
    token_batch, broadcast_size, batch = ((shape or ())[0] for shape in shapes)
    # A range of one element that broadcasts would select only from the first sequence.
    if multiply_sizes(graph.get_shape(sequences) or ()) not in (broadcast_size, token_batch):
        raise MatchFailure(f"'{sequences.name}' may have fewer elements than '{index.name}'")
    return TokenSelection(tokens, index, batch)


def _is_sequence_range(graph: Graph, tensor: Tensor) -> bool:
    if not is_constant(tensor):
        return bool(SEQUENCE_RANGE.match(graph, tensor))
    values = load_values(tensor).ravel()
    return np.array_equal(values, np.arange(values.size))


def _skip_index_broadcast(graph: Graph, tensor: Tensor) -> Tensor:
    while node := get_producer(tensor):
        is_vector_expand = node.is_op("Expand") and len(graph.get_shape(tensor) or ()) == 1
        if not is_vector_expand and not changes_trailing_ones(graph, node):
            break
        tensor = node.inputs[0]
    return tensor
