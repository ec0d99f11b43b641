"""Builds the nodes that stand for one of onnxruntime's own ops.

A later rule must fuse each standard node from `Lowering.add_op`, or else the pipeline starts over
and keeps the original op. So a lowering never slows a model down, and may use ops of any opset.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnxopt.custom_ops.schema import Op

from ...analysis.size_sources import require_size
from ...analysis.sizes import ONE
from ...ir.graph import Graph, MatchFailure, NewNode, Node, Shape, Size, Tensor, TensorInfo
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement
from ..fused_op import FusedOp, make_fused_name

INT64 = np.dtype(np.int64)


class Lowering:
    """The op's inputs and outputs are named by their indices."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node = graph, node
        self._new_nodes: list[NewNode] = []

    def add_op(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        output: Tensor | None = None,
        *,
        shape: Shape | None = None,
        domain: str = "",
        must_fuse: bool = True,
        **attrs: Any,
    ) -> Tensor:
        """A new result has the first input's type, and by default its shape."""
        operands = [tensor for tensor in inputs if tensor is not None]
        name = make_unique_name(f"{self.node.label}_{op}", self.graph.used_names)
        if output is None:
            dtype = self.graph.get_dtype(operands[0])
            info = TensorInfo(dtype, shape or self.graph.get_shape(operands[0]))
            output = self.graph.add_variable(f"{name}_output", info)
        node = Node(op, name, domain, **attrs)
        node.lowered_from = self.node.outputs[0].name if must_fuse else ""
        self._new_nodes.append(NewNode(node, operands, [output]))
        return output

    def add_fused(self, spec: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        name = make_fused_name(self.graph, self.node)
        fused = FusedOp(name, spec, tuple(inputs), tuple(outputs), (self.node.op,))
        self._new_nodes.append(fused.build(self.graph))

    def build(self) -> Replacement | None:
        return Replacement([self.node], self._new_nodes) if self._new_nodes else None

    def get_scale(self, head_size: int) -> float:
        """Of an attention op's scores. 0 selects the default."""
        return float(self.node.attrs.get("scale") or np.float32(head_size**-0.5))

    def require_head_size(self, size: Size) -> int:
        if not size.is_Integer or size < 1:
            raise MatchFailure(f"head_size={size} is not a fixed positive integer")
        return int(size)

    def get_used_output(self, index: int) -> Tensor | None:
        outputs = self.node.outputs[index : index + 1]
        is_used = outputs and not outputs[0].is_empty() and self.graph.is_used(outputs[0])
        return outputs[0] if is_used else None

    def require_shape(self, tensor: Tensor, *ranks: int) -> Shape:
        shape = self.graph.get_shape(tensor)
        if shape is None or len(shape) not in ranks:
            rank, expected = (
                "unknown" if shape is None else len(shape),
                " or ".join(map(str, ranks)),
            )
            raise MatchFailure(f"'{tensor.name}' has rank {rank}, not {expected}")
        return shape

    def require_input(self, index: int, name: str) -> Tensor:
        if (tensor := self.node.get_optional_input(index)) is None:
            raise MatchFailure(f"the input {name} is absent")
        return tensor

    def require_absent_inputs(self, names: Mapping[int, str]) -> None:
        for index, name in names.items():
            if self.node.get_optional_input(index) is not None:
                raise MatchFailure(f"the kernels do not support the input {name}")

    def require_unused_outputs(self, names: Mapping[int, str]) -> None:
        for index, name in names.items():
            if self.get_used_output(index) is not None:
                raise MatchFailure(f"the output {name} is used")

    def require_attributes(
        self, supported: Collection[str], neutral: Mapping[str, Collection[Any]] | None = None
    ) -> None:
        """Any other attribute must have one of its `neutral` values, which have no effect."""
        for name, value in self.node.attrs.items():
            if name not in supported and value not in (neutral or {}).get(name, ()):
                raise MatchFailure(f"the kernels do not support {name}={value}")

    def add_size(self, size: Size) -> Tensor:
        """An int64 vector of one element, from the first tensors that have the size."""
        graph = self.graph
        reason = f"no earlier tensor has the size {size}"
        return require_size(graph, size, self.node, reason)

    def add_positions(self, length: Size) -> Tensor:
        """The int64 row [[0, 1, ..., length - 1]]."""
        graph = self.graph
        zero, one = (graph.add_literal("scalar", number) for number in (0, 1))
        limit = graph.add_shared_op(
            "Reshape", [self.add_size(length), graph.add_literal("scalar", np.empty(0))]
        )
        graph.tensor_infos[limit.name] = TensorInfo(INT64, (), np.array(length, object))
        positions = graph.add_shared_op("Range", [zero, limit, one], TensorInfo(INT64, (length,)))
        return graph.add_axes_op("Unsqueeze", positions, [0], (ONE, length))
