"""A MatMul of two run-time values becomes BatchedMatMul, if something follows it to fuse."""

from contextlib import suppress

from onnxopt.custom_ops.schema import BatchedMatMul

from ...analysis.sizes import Undecidable
from ...analysis.views import View, iter_upstream_views
from ...ir.constants import is_constant
from ...ir.graph import Graph, MatchFailure, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..epilogue.extend import append_epilogue, match_epilogue
from ..fused_op import FusedOp, make_fused_name, require_kernel_type

MIN_OPSET_WITH_EMPTY_RESHAPE = 14  # the definition transposes through a Reshape


def fuse_batched_matmul(graph: Graph, matmul: Node) -> Replacement | None:
    left, right = matmul.inputs
    if matmul.domain or is_constant(left) or is_constant(right) or right.name in graph.overridable:
        return None
    element_type = require_kernel_type(graph, left)
    ranks = [len(graph.get_shape(tensor) or ()) for tensor in (left, right)]
    if min(ranks) < 2:
        raise MatchFailure("an operand is not known to have two axes or more")

    can_define = graph.opset >= MIN_OPSET_WITH_EMPTY_RESHAPE
    source = _find_transposed_source(graph, right) if can_define else None
    right, transposed = source or right, source is not None
    spec = BatchedMatMul(element_type, element_type, transposed)
    epilogue = match_epilogue(graph, matmul.outputs[0], spec)
    if epilogue is None:
        raise MatchFailure(
            "no operand is a constant, and nothing follows that an epilogue could take"
        )
    fused = FusedOp(
        make_fused_name(graph, matmul), spec, (left, right), (matmul.outputs[0],), ("MatMul",)
    )
    return Replacement([matmul, *epilogue.nodes], [append_epilogue(fused, epilogue).build(graph)])


def _find_transposed_source(graph: Graph, tensor: Tensor) -> Tensor | None:
    """The tensor of which a Transpose, with any Reshapes around it, swaps the last two axes."""
    *batch, rows, columns = graph.get_shape(tensor) or ()
    swap = [*range(len(batch)), len(batch) + 1, len(batch)]
    transpose = get_producer(tensor, "Transpose")
    if transpose and transpose.attrs.get("perm") == swap:
        return transpose.inputs[0]
    shape = *batch, columns, rows
    with suppress(Undecidable):
        expected = View.make_contiguous(shape).transpose(swap)
        for source, view in iter_upstream_views(graph, tensor):
            if source is not tensor and graph.get_shape(source) == shape and view == expected:
                return source
    return None


RULE = Rule("batched-matmul", ("MatMul",), fuse_batched_matmul)
