"""Import to and export from the rules' graph, losing nothing.

graphsurgeon's own round trip drops overloads, metadata, doc strings and overridable inputs, and
fails on some attributes. So whatever no rule touched is copied from the source model instead.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec

from .analysis.axis_names import disambiguate_axis_names
from .analysis.declared_types import infer_types
from .definitions import attach_definitions
from .ir import protos
from .ir.constants import is_constant, load_values, to_array
from .ir.graph import Graph, LazyArray, Node, Tensor
from .ir.weight_store import get_store, make_tensor

MIN_IR_WITH_OVERRIDABLE_INITIALIZERS = 4


class ImportedModel:
    """Holds a model's graph while rules change it."""

    def __init__(
        self, model: onnx.ModelProto, outer: Graph | None = None, shared: Collection[str] = ()
    ) -> None:
        """For a subgraph, `shared` names the constants that must stay as they are for `outer`."""
        self.model = model
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.preserved_names = {*shared, *(output.name for output in model.graph.output)}
        self._tensors: dict[str, Tensor] = {}
        store = outer.store if outer else get_store(model)
        self.graph = Graph(
            protos.get_standard_opset(model), store, declared_types=infer_types(model)
        )
        if outer:
            self.graph.used_names = outer.used_names
        else:
            self.graph.output_names = {output.name for output in model.graph.output}
            for scope in protos.list_graph_tree(model.graph):
                self.graph.used_names |= protos.get_value_names(scope) | {
                    n.name for n in scope.node
                }
        self._import(model.graph)
        self._consumed_at_import = {name for name, t in self._tensors.items() if t.outputs}
        self._consumed_at_import |= self.graph.externally_used & self._tensors.keys()
        self._produced_at_import = {name for name, t in self._tensors.items() if t.inputs}

    def _import(self, source: onnx.GraphProto) -> None:
        graph = self.graph
        can_override = self.model.ir_version >= MIN_IR_WITH_OVERRIDABLE_INITIALIZERS
        inputs = {value.name for value in source.input}
        for tensor in source.initializer:
            if can_override and tensor.name in inputs:
                graph.overridable.add(tensor.name)
            else:
                self._tensors[tensor.name] = gs.Constant(tensor.name, to_lazy_array(tensor))
        graph.inputs = [self.get_tensor(value.name) for value in source.input]

        for index, proto in enumerate(source.node):
            if is_fused(proto):
                read_spec(proto)  # rules may then trust the attributes
            node = Node(
                proto.op_type, proto.name, "" if protos.is_standard(proto) else proto.domain
            )
            node.attrs = {item.name: _read_attribute(item) for item in proto.attribute}
            node.inputs = [self.get_tensor(name) for name in proto.input]
            node.outputs = [self.get_tensor(name) for name in proto.output]
            node.source, node.position = proto, (index,)
            graph.nodes.add(node)
        self.update_captures()

    def update_captures(self) -> bool:
        """Record what subgraphs read, and remove what only computed values that they no longer
        read. Returns whether there were such values.
        """
        graph, before = self.graph, self.graph.externally_used
        graph.externally_used = set(self.preserved_names)
        for node in graph.nodes:
            subgraphs = protos.iter_direct_subgraphs(node.source) if node.source is not None else ()
            node.captured = {
                name for subgraph in subgraphs for name in protos.list_captured_names(subgraph)
            }
            graph.externally_used |= node.captured
        released = sorted(before - graph.externally_used)
        graph.remove_unused([self.get_tensor(name) for name in released])
        return bool(released)

    def get_tensor(self, name: str) -> Tensor:
        if not name:
            return gs.Variable.empty()
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def export(self) -> onnx.ModelProto:
        source = self.model.graph
        model = protos.copy_without_graph_fields(
            self.model, "node", "initializer", "input", "value_info"
        )
        nodes = self.graph.sort_nodes()
        model.graph.node.extend(node.to_proto() for node in nodes)

        removed = {name for name in self._produced_at_import if not self._tensors[name].inputs} | {
            name
            for name in self._consumed_at_import
            if is_constant(self._tensors[name]) and not self.graph.is_used(self._tensors[name])
        }
        for tensor in source.initializer:
            if tensor.name not in removed:
                model.graph.initializer.add().CopyFrom(tensor)
        for constant in self.graph.added_constants.values():
            if self.graph.is_used(constant):
                added = make_tensor(constant.name, load_values(constant), self.graph.store)
                model.graph.initializer.add().CopyFrom(added)

        # Old files must list constants as inputs, which in today's IR would make them variables.
        model.graph.input.extend(
            value for value in source.input if not is_constant(self._tensors.get(value.name))
        )
        model.ir_version = max(model.ir_version, MIN_IR_WITH_OVERRIDABLE_INITIALIZERS)
        model.graph.value_info.extend(
            info for info in source.value_info if info.name not in removed
        )
        self._add_fused_value_infos(nodes, model.graph)
        disambiguate_axis_names(self.graph, model.graph)
        attach_definitions(model)
        return model

    def _add_fused_value_infos(self, nodes: list[Node], target: onnx.GraphProto) -> None:
        """onnxruntime cannot infer a custom op's shapes, and its own fusions need them."""
        described = {info.name for info in (*target.value_info, *target.output)}
        for name in (tensor.name for node in nodes if node.is_fused for tensor in node.outputs):
            if name not in described and name in self.graph.declared_types:
                target.value_info.append(
                    helper.make_value_info(name, self.graph.declared_types[name])
                )


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def to_lazy_array(tensor: onnx.TensorProto) -> LazyArray:
    return LazyArray(
        partial(to_array, tensor), tensor.dims, helper.tensor_dtype_to_np_dtype(tensor.data_type)
    )
