"""Models with named axes, and feeds that ignore the names or have tiny sizes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.attention import LOWEST
from tests.support.attention_graphs import HEAD_SIZE, HEADS, AttentionBuilder
from tests.support.builder import Builder, Case
from tests.support.deberta import DebertaLayer
from tests.support.detectors import add_slice
from tests.support.diffusion import add_normalization, add_transposed_conv, make_unet_case
from tests.support.edge_cases import EDGE_CASES, INT64_MAX
from tests.support.head_graphs import INDEX_HEADS, make_head_case
from tests.support.lstm_graphs import Cell, add_torch_lstm, stack, unroll, unstack
from tests.support.rotary import ROPES, make_rope_case
from tests.support.running import open_session

Feed = dict[str, np.ndarray]

SIZES = {"B": 2, "S": 3, "K": 4, "H": 8, "W": 8}
DRAWN_SIZES = (0, 1, 2, 2, 3, 3, 4, 5)


def draw_feed(model: onnx.ModelProto, rng: np.random.Generator) -> Feed:
    """Each name has a size. About two axes take another, usually 1."""
    types = {value.name: value.type.tensor_type for value in model.graph.input}
    names = [dim.dim_param for t in types.values() for dim in t.shape.dim if dim.dim_param]
    sizes = {name: rng.choice(DRAWN_SIZES) for name in names}

    def draw_size(dim: onnx.TensorShapeProto.Dimension) -> int:
        if not dim.dim_param:
            return dim.dim_value
        if rng.random() < min(0.4, 2 / len(names)):
            return rng.choice((1, 1, rng.choice(DRAWN_SIZES)))
        return sizes[dim.dim_param]

    feed = {}
    for name, tensor_type in types.items():
        shape = [draw_size(dim) for dim in tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.random(shape) < 0.7
        feed[name] = values.astype(dtype)
    return feed


def iter_accepted_feeds(
    model: onnx.ModelProto, draw_count: int
) -> Iterator[tuple[Feed, list[np.ndarray]]]:
    """The drawn feeds on which the model runs, with its outputs."""
    rng, session = np.random.default_rng(0), open_session(model, optimizations=False)
    for _ in range(draw_count):
        feed, outputs = draw_feed(model, rng), None
        with suppress(Exception):  # onnxruntime's errors have no narrower base class
            outputs = session.run(None, feed)
        if outputs is not None:
            yield feed, outputs


def make_residual_case() -> Case:
    b = Builder(17, sizes=[SIZES])
    x = b.input("B", "S", 16)
    expanded = b.op("Expand", b.input("B", "S", 16), b.op("Shape", x))
    y = b.op("Add", b.linear(expanded, 16, 16), b.input("B", "S", 16))
    return b.build_case(b.op("Relu", y), b.op("Neg", b.op("Shape", y)))


def make_batched_matmul_case() -> Case:
    b = Builder(17, sizes=[SIZES])
    product = b.op("MatMul", b.input("B", "S", "K"), b.input("B", "K", 6))
    return b.build_case(b.op("Relu", b.op("Add", product, b.input("B", "S", 6))))


def make_einsum_case() -> Case:
    b = Builder(17, sizes=[SIZES])
    product = b.op("Einsum", b.input("B", "S", "K"), b.input("B", "K", 6), equation="bsk,bkd->bsd")
    return b.build_case(b.op("Relu", product))


def make_embedding_case() -> Case:
    """The positions count the first ids alone."""
    b = Builder(17, sizes=[SIZES])
    ids = [b.input_with_values(["B", "S"], np.ones((2, 3), np.int64)) for _ in range(2)]
    length = b.op("Gather", b.op("Shape", ids[0]), b.ints(1))
    positions = b.op("Slice", b.const([range(16)], np.int64), b.ints(0), length, b.ints(1))
    words, types, offsets = (b.op("Gather", b.param(16, 32), x) for x in (*ids, positions))
    total = b.op("Add", b.op("Add", words, types), offsets)
    return b.build_case(b.op("LayerNormalization", total, *b.norm_params(32)))


def make_cross_attention_case(mask_type: type) -> Case:
    b = Builder(17, sizes=[SIZES])
    query, key, value = b.input("B", 2, "S", 8), b.input("B", 2, 8, "K"), b.input("B", 2, "K", 8)
    mask = b.input_with_values(["B", 1, "S", "K"], np.ones((2, 1, 3, 4), mask_type))
    scores = b.op("MatMul", query, key)
    masked = b.op("Where", mask, scores, -1e4) if mask_type is bool else b.op("Add", scores, mask)
    return b.build_case(b.op("MatMul", b.op("Softmax", masked), value))


def make_open_head_count_case(has_positions: bool = False, has_projection: bool = True) -> Case:
    """As dynamo exports RoBERTa, or DistilBERT with positions: -1 heads of the mask's length.

    Only the output projection proves that the tokens have that length.
    """
    b = Builder(18, sizes=[SIZES])
    x, mask = b.input("B", "S", 16), b.input_with_values(["B", "S"], np.ones((2, 3), bool))
    batch, length = b.op("Shape", x, end=1), b.op("Shape", mask, start=1)
    if has_positions:
        x = b.op("Add", x, b.op("Slice", b.param(4, 16), b.ints(0), length, b.ints(0)))

    def reshape(tensor: str, *sizes: int) -> str:
        target = b.op("Concat", batch, length, b.ints(*sizes), axis=0)
        return b.op("Reshape", tensor, target, allowzero=1)

    query, key, value = (
        b.op("Transpose", reshape(b.linear(x, 16, 16), -1, 8), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    rows = b.op("Range", b.const(0, np.int64), b.op("Squeeze", batch), b.const(1, np.int64))
    is_visible = b.op("Unsqueeze", b.op("Gather", mask, rows), b.ints(1, 2))
    scores = b.op("Where", is_visible, b.op("MatMul", query, key), LOWEST)
    context = b.op("MatMul", b.op("Softmax", scores), value)
    merged = reshape(b.op("Transpose", context, perm=[0, 2, 1, 3]), -1)
    return b.build_case(b.linear(merged, 16, 16) if has_projection else merged)


def make_self_attention_case(add_mask: Callable[[AttentionBuilder], str]) -> Case:
    b = AttentionBuilder()
    return b.finish(b.masked_scores(add_mask(b)))


def add_gathered_mask(b: AttentionBuilder, is_flat: bool) -> str:
    """As transformers indexes its padding mask: by the positions of another tensor."""
    zero, one = (b.const(n, np.int64) for n in (0, 1))
    rows = b.op("Range", zero, b.op("Gather", b.op("Shape", b.x), zero), one)
    width = b.op("Gather", b.op("Shape", b.mask), one)
    columns = b.positions() if is_flat else b.op("Range", zero, width, one)
    indices = b.op("Add", b.op("Mul", b.unsqueeze(rows, 1, 2, 3), width), columns)
    flat = b.op("Reshape", b.op("Cast", b.mask, to=TensorProto.BOOL), b.ints(-1))
    causal = b.op("LessOrEqual", columns, b.unsqueeze(b.positions(), 1))
    return b.op("And", causal, b.op("Gather", flat, indices))


def add_reshaped_mask(b: AttentionBuilder) -> str:
    """GPT-2's `mask.view(batch, -1)`."""
    target = b.op("Concat", b.op("Gather", b.op("Shape", b.x), b.ints(0)), b.ints(-1), axis=0)
    b.mask = b.op("Reshape", b.mask, target, allowzero=1)
    return b.op("And", b.causal_mask(), b.padding_mask())


