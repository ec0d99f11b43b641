"""An Einsum that is a matmul becomes a MatMul, with the transposes and reshapes that it needs."""

import math
from collections.abc import Sequence

import numpy as np

from onnxopt.custom_ops.nodes import to_element_type

from ..analysis.einsum import parse_equation
from ..analysis.size_sources import expand_axis
from ..analysis.sizes import Undecidable, broadcast_sizes, multiply_sizes
from ..ir.constants import is_constant, load_values
from ..ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_sole_consumer,
)
from ..ir.rule import Replacement, Rule

Operand = tuple[Tensor, str]  # with one letter for each axis


def convert_to_matmul(graph: Graph, node: Node) -> Replacement | None:
    shapes = [shape for shape in map(graph.get_shape, node.inputs) if shape]
    is_float = "float" in str(graph.get_dtype(node.outputs[0]))
    if node.domain or not is_float or not len(shapes) == len(node.inputs) == 2:
        return None
    try:
        labels, result = parse_equation(node, shapes)
    except Undecidable:
        return None
    if any(len(set(axes)) != len(axes) for axes in (*labels, result)):
        return None
    return convert_operands(graph, node, list(zip(node.inputs, labels, strict=True)), result)


def convert_operands(
    graph: Graph, node: Node, operands: Sequence[Operand], result: str
) -> Replacement | None:
    """Replace `node`, whose output is the Einsum of `operands` with the axes `result`."""
    operands = sorted(operands, key=lambda pair: is_constant(pair[0]))
    if is_constant(operands[0][0]):
        return None
    convert = _convert_projection if is_constant(operands[1][0]) else _convert_batched_matmul
    return convert(graph, node, operands, result)


def _convert_batched_matmul(
    graph: Graph, node: Node, operands: Sequence[Operand], result: str
) -> Replacement | None:
    labels = [axes for _, axes in operands]
    batch = "".join(axis for axis in result if all(axis in axes for axes in labels))
    contracted = "".join(set(labels[0]) & set(labels[1]) - set(result))
    if len(contracted) != 1 or {*map(len, (*labels, result))} != {len(batch) + 2}:
        return None
    row, column = (axis for axis in result if axis not in batch)
    operands = sorted(operands, key=lambda pair: row not in pair[1])
    left, right = (
        dict(zip(axes, graph.get_shape(tensor) or (), strict=True)) for tensor, axes in operands
    )
    if row not in left or column not in right:
        return None

    matmul_inputs = [
        _permute_axes(graph, *operand, target_axes)
        for operand, target_axes in zip(
            operands, (batch + row + contracted, batch + contracted + column), strict=True
        )
    ]
    # Einsum broadcasts the contracted axis too, and MatMul does not.
    k_size = graph.simplify_size(broadcast_sizes(left[contracted], right[contracted]))
    matmul_inputs = [
        expand_axis(graph, tensor, axis, k_size, node)
        for tensor, axis in zip(matmul_inputs, (-1, -2), strict=True)
    ]
    product, transposes = _add_result_transpose(
        graph, node.outputs[0], result, batch + row + column
    )
    matmul = NewNode(Node("MatMul", node.name), matmul_inputs, [product])
    return Replacement([node], [matmul, *transposes])


