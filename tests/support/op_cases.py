"""Small valid nodes of every op, for the tests that treat all ops alike."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.custom_ops.schema import (
    OPS,
    Attention,
    BatchedMatMul,
    Causality,
    Concat,
    DynamicView,
    ElementType,
    Format,
    GatherRows,
    ImageLayout,
    IndexType,
    MaskKind,
    MaskRows,
    Pointwise,
    Pool,
    PoolKind,
    PrependTokens,
    Resize,
    Sampling,
    Slice,
    parse_epilogue,
)
from tests.support.affine import to_affine
from tests.support.attention import AttentionCase
from tests.support.cached_attention import (
    ROTARY_TABLES_SPECS,
    CachedAttentionCase,
    RotaryTablesCase,
    make_cached_spec,
)
from tests.support.conv import (
    Col2ImCase,
    ConvCase,
    PointwiseCase,
    PoolCase,
    ResizeCase,
    make_col2im_spec,
    make_conv_spec,
    make_square_window,
)
from tests.support.copies import ConcatCase, SliceCase
from tests.support.embedding import EMBEDDING_SPECS, EmbeddingCase
from tests.support.group_norm import GroupNormCase, make_group_norm_spec
from tests.support.linear import (
    BatchedMatMulCase,
    LinearCase,
    make_block_spec,
    make_linear_spec,
    with_input_norm,
)
from tests.support.lstm import LstmCase, make_lstm_spec
from tests.support.norm import NormCase, make_norm_spec
from tests.support.rotary import RotaryCase, make_rotary_spec
from tests.support.tokens import (
    DynamicViewCase,
    GatherRowsCase,
    MaskRowsCase,
    PrependTokensCase,
    TokenPoolCase,
    ViewCase,
    make_token_pool_spec,
    make_view_spec,
)

PUBLIC_OPS = [name for name, op in OPS.items() if not op.IS_INTERNAL]
F32 = ElementType.F32
CHANNELS_FIRST = ImageLayout.CHANNELS_FIRST
EPILOGUE = "add.column.f32,mul.tensor.f32,relu"


@dataclass(frozen=True)
class OpCase:
    case: object
    get_feed_sizes: Callable[[int], tuple]  # from one size to the arguments of `case.make_feed`

    def make_model(self):
        return self.case.make_model()

    def make_feed(self, size):
        return self.case.make_feed(*self.get_feed_sizes(size))


def get_row_sizes(size):
    return 2, size


def get_nhwc_sizes(size):
    return 2, size + 2, size + 4


OP_CASES = {
    "linear": OpCase(LinearCase(make_linear_spec(21, 19, EPILOGUE)), get_row_sizes),
    "gated": OpCase(LinearCase(make_linear_spec(9, 20, "silu,mul.product.f32")), get_row_sizes),
    "input_norm": OpCase(
        LinearCase(with_input_norm(make_linear_spec(21, 19, EPILOGUE), "layer")), get_row_sizes
    ),
    "int16": OpCase(LinearCase(make_linear_spec(37, 19, EPILOGUE, format="int16")), get_row_sizes),
    "int8": OpCase(LinearCase(make_linear_spec(70, 19, format="int8")), get_row_sizes),
    "fp8": OpCase(LinearCase(make_linear_spec(37, 19, format="fp8")), get_row_sizes),
    "block4": OpCase(LinearCase(make_block_spec(70, 19, EPILOGUE, scales="f16")), get_row_sizes),
    "block8": OpCase(
        LinearCase(make_block_spec(37, 19, bits=8, block_size=16, zero_points="u8", layout="nk")),
        get_row_sizes,
    ),
    "affine8": OpCase(
        LinearCase(to_affine(make_linear_spec(70, 19, EPILOGUE), zero_points="u8")), get_row_sizes
    ),
    "batched": OpCase(
        BatchedMatMulCase(BatchedMatMul(F32, F32, epilogue=parse_epilogue("add.tensor.f32", []))),
        lambda size: ((2,), size, 5, size + 1),
    ),
    "attention": OpCase(
        AttentionCase(
            Attention(
                F32, 4, 2, 8, 0.5, has_bias=True, mask=MaskKind.KEYS, causal=Causality.BOTTOM_RIGHT
            )
        ),
        lambda size: (2, size, size + 2),
    ),
    "disentangled_attention": OpCase(
        AttentionCase(
            Attention(
                *(F32, 2, 2, 8, 0.5),
                mask=MaskKind.KEYS,
                fill_replaces=True,
                is_disentangled=True,
                masks_queries=True,
                keeps_query_batch=True,
            )
        ),
        lambda size: (2, size, size),
    ),
    "cached_attention": OpCase(
        CachedAttentionCase(
            make_cached_spec("concat_or_shared", rotary_size=16, sliding_window=4, softcap=3.0)
        ),
        lambda size: (2, size, size + 2),
    ),
    "cached_lengths": OpCase(
        CachedAttentionCase(
            make_cached_spec("lengths", rotary_size=16, has_norm=True, epsilon=0.5)
        ),
        lambda size: (2, 1, size),
    ),
    "rotary_angles": OpCase(
        RotaryTablesCase(ROTARY_TABLES_SPECS["frequencies"], 100), get_row_sizes
    ),
    "rotary_lookup": OpCase(RotaryTablesCase(ROTARY_TABLES_SPECS["lookup"]), get_row_sizes),
    "norm": OpCase(
        NormCase(make_norm_spec(6, "lookup.f32.i64,position.f32,tensor.f32", outputs_sum=True)),
        get_row_sizes,
    ),
    "rotary": OpCase(RotaryCase(make_rotary_spec(2, 16, 8, offset=8)), get_row_sizes),
    "rotary_norm": OpCase(RotaryCase(make_rotary_spec(has_norm=True, epsilon=0.5)), get_row_sizes),
    "embedding": OpCase(EmbeddingCase(EMBEDDING_SPECS["panels"]), get_row_sizes),
    "embedding_block8": OpCase(EmbeddingCase(EMBEDDING_SPECS["block8"]), get_row_sizes),
    "l2": OpCase(NormCase(make_norm_spec(6, kind="l2")), get_row_sizes),
    "softmax": OpCase(NormCase(make_norm_spec(6, kind="softmax")), get_row_sizes),
    "view": OpCase(ViewCase(make_view_spec()), lambda size: (2, size, 6)),
    "concat": OpCase(ConcatCase(Concat(F32, 3, axis=1)), lambda size: ((2, size, 3), [2, 1, 4])),
    "slice": OpCase(SliceCase(Slice(F32, 4, start=1, axis=2)), lambda size: (2, size, 6)),
    "gather_rows": OpCase(GatherRowsCase(GatherRows(F32, 7, 4)), lambda size: (size, 3, 2)),
    "prepend_tokens": OpCase(PrependTokensCase(PrependTokens(F32, 2, 5)), get_row_sizes),
    "mask_rows": OpCase(MaskRowsCase(MaskRows(F32, 5, IndexType.I64)), get_row_sizes),
    "masked_mean": OpCase(
        TokenPoolCase(make_token_pool_spec("masked_mean", expansion="reference", min_count=0.5)),
        get_row_sizes,
    ),
    "index": OpCase(TokenPoolCase(make_token_pool_spec("index")), get_row_sizes),
    "conv": OpCase(
        ConvCase(make_conv_spec(32, 35, make_square_window(3), EPILOGUE)), get_nhwc_sizes
    ),
    "stem": OpCase(
        ConvCase(make_conv_spec(3, 8, make_square_window(7, 2), input_layout=CHANNELS_FIRST)),
        get_nhwc_sizes,
    ),
    "depthwise": OpCase(
        ConvCase(make_conv_spec(6, 6, make_square_window(3, dilation=2), groups=6)), get_nhwc_sizes
    ),
    "conv_int16": OpCase(
        ConvCase(make_conv_spec(18, 20, make_square_window(3), groups=2, format=Format.INT16)),
        get_nhwc_sizes,
    ),
    "conv_affine8": OpCase(
        ConvCase(
            to_affine(make_conv_spec(38, 20, make_square_window(3), "quantize", (0.5, 9)), 0.03, 99)
        ),
        get_nhwc_sizes,
    ),
    "pool": OpCase(
        PoolCase(Pool(PoolKind.AVERAGE, 5, make_square_window(3, 2), F32, F32, ceil_mode=True)),
        get_nhwc_sizes,
    ),
    "group_norm": OpCase(
        GroupNormCase(make_group_norm_spec(6, 2, EPILOGUE, addend="f32")), get_nhwc_sizes
    ),
    "col2im": OpCase(
        Col2ImCase(make_col2im_spec(5, "3.2.1.1.0,2.2.2.0.1", EPILOGUE)), get_nhwc_sizes
    ),
    "dynamic_view": OpCase(
        DynamicViewCase(DynamicView(F32), (0, -1, 3)), lambda size: (2, size, 6)
    ),
    "resize": OpCase(
        ResizeCase(Resize(Sampling.LINEAR, 5, F32, F32, uses_scales=True)), get_nhwc_sizes
    ),
    "pointwise": OpCase(
        PointwiseCase(
            Pointwise(5, F32, F32, CHANNELS_FIRST, epilogue=parse_epilogue(EPILOGUE, []))
        ),
        get_nhwc_sizes,
    ),
    "lstm": OpCase(LstmCase(make_lstm_spec(5, 9, 2)), lambda size: (size, 2)),
    "gru_states": OpCase(
        LstmCase(make_lstm_spec(5, 9, 2, cell="gru", has_initial_states=True, outputs_states=True)),
        lambda size: (size, 2),
    ),
    "lstm_states": OpCase(
        LstmCase(
            make_lstm_spec(
                5,
                9,
                2,
                "bidirectional",
                has_lengths=True,
                has_initial_states=True,
                outputs_states=True,
            )
        ),
        lambda size: (3, size),
    ),
}
