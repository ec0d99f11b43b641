"""Norms that include a sum become Adds and a norm, so that a GEMM's epilogue can take the Adds."""

import numpy as np

from onnxopt.custom_ops.schema import IndexType

from ...definitions.builder import MIN_OPSET_WITH_AXES_INPUT
from ...ir.graph import MatchFailure, Tensor
from .lowering import Lowering

DEFAULT_EPSILON = float(np.float32(1e-12))
SUM_OUTPUT = 3


def lower_skip_norm(lowering: Lowering) -> None:
    node = lowering.node
    lowering.require_attributes(["epsilon"])
    lowering.require_unused_outputs({1: "mean", 2: "inv_std_var"})
    total, skip, scale = node.inputs[:3]
    shape, skip_shape = (lowering.require_shape(tensor, 2, 3) for tensor in (total, skip))
    # onnxruntime requires equal last two axes, but repeats or truncates the skip's batch axis.
    if len(skip_shape) == 3 and (len(shape) == 2 or skip_shape[0] not in (1, shape[0])):
        raise MatchFailure(f"'{skip.name}' may have another batch size than '{total.name}'")

    is_rms = node.op == "SkipSimplifiedLayerNormalization"
    if (bias := node.get_optional_input(3 if is_rms else 4)) is not None:
        total = lowering.add_op("Add", [total, bias])
    total = lowering.add_op("Add", [total, skip], lowering.get_used_output(SUM_OUTPUT))
    if is_rms:
        _add_norm(lowering, "RMSNormalization", [total, scale])
    else:
        _add_norm(lowering, "LayerNormalization", [total, scale, node.get_optional_input(3)])


def lower_embed_layer_norm(lowering: Lowering) -> None:
    graph, node = lowering.graph, lowering.node
    lowering.require_attributes(["epsilon"], {"mask_index_type": [0, 1]})
    ids, _, words, position_table, _, scale, bias = node.inputs[:7]
    shape = lowering.require_shape(node.outputs[0], 3)
    if (positions := node.get_optional_input(8)) is None:
        positions = lowering.add_positions(shape[1])
    lookups = [(words, ids), (position_table, positions)]
    if (segments := node.get_optional_input(1)) is not None:
        lookups.append((lowering.require_input(4, "segment_embedding"), segments))

    total, *terms = (
        lowering.add_op("Gather", [table, i], shape=(*lowering.require_shape(i, 2), shape[2]))
        for table, i in lookups
    )
    for term in terms:
        output = lowering.get_used_output(2) if term is terms[-1] else None
        total = lowering.add_op("Add", [total, term], output)
    _add_norm(lowering, "LayerNormalization", [total, scale, bias])
    if (lengths := lowering.get_used_output(1)) is not None:
        one = graph.add_literal("one", 1, np.int32)
        is_token = graph.add_shared_op("Equal", [lowering.require_input(7, "mask"), one])
        counts = graph.add_shared_op("Cast", [is_token], to=IndexType.I32.onnx_type)
        if graph.opset >= MIN_OPSET_WITH_AXES_INPUT["ReduceSum"]:
            inputs = [counts, graph.add_literal("axis", [1])]
            lowering.add_op("ReduceSum", inputs, lengths, must_fuse=False, keepdims=0)
        else:
            lowering.add_op("ReduceSum", [counts], lengths, must_fuse=False, keepdims=0, axes=[1])


def _add_norm(lowering: Lowering, op: str, inputs: list[Tensor | None]) -> None:
    epsilon = lowering.node.attrs.get("epsilon", DEFAULT_EPSILON)
    lowering.add_op(op, inputs, lowering.node.outputs[0], epsilon=epsilon)
