"""The mask forms of onnxruntime's attention ops, as booleans that standard nodes compute once."""

import numpy as np

from onnxopt.custom_ops.schema import IndexType, MaskKind

from ...analysis.sizes import ONE
from ...ir.graph import Size, Tensor, TensorInfo
from .lowering import Lowering

BOOL = np.dtype(np.bool_)


def add_visibility_mask(
    lowering: Lowering, mask: Tensor, key_count: Size
) -> tuple[Tensor, MaskKind]:
    """True for a visible key. A mask of rank 1 has lengths, and any other is positive there."""
    graph, shape = lowering.graph, lowering.require_shape(mask, 1, 2, 3)
    batch = lowering.require_shape(lowering.node.inputs[0], 3)[0]
    if len(shape) == 1:
        return _add_range_mask(lowering, mask, batch, key_count), MaskKind.KEYS
    zero = graph.add_literal("zero", 0, np.int32)
    visible = graph.add_shared_op("Greater", [mask, zero], TensorInfo(BOOL, shape))
    if len(shape) == 3:
        full = graph.add_axes_op("Unsqueeze", visible, [1], (shape[0], ONE, *shape[1:]))
        return full, MaskKind.FULL
    if lowering.node.op == "Attention" and shape != (batch, key_count):
        # It also accepts a mask of one column, and ignores its values.
        full_size = graph.add_shared_op("Mul", list(map(lowering.add_size, (batch, key_count))))
        is_ignored = graph.add_shared_op("Less", [graph.add_shared_op("Size", [mask]), full_size])
        visible = graph.add_shared_op("Or", [visible, is_ignored], TensorInfo(BOOL, shape))
    return visible, MaskKind.KEYS


def _add_range_mask(lowering: Lowering, mask: Tensor, batch: Size, key_count: Size) -> Tensor:
    """`mask` begins with each sequence's end. If it has twice that size, their starts follow."""
    graph, (size,) = lowering.graph, lowering.require_shape(mask, 1)
    info, to_int64 = TensorInfo(BOOL, (batch, key_count)), {"to": IndexType.I64.onnx_type}

    def add_op(op: str, *inputs: Tensor) -> Tensor:
        return graph.add_shared_op(op, inputs)

    positions = lowering.add_positions(key_count)
    widened = graph.add_shared_op("Cast", [mask], TensorInfo(np.dtype(np.int64)), **to_int64)
    bounds = graph.add_axes_op("Unsqueeze", widened, [1], (size, ONE))
    if size == batch:
        return graph.add_shared_op("Less", [positions, bounds], info)
    count, total = lowering.add_size(batch), add_op("Shape", mask)
    ends = add_op("Slice", bounds, graph.add_literal("sizes", [0]), count)
    rest = add_op("Sub", total, count)
    has_starts = graph.add_shared_op("Cast", [add_op("Equal", rest, count)], None, **to_int64)
    starts = add_op("Mul", add_op("Slice", bounds, rest, total), has_starts)
    is_after_start = add_op("Not", add_op("Less", positions, starts))
    return graph.add_shared_op("And", [add_op("Less", positions, ends), is_after_start], info)
