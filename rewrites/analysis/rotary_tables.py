"""Proves that a [batch, length, columns] tensor holds the cosines or sines of token positions."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import sympy

from ..ir.constants import Array, is_constant, load_values
from ..ir.graph import Graph, Node, Tensor, get_producer
from .elements import Element, ElementEvaluator, Index, make_index_symbols
from .shape_rules import RESHAPING_OPS
from .sizes import Undecidable

POSITION = sympy.Symbol("position", integer=True, nonnegative=True)
LOOKUP = sympy.Function("lookup")  # of a column of the table, at row POSITION
MOVING_OPS = (*RESHAPING_OPS, "Transpose", "Expand", "Tile")
SELECTING_OPS = ("Concat", "Slice", "Split", "Gather", "GatherElements")


@dataclass(frozen=True)
class PositionTable:
    positions: Tensor  # integers, with the table's batch and length axes and perhaps others of 1
    function: str  # "Cos" or "Sin" of `position * values`, or "lookup" for `values[position]`
    values: Array
    scale: float


def recover_position_table(graph: Graph, tensor: Tensor) -> PositionTable:
    """Raises one of SHAPE_ERRORS if the tensor is anything else."""
    *sizes, width = graph.get_shape(tensor) or ()
    rows = make_index_symbols(tuple(sizes))
    evaluator = _TableEvaluator(graph, {i: n for i, n in zip(rows, sizes, strict=True) if n != 1})
    columns = (evaluator.evaluate_column(tensor, (*rows, sympy.Integer(i))) for i in range(width))
    scales, calls = zip(*(element.as_coeff_Mul() for element in columns), strict=True)
    function = calls[0].func.__name__
    if len(set(scales)) > 1 or len({call.func for call in calls}) > 1:
        raise Undecidable
    if evaluator.positions is None or function not in ("Cos", "Sin", "lookup"):
        raise Undecidable
    arguments = [call.args[0] for call in calls]
    if function != "lookup":
        values = np.array([float(angle / POSITION) for angle in arguments], np.float32)
    elif evaluator.table is not None and scales[0] == 1:
        values = evaluator.table[:, list(map(int, arguments))]
    else:
        raise Undecidable
    return PositionTable(evaluator.positions, function, values, float(scales[0]))


class _TableEvaluator(ElementEvaluator):
    def __init__(self, graph: Graph, row_sizes: dict[Element, Element]) -> None:
        super().__init__(graph)
        self._row_sizes = row_sizes  # by the index of each leading axis whose size is not 1
        self._gathered_sizes: set[Element] = set()
        self._table_constant: Tensor | None = None
        self.positions: Tensor | None = None
        self.table: Array | None = None

    def evaluate_column(self, tensor: Tensor, index: Index) -> Element:
        self._steps = 0
        return self.evaluate(tensor, index)

    def evaluate(self, tensor: Tensor, index: Index) -> Element:
        if is_constant(tensor) and POSITION in index:
            return self._look_up(tensor, index)
        is_integer = self._graph.get_dtype(tensor) in (np.int32, np.int64)
        if not is_integer or is_constant(tensor):
            return super().evaluate(tensor, index)
        if get_producer(tensor, *MOVING_OPS):
            with suppress(Undecidable):  # an earlier tensor may hold the positions too
                return super().evaluate(tensor, index)
        axes = [pair for pair in zip(index, self._get_shape(tensor), strict=True) if pair[1] != 1]
        if axes != list(self._row_sizes.items()) or (self.positions or tensor) is not tensor:
            raise Undecidable
        self.positions = tensor
        return POSITION

    def _look_up(self, constant: Tensor, index: Index) -> Element:
        """A negative position counts from the end, so the rows must not have been sliced."""
        if self._table_constant is None:
            self._table_constant, self.table = constant, load_values(constant).squeeze()
        row, column = (i for i, size in zip(index, constant.shape, strict=True) if size != 1)
        assert self.table is not None
        is_whole = self._gathered_sizes == {len(self.table)}
        if constant is not self._table_constant or row != POSITION or not is_whole:
            raise Undecidable
        return LOOKUP(column)

    def _evaluate_node(self, node: Node, result: Tensor, index: Index) -> Element | None:
        if node.op in ("Cos", "Sin"):
            return sympy.Function(node.op)(self.evaluate(node.inputs[0], index))
        if node.op not in (*MOVING_OPS, *SELECTING_OPS, "Cast", "Mul"):
            return None
        if node.op.startswith("Gather") and not is_constant(node.inputs[1]):
            self._gathered_sizes.add(self._get_shape(node.inputs[0])[node.attrs.get("axis", 0)])
        element = super()._evaluate_node(node, result, index)
        # A large angle magnifies any other rounding than that of the op's one float32 product.
        dtype = self._graph.get_dtype(result)
        if element is not None and (element / POSITION).is_number and element != 0:
            is_second_product = node.op == "Mul" and all(
                self._evaluate_operand(node, index, i) != POSITION for i in (0, 1)
            )
            if is_second_product or (node.op in ("Cast", "Mul") and dtype != np.float32):
                raise Undecidable
        return element
