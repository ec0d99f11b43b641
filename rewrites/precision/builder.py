"""Builds copies of a rewritten model in which selected nodes have lower precisions."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import (
    DOMAIN,
    Attention,
    Conv,
    ElementType,
    Embedding,
    Format,
    ImageLayout,
    Norm,
    Pointwise,
    Precision,
    TermKind,
    WithWeight,
    get_attributes,
)

from ..definitions import attach_definitions
from ..ir import protos
from ..ir.weight_store import get_store
from .activations import select_half_tensors
from .choices import (
    PrecisionChoices,
    TensorStatistics,
    find_range_violation,
    has_input_norm,
)
from .weights import WeightConverter

F32 = ElementType.F32


class MixedPrecisionBuilder:
    """Value names must be unique across the model's graphs."""

    def __init__(self, model: onnx.ModelProto, statistics: Mapping[str, TensorStatistics]) -> None:
        self._model, self._statistics = model, statistics
        self._used_names = protos.get_model_value_names(model)
        graphs, store = protos.list_graph_tree(model.graph), get_store(model)
        # onnxruntime shows a kernel only the constants of its own graph.
        self._converters = [WeightConverter(g, statistics, self._used_names, store) for g in graphs]
        self._converter_by_output = {
            node.output[0]: converter
            for graph, converter in zip(graphs, self._converters, strict=True)
            for node in filter(is_fused, graph.node)
        }

    def find_rejection_reason(self, node: onnx.NodeProto, precision: Precision) -> str:
        """Why the precision would be unsafe for this node, or ""."""
        spec, weights = read_spec(node), self._converter_by_output[node.output[0]]
        if precision.half_type and (
            reason := find_range_violation(
                node, precision.half_type, self._statistics, weights.constants
            )
        ):
            return reason
        try:
            _lower_gemm(spec, list(node.input), precision, None, weights)
        except ValueError as error:
            return str(error)
        return ""

    def build(self, choices: PrecisionChoices) -> onnx.ModelProto:
        model = protos.copy(self._model)
        used_names = set(self._used_names)
        # Subgraphs go first, since they are copied with their nodes.
        for graph, weights in reversed(
            list(zip(protos.list_graph_tree(model.graph), self._converters, strict=True))
        ):
            self._convert_graph(graph, weights, choices, used_names)
        attach_definitions(model)
        return model

    def _convert_graph(
        self,
        graph: onnx.GraphProto,
        weights: WeightConverter,
        choices: PrecisionChoices,
        used_names: set[str],
    ) -> None:
        selected = (node for node in graph.node if is_fused(node) and node.output[0] in choices)
        requested = ((n.output[0], self._get_half_type(n, choices[n.output[0]])) for n in selected)
        half_types = {name: half for name, half in requested if half}
        types = select_half_tensors(graph, half_types, self._statistics)
        writer = _NodeWriter(weights, types, used_names, _get_half_weights(graph, choices))
        for node in map(protos.copy, graph.node):
            if is_fused(node):
                writer.add_fused(node, choices.get(node.output[0]), half_types.get(node.output[0]))
            else:
                writer.nodes.append(node)

        before = _get_used_names(graph)
        initializers = {tensor.name: protos.copy(tensor) for tensor in graph.initializer}
        del graph.node[:], graph.initializer[:]
        graph.node.extend(writer.nodes)
        for info in graph.value_info:
            if info.name in types:
                info.type.tensor_type.elem_type = types[info.name].onnx_type
        after = _get_used_names(graph)
        graph.initializer.extend(
            tensor
            for name, tensor in (initializers | weights.constants).items()
            if name in after or (name in initializers and name not in before)
        )

    def _get_half_type(self, node: onnx.NodeProto, precision: Precision) -> ElementType | None:
        """fp8 is rounded from float16 where it can be, so that its neighbours need no cast."""
        if precision is not Precision.FP8:
            return precision.half_type
        fits = read_spec(node).can_lower_to(Precision.FP16) and not self.find_rejection_reason(
            node, Precision.FP16
        )
        return ElementType.F16 if fits else None


def _get_half_weights(graph: onnx.GraphProto, choices: PrecisionChoices) -> dict[str, ElementType]:
    return {
        node.input[WithWeight.WEIGHT_INPUT]: half
        for node in graph.node
        if node.output and node.output[0] in choices and (half := choices[node.output[0]].half_type)
    }


def _get_used_names(graph: onnx.GraphProto) -> set[str]:
    graphs = protos.list_graph_tree(graph)
    names = {value.name for inner in graphs for value in (*inner.input, *inner.output)}
    return names | {name for inner in graphs for node in inner.node for name in node.input}


