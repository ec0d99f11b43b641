"""The ops that onnxruntime's optimizers write, against onnxruntime's own kernels."""

from functools import partial

import numpy as np
import pytest

from onnxopt.rewrites.regions.conversion import form_and_report_regions
from tests.support.builder import Case
from tests.support.contrib import HEAD_SIZE, HEADS, HIDDEN, ContribBuilder, assert_kept
from tests.support.running import (
    assert_close,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)
from tests.support.size_variants import iter_accepted_feeds

LOWEST = float(np.finfo(np.float32).min)
SIZES = [{"batch": b, "length": n, "keys": n + 2} for b, n in [(1, 1), (3, 7), (2, 5), (2, 1)]]


def add_mask(b, shapes, low=-1, high=3):
    """`shapes` gives its shape for each batch size and length."""
    rng = np.random.default_rng(0)
    values = [rng.integers(low, high, shapes(s["batch"], s["length"]), np.int32) for s in SIZES]
    return b.input_with_values([f"mask_{axis}" for axis in range(values[0].ndim)], *values)


MASKS = {
    "none": lambda b: "",
    "ends": lambda b: add_mask(b, lambda batch, _: [batch], 0, 9),
    "ends and starts": lambda b: add_mask(b, lambda batch, _: [2 * batch], 0, 7),
    "ends and offsets": lambda b: add_mask(b, lambda batch, _: [3 * batch + 2], 0, 7),
    "keys": lambda b: add_mask(b, lambda batch, length: [batch, length]),
    "one column": lambda b: add_mask(b, lambda batch, _: [batch, 1], high=1),
    "one element": lambda b: add_mask(b, lambda *_: [1, 1], high=1),
    "full": lambda b: add_mask(b, lambda batch, length: [batch, length, length]),
    "rank 4": lambda b: add_mask(b, lambda batch, length: [batch, 1, length, length]),
}


def make_attention_case(mask="none", has_score_bias=False, outputs=(0,), opset=17, **attrs):
    b = ContribBuilder(opset, sizes=SIZES)
    width = sum(attrs.get("qkv_hidden_sizes", [3 * HIDDEN]))
    inputs = [b.input("batch", "length", 24), b.weight(24, width), b.param(width), MASKS[mask](b)]
    inputs += ["", b.input(1, HEADS, "length", "length")] if has_score_bias else []
    results = b.contrib_outputs("Attention", outputs, *inputs, num_heads=HEADS, **attrs)
    return b.build_with_ranks(dict(zip(results, (3, 5), strict=False)))


@pytest.mark.parametrize("mask", [name for name in MASKS if name != "rank 4"])
@pytest.mark.parametrize("fill", [-2.0, LOWEST])
def test_attention_mask_forms(mask, fill):
    result = rewrite_and_verify(make_attention_case(mask, mask_filter_value=fill))
    assert list_fused_ops(result) == ["Linear", "Attention"]


@pytest.mark.parametrize(
    "options",
    [
        {"unidirectional": 1, "scale": 0.5},
        {"unidirectional": 1, "mask": "keys", "mask_filter_value": -2.0},
        {"unidirectional": 1, "mask": "ends and starts", "mask_filter_value": LOWEST},
        {"unidirectional": 1, "mask": "full", "mask_filter_value": LOWEST},
        {"has_score_bias": True, "mask": "ends", "mask_filter_value": -3.0, "opset": 11},
        {"qkv_hidden_sizes": [32] * 3, "scale": 0.0},
    ],
    ids=str,
)
def test_attention_variants(options):
    result = rewrite_and_verify(make_attention_case(**options))
    assert list_fused_ops(result) == ["Linear", "Attention"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": "rank 4"}, "has rank 4"),
        ({"outputs": [0, 1]}, "present is used"),
        ({"do_rotary": 1}, "do_rotary=1"),
        ({"qkv_hidden_sizes": [32, 32, 64]}, "are not equal"),
        ({"qkv_hidden_sizes": [48] * 3}, "head_size=12"),
        ({"unidirectional": 1, "mask": "full"}, "mask_filter_value=-10000"),
    ],
)
def test_unsupported_attention_is_kept(options, reason):
    assert_kept(make_attention_case(**options), "Attention", reason)


