"""Normalization, with the sum before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from itertools import accumulate
from typing import Any, Self

from .base import Op, require, require_sizes, stored_as
from .types import ElementType, IndexType

MAX_TERMS = 4


class NormKind(StrEnum):
    LAYER = auto()
    RMS = auto()  # leaves the mean in
    L2 = auto()  # divides by the Euclidean norm, or by `epsilon` if that is larger
    SOFTMAX = auto()  # ignores `epsilon`


class TermKind(StrEnum):
    TENSOR = auto()  # one input, [..., features]
    LOOKUP = auto()  # a table and indices into its rows; negative ones count from the end
    # A table whose row i is added at index i of the other terms' last leading axis.
    POSITION = auto()


@dataclass(frozen=True)
class Term:
    """One addend of a Norm, stored as `tensor.f16` or `lookup.f32.i64`."""

    kind: TermKind
    element_type: ElementType
    index_type: IndexType | None = None

    def __post_init__(self) -> None:
        allowed = (IndexType.I32, IndexType.I64) if self.kind is TermKind.LOOKUP else (None,)
        require(self.index_type in allowed, f"malformed term {self}")

    def __str__(self) -> str:
        return ".".join(filter(None, (self.kind, self.element_type, self.index_type)))


def parse_terms(text: str) -> tuple[Term, ...]:
    term_parts = (term_text.split(".", 2) for term_text in text.split(","))
    return tuple(
        Term(TermKind(kind), ElementType(element), *map(IndexType, index))
        for kind, element, *index in term_parts
    )


@dataclass(frozen=True)
class Norm(Op):
    """Adds its terms, which broadcast over leading axes, and normalizes along the last axis.

    Inputs: those of each term, then the scale and the bias if any, of shape [features].
    """

    SIGNATURE = (
        "norm-{kind}-{output_type}-n{features:d}-{parameter_type}"
        "-s{has_scale:d}-b{has_bias:d}-k{keeps_sum:d}-{terms}"
    )
    OPTIONAL = ("length_term",)
    PRECISIONS = ()
    FIRST_TERM_INPUT = 1
    MAX_OUTPUT_COUNT = 2

    kind: NormKind
    features: int
    epsilon: float  # is added to the variance, or to the mean square
    terms: tuple[Term, ...]
    output_type: ElementType
    parameter_type: ElementType
    has_scale: bool = True
    has_bias: bool = True
    outputs_sum: bool = field(default=False, metadata=stored_as("keeps_sum"))  # as output 1
    # If not 0, the 1-based index of the only term whose length counts the rows of a position table.
    length_term: int = 0

    def __post_init__(self) -> None:
        require_sizes(features=self.features)
        count = len(self.terms)
        require(count <= MAX_TERMS, f"the sum has {count} terms, over {MAX_TERMS}")
        require(
            any(term.kind is not TermKind.POSITION for term in self.terms),
            f"all {count} terms are position tables, so none gives the output's shape",
        )
        indices = [i for i, term in enumerate(self.terms, 1) if term.kind is not TermKind.POSITION]
        require(
            self.length_term in (0, *indices),
            f"length_term={self.length_term} is not a tensor or lookup among {count} terms",
        )

    @property
    def input_types(self) -> list[ElementType | IndexType]:
        terms = (x for t in self.terms for x in (t.element_type, t.index_type) if x)
        return [self.output_type, *terms, *[self.parameter_type] * (self.has_scale + self.has_bias)]

    @property
    def output_count(self) -> int:
        return 1 + self.outputs_sum

    @property
    def data_inputs(self) -> list[int]:
        """Each term's tensor or table."""
        input_counts = (1 + bool(term.index_type) for term in self.terms[:-1])
        return list(accumulate(input_counts, initial=self.FIRST_TERM_INPUT))

    def describe(self) -> list[str]:
        return [
            f"{self.output_type} {self.kind} norm of {self.features}",
            " + ".join(term.kind for term in self.terms),
            *["keeps the sum"] * self.outputs_sum,
        ]

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        pairs = zip(self.terms, self.data_inputs, strict=True)
        terms = tuple(replace(term, element_type=input_types[index]) for term, index in pairs)
        return replace(self, terms=terms, output_type=output_type)