def add_mask_sized_window(b: AttentionBuilder) -> str:
    """ModernBERT's, whose positions count the mask's columns."""
    zero, one = (b.const(n, np.int64) for n in (0, 1))
    columns = b.op("Range", zero, b.op("Gather", b.op("Shape", b.mask), one), one)
    distances = b.op("Abs", b.op("Sub", columns, b.unsqueeze(columns, 1)))
    return b.op("And", b.op("LessOrEqual", distances, one), b.padding_mask())


def add_always_true_mask(b: AttentionBuilder) -> str:
    """It has no effect but on the batch size."""
    shape = b.op("Shape", b.unsqueeze(b.mask, 1, 2))
    return b.op("Expand", b.const(True, bool), shape)


def make_causal_bias_case() -> Case:
    b = AttentionBuilder()
    bias = b.input("B", 1, "S", "S")
    return b.finish(b.op("Where", b.causal_mask(), b.op("Add", b.scores(), bias), -np.inf))


def make_query_batch_case(has_length: bool = False) -> Case:
    """ModernBERT's `view(batch, -1, width)` or BERT's `reshape(batch, length, width)`.

    The mask may enlarge the batch.
    """
    b = Builder(17, sizes=[SIZES])
    x, width = b.input("B", "S", HEADS * HEAD_SIZE), HEADS * HEAD_SIZE
    q, k, v = (b.heads(b.linear(x, width, width), HEADS, HEAD_SIZE, keys=i == 1) for i in range(3))
    weights = b.op("Softmax", b.op("Add", b.op("MatMul", q, k), b.input("B", 1, 1, "S")))
    heads = b.op("Transpose", b.op("MatMul", weights, v), perm=[0, 2, 1, 3])
    length = b.op("Shape", x, start=1, end=2) if has_length else b.ints(-1)
    target = b.op("Concat", b.op("Shape", x, end=1), length, b.ints(width), axis=0)
    return b.build_case(b.op("Reshape", heads, target))