def _convert_projection(
    graph: Graph, node: Node, operands: Sequence[Operand], result: str
) -> Replacement:
    """The weight becomes a matrix, as in Keras' EinsumDense."""
    (data, data_axes), (weight, weight_axes) = operands
    if to_element_type(weight.dtype) is None:
        raise MatchFailure(f"no kernel takes {weight.dtype}")
    rows, columns = ("".join(a for a in result if a in axes) for axes in (data_axes, weight_axes))
    contracted = "".join(axis for axis in data_axes if axis in weight_axes)
    if not contracted or not columns or set(data_axes) ^ set(weight_axes) != set(result):
        raise MatchFailure(
            f"'{data_axes},{weight_axes}->{result}' is not a product with one matrix"
        )
    sizes = dict(zip(data_axes, graph.get_shape(data) or (), strict=True))
    weight_sizes = dict(zip(weight_axes, graph.get_shape(weight) or (), strict=True))
    if 0 in weight.shape or any(sizes[axis] != weight_sizes[axis] for axis in contracted):
        raise MatchFailure("the weight is empty, or a contracted axis may broadcast")
    row_shape = [sizes[axis] for axis in rows]
    in_features, out_features = (
        multiply_sizes(weight_sizes[axis] for axis in axes) for axes in (contracted, columns)
    )
    dtype, copied_sizes = graph.get_dtype(weight), [0] * len(rows)

    data = _permute_axes(graph, data, data_axes, rows + contracted)
    if len(contracted) > 1:
        target = graph.add_literal("sizes", [*copied_sizes, int(in_features)])
        info = TensorInfo(dtype, (*row_shape, in_features))
        data = graph.add_shared_op("Reshape", [data, target], info)
    matrix = _flatten_weight(graph, weight, weight_axes, contracted + columns, int(in_features))
    old, steps = [node], [(Node("MatMul", node.name), matrix)]
    if len(columns) > 1:
        column_shape = [int(weight_sizes[axis]) for axis in columns]
        if result.endswith(columns) and (matched := _match_bias(graph, node, column_shape)):
            old.append(matched[0])
            steps.append((Node("Add", matched[0].name), matched[1]))
        steps.append((Node("Reshape"), graph.add_literal("sizes", copied_sizes + column_shape)))

    product, transposes = _add_result_transpose(graph, old[-1].outputs[0], result, rows + columns)
    info = TensorInfo(dtype, (*row_shape, out_features))
    values = [data, *(graph.add_variable(f"{node.label}_flat", info) for _ in steps[1:]), product]
    new = [
        NewNode(step, [values[index], operand], [values[index + 1]])
        for index, (step, operand) in enumerate(steps)
    ]
    return Replacement(old, new + transposes)


def _flatten_weight(
    graph: Graph, weight: Tensor, axes: str, target_axes: str, row_count: int
) -> Tensor:
    if len(axes) == 2:  # a Linear reads a Transpose in place, so a tied weight is stored once
        return _permute_axes(graph, weight, axes, target_axes)
    order = tuple(axes.index(axis) for axis in target_axes)
    shape = row_count, math.prod(weight.shape) // row_count
    values = LazyArray(
        lambda: load_values(weight).transpose(order).reshape(shape), shape, weight.dtype
    )
    return graph.add_constant(f"{weight.name}_matrix", (weight.name, order, shape), values)


def _match_bias(graph: Graph, einsum: Node, column_shape: list[int]) -> tuple[Node, Tensor] | None:
    """A following Add of a constant that is equal for all rows, and that constant as a vector."""
    product = einsum.outputs[0]
    add = get_sole_consumer(graph, product, "Add")
    if add is None or not is_constant(bias := add.inputs[add.inputs[0] is product]):
        return None
    shape = [1] * (len(graph.get_shape(product) or ()) - len(column_shape)) + column_shape
    pairs = zip(bias.shape[::-1], shape[::-1], strict=False)
    if len(bias.shape) > len(shape) or any(size not in (1, full) for size, full in pairs):
        return None
    vector = np.broadcast_to(load_values(bias), shape).ravel()
    return add, graph.add_literal(f"{bias.name}_vector", vector, bias.dtype)


def _permute_axes(graph: Graph, tensor: Tensor, axes: str, target_axes: str) -> Tensor:
    if axes == target_axes:
        return tensor
    order = [axes.index(axis) for axis in target_axes]
    return graph.add_shared_op(
        "Transpose", [tensor], _permute_info(graph, tensor, order), perm=order
    )


def _add_result_transpose(
    graph: Graph, result: Tensor, axes: str, product_axes: str
) -> tuple[Tensor, list[NewNode]]:
    """The tensor to compute with `product_axes`, and the nodes that make `result` from it."""
    if axes == product_axes:
        return result, []
    info = _permute_info(graph, result, [axes.index(axis) for axis in product_axes])
    product = graph.add_variable(f"{result.name}_product", info)
    transpose = Node("Transpose", perm=[product_axes.index(axis) for axis in axes])
    return product, [NewNode(transpose, [product], [result])]


def _permute_info(graph: Graph, tensor: Tensor, order: list[int]) -> TensorInfo:
    shape = graph.get_shape(tensor)
    return TensorInfo(graph.get_dtype(tensor), shape and tuple(shape[axis] for axis in order))


RULE = Rule("einsum", ("Einsum",), convert_to_matmul)
