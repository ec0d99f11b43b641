"""A declarative matcher for subgraphs that are a fixed formula.

A pattern is written as the expression that computes a tensor:

    op("Div", Var("x"), op("Sqrt", op("Add", Var("variance"), Scalar("epsilon"))))

The operands of a commutative op match in either order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .constants import get_scalar
from .graph import Graph, Node, Tensor, get_producer

COMMUTATIVE_OPS = ("Add", "Mul")
VARIADIC_OPS = ("Max", "Min", "Sum")  # further inputs would be operands too


@dataclass(frozen=True)
class Match:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # by the name of a Var
    scalars: Mapping[str, float] = field(default_factory=dict)  # by the name of a Scalar
    nodes: tuple[Node, ...] = ()  # each once, in pre-order from the root


class Pattern(ABC):
    def match(self, graph: Graph, tensor: Tensor) -> Match | None:
        """The first way in which the pattern computes `tensor`."""
        return next(self.iter_matches(graph, tensor), None)

    def iter_matches(self, graph: Graph, tensor: Tensor) -> Iterator[Match]:
        return self.extend_match(graph, Match(), tensor, tensor)

    @abstractmethod
    def extend_match(
        self, graph: Graph, match: Match, tensor: Tensor, sibling: Tensor
    ) -> Iterator[Match]:
        """Every extension of `match` to `tensor`, which an op combines with `sibling`."""

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Alternatives(self, other)


@dataclass(frozen=True)
class Var(Pattern):
    """Any tensor, or one that `pattern` computes. All uses of a name match the same tensor."""

    name: str
    pattern: Pattern | None = None

    def extend_match(
        self, graph: Graph, match: Match, tensor: Tensor, sibling: Tensor
    ) -> Iterator[Match]:
        if match.tensors.get(self.name, tensor) is tensor:
            match = replace(match, tensors={**match.tensors, self.name: tensor})
            if self.pattern:
                yield from self.pattern.extend_match(graph, match, tensor, sibling)
            else:
                yield match


@dataclass(frozen=True)
class Scalar(Pattern):
    """A constant of one element that cannot raise its sibling's rank.

    A number requires that value. A name binds any value, the same in all its uses.
    """

    value: float | str

    def extend_match(
        self, graph: Graph, match: Match, tensor: Tensor, sibling: Tensor
    ) -> Iterator[Match]:
        number = get_scalar(graph, tensor, sibling)
        if number is not None and isinstance(self.value, str):
            if match.scalars.get(self.value, number) == number:
                yield replace(match, scalars={**match.scalars, self.value: number})
        elif number == self.value:
            yield match


def op(op_type: str, *operands: Pattern | float) -> Pattern:
    """A standard op. Its attributes and further inputs, such as axes, are the rule's to check."""
    return _Op(op_type, tuple(x if isinstance(x, Pattern) else Scalar(x) for x in operands))


@dataclass(frozen=True)
class _Op(Pattern):
    op_type: str
    operands: tuple[Pattern, ...]

    def extend_match(
        self, graph: Graph, match: Match, tensor: Tensor, sibling: Tensor
    ) -> Iterator[Match]:
        node = get_producer(tensor, self.op_type)
        if node is None or len(node.inputs) < len(self.operands):
            return
        if self.op_type in VARIADIC_OPS and len(node.inputs) > len(self.operands):
            return
        if node not in match.nodes:
            match = replace(match, nodes=(*match.nodes, node))
        inputs = list(node.inputs)[: len(self.operands)]
        yield from self._match_operands(graph, match, inputs)
        if self.op_type in COMMUTATIVE_OPS:
            yield from self._match_operands(graph, match, inputs[::-1])

    def _match_operands(
        self, graph: Graph, match: Match, inputs: Sequence[Tensor], index: int = 0
    ) -> Iterator[Match]:
        if index == len(inputs):
            yield match
            return
        operand = self.operands[index]
        for extended in operand.extend_match(graph, match, inputs[index], inputs[index - 1]):
            yield from self._match_operands(graph, extended, inputs, index + 1)


@dataclass(frozen=True)
class _Alternatives(Pattern):
    first: Pattern
    second: Pattern

    def extend_match(
        self, graph: Graph, match: Match, tensor: Tensor, sibling: Tensor
    ) -> Iterator[Match]:
        yield from self.first.extend_match(graph, match, tensor, sibling)
        yield from self.second.extend_match(graph, match, tensor, sibling)
