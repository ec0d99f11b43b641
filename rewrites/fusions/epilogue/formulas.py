"""Activations that the graph decomposes into primitive ops, in any order of terms and factors.

Each value that depends on x and constants alone is reduced to one form, `offset(x) + factor(x) *
nonlinearity(argument(x))` with polynomials, and compared with known activations.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from numpy.polynomial import Polynomial

from onnxopt.custom_ops.schema import ElementType, EpilogueOp, OperandKind, Operation

from ...ir.constants import get_scalar
from ...ir.graph import Graph, Node, Tensor, get_consumers, get_producer

MAX_NODES = 24  # the longest pattern variant seen has ten
MAX_DEGREE = 3

# Exporters round constants to the model's type, and two such errors may multiply.
TOLERANCES = {ElementType.F32: 1e-5, ElementType.F16: 1e-3, ElementType.BF16: 8e-3}

ZERO, ONE, X = Polynomial([0]), Polynomial([1]), Polynomial([0, 1])
GELU_TANH_ARGUMENT = math.sqrt(8 / math.pi) * (X + 0.044715 * X**3)


class Nonlinearity(Enum):
    ERF = auto()
    EXP = auto()
    SIGMOID = auto()  # stands for Tanh too
    RAMP = auto()  # clips to [0, 1]
    STEP = auto()  # 1 above zero and 0 below


class NotAFormula(Exception):
    """The value cannot be written as a Formula."""


@dataclass(frozen=True)
class Formula:
    offset: Polynomial
    factor: Polynomial | None = None
    nonlinearity: Nonlinearity | None = None
    argument: Polynomial | None = None

    def __post_init__(self) -> None:
        if max(self.offset.degree(), (self.factor or ZERO).degree()) > MAX_DEGREE:
            raise NotAFormula

    def as_polynomial(self) -> Polynomial:
        if self.nonlinearity:
            raise NotAFormula
        return self.offset

    def as_number(self) -> float:
        if self.as_polynomial().trim().degree() > 0:
            raise NotAFormula
        return float(self.offset.coef[0])

    def __add__(self, other: "Formula") -> "Formula":
        nonlinear, plain = (self, other) if self.nonlinearity else (other, self)
        return replace(nonlinear, offset=nonlinear.offset + plain.as_polynomial())

    def __mul__(self, other: "Formula") -> "Formula":
        nonlinear, plain = (self, other) if self.nonlinearity else (other, self)
        scale = plain.as_polynomial()
        factor = None if nonlinear.factor is None else nonlinear.factor * scale
        return replace(nonlinear, offset=nonlinear.offset * scale, factor=factor)

    def __neg__(self) -> "Formula":
        return self * _make_constant(-1)


def _make_constant(number: float) -> Formula:
    if not math.isfinite(number):
        raise NotAFormula
    return Formula(ONE * number)


def _apply_nonlinearity(nonlinearity: Nonlinearity, x: Formula) -> Formula:
    return Formula(ZERO, ONE, nonlinearity, x.as_polynomial())


def _erf(x: Formula) -> Formula:
    is_decreasing = x.as_polynomial().coef[-1] < 0
    return (
        -_apply_nonlinearity(Nonlinearity.ERF, -x)
        if is_decreasing
        else _apply_nonlinearity(Nonlinearity.ERF, x)
    )


def _reciprocal(x: Formula) -> Formula:
    if (
        x.nonlinearity is Nonlinearity.EXP
        and x.offset == ONE
        and x.factor == ONE
        and x.argument is not None
    ):
        return Formula(ZERO, ONE, Nonlinearity.SIGMOID, -x.argument)
    return _make_constant(1 / x.as_number() if x.as_number() else math.inf)


def _power(base: Formula, exponent: Formula) -> Formula:
    if exponent.as_number() not in (2, 3):
        raise NotAFormula
    return Formula(base.as_polynomial() ** int(exponent.as_number()))


def _clip(x: Formula, *bounds: Formula) -> Formula:
    if len(bounds) != 2 or bounds[0].as_number() >= bounds[1].as_number():
        raise NotAFormula
    low, width = bounds[0], bounds[1] + -bounds[0]
    return low + width * _apply_nonlinearity(Nonlinearity.RAMP, (x + -low) * _reciprocal(width))


def _select(condition: Formula, if_true: Formula, if_false: Formula) -> Formula:
    """The branches must meet at the step, which makes > and >= the same."""
    gap = (if_true + -if_false).as_polynomial()
    if condition.nonlinearity is not Nonlinearity.STEP or gap(0) != 0:
        raise NotAFormula
    return if_false + condition * Formula(gap)


def _greater(left: Formula, right: Formula) -> Formula:
    return _apply_nonlinearity(Nonlinearity.STEP, left + -right)


UNARY: dict[str, Callable[[Formula], Formula]] = {
    "Identity": lambda x: x,
    "Neg": lambda x: -x,
    "Reciprocal": _reciprocal,
    "Erf": _erf,
    "Exp": lambda x: _apply_nonlinearity(Nonlinearity.EXP, x),
    "Sigmoid": lambda x: _apply_nonlinearity(Nonlinearity.SIGMOID, x),
    "Tanh": lambda x: (
        _apply_nonlinearity(Nonlinearity.SIGMOID, x * _make_constant(2)) * _make_constant(2)
        + _make_constant(-1)
    ),
}
BINARY: dict[str, Callable[[Formula, Formula], Formula]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a + -b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a * _reciprocal(b),
    "Pow": _power,
    "Max": lambda a, b: _select(_greater(a, b), a, b),
    "Greater": _greater,
    "GreaterOrEqual": _greater,
    "Less": lambda a, b: _greater(b, a),
    "LessOrEqual": lambda a, b: _greater(b, a),
}


def _evaluate(node: Node, operands: list[Formula]) -> Formula:
    if node.is_op(*UNARY):
        return UNARY[node.op](*operands)
    if node.is_op(*BINARY) and len(operands) == 2:
        return BINARY[node.op](*operands)
    if node.is_op("Clip"):
        return _clip(*operands)
    if node.is_op("Where") and operands[2].as_polynomial().degree() > 0:  # or NaN becomes a number
        return _select(*operands)
    if node.is_op("HardSigmoid"):
        alpha, beta = node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)
        return _apply_nonlinearity(
            Nonlinearity.RAMP, operands[0] * _make_constant(alpha) + _make_constant(beta)
        )
    raise NotAFormula


def _identify_activation(formula: Formula, tolerance: float) -> list[EpilogueOp] | None:
    """The epilogue ops for a formula that is a multiple of a known activation."""
    offset, factor, argument = formula.offset, formula.factor, formula.argument
    if factor is None or argument is None:
        return None

    def is_close(a: Polynomial, b: Polynomial) -> bool:
        a, b = a.trim(), b.trim()
        return len(a) == len(b) and np.allclose(a.coef, b.coef, rtol=tolerance, atol=0)

    def make_scaled(scale: float, operation: Operation, *parameters: float) -> list[EpilogueOp]:
        ops = [EpilogueOp(operation, parameters=parameters)]
        if abs(scale - 1) > tolerance:
            ops.append(EpilogueOp(Operation.MUL, OperandKind.SCALAR, parameters=(scale,)))
        return ops

    scale, slope = float(factor.deriv()(0)), float(argument.deriv()(0))
    if formula.nonlinearity is Nonlinearity.SIGMOID and all(
        map(is_close, (offset, factor, argument), (ZERO, ONE, X))
    ):
        return make_scaled(1, Operation.SIGMOID)
    if not scale or not is_close(factor, scale * X):
        return None
    if (
        formula.nonlinearity is Nonlinearity.ERF
        and is_close(offset, factor)
        and is_close(argument, X / math.sqrt(2))
    ):
        return make_scaled(2 * scale, Operation.GELU)
    if formula.nonlinearity is Nonlinearity.STEP and slope and is_close(argument, slope * X):
        inactive = float(offset.deriv()(0))
        above, below = (inactive + scale, inactive)[:: 1 if slope > 0 else -1]
        if is_close(offset, inactive * X) and above and below:
            return make_scaled(above, Operation.LEAKY_RELU, below / above)
        if is_close(offset, inactive * X) and above:
            return make_scaled(above, Operation.RELU)
    if not is_close(offset, ZERO):
        return None
    if formula.nonlinearity is Nonlinearity.RAMP and is_close(argument, X / 6 + 0.5):
        return make_scaled(scale, Operation.HARD_SWISH)
    if formula.nonlinearity is Nonlinearity.SIGMOID and is_close(argument, GELU_TANH_ARGUMENT):
        return make_scaled(scale, Operation.GELU_TANH)
    if formula.nonlinearity is Nonlinearity.SIGMOID and is_close(argument, X):
        return make_scaled(scale, Operation.SILU)
    if formula.nonlinearity is Nonlinearity.SIGMOID and is_close(argument, slope * X):
        return make_scaled(scale, Operation.QUICK_GELU, slope)
    return None


def match_decomposed_activation(
    graph: Graph, x: Tensor, element_type: ElementType
) -> tuple[list[Node], list[EpilogueOp]] | None:
    """The longest decomposed activation of `x`: its nodes in graph order, and its epilogue ops.

    One whose intermediate values have other consumers counts only if there is no other, so that the
    match failure is reported.
    """
    formulas = {x.name: Formula(X)}

    def get_formula(tensor: Tensor) -> Formula:
        if tensor.name in formulas:
            return formulas[tensor.name]
        number = get_scalar(graph, tensor, x)
        return _make_constant(math.nan if number is None else number)

    longest = longest_private = None
    pending = [(node.position, node) for node in get_consumers(x)]
    seen = set(get_consumers(x))
    while pending and len(formulas) <= MAX_NODES:
        _, node = heapq.heappop(pending)
        if not node.is_op(*UNARY, *BINARY, "Clip", "Where", "HardSigmoid"):
            continue
        try:
            formula = _evaluate(node, [get_formula(tensor) for tensor in node.inputs])
        except NotAFormula:
            continue
        result = node.outputs[0]
        formulas[result.name] = formula
        if ops := _identify_activation(formula, TOLERANCES[element_type]):
            nodes = _list_nodes_between(x, result, formulas)
            inner = [x, *(member.outputs[0] for member in nodes[:-1])]
            longest = nodes, ops
            if all(graph.is_used_only_by(value, nodes) for value in inner):
                longest_private = longest
        for consumer in set(result.outputs) - seen:
            seen.add(consumer)
            heapq.heappush(pending, (consumer.position, consumer))
    return longest_private or longest


def _list_nodes_between(x: Tensor, result: Tensor, formulas: dict[str, Formula]) -> list[Node]:
    nodes: set[Node] = set()
    pending = [result]
    while pending:
        tensor = pending.pop()
        node = get_producer(tensor)
        if tensor is not x and tensor.name in formulas and node is not None and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    return sorted(nodes, key=lambda node: node.position)
