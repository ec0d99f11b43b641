"""Attention's sizes, layouts, masks and block skipping, on every ISA."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.custom_ops.schema import (
    Causality,
    ElementType,
    HeadLayout,
    IndexType,
    MaskKind,
)
from tests.cpu.harness import assert_matches, make_attention_case, open_session, run
from tests.support.attention import LOWEST, PADDINGS

pytestmark = pytest.mark.usefixtures("isa")

PADDING_COUNT = len(PADDINGS)


def check_attention(case, *sizes, threads=1, **shapes):
    session = open_session(case, threads)
    for size in sizes:
        feed = case.make_feed(*size, **shapes)
        assert_matches(case, session, feed)


@pytest.mark.parametrize("dtype", ElementType)
def test_attention_head_sizes(dtype):
    for size in (*range(8, 129, 8), 200, 256):
        check_attention(make_attention_case(dtype, head_size=size), (1, 1, 21), (2, 9, 21))


def test_attention_lengths_at_tile_and_block_boundaries():
    queries = [1, 3, 8, 9, 23, 24, 25, 129, 256, 257]
    keys = [0, 1, 8, 9, 16, 17, 49, 255, 256, 257, 520]
    check_attention(
        make_attention_case(heads=1, head_size=8),
        *itertools.product([1], queries, keys),
        (0, 3, 3),
        (2, 0, 3),
    )


@pytest.mark.parametrize("dtype", ElementType)
def test_attention_short_sequences_with_partial_query_vectors(dtype):
    case = make_attention_case(dtype, head_size=24, mask=MaskKind.KEYS, fill=LOWEST)
    lengths = [*range(4, 36), 47, 49, 127, 128, 129, 200]
    check_attention(case, *[(PADDING_COUNT, length, length) for length in lengths])


def test_attention_layouts_with_offsets_and_grouped_query_heads():
    roles = ("query_layout", "key_layout", "value_layout", "output_layout")
    for layouts in itertools.product(HeadLayout, repeat=4):
        options = dict(zip(roles, layouts, strict=True), key_offset=8, value_offset=24)
        check_attention(
            make_attention_case(
                heads=6, group_size=3, causal=Causality.BOTTOM_RIGHT, fill=LOWEST, **options
            ),
            (2, 1, 19),
            (2, 50, 60),
        )


@pytest.mark.parametrize("causal", Causality)
@pytest.mark.parametrize("mask", MaskKind)
def test_attention_sliding_window_and_softcap(mask, causal):
    for window, fill, softcap in (1, LOWEST, 0.0), (20, -np.inf, 1.5), (300, -3.0, 0.0):
        case = make_attention_case(
            group_size=2,
            mask=mask,
            causal=causal,
            fill=fill,
            weight_fill=LOWEST,
            sliding_window=window,
            softcap=softcap,
        )
        sizes = (1, 700), (3, 400), (30, 9), (140, 330)
        check_attention(case, *[(PADDING_COUNT, *size) for size in sizes])


@pytest.mark.parametrize("zeros_nan_rows", [False, True])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -3.0])
def test_attention_splits_the_keys_of_few_queries(fill, zeros_nan_rows):
    for seed in range(PADDING_COUNT):
        case = make_attention_case(
            group_size=2, seed=seed, mask=MaskKind.KEYS, fill=fill, zeros_nan_rows=zeros_nan_rows
        )
        check_attention(case, (1, 1, 256), (2, 4, 1111), (1, 1, 7000), threads=2)


@pytest.mark.parametrize("causal", Causality)
@pytest.mark.parametrize("mask", MaskKind)
def test_attention_masks_and_fills(mask, causal):
    fills = [
        (LOWEST, False),
        (LOWEST, True),
        (-np.inf, False),
        (-1e4, True),
        (-3.0, False),
        (2.0, True),
    ]
    for seed, (fill, fill_replaces) in enumerate(fills):
        mask_type = list(IndexType)[seed % len(IndexType)]
        options = {"fill": fill, "fill_replaces": fill_replaces, "weight_fill": max(fill, LOWEST)}
        if fill == -1e4:
            options["weight_fill"] = LOWEST
        case = make_attention_case(
            heads=1,
            head_size=8,
            seed=seed,
            mask=mask,
            mask_type=mask_type,
            causal=causal,
            **options,
        )
        check_attention(
            case, (PADDING_COUNT, 1, 530), (PADDING_COUNT, 30, 270), (PADDING_COUNT, 70, 40)
        )


@pytest.mark.parametrize("fill", [-65504.0, -1e4])
def test_attention_finite_additive_fill_keeps_masked_scores_distinct(fill):
    case = make_attention_case(mask=MaskKind.KEYS, causal=Causality.TOP_LEFT, fill=fill)
    feed = case.make_feed(PADDING_COUNT, 60, 60)
    for name in "query", "key":  # integers, so that adding the fill does not round the scores
        feed[name] = np.round(feed[name])
    assert_matches(case, open_session(case), feed)


def test_attention_does_not_skip_keys_when_unmasked_scores_are_below_fill():
    case = make_attention_case(
        has_bias=True, causal=Causality.TOP_LEFT, fill=-1e4, fill_replaces=True
    )
    feed = case.make_feed(1, 300, 300)
    feed["bias"][:, :, [0, 100, 270]] = -2e4
    assert_matches(case, open_session(case), feed)


def test_attention_fractional_and_positive_key_weights():
    options = {"mask": MaskKind.KEY_WEIGHTS, "mask_type": IndexType.F32, "weight_fill": -4.0}
    case = make_attention_case(causal=Causality.TOP_LEFT, fill=LOWEST, **options)
    feed = case.make_feed(2, 40, 40)
    feed["mask"] = np.random.default_rng(0).uniform(-1, 2, (2, 40)).astype(np.float32)
    assert_matches(case, open_session(case), feed)


@pytest.mark.parametrize("dtype", ElementType)
def test_attention_broadcasts_bias_and_mask(dtype):
    case = make_attention_case(dtype, has_bias=True, mask=MaskKind.FULL, fill=LOWEST)
    for shape in itertools.product(*[(1, size) for size in (3, 2, 5, 260)]):
        check_attention(case, (3, 5, 260), bias_shape=shape, mask_shape=shape)


@pytest.mark.parametrize("zeros_nan_rows", [False, True])
@pytest.mark.parametrize("queries", [3, 30])
def test_attention_rows_with_nan_probabilities(zeros_nan_rows, queries):
    case = make_attention_case(has_bias=True, zeros_nan_rows=zeros_nan_rows)
    feed = case.make_feed(1, queries, 600)
    bias = feed["bias"][0]
    bias[0, 0, 5], bias[0, 1, 300], bias[0, 2] = np.nan, np.inf, -np.inf
    bias[1, 0, :512], bias[1, 1, 599] = -np.inf, np.nan
    assert_matches(case, open_session(case), feed)


def make_feed_with_scores(case, scores):
    """Query i gets scores[i % len(scores)]. A bias would select the row-major layout instead."""
    row_count, key_count = scores.shape
    feed = case.make_feed(1, 32, key_count)
    feed["query"][:] = 0
    feed["query"][0, :, :row_count] = np.eye(row_count)[np.arange(32) % row_count]
    feed["key"][0, :, :row_count] = scores.T / case.spec.scale
    return feed


def test_attention_transposed_scores_rescale_across_key_blocks():
    case = make_attention_case(heads=1)
    scores = np.arange(400) * np.float32([[0.01], [1], [-1], [1e30]])
    assert_matches(case, open_session(case), make_feed_with_scores(case, scores))


@pytest.mark.parametrize("zeros_nan_rows", [False, True])
def test_attention_transposed_scores_with_non_finite_rows(zeros_nan_rows):
    case = make_attention_case(heads=1, zeros_nan_rows=zeros_nan_rows)
    session = open_session(case)
    for infinite_key_count in 0, 200, 300:
        scores = np.ones((1, 300))
        scores[:, :infinite_key_count] = -np.inf
        feed = make_feed_with_scores(case, scores)
        feed["query"][0, [3, 9, 17, 31], 0] = np.nan, np.inf, -np.inf, -1
        assert_matches(case, session, feed)


def test_attention_does_not_read_values_of_padding_keys():
    case = make_attention_case(mask=MaskKind.KEYS, fill=LOWEST)
    session, feed = open_session(case), case.make_feed(1, 150, 150)
    feed["mask"][:] = False
    feed["mask"][:, 3:141] = True
    expected = run(session, feed)
    for name in "key", "value":
        feed[name][~feed["mask"]] = np.nan
    np.testing.assert_array_equal(run(session, feed), expected)


def test_attention_online_softmax_with_increasing_scores():
    case = make_attention_case(has_bias=True)
    feed = case.make_feed(1, 9, 800)
    feed["query"][:] = 0
    feed["bias"][:] = np.arange(800) * np.float32([[0.01], [1], [1e30]] * 3)
    assert_matches(case, open_session(case), feed)


def test_attention_is_bitwise_independent_of_thread_count():
    case = make_attention_case(
        heads=4, group_size=2, mask=MaskKind.KEYS, causal=Causality.TOP_LEFT, fill=LOWEST
    )
    feed = case.make_feed(3, 150, 150)
    np.testing.assert_array_equal(run(open_session(case, 3), feed), run(open_session(case), feed))


@settings(max_examples=40)
@given(
    case=st.builds(
        make_attention_case,
        dtype=st.sampled_from(ElementType),
        heads=st.just(2),
        group_size=st.sampled_from([1, 2]),
        head_size=st.sampled_from([8, 24, 64]),
        seed=st.integers(0, 99),
        has_bias=st.booleans(),
        mask=st.sampled_from(MaskKind),
        mask_type=st.sampled_from(IndexType),
        causal=st.sampled_from(Causality),
        fill=st.sampled_from([LOWEST, -np.inf, -2.0]),
        fill_replaces=st.booleans(),
        weight_fill=st.sampled_from([LOWEST, -2.0]),
        zeros_nan_rows=st.booleans(),
    ),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 300)),
)
def test_attention_random_specs(case, sizes):
    check_attention(case, sizes, threads=2)


QUERY_MASKING = {"mask": MaskKind.KEYS, "masks_queries": True, "fill_replaces": True}


@pytest.mark.parametrize("dtype", ElementType)
def test_disentangled_attention_at_tile_and_block_boundaries(dtype):
    case = make_attention_case(dtype, head_size=24, is_disentangled=True, query_offset=8)
    check_attention(case, *[(2, n, n) for n in (0, 1, 7, 9, 16, 17, 33, 129, 257, 530)], threads=2)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": MaskKind.FULL, "query_layout": HeadLayout.SPLIT, "key_layout": HeadLayout.SPLIT},
        {"mask": MaskKind.KEYS, "causal": Causality.TOP_LEFT, "sliding_window": 20, "softcap": 2.0},
        QUERY_MASKING,
    ],
)
def test_disentangled_attention_with_masks(options):
    case = make_attention_case(is_disentangled=True, fill=LOWEST, **options)
    check_attention(case, *[(PADDING_COUNT, n, n) for n in (3, 40, 300)])


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, 2.0])
def test_attention_masks_queries(fill):
    case = make_attention_case(group_size=2, fill=fill, zeros_nan_rows=True, **QUERY_MASKING)
    check_attention(case, *[(PADDING_COUNT, n, n) for n in (1, 3, 40, 300)])
    check_attention(case, (PADDING_COUNT, 20, 20), mask_shape=(PADDING_COUNT, 1))


@pytest.mark.parametrize("fill_replaces", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (3, 1, 49, 1), (49,)])
def test_attention_transposes_the_bias_and_mask_of_short_rows(mask_shape, fill_replaces):
    options = {"mask": MaskKind.FULL, "fill": -4.0, "fill_replaces": fill_replaces}
    case = make_attention_case(group_size=2, has_bias=True, seed=3, **options)
    check_attention(case, (3, 49, 49), mask_shape=mask_shape)
    check_attention(case, (2, 40, 128), (2, 17, 1), bias_shape=(2, 1, 1))


def test_attention_keeps_query_batch():
    case = make_attention_case(mask=MaskKind.KEYS, fill=LOWEST, keeps_query_batch=True)
    check_attention(case, (3, 5, 6), (1, 5, 6), mask_shape=(3, 6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": np.full((2, 3), 11, np.int32)}, "index 11 is out of range for a table of 11"),
        ({"indices": np.zeros((2, 4), np.int32)}, "the indices input has shape"),
        ({"tables": np.zeros((2, 3, 11, 16), np.float32)}, "the tables input has shape"),
        ({"query": np.zeros((1, 4, 32), np.float32)}, "as many queries as keys, but got 4 and 5"),
    ],
)
def test_disentangled_attention_rejects_invalid_inputs(changes, message):
    case = make_attention_case(is_disentangled=True)
    with pytest.raises(Exception, match=message):
        run(open_session(case), case.make_feed(1, 5, 5) | changes)
