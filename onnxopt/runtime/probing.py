"""Probes a model's intermediate values on some input, and isolates its fused nodes."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import Op
from onnxopt.inputs.samples import Feed, get_shape
from onnxopt.inputs.signature import list_model_inputs
from onnxopt.rewrites.ir import protos
from onnxopt.runtime.node_models import extract_node_model
from onnxopt.runtime.runner import Runner

Shape = tuple[int, ...]

MAX_COPIES = 16
MAX_COPIED_ELEMENTS = 2**26
MAX_COPIED_WEIGHT_BYTES = 2**25  # a session packs and uploads each copy's weight


def count_feed_elements(feed: Feed) -> int:
    return sum(math.prod(get_shape(value)) for value in feed.values())


def select_feeds_by_size(feeds: Iterable[Feed], max_count: int) -> list[Feed]:
    """Feeds of distinct shapes, evenly spaced from the smallest to the largest."""
    by_shapes: dict[tuple[Shape, ...], Feed] = {}
    for feed in feeds:
        by_shapes.setdefault(tuple(map(get_shape, feed.values())), feed)
    ordered = sorted(by_shapes.values(), key=count_feed_elements)
    indices = np.linspace(0, len(ordered) - 1, min(max_count, len(ordered)))
    return [ordered[round(index)] for index in indices]


def count_weight_bytes(model: onnx.ModelProto) -> int:
    return sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in protos.iter_weights(model)
    )


def open_probe(model: onnx.ModelProto, names: Collection[str]) -> Callable[[Feed], Feed]:
    """Adds these values to a feed, computed in float32 with fused nodes as their definitions."""
    probe, input_names = protos.copy(model), {spec.name for spec in list_model_inputs(model)}
    if not (output_names := [name for name in dict.fromkeys(names) if name not in input_names]):
        return dict
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    run = Runner.for_reference(probe, None)
    return lambda feed: feed | run(feed)


def probe_values(model: onnx.ModelProto, names: Collection[str], feed: Feed) -> Feed:
    return open_probe(model, [name for name in names if name not in feed])(feed)


def probe_shapes(model: onnx.ModelProto, names: Iterable[str], feed: Feed) -> dict[str, Shape]:
    """Needs far less memory than the values would."""
    probe, used_names = protos.copy(model), protos.get_value_names(model.graph)
    shapes = {name: protos.make_unique_name("shape", used_names) for name in dict.fromkeys(names)}
    probe.graph.node.extend(helper.make_node("Shape", [n], [shape]) for n, shape in shapes.items())
    values = probe_values(probe, shapes.values(), feed)
    return {name: tuple(values[shape].tolist()) for name, shape in shapes.items()}


def make_feed(model: onnx.ModelProto, values: Feed) -> Feed:
    """The model's inputs, in its own types."""
    return {
        spec.name: np.asarray(values[spec.name], spec.dtype) for spec in list_model_inputs(model)
    }


@dataclass(frozen=True)
class SizedNode:
    """A fused node that represents all those with its signature and shapes."""

    model: onnx.ModelProto  # with only this node
    spec: Op
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    count: int = 1

    @property
    def element_count(self) -> int:
        return sum(map(math.prod, (*self.inputs, *self.outputs)))

    @property
    def copy_count(self) -> int:
        """How many to time in one run, since a GPU kernel can take less than starting a run."""
        element_limit = MAX_COPIED_ELEMENTS // max(self.element_count, 1)
        weight_limit = MAX_COPIED_WEIGHT_BYTES // max(count_weight_bytes(self.model), 1)
        return max(1, min(MAX_COPIES, element_limit, weight_limit))

    def make_repeated_model(self) -> onnx.ModelProto:
        """The copies share their inputs, so onnxruntime's optimizations must be off."""
        model = protos.copy(self.model)
        graph, used_names = model.graph, protos.get_value_names(model.graph)
        graph.node[0].name = ""
        for _ in range(self.copy_count - 1):
            node = graph.node.add()
            node.CopyFrom(graph.node[0])
            node.output[:] = [protos.make_unique_name(name, used_names) for name in node.output]
            element_type = self.spec.output_type.onnx_type
            graph.output.extend(
                helper.make_tensor_value_info(n, element_type, None) for n in node.output
            )
        return model


def list_sized_nodes(model: onnx.ModelProto, feed: Feed) -> list[SizedNode]:
    """The distinct fused nodes of the main graph that have any output to compute."""
    fused = list(filter(is_fused, model.graph.node))
    shapes = probe_shapes(model, (name for n in fused for name in (*n.input, *n.output)), feed)
    by_key: dict[object, SizedNode] = {}
    for node in fused:
        spec = read_spec(node)
        inputs, outputs = (
            tuple(map(shapes.__getitem__, side)) for side in (node.input, node.output)
        )
        if (key := (spec.signature, inputs, outputs)) in by_key:
            by_key[key] = replace(by_key[key], count=by_key[key].count + 1)
        elif math.prod(outputs[0]):
            by_key[key] = SizedNode(extract_node_model(model, node), spec, inputs, outputs)
    return list(by_key.values())


def probe_inputs(model: onnx.ModelProto, submodels: Iterable[onnx.ModelProto], feed: Feed) -> Feed:
    """The inputs of `submodels` when the model runs on `feed`."""
    return probe_values(
        model, [value.name for submodel in submodels for value in submodel.graph.input], feed
    )
