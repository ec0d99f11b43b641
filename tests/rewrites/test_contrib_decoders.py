"""The ops of onnxruntime-genai's files, against onnxruntime's own kernels."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.qk_norms import decompose_qk_norms
from tests.support.checking import get_checked_feeds
from tests.support.contrib import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KEY_VALUE_HEADS,
    POSITIONS,
    VOCABULARY_SIZE,
    ContribBuilder,
    DecoderBuilder,
    assert_kept,
    make_decoder_case,
)
from tests.support.running import (
    assert_close,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)

SIZES = [{"batch": 1, "length": 1}, {"batch": 3, "length": 5}]
LENGTH_OPS = ["ReduceSum", "Sub", "Cast"]


@pytest.mark.parametrize("opset", [11, 21])
def test_decoder_has_five_nodes_a_layer(opset):
    result = rewrite_and_verify(make_decoder_case(opset))
    layer = ["Linear", "CachedAttention", "Linear", "Linear", "Linear"]
    assert list_fused_ops(result) == ["Embedding", *layer, *layer, "Linear"]
    assert list_epilogues(result).count("add.tensor") == 4
    assert list_standard_ops(result) == LENGTH_OPS


@pytest.mark.parametrize(
    ("dtype", "has_norm_inputs"), [(np.float32, False), (np.float16, False), (np.float16, True)]
)
def test_decoder_passes_check_on_generated_inputs(dtype, has_norm_inputs):
    model = make_decoder_case(dtype=dtype, has_norm_inputs=has_norm_inputs).model
    result = onnxopt.check(model, rewrite_model(model).model, device="cpu", threads=1)
    assert result.passed
    assert not result.skipped_samples


def test_generated_inputs_cover_prefill_decode_and_padding():
    model = make_decoder_case().model
    ids = model.graph.input[1].name
    feeds = get_checked_feeds(model)
    sizes = [(*feed[ids].shape, feed["attention_mask"].shape[1]) for feed in feeds]
    assert {(1, 7, 7), (2, 1, 6), (3, 11, 11), (1, 259, 280)} <= set(sizes)
    assert not feeds[sizes.index((2, 1, 6))]["attention_mask"].all()
    assert max(feed[ids].max() for feed in feeds) == VOCABULARY_SIZE - 1


def make_gqa_case(*inputs, is_packed=True, head_size=HEAD_SIZE, rotary_size=0, **attrs):
    b = DecoderBuilder()
    qkv = b.project_qkv(b.input("batch", "length", HIDDEN), is_packed, head_size)
    tables = b.rotary_tables(rotary_size) if rotary_size else ["", ""]
    attrs.setdefault("do_rotary", int(bool(rotary_size)))
    optional_inputs = [*tables, *(name and name(b) for name in inputs)]
    return b.build_decoder_case(b.gqa(qkv, *optional_inputs, head_size=head_size, **attrs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_packed": False, "head_size": 24, "scale": 0.0},
        {"rotary_size": 16, "do_rotary": 0, "scale": 0.4},
        {"rotary_size": 16, "is_packed": False, "rotary_interleaved": 1},
        {"rotary_size": 16, "head_size": 48},
        {"rotary_size": 16, "head_size": 32, "rotary_interleaved": 1},
        {"softcap": 1.5, "local_window_size": 3, "smooth_softmax": -1},
    ],
    ids=str,
)
def test_group_query_attention_variants(options):
    result = rewrite_and_verify(make_gqa_case(**options))
    assert list_fused_ops(result) == ["Linear", "CachedAttention"]
    assert list_standard_ops(result) == LENGTH_OPS


@pytest.mark.parametrize("window", [1, 3])
def test_sliding_window(monkeypatch, window):
    case = make_gqa_case(rotary_size=16, local_window_size=window)
    assert onnxopt.check(case.model, rewrite_model(case.model).model, device="cpu").passed
    # onnxruntime's float32 flash kernel differs from its others at a prompt's padded positions.
    monkeypatch.setenv("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
    assert list_specs(rewrite_and_verify(case).model)[-1].sliding_window == window


@pytest.mark.parametrize("long_rotary_size", [16, 32])
def test_if_may_select_rotary_tables_of_one_width(long_rotary_size):
    b = DecoderBuilder()
    lengths = b.lengths()

    def make_branch(row_count, rotary_size):
        shape = row_count, rotary_size // 2
        tables = (numpy_helper.from_array(b.random(*shape)) for _ in range(2))
        return b.subgraph(lambda: [b.value_info(b.op("Constant", value=t), shape) for t in tables])

    is_long = b.op("Greater", lengths[1], b.const(8, np.int32))
    branches = {"then_branch": make_branch(40, long_rotary_size), "else_branch": make_branch(8, 16)}
    tables = b.multi_output_op("If", 2, is_long, **branches)
    qkv = b.project_qkv(b.input("batch", "length", HIDDEN), head_size=32)
    context = b.gqa(qkv, *tables, lengths=lengths, head_size=32, do_rotary=1)
    result = rewrite_and_verify(b.build_decoder_case(context))
    assert ("CachedAttention" in list_fused_ops(result)) == (long_rotary_size == 16)


def test_total_length_may_be_an_input_and_past_a_larger_buffer():
    steps = [{"length": 1, "past": 9, "lengths": [6, 4]}, {"length": 3, "past": 8, "lengths": [3]}]
    b = DecoderBuilder(steps=steps)
    total = b.input_with_values([], np.array(6, np.int32), np.array(3, np.int32))
    qkv = b.project_qkv(b.input("batch", "length", HIDDEN))
    context = b.gqa(qkv, *b.rotary_tables(), lengths=[b.lengths()[0], total], do_rotary=1)
    result = rewrite_and_verify(b.build_decoder_case(context))
    assert "CachedAttention" in list_fused_ops(result)
    assert "ConstantOfShape" in list_standard_ops(result)


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        ([lambda b: b.integers(["batch", "length"], 9)], {}, "position_ids"),
        (["", lambda b: b.input(1, 1, "length", "total")], {}, "attention_bias"),
        (["", "", lambda b: b.param(HEADS)], {}, "head_sink"),
        ([], {"smooth_softmax": 1}, "smooth_softmax=1"),
        ([], {"causal": 0}, "causal=0"),
        ([], {"sliding_window_cache": 1, "local_window_size": 4}, "sliding_window_cache=1"),
        ([], {"local_window_size": 0}, "local_window_size=0"),
        ([], {"head_size": 264}, "head_size=264"),
        ([*[""] * 5, *[lambda b: b.scale(HEAD_SIZE)] * 2], {}, "needs a rotary_size"),
    ],
)
def test_unsupported_group_query_attention_is_kept(inputs, options, reason):
    assert_kept(make_gqa_case(*inputs, **options), "GroupQueryAttention", reason)


def test_keys_of_another_length_are_kept():
    b = DecoderBuilder()
    keys = b.input("batch", "past", KEY_VALUE_HEADS * HEAD_SIZE)
    case = b.build_decoder_case(b.gqa([b.input("batch", "length", HIDDEN), keys, keys]))
    assert_kept(case, "GroupQueryAttention", "another length")


@pytest.mark.parametrize(
    ("key_epsilon", "norm_size", "has_norm"),
    [(0.1, HEAD_SIZE, True), (0.2, HEAD_SIZE, False), (0.1, 2 * HEAD_SIZE, False)],
)
def test_head_norms_before_group_query_attention(key_epsilon, norm_size, has_norm):
    b = DecoderBuilder()
    qkv = b.project_qkv(b.input("batch", "length", HIDDEN), is_packed=False)
    for index, (heads, epsilon) in enumerate([(HEADS, 0.1), (KEY_VALUE_HEADS, key_epsilon)]):
        split = b.op("Reshape", qkv[index], b.ints(0, -1, norm_size))
        norm = b.op("SimplifiedLayerNormalization", split, b.scale(norm_size), epsilon=epsilon)
        qkv[index] = b.op("Reshape", norm, b.ints(0, -1, heads * HEAD_SIZE))
    result = rewrite_and_verify(b.build_decoder_case(b.gqa(qkv, *b.rotary_tables(), do_rotary=1)))
    assert list_specs(result.model)[-1].has_norm == has_norm
    assert ("Norm" in list_fused_ops(result)) != has_norm


def test_norm_inputs_match_separate_norms():
    case = make_decoder_case(has_norm_inputs=True)
    fused = rewrite_model(case.model)
    assert [s.has_norm for s in list_specs(fused.model) if hasattr(s, "has_norm")] == [True] * 2
    sessions = open_session(fused.model, library=True), open_session(decompose_qk_norms(case.model))
    for feed in case.feeds:
        for actual, expected in zip(*(s.run(None, feed) for s in sessions), strict=True):
            assert_close(actual, expected)


def make_skip_norm_case(make_skip=None, outputs=(0, 3), has_bias=False, make_scale=None):
    b = ContribBuilder(21, sizes=SIZES)
    x = b.input("batch", "length", 24)
    inputs = [b.op("MatMul", x, b.weight(24, 24)), make_skip(b) if make_skip else x]
    inputs += [make_scale(b) if make_scale else b.param(24), *[b.param(24)] * has_bias]
    results = b.contrib_outputs("SkipSimplifiedLayerNormalization", outputs, *inputs, epsilon=0.1)
    return b.build_with_ranks(dict.fromkeys(results, 3))


@pytest.mark.parametrize(
    ("options", "epilogue"),
    [
        ({}, "add.tensor"),
        ({"outputs": [0], "has_bias": True}, "add.column,add.tensor"),
        ({"make_skip": lambda b: b.input(1, "length", 24)}, "add.tensor"),
        ({"make_skip": lambda b: b.input("length", 24)}, "add.tensor"),
    ],
)
def test_skip_moves_into_epilogue(options, epilogue):
    result = rewrite_and_verify(make_skip_norm_case(**options))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["Linear", "Norm"], [])
    assert list_epilogues(result) == [epilogue]


@pytest.mark.parametrize(
    ("options", "skip", "reason"),
    [
        ({"make_skip": lambda b: b.input("batch", "length", 24)}, [], "another batch size"),
        ({"outputs": [0, 2]}, [], "inv_std_var is used"),
        ({"make_scale": lambda b: b.input(24)}, [], "would not fuse: its scale or bias"),
        ({}, ["norm"], "RMSNormalization would not fuse"),
        ({}, ["epilogue", "norm-terms", "pointwise"], "Add would not fuse"),
    ],
)
def test_skip_norm_is_kept_unless_all_parts_fuse(options, skip, reason):
    case = make_skip_norm_case(**options)
    result = assert_kept(case, "SkipSimplifiedLayerNormalization", reason, skip)
    assert list_standard_ops(result) == ["SkipSimplifiedLayerNormalization"]
    assert list_fused_ops(result) == ["Linear"]


def test_skip_norm_between_casts_fuses():
    b = ContribBuilder(21, sizes=SIZES)
    x = b.input("batch", "length", 24)
    inputs = x, b.op("Abs", x), b.param(24)
    normalized, total = b.contrib_outputs("SkipSimplifiedLayerNormalization", [0, 3], *inputs)
    rounded = b.op("Cast", b.op("Neg", b.op("Cast", normalized, to=10)), to=1)
    result = rewrite_and_verify(b.build_with_ranks({rounded: 3, total: 3}), tolerance=1e-3)
    assert list_fused_ops(result) == ["Pointwise", "Norm"]


def make_rotary_case(position_shape, table_width=8, is_split=False, opset=21, **attrs):
    b = ContribBuilder(opset, sizes=SIZES)
    x = b.op("MatMul", b.input("batch", "length", 8), b.weight(8, HIDDEN))
    inputs = [b.heads(x, HEADS, HEAD_SIZE) if is_split else x, b.integers(position_shape, 40)]
    inputs += [b.param(POSITIONS, table_width) for _ in range(2)]
    return b.build_with_ranks({b.contrib("RotaryEmbedding", *inputs, **attrs): 3 + is_split})


@pytest.mark.parametrize(
    ("position_shape", "options"),
    [
        (["batch", "length"], {}),
        (["batch", "length"], {"table_width": 16, "interleaved": 1}),
        (["batch", "length"], {"table_width": 4, "num_heads": HEADS, "rotary_embedding_dim": 8}),
        ([1], {"is_split": True, "scale": 2.0}),
        ([], {"opset": 11}),
    ],
)
def test_rotary_embedding_variants(position_shape, options):
    result = rewrite_and_verify(make_rotary_case(position_shape, **options))
    assert "Rotary" in list_fused_ops(result)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"is_packed_batching": 1}, "is_packed_batching=1"),
        ({"num_heads": HEADS, "rotary_embedding_dim": 8}, "is not [batch, length, 4]"),
    ],
)
def test_unsupported_rotary_embedding_is_kept(options, reason):
    result = assert_kept(make_rotary_case([1], **options), "RotaryEmbedding", reason)
    assert [node.domain for node in result.model.graph.node][-1] == "com.microsoft"
