"""L2 normalization and Softmax over the last axis become Norm."""

from onnxopt.custom_ops.schema import ElementType, Norm, NormKind, Term, TermKind

from ...analysis.sizes import can_broadcast_to
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from ...ir.pattern import Var, op
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .adjacency import is_adjacent_to_fused_node, replace_nodes, require_feature_count
from .formulas import match_lower_bound, reduces_axis

MIN_OPSET_WITH_LAST_AXIS_SOFTMAX = 13  # before it, the default axis is 1
# On many shorter rows, onnxruntime's CPU kernels are faster. A matrix has one row per sample.
MIN_FEATURES_ABOVE_RANK_2 = {NormKind.L2: 8, NormKind.SOFTMAX: 512}

X = Var("x")
SUM_OF_SQUARES = op("ReduceSum", op("Pow", op("Abs", X) | X, 2) | op("Mul", X, X))
L2_NORM = op("ReduceL2", X) | op("Sqrt", SUM_OF_SQUARES) | op("Pow", SUM_OF_SQUARES, 0.5)


def fuse_l2_normalization(graph: Graph, root: Node) -> Replacement | None:
    x, divisor = root.inputs
    nodes, epsilon = [root], 0.0
    if expand := get_producer(divisor, "Expand"):
        nodes.append(expand)
        divisor = expand.inputs[0]
    if bounded := match_lower_bound(graph, divisor):
        nodes.append(divisor.inputs[0])
        divisor, epsilon = bounded
    match = L2_NORM.match(graph, divisor)
    if root.domain or not match or match.tensors["x"] is not x:
        return None
    if not is_adjacent_to_fused_node(x, root.outputs[0]):
        return None
    reduction = next(node for node in match.nodes if node.op.startswith("Reduce"))
    if not reduces_axis(graph, reduction, -1) or not reduction.attrs.get("keepdims", 1):
        raise MatchFailure(f"{reduction.op} '{reduction.label}' is not over the last axis alone")
    shape = graph.get_shape(root.outputs[0])
    if shape is None or not can_broadcast_to(graph, shape, graph.get_shape(x) or ()):
        raise MatchFailure(f"its divisor may enlarge '{x.name}'")
    return _replace_with_norm(graph, [*nodes, *match.nodes], x, NormKind.L2, epsilon)


def fuse_softmax(graph: Graph, node: Node) -> Replacement | None:
    x, shape = node.inputs[0], graph.get_shape(node.inputs[0])
    if node.domain or not shape or not shape[-1].is_Integer:
        return None
    if get_softmax_axis(graph, node, len(shape)) != len(shape) - 1:
        return None
    if not is_adjacent_to_fused_node(x, node.outputs[0]):
        return None
    return _replace_with_norm(graph, [node], x, NormKind.SOFTMAX, 0.0)


def get_softmax_axis(graph: Graph, node: Node, rank: int) -> int | None:
    """None if it normalizes several axes, as it does in early opsets from `axis` to the last."""
    has_one_axis = graph.opset >= MIN_OPSET_WITH_LAST_AXIS_SOFTMAX
    axis: int = node.attrs.get("axis", -1 if has_one_axis else 1)
    if not -rank <= axis < rank:
        return None
    return axis % rank if has_one_axis or axis % rank == rank - 1 else None


def _replace_with_norm(
    graph: Graph, nodes: list[Node], x: Tensor, kind: NormKind, epsilon: float
) -> Replacement:
    element_type, features = require_kernel_type(graph, x), require_feature_count(graph, x)
    min_features = MIN_FEATURES_ABOVE_RANK_2[kind]
    if len(graph.get_shape(x) or ()) > 2 and features < min_features:
        raise MatchFailure(
            f"onnxruntime is faster on rows of {features} features, under {min_features}"
        )
    return replace_nodes(graph, nodes, make_plain_norm(kind, features, element_type, epsilon), [x])


def make_plain_norm(
    kind: NormKind, features: int, element_type: ElementType, epsilon: float = 0.0
) -> Norm:
    """Of one tensor, with no scale or bias."""
    return Norm(
        kind,
        features,
        epsilon,
        (Term(TermKind.TENSOR, element_type),),
        element_type,
        element_type,
        has_scale=False,
        has_bias=False,
    )


L2_RULE = Rule("l2-norm", ("Div",), fuse_l2_normalization)
SOFTMAX_RULE = Rule("softmax", ("Softmax",), fuse_softmax)