def make_multi_head_case(keys="length", is_split=False, mask="none", value_width=HIDDEN, **attrs):
    b = ContribBuilder(17, sizes=SIZES)
    x = b.input("batch", "length", 24)
    memory = x if keys == "length" else b.input("batch", keys, 24)
    sources = (x, HIDDEN), (memory, HIDDEN), (memory, value_width)
    qkv = [b.op("MatMul", source, b.weight(24, width)) for source, width in sources]
    if is_split:
        qkv[1:] = (b.input("batch", HEADS, keys, HEAD_SIZE) for _ in range(2))
    inputs = *qkv, b.param(2 * HIDDEN + value_width), MASKS[mask](b)
    return b.build_with_ranks(
        {b.contrib("MultiHeadAttention", *inputs, num_heads=HEADS, **attrs): 3}
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "keys", "mask_filter_value": -2.0},
        {"mask": "full", "mask_filter_value": LOWEST},
        {"unidirectional": 1, "scale": 0.3},
        {"keys": "keys", "mask": "ends", "mask_filter_value": LOWEST},
        {"keys": "keys", "is_split": True},
    ],
    ids=str,
)
def test_multi_head_attention_variants(options):
    result = rewrite_and_verify(make_multi_head_case(**options))
    assert list_fused_ops(result)[-1] == "Attention"
    assert "add.column" in list_epilogues(result)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"value_width": 32}, "another head size"),
        ({"keys": "keys", "unidirectional": 1}, "may not match the queries"),
    ],
)
def test_unsupported_multi_head_attention_is_kept(options, reason):
    assert_kept(make_multi_head_case(**options), "MultiHeadAttention", reason)


def add_embed_layer_norm(b, outputs, has_segments=True, position_shape=None):
    def add_ids(high, shape=("batch", "length")):
        return b.integers(shape, high, np.int32)

    ids = [add_ids(30), add_ids(2) if has_segments else ""]
    tables = [b.param(30, HIDDEN), b.param(9, HIDDEN), b.param(2, HIDDEN) if has_segments else ""]
    inputs = [*ids, *tables, *b.norm_params(HIDDEN), add_ids(3)]
    inputs += [add_ids(9, position_shape)] if position_shape else []
    return b.contrib_outputs("EmbedLayerNormalization", outputs, *inputs, epsilon=0.1)


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({}, ["lookup", "position", "lookup"]),
        ({"has_segments": False, "position_shape": (1, "length")}, ["lookup"] * 2),
        ({"position_shape": ("batch", "length")}, ["lookup"] * 3),
    ],
)
def test_embed_layer_norm_becomes_one_norm(options, terms):
    b = ContribBuilder(12, sizes=SIZES)
    normalized, lengths, total = add_embed_layer_norm(b, [0, 1, 2], **options)
    case = b.build_with_ranks({normalized: 3, b.op("Cast", lengths, to=1): 1, total: 3})
    (spec,) = list_specs(rewrite_and_verify(case).model)
    assert [term.kind for term in spec.terms] == terms


def test_optimized_encoder_fuses_and_packs_as_plain_export():
    b = ContribBuilder(14, sizes=SIZES)
    x, lengths = add_embed_layer_norm(b, [0, 1])

    def add_skip_norm(value, width, skip):
        inputs = b.op("MatMul", value, b.weight(width, HIDDEN)), skip, *b.norm_params(HIDDEN)
        return b.contrib("SkipLayerNormalization", *inputs, b.param(HIDDEN))

    for gelu in "BiasGelu", "FastGelu":
        inputs = x, b.weight(HIDDEN, 3 * HIDDEN), b.param(3 * HIDDEN), lengths
        context = b.contrib("Attention", *inputs, num_heads=HEADS, mask_filter_value=LOWEST)
        x = add_skip_norm(context, HIDDEN, x)
        x = add_skip_norm(
            b.contrib(gelu, b.op("MatMul", x, b.weight(HIDDEN, 96)), b.param(96)), 96, x
        )
    case = b.build_with_ranks({b.op("Gather", x, b.const(0, np.int64), axis=1): 2})
    result = rewrite_and_verify(case)
    assert {"add.column,gelu", "add.column,gelu_tanh", "add.column,add.tensor"} < {
        *list_epilogues(result)
    }
    grouped, (report,) = form_and_report_regions(result.model, ())
    assert report.packing_mask
    sessions = open_session(grouped, library=True), open_session(case.model)
    for feed in case.feeds:
        assert_close(*(session.run(None, feed)[0] for session in sessions))


