"""Layout transposes between NCHW and NHWC. With one spatial axis, these stand for NCW and NWC.

A rule that converts one node to NHWC puts a Transpose on each side of it. The next node bypasses
that Transpose, so only those at a region's boundary remain.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from onnx import helper

from onnxopt.custom_ops.schema import Op

from ...analysis.sizes import ONE
from ...ir.constants import is_constant, load_values
from ...ir.graph import (
    Graph,
    LazyArray,
    MatchFailure,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_producer,
)
from ...ir.rule import Replacement
from ..fused_op import FusedOp, make_fused_name

Item = TypeVar("Item")

NHWC_SUFFIX = "_last"  # only for a transposed value: the check matches it with the original


def permute_to_nhwc(items: Sequence[Item]) -> list[Item]:
    """`items` has one element for each NCHW axis."""
    return [items[0], *items[2:], items[1]]


def permute_to_nchw(items: Sequence[Item]) -> list[Item]:
    return [items[0], items[-1], *items[1:-1]]


def get_nhwc_axis(axis: int, rank: int) -> int:
    """The NHWC index of an NCHW axis."""
    return permute_to_nhwc(range(rank)).index(axis % rank)


def require_image_rank(graph: Graph, tensor: Tensor) -> int:
    shape = graph.get_shape(tensor)
    if shape is None or len(shape) not in (3, 4):
        raise MatchFailure(
            f"'{tensor.name}' is not known to be an image with one or two spatial axes"
        )
    return len(shape)


def require_channel_count(graph: Graph, nhwc: Tensor) -> int:
    """Of an NHWC tensor."""
    shape = graph.get_shape(nhwc)
    if not shape or not shape[-1].is_Integer or shape[-1] == 0:
        raise MatchFailure(f"the channels of '{nhwc.name}' are not a fixed number")
    return int(shape[-1])


def is_transpose_to_nchw(node: Node) -> bool:
    return node.is_op("Transpose") and node.attrs.get("perm") in ([0, 2, 1], [0, 3, 1, 2])


def get_nhwc_source(graph: Graph, tensor: Tensor) -> Tensor | None:
    """The NHWC tensor that `tensor` was transposed from, if any."""
    transpose = get_producer(tensor)
    is_transposed = (
        transpose is not None
        and is_transpose_to_nchw(transpose)
        and transpose.inputs[0].name in graph.channels_last_names
    )
    return transpose.inputs[0] if transpose and is_transposed else None


def to_nhwc(graph: Graph, tensor: Tensor) -> Tensor:
    if source := get_nhwc_source(graph, tensor):
        return source
    order = permute_to_nhwc(range(require_image_rank(graph, tensor)))
    nhwc = graph.add_shared_op("Transpose", [tensor], _get_nhwc_info(graph, tensor), perm=order)
    _declare_nhwc(graph, nhwc)
    return nhwc


def operand_to_nhwc(graph: Graph, tensor: Tensor, rank: int) -> Tensor:
    """For a tensor that broadcasts with images of this rank."""
    shape = graph.get_shape(tensor)
    if shape is None:
        raise MatchFailure(f"the shape of '{tensor.name}' is unknown")
    if all(size == 1 for size in shape) and not get_nhwc_source(graph, tensor):
        return tensor
    full = (ONE,) * (rank - len(shape)) + shape
    if is_constant(tensor) and all(size == 1 for size in permute_to_nhwc(full)[:-1]):
        column = LazyArray(lambda: load_values(tensor).ravel(), [int(full[1])], tensor.dtype)
        return graph.add_constant(f"{tensor.name}_column", ("column", tensor.name), column)
    if full != shape:
        ones = graph.add_literal("ones", [1] * rank)
        tensor = graph.add_shared_op(
            "Expand", [tensor, ones], TensorInfo(graph.get_dtype(tensor), full)
        )
    return to_nhwc(graph, tensor)


def add_nhwc_tensor(graph: Graph, result: Tensor) -> Tensor:
    """A new tensor, to hold `result` channels-last."""
    nhwc = graph.add_variable(f"{result.name}{NHWC_SUFFIX}", _get_nhwc_info(graph, result))
    _declare_nhwc(graph, nhwc)
    return nhwc


def make_nchw_transpose(graph: Graph, nhwc: Tensor, result: Tensor) -> NewNode:
    order = permute_to_nchw(range(require_image_rank(graph, nhwc)))
    return NewNode(Node("Transpose", perm=order), [nhwc], [result])


def replace_with_fused(graph: Graph, node: Node, spec: Op, *inputs: Tensor) -> Replacement:
    """Replace a node by a fused one with a channels-last output."""
    nhwc = add_nhwc_tensor(graph, node.outputs[0])
    fused = FusedOp(make_fused_name(graph, node), spec, inputs, (nhwc,), (node.op,))
    return Replacement(
        [node], [fused.build(graph), make_nchw_transpose(graph, nhwc, node.outputs[0])]
    )


def replace_with_nhwc_op(
    graph: Graph, node: Node, inputs: Sequence[Tensor], **changed: Any
) -> Replacement:
    """Replace a node by the same op on NHWC tensors."""
    nhwc_tensors = [add_nhwc_tensor(graph, result) for result in node.outputs]
    converted = NewNode(Node(node.op, node.name, **node.attrs | changed), inputs, nhwc_tensors)
    transposes = (
        make_nchw_transpose(graph, *pair) for pair in zip(nhwc_tensors, node.outputs, strict=True)
    )
    return Replacement([node], [converted, *transposes])


def _get_nhwc_info(graph: Graph, tensor: Tensor) -> TensorInfo:
    require_image_rank(graph, tensor)
    return TensorInfo(
        graph.get_dtype(tensor), tuple(permute_to_nhwc(graph.get_shape(tensor) or ()))
    )


def _declare_nhwc(graph: Graph, nhwc: Tensor) -> None:
    graph.channels_last_names.add(nhwc.name)
    if (dtype := graph.get_dtype(nhwc)) is not None:
        sizes = [int(size) if size.is_Integer else None for size in graph.get_shape(nhwc) or ()]
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        graph.declared_types[nhwc.name] = helper.make_tensor_type_proto(element_type, sizes)
