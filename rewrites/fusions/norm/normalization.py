"""LayerNorm and RMSNorm over the last axis, as one op or decomposed, become Norm."""

from collections.abc import Sequence

import numpy as np

from onnxopt.custom_ops.schema import Norm, NormKind, Term, TermKind

from ...analysis.shape_rules import BROADCASTING_OPS
from ...ir.constants import get_integer_list, is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Node, Shape, Tensor
from ...ir.pattern import Match
from ...ir.rule import Replacement, Rule
from ..fused_op import (
    FusedOp,
    list_replaced_ops,
    make_fused_name,
    require_kernel_type,
)
from .formulas import DECOMPOSED_PATTERNS, REDUCTIONS, RESHAPES, require_mean_count

STANDARD_OPS = {
    "LayerNormalization": NormKind.LAYER,
    "RMSNormalization": NormKind.RMS,
    "SimplifiedLayerNormalization": NormKind.RMS,  # onnxruntime's, in the default domain
}


def fuse_norm(graph: Graph, node: Node) -> Replacement | None:
    if node.domain:
        return None
    return (
        _fuse_standard_op(graph, node) if node.op in STANDARD_OPS else _fuse_decomposed(graph, node)
    )


def _fuse_standard_op(graph: Graph, node: Node) -> Replacement:
    x, scale, bias = node.inputs[0], node.inputs[1], node.get_optional_input(2)
    if node.attrs.get("axis", -1) not in (-1, len(graph.get_shape(x) or ()) - 1):
        raise MatchFailure(f"axis={node.attrs['axis']} is not known to be the last axis")
    kind = STANDARD_OPS[node.op]
    return replace_with_norm(graph, [node], kind, x, get_epsilon(node), scale, bias)


def get_epsilon(node: Node) -> float:
    return float(node.attrs.get("epsilon", np.float32(1e-5)))


def as_parameter(graph: Graph, tensor: Tensor, features: int, x: Tensor) -> Tensor | None:
    """A constant of shape [features], from one that broadcasts to it and no further."""
    if not is_constant(tensor) or len(tensor.shape) > len(graph.get_shape(x) or [1]):
        return None
    if tensor.shape == (features,):
        return tensor
    if set(tensor.shape[:-1]) - {1} or tensor.shape[-1:] not in ((), (1,), (features,)):
        return None
    return graph.add_literal(
        "parameter", np.broadcast_to(load_values(tensor).ravel(), features), tensor.dtype
    )


def get_feature_count(graph: Graph, x: Tensor, scale: Tensor | None = None) -> int:
    shape = graph.get_shape(x)
    if shape and shape[-1].is_Integer and shape[-1] > 0:
        return int(shape[-1])
    if scale is not None and is_constant(scale) and scale.shape[-1:] not in ((), (0,), (1,)):
        return int(scale.shape[-1])
    raise MatchFailure("the number of features is not fixed")


def _fuse_decomposed(graph: Graph, root: Node) -> Replacement | None:
    for kind, pattern in DECOMPOSED_PATTERNS.items():
        if match := pattern.match(graph, root.outputs[0]):
            return _replace_match(graph, match, kind)
    return None


def _replace_match(graph: Graph, match: Match, kind: NormKind) -> Replacement:
    x = match.tensors["x"]
    features, shape = get_feature_count(graph, x), graph.get_shape(x) or ()
    for node in (node for node in match.nodes if node.op in REDUCTIONS):
        is_pool = node.op == "GlobalAveragePool"
        axes = list(range(2, len(shape))) if is_pool else get_integer_list(node, "axes", 1)
        if axes not in ([-1], [len(shape) - 1]):
            raise MatchFailure(f"{node.op} '{node.label}' is not over the last axis alone")
    require_mean_count(match, features)
    require_aligned_rows(graph, match, [shape[:-1], (*shape[:-1], 1)])
    scale, bias = map(match.tensors.get, ("scale", "bias"))
    return replace_with_norm(
        graph, list(match.nodes), kind, x, match.scalars["epsilon"], scale, bias
    )


def require_aligned_rows(graph: Graph, match: Match, statistics_shapes: Sequence[Shape]) -> None:
    """Statistics may lose and regain their axes of size 1, but each must meet its own row."""
    rank = len(graph.get_shape(match.tensors["x"]) or ())
    parameters = [match.tensors.get(name) for name in ("scale", "bias")]
    for node in match.nodes:
        if node.op in RESHAPES and graph.get_shape(node.outputs[0]) not in statistics_shapes:
            raise MatchFailure(f"{node.op} '{node.label}' may move statistics to other rows")
        ranks = {len(graph.get_shape(t) or ()) for t in node.inputs if not is_constant(t)}
        if any(tensor is parameter for tensor in node.inputs for parameter in parameters):
            ranks.add(rank)
        if node.op in BROADCASTING_OPS and len(ranks) > 1:
            raise MatchFailure(f"{node.op} '{node.label}' broadcasts statistics along other axes")


def replace_with_norm(
    graph: Graph,
    nodes: list[Node],
    kind: NormKind,
    x: Tensor,
    epsilon: float,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Replacement:
    """The first of `nodes` computes the result."""
    features, result = get_feature_count(graph, x, scale), nodes[0].outputs[0]
    parameters = [as_parameter(graph, t, features, x) for t in (scale, bias) if t is not None]
    if any(parameter is None for parameter in parameters):
        raise MatchFailure("its scale or bias is not one constant for each feature")
    spec = Norm(
        kind,
        features,
        epsilon,
        (Term(TermKind.TENSOR, require_kernel_type(graph, x)),),
        require_kernel_type(graph, result),
        require_kernel_type(graph, x if scale is None else scale),
        has_scale=scale is not None,
        has_bias=bias is not None,
    )
    norm = FusedOp(
        make_fused_name(graph, nodes[0]),
        spec,
        (x, *parameters),
        (result,),
        list_replaced_ops(nodes),
    )
    return Replacement(nodes, [norm.build(graph)])


RULE = Rule("norm", (*STANDARD_OPS, "Add", "Div", "Mul"), fuse_norm)
