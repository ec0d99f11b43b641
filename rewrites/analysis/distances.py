"""Evaluates a [..., length, length] tensor whose elements depend only on `row - column`."""

from contextlib import suppress

import numpy as np

from ..ir.constants import Array, is_constant, load_values
from ..ir.evaluation import evaluate_node
from ..ir.graph import Graph, Node, Size, Tensor, get_producer
from .elements import ElementEvaluator, make_index_symbols
from .inference import SHAPE_ERRORS
from .shape_rules import BROADCASTING_OPS, RESHAPING_OPS
from .sizes import Undecidable
from .views import get_subview_bounds

# Of a varying length. One int64 matrix of a longer sequence would take more than 512 GiB.
MAX_DISTANCE = 2**18
ELEMENTWISE_OPS = (
    *BROADCASTING_OPS,
    *("Abs", "Cast", "Ceil", "Clip", "Floor", "Log", "Neg", "Not", "Sign"),
)


class DistanceEvaluator:
    """A result has one element for each distance from `-max_distance` to `max_distance`."""

    def __init__(self, graph: Graph, length: Size) -> None:
        self._graph, self._length = graph, length
        self.max_distance = int(length) - 1 if length.is_Integer else MAX_DISTANCE
        self._distances = np.arange(-self.max_distance, self.max_distance + 1)
        self._by_tensor: dict[str, Array] = {}
        self._by_formula: dict[object, Array] = {}  # every layer repeats the last few nodes

    def evaluate(self, tensor: Tensor) -> Array:
        """Raises Undecidable if the elements may depend on anything but the distance."""
        if tensor.name not in self._by_tensor:
            if (self._graph.get_shape(tensor) or ())[-2:] != (self._length,) * 2:
                raise Undecidable
            node = get_producer(tensor)
            if is_constant(tensor):
                self._by_tensor[tensor.name] = self._read_diagonals(load_values(tensor))
            elif node and not node.domain:
                self._by_tensor[tensor.name] = self._evaluate_node(node, tensor)
            else:
                raise Undecidable
        return self._by_tensor[tensor.name]

    def _read_diagonals(self, values: Array) -> Array:
        if values.size == 0:
            raise Undecidable
        matrix, positions = values.reshape(-1, *values.shape[-2:])[0], np.arange(values.shape[-1])
        diagonals = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])
        if (values != diagonals[positions[:, None] - positions + self.max_distance]).any():
            raise Undecidable
        return diagonals

    def _evaluate_node(self, node: Node, result: Tensor) -> Array:
        if node.op == "Slice":
            get_subview_bounds(self._graph, node, result)  # rejects a step, which may reverse
        if node.op in (*RESHAPING_OPS, "Expand", "Tile", "Slice"):  # these keep the last two axes
            return self.evaluate(node.inputs[0])
        if node.op == "Sub" and (sign := self._match_distance(result)):
            return (sign * self._distances).astype(self._graph.get_dtype(result))
        if node.op not in ELEMENTWISE_OPS:
            raise Undecidable
        operands = [tensor for tensor in node.inputs if not tensor.is_empty()]
        scalars = {t.name: load_values(t) for t in operands if _is_scalar_constant(t)}
        vectors = {t.name: self.evaluate(t) for t in operands if t.name not in scalars}
        keys = (
            scalars[t.name].tobytes() if t.name in scalars else id(vectors.get(t.name))
            for t in node.inputs
        )
        if (formula := (node.op, repr(node.attrs), *keys)) not in self._by_formula:
            values = vectors | {name: value.reshape(()) for name, value in scalars.items()}
            arrays = evaluate_node(self._graph, node, [self._graph.get_dtype(result)], values)
            if arrays is None:
                raise Undecidable
            self._by_formula[formula] = np.broadcast_to(arrays[0], self._distances.shape)
        return self._by_formula[formula]

    def _match_distance(self, tensor: Tensor) -> int:
        """1 if its elements are `row - column`, -1 for the reverse, and otherwise 0."""
        if self._graph.get_dtype(tensor) not in (np.int32, np.int64):
            return 0
        index = make_index_symbols(self._graph.get_shape(tensor) or ())
        with suppress(*SHAPE_ERRORS):
            element = ElementEvaluator(self._graph).evaluate(tensor, index)
            return {index[-2] - index[-1]: 1, index[-1] - index[-2]: -1}.get(element, 0)
        return 0


def _is_scalar_constant(tensor: Tensor) -> bool:
    return is_constant(tensor) and set(tensor.shape) <= {1}