@pytest.mark.parametrize("op_type", ["Gelu", "FastGelu", "QuickGelu"])
def test_shapes_are_known_after_activation(op_type):
    b = ContribBuilder(17, sizes=SIZES)
    x = b.input("batch", "length", 24)
    hidden = b.op("MatMul", b.contrib(op_type, b.linear(x, 24, 8)), b.weight(8, 24))
    case = b.build_with_ranks({b.contrib("SkipLayerNormalization", hidden, x, b.param(24)): 3})
    assert not list_standard_ops(rewrite_and_verify(case))


def test_bias_gelu_without_gemm_is_kept():
    b = ContribBuilder(17, sizes=SIZES)
    x = b.contrib("BiasGelu", b.input("batch", 24), b.param(24))
    result = assert_kept(b.build_with_ranks({b.linear(x, 24, 8): 2}), "BiasGelu", "would not fuse")
    assert list_fused_ops(result) == ["Linear"]


def test_fused_matmuls_become_linear_and_attention():
    b = ContribBuilder(17, sizes=SIZES)
    x = b.input("batch", "length", 24)
    projections = (
        b.contrib("FusedMatMul", x, b.weight(HIDDEN, 24), alpha=0.7, transB=1) for _ in range(3)
    )
    query, key, value = (b.heads(tensor, HEADS, HEAD_SIZE) for tensor in projections)
    scores = b.contrib("FusedMatMul", query, key, alpha=0.3, transB=1)
    context = b.contrib("FusedMatMul", b.op("Softmax", scores, axis=-1), value)
    result = rewrite_and_verify(b.build_with_ranks({b.merge_heads(context, HIDDEN): 3}))
    assert (list_fused_ops(result)[-1], list_standard_ops(result)) == ("Attention", [])


@pytest.mark.parametrize(
    ("attrs", "reason"), [({"transA": 1}, "would not fuse"), ({"transBatchA": 1}, "transBatchA=1")]
)
def test_fused_matmul_that_would_need_transpose_is_kept(attrs, reason):
    b = ContribBuilder(17)
    x = b.contrib("FusedMatMul", b.input(8, 8, 8), b.weight(8, 8), **attrs)
    assert_kept(b.build_with_ranks({x: 3}), "FusedMatMul", reason)


def make_fused_gemm_case(**attrs):
    b = ContribBuilder(17, sizes=SIZES)
    inputs = b.input("batch", 24), b.weight(8, 24), b.param(8)
    return b.build_with_ranks({b.contrib("FusedGemm", *inputs, transB=1, beta=0.5, **attrs): 2})


def test_fused_gemm_keeps_activation_parameters():
    case = make_fused_gemm_case(activation="HardSigmoid", activation_alpha=0.4, activation_beta=0.1)
    assert list_epilogues(rewrite_and_verify(case)) == ["add.column,hard_sigmoid"]
    assert_kept(make_fused_gemm_case(activation="Softplus"), "FusedGemm", "activation=Softplus")


@pytest.mark.parametrize(
    ("attrs", "has_addend", "epilogue"),
    [
        ({"activation": "Relu"}, True, "add.column,add.tensor,relu"),
        ({"activation": "Clip", "activation_params": [-0.5, 0.25]}, False, "add.column,clip"),
        ({"activation": "LeakyRelu", "activation_params": [0.3]}, False, "add.column,leaky_relu"),
        ({}, True, "add.column,add.tensor"),
    ],
)
def test_fused_conv_variants(attrs, has_addend, epilogue):
    b = ContribBuilder(17, sizes=SIZES)
    x = b.conv(b.input("batch", 32, "length", 6), 32, 32)
    inputs = [x, b.weight(32, 32, 3, 3, fan_in=288), b.param(32), *[x] * has_addend]
    case = b.build_with_ranks({b.contrib("FusedConv", *inputs, pads=[1] * 4, **attrs): 4})
    assert epilogue in list_epilogues(rewrite_and_verify(case))


@pytest.mark.parametrize(
    "make_case",
    [
        partial(make_attention_case, "ends", mask_filter_value=-2.0),
        partial(make_attention_case, "keys", mask_filter_value=-2.0),
        partial(make_multi_head_case, "keys", mask="ends", mask_filter_value=-2.0),
    ],
    ids=["mask index", "key mask", "cross-attention"],
)
def test_attention_keeps_outputs_at_drawn_sizes(make_case):
    model = make_case().model
    feeds = [feed for feed, _ in iter_accepted_feeds(model, 400)]
    assert len(feeds) >= 15
    assert "Attention" in list_fused_ops(rewrite_and_verify(Case(model, feeds)))
