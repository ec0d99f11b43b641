"""An Add of one value per sample and channel, such as a time embedding, joins the next GroupNorm.

There it only shifts the statistics, whereas an epilogue would read it for every pixel.
"""

from dataclasses import replace

from onnxopt.custom_ops.schema import GroupNorm

from ...analysis.views import View, iter_upstream_views
from ...ir.constants import is_constant
from ...ir.graph import Graph, Node, Tensor, get_producer
from ...ir.rule import Replacement, Rule
from ..fused_op import as_fused, list_replaced_ops, require_kernel_type


def absorb_addend(graph: Graph, node: Node) -> Replacement | None:
    norm = as_fused(node, GroupNorm) if node.source is None else None
    add = norm and get_producer(norm.inputs[0], "Add")
    if not norm or not add or not graph.is_used_only_by(add.outputs[0], [node]):
        return None
    for image, operand in (add.inputs, add.inputs[::-1]):
        is_full_size = graph.get_shape(image) == graph.get_shape(add.outputs[0])
        if is_full_size and (addend := _find_matrix(graph, operand, image)) is not None:
            spec = replace(
                norm.spec, has_addend=True, addend_type=require_kernel_type(graph, addend)
            )
            inputs = image, norm.inputs[1], addend, *norm.inputs[2:]
            replaced = list_replaced_ops([add, node])
            fused = replace(norm, spec=spec, inputs=inputs, replaces=replaced)
            return Replacement([add, node], [fused.build(graph)])
    return None


def _find_matrix(graph: Graph, operand: Tensor, image: Tensor) -> Tensor | None:
    """The [batch, channels] tensor of which `operand` is a reshape to [batch, 1, ..., channels]."""
    shape, image_shape = graph.get_shape(operand) or (), graph.get_shape(image) or ()
    if len(shape) != len(image_shape) or shape[-1] != image_shape[-1] or set(shape[1:-1]) != {1}:
        return None
    for source, view in iter_upstream_views(graph, operand):
        is_matrix = graph.get_shape(source) == (shape[0], shape[-1])
        if is_matrix and view == View.make_contiguous(shape) and not is_constant(source):
            return source
    return None


RULE = Rule("group-norm", ("GroupNorm",), absorb_addend)