def make_folded_heads_case() -> Case:
    b = AttentionBuilder()
    batch, length = (b.op("Gather", b.op("Shape", b.x), b.ints(axis)) for axis in (0, 1))

    def reshape(x: str, *sizes: str | int) -> str:
        parts = (size if isinstance(size, str) else b.ints(size) for size in sizes)
        return b.op("Reshape", x, b.op("Concat", *parts, axis=0))

    q, k, v = (reshape(b.project(), -1, length, HEAD_SIZE) for _ in range(3))
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 2, 1]))
    masked = b.op("Add", reshape(scores, batch, HEADS, length, length), b.weighted_mask(LOWEST))
    context = b.op("MatMul", b.op("Softmax", reshape(masked, -1, length, length)), v)
    return b.build_case(b.merge_heads(reshape(context, batch, HEADS, length, HEAD_SIZE), 64))


def make_cache_case() -> Case:
    """The batch is fixed, because Concat leaves the rows of an empty batch uninitialized."""
    b = Builder(17, sizes=[SIZES])
    query, pasts = b.input(2, 2, "S", 8), [b.input(2, 2, "K", 8) for _ in range(2)]
    key, value = (b.op("Concat", past, b.linear(query, 8, 8), axis=2) for past in pasts)
    zero, one, two = (b.const(n, np.int64) for n in range(3))
    past, total = (b.op("Gather", b.op("Shape", t), two) for t in (pasts[0], key))
    positions = b.op("Unsqueeze", b.op("Range", past, total, one), b.ints(1))
    later = b.op("Greater", b.op("Range", zero, total, one), positions)
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
    weights = b.op("Softmax", b.op("Where", later, -np.inf, scores))
    return b.build_case(b.op("MatMul", weights, value))


def make_unrolled_lstm_case(style: str) -> Case:
    b = Builder(17, sizes=[SIZES])
    inputs, cells = unstack(b, b.input(3, "B", 9), 3), [Cell(b, 9, 9, style) for _ in range(2)]
    outputs, final = unroll(b, cells, inputs, [(b.input("B", 9), b.input("B", 9)) for _ in cells])
    return b.build_case(stack(b, outputs), *final[0], *final[1])


def make_lstm_case() -> Case:
    b = Builder(18, sizes=[SIZES])
    # The batch is fixed, because onnxruntime's LSTM aborts on an empty one.
    x, states = b.input(3, 2, 8), [b.input(2, "B", 8) for _ in "hc"]
    states = [b.op("Expand", state, b.ints(2, 2, 8)) for state in states]
    return b.build_case(*add_torch_lstm(b, x, 8, 8, 2, "ts", states=states))


def make_image_case(add_block: Callable[[Builder, str], str], opset: int = 17) -> Case:
    b = Builder(opset, sizes=[SIZES])
    y = add_block(b, b.conv(b.input("B", 32, "H", "W"), 32, 32))
    return b.build_case(y, b.op("Neg", b.op("Shape", y)))


def make_pool_case(op: str, opset: int = 17, **attributes: object) -> Case:
    window = {"kernel_shape": [3, 2], "strides": [2, 2]} | attributes
    return make_image_case(lambda b, x: b.op(op, x, **window), opset)


def crop(b: Builder, x: str) -> str:
    """Leaves no column of an image that has up to two."""
    return b.op("Slice", x, b.ints(2), b.ints(INT64_MAX), b.ints(3))


def add_token_projection(b: Builder, x: str) -> str:
    """Flattens the pixels with explicit sizes, so an empty batch is valid."""
    batch, _, height, width = b.multi_output_op("Split", 4, b.op("Shape", x))
    target = b.op("Concat", batch, b.ints(32), b.op("Mul", height, width), axis=0)
    tokens = b.op("Transpose", b.op("Reshape", x, target, allowzero=1), perm=[0, 2, 1])
    return b.linear(tokens, 32, 8)


IMAGE_BLOCKS: dict[str, tuple[Callable[[Builder, str], str], str]] = {
    "image residual": (lambda b, x: b.op("Add", x, b.input("B", 32, "H", "W")), "Conv"),
    "one channel": (lambda b, x: b.conv(x, 32, 1), "Conv"),
    "tokens": (add_token_projection, "Linear"),
    "crop": (crop, "Pointwise"),
    "normalized crop": (  # decomposed, since InstanceNormalization crashes on an empty image
        lambda b, x: add_normalization(b, crop(b, x), 2, 3),
        "GroupNorm",
    ),
    "transposed crop": (
        lambda b, x: add_transposed_conv(b, crop(b, x), 32, 16, [4, 3], strides=[2, 2]),
        "Col2Im",
    ),
    "slice and concat of crop": (
        lambda b, x: b.op("Concat", add_slice(b, y := crop(b, x), 8, 24), y, axis=1),
        "Concat",
    ),
    "mean of crop": (lambda b, x: b.mean(crop(b, x), 2, 3), "Pool"),
    "max of crop": (lambda b, x: b.op("ReduceMax", crop(b, x), axes=[2, 3]), "Pool"),
    "resize of crop": (
        lambda b, x: b.op("Resize", crop(b, x), "", b.const([1, 1, 2, 2])),
        "Resize",
    ),
    "padded crop": (lambda b, x: b.conv(crop(b, x), 32, 32, pads=[2] * 4), "Conv"),
    "depthwise padded crop": (
        lambda b, x: b.conv(crop(b, x), 32, 32, pads=[1, 3, 1, 0], group=32),
        "Conv",
    ),
}

