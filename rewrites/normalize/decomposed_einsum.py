"""Recovers an Einsum that tf2onnx decomposed, and converts it as the op itself would be.

tf2onnx aligns both operands to one list of axes with Unsqueeze and Transpose, and flattens them for
a Gemm or MatMul. It reshapes the product to the aligned axes, and squeezes the contracted ones.
"""

from collections.abc import Mapping
from string import ascii_letters

from ..analysis.sizes import ONE, multiply_sizes
from ..ir.constants import get_integer_list, is_constant, load_values
from ..ir.graph import Graph, LazyArray, Node, Shape, Size, Tensor, get_producer
from ..ir.rule import Replacement, Rule
from .einsum import Operand, convert_operands


def convert_decomposed_einsum(graph: Graph, squeeze: Node) -> Replacement | None:
    reshaped, transposes, order = _skip_transpose(graph, squeeze.inputs[0])
    reshape = get_producer(reshaped, "Reshape")
    matmul = reshape and get_producer(reshape.inputs[0], "Gemm", "MatMul")
    squeezed = _get_axes(squeeze, len(order))
    if squeeze.domain or not reshape or not matmul or not squeezed:
        return None
    if len(matmul.inputs) > 2 or matmul.attrs.get("transA"):
        return None
    if matmul.attrs.get("alpha", 1) != 1 or "float" not in str(graph.get_dtype(reshaped)):
        return None
    result_sizes = dict(zip(ascii_letters, graph.get_shape(reshaped) or (), strict=False))
    if len(result_sizes) != len(order):
        return None
    result = "".join(ascii_letters[a] for index, a in enumerate(order) if index not in squeezed)
    operands = _match_operands(
        graph, matmul, {a: result_sizes[a] for a in sorted(result)}, len(order)
    )
    converted = operands and convert_operands(graph, squeeze, operands, result)
    if not converted:
        return None
    return Replacement([matmul, reshape, *transposes, *converted.old], converted.new)


def _match_operands(
    graph: Graph, matmul: Node, result_sizes: Mapping[str, Size], rank: int
) -> list[Operand] | None:
    """The Einsum's operands, if the product's rows and columns are the aligned axes in order."""
    matrix, is_transposed = matmul.inputs[1], bool(matmul.attrs.get("transB"))
    if (transpose := get_producer(matrix, "Transpose")) and transpose.attrs.get("perm") == [
        0,
        2,
        1,
    ]:
        matrix, is_transposed = transpose.inputs[0], True
    left, right = (_match_aligned(graph, tensor, rank) for tensor in (matmul.inputs[0], matrix))
    if not left or not is_transposed or not (right or is_constant(matrix)):
        return None
    left_sizes = _get_sizes(graph, left)
    right_sizes = (
        _get_sizes(graph, right)
        if right
        else {a: size for a, size in result_sizes.items() if a not in left_sizes}
        | {a: size for a, size in left_sizes.items() if a not in result_sizes}
    )
    shared = left_sizes.keys() & right_sizes.keys()
    batch, rows, columns, contracted = (
        "".join(sorted(axes))
        for axes in (
            shared & result_sizes.keys(),
            left_sizes.keys() - shared,
            right_sizes.keys() - shared,
            shared - result_sizes.keys(),
        )
    )
    sizes = left_sizes | right_sizes

    def is_flattened(tensor: Tensor, own_sizes: Mapping[str, Size], free_axes: str) -> bool:
        groups = [*[batch] * bool(batch), free_axes, contracted]
        shape = tuple(multiply_sizes([ONE, *(sizes[a] for a in group)]) for group in groups)
        in_order = [(a, sizes[a]) for a in "".join(groups)]
        return graph.get_shape(tensor) == shape and sorted(own_sizes.items()) == in_order

    if not (
        is_flattened(matmul.inputs[0], left_sizes, rows)
        and is_flattened(matrix, right_sizes, columns)
        and list(result_sizes.items()) == [(a, sizes[a]) for a in batch + rows + columns]
    ):
        return None
    axes = columns + contracted
    right = right or _unflatten_weight(graph, matrix, axes, tuple(sizes[a] for a in axes))
    return [left, right] if right else None


def _match_aligned(graph: Graph, flattened: Tensor, rank: int) -> Operand | None:
    """For `Reshape(Transpose(Unsqueeze(x)))`: x, with the letters of its axes' aligned indices."""
    if not (reshape := get_producer(flattened, "Reshape")):
        return None
    expanded, _, order = _skip_transpose(graph, reshape.inputs[0])
    unsqueeze = get_producer(expanded, "Unsqueeze")
    if not unsqueeze or len(order) != rank or not (inserted := _get_axes(unsqueeze, rank)):
        return None
    axes = "".join(ascii_letters[order.index(a)] for a in range(rank) if a not in inserted)
    return unsqueeze.inputs[0], axes


def _skip_transpose(graph: Graph, tensor: Tensor) -> tuple[Tensor, list[Node], list[int]]:
    """The tensor before an optional Transpose, that node, and its permutation."""
    if (node := get_producer(tensor, "Transpose")) and "perm" in node.attrs:
        return node.inputs[0], [node], list(node.attrs["perm"])
    return tensor, [], list(range(len(graph.get_shape(tensor) or ())))


def _get_axes(node: Node, rank: int) -> set[int]:
    return {axis % rank for axis in get_integer_list(node, "axes", 1) or () if rank}


def _get_sizes(graph: Graph, operand: Operand) -> dict[str, Size]:
    return dict(zip(operand[1], graph.get_shape(operand[0]) or (), strict=False))


def _unflatten_weight(graph: Graph, matrix: Tensor, axes: str, shape: Shape) -> Operand | None:
    if not all(size.is_Integer for size in shape):
        return None
    sizes = tuple(map(int, shape))
    if sizes == tuple(matrix.shape):
        return matrix, axes
    values = LazyArray(lambda: load_values(matrix).reshape(sizes), sizes, matrix.dtype)
    return graph.add_constant(f"{matrix.name}_axes", (matrix.name, sizes), values), axes


RULE = Rule("einsum", ("Squeeze",), convert_decomposed_einsum)
