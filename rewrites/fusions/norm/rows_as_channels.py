"""A LayerNorm that reshapes rows into the channels of a batch or instance norm becomes Norm.

Keras does so to use TensorFlow's fused batch norm, whose statistics tf2onnx then decomposes.
"""

from onnxopt.custom_ops.schema import NormKind

from ...analysis.sizes import multiply_sizes
from ...ir.constants import get_integer_list, is_constant, load_values, to_array
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from ...ir.pattern import Match, Var, op
from ...ir.rule import Replacement, Rule
from .formulas import MEAN, REDUCTIONS, VARIANCE, X, require_mean_count
from .normalization import get_epsilon, get_feature_count, replace_with_norm, require_aligned_rows

EXPLICIT_STATISTICS = op("BatchNormalization", X, Var("ones"), Var("zeros"), MEAN, VARIANCE)


def fuse_reshaped_norm(graph: Graph, reshape: Node) -> Replacement | None:
    normalized = reshape.inputs[0]
    norm = get_producer(normalized, "BatchNormalization", "InstanceNormalization")
    first = norm and get_producer(norm.inputs[0], "Reshape")
    if reshape.domain or not norm or not first or norm.outputs[0] is not normalized:
        return None
    x, (image, scale, bias) = first.inputs[0], norm.inputs[:3]
    shape, image_shape = graph.get_shape(x), graph.get_shape(image)
    if (
        not shape
        or not image_shape
        or shape != graph.get_shape(reshape.outputs[0])
        or shape[-1] != multiply_sizes(image_shape[2:])
        or (norm.op == "BatchNormalization" and image_shape[0] != 1)
    ):
        return None
    features, nodes = get_feature_count(graph, x), [norm]
    if norm.op == "BatchNormalization" and not norm.attrs.get("training_mode"):
        match = EXPLICIT_STATISTICS.match(graph, normalized)
        if match is None or len(norm.outputs) > 1:
            return None
        _require_channel_statistics(graph, match, features)
        nodes = list(match.nodes)
    if not (_is_filled_with(scale, 1) and _is_filled_with(bias, 0)):
        raise MatchFailure(f"{norm.op} '{norm.label}' has a scale other than 1 or a bias")
    return replace_with_norm(graph, [reshape, *nodes], NormKind.LAYER, x, get_epsilon(norm))


def _require_channel_statistics(graph: Graph, match: Match, features: int) -> None:
    shape = graph.get_shape(match.tensors["x"]) or ()
    rank = len(shape)
    for node in (node for node in match.nodes if node.op in REDUCTIONS):
        axes = {axis % rank for axis in get_integer_list(node, "axes", 1) or ()}
        if node.op != "GlobalAveragePool" and axes != set(range(rank)) - {1}:
            raise MatchFailure(f"{node.op} '{node.label}' is not over all axes but the channels")
    require_mean_count(match, features)
    require_aligned_rows(graph, match, [shape[1:2], (1, shape[1], *[1] * (rank - 2))])


def _is_filled_with(tensor: Tensor, number: float) -> bool:
    if fill := get_producer(tensor, "ConstantOfShape"):
        value = to_array(fill.attrs["value"]).item() if "value" in fill.attrs else 0
        return bool(value == number)
    if expand := get_producer(tensor, "Expand"):
        tensor = expand.inputs[0]
    return is_constant(tensor) and bool((load_values(tensor) == number).all())


RULE = Rule("norm", ("Reshape",), fuse_reshaped_norm)
