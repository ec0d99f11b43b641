"""Upcasts a model's 16-bit floats to float32."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import get_onnx_types
from onnxopt.custom_ops.schema import OPS
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.weight_store import (
    WeightStore,
    get_store,
    get_stored_region,
    is_external,
    make_tensor,
)

HALF_TYPES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def get_compute_types(model: onnx.ModelProto) -> set[int]:
    """The element types that the model works in. A weight that is only cast does not count."""
    nodes = list(protos.iter_nodes(model))
    used = {name for node in nodes for name in _list_computed_inputs(node)}
    types = {
        value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)
    }
    for graph in protos.iter_graphs(model):
        types |= {tensor.data_type for tensor in graph.initializer if tensor.name in used}
    return types | {attribute.i for attribute in _iter_type_attributes(nodes)}


def _list_computed_inputs(node: onnx.NodeProto) -> list[str]:
    """Those whose type is a precision that the node computes in."""
    if node.op_type == "Cast":
        return []
    is_op = is_fused(node) and node.op_type in OPS  # not a call in a region's function
    has_blocks = is_op and any(item.name == "scale_type" for item in node.attribute)
    exact_inputs = read_spec(node).exact_inputs if has_blocks else ()
    return [name for index, name in enumerate(node.input) if index not in exact_inputs]


def upcast_model(
    source: onnx.ModelProto, types: Collection[int] = HALF_TYPES, *, keep_fused: bool = False
) -> onnx.ModelProto:
    """Return a copy with float32 for `types`, or the model itself if it does not use them.

    With `keep_fused`, fused nodes keep their types and get casts around them.
    """
    if get_compute_types(source).isdisjoint(types):
        return source
    model, store = protos.copy(source), get_store(source)
    nodes = list(protos.iter_nodes(model))
    for attribute in _iter_type_attributes(nodes):
        if attribute.i in types:
            attribute.i = TensorProto.FLOAT
    for graph in protos.iter_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            _upcast_type(value.type, types)
    for function in model.functions:
        del function.value_info[:]

    if keep_fused:
        graphs = list(protos.iter_graphs(model))
        used_names = set().union(*map(protos.get_value_names, graphs))
        for graph in reversed(graphs):  # a graph's subgraphs are copied along with its nodes
            _CastInserter(graph, types, used_names).insert_casts()
    fused_inputs = {
        name for node in protos.iter_op_calls(model) for name in node.input if keep_fused
    }
    for tensor in protos.iter_tensors(model):
        if tensor.data_type in types and tensor.name not in fused_inputs:
            _upcast_tensor(tensor, store)
    return model


def _upcast_tensor(tensor: TensorProto, store: WeightStore | None) -> None:
    def make_upcast_tensor(target: WeightStore | None) -> TensorProto:
        return make_tensor(tensor.name, to_array(tensor).astype(np.float32), target)

    if store is None or not is_external(tensor):
        tensor.CopyFrom(make_upcast_tensor(None))
        return
    if (key := ("upcast", tensor.name, get_stored_region(tensor))) not in store.derived:
        store.derived[key] = make_upcast_tensor(store)
    tensor.CopyFrom(store.derived[key])


def _iter_type_attributes(nodes: list[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
    for node in filter(protos.is_standard, nodes):
        if node.op_type != "BitCast":
            yield from (a for a in node.attribute if a.name in TYPE_ATTRIBUTES)


def _upcast_type(value_type: onnx.TypeProto, types: Collection[int]) -> None:
    field = value_type.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        _upcast_type(getattr(value_type, field).elem_type, types)
    elif value_type.tensor_type.elem_type in types:
        value_type.tensor_type.elem_type = TensorProto.FLOAT


class _CastInserter:
    """Restores the 16-bit types of fused nodes in an upcast graph, with casts around them."""

    def __init__(
        self, graph: onnx.GraphProto, types: Collection[int], used_names: set[str]
    ) -> None:
        self._graph, self._types, self._used_names = graph, types, used_names
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._half_names: dict[str, str] = {}

    def insert_casts(self) -> None:
        graph = self._graph
        if not any(map(is_fused, graph.node)):
            return
        nodes, upcast_names = [], set()
        for node in map(protos.copy, graph.node):
            if not is_fused(node):
                nodes.append(node)
                continue
            types = get_onnx_types(node)
            node.input[:] = [
                name and self._get_half_input(name, types[name], nodes) for name in node.input
            ]
            nodes.append(node)
            for index, name in enumerate(node.output):
                if types[name] in self._types:
                    node.output[index] = half_name = self._make_half_name(name)
                    half_info = helper.make_tensor_value_info(half_name, types[name], None)
                    graph.value_info.append(half_info)  # a region's outputs have no inferred type
                    nodes.append(_make_cast(half_name, name, TensorProto.FLOAT))
                    upcast_names.add(name)

        consumed = {name for node in nodes for name in node.input}
        consumed.update(*map(protos.get_value_names, protos.iter_subgraphs(nodes)))
        consumed.update(value.name for value in (*graph.input, *graph.output))
        del graph.node[:]
        unused = upcast_names - consumed
        graph.node.extend(node for node in nodes if unused.isdisjoint(node.output))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in consumed:  # not worth upcasting
                del graph.initializer[index]

    def _make_half_name(self, name: str) -> str:
        self._half_names[name] = protos.make_unique_name(f"{name}_half", self._used_names)
        return self._half_names[name]

    def _get_half_input(self, name: str, onnx_type: int, nodes: list[onnx.NodeProto]) -> str:
        if onnx_type not in self._types:
            return name
        if name not in self._half_names:
            half_name = self._make_half_name(name)
            if name in self._constants:  # kernels need weights at load, so no Cast will do
                self._graph.initializer.append(self._constants[name])
                self._graph.initializer[-1].name = half_name
            else:
                nodes.append(_make_cast(name, half_name, onnx_type))
        return self._half_names[name]


def _make_cast(source: str, target: str, onnx_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=onnx_type)


def restore_interface(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Give an upcast model the input and output types of its source again."""
    graph, float32_names = model.graph, {}
    used_names = protos.get_model_value_names(model)
    defaults = {tensor.name for tensor in graph.initializer}
    casts = []
    sides = (graph.input, source.graph.input), (graph.output, source.graph.output)
    for is_output, (values, originals) in enumerate(sides):
        for value, original in zip(values, originals, strict=True):
            original_type = original.type.tensor_type.elem_type
            if value.type.tensor_type.elem_type == original_type or value.name in defaults:
                continue
            value.CopyFrom(original)
            if value.name in float32_names:
                continue
            name, float32_names[value.name] = (
                value.name,
                protos.make_unique_name(f"{value.name}_wide", used_names),
            )
            if not is_output:
                casts.append(_make_cast(name, float32_names[name], TensorProto.FLOAT))
            else:
                casts.append(_make_cast(float32_names[name], name, original_type))
    for inner in protos.iter_graphs(model):
        for node in inner.node:
            node.input[:] = [float32_names.get(name, name) for name in node.input]
            node.output[:] = [float32_names.get(name, name) for name in node.output]
        for info in inner.value_info:
            info.name = float32_names.get(info.name, info.name)
    graph.node.extend(casts)