# By name: the case, and a fused op that it must keep.
SIZE_VARIANTS: dict[str, tuple[Callable[[], Case], str]] = {
    "expand and residual": (make_residual_case, "Linear"),
    "batched matmul": (make_batched_matmul_case, "BatchedMatMul"),
    "einsum": (make_einsum_case, "BatchedMatMul"),
    "embeddings": (make_embedding_case, "Norm"),
    "bias": (partial(make_cross_attention_case, np.float32), "Attention"),
    "full mask": (partial(make_cross_attention_case, bool), "Attention"),
    **{
        name: (partial(make_self_attention_case, add_mask), "Attention")
        for name, add_mask in {
            "padding mask": lambda b: b.op("And", b.causal_mask(), b.padding_mask()),
            "row-indexed mask": partial(add_gathered_mask, is_flat=False),
            "flat-indexed mask": partial(add_gathered_mask, is_flat=True),
            "reshaped mask": add_reshaped_mask,
            "always-true mask": add_always_true_mask,
        }.items()
    },
    **{
        name: (partial(make_head_case, name), op)
        for op, names in {
            "TokenPool": (
                *("final token", "mean", "embedder", "mean with reference", "unexpanded mean"),
                *("selected mean", "masked max", *INDEX_HEADS),
            ),
            "MaskRows": ("masked rows",),
            "PrependTokens": ("class tokens",),
            "View": ("flatten", "computed reshape", "reshape chain"),
        }.items()
        for name in names
    },
    "rope": (partial(make_rope_case, ROPES["halves"]), "Rotary"),
    "interleaved rope": (partial(make_rope_case, ROPES["interleaved"]), "Rotary"),
    # With an empty cos, the original's Concat would leave the rotated columns uninitialized.
    "partial rope": (partial(make_rope_case, ROPES["partial"], (1,)), "Rotary"),
    "causal with bias": (make_causal_bias_case, "Attention"),
    "open head count": (make_open_head_count_case, "Attention"),
    "open head count with positions": (partial(make_open_head_count_case, True), "Attention"),
    "disentangled": (DebertaLayer().make_case, "Attention"),
    "disentangled by the mask's sizes": (DebertaLayer(uses_mask_sizes=True).make_case, "Attention"),
    "merged by the query's batch": (make_query_batch_case, "Attention"),
    "merged by batch and length": (partial(make_query_batch_case, True), "Attention"),
    "folded heads": (make_folded_heads_case, "Attention"),
    "cache": (make_cache_case, "CachedAttention"),
    "sliding window": (partial(make_self_attention_case, add_mask_sized_window), "Attention"),
    "unrolled torch lstm": (partial(make_unrolled_lstm_case, "torch"), "LSTM"),
    "unrolled keras lstm": (partial(make_unrolled_lstm_case, "keras"), "LSTM"),
    "unrolled lstm edge case": (EDGE_CASES["unrolled_lstm_with_shared_initial_state"], "LSTM"),
    "lstm": (make_lstm_case, "LSTM"),
    "unet": (make_unet_case, "DynamicView"),
    **{name: (partial(make_image_case, add), op) for name, (add, op) in IMAGE_BLOCKS.items()},
    "crop without allowzero": (partial(make_image_case, crop, 11), "Pointwise"),
    "one channel without allowzero": (
        partial(make_image_case, IMAGE_BLOCKS["one channel"][0], 13),
        "Conv",
    ),
    "max pool": (partial(make_pool_case, "MaxPool"), "Pool"),
    "max pool with ceil_mode": (partial(make_pool_case, "MaxPool", ceil_mode=1), "Pool"),
    "average pool": (partial(make_pool_case, "AveragePool"), "Pool"),
    "padded average": (
        partial(make_pool_case, "AveragePool", count_include_pad=1, pads=[1, 0, 0, 0]),
        "Pool",
    ),
    "padded average in opset 19": (
        partial(make_pool_case, "AveragePool", 19, count_include_pad=1),
        "Pool",
    ),
}
