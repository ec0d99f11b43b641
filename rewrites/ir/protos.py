"""Walking and copying ONNX protobuf messages."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import is_region, list_inner_nodes, read_body
from onnxopt.custom_ops.schema import DOMAIN, Op

M = TypeVar("M", bound=Message)

MIN_OPSET_WITH_ALLOWZERO = 14
RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
    | {"RandomUniform", "RandomUniformLike"}
)


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def get_standard_opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def get_metadata(model: onnx.ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def set_metadata(model: onnx.ModelProto, key: str, value: str) -> None:
    entries = (entry for entry in model.metadata_props if entry.key == key)
    (next(entries, None) or model.metadata_props.add(key=key)).value = value


def iter_direct_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def iter_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Every graph nested in these nodes, at any depth."""
    for node in nodes:
        for graph in iter_direct_subgraphs(node):
            yield graph
            yield from iter_subgraphs(graph.node)


def list_graph_tree(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, then its subgraphs at any depth. A parent precedes its subgraphs."""
    return [graph, *iter_subgraphs(graph.node)]


def iter_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    yield from iter_subgraphs(model.graph.node)
    for function in model.functions:
        yield from iter_subgraphs(function.node)


def iter_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in iter_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def iter_weights(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The initializers and Constant values of the graph and its subgraphs."""
    for graph in (model.graph, *iter_subgraphs(model.graph.node)):
        yield from graph.initializer
        for node in graph.node:
            if node.op_type == "Constant" and is_standard(node):
                yield from (item.t for item in node.attribute if item.HasField("t"))


def iter_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [item for node in iter_nodes(model) for item in node.attribute]
    attributes += [item for function in model.functions for item in function.attribute_proto]
    sparse: list[onnx.SparseTensorProto] = []
    for graph in iter_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for item in attributes:
        yield from [item.t] if item.HasField("t") else item.tensors
        sparse += [item.sparse_tensor] if item.HasField("sparse_tensor") else item.sparse_tensors
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def get_constant_tensors(*graphs: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The initializers, and the tensors of Constant nodes, by value name."""
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    nodes = (node for graph in graphs for node in graph.node if is_tensor_constant(node))
    return tensors | {node.output[0]: node.attribute[0].t for node in nodes}


def is_tensor_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]


def iter_fused_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every use of our ops, wherever it is. A region gives copies of its nodes."""
    for node in iter_op_calls(model):
        yield from list_inner_nodes(node)


def list_kernel_specs(model: onnx.ModelProto) -> list[Op]:
    """The spec of everything that needs a kernel: the fused nodes, and the packing in regions."""
    bodies = (read_body(call).nodes if is_region(call) else [call] for call in iter_op_calls(model))
    return [read_spec(node) for nodes in bodies for node in nodes]


def iter_op_calls(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The fused nodes and regions of the model itself, and not of their definitions."""
    for graph in iter_graphs(model):
        yield from filter(is_fused, graph.node)
    for function in model.functions:
        if function.domain != DOMAIN:
            yield from filter(is_fused, function.node)


def get_value_names(graph: onnx.GraphProto) -> set[str]:
    """Every value that the graph itself defines, describes or reads."""
    return (
        {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
        | {tensor.name for tensor in graph.initializer}
        | {sparse.values.name for sparse in graph.sparse_initializer}
        | {name for node in graph.node for name in (*node.input, *node.output)}
    )


def get_model_value_names(model: onnx.ModelProto) -> set[str]:
    """Those of all its graphs, which a new name must avoid."""
    return set().union(*map(get_value_names, iter_graphs(model)))


def list_captured_names(graph: onnx.GraphProto) -> list[str]:
    """The outer values that a subgraph reads, at any depth, in the order of their first use."""
    defined = {"", *(value.name for value in graph.input), *(t.name for t in graph.initializer)}
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)
    read: list[str] = []
    for node in graph.node:
        defined.update(node.output)
        read += [
            *node.input,
            *(
                name
                for subgraph in iter_direct_subgraphs(node)
                for name in list_captured_names(subgraph)
            ),
        ]
    read += [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in defined]


def delete_if(field: Any, predicate: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(field))):
        if predicate(field[index]):
            del field[index]


def get_consumed_names(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *map(list_captured_names, iter_direct_subgraphs(node)))
    return names


def make_unique_name(prefix: str, used_names: set[str]) -> str:
    """Return a name that is not in `used_names`, and add it there."""
    name, suffix = prefix, len(used_names)
    while name in used_names:
        name, suffix = f"{prefix}_{suffix}", suffix + 1
    used_names.add(name)
    return name


def copy(message: M) -> M:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def copy_without(message: M, *fields: str) -> M:
    """Copy a message without touching the named fields, which may hold gigabytes."""
    remaining = {
        field.name: value for field, value in message.ListFields() if field.name not in fields
    }
    return type(message)(**remaining)


def copy_without_graph_fields(model: onnx.ModelProto, *fields: str) -> onnx.ModelProto:
    cleared = copy_without(model, "graph")
    cleared.graph.CopyFrom(copy_without(model.graph, *fields))
    return cleared
