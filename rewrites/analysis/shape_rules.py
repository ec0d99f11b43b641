"""Symbolic shapes and values for the ops whose inference in ONNX loses them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from ..ir.constants import to_array
from ..ir.graph import Node, Shape, Size, TensorInfo, get_producer
from .einsum import infer_einsum_shape
from .sizes import (
    ONE,
    OPEN_SLICE_END,
    Undecidable,
    broadcast_shapes,
    broadcast_sizes,
    clamp_slice,
    divide_sizes,
    floor_divide_sizes,
    make_derived_symbol,
    make_size_symbol,
    multiply_sizes,
)

SymbolicArray = NDArray[Any]

BROADCASTING_OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "PRelu"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
RESHAPING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def require_shape(info: TensorInfo) -> Shape:
    if info.shape is None:
        raise Undecidable
    return info.shape


def require_value(info: TensorInfo) -> SymbolicArray:
    if info.value is None:
        raise Undecidable
    return info.value


def _require_integers(sizes: SymbolicArray) -> NDArray[np.int64]:
    if not all(size.is_Integer for size in sizes.flat):
        raise Undecidable
    return sizes.astype(np.int64)


def _require_nonnegative(sizes: Sequence[Size] | SymbolicArray) -> Shape:
    if not all(size.is_nonnegative for size in sizes):
        raise Undecidable
    return tuple(sizes)


def get_slice_bounds(node: Node, inputs: Sequence[TensorInfo]) -> dict[int, tuple[Size, Size]]:
    """For each axis of a Slice: its start and its length."""
    if len(inputs) < 3:
        raise Undecidable
    shape, starts, ends = (
        require_shape(inputs[0]),
        require_value(inputs[1]),
        require_value(inputs[2]),
    )
    axes = (
        _require_integers(require_value(inputs[3]))
        if node.get_optional_input(3)
        else range(len(starts))
    )
    if node.get_optional_input(4) and any(step != 1 for step in require_value(inputs[4])):
        raise Undecidable
    return {
        int(axis) % len(shape): clamp_slice(shape[axis], start, end)
        for axis, start, end in zip(axes, starts, ends, strict=True)
    }


def _infer_reshape(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    target = list(require_value(inputs[1]))
    if 0 in target and not node.attrs.get("allowzero"):
        target = [
            require_shape(inputs[0])[i] if size == 0 else size for i, size in enumerate(target)
        ]
    if not node.attrs.get("allowzero"):
        # A size from elsewhere may be 0 while this tensor is not empty, and then means "as it is".
        input_symbols = set().union(*(size.free_symbols for size in inputs[0].shape or ()))
        for axis, size in enumerate(target):
            if not (size.free_symbols <= input_symbols or size.is_positive):
                own_size = (inputs[0].shape or ())[axis : axis + 1] or node.outputs[0].name
                target[axis] = make_derived_symbol("unless zero", size, own_size)
    if -1 in target:
        rest = multiply_sizes(size for size in target if size != -1)
        if rest == 0:
            raise Undecidable
        target[target.index(-1)] = _infer_open_size(multiply_sizes(require_shape(inputs[0])), rest)
    _require_nonnegative([size.as_numer_denom()[0] for size in target])
    return tuple(target)


def _infer_open_size(element_count: Size, rest: Size) -> Size:
    """A Reshape's -1. A quotient of related sizes stays a fraction, which equalities can cancel."""
    size = divide_sizes(element_count, rest)
    above, below = (part.free_symbols for part in size.as_numer_denom())
    return floor_divide_sizes(element_count, rest) if below and below.isdisjoint(above) else size


