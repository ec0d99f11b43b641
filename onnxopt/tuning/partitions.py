"""Partitions a rewritten model into the smallest subgraphs that can be compared with the original.

A value that has one name in both models is the same in both. Nodes that are joined by any other
value, such as a channels-last tensor or merged projections, can only be fused or not together.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import Op
from onnxopt.custom_ops.support.cache import hash_contents
from onnxopt.rewrites.analysis.declared_types import infer_types
from onnxopt.rewrites.ir import protos


@dataclass(frozen=True)
class NodeSet:
    """Some of a model's nodes, by index, and the run-time values that they read."""

    indices: tuple[int, ...]
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Partition:
    specs: tuple[Op, ...]
    outputs: tuple[str, ...]
    fused: NodeSet
    unfused: NodeSet
    context: str  # equal for partitions that differ only in names and weights
    was_fused: bool  # in the original too, so only its definition can replace it


class Partitioning:
    def __init__(self, original: onnx.ModelProto, rewritten: onnx.ModelProto) -> None:
        self._before, self._after = _GraphIndex(original), _GraphIndex(rewritten)
        self._types = infer_types(original)
        self._shared = self._before.names & self._after.names
        self._boundary_values = self._shared & self._before.runtime_values
        self.partitions = [
            partition
            for members in self._iter_components()
            if (partition := self._make_partition(members))
        ]

    def group_by_context(self) -> dict[str, list[Partition]]:
        groups = defaultdict(list)
        for partition in self.partitions:
            groups[partition.context].append(partition)
        return groups

    def extract_fused_model(self, partition: Partition) -> onnx.ModelProto:
        return self._after.extract_model(partition.fused, partition.outputs, self._types)

    def extract_unfused_model(self, partition: Partition) -> onnx.ModelProto:
        return self._before.extract_model(partition.unfused, partition.outputs, self._types)

    def can_extract(self, partition: Partition) -> bool:
        """A model's inputs must declare their types."""
        inputs = (*partition.fused.inputs, *partition.unfused.inputs)
        return all(self._types.get(name, onnx.TypeProto()).tensor_type.elem_type for name in inputs)

    def get_exclusive_nodes(self, partitions: Iterable[Partition]) -> set[str]:
        """The first outputs of the original nodes that belong to `partitions` and no others."""
        use_counts = Counter(
            index for partition in self.partitions for index in partition.unfused.indices
        )
        selected_counts = Counter(
            index for partition in partitions for index in partition.unfused.indices
        )
        nodes = (
            self._before.nodes[index]
            for index in selected_counts
            if selected_counts[index] == use_counts[index]
        )
        return {node.output[0] for node in nodes} & self._before.runtime_values

    def _iter_components(self) -> Iterator[set[int]]:
        """A new value joins its consumers to its producer, if that depends on a fused node."""
        neighbors: dict[int, set[int]] = defaultdict(set)
        for index, node in enumerate(self._after.nodes):
            producers = [
                self._after.producer.get(n) for n in _list_inputs(node) if n not in self._shared
            ]
            linked = {
                producer for producer in producers if producer is not None and producer in neighbors
            }
            if linked or is_fused(node):
                neighbors[index] |= linked
            for producer in linked:
                neighbors[producer].add(index)
        while neighbors:
            members, pending = set(), [next(iter(neighbors))]
            while pending:
                members.add(index := pending.pop())
                pending += neighbors.pop(index, ())
            yield members

    def _make_partition(self, members: set[int]) -> Partition | None:
        nodes = [self._after.nodes[index] for index in sorted(members)]
        produced = dict.fromkeys(
            name for node in nodes for name in node.output if name in self._shared
        )
        outputs = tuple(name for name in produced if self._after.consumers[name] - members)
        if not outputs:
            return None
        fused, unfused = (
            graph_index.collect_nodes(outputs, self._boundary_values, produced)
            for graph_index in (self._after, self._before)
        )
        originals = [self._before.nodes[index] for index in unfused.indices]
        specs = tuple(read_spec(node) for node in nodes if is_fused(node))
        context = hash_contents(
            repr([spec.signature for spec in specs]),
            repr(sorted(node.op_type for node in originals)),
            repr([self._get_declared_shape(name) for name in outputs]),
        )
        return Partition(
            specs, outputs, fused, unfused, context[:16], any(map(is_fused, originals))
        )

    def _get_declared_shape(self, name: str) -> list[int]:
        dims = self._types.get(name, onnx.TypeProto()).tensor_type.shape.dim
        return [dim.dim_value for dim in dims]


class _GraphIndex:
    """The producer and consumers of each value of a model's main graph."""

    _GRAPH_OUTPUT = -1

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, graph = model, model.graph
        self.nodes = list(graph.node)
        self.producer = {
            n: index for index, node in enumerate(self.nodes) for n in node.output if n
        }
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self.names = {*self.producer, *self._weights, *(value.name for value in graph.input)}
        self.consumers: dict[str, set[int]] = defaultdict(set)
        for output in graph.output:
            self.consumers[output.name].add(self._GRAPH_OUTPUT)
        for index, node in enumerate(self.nodes):
            for name in _list_inputs(node):
                self.consumers[name].add(index)

        self.runtime_values: set[str] = set()  # depends on the model's inputs
        pending = [value.name for value in graph.input if value.name not in self._weights]
        while pending:
            if (name := pending.pop()) and name not in self.runtime_values:
                self.runtime_values.add(name)
                indices = self.consumers[name] - {self._GRAPH_OUTPUT}
                pending += (output for index in indices for output in self.nodes[index].output)

    def collect_nodes(
        self, outputs: Iterable[str], boundary_values: set[str], inside: Collection[str]
    ) -> NodeSet:
        """The nodes that compute `outputs` from constants and from `boundary_values`."""
        indices, inputs, pending = set(), set(), list(outputs)
        while pending:
            name = pending.pop()
            if name in boundary_values and name not in inside and name not in self._weights:
                inputs.add(name)
            elif (index := self.producer.get(name)) is not None and index not in indices:
                indices.add(index)
                pending += _list_inputs(self.nodes[index])
        produced = {name for index in indices for name in self.nodes[index].output}
        return NodeSet(tuple(sorted(indices)), tuple(sorted(inputs - produced)))

    def extract_model(
        self, node_set: NodeSet, outputs: Iterable[str], types: dict[str, onnx.TypeProto]
    ) -> onnx.ModelProto:
        """Sizes that vary in the model vary here too, or onnxruntime would fold more."""

        def make_value_infos(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
            return [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in names]

        nodes = [self.nodes[index] for index in node_set.indices]
        input_names = dict.fromkeys(name for node in nodes for name in _list_inputs(node))
        inner = {name for node in nodes for name in node.output}.difference(outputs)
        graph = helper.make_graph(
            nodes,
            "excerpt",
            make_value_infos(node_set.inputs),
            make_value_infos(outputs),
            [self._weights[name] for name in input_names if name in self._weights],
            value_info=[info for info in self._model.graph.value_info if info.name in inner],
        )
        model = protos.copy_without(self._model, "graph")
        model.graph.CopyFrom(graph)
        return model


def _list_inputs(node: onnx.NodeProto) -> list[str]:
    captured = set().union(*map(protos.get_value_names, protos.iter_subgraphs([node])))
    return [name for name in (*node.input, *sorted(captured)) if name]
