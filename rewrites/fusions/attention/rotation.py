"""Recognizes the decomposed forms of a rotary position embedding along a tensor's last axis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...analysis.views import get_column_range
from ...ir.constants import get_integer_list
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer, get_sole_consumer
from ...ir.pattern import Var, op

_A, _B, _COS, _SIN = map(Var, ("a", "b", "cos", "sin"))
# `x * cos + join(-b, a) * sin`, where a and b are the first and the second columns of x's pairs.
_SUM = op("Add", op("Mul", Var("x"), _COS), op("Mul", Var("partners"), _SIN))
_NEGATED = op("Neg", _B) | op("Mul", _B, -1)
# `join(a * cos - b * sin, b * cos + a * sin)`
_FIRST = op("Sub", op("Mul", _A, _COS), op("Mul", _B, _SIN))
_SECOND = op("Add", op("Mul", _B, _COS), op("Mul", _A, _SIN))


@dataclass(frozen=True)
class Rotation:
    nodes: tuple[Node, ...]  # the first computes the result
    input: Tensor
    cos: Tensor
    sin: Tensor
    rotary_size: int
    is_interleaved: bool
    has_half_tables: bool


@dataclass(frozen=True)
class _Join:
    """Two tensors whose columns are concatenated or interleaved."""

    nodes: tuple[Node, ...]
    first: Tensor
    second: Tensor
    is_interleaved: bool


@dataclass(frozen=True)
class _Columns:
    node: Node  # a Slice or Split of the last axis
    source: Tensor
    indices: range


def match_rotation(graph: Graph, result: Tensor) -> Rotation | None:
    """The rotation that computes `result`, with the Concat that appends any unrotated columns."""
    rotation = _match_sum(graph, result) or _match_joined_halves(graph, result)
    return rotation and (_match_partial(graph, rotation, result) or rotation)


def _match_sum(graph: Graph, result: Tensor) -> Rotation | None:
    for match in _SUM.iter_matches(graph, result):
        x, cos, sin, partners = (match.tensors[name] for name in ("x", "cos", "sin", "partners"))
        join = _match_join(graph, partners)
        negated = join and _NEGATED.match(graph, join.first)
        if not join or not negated:
            continue
        a, b = _match_columns(graph, join.second), _match_columns(graph, negated.tensors["b"])
        if a and b and a.source is b.source is x:
            size = _require_pairs(graph, a, b, join)
            nodes = *match.nodes, *join.nodes, *negated.nodes, a.node, b.node
            return Rotation(nodes, x, cos, sin, size, join.is_interleaved, has_half_tables=False)
    return None


def _match_joined_halves(graph: Graph, result: Tensor) -> Rotation | None:
    if not (join := _match_join(graph, result)):
        return None
    for first in _FIRST.iter_matches(graph, join.first):
        match = next(_SECOND.extend_match(graph, first, join.second, join.second), None)
        a, b = (_match_columns(graph, first.tensors[name]) for name in "ab")
        if match and a and b and a.source is b.source:
            size, nodes = _require_pairs(graph, a, b, join), (*match.nodes, a.node, b.node)
            cos, sin = match.tensors["cos"], match.tensors["sin"]
            return Rotation(
                (*join.nodes, *nodes), a.source, cos, sin, size, join.is_interleaved, True
            )
    return None


def _require_pairs(graph: Graph, a: _Columns, b: _Columns, join: _Join) -> int:
    """Returns the width of their source, if `join` would restore it from `a` and `b`."""
    columns = range(_get_width(graph, a.source))
    half = len(columns) // 2
    expected = (
        (columns[::2], columns[1::2]) if join.is_interleaved else (columns[:half], columns[half:])
    )
    if (a.indices, b.indices) != expected:
        raise MatchFailure(
            f"the columns {a.indices} and {b.indices} of '{a.source.name}' are not "
            f"{expected[0]} and {expected[1]}"
        )
    return len(columns)


def _match_partial(graph: Graph, rotation: Rotation, result: Tensor) -> Rotation | None:
    concat = get_sole_consumer(graph, result, "Concat")
    join = concat and _match_concat(graph, concat.outputs[0])
    if not join or join.first is not result:
        return None
    rotated, rest = _match_columns(graph, rotation.input), _match_columns(graph, join.second)
    if not rotated or not rest or rotated.source is not rest.source:
        return None
    columns, size = range(_get_width(graph, rest.source)), rotation.rotary_size
    if (rotated.indices, rest.indices) != (columns[:size], columns[size:]):
        return None
    nodes = *join.nodes, *rotation.nodes, rotated.node, rest.node
    return replace(rotation, nodes=nodes, input=rest.source)


def _match_join(graph: Graph, tensor: Tensor) -> _Join | None:
    return _match_concat(graph, tensor) or _match_interleave(graph, tensor)


def _match_concat(graph: Graph, tensor: Tensor) -> _Join | None:
    node, rank = get_producer(tensor, "Concat"), len(graph.get_shape(tensor) or ())
    if not node or len(node.inputs) != 2 or node.attrs["axis"] not in (-1, rank - 1):
        return None
    return _Join((node,), node.inputs[0], node.inputs[1], is_interleaved=False)


def _match_interleave(graph: Graph, tensor: Tensor) -> _Join | None:
    """`stack((first, second), -1).flatten(-2)`."""
    reshape = get_producer(tensor, "Reshape")
    stack = reshape and _match_concat(graph, reshape.inputs[0])
    if not stack:
        return None
    nodes = list(_iter_last_axis_unsqueezes(graph, stack))
    shape = graph.get_shape(stack.first) or ()
    if len(nodes) != 2 or graph.get_shape(tensor) != (*shape[:-2], 2 * shape[-2]):
        return None
    assert reshape
    return _Join((reshape, *stack.nodes, *nodes), nodes[0].inputs[0], nodes[1].inputs[0], True)


def _iter_last_axis_unsqueezes(graph: Graph, stack: _Join) -> Iterator[Node]:
    for part in stack.first, stack.second:
        node = get_producer(part, "Unsqueeze", "Reshape")
        shape = node and graph.get_shape(node.inputs[0])
        if node and shape and graph.get_shape(part) == (*shape, 1):
            yield node


def _get_width(graph: Graph, tensor: Tensor) -> int:
    """The size of the last axis, or 0 if that is not fixed."""
    shape = graph.get_shape(tensor)
    return int(shape[-1]) if shape and shape[-1].is_Integer else 0


def _match_columns(graph: Graph, tensor: Tensor) -> _Columns | None:
    node = get_producer(tensor, "Slice", "Split")
    if not node or not (width := _get_width(graph, source := node.inputs[0])):
        return None
    if bounds := get_column_range(graph, tensor):
        return _Columns(node, source, range(bounds[0], sum(bounds)))
    names = enumerate(("starts", "ends", "axes", "steps"), 1)
    match [get_integer_list(node, name, index) for index, name in names]:
        case [[start], [end], [axis], [2]] if axis in (-1, len(graph.get_shape(source) or ()) - 1):
            return _Columns(node, source, range(width)[start:end:2])
    return None
