"""The subgraph of an If, Loop or Scan as a model of its own, so that rules need no scopes."""

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import ElementType

from .analysis.sizes import make_derived_symbol
from .conversion import ImportedModel
from .ir import protos
from .ir.constants import is_constant, load_values
from .ir.graph import Shape, Size, Tensor, get_producer
from .ir.weight_store import make_tensor

CONTROL_FLOW_OPS = ("If", "Loop", "Scan")


def _to_inner_size(size: Size) -> Size:
    """One symbol, since a subgraph may have no tensor from which to read a formula's terms."""
    return size if size.is_Atom else make_derived_symbol("outer", size)


class SubgraphModel:
    """In `model`, outer constants are initializers, and other outer values are inputs."""

    def __init__(self, outer: ImportedModel, source: onnx.GraphProto) -> None:
        self._outer, self._source = outer, source
        self._outer_constants: set[str] = set()
        self.shared: set[str] = set()  # constants that the outer graph keeps in any case
        self.captured_shapes: dict[str, Shape] = {}  # with the equalities that the outer graph has
        self.model = onnx.ModelProto(
            ir_version=outer.model.ir_version, opset_import=outer.model.opset_import, graph=source
        )
        for value in self.model.graph.input:  # nothing holds a loop to the sizes that it declares
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        for name in protos.list_captured_names(source):
            self._capture(outer.get_tensor(name))

    def _capture(self, tensor: Tensor) -> None:
        graph = self.model.graph
        if (constant := self._get_constant(tensor)) is None:
            graph.input.append(helper.make_value_info(tensor.name, self._get_type(tensor)))
            if (shape := self._outer.graph.get_shape(tensor)) is not None:
                self.captured_shapes[tensor.name] = tuple(map(_to_inner_size, shape))
            return
        graph.initializer.append(constant)
        graph.initializer[-1].name = tensor.name
        self._outer_constants.add(tensor.name)
        if tensor.outputs or tensor.name in self._outer.preserved_names:
            self.shared.add(tensor.name)

    def _get_constant(self, tensor: Tensor) -> onnx.TensorProto | None:
        if is_constant(tensor):
            return self._outer.initializers[tensor.name]
        if alias := get_producer(tensor, "Identity"):  # how TorchScript writes equal weights
            equal = alias.inputs[0]
            if is_constant(equal):
                return make_tensor("", load_values(equal), self._outer.graph.store)
        node = get_producer(tensor, "Constant")
        value: onnx.TensorProto | None = node.attrs.get("value") if node else None
        return value

    def _get_type(self, tensor: Tensor) -> onnx.TypeProto:
        graph = self._outer.graph
        dtype, shape = graph.get_dtype(tensor), graph.get_shape(tensor)
        if dtype is None or get_producer(tensor) is None:
            return graph.declared_types.get(tensor.name, onnx.TypeProto())
        dims = shape and [int(size) if size.is_Integer else str(size) for size in shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), dims)

    def write_back(self, rewritten: onnx.ModelProto) -> None:
        """Replace the subgraph. onnxruntime shows a kernel only the constants of its own graph."""
        graph = protos.copy(rewritten.graph)
        local_initializers = {tensor.name for tensor in self._source.initializer}
        del graph.input[:]
        graph.input.extend(
            value for value in self._source.input if value.name not in local_initializers
        )

        needed = {name for node in graph.node if is_fused(node) for name in node.input}
        local = {}
        for index in reversed(range(len(graph.initializer))):
            if (name := graph.initializer[index].name) not in self._outer_constants:
                continue
            if name in needed:  # ONNX lets no name hide an outer one
                local[name] = protos.make_unique_name(f"{name}_local", self._outer.graph.used_names)
                graph.initializer[index].name = local[name]
            else:
                del graph.initializer[index]
        for inner in protos.list_graph_tree(graph):
            for node in inner.node:
                node.input[:] = [local.get(name, name) for name in node.input]
        _keep_float16_nodes(graph, self._outer.graph.used_names)
        self._source.CopyFrom(graph)


def _keep_float16_nodes(graph: onnx.GraphProto, used_names: set[str]) -> None:
    """Gives each float16 fused node between standard nodes a consumer that has a float16 kernel.

    Otherwise onnxruntime's CPU provider casts all its inputs to float32. In a subgraph it does not
    fold those casts, so the weights would not be constants. A Flatten only aliases its input.
    """
    fused = list(filter(is_fused, graph.node))
    produced = {name for node in fused for name in node.output}
    consumed = {name for node in fused for name in node.input} | {v.name for v in graph.output}
    for node in fused:
        is_isolated = produced.isdisjoint(node.input) and consumed.isdisjoint(node.output)
        if is_isolated and read_spec(node).output_type is ElementType.F16:
            unused = protos.make_unique_name(f"{node.output[0]}_float16", used_names)
            graph.node.append(helper.make_node("Flatten", node.output[:1], [unused], axis=0))
