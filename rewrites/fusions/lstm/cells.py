"""Recognizes one step of an LSTM by its arithmetic, however the gates' matmuls are grouped.

Each gate is a bias plus matmuls of values with blocks of constant matrices.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ...analysis.origins import ConstantView, as_constant_view
from ...analysis.views import get_column_range
from ...ir.constants import Array
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_consumers, get_producer
from ...ir.pattern import Var, op

CELL_TO_NEXT_HIDDEN_OPS = ("Mul", "Add", "Tanh", "Mul")
MAX_GATE_NODES = 16
INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CANDIDATE = range(4)  # ONNX's order
GATE_NAMES = {
    OUTPUT_GATE: "output",
    FORGET_GATE: "forget",
    INPUT_GATE: "input",
    CANDIDATE: "candidate",
}

_RETAINED = op("Mul", op("Sigmoid", Var("forget")), Var("previous_cell"))
_UPDATE = op("Mul", op("Sigmoid", Var("input")), op("Tanh", Var("candidate")))
_CELL = Var("cell", op("Add", _RETAINED, _UPDATE) | _UPDATE)  # a zero state may be folded away
HIDDEN_PATTERN = op("Mul", op("Sigmoid", Var("output")), op("Tanh", _CELL))


@dataclass(frozen=True, eq=False)
class WeightBlock:
    """Some rows and columns of a weight."""

    weight: ConstantView
    transposed: bool
    rows: slice
    columns: slice

    def load(self) -> Array:
        values = self.weight.load()
        return (values.T if self.transposed else values)[self.rows, self.columns]

    @property
    def key(self) -> object:
        rows, columns = self.rows, self.columns
        return self.weight.key, self.transposed, rows.start, rows.stop, columns.start, columns.stop


@dataclass
class Gate:
    bias: Array  # float64
    matmuls: list[tuple[Tensor, WeightBlock]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class GateInput:
    """A value that the gates multiply, with each gate's weight block."""

    value: Tensor
    blocks: dict[int, WeightBlock]

    def has_weights_of(self, other: "GateInput") -> bool:
        pairs = ((block, other.blocks[gate]) for gate, block in self.blocks.items())
        return all(a.key == b.key or np.array_equal(a.load(), b.load()) for a, b in pairs)

    def load(self) -> Array:
        """As ONNX has it: [gates * hidden, K]."""
        return np.concatenate([self.blocks[gate].load().T for gate in sorted(self.blocks)])


@dataclass(frozen=True, eq=False)
class Cell:
    hidden: Tensor
    cell: Tensor
    previous_cell: Tensor | None  # None where a zero has been folded away, with the forget gate
    gate_inputs: list[GateInput]
    biases: dict[int, Array]
    nodes: list[Node]


def match_cell(graph: Graph, root: Node) -> Cell | None:
    """The cell whose hidden state `root` computes. Raises MatchFailure for unsupported gates."""
    if not (match := HIDDEN_PATTERN.match(graph, root.outputs[0])):
        return None
    tensors = match.tensors

    shape = graph.get_shape(root.outputs[0])
    if shape is None or len(shape) != 2 or not shape[1].is_Integer or 0 in shape:
        raise MatchFailure(
            "the hidden state is empty, or not known to be a matrix of a fixed width"
        )
    gates = {
        gate_index: _read_gate(graph, tensors[name], int(shape[1]))
        for gate_index, name in GATE_NAMES.items()
        if name in tensors
    }
    nodes = [*match.nodes, *(node for gate in gates.values() for node in gate.nodes)]
    biases = {gate_index: gate.bias for gate_index, gate in gates.items()}
    cell, previous = tensors["cell"], tensors.get("previous_cell")
    return Cell(root.outputs[0], cell, previous, _group_gate_inputs(gates), biases, nodes)


def _group_gate_inputs(gates: dict[int, Gate]) -> list[GateInput]:
    gate_inputs = {value.name: GateInput(value, {}) for value, _ in gates[INPUT_GATE].matmuls}
    for gate_index, gate in gates.items():
        if sorted(value.name for value, _ in gate.matmuls) != sorted(gate_inputs):
            raise MatchFailure("the gates do not all multiply the same values, once each")
        for value, block in gate.matmuls:
            gate_inputs[value.name].blocks[gate_index] = block
    return list(gate_inputs.values())


