"""Single layers as standard ONNX models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from suite.cases import AttentionCase, BatchedCase, LayerCase, LinearCase

OPSET = 20  # the first with Gelu


class GraphBuilder:
    """Each method adds to the graph, and returns the name of the new value."""

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self._graph = helper.make_graph([], "layer", [], [])
        self._rng = np.random.default_rng(0)

    def add_input(
        self, role: str, shape: Sequence[int | str], dtype: DTypeLike | None = None
    ) -> str:
        name = f"{role}_{len(self._graph.input)}"
        self._graph.input.append(self._make_value_info(name, shape, dtype))
        return name

    def add_output(self, name: str, shape: Sequence[int | str]) -> str:
        self._graph.output.append(self._make_value_info(name, shape, None))
        return name

    def add_constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        array = np.asarray(values, dtype or self.dtype)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add_random(self, shape: Sequence[int], scale: float) -> str:
        return self.add_constant(self._rng.standard_normal(shape, np.float32) * scale)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def build_model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(self._graph, ir_version=10, opset_imports=opsets)

    def _make_value_info(
        self, name: str, shape: Sequence[int | str], dtype: DTypeLike | None
    ) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, element_type, shape)


def get_gpu_copy_count(case: LayerCase) -> int:
    """One small layer takes less time than starting a run and waiting for its end."""
    return 20 if case.flops < 3e9 and not isinstance(case, AttentionCase) else 8


def make_layer_model(case: LayerCase, dtype: str, copy_count: int) -> onnx.ModelProto:
    """Independent copies of the layer, each with its own inputs, weights and output."""
    graph = GraphBuilder(dtype)
    for _ in range(copy_count):
        match case:
            case LinearCase():
                add_linear(graph, case)
            case BatchedCase():
                add_batched(graph, case)
            case AttentionCase():
                add_attention(graph, case.batch, case.heads, case.length, case.head_size)
    return graph.build_model()


def add_linear(graph: GraphBuilder, case: LinearCase) -> None:
    k, n = case.in_features, case.out_features
    value = graph.add_node(
        "MatMul", graph.add_input("x", (*case.rows, k)), graph.add_random((k, n), k**-0.5)
    )
    value = graph.add_node("Add", value, graph.add_random((n,), 0.1))
    if case.kind == "gelu":
        residual = graph.add_input("residual", (*case.rows, n))
        value = graph.add_node("Add", graph.add_node("Gelu", value), residual)
    graph.add_output(value, (*case.rows, n))


def add_batched(graph: GraphBuilder, case: BatchedCase) -> None:
    shape = (case.batch, case.size, case.size)
    matmul = graph.add_node(
        "MatMul", graph.add_input("left", shape), graph.add_input("right", shape)
    )
    scaled = graph.add_node("Mul", matmul, graph.add_constant(case.size**-0.5))
    graph.add_output(graph.add_node("Relu", scaled), shape)


def add_attention(
    graph: GraphBuilder,
    batch: int,
    heads: int,
    length: int | str,
    head_size: int,
    visible: str | None = None,
) -> None:
    """`visible` is a boolean value that broadcasts to the scores."""
    shape = (batch, heads, length, head_size)
    query, key, value = (graph.add_input(role, shape) for role in ("query", "key", "value"))
    scores = graph.add_node("MatMul", query, graph.add_node("Transpose", key, perm=[0, 1, 3, 2]))
    scores = graph.add_node("Mul", scores, graph.add_constant(head_size**-0.5))
    if visible:
        zero, lowest = graph.add_constant(0), graph.add_constant(np.finfo(graph.dtype).min)
        scores = graph.add_node("Add", scores, graph.add_node("Where", visible, zero, lowest))
    graph.add_output(
        graph.add_node("MatMul", graph.add_node("Softmax", scores, axis=-1), value), shape
    )


def make_masked_attention_model(heads: int, head_size: int, causal: bool) -> onnx.ModelProto:
    """Any length, with a padding mask. The graph builds the whole mask, as exported ones do."""
    graph = GraphBuilder("float32")

    def add_integers(values: ArrayLike) -> str:
        return graph.add_constant(values, np.int64)

    mask = graph.add_input("attention_mask", (1, "length"), np.int64)
    visible = graph.add_node("Cast", mask, to=onnx.TensorProto.BOOL)
    visible = graph.add_node("Unsqueeze", visible, add_integers([1, 2]))
    if causal:
        length = graph.add_node("Gather", graph.add_node("Shape", mask), add_integers(1))
        positions = graph.add_node("Range", add_integers(0), length, add_integers(1))
        keys = graph.add_node("Unsqueeze", positions, add_integers([0, 1, 2]))
        queries = graph.add_node("Unsqueeze", positions, add_integers([0, 1, 3]))
        visible = graph.add_node("And", graph.add_node("LessOrEqual", keys, queries), visible)
    add_attention(graph, 1, heads, "length", head_size, visible)
    return graph.build_model()
