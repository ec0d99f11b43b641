"""Pads heads to a size that the kernels take, with zeros in the surrounding projections' weights.

Zero features add nothing to a score, and the output projection's zero rows ignore them.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import sympy

from onnxopt.custom_ops.schema import HEAD_ALIGNMENT, HeadLayout

from ...analysis.inference import get_tensor_info
from ...ir.constants import Array, is_column, is_constant, load_values
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_consumers,
    get_producer,
    get_sole_consumer,
)
from .heads import MAX_CHAIN_LENGTH, Destination, Source

MAX_GROWTH = 4 / 3  # of the four projections' work


class HeadPadding:
    def __init__(self, graph: Graph, head_size: int) -> None:
        self._graph, self._head_size = graph, head_size
        self.padded_size = head_size + -head_size % HEAD_ALIGNMENT

    def pad_operands(
        self, sources: Sequence[Source], destination: Destination, nodes: Sequence[Node]
    ) -> tuple[list[Source], Destination]:
        """`nodes` are the attention's, and `sources` start with the query."""
        if self.padded_size > MAX_GROWTH * self._head_size:
            raise self._make_failure(f"padding it to {self.padded_size} adds too much work")
        removed = {*nodes, *destination.absorbed}
        padded = [self._pad_source(source, removed) for source in sources]
        return padded, self._pad_destination(destination, sources[0].heads)

    def _pad_source(self, source: Source, removed: Collection[Node]) -> Source:
        product, bias = source.tensor, None
        if add := get_producer(product, "Add"):
            product, bias = sorted(add.inputs, key=is_constant)
        matmul = get_producer(product, "MatMul")
        if (
            source.layout is not HeadLayout.MERGED
            or not matmul
            or not self._has_private_weight(matmul)
            or not (bias is None or is_column(bias, matmul.inputs[1].shape[1]))
            or not _is_dead_without(self._graph, product, removed, MAX_CHAIN_LENGTH)
        ):
            raise self._make_failure(f"'{source.tensor.name}' is not a projection for it alone")
        info = self._get_padded_info(source.tensor, source.heads)
        weight = self._pad_constant(matmul.inputs[1], -1, source.heads, source.offset)
        product_info = self._get_padded_info(product, source.heads)
        result = self._graph.add_shared_op("MatMul", [matmul.inputs[0], weight], product_info)
        if bias is not None:
            bias = self._pad_constant(bias, -1, source.heads, source.offset)
            result = self._graph.add_shared_op("Add", [result, bias], info)
        return replace(source, tensor=result, offset=0)

    def _pad_destination(self, destination: Destination, heads: int) -> Destination:
        reshape = destination.added[0] if destination.added else None
        projected = reshape.outputs[0] if reshape else destination.tensor
        matmul = get_sole_consumer(self._graph, projected, "MatMul")
        if not (
            destination.layout is HeadLayout.MERGED
            and matmul
            and self._has_private_weight(matmul)
            and matmul.inputs[1].shape[0] == heads * self._head_size
        ):
            raise self._make_failure("no output projection alone reads the result")
        result = operand = self._add_padded_variable(destination.tensor, heads)
        added = []
        if reshape:
            operand = self._add_padded_variable(projected, heads)
            target = self._pad_target(reshape.inputs[1], heads)
            added.append(NewNode(reshape.node, [result, target], [operand]))
        inputs = [operand, self._pad_constant(matmul.inputs[1], 0, heads, 0)]
        added.append(NewNode(Node("MatMul", matmul.name), inputs, list(matmul.outputs)))
        absorbed = [*destination.absorbed, matmul]
        return replace(destination, tensor=result, absorbed=absorbed, added=added)

    def _pad_target(self, target: Tensor, heads: int) -> Tensor:
        """Its last size is the width of all heads, or -1."""
        info = get_tensor_info(self._graph, target)
        assert info.value is not None  # `find_destination` has read it
        if info.value[-1] == -1:
            return target
        increments = np.zeros(len(info.value), np.int64)
        increments[-1] = heads * (self.padded_size - self._head_size)
        operands = [target, self._graph.add_literal("sizes", increments)]
        return self._graph.add_shared_op(
            "Add", operands, replace(info, value=info.value + increments)
        )

    def _add_padded_variable(self, tensor: Tensor, heads: int) -> Tensor:
        info = self._get_padded_info(tensor, heads)
        return self._graph.add_variable(f"{tensor.name}_padded", info)

    def _has_private_weight(self, matmul: Node) -> bool:
        weight = matmul.inputs[1]
        is_matrix = is_constant(weight) and len(weight.shape) == 2
        return is_matrix and self._graph.is_used_only_by(weight, [matmul])

    def _get_padded_info(self, tensor: Tensor, heads: int) -> TensorInfo:
        rows = (self._graph.get_shape(tensor) or ())[:-1]
        shape = *rows, sympy.Integer(heads * self.padded_size)
        return TensorInfo(self._graph.get_dtype(tensor), shape)

    def _pad_constant(self, constant: Tensor, axis: int, heads: int, offset: int) -> Tensor:
        """The `heads` heads that start at `offset` on `axis`, each followed by zeros."""
        shape = list(constant.shape)
        shape[axis] = heads * self.padded_size
        head, feature = np.divmod(np.arange(heads * self._head_size), self._head_size)

        def load() -> Array:
            padded = np.zeros(shape, constant.dtype)
            values = load_values(constant).swapaxes(0, axis)[offset : offset + len(head)]
            padded.swapaxes(0, axis)[head * self.padded_size + feature] = values
            return padded

        key = "padded heads", constant.name, axis, heads, self._head_size, offset
        values = LazyArray(load, tuple(shape), constant.dtype)
        return self._graph.add_constant(f"{constant.name}_padded", key, values)

    def _make_failure(self, reason: str) -> MatchFailure:
        return MatchFailure(
            f"head_size={self._head_size} is not a multiple of {HEAD_ALIGNMENT}, and {reason}"
        )


def _is_dead_without(graph: Graph, tensor: Tensor, removed: Collection[Node], depth: int) -> bool:
    """Whether all that reads `tensor` leads to the `removed` nodes, within `depth` steps."""
    return tensor.name not in graph.externally_used and all(
        node in removed
        or (depth > 0 and all(_is_dead_without(graph, x, removed, depth - 1) for x in node.outputs))
        for node in get_consumers(tensor)
    )
