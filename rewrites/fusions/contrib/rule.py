"""The rule that lowers each of onnxruntime's own ops."""

from collections.abc import Callable

from ...analysis.contrib_shapes import CONTRIB_DOMAIN
from ...ir.graph import Graph, MatchFailure, Node
from ...ir.rule import Replacement, Rule
from ..fused_op import require_kernel_type
from .attention import lower_attention, lower_multi_head_attention
from .gemms import lower_bias_gelu, lower_fused_conv, lower_fused_gemm, lower_fused_matmul
from .group_query_attention import lower_group_query_attention
from .lowering import Lowering
from .norms import lower_embed_layer_norm, lower_skip_norm
from .rotary import lower_rotary_embedding

LOWERINGS: dict[str, Callable[[Lowering], None]] = {
    "Attention": lower_attention,
    "BiasGelu": lower_bias_gelu,
    "EmbedLayerNormalization": lower_embed_layer_norm,
    "FastGelu": lower_bias_gelu,
    "FusedConv": lower_fused_conv,
    "FusedGemm": lower_fused_gemm,
    "FusedMatMul": lower_fused_matmul,
    "GroupQueryAttention": lower_group_query_attention,
    "MultiHeadAttention": lower_multi_head_attention,
    "RotaryEmbedding": lower_rotary_embedding,
    "SkipLayerNormalization": lower_skip_norm,
    "SkipSimplifiedLayerNormalization": lower_skip_norm,
}


def lower_contrib_op(graph: Graph, node: Node) -> Replacement | None:
    if node.domain != CONTRIB_DOMAIN or node.source is None:
        return None
    require_kernel_type(graph, node.outputs[0])
    lowering = Lowering(graph, node)
    try:
        LOWERINGS[node.op](lowering)
    except ValueError as error:  # from a spec
        raise MatchFailure(str(error)) from error
    except (IndexError, KeyError, TypeError) as error:
        raise MatchFailure(f"the node is malformed ({error!r})") from error
    return lowering.build()


RULE = Rule("contrib", tuple(LOWERINGS), lower_contrib_op)
