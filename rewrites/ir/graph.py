"""The graph that rules work on: graphsurgeon's nodes and tensors, and one way to change them."""

import heapq
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import sympy
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.custom_ops.support.errors import OnnxoptError

from .protos import copy_without, make_unique_name
from .weight_store import WeightStore

T = TypeVar("T")
Tensor: TypeAlias = gs.Tensor
Size: TypeAlias = sympy.Expr
Shape: TypeAlias = tuple[Size, ...]


class MatchFailure(Exception):
    """A pattern is present but cannot be rewritten. The message tells the user why."""


class Node(gs.Node):  # type: ignore[misc]
    """A node that is compared by identity and remembers where it came from."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, op: str, name: str = "", domain: str = "", **attrs: Any) -> None:
        super().__init__(op, name, attrs, domain=domain)
        self.source: onnx.NodeProto | None = None  # exported as it is, but for its inputs
        self.replaces: list[str] = []  # op types of the input model
        self.lowered_from = ""  # the first output of the contrib op that it is a part of
        self.position: tuple[int, ...] = ()  # unique; keeps the order close to the input model's
        self.captured: set[str] = set()  # outer values that its subgraphs read
        # Its last known index among each input's consumers.
        self.consumer_indices: dict[str, int] = {}

    @property
    def label(self) -> str:
        return str(self.name or self.outputs[0].name)

    @property
    def is_fused(self) -> bool:
        return bool(self.domain == DOMAIN)

    def is_op(self, *op_types: str) -> bool:
        return not self.domain and self.op in op_types

    def to_proto(self) -> onnx.NodeProto:
        inputs, outputs = ([tensor.name for tensor in side] for side in (self.inputs, self.outputs))
        if self.source is None:
            return helper.make_node(
                self.op, inputs, outputs, self.name, None, self.domain, **self.attrs
            )
        proto = copy_without(self.source, "input")
        proto.input.extend(inputs)
        return proto

    def get_optional_input(self, index: int) -> Tensor | None:
        present = index < len(self.inputs) and not self.inputs[index].is_empty()
        return self.inputs[index] if present else None


class LazyArray(LazyValues):  # type: ignore[misc]
    """A constant's values, computed on demand so that few weights are in memory at a time."""

    def __init__(
        self, load: Callable[[], NDArray[Any]], shape: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        self.load, self.shape, self.dtype = load, tuple(shape), dtype

    @staticmethod
    def from_array(values: NDArray[Any]) -> "LazyArray":
        return LazyArray(lambda: values, values.shape, values.dtype)


@dataclass(frozen=True)
class TensorInfo:
    """What holds for a value on every run. None stands for unknown."""

    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None
    value: NDArray[Any] | None = None  # the elements of a small integer tensor, as sizes


@dataclass
class NewNode:
    """A node that `Graph.replace` has yet to connect."""

    node: Node
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


@dataclass
class Graph:
    opset: int
    store: WeightStore | None = None  # where large new weights go
    excluded_nodes: Mapping[str, str] = field(default_factory=dict)  # see `rewrite_model`
    inputs: list[Tensor] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)
    declared_types: dict[str, onnx.TypeProto] = field(default_factory=dict)  # file or inference
    tensor_infos: MutableMapping[str, TensorInfo] = field(default_factory=dict)
    # Applies the equalities that inference proved. Sizes in `tensor_infos` are simplified already.
    simplify_size: Callable[[Size], Size] = lambda size: size
    captured_shapes: dict[str, Shape] = field(default_factory=dict)  # of outer values, as inputs
    externally_used: set[str] = field(default_factory=set)  # graph outputs, or read by subgraphs
    output_names: set[str] = field(default_factory=set)  # of the model; none in a subgraph
    overridable: set[str] = field(default_factory=set)  # initializers that are also inputs
    used_names: set[str] = field(default_factory=set)
    added_constants: dict[object, Tensor] = field(default_factory=dict)
    shared_values: dict[object, Tensor] = field(default_factory=dict)
    analysis_cache: dict[object, Any] = field(default_factory=dict)  # see `get_cached_analysis`
    channels_last_names: set[str] = field(default_factory=set)  # the tensors that rules made NHWC
    quantizations: dict[str, Any] = field(default_factory=dict)  # see `find_quantization`

    def sort_nodes(self) -> list[Node]:
        """Topological order, with ties broken by position."""
        by_output = {tensor.name: node for node in self.nodes for tensor in node.outputs}
        by_output.pop("", None)
        consumers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        in_degree = dict.fromkeys(self.nodes, 0)
        for node in self.nodes:
            for name in (*(tensor.name for tensor in node.inputs), *node.captured):
                if name in by_output:
                    consumers[by_output[name]].append(node)
                    in_degree[node] += 1
        ready = sorted((node.position, node) for node in self.nodes if not in_degree[node])
        ordered = []
        while ready:
            ordered.append(heapq.heappop(ready)[1])
            for node in consumers[ordered[-1]]:
                in_degree[node] -= 1
                if not in_degree[node]:
                    heapq.heappush(ready, (node.position, node))
        if len(ordered) < len(self.nodes):
            raise OnnxoptError("The graph has a cycle. Export the model again.")
        return ordered

    def get_shape(self, tensor: Tensor) -> Shape | None:
        if isinstance(tensor, gs.Constant):
            return tuple(map(sympy.Integer, tensor.shape))
        return self.tensor_infos.get(tensor.name, TensorInfo()).shape

    def get_dtype(self, tensor: Tensor) -> np.dtype[Any] | None:
        if isinstance(tensor, gs.Constant):
            stored: np.dtype[Any] = tensor.dtype
            return stored
        return self.tensor_infos.get(tensor.name, TensorInfo()).dtype

    def get_type_info(self, tensor: Tensor) -> TensorInfo:
        """The info of a value with this tensor's type and shape."""
        return TensorInfo(self.get_dtype(tensor), self.get_shape(tensor))

    def add_variable(self, prefix: str, info: TensorInfo | None = None) -> Tensor:
        tensor = gs.Variable(make_unique_name(prefix, self.used_names))
        self.tensor_infos[tensor.name] = info or TensorInfo()
        return tensor

    def add_constant(self, prefix: str, key: object, values: LazyArray) -> Tensor:
        """Add an initializer. Calls with an equal key share one."""
        if key not in self.added_constants:
            self.added_constants[key] = gs.Constant(
                make_unique_name(prefix, self.used_names), values
            )
        return self.added_constants[key]

    def add_literal(self, prefix: str, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        array = np.asarray(values).astype(dtype)
        return self.add_constant(
            prefix, (array.dtype, array.shape, array.tobytes()), LazyArray.from_array(array)
        )

    def add_shared_op(
        self, op: str, inputs: Sequence[Tensor], info: TensorInfo | None = None, **attrs: Any
    ) -> Tensor:
        """The result of a standard op, computed once however many rules ask for it.

        If nothing comes to read it, it is not exported.
        """
        key = (op, repr(attrs), *(tensor.name for tensor in inputs))
        if key not in self.shared_values or not self.shared_values[key].inputs:
            node = Node(op, **attrs)
            node.inputs, node.outputs = inputs, [self.add_variable(f"onnxopt_{op.lower()}", info)]
            after = max(
                (source.position for source in map(get_producer, inputs) if source), default=(-1,)
            )
            node.position = (*after, len(self.used_names))
            self.nodes.add(node)
            self.shared_values[key] = node.outputs[0]
        return self.shared_values[key]

    def add_axes_op(self, op: str, tensor: Tensor, axes: list[int], shape: Shape) -> Tensor:
        """A shared Squeeze or Unsqueeze, whose result has `shape`."""
        info = TensorInfo(self.get_dtype(tensor), shape)
        if self.opset >= 13:  # `axes` became an input
            return self.add_shared_op(op, [tensor, self.add_literal("axis", axes)], info)
        return self.add_shared_op(op, [tensor], info, axes=axes)

    def get_cached_analysis(self, key: object, compute: Callable[[], T]) -> T:
        """A result that is valid for a whole pass, and too slow to compute for each node."""
        if key not in self.analysis_cache:
            self.analysis_cache[key] = compute()
        result: T = self.analysis_cache[key]
        return result

    def is_used_only_by(self, tensor: Tensor, nodes: Collection[Node]) -> bool:
        """Whether nothing but these nodes can see the tensor."""
        return tensor.name not in self.externally_used and all(
            node in nodes for node in tensor.outputs
        )

    def is_used(self, tensor: Tensor) -> bool:
        return bool(tensor.outputs) or tensor.name in self.externally_used

    def replace(self, old: Sequence[Node], new: Sequence[NewNode]) -> None:
        """Swap nodes. Raises MatchFailure if a removed value is needed elsewhere."""
        recreated = {tensor.name for item in new for tensor in item.outputs}
        needed = {tensor.name for item in new for tensor in item.inputs}
        for node in old:
            if node.source is not None and node.outputs[0].name in self.excluded_nodes:
                raise MatchFailure(self.excluded_nodes[node.outputs[0].name])
            for tensor in node.outputs:
                if tensor.name and tensor.name in needed and tensor.name not in recreated:
                    raise MatchFailure(f"'{tensor.name}' is both inside the pattern and an operand")
                if tensor.name not in recreated and not self.is_used_only_by(tensor, old):
                    others = (f"{n.op} '{n.label}'" for n in get_consumers(tensor) if n not in old)
                    consumer = next(others, "the caller or a subgraph")
                    raise MatchFailure(f"'{tensor.name}' is also read by {consumer}")

        position = max(node.position for node in old)
        released = [tensor for node in old for tensor in self._remove(node)]
        for index, item in enumerate(new):
            item.node.inputs, item.node.outputs = item.inputs, item.outputs
            item.node.position = (*position, index)
            self.nodes.add(item.node)
        self.remove_unused(released)

    def substitute(self, tensor: Tensor, equal: Tensor) -> None:
        """Make the nodes that read a tensor read an equal one."""
        for node in get_consumers(tensor):
            node.inputs = [
                equal if operand is tensor else operand for operand in self._disconnect(node)
            ]
        self.remove_unused([tensor])

    def remove_unused(self, tensors: list[Tensor]) -> None:
        """Remove the nodes that served only to compute these tensors, if nothing reads them."""
        while tensors:
            node = get_producer(tensors.pop())
            if node is not None and not any(map(self.is_used, node.outputs)):
                tensors += self._remove(node)

    def _remove(self, node: Node) -> list[Tensor]:
        inputs = self._disconnect(node)
        node.outputs.clear()
        self.nodes.remove(node)
        return inputs

    def _disconnect(self, node: Node) -> list[Tensor]:
        """Remove a node's inputs. graphsurgeon would search all consumers of a shared constant."""
        inputs = list(node.inputs)
        for tensor in inputs:
            others, index = tensor.outputs, node.consumer_indices.get(tensor.name, 0)
            if others[index : index + 1] != [node]:
                for index in reversed(range(len(others))):
                    others[index].consumer_indices[tensor.name] = index
                    if others[index] is node:
                        break
            others[-1].consumer_indices[tensor.name] = index
            list.__setitem__(others, index, others[-1])
            list.pop(others)
        list.clear(node.inputs)
        return inputs


def get_producer(tensor: Tensor, *op_types: str) -> Node | None:
    """The node that computes a tensor; with `op_types`, only if it is such a standard op."""
    node: Node | None = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not op_types or node.is_op(*op_types)) else None


def skip_producers(tensor: Tensor, *op_types: str) -> Tensor:
    """The input 0 at the start of the chain of such standard ops that computes `tensor`."""
    while node := get_producer(tensor, *op_types):
        tensor = node.inputs[0]
    return tensor


def get_consumers(tensor: Tensor) -> list[Node]:
    """The nodes that read a tensor, each once, in graph order."""
    return sorted(set(tensor.outputs), key=lambda node: node.position)


def get_sole_consumer(graph: Graph, tensor: Tensor, *op_types: str) -> Node | None:
    first: Node | None = tensor.outputs[0] if tensor.outputs else None
    return (
        first
        if first and first.is_op(*op_types) and graph.is_used_only_by(tensor, [first])
        else None
    )