def iter_next_cells(graph: Graph, cell: Cell) -> Iterator[Cell]:
    """The cells that may take this one's cell state."""
    values = [cell.cell]
    for op_type in CELL_TO_NEXT_HIDDEN_OPS:
        nodes = [node for value in values for node in get_consumers(value) if node.is_op(op_type)]
        values = [node.outputs[0] for node in nodes]
    return filter(None, (try_match_cell(graph, node) for node in nodes))


def try_match_cell(graph: Graph, root: Node) -> Cell | None:
    try:
        return match_cell(graph, root)
    except MatchFailure:
        return None


def _read_gate(graph: Graph, preactivation: Tensor, size: int) -> Gate:
    gate = Gate(np.zeros(size))
    _add_term(graph, gate, preactivation, slice(0, size), size)
    return gate


def _add_term(graph: Graph, gate: Gate, term: Tensor, columns: slice, width: int) -> None:
    """Adds some of a term's columns. Unless it is a bias, it must have `width` in all."""
    node = get_producer(term)
    if bias := as_constant_view(graph, term):
        gate.bias += _get_bias_row(term, bias, width)[columns]
        return
    shape = graph.get_shape(term) or ()
    if not node or shape[1:] != (width,) or len(gate.nodes) == MAX_GATE_NODES:
        raise _make_term_failure(term)
    gate.nodes.append(node)
    if node.is_op("Add", "Sum"):
        for operand in node.inputs:
            _add_term(graph, gate, operand, columns, width)
    elif column_range := get_column_range(graph, term):
        source_width = (graph.get_shape(node.inputs[0]) or ())[-1]
        if not source_width.is_Integer:
            raise _make_term_failure(term)
        shifted = slice(columns.start + column_range[0], columns.stop + column_range[0])
        _add_term(graph, gate, node.inputs[0], shifted, int(source_width))
    elif node.is_op("MatMul", "Gemm"):
        _add_matmul(graph, gate, node, columns)
        if (addend := node.get_optional_input(2)) is not None:
            _add_term(graph, gate, addend, columns, width)
    else:
        raise _make_term_failure(term)


def _make_term_failure(term: Tensor) -> MatchFailure:
    return MatchFailure(
        f"a gate adds '{term.name}', which is neither a bias nor a MatMul with a weight"
    )


def _get_bias_row(term: Tensor, bias: ConstantView, width: int) -> Array:
    """An exporter that folds a MatMul with zeros leaves one bias for each sequence."""
    rows = np.atleast_2d(bias.load().astype(np.float64))
    if rows.ndim > 2 or not len(rows) or rows.shape[1] not in (1, width) or (rows != rows[0]).any():
        raise _make_term_failure(term)
    return np.broadcast_to(rows[0], width)


def _add_matmul(graph: Graph, gate: Gate, node: Node, columns: slice) -> None:
    data, weight = node.inputs[0], as_constant_view(graph, node.inputs[1])
    if not weight or len(weight.shape) != 2:
        raise MatchFailure(f"the weight '{node.inputs[1].name}' is not a constant matrix")
    if node.attrs.get("transA") or {node.attrs.get(name, 1) for name in ("alpha", "beta")} != {1}:
        raise MatchFailure(f"Gemm '{node.label}' scales a term, or transposes its input")
    transposed = bool(node.attrs.get("transB"))
    parts, k_size = [data], weight.shape[transposed]
    ends = [k_size]
    if (concat := get_producer(data, "Concat")) and concat.attrs["axis"] in (1, -1):
        widths = [(graph.get_shape(part) or (None,))[-1] for part in concat.inputs]
        if (
            all(width is not None and width.is_Integer for width in widths)
            and sum(widths) == k_size
        ):
            parts, ends = list(concat.inputs), list(accumulate(map(int, widths)))
            gate.nodes.append(concat)
    for part, rows in zip(parts, map(slice, [0, *ends], ends), strict=True):
        gate.matmuls.append((part, WeightBlock(weight, transposed, rows, columns)))
