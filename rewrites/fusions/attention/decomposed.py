"""`Softmax(query @ key, scaled and masked) @ value` becomes Attention, in any pattern variant."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import sympy

from onnxopt.custom_ops.schema import (
    HEAD_ALIGNMENT,
    MAX_HEAD_SIZE,
    Attention,
    Causality,
    HeadLayout,
)

from ...analysis.equalities import SizeEqualities
from ...analysis.masks import ScoreGeometry
from ...analysis.sizes import ONE, can_broadcast_to, divide_sizes, multiply_sizes
from ...ir.constants import get_scalar, match_scalar_multiply
from ...ir.graph import (
    Graph,
    MatchFailure,
    Node,
    Shape,
    Size,
    Tensor,
    get_consumers,
    get_producer,
)
from ...ir.rule import Replacement, Rule
from ..fused_op import (
    FusedOp,
    list_replaced_ops,
    make_fused_name,
    require_kernel_type,
)
from .disentangled import PositionTerms, build_position_inputs, match_position_terms
from .heads import (
    Destination,
    HeadGeometry,
    Source,
    cast_destination,
    find_destination,
    find_sources,
    list_source_batch_sizes,
)
from .padded_heads import HeadPadding
from .query_mask import factor_full_mask
from .scores import (
    ABSORBING_FILL,
    ScoreAddition,
    ScoreFusion,
    ScoreOp,
    ScoreSelection,
)

MAX_SCORE_OPS = 11
MIN_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


@dataclass
class AttentionMatch:
    """Attention between tensors that end in the axes [length, head size]."""

    root: Node
    nodes: list[Node]
    query: Tensor
    key: Tensor
    value: Tensor
    context: Tensor
    key_is_transposed: bool = True
    scale: float = 1.0
    softcap: float = 0.0
    score_ops: list[tuple[ScoreOp, Shape]] = field(default_factory=list)  # with the scores' shape
    position_terms: PositionTerms | None = None
    zeros_nan_rows: bool = False
    zeros_only_masked_rows: bool = False
    equalities: SizeEqualities = field(default_factory=SizeEqualities)

    def get_shape(self, graph: Graph, tensor: Tensor) -> Shape:
        return tuple(map(self.equalities.simplify, graph.get_shape(tensor) or ()))


def fuse_decomposed_attention(graph: Graph, softmax: Node) -> Replacement | None:
    before = (
        None if softmax.domain else _trace_back_to_matmul(graph, softmax.inputs[0], MAX_SCORE_OPS)
    )
    after = before and _trace_forward_to_matmul(graph, softmax)
    if not before or not after:
        return None
    rank = len(graph.get_shape(softmax.inputs[0]) or ())
    if rank not in (3, 4):
        raise MatchFailure(f"the scores have rank {rank or 'unknown'}, not 3 or 4")
    axis = softmax.attrs.get("axis", -1 if graph.opset >= MIN_OPSET_WITH_ONE_SOFTMAX_AXIS else 1)
    if axis not in (-1, rank - 1):
        raise MatchFailure(f"the Softmax is not over the keys alone: axis={axis} at rank {rank}")

    query, key = before[0].inputs
    match = AttentionMatch(
        softmax, [*before, softmax, *after], query, key, after[-1].inputs[1], after[-1].outputs[0]
    )
    match.equalities = _prove_regroupings(graph, match.nodes)
    match.zeros_nan_rows = any(node.op == "IsNaN" for node in after)
    for previous, node in pairwise(before):
        _read_score_op(graph, match, node, previous.outputs[0])
    for node in after:
        if node.op == "Where" and not get_producer(node.inputs[0], "IsNaN"):
            _read_weight_mask(graph, match, node)
    return make_replacement(graph, match)


def _trace_back_to_matmul(graph: Graph, scores: Tensor, budget: int) -> list[Node] | None:
    """The nodes from the MatMul that made these scores on."""
    node = get_producer(
        scores, "MatMul", "Add", "Sub", "Max", "Mul", "Div", "Where", "Cast", "Reshape", "Tanh"
    )
    if node is None or node.op == "MatMul" or budget == 0:
        return [node] if node and node.op == "MatMul" else None
    if node.op in ("Mul", "Div"):
        scaling = match_scalar_multiply(graph, node)
        candidates = [scaling[0]] if scaling else []
    elif node.op in ("Cast", "Reshape"):
        candidates = node.inputs[:1] if _is_regrouping(graph, node) else []
    else:
        operands = node.inputs[:1] if node.op == "Sub" else node.inputs[-2:]
        candidates = [
            tensor for tensor in operands if not _is_broadcast_along_keys(graph, tensor, scores)
        ]
    for candidate in candidates:
        if (path := _trace_back_to_matmul(graph, candidate, budget - 1)) and node.inputs.count(
            candidate
        ) == 1:
            return [*path, node]
    return None


def _is_broadcast_along_keys(graph: Graph, operand: Tensor, result: Tensor) -> bool:
    """Whether it is broadcast along the keys, as only a bias can be."""
    operand_size, full = ((graph.get_shape(tensor) or ())[-1:] for tensor in (operand, result))
    return operand_size == (1,) and full != (1,)


def _is_regrouping(graph: Graph, node: Node) -> bool:
    """A cast between floats, or a Reshape that only merges or splits the batch and head axes."""
    if node.op == "Cast":
        return "float" in str(graph.get_dtype(node.outputs[0])) and "float8" not in str(
            graph.get_dtype(node.outputs[0])
        )
    shapes = [graph.get_shape(tensor) or () for tensor in (node.inputs[0], node.outputs[0])]
    return sorted(map(len, shapes)) == [3, 4] and can_broadcast_to(
        graph, shapes[1][-2:], shapes[0][-2:]
    )


def _prove_regroupings(graph: Graph, nodes: list[Node]) -> SizeEqualities:
    """Show that the Reshapes among `nodes` keep the last two axes, which a mask might enlarge.

    The equalities hold only if the scores are not empty, so they stay within the pattern.
    """
    equalities = SizeEqualities()
    reshapes = {
        node: [graph.get_shape(tensor) or () for tensor in (node.inputs[0], node.outputs[0])]
        for node in nodes
        if node.op == "Reshape"
    }
    for shapes in reshapes.values():
        equalities.add_unit_ratio(divide_sizes(*map(multiply_sizes, shapes)))
    weights, values = (graph.get_shape(tensor) or () for tensor in nodes[-1].inputs)
    if reshapes and len(weights) == len(values) == 3:
        factors = [shape[0].as_coeff_Mul()[0] for shape in (weights, values)]
        if factors[0] == factors[1] > 1:  # with several heads, neither side can broadcast
            equalities.add_unit_ratio(divide_sizes(weights[0], values[0]))
    for node, shapes in reshapes.items():
        before, after = (list(map(equalities.simplify, shape[-2:])) for shape in shapes)
        if before != after:
            raise MatchFailure(f"Reshape '{node.label}' may move scores between queries")
    return equalities


def _trace_forward_to_matmul(graph: Graph, softmax: Node) -> list[Node] | None:
    """The nodes after the Softmax, up to the MatMul that applies the weights."""
    weights = softmax.outputs[0]
    nodes: list[Node] = []
    while True:
        following = {node.op: node for node in get_consumers(weights) if not node.domain}
        if (matmul := following.get("MatMul")) and matmul.inputs[0] is weights is not matmul.inputs[
            1
        ]:
            return [*nodes, matmul]
        is_nan, where = following.get("IsNaN"), following.get("Where")
        regrouping = following.get("Cast") or following.get("Reshape")
        if where and where.inputs[2] is weights:
            tests_weights = is_nan and where.inputs[0] is is_nan.outputs[0]
            is_other_test = get_producer(where.inputs[0], "IsNaN") and not tests_weights
            if is_other_test or get_scalar(graph, where.inputs[1], weights) != 0:
                return None
            nodes += [is_nan, where] if is_nan and tests_weights else [where]
        elif regrouping and _is_regrouping(graph, regrouping):
            nodes.append(regrouping)
        else:
            return None
        weights = nodes[-1].outputs[0]


def _read_score_op(graph: Graph, match: AttentionMatch, node: Node, scores: Tensor) -> None:
    shape = graph.get_shape(scores) or ()
    if scaling := match_scalar_multiply(graph, node):
        if match.score_ops:
            raise MatchFailure(f"{node.op} '{node.label}' scales the mask along with the scores")
        match.scale *= scaling[1]
        match.softcap *= abs(scaling[1])  # c * tanh(x) is |c| * tanh(c * x / |c|)
    elif node.op == "Tanh":
        if match.score_ops or match.softcap or match.position_terms:
            raise MatchFailure(f"Tanh '{node.label}' caps scores that are masked or capped already")
        match.softcap = 1.0
    elif node.op == "Add":
        addend = node.inputs[node.inputs[0] is scores]
        is_first = not (match.score_ops or match.softcap or match.position_terms)
        if is_first and (terms := match_position_terms(graph, addend, match.scale)):
            match.position_terms = terms
        else:
            match.score_ops.append((ScoreAddition(addend), shape))
    elif node.op == "Sub":
        negated = graph.add_shared_op("Neg", node.inputs[1:], graph.get_type_info(node.inputs[1]))
        match.score_ops.append((ScoreAddition(negated), shape))
    elif node.op == "Max":
        match.score_ops = [(_fold_floor_into_mask(graph, match, node, scores), shape)]
    elif node.op == "Where":
        keep_value = node.inputs[1] is scores
        fill = get_scalar(graph, node.inputs[2 if keep_value else 1], scores)
        if fill is None or np.isnan(fill):
            raise MatchFailure(f"Where '{node.label}' does not fill with one constant number")
        match.score_ops.append((ScoreSelection(node.inputs[0], keep_value, fill), shape))


def _read_weight_mask(graph: Graph, match: AttentionMatch, where: Node) -> None:
    """XSoftmax zeroes the masked weights too, which changes only a fully masked row."""
    lowest = -65504.0 if graph.get_dtype(match.query) == np.float16 else ABSORBING_FILL
    match match.score_ops:
        case [(ScoreSelection(condition, False, fill) as selection, shape)] if (
            condition is where.inputs[0]
            and fill <= lowest
            and graph.get_shape(where.inputs[2]) == graph.get_shape(match.root.outputs[0])
        ):
            match.score_ops = [(replace(selection, fill=-np.inf), shape)]
            match.zeros_only_masked_rows, match.zeros_nan_rows = not match.zeros_nan_rows, True
        case _:
            raise MatchFailure(f"Where '{where.label}' zeroes weights that may not be zero already")


def _fold_floor_into_mask(
    graph: Graph, match: AttentionMatch, node: Node, scores: Tensor
) -> ScoreAddition:
    """`Max(scores + mask, lowest)` is `scores + Max(mask, lowest)`, as the mask absorbs them."""
    floor = node.inputs[node.inputs[0] is scores]
    number, rank = get_scalar(graph, floor, scores), len(graph.get_shape(scores) or ())
    match match.score_ops:
        case [(ScoreAddition(mask), shape)] if len(node.inputs) == 2 and len(shape) == rank:
            if (
                number is not None
                and number <= ABSORBING_FILL
                and len(floor.shape) <= len(graph.get_shape(mask) or ())
            ):
                return ScoreAddition(
                    graph.add_shared_op("Max", [mask, floor], graph.get_type_info(mask))
                )
    raise MatchFailure(f"Max '{node.label}' does more than keep one mask finite")


def make_replacement(
    graph: Graph, match: AttentionMatch, causal: Causality = Causality.NONE
) -> Replacement:
    element_type = require_kernel_type(graph, match.query)
    upcast = get_producer(match.value, "Cast")
    if upcast and graph.get_dtype(match.value) == np.float32 != graph.get_dtype(match.query):
        match.value = upcast.inputs[0]  # the kernels accumulate in float32 anyway
    if graph.get_dtype(match.value) != graph.get_dtype(match.query):
        dtypes = f"{graph.get_dtype(match.value)} and {graph.get_dtype(match.query)}"
        raise MatchFailure(f"the values are not of the query's type: they are {dtypes}")
    size = (graph.get_shape(match.query) or (ONE,))[-1]
    if size not in range(1, MAX_HEAD_SIZE + 1):
        raise MatchFailure(f"head_size={size} is not a fixed number up to {MAX_HEAD_SIZE}")
    for batch, heads in _list_head_groupings(graph, match):
        if resolved := _resolve_operands(graph, match, batch, heads):
            break
    else:
        raise MatchFailure("the number of heads is not fixed, or the values have another head size")
    geometry, keys, (query, key, value), destination = resolved
    if geometry.head_size % HEAD_ALIGNMENT and not match.position_terms:
        padding = HeadPadding(graph, geometry.head_size)
        (query, key, value), destination = padding.pad_operands(
            [query, key, value], destination, match.nodes
        )
        geometry = replace(geometry, head_size=padding.padded_size)
    try:
        spec = Attention(
            element_type,
            heads,
            key.heads,
            geometry.head_size,
            float(np.float32(match.scale * query.scale * key.scale)),
            query.layout,
            key.layout,
            value.layout,
            destination.layout,
            query.offset,
            key.offset,
            value.offset,
            causal=causal,
            softcap=float(np.float32(match.softcap)),
            fill=0.0 if causal is Causality.NONE else -np.inf,
            zeros_nan_rows=match.zeros_nan_rows,
            zeros_only_masked_rows=match.zeros_only_masked_rows,
            is_disentangled=match.position_terms is not None,
            keeps_query_batch=destination.keeps_query_batch,
        )
    except ValueError as error:
        raise MatchFailure(str(error)) from error

    shape = batch, sympy.Integer(heads), geometry.length, keys
    # The standard op broadcasts neither, and its root has no scores as an input.
    rows, columns = (
        match.get_shape(graph, match.root.inputs[0])[-2:]
        if match.root.op == "Softmax"
        else shape[-2:]
    )
    scores = ScoreFusion(graph, ScoreGeometry(shape, rows != shape[2], columns != keys), spec)
    for score_op, shape in match.score_ops:
        scores.add_op(score_op if len(shape) == 4 else _insert_head_axis(graph, score_op, heads))
    positions: tuple[Tensor, ...] = ()
    if match.position_terms:
        if not scores.geometry.is_square:
            raise MatchFailure("disentangled attention needs as many queries as keys")
        positions = build_position_inputs(graph, match.position_terms, query, key, geometry)
    inputs = (query.tensor, key.tensor, value.tensor, *positions, *scores.build_inputs())
    nodes = match.nodes + destination.absorbed
    destination = cast_destination(graph, destination, graph.get_type_info(match.query))
    fused = FusedOp(
        make_fused_name(graph, match.root),
        scores.spec,
        inputs,
        (destination.tensor,),
        list_replaced_ops(nodes),
    )
    fused = factor_full_mask(graph, fused, scores.geometry)
    return Replacement(nodes, [fused.build(graph), *destination.added])


def _list_head_groupings(graph: Graph, match: AttentionMatch) -> list[tuple[Size, int]]:
    """Ways to read the leading axes as a batch and a fixed number of heads, the best first."""
    leading = (graph.get_shape(match.query) or ())[:-2]
    options = (
        [leading]
        if len(leading) == 2
        else [shape[:2] for _, shape in match.score_ops if len(shape) == 4]
    )
    if len(leading) == 1 and not options:
        has_wide_operand = any(
            len(graph.get_shape(_get_operand(score_op)) or "abc") > 2
            for score_op, _ in match.score_ops
        )
        batches = [] if has_wide_operand else list_source_batch_sizes(graph, match.query)
        options = [(batch, leading[0] / batch) for batch in (*batches, leading[0]) if batch != 0]
    if any(len(shape) == 4 and shape[1] != options[0][1] for _, shape in match.score_ops):
        return []
    return [(batch, int(heads)) for batch, heads in options if heads.is_Integer and heads > 0]


def _resolve_operands(
    graph: Graph, match: AttentionMatch, batch: Size, heads: int
) -> tuple[HeadGeometry, Size, list[Source], Destination] | None:
    query, key, value = (
        graph.get_shape(tensor) or () for tensor in (match.query, match.key, match.value)
    )
    if (
        not len(query) == len(key) == len(value)
        or not query[-1].is_Integer
        or value[-1] != query[-1]
    ):
        return None
    geometry = HeadGeometry(batch, heads, query[-2], int(query[-1]))
    length = key[-1 if match.key_is_transposed else -2]

    def find_operand_sources(
        tensor: Tensor, shape: Shape, rows: Size, **options: bool
    ) -> list[Source]:
        # At run time the op broadcasts the batch and checks the lengths, so each keeps its own.
        tensor_batch = shape[0] if len(shape) == 4 else shape[0] / heads
        tensor_heads = (
            int(shape[1]) if len(shape) == 4 and shape[1].is_Integer and shape[1] > 0 else heads
        )
        return find_sources(
            graph,
            tensor,
            HeadGeometry(tensor_batch, tensor_heads, rows, geometry.head_size),
            **options,
        )

    queries = find_operand_sources(match.query, query, query[-2], scaled=True)
    keys = find_operand_sources(
        match.key, key, length, scaled=True, transposed=match.key_is_transposed
    )
    values = find_operand_sources(match.value, value, value[-2])
    if not keys and match.key_is_transposed and values and (len(key) == 4 or heads == 1):
        keys = [_transpose_key(graph, match.key, key)]
    pairs = [(k, v) for k in keys for v in values if k.heads == v.heads]
    full_queries = [source for source in queries if source.heads == heads]
    context = match.get_shape(graph, match.context)
    destination = find_destination(
        graph, match.context, context, _get_output_geometry(context, geometry), batch
    )
    if not (full_queries and pairs and destination):
        return None
    return geometry, length, [full_queries[0], *pairs[0]], destination


def _get_output_geometry(shape: Shape, geometry: HeadGeometry) -> HeadGeometry:
    """The result's sizes under the names that the graph's later ops know them by."""
    if len(shape) not in (3, 4):
        return geometry
    batch = shape[0] if len(shape) == 4 else shape[0] / geometry.heads
    return replace(geometry, batch=batch, length=shape[-2])


def _transpose_key(graph: Graph, key: Tensor, shape: Shape) -> Source:
    untransposed = graph.add_shared_op(
        "Transpose", [key], perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    )
    if len(shape) == 3:
        return Source(untransposed, HeadLayout.MERGED, 1)
    return Source(untransposed, HeadLayout.SPLIT, int(shape[1]) if shape[1].is_Integer else 0)


def _get_operand(score_op: ScoreOp) -> Tensor:
    return score_op.tensor if isinstance(score_op, ScoreAddition) else score_op.condition


def _insert_head_axis(graph: Graph, score_op: ScoreOp, heads: int) -> ScoreOp:
    """An operand of scores that have three axes, as one of scores that have four."""
    tensor = _get_operand(score_op)
    shape = graph.get_shape(tensor)
    if shape is not None and len(shape) < 3:
        return score_op
    if shape is None or len(shape) > 3 or heads > 1:
        raise MatchFailure(f"'{tensor.name}' does not tell the batch from the heads")
    shape = shape[0], ONE, *shape[1:]
    unsqueezed = graph.add_axes_op("Unsqueeze", tensor, [1], shape)
    return (
        ScoreAddition(unsqueezed)
        if isinstance(score_op, ScoreAddition)
        else replace(score_op, condition=unsqueezed)
    )


RULE = Rule("attention", ("Softmax",), fuse_decomposed_attention)
