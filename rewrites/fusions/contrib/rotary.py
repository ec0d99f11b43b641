"""onnxruntime's RotaryEmbedding becomes the standard op, whose inputs have another order."""

from ...analysis.sizes import ONE
from ...ir.graph import MatchFailure, TensorInfo
from .lowering import INT64, Lowering


def lower_rotary_embedding(lowering: Lowering) -> None:
    graph, node = lowering.graph, lowering.node
    # onnxruntime's kernels ignore `scale`.
    lowering.require_attributes(
        ["interleaved", "num_heads", "rotary_embedding_dim", "scale"],
        {"is_packed_batching": [0]},
    )
    x, positions, cos, sin = node.inputs
    shape, heads = lowering.require_shape(x, 3, 4), node.attrs.get("num_heads", 0)
    if len(shape) == 3 and not heads:
        heads = shape[2] / (2 * lowering.require_shape(cos, 2)[1])
        if not heads.is_Integer:
            raise MatchFailure(f"the number of heads of '{x.name}' is not fixed")
    if len(lowering.require_shape(positions, 0, 1, 2)) < 2:  # that of the first token
        info = TensorInfo(INT64, (ONE, shape[-2]))
        positions = graph.add_shared_op("Add", [lowering.add_positions(shape[-2]), positions], info)
    lowering.add_op(
        "RotaryEmbedding",
        [x, cos, sin, positions],
        node.outputs[0],
        interleaved=int(node.attrs.get("interleaved") == 1),
        num_heads=int(heads),
        rotary_embedding_dim=node.attrs.get("rotary_embedding_dim", 0),
    )
