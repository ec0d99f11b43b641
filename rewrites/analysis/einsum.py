"""The axes of an Einsum's operands and result."""

import re
from collections.abc import Sequence
from string import ascii_letters

from ..ir.graph import Node, Shape, Size
from .sizes import ONE, Undecidable, broadcast_sizes


def parse_equation(node: Node, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """One letter for each axis of each operand, and of the result, which must be explicit."""
    equation = node.attrs["equation"].replace(" ", "")
    if not re.fullmatch(r"[a-zA-Z.,]+->[a-zA-Z.]*", equation):
        raise Undecidable
    left, result = equation.split("->")
    terms = left.split(",")
    ellipsis_ranks = {
        len(shape) - len(term.replace("...", ""))
        for term, shape in zip(terms, shapes, strict=False)
        if "..." in term
    }
    unused = "".join(letter for letter in ascii_letters if letter not in equation)
    ellipsis = unused[: max(ellipsis_ranks, default=0)]
    *operands, result = (term.replace("...", ellipsis) for term in (*terms, result))
    if (
        list(map(len, operands)) != list(map(len, shapes))
        or "." in "".join((*operands, result))
        or not set(result) <= set("".join(operands))
    ):
        raise Undecidable
    return operands, result


def infer_einsum_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    """Axes with one letter broadcast, which ONNX's inference ignores."""
    operands, result = parse_equation(node, shapes)
    sizes: dict[str, Size] = {}
    for axes, shape in zip(operands, shapes, strict=True):
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = broadcast_sizes(sizes.get(axis, ONE), size)
    return tuple(sizes[axis] for axis in result)
