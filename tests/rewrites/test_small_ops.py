"""Small standard nodes join the fused nodes next to them, and their lookalikes do not."""

from collections import defaultdict

import numpy as np
import pytest

from onnxopt.custom_ops.schema import ElementType, Precision
from onnxopt.rewrites.precision.builder import MixedPrecisionBuilder
from onnxopt.rewrites.precision.choices import TensorStatistics
from tests.support import head_graphs
from tests.support.head_graphs import FEATURES, HEADS, INDEX_HEADS, HeadBuilder, make_head_case
from tests.support.running import (
    assert_close,
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)


def list_kinds(result):
    return [getattr(spec, "kind", type(spec).__name__) for spec in list_specs(result.model)[1:]]


@pytest.mark.parametrize(("opset", "dtype"), [(12, np.float32), (18, np.float32), (18, np.float16)])
@pytest.mark.parametrize("name", HEADS)
def test_head_leaves_no_standard_node(name, opset, dtype):
    result = rewrite_and_verify(make_head_case(name, opset, dtype))
    assert (list_kinds(result), list_standard_ops(result)) == (HEADS[name][1], [])


@pytest.mark.parametrize("mask_dtype", [np.bool_, np.int32, np.float16, np.float32])
@pytest.mark.parametrize("name", ["embedder", "masked max"])
def test_pooling_reads_mask_in_its_own_type(name, mask_dtype):
    assert not list_standard_ops(rewrite_and_verify(make_head_case(name, mask_dtype=mask_dtype)))


@pytest.mark.parametrize("name", sorted(HEADS.keys() - {"mean with reference"}))
def test_head_without_fused_neighbor_stays(name):
    assert not list_fused_ops(rewrite_and_verify(make_head_case(name, is_fused=False)))


@pytest.mark.parametrize(
    ("rule", "name", "op_type"),
    [
        ("token-pool", "first token", "Gather"),
        ("prepend-tokens", "class tokens", "Concat"),
        ("mask-rows", "masked rows", "Where"),
        ("l2-norm", "embedder", "ReduceL2"),
        ("softmax", "softmax", "Softmax"),
        ("view", "flatten", "Flatten"),
    ],
)
def test_rule_can_be_skipped(rule, name, op_type):
    assert op_type in list_standard_ops(rewrite_and_verify(make_head_case(name), skip=[rule]))


def add_mean_of_other_count(b):
    return b.masked_mean(count=b.op("Clip", b.cast(b.sum(b.add_mask(), keepdims=1)), 1.0))


def add_mean_of_truncated_mask(b):
    weights = b.cast(b.unsqueeze(b.cast(b.add_mask(np.float32), np.int64)))
    return b.masked_mean(weights)


def add_mean_with_unrelated_sizes(b):
    shape = b.op("Concat", b.op("Shape", b.add_mask()), b.ints(FEATURES), axis=0)
    return b.masked_mean(b.expand_mask(shape))


def add_rows_with_unrelated_sizes(b):
    shape = b.op("Concat", b.op("Shape", b.add_mask()), b.ints(FEATURES), axis=0)
    return head_graphs.add_masked_rows(b, weights=b.expand_mask(shape))


def add_l2_with_unrelated_batch(b):
    shape = b.op("Concat", b.get_size(b.mask, 0), b.ints(1, 1), axis=0)
    return b.l2_normalize(b.tokens, shape=shape)


def add_different_prefixes(b):
    tokens = b.linear(b.input(2, "S", FEATURES), FEATURES, FEATURES)
    return b.op("Concat", b.param(2, 1, FEATURES), tokens, axis=1)