def _infer_flatten(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    shape, axis = require_shape(inputs[0]), node.attrs.get("axis", 1)
    return multiply_sizes(shape[:axis]), multiply_sizes(shape[axis:])


def _has_open_reverse_end(node: Node, inputs: Sequence[TensorInfo]) -> bool:
    """With a negative step, onnxruntime reads the largest end as open, and ONNX as empty."""
    if not node.get_optional_input(4):
        return False
    pairs = zip(require_value(inputs[2]), require_value(inputs[4]), strict=True)
    return any(step.is_negative and (end - OPEN_SLICE_END).is_nonnegative for end, step in pairs)


def make_unknown_shape(node: Node, rank: int) -> Shape:
    """For a first output whose sizes ONNX's inference gets wrong."""
    return tuple(make_size_symbol(f"{node.outputs[0].name!r}[{axis}]") for axis in range(rank))


def _infer_slice(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    if _has_open_reverse_end(node, inputs):
        return make_unknown_shape(node, len(require_shape(inputs[0])))
    bounds = get_slice_bounds(node, inputs)
    return tuple(
        bounds[i][1] if i in bounds else size for i, size in enumerate(require_shape(inputs[0]))
    )


def _infer_concat(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    sizes_by_axis = list(zip(*map(require_shape, inputs), strict=True))
    axis = node.attrs["axis"] % len(sizes_by_axis)
    # onnxruntime ignores the other sizes of an empty part. Exporters put the new part last.
    part = max((i for i, size in enumerate(sizes_by_axis[axis]) if size.is_positive), default=-1)
    return tuple(
        sympy.Add(*sizes) if i == axis else sizes[part] for i, sizes in enumerate(sizes_by_axis)
    )


def _infer_range(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    start, limit, step = (require_value(info).item() for info in inputs)
    if step != 1:
        raise Undecidable
    return (sympy.Max(limit - start, 0),)


def _infer_matmul(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    left, right = map(require_shape, inputs)
    if min(len(left), len(right)) < 2:
        raise Undecidable
    return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _infer_expand(node: Node, inputs: Sequence[TensorInfo]) -> Shape:
    return broadcast_shapes(
        require_shape(inputs[0]), _require_nonnegative(require_value(inputs[1]))
    )


SHAPE_RULES: dict[str, Callable[[Node, Sequence[TensorInfo]], Shape]] = {
    **dict.fromkeys(
        BROADCASTING_OPS, lambda _, inputs: broadcast_shapes(*map(require_shape, inputs))
    ),
    "Concat": _infer_concat,
    "ConstantOfShape": lambda _, inputs: _require_nonnegative(require_value(inputs[0])),
    "Einsum": lambda node, inputs: infer_einsum_shape(node, list(map(require_shape, inputs))),
    "Expand": _infer_expand,
    "Flatten": _infer_flatten,
    "MatMul": _infer_matmul,
    "Range": _infer_range,
    "Reshape": _infer_reshape,
    "Slice": _infer_slice,
    "Tile": lambda _, inputs: _require_nonnegative(
        require_value(inputs[1]) * require_shape(inputs[0])
    ),
}


def _evaluate_div(a: Size, b: Size) -> Size:
    if not (a.is_nonnegative and b.is_nonnegative and b != 0):  # ONNX rounds toward zero
        raise Undecidable
    return floor_divide_sizes(a, b)


def _evaluate_mod(a: Size, b: Size) -> Size:
    if not (a.is_Integer and b.is_Integer and a >= 0 and b > 0):  # where `fmod` has no effect
        raise Undecidable
    return a % b


def _evaluate_equal(a: Size, b: Size) -> Size:
    if (same := (a - b).is_zero) is None:
        raise Undecidable
    return ONE * int(same)


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Div": _evaluate_div,
    "Mod": _evaluate_mod,
    "Equal": _evaluate_equal,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Where": lambda condition, a, b: a if condition == 1 else b,
}
VALUE_OPS = (
    *ELEMENTWISE_FUNCTIONS,
    *RESHAPING_OPS,
    *("Shape", "Size", "Cast", "Concat", "ConstantOfShape", "Gather", "Slice", "Expand"),
    *("ReduceProd", "Transpose"),
)


def _is_flip(node: Node, inputs: Sequence[TensorInfo], shape: tuple[int, ...]) -> bool:
    """Whether a Slice reverses the whole of one axis."""
    has_reverse_step = node.get_optional_input(4) and list(require_value(inputs[4])) == [-1]
    return bool(has_reverse_step) and shape == inputs[0].shape


def _is_built_broadcast(node: Node) -> bool:
    """Whether it is the `Where(a == 1, b, a)` with which `build_size` computes a broadcast."""
    if node.op != "Where" or node.source is not None:
        return False
    test = get_producer(node.inputs[0], "Equal")
    return test is not None and test.inputs[0] is node.inputs[2]


def infer_value(node: Node, inputs: Sequence[TensorInfo], output: TensorInfo) -> Any:
    """The elements of a small integer result whose own shape is fixed."""
    shape = tuple(map(int, require_shape(output)))
    if node.op == "Shape":
        return np.array(
            require_shape(inputs[0])[node.attrs.get("start") : node.attrs.get("end")], object
        )
    if node.op == "Size":
        return multiply_sizes(require_shape(inputs[0]))
    if node.op == "ConstantOfShape":
        return np.full(shape, to_array(node.attrs["value"]).item())
    if _is_built_broadcast(node):
        return np.full(shape, broadcast_sizes(*(require_value(x).item() for x in inputs[1:])))
    data = require_value(inputs[0])
    if node.op in ELEMENTWISE_FUNCTIONS:
        return np.frompyfunc(ELEMENTWISE_FUNCTIONS[node.op], len(inputs), 1)(
            *map(require_value, inputs)
        )
    keeps_values = output.dtype != np.bool_ or inputs[0].dtype == np.bool_
    if node.op in RESHAPING_OPS or (node.op == "Cast" and keeps_values):
        return data.reshape(shape)
    if node.op == "Expand":
        return np.broadcast_to(data, shape)
    if node.op == "Concat":
        return np.concatenate([require_value(info) for info in inputs], node.attrs["axis"])
    if node.op == "Gather":
        return data.take(_require_integers(require_value(inputs[1])), node.attrs.get("axis", 0))
    if node.op == "ReduceProd" and data.ndim == 1 and shape in ((), (1,)):
        return np.full(shape, multiply_sizes(data), object)
    if node.op == "Transpose":
        return data.transpose(node.attrs.get("perm"))
    if node.op == "Slice" and _is_flip(node, inputs, shape):  # torch reorders a Pad's sizes so
        return np.flip(data, int(require_value(inputs[3]).item()))
    if node.op == "Slice":
        for axis, (first, length) in get_slice_bounds(node, inputs).items():
            data = data.take(range(first, first + length), axis)
        return data
    raise Undecidable
