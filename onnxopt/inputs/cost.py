"""Estimates the memory and work of a float32 run from the input shapes, without running it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx
from onnx import inliner

from onnxopt.rewrites.analysis.inference import infer_tensor_infos
from onnxopt.rewrites.analysis.multiply_adds import MULTIPLY_ADD_COUNTERS
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import is_constant
from onnxopt.rewrites.ir.graph import Graph, Node, Tensor
from onnxopt.rewrites.subgraphs import CONTROL_FLOW_OPS, SubgraphModel

ELEMENT_BYTES = 4


@dataclass(frozen=True)
class RunCost:
    """A lower bound: a size that depends on data counts as 1, and a loop as one iteration."""

    peak_bytes: int  # of the activations that are live together
    multiply_adds: int


def estimate_run_cost(source: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> RunCost:
    return _estimate_graph_cost(import_for_inference(source, shapes))


def import_for_inference(
    source: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]
) -> ImportedModel:
    """Shape inference sees through neither Constant nodes nor functions, fused nodes included."""
    model = inliner.inline_local_functions(source) if source.functions else protos.copy(source)
    for graph in protos.iter_graphs(model):
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if protos.is_tensor_constant(node):
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]
    for value in model.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            dims = value.type.tensor_type.shape.dim
            del dims[:]
            dims.extend(onnx.TensorShapeProto.Dimension(dim_value=n) for n in shapes[value.name])
    return ImportedModel(model)


def _estimate_graph_cost(imported: ImportedModel) -> RunCost:
    graph = imported.graph
    infer_tensor_infos(graph)
    nodes = graph.sort_nodes()
    last_use = {tensor.name: node for node in nodes for tensor in (*node.outputs, *node.inputs)}
    live = {t.name: _count_bytes(graph, t) for t in graph.inputs if not is_constant(t)}
    live_bytes = peak_bytes = sum(live.values())
    multiply_adds = 0
    for node in nodes:
        for tensor in node.outputs:
            live[tensor.name] = _count_bytes(graph, tensor)
            live_bytes += live[tensor.name]
        cost = _estimate_node_cost(imported, node)
        peak_bytes = max(peak_bytes, live_bytes + cost.peak_bytes)
        multiply_adds += cost.multiply_adds
        for tensor in (*node.inputs, *node.outputs):
            if last_use[tensor.name] is node and tensor.name not in graph.externally_used:
                live_bytes -= live.pop(tensor.name, 0)
    return RunCost(peak_bytes, multiply_adds)


def _estimate_node_cost(imported: ImportedModel, node: Node) -> RunCost:
    """The memory is what the node needs besides its inputs and outputs."""
    if node.is_op(*CONTROL_FLOW_OPS) and node.source is not None:
        subgraphs = protos.iter_direct_subgraphs(node.source)
        models = (SubgraphModel(imported, subgraph).model for subgraph in subgraphs)
        costs = [_estimate_graph_cost(ImportedModel(model, imported.graph)) for model in models]
        return RunCost(max(c.peak_bytes for c in costs), max(c.multiply_adds for c in costs))
    inputs, outputs = (
        [_get_known_shape(imported.graph, tensor) for tensor in side]
        for side in (node.inputs, node.outputs)
    )
    if counter := MULTIPLY_ADD_COUNTERS.get(node.op):
        with suppress(IndexError, ZeroDivisionError):  # a rank is unknown, or a size is 0
            count = counter(inputs, outputs)
            score_count = count // (2 * inputs[0][-1]) if node.op == "Attention" else 0
            return RunCost(score_count * ELEMENT_BYTES, count)
    return RunCost(0, 0)


def _get_known_shape(graph: Graph, tensor: Tensor) -> list[int]:
    return [int(size) if size.is_Integer else 1 for size in graph.get_shape(tensor) or ()]


def _count_bytes(graph: Graph, tensor: Tensor) -> int:
    return math.prod(_get_known_shape(graph, tensor)) * ELEMENT_BYTES
