"""Nearest and bilinear resizing of an NHWC tensor."""

from onnxopt.custom_ops.schema import Resize, Sampling

from ...analysis.windows import get_integer_scales
from ...ir.graph import Graph, MatchFailure, Node, Shape
from ...ir.rule import Replacement
from ..fused_op import require_kernel_type
from .transposes import (
    replace_with_fused,
    require_channel_count,
    to_nhwc,
)

# Coordinate and rounding modes that repeat each pixel, where the scales are integers.
REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}


def fuse_resize(graph: Graph, node: Node) -> Replacement:
    source, result = node.inputs[0], node.outputs[0]
    before, after = graph.get_shape(source) or (), graph.get_shape(result) or ()
    scales, sizes = get_integer_scales(node), node.get_optional_input(3)
    if len(before) != 4 or before[:2] != after[:2] or "axes" in node.attrs:
        raise MatchFailure("it may resize more than an image's height and width")
    if (policy := node.attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        raise MatchFailure(f"it keeps the aspect ratio: keep_aspect_ratio_policy={policy}")
    if scales:
        size_input = graph.add_literal("factors", scales[2:])
    elif sizes is not None and graph.get_shape(sizes) == (4,):
        size_input = graph.add_shared_op("Gather", [sizes, graph.add_literal("axes", [2, 3])])
    else:
        raise MatchFailure("its scales are not constant integers")
    nhwc, element_type = to_nhwc(graph, source), require_kernel_type(graph, source)
    sampling = _match_sampling(node, before[2:], after[2:])
    spec = Resize(
        sampling,
        require_channel_count(graph, nhwc),
        element_type,
        element_type,
        uses_scales=bool(scales),
    )
    return replace_with_fused(graph, node, spec, size_input, nhwc)


def _match_sampling(node: Node, before: Shape, after: Shape) -> Sampling:
    mode = node.attrs.get("mode", "nearest")
    coordinates = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    pairs = list(zip(before, after, strict=True))
    has_integer_scales = all(old != 0 and (new / old).is_Integer for old, new in pairs)
    if mode == "nearest":
        rule = coordinates, node.attrs.get("nearest_mode", "round_prefer_floor")
        if rule == ("asymmetric", "floor") or (has_integer_scales and rule in REPEATING_MODES):
            return Sampling.NEAREST
    elif mode == "linear" and not node.attrs.get("antialias"):
        if coordinates == "align_corners":
            return Sampling.LINEAR_CORNERS
        # PyTorch's form differs only where an output has one pixel and its input has more.
        never_single = has_integer_scales or all((new - 1).is_positive for _, new in pairs)
        if coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and never_single):
            return Sampling.LINEAR
    raise MatchFailure(f"no kernel has its sampling ({mode}, {coordinates})")
