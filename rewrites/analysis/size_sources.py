"""Finds the first tensor from which each symbolic size can be read, and reads it."""

from contextlib import suppress
from functools import partial, reduce

import sympy

from ..ir.constants import is_constant
from ..ir.graph import Graph, MatchFailure, Node, Size, Tensor, TensorInfo, get_producer
from .sizes import Broadcast, Undecidable

CONV_EPILOGUE_OPS = (
    *("Add", "Mul", "Div", "BatchNormalization", "Relu", "LeakyRelu", "Clip"),
    *("Sigmoid", "Tanh", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
)

SizeSources = dict[Size, tuple[Tensor, int]]  # a tensor and its axis


def find_size_sources(graph: Graph) -> SizeSources:
    sources: SizeSources = {}
    forwarded: set[Size] = set()

    def add_source(tensor: Tensor) -> None:
        for axis, size in enumerate(graph.get_shape(tensor) or ()):
            sources.setdefault(size, (tensor, axis))

    def forward_past_epilogue(node: Node) -> None:
        """A Shape node on a convolution's intermediate value would block its epilogue."""
        result = node.outputs[0]
        for axis, size in enumerate(graph.get_shape(result) or ()):
            first = sources[size][0]
            if (
                any(first is operand for operand in node.inputs)
                and all(consumer.is_op(*CONV_EPILOGUE_OPS) for consumer in first.outputs)
                and (get_producer(first, "Conv", "ConvTranspose") or size in forwarded)
            ):
                sources[size] = result, axis
                forwarded.add(size)

    for tensor in graph.inputs:
        if not is_constant(tensor):
            add_source(tensor)
    for node in graph.sort_nodes():
        for tensor in node.outputs:
            add_source(tensor)
        if node.is_op(*CONV_EPILOGUE_OPS):
            forward_past_epilogue(node)
    return sources


def build_size(graph: Graph, sources: SizeSources, size: Size, consumer: Node) -> Tensor:
    """A tensor of one element that holds the size, from tensors that precede `consumer`."""

    def build_all(parts: tuple[Size, ...]) -> list[Tensor]:
        return [build_size(graph, sources, part, consumer) for part in parts]

    if size.is_Integer:
        return graph.add_literal("sizes", [int(size)])
    if (size.is_Add or size.is_Mul) and all(part.is_integer for part in size.args):
        op = "Add" if size.is_Add else "Mul"
        return reduce(lambda a, b: graph.add_shared_op(op, [a, b]), build_all(size.args))
    if isinstance(size, sympy.floor):  # as after a strided window
        numerator, divisor = size.args[0].as_numer_denom()
        if numerator.is_nonnegative and divisor.is_Integer:
            return graph.add_shared_op("Div", build_all((numerator, divisor)))
    if isinstance(size, Broadcast):  # its first tensor is often one that a fusion would remove
        with suppress(Undecidable):
            return reduce(partial(_build_broadcast, graph), build_all(size.args))
    if size not in sources:
        raise Undecidable
    tensor, axis = sources[size]
    is_available = (
        tensor.inputs[0].position < consumer.position if tensor.inputs else tensor in graph.inputs
    )
    if not is_available:
        raise Undecidable
    return graph.add_shared_op(
        "Gather", [graph.add_shared_op("Shape", [tensor]), graph.add_literal("axis", [axis])]
    )


def require_size(graph: Graph, size: Size, consumer: Node, reason: str) -> Tensor:
    """`build_size` from the graph's cached sources. Raises MatchFailure(reason) if it cannot."""
    sources = graph.get_cached_analysis("size sources", partial(find_size_sources, graph))
    try:
        return build_size(graph, sources, size, consumer)
    except Undecidable:
        raise MatchFailure(reason) from None


def _build_broadcast(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    """Max would be wrong for sizes 0 and 1."""
    is_one = graph.add_shared_op("Equal", [a, graph.add_literal("sizes", [1])])
    return graph.add_shared_op("Where", [is_one, b, a])


def expand_axis(graph: Graph, tensor: Tensor, axis: int, size: Size, consumer: Node) -> Tensor:
    """The tensor, broadcast to `size` along a negative `axis`. Raises MatchFailure if it cannot."""
    shape = graph.get_shape(tensor) or ()
    if shape[axis] == size:
        return tensor
    reason = f"'{tensor.name}' may broadcast to a size that is unknown"
    parts = [require_size(graph, size, consumer, reason)]
    parts += [graph.add_literal("sizes", [1])] * (-1 - axis)
    expanded = (*shape[:axis], size, *shape[axis:][1:])
    inputs = [tensor, graph.add_shared_op("Concat", parts, axis=0)]
    return graph.add_shared_op("Expand", inputs, TensorInfo(graph.get_dtype(tensor), expanded))