def _lower_gemm(
    spec: Any,
    inputs: list[str],
    precision: Precision,
    half: ElementType | None,
    weights: WeightConverter,
) -> tuple[Any, list[str]]:
    if not isinstance(spec, WithWeight):
        return (
            spec if precision.half_type else replace(spec, format=precision.gemm_format)
        ), inputs
    lowered: Any = spec
    if precision.half_type:
        inputs[spec.WEIGHT_INPUT] = weights.downcast(inputs[spec.WEIGHT_INPUT], precision.half_type)
        return replace(lowered, weight_type=precision.half_type), inputs
    lowered, (inputs[spec.WEIGHT_INPUT], *scales) = weights.quantize(
        inputs[spec.WEIGHT_INPUT], spec, precision
    )
    index = spec.scales_input
    lowered = replace(lowered, weight_type=half or spec.weight_type)
    return lowered, inputs[:index] + scales + inputs[index:]


@dataclass
class _NodeWriter:
    """Collects the new model's nodes, each with the types that its tensors now have."""

    weights: WeightConverter
    types: dict[str, ElementType]
    used_names: set[str]
    half_weights: dict[str, ElementType]  # the weights that GEMMs downcast
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    _casts: dict[tuple[str, ElementType], str] = field(default_factory=dict)

    def add_fused(
        self, source: onnx.NodeProto, precision: Precision | None, half: ElementType | None
    ) -> None:
        spec: Any = read_spec(source)
        inputs, outputs = list(source.input), list(source.output)
        if isinstance(spec, Embedding) and spec.format is Format.FLOAT:
            # A tied weight follows its Linear, so that the file holds it once.
            half_type = self.half_weights.get(inputs[spec.WEIGHT_INPUT], self.types.get(outputs[0]))
            self._downcast_table(inputs, spec.WEIGHT_INPUT, half_type)
        if not precision and self.types.keys().isdisjoint((*inputs, *outputs)):
            self.nodes.append(source)
            return
        output_type = self.types.get(outputs[0], spec.output_type)
        if precision:
            spec, inputs = _lower_gemm(spec, inputs, precision, half, self.weights)
        if precision and precision.half_type:
            self._downcast_inputs(spec, inputs, precision.half_type)
            if isinstance(spec, Attention) and output_type is not precision.half_type:
                output_type, outputs = (
                    precision.half_type,
                    [self._make_name(outputs[0], precision.half_type)],
                )
        if isinstance(spec, Norm) and output_type is not spec.output_type:
            self._downcast_tables(spec, inputs, output_type)

        types = [self.types.get(*pair) for pair in zip(inputs, spec.input_types, strict=True)]
        node = protos.copy_without(source, "input", "output", "attribute")
        node.MergeFrom(self._make_node(spec.with_types(types, output_type), inputs[1:], outputs))
        self.nodes.append(node)
        if outputs[0] != source.output[0]:
            self.nodes.append(helper.make_node("Cast", outputs, source.output, to=F32.onnx_type))

    def _downcast_inputs(self, spec: Any, inputs: list[str], half: ElementType) -> None:
        """Casts the inputs that their producers left in float32 for other consumers."""
        is_nchw = isinstance(spec, Conv) and spec.input_layout is ImageLayout.CHANNELS_FIRST
        if is_nchw or has_input_norm(spec):
            return  # it converts its input anyway
        features = None
        if isinstance(spec, WithWeight):
            features = spec.quantized_layout.features * spec.quantized_layout.groups
        for index in spec.data_inputs:
            name = inputs[index]
            if self.types.get(name, spec.input_types[index]) is not F32:
                continue
            if (name, half) not in self._casts:
                self._casts[name, half] = self._cast(name, half, features)
            inputs[index] = self._casts[name, half]
            self.types[inputs[index]] = half

    def _cast(self, name: str, half: ElementType, features: int | None) -> str:
        if name in self.weights.constants:
            return self.weights.downcast(name, half)
        cast_name = self._make_name(name, half)
        if features:  # our own kernel overlaps with its neighbours
            self.nodes.append(self._make_node(Pointwise(features, F32, half), [name], [cast_name]))
            self.nodes[-1].name = cast_name
        else:
            self.nodes.append(helper.make_node("Cast", [name], [cast_name], to=half.onnx_type))
        return cast_name

    def _downcast_tables(self, spec: Norm, inputs: list[str], half: ElementType) -> None:
        for term, index in zip(spec.terms, spec.data_inputs, strict=True):
            if term.kind is TermKind.LOOKUP:
                self._downcast_table(inputs, index, half)

    def _downcast_table(self, inputs: list[str], index: int, half: ElementType | None) -> None:
        if half and inputs[index] in self.weights.constants:
            with suppress(ValueError):
                inputs[index] = self.weights.downcast(inputs[index], half)
                self.types[inputs[index]] = half

    def _make_node(self, spec: Any, inputs: list[str], outputs: list[str]) -> onnx.NodeProto:
        tag, op_type = self.weights.get_type_tag(spec.output_type), type(spec).__name__
        return helper.make_node(
            op_type, [tag, *inputs], outputs, None, None, DOMAIN, **get_attributes(spec)
        )

    def _make_name(self, source: str, half: ElementType) -> str:
        return protos.make_unique_name(f"{source}_as_{half}", self.used_names)
