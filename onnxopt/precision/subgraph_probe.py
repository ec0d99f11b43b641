"""Reads values from inside If, Loop and Scan, which cannot be graph outputs.

Each value is flattened into a float32 record: its index, rank, shape and elements. Every subgraph
passes the concatenation of its records outward, as one further output of its node.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxopt.custom_ops.nodes import is_fused
from onnxopt.rewrites.ir import protos

SCAN_OUTPUT_ATTRIBUTES = "scan_output_axes", "scan_output_directions"


class SubgraphProbe:
    """`model` has one further output, `output`. Value names must be unique across its graphs."""

    def __init__(self, source: onnx.ModelProto, names: Sequence[str]) -> None:
        self.model, self._names = protos.copy(source), names
        self._used_names = protos.get_model_value_names(source)
        self.output = self._collect_records(self.model.graph, [], is_subgraph=False)
        self.model.graph.output.append(_make_vector_info(self.output))

    def iter_values(self, records: NDArray[np.float32]) -> Iterator[tuple[str, NDArray[Any]]]:
        """A value comes once for each time that its subgraph ran."""
        offset = 0
        while offset < len(records):
            index, rank = map(int, records[offset : offset + 2])
            start = offset + 2 + rank
            shape = tuple(map(int, records[offset + 2 : start]))
            offset = start + math.prod(shape)
            yield self._names[index], records[start:offset].reshape(shape)

    def _collect_records(
        self, graph: onnx.GraphProto, parts: list[str], is_subgraph: bool = True
    ) -> str:
        """Returns the name of `parts`, followed by the records of the graph and its subgraphs."""
        for node in list(graph.node):
            if any(self._list_probed(inner) for inner in protos.iter_subgraphs([node])):
                parts.append(self._flatten(graph, self._add_record_output(graph, node)))
        for index in self._list_probed(graph) if is_subgraph else ():
            shape = self._add_node(graph, "Shape", self._names[index])
            rank = self._add_node(graph, "Shape", shape)
            parts.append(self._add_constant(graph, np.array([index], np.float32)))
            parts += (self._flatten(graph, name) for name in (rank, shape, self._names[index]))
        return self._add_node(graph, "Concat", self._add_empty_vector(graph), *parts, axis=0)

    def _list_probed(self, graph: onnx.GraphProto) -> list[int]:
        fused = {n for node in filter(is_fused, graph.node) for n in (*node.input, *node.output)}
        return [index for index, name in enumerate(self._names) if name in fused]

    def _add_record_output(self, outer: onnx.GraphProto, node: onnx.NodeProto) -> str:
        output, subgraphs = self._make_name(), list(protos.iter_direct_subgraphs(node))
        if node.op_type == "Loop":  # a loop-carried value, since only that may change its size
            (body,), carried = subgraphs, self._make_name()
            carried_count = len(body.input) - 2
            node.input.extend([""] * (2 - len(node.input)) + [self._add_empty_vector(outer)])
            body.input.append(_make_vector_info(carried))
            records = self._collect_records(body, [carried])
            body.output.insert(1 + carried_count, _make_vector_info(records))
            node.output.insert(carried_count, output)
            return output
        for subgraph in subgraphs:
            subgraph.output.append(_make_vector_info(self._collect_records(subgraph, [])))
        for attribute in node.attribute:
            if attribute.name in SCAN_OUTPUT_ATTRIBUTES:
                attribute.ints.append(0)
        node.output.append(output)
        return output

    def _flatten(self, graph: onnx.GraphProto, name: str) -> str:
        floats = self._add_node(graph, "Cast", name, to=TensorProto.FLOAT)
        return self._add_node(graph, "Reshape", floats, self._add_constant(graph, np.array([-1])))

    def _add_empty_vector(self, graph: onnx.GraphProto) -> str:
        return self._add_constant(graph, np.empty(0, np.float32))

    def _add_constant(self, graph: onnx.GraphProto, values: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, name := self._make_name()))
        return name

    def _add_node(self, graph: onnx.GraphProto, op: str, *inputs: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [name := self._make_name()], **attributes))
        return name

    def _make_name(self) -> str:
        return protos.make_unique_name("probe", self._used_names)


def _make_vector_info(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
