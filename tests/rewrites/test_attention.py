"""Pattern variants of attention fuse and keep their exact behavior; lookalikes do not fuse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from onnxopt.custom_ops.schema import Attention
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.attention_graphs import HEAD_SIZE, HEADS, AttentionBuilder
from tests.support.builder import Builder
from tests.support.running import (
    TOLERANCES,
    assert_close,
    join_reasons,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)

LOWEST = float(np.finfo(np.float32).min)


def get_attention_spec(result):
    (spec,) = (spec for spec in list_specs(result.model) if isinstance(spec, Attention))
    return spec


def add_inverted_fill_mask(b):
    inverted = b.op("Sub", 1.0, b.op("Cast", b.unsqueeze(b.mask, 1, 2), to=TensorProto.FLOAT))
    filled = b.op("Where", b.op("Cast", inverted, to=TensorProto.BOOL), LOWEST, inverted)
    return b.op("Add", b.scores(), filled)


def add_trilu_mask(b):
    side = b.unsqueeze(b.length(), 0)
    square = b.op("Expand", b.const(-np.inf), b.op("Concat", side, side, axis=0))
    return b.op("Add", b.scores(), b.op("Trilu", square, b.const(1, np.int64)))


def add_table_and_weighted_masks(b):
    causal = b.op("Where", b.sliced_table(np.tri(8, dtype=bool)), b.scores(), LOWEST)
    return b.op("Add", causal, b.weighted_mask(LOWEST))


def add_position_bias(b):
    slopes = b.param(1, HEADS, 1, 1)
    return b.op("Mul", b.op("Cast", b.positions(), to=TensorProto.FLOAT), slopes)


# The scores, then the mask kind, causality and bias of the fused node.
MASK_VARIANTS = {
    "none": (lambda b: b.scores(), "none", "none", False),
    "always true": (
        lambda b: b.masked_scores(b.op("GreaterOrEqual", b.positions(), b.ints(0))),
        "none",
        "none",
        False,
    ),
    "lowest": (lambda b: b.masked_scores(b.padding_mask()), "keys", "none", False),
    "minus infinity": (lambda b: b.masked_scores(b.padding_mask(), -np.inf), "keys", "none", False),
    "a mild fill": (lambda b: b.masked_scores(b.padding_mask(), -3.0), "keys", "none", False),
    "weights": (
        lambda b: b.op("Add", b.weighted_mask(-5.0), b.scores()),
        "key_weights",
        "none",
        False,
    ),
    "masked_fill": (
        lambda b: b.op("Where", b.op("Not", b.padding_mask()), -1e4, b.scores()),
        "keys",
        "none",
        False,
    ),
    "nonzero means masked": (
        lambda b: b.op("Where", b.padding_mask(), LOWEST, b.scores()),
        "keys",
        "none",
        False,
    ),
    "inverted, then filled": (add_inverted_fill_mask, "keys", "none", False),
    "causal": (lambda b: b.masked_scores(b.causal_mask()), "none", "start", False),
    "causal by Trilu": (add_trilu_mask, "none", "start", False),
    "causal and padding": (
        lambda b: b.masked_scores(b.op("And", b.causal_mask(), b.padding_mask())),
        "keys",
        "start",
        False,
    ),
    "causal table, then weights": (add_table_and_weighted_masks, "key_weights", "start", False),
    "bias and padding": (
        lambda b: b.op(
            "Add",
            b.scores(),
            b.op("Add", add_position_bias(b), b.op("Where", b.padding_mask(), 0.0, LOWEST)),
        ),
        "keys",
        "none",
        True,
    ),
    "two fills": (
        lambda b: b.op(
            "Add",
            b.masked_scores(b.causal_mask(), -2.0),
            b.op("Where", b.padding_mask(), 0.0, -3.0),
        ),
        "none",
        "start",
        True,
    ),
    # Lookalikes of causality and padding, which must stay masks of their own.
    "strictly earlier keys": (
        lambda b: b.masked_scores(b.causal_mask("Less")),
        "full",
        "none",
        False,
    ),
    "later keys": (
        lambda b: b.masked_scores(b.causal_mask("GreaterOrEqual")),
        "full",
        "none",
        False,
    ),
    "causal or padding": (
        lambda b: b.masked_scores(b.op("Or", b.causal_mask(), b.padding_mask())),
        "full",
        "none",
        False,
    ),
    "padded queries": (
        lambda b: b.masked_scores(b.op("Cast", b.unsqueeze(b.mask, 1, 3), to=TensorProto.BOOL)),
        "full",
        "none",
        False,
    ),
}


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("name", MASK_VARIANTS)
def test_attention_recovers_mask(name, guard):
    scores, *expected = MASK_VARIANTS[name]
    b = AttentionBuilder()
    spec = get_attention_spec(rewrite_and_verify(b.finish(scores(b), guard)))
    assert [spec.mask, spec.causal, spec.has_bias, spec.zeros_nan_rows] == [*expected, guard]


def add_band(b, first, last, is_table):
    """Where `first <= key - query <= last`."""
    if is_table:
        return b.sliced_table(np.tri(8, k=last, dtype=bool) & ~np.tri(8, k=first - 1, dtype=bool))
    offsets = b.op("Sub", b.positions(), b.unsqueeze(b.positions(), 1))
    if first == -last:
        return b.op("LessOrEqual", b.op("Abs", offsets), b.ints(last))
    is_after = b.op("GreaterOrEqual", offsets, b.ints(first))
    return b.op("And", is_after, b.op("Less", offsets, b.ints(last + 1)))


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(
    ("first", "last", "causal", "window"),
    [
        *[(-2, 0, "start", 3), (0, 0, "start", 1), (-2, 2, "none", 3)],
        *[(-2, 1, "none", 0), (-3, -1, "none", 0), (0, 2, "none", 0), (1, 2, "none", 0)],
    ],
)
def test_attention_recovers_only_causal_and_symmetric_windows(
    first, last, causal, window, is_table
):
    b = AttentionBuilder()
    visible = b.op("And", add_band(b, first, last, is_table), b.padding_mask())
    spec = get_attention_spec(rewrite_and_verify(b.finish(b.masked_scores(visible))))
    assert (spec.causal, spec.sliding_window) == (causal, window)
    assert spec.mask == ("keys" if window else "full")


@pytest.mark.parametrize(("inner", "outer"), [(0.5, 2.0), (3.0, -0.7), (-1.0, 1.0)])
def test_attention_recovers_softcap(inner, outer):
    b = AttentionBuilder()
    capped = b.op("Mul", b.op("Tanh", b.op("Mul", b.scores(), inner)), outer)
    result = rewrite_and_verify(b.finish(b.op("Where", b.causal_mask(), capped, LOWEST)))
    assert get_attention_spec(result).softcap == np.float32(abs(outer))


@pytest.mark.parametrize("is_representable", [True, False])
def test_attention_and_next_linear_drop_upcasts(is_representable):
    b = AttentionBuilder(dtype=np.float16)
    scores, value = (b.op("Cast", x, to=TensorProto.FLOAT) for x in (b.scores(), b.project()))
    context = b.merge_heads(b.op("MatMul", b.op("Softmax", scores), value), 64)
    weight = b.random(64, 8).astype(np.float32) * (1 if is_representable else 1.0001)
    case = b.build_case(b.op("MatMul", context, b.const(weight, np.float32)))
    result = rewrite_and_verify(case, tolerance=TOLERANCES[np.dtype(np.float16)])
    assert not list_standard_ops(result) and get_attention_spec(result).output_type == "f16"
    assert list_specs(result.model)[-1].weight_type == ("f16" if is_representable else "f32")


@pytest.mark.parametrize("name", ["weights", "inverted, then filled", "lowest"])
@pytest.mark.parametrize("mask_type", [np.int64, np.int32, np.float32, np.uint8, np.bool_])
def test_attention_keeps_meaning_of_non_binary_mask_values(name, mask_type):
    b = AttentionBuilder(mask_type=mask_type, masks=[np.array([[2, 1, 0, 1.5, 1]])])
    assert (
        get_attention_spec(rewrite_and_verify(b.finish(MASK_VARIANTS[name][0](b)))).mask != "none"
    )


@pytest.mark.parametrize(("opset", "dtype"), [(11, np.float32), (13, np.float16), (24, np.float32)])
def test_attention_block_becomes_two_nodes(opset, dtype):
    b = AttentionBuilder(opset, dtype)
    result = rewrite_and_verify(b.finish(b.op("Add", b.scores(), b.weighted_mask(-4.0))))
    assert list_standard_ops(result) == []
    linear, attention = list_specs(result.model)
    assert (linear.out_features, attention.scale, attention.output_layout) == (192, 0.25, "merged")
    assert {attention.query_offset, attention.key_offset, attention.value_offset} == {0, 64, 128}


def test_attention_reads_packed_projection_in_place():
    b = AttentionBuilder()
    packed = b.op("Reshape", b.linear(b.x, 64, 192), b.ints(0, 0, 3, HEADS, HEAD_SIZE))
    stacked = b.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    q, k, v = (b.op("Gather", stacked, b.const(index, np.int64)) for index in (2, 0, 1))
    scores = b.op("MatMul", b.op("Mul", q, 0.3), b.op("Transpose", k, perm=[0, 1, 3, 2]))
    result = rewrite_and_verify(b.finish(scores, value=v))
    assert list_standard_ops(result) == []
    assert (get_attention_spec(result).query_offset, get_attention_spec(result).value_offset) == (
        128,
        64,
    )


def test_attention_does_not_read_interleaved_heads_in_place():
    b = AttentionBuilder()
    reshaped = b.op("Reshape", b.linear(b.x, 64, 64), b.ints(0, 0, HEAD_SIZE, HEADS))
    value = b.op("Transpose", reshaped, perm=[0, 3, 1, 2])
    assert (
        get_attention_spec(rewrite_and_verify(b.finish(b.scores(), value=value))).value_layout
        == "split"
    )


@pytest.mark.parametrize(("axis", "key_value_heads"), [(2, 2), (1, 4)])
def test_attention_distinguishes_grouped_heads_from_lookalike(axis, key_value_heads):
    b = AttentionBuilder()

    def repeat_heads():
        sizes = [1] * 5
        sizes[axis] = 2
        copies = b.op("Expand", b.unsqueeze(b.project(2), axis), b.ints(*sizes))
        return b.op("Reshape", copies, b.ints(0, HEADS, -1, HEAD_SIZE))

    scores = b.op("MatMul", b.project(), b.op("Transpose", repeat_heads(), perm=[0, 1, 3, 2]))
    result = rewrite_and_verify(b.finish(scores, value=repeat_heads()))
    assert get_attention_spec(result).key_value_heads == key_value_heads


def test_attention_fuses_heads_folded_into_batch():
    b = AttentionBuilder()
    batch, length = (b.op("Gather", b.op("Shape", b.x), b.ints(axis)) for axis in (0, 1))

    def reshape(x, *sizes):
        parts = (size if isinstance(size, str) else b.ints(size) for size in sizes)
        return b.op("Reshape", x, b.op("Concat", *parts, axis=0))

    q, k, v = (reshape(b.project(), -1, length, HEAD_SIZE) for _ in range(3))
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 2, 1]))
    masked = b.op("Add", reshape(scores, batch, HEADS, length, length), b.weighted_mask(LOWEST))
    context = b.op("MatMul", b.op("Softmax", reshape(masked, -1, length, length)), v)
    result = rewrite_and_verify(
        b.build_case(b.merge_heads(reshape(context, batch, HEADS, length, HEAD_SIZE), 64))
    )
    assert list_standard_ops(result) == []
    assert get_attention_spec(result).heads == HEADS


def test_attention_keeps_distinct_lengths_that_share_a_name():
    b = Builder(17, sizes=[{"B": 2, "S": 3, "T": 7}])
    x, memory = b.input("B", "S", 32), b.input("B", "T", 32)
    q, k, v = (
        b.heads(b.linear(t, 32, 32), 2, 16, keys=keys)
        for t, keys in ((x, 0), (memory, 1), (memory, 0))
    )
    context = b.op("MatMul", b.op("Softmax", b.op("MatMul", q, k)), v)
    case = b.build_case(b.merge_heads(context, 32), b.op("Shape", v))
    expected = open_session(case.model).run(None, case.feeds[0])
    case.model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "S"
    result = rewrite_model(case.model)
    assert get_attention_spec(result).heads == 2
    actual = open_session(result.model, library=True).run(None, case.feeds[0])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_attention_fuses_with_key_value_cache():
    b = Builder(17, sizes=[{"S": 3, "P": 0}, {"S": 1, "P": 6}, {"S": 4, "P": 2}])
    q, pasts = b.input(2, 2, "S", 16), [b.input(2, 2, "P", 16) for _ in range(2)]
    k, v = (b.op("Concat", past, b.linear(q, 16, 16), axis=2) for past in pasts)
    zero, one, two = (b.const(n, np.int64) for n in range(3))
    past, total = (b.op("Gather", b.op("Shape", t), two) for t in (pasts[0], k))
    queries = b.op("Unsqueeze", b.op("Range", past, total, one), b.ints(1))
    later = b.op("Greater", b.op("Range", zero, total, one), queries)
    scores = b.op(
        "Where", later, -np.inf, b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2]))
    )
    result = rewrite_and_verify(b.build_case(b.op("MatMul", b.op("Softmax", scores), v), k, v))
    assert list_standard_ops(result) == []
    assert get_attention_spec(result).causal == "end"


@pytest.mark.parametrize(
    ("scores", "options", "reason"),
    [
        (lambda b: b.scores(), {"axis": 2}, "not over the keys"),
        (
            lambda b: b.op("Mul", b.masked_scores(b.padding_mask(), -3.0), 2.0),
            {},
            "scales the mask",
        ),
        (
            lambda b: b.op("Where", b.padding_mask(), b.scores(), b.param(HEADS, 1, 1)),
            {},
            "one constant number",
        ),
        (
            lambda b: b.op(
                "Add", b.op("Where", b.padding_mask(), b.scores(), -2.0), add_position_bias(b)
            ),
            {},
            "added after",
        ),
        (lambda b: b.op("Tanh", b.masked_scores(b.padding_mask())), {}, "masked or capped already"),
        (lambda b: b.op("Tanh", b.op("Tanh", b.scores())), {}, "masked or capped already"),
        (lambda b: b.op("Sigmoid", b.scores()), {}, ""),
    ],
)
def test_attention_rejects_lookalikes(scores, options, reason):
    b = AttentionBuilder()
    result = rewrite_and_verify(b.finish(scores(b), **options))
    assert "Softmax" in list_standard_ops(result)
    assert reason in join_reasons(result)


def test_attention_rejects_weights_that_are_an_output():
    b = AttentionBuilder()
    weights = b.op("Softmax", b.scores())
    result = rewrite_and_verify(b.build_case(b.op("MatMul", weights, b.project()), weights))
    assert f"'{weights}' is also read by the caller" in join_reasons(result)


@pytest.mark.parametrize("size", [12, 264])
def test_attention_rejects_unsupported_head_size(size):
    b = Builder(17)
    q, k, v = b.input(1, 2, 5, size, std=0.3), b.input(1, 2, size, 5), b.input(1, 2, 5, size)
    result = rewrite_and_verify(
        b.build_case(b.op("MatMul", b.op("Softmax", b.op("MatMul", q, k)), v))
    )
    assert "head_size=" in join_reasons(result)


@settings(max_examples=40)
@given(st.data())
def test_attention_op_fuses(data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    b = Builder(choose(23, 24))
    groups, merged, past, queries = (
        choose(4, 2, 1),
        choose(False, True),
        choose(0, 0, 3),
        choose(1, 5),
    )
    new_keys = queries if past else choose(queries, 7)
    attributes = {"is_causal": choose(0, 1), **choose({}, {"scale": 0.1})}
    if merged:
        attributes |= {"q_num_heads": 4, "kv_num_heads": groups}
    sizes = (4, queries), (groups, new_keys), (groups, new_keys)
    inputs = [b.input(*((2, n, h * 16) if merged else (2, h, n, 16))) for h, n in sizes]
    values = b.random(*choose((), (2, 1), (1, 4)), queries, past + new_keys)
    values[..., 0] = 1
    mask = choose(None, values, values > 0)
    inputs.append("" if mask is None else b.input_with_values(mask.shape, mask))
    inputs += [b.input(2, groups, past, 16) for _ in range(2 * bool(past))]
    outputs = b.multi_output_op("Attention", 3 if past else 1, *inputs, **attributes)
    result = rewrite_and_verify(b.build_case(*outputs))
    assert get_attention_spec(result).key_value_heads == groups
    assert "Attention" not in list_standard_ops(result)


def test_attention_op_fuses_with_empty_masks():
    b = AttentionBuilder(23)
    visible = b.op("And", b.padding_mask(), b.causal_mask())
    context = b.op("Attention", b.project(), b.project(), b.project(), visible)
    assert list_standard_ops(rewrite_and_verify(b.build_case(b.merge_heads(context, 64)))) == []


@pytest.mark.parametrize("softcap", [2.0, -2.0])
def test_attention_op_caps_scores_before_its_mask(softcap):
    b = AttentionBuilder(23)
    mask = b.op("Add", add_position_bias(b), b.op("Where", b.causal_mask(), 0.0, -3.0))
    context = b.op("Attention", b.project(), b.project(), b.project(), mask, softcap=softcap)
    assert get_attention_spec(rewrite_and_verify(b.build_case(context))).softcap == max(softcap, 0)


def list_score_ops(b):
    padding = b.op("Cast", b.unsqueeze(b.mask, 1, 2), to=TensorProto.BOOL)
    conditions = padding, b.causal_mask(), b.causal_mask("Less")
    return [
        *(
            lambda s, c=c, f=f: b.op("Where", c, s, f)
            for c in conditions
            for f in (LOWEST, -np.inf, -2.0)
        ),
        *(
            lambda s, c=c, f=f: b.op("Add", s, b.op("Where", c, 0.0, f))
            for c in conditions
            for f in (LOWEST, -2.0)
        ),
        lambda s: b.op("Add", s, b.weighted_mask(LOWEST)),
        lambda s: b.op("Sub", s, b.weighted_mask(3.0)),
        lambda s: b.op("Add", s, add_position_bias(b)),
        lambda s: b.op("Max", s, LOWEST),
    ]


@settings(max_examples=150)
@given(st.data())
def test_attention_keeps_meaning_of_masks_in_any_order(data):
    b = AttentionBuilder()
    score_ops, scores = list_score_ops(b), b.scores()
    for index in data.draw(st.lists(st.integers(0, len(score_ops) - 1), min_size=2, max_size=3)):
        scores = score_ops[index](scores)
    result = rewrite_and_verify(b.finish(scores, guard=data.draw(st.booleans())))
    assert "Softmax" not in list_standard_ops(result) or "attention" in {
        m.rule for m in result.near_misses
    }


def test_attention_rejects_second_replacing_fill():
    b = AttentionBuilder()
    scores = b.op(
        "Where", b.causal_mask(), b.op("Add", b.scores(), b.weighted_mask(LOWEST)), LOWEST
    )
    assert "masked more than once" in join_reasons(rewrite_and_verify(b.finish(scores)))


def test_attention_merges_summed_masks_with_floor():
    b = AttentionBuilder()
    mask = b.op(
        "Add",
        *(b.op("Where", visible, 0.0, LOWEST) for visible in (b.causal_mask(), b.padding_mask())),
    )
    result = rewrite_and_verify(b.finish(b.op("Max", b.op("Add", b.scores(), mask), LOWEST)))
    assert (get_attention_spec(result).causal, list_standard_ops(result)) == ("start", [])


@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_fuses_from_einsum(has_mask):
    b = AttentionBuilder()
    q, k, v = (
        b.op("Reshape", b.linear(b.x, 64, 64), b.ints(0, 0, HEADS, HEAD_SIZE)) for _ in range(3)
    )
    scores = b.op("Einsum", k, b.op("Mul", q, 0.25), equation="aecd,abcd->acbe")
    weights = b.op("Softmax", b.op("Sub", scores, b.weighted_mask(3.0)) if has_mask else scores)
    context = b.op("Einsum", weights, v, equation="acbe,aecd->abcd")
    result = rewrite_and_verify(b.build_case(b.op("Reshape", context, b.ints(0, 0, 64))))
    assert get_attention_spec(result).mask == ("key_weights" if has_mask else "none")
    # Einsum broadcasts one value to the mask's width, which takes an Expand.
    assert "Expand" in list_standard_ops(result) if has_mask else not list_standard_ops(result)


@pytest.mark.parametrize(
    "equation", ["abd,abd->abd", "abd,acd->bc", "abd,ace->abc", "aab,abc->abc"]
)
def test_einsum_rule_rejects_other_equations(equation):
    b = Builder(17)
    y = b.op("Einsum", b.input(4, 4, 4), b.input(4, 4, 4), equation=equation)
    assert list_standard_ops(rewrite_and_verify(b.build_case(b.op("Relu", y)))) == [
        "Einsum",
        "Relu",
    ]


def test_attention_distinguishes_bias_matmul_from_scores():
    b = Builder(17)
    q, k, v = b.input(2, 2, 5, 8), b.input(2, 2, 8, 5), b.input(2, 2, 5, 8)
    scores = b.op("Add", b.op("MatMul", q, b.input(2, 2, 8, 1)), b.op("MatMul", q, k))
    assert get_attention_spec(
        rewrite_and_verify(b.build_case(b.op("MatMul", b.op("Softmax", scores), v)))
    ).has_bias


def test_attention_broadcasts_any_batch_of_one():
    b = Builder(
        17, sizes=[dict(zip("QKM", sizes, strict=True)) for sizes in np.eye(3, dtype=int) * 2 + 1]
    )
    q, k, v = b.input("Q", 2, 5, 8), b.input("K", 2, 8, 5), b.input("K", 2, 5, 8)
    scores = b.op("Add", b.op("MatMul", q, k), b.input("M", 1, 1, 5))
    assert get_attention_spec(
        rewrite_and_verify(b.build_case(b.op("MatMul", b.op("Softmax", scores), v)))
    ).has_bias


def test_attention_op_handles_rows_of_lowest_float():
    b = AttentionBuilder(23)
    mask = b.op("Add", b.weighted_mask(LOWEST), b.op("Where", b.causal_mask(), 0.0, 0.0))
    context = b.op("Attention", b.project(), b.project(), b.project(), mask, is_causal=1)
    assert get_attention_spec(rewrite_and_verify(b.build_case(context))).causal == "start"


def test_attention_rejects_scores_that_are_their_own_bias():
    b = AttentionBuilder()
    matmul = b.op("MatMul", b.project(), b.project(keys=True))
    result = rewrite_and_verify(b.finish(b.op("Add", b.op("Mul", matmul, 0.25), matmul)))
    assert "both inside the pattern and an operand" in join_reasons(result)


def test_attention_absorbs_reshape_to_query_batch_and_length():
    b = AttentionBuilder()
    weights = b.op("Softmax", b.op("Add", b.scores(), b.weighted_mask(-1e4)))
    heads = b.op("Transpose", b.op("MatMul", weights, b.project()), perm=[0, 2, 1, 3])
    result = rewrite_and_verify(b.build_case(b.op("Reshape", heads, b.op("Shape", b.x))))
    assert list_standard_ops(result) == []
