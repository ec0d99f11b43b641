"""Moves a 1x1 convolution ahead of the upsampling that it reads, where it has fewer pixels.

A Resize mixes pixels and the convolution mixes channels, so they commute. After a Concat, as in
YOLO's neck and SegFormer's head, each part is multiplied by its rows of the weight, and the
products are added.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import sympy

from onnxopt.custom_ops.schema import (
    MAX_EPILOGUE_OPS,
    ElementType,
    EpilogueOp,
    Format,
    Linear,
    OperandKind,
    Operation,
    Pointwise,
    Resize,
    WeightLayout,
)

from ...ir.constants import load_values
from ...ir.graph import Graph, LazyArray, NewNode, Node, Tensor, TensorInfo, get_producer
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused
from .transposes import require_channel_count

F32 = ElementType.F32
ADD_PRODUCT = EpilogueOp(Operation.ADD, OperandKind.TENSOR, F32)
MIN_PIXEL_RATIO = 2
MIN_CHANNELS = 32  # with fewer, adding a product costs more than its GEMM saves
TYPICAL_INPUT_SIZE = 512  # stands in for sizes that vary


def move_resizes_last(graph: Graph, node: Node) -> Replacement | None:
    linear = as_fused(node, Linear)
    if not linear or node.source is not None or not _is_splittable(graph, node, linear):
        return None
    image = linear.inputs[1]
    concat = get_producer(image, "Concat")
    if concat and (concat.attrs["axis"] != 3 or not graph.is_used_only_by(image, [node])):
        return None
    parts = list(concat.inputs) if concat else [image]
    resizes = [_match_upsampling(graph, part, concat or node, linear.spec) for part in parts]
    # A Concat of empty parts may have sizes that a sum would reject.
    if not any(resizes) or len({(graph.get_shape(x) or ())[:-1] for x in parts}) > 1:
        return None
    if sum(map(bool, resizes)) + len(linear.spec.epilogue) > MAX_EPILOGUE_OPS:
        return None

    ends = np.cumsum([require_channel_count(graph, part) for part in parts]).tolist()
    builder, products, other_parts, other_rows = _ProductBuilder(graph, linear), [], [], list[int]()
    for part, resize, start, end in zip(parts, resizes, [0, *ends], ends, strict=False):
        if resize:
            products.append(builder.add_upsampled_product(resize, list(range(start, end))))
        else:
            other_parts.append(part)
            other_rows += range(start, end)
    builder.add_sum(products, other_parts, other_rows, ("Concat",) * bool(concat))
    moved = [part.inputs[0] for part, resize in zip(parts, resizes, strict=True) if resize]
    return Replacement([*moved, *filter(None, [concat]), node], builder.nodes)


def _is_splittable(graph: Graph, node: Node, linear: FusedOp[Linear]) -> bool:
    """A 16-bit product would be rounded before the sum, and a shared weight stored twice."""
    spec = linear.spec
    return (
        linear.inputs[1].name in graph.channels_last_names
        and (spec.input_type, spec.weight_type, spec.output_type) == (F32, F32, F32)
        and (spec.format, spec.weight_layout) == (Format.FLOAT, WeightLayout.PANELS)
        and not spec.is_gated
        and graph.is_used_only_by(linear.inputs[0], [node])
    )


def _match_upsampling(
    graph: Graph, part: Tensor, consumer: Node, spec: Linear
) -> FusedOp[Resize] | None:
    """The Resize that computes `part`, if moving it saves time."""
    resize = as_fused(get_producer(part), Resize)
    if not resize or list(part.outputs) != [consumer] or part.name in graph.externally_used:
        return None
    before, after = (_estimate_pixel_count(graph, x) for x in (resize.inputs[1], part))
    is_wide = resize.spec.channels >= max(MIN_CHANNELS, spec.out_features)
    return resize if is_wide and after >= MIN_PIXEL_RATIO * before > 0 else None


def _estimate_pixel_count(graph: Graph, nhwc: Tensor) -> int:
    """0 if it has no estimate."""
    count = sympy.sympify(math.prod((graph.get_shape(nhwc) or ())[1:-1]))
    count = count.xreplace(dict.fromkeys(count.free_symbols, sympy.Integer(TYPICAL_INPUT_SIZE)))
    return int(count) if count.is_Integer else 0


@dataclass
class _ProductBuilder:
    graph: Graph
    linear: FusedOp[Linear]
    nodes: list[NewNode] = field(default_factory=list)

    def add_upsampled_product(self, resize: FusedOp[Resize], rows: list[int]) -> Tensor:
        sizes, source = resize.inputs
        width = self.linear.spec.out_features
        product, upsampled = (self._add_image(x, width) for x in (source, resize.outputs[0]))
        name = make_unique_name(f"{self.linear.name}_part", self.graph.used_names)
        spec = replace(self.linear.spec, in_features=len(rows), epilogue=())
        gemm = FusedOp(name, spec, (self._add_weight(rows), source), (product,), ())
        moved = replace(
            resize,
            spec=replace(resize.spec, channels=width),
            inputs=(sizes, product),
            outputs=(upsampled,),
        )
        self.nodes += gemm.build(self.graph), moved.build(self.graph)
        return upsampled

    def add_sum(
        self,
        products: list[Tensor],
        parts: list[Tensor],
        rows: list[int],
        replaced: tuple[str, ...],
    ) -> None:
        """The products, that of the parts that are not upsampled, and the Linear's epilogue."""
        linear, spec = self.linear, self.linear.spec
        if len(parts) > 1:
            joined = self._add_image(parts[0], len(rows))
            self.nodes.append(NewNode(Node("Concat", axis=3), parts, [joined]))
            parts = [joined]
        epilogue = *[ADD_PRODUCT] * (len(products) + len(parts) - 1), *spec.epilogue
        total: FusedOp[Linear | Pointwise] = FusedOp(
            linear.name,
            replace(spec, in_features=len(rows), epilogue=epilogue)
            if parts
            else Pointwise(spec.out_features, F32, F32, epilogue=epilogue),
            (*(parts and [self._add_weight(rows)]), *parts, *products, *linear.inputs[2:]),
            linear.outputs,
            replaced + linear.replaces,
        )
        self.nodes.append(total.build(self.graph))

    def _add_image(self, like: Tensor, channels: int) -> Tensor:
        shape = *(self.graph.get_shape(like) or ())[:-1], sympy.Integer(channels)
        info = TensorInfo(np.dtype(np.float32), shape)
        return self.graph.add_variable(f"{self.linear.name}_partial", info)

    def _add_weight(self, rows: list[int]) -> Tensor:
        weight = self.linear.inputs[0]
        shape = weight.shape[0], len(rows), weight.shape[2]
        panels = LazyArray(lambda: load_values(weight).take(rows, axis=1), shape, weight.dtype)
        return self.graph.add_constant(f"{weight.name}_rows", (weight.name, *rows), panels)


RULE = Rule("resize-last", ("Linear",), move_resizes_last)
