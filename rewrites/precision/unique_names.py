"""Renames the values that sibling subgraphs define under one name."""

from collections.abc import Mapping

import onnx

from ..ir import protos


def make_subgraph_names_unique(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which a name identifies one value. The main graph's names stay."""
    model = protos.copy(source)
    used_names = protos.get_model_value_names(model)
    defined = _get_defined_names(model.graph)
    for graph in protos.iter_subgraphs(model.graph.node):
        repeated = sorted(_get_defined_names(graph) & defined)
        _rename_values(graph, {n: protos.make_unique_name(n, used_names) for n in repeated})
        defined |= _get_defined_names(graph)
    return model


def _get_defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {name for node in graph.node for name in node.output if name}


def _rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for inner in protos.list_graph_tree(graph):
        for value in (*inner.input, *inner.output, *inner.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in inner.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