# By name: the head, the standard op that must stay, and a part of the reason.
LOOKALIKES = {
    "index vector": (lambda b: b.select([0]), "Gather", ""),
    "feature index": (lambda b: b.select(0, axis=2), "Gather", ""),
    "batch mean": (lambda b: b.mean(b.tokens, 0, keepdims=0), "ReduceMean", ""),
    "mean with keepdims": (lambda b: b.mean(b.tokens, 1), "ReduceMean", ""),
    "count of another mask": (add_mean_of_other_count, "Div", ""),
    "count with upper bound": (
        lambda b: b.masked_mean(count=b.op("Clip", b.sum(b.expand_mask()), 1.0, 2.0)),
        "Div",
        "",
    ),
    "truncated mask": (add_mean_of_truncated_mask, "Cast", ""),
    "unrelated sizes": (add_mean_with_unrelated_sizes, "Div", "may enlarge"),
    "nonzero fill": (lambda b: head_graphs.add_selected_mean(b, 1.0), "Where", ""),
    "inverted max": (lambda b: head_graphs.add_masked_max(b, 1.0), "ReduceMax", ""),
    "rows filled with 1": (lambda b: head_graphs.add_masked_rows(b, 1.0), "Where", ""),
    "rows filled with -0": (lambda b: head_graphs.add_masked_rows(b, -0.0), "Where", ""),
    "rows with unrelated sizes": (add_rows_with_unrelated_sizes, "Where", "may enlarge"),
    "mask of features": (
        lambda b: head_graphs.add_masked_rows(b, weights=b.op("Relu", b.input("B", "S", FEATURES))),
        "Where",
        "",
    ),
    "unmasked rows zeroed": (
        lambda b: b.op("Where", b.op("Equal", b.expand_mask(), 0.0), b.tokens, 0.0),
        "Where",
        "",
    ),
    "l2 over tokens": (lambda b: b.l2_normalize(b.tokens, 1), "ReduceL2", "last axis"),
    "enlarging l2": (add_l2_with_unrelated_batch, "ReduceL2", "may enlarge"),
    "softmax over tokens": (lambda b: b.op("Softmax", b.tokens, axis=1), "Softmax", ""),
    "softmax of short rows": (lambda b: b.op("Softmax", b.tokens), "Softmax", "under 512"),
    "different prefixes": (add_different_prefixes, "Concat", ""),
    "trailing token": (
        lambda b: b.op("Concat", b.tokens, b.input("B", 1, FEATURES), axis=1),
        "Concat",
        "",
    ),
    "reshape before standard node": (
        lambda b: b.op("Sin", b.op("Flatten", b.tokens)),
        "Flatten",
        "",
    ),
    "integer cast": (lambda b: b.cast(b.tokens, np.int32), "Cast", ""),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_stays(name):
    add_head, op_type, reason = LOOKALIKES[name]
    b = HeadBuilder()
    result = rewrite_and_verify(b.build_case(add_head(b)))
    assert op_type in list_standard_ops(result)
    assert reason in join_reasons(result)


def test_reshape_keeps_run_time_sizes_if_a_zero_would_copy_another_axis():
    b = HeadBuilder()
    result = rewrite_and_verify(b.build_case(head_graphs.add_computed_reshape(b, 1)))
    assert list_fused_ops(result)[-1] == "DynamicView"


@pytest.mark.parametrize(("opset", "dtype"), [(12, np.float32), (18, np.float16)])
@pytest.mark.parametrize("name", INDEX_HEADS)
def test_indexed_token_becomes_token_pool(name, opset, dtype):
    result = rewrite_and_verify(make_head_case(name, opset, dtype))
    assert not {"GatherND", "GatherElements", "Flatten"} & set(list_standard_ops(result))
    assert "index" in list_kinds(result)


@pytest.mark.parametrize(("sequences", "kinds"), [([0, 1, 2], ["index"]), ([0, 2, 1], [])])
def test_constant_sequence_indices_must_be_a_range(sequences, kinds):
    b = HeadBuilder()
    case = b.build_case(head_graphs.add_last_token(b, b.ints(*sequences)))
    case.feeds[1:] = []
    assert list_kinds(rewrite_and_verify(case)) == kinds


INDEX_LOOKALIKES = {
    "reversed sequences": (
        lambda b: head_graphs.add_last_token(
            b, b.op("Neg", head_graphs.add_sequence_range(b, b.tokens))
        ),
        "",
    ),
    "range that may broadcast": (
        lambda b: head_graphs.add_last_token(
            b, head_graphs.add_sequence_range(b, b.add_mask()), is_expanded=True
        ),
        "may have fewer elements",
    ),
    "negative flat index": (
        lambda b: head_graphs.add_flat_selection(b, lambda _: head_graphs.add_last_index(b)),
        "a row of another sequence",
    ),
    "signed remainder": (
        lambda b: head_graphs.add_wrapped_last_token(b, fmod=1),
        "a row of another sequence",
    ),
    "argmax of another length": (
        lambda b: head_graphs.add_flat_selection(
            b, lambda _: b.op("ArgMax", b.cast(b.mask), axis=1, keepdims=0)
        ),
        "a row of another sequence",
    ),
    "gather along features": (lambda b: head_graphs.add_gathered_token(b, axis=2), ""),
    "index for each feature": (
        lambda b: head_graphs.add_gathered_token(
            b, index=b.op("Mul", b.unsqueeze(head_graphs.add_last_index(b)), b.ints(*[0, 1] * 4))
        ),
        "",
    ),
    "another stride": (lambda b: head_graphs.add_wrapped_last_token(b, length_source=b.mask), ""),
}


@pytest.mark.parametrize("name", INDEX_LOOKALIKES)
def test_index_lookalike_stays(name):
    add_head, reason = INDEX_LOOKALIKES[name]
    b = HeadBuilder()
    result = rewrite_and_verify(b.build_case(add_head(b)))
    assert "TokenPool" not in list_fused_ops(result) and reason in join_reasons(result)


def test_casts_at_the_boundary_become_pointwise():
    b = HeadBuilder(dtype=np.float16, is_fused=False)
    x = b.input_with_values(["B", FEATURES], *(np.float32(b.random(n, FEATURES)) for n in (3, 1)))
    case = b.build_case(b.op("Softmax", b.cast(b.linear(b.cast(x), FEATURES, 3), np.float32)))
    result = rewrite_and_verify(case, tolerance=5e-3)
    assert list_fused_ops(result) == ["Pointwise", "Linear", "Pointwise", "Norm"]
    assert list_standard_ops(rewrite_and_verify(case, ["cast"], 5e-3)) == ["Cast"] * 2


def test_float16_passes_through_pooling_and_views():
    b = HeadBuilder()
    b.tokens = b.linear(b.tokens, FEATURES, FEATURES)
    b.tokens = b.op("Reshape", b.select(0), b.ints(-1, 2, FEATURES // 2))
    case = b.build_case(b.linear(b.tokens, FEATURES // 2, 3))
    model = rewrite_and_verify(case, skip=["pool-first"]).model
    statistics = defaultdict(lambda: TensorStatistics(1.0))
    choices = {n.output[0]: Precision.FP16 for n in model.graph.node if n.op_type == "Linear"}
    lowered = MixedPrecisionBuilder(model, statistics).build(choices)
    types = {type(spec).__name__: spec.output_type for spec in list_specs(lowered)}
    assert types["TokenPool"] is types["View"] is ElementType.F16
    (actual,) = open_session(lowered, library=True).run(None, case.feeds[0])
    assert_close(actual, open_session(case.model).run(None, case.feeds[0])[0], 5e-3)
