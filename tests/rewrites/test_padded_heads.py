"""Attention whose head size is not a multiple of 8."""

import numpy as np
import pytest

from tests.support.attention_graphs import AttentionBuilder
from tests.support.lstm_graphs import add_slice
from tests.support.running import join_reasons, list_specs, list_standard_ops, rewrite_and_verify

HEADS, WIDTH = 3, 64


def add_attention(b, size, projections, merges=True):
    query, key, value = (
        b.heads(x, HEADS, size, keys=index == 1) for index, x in enumerate(projections)
    )
    scores = b.op("Div", b.op("MatMul", query, key), float(np.sqrt(size)))
    scores = b.op("Add", scores, b.weighted_mask(-1e4))
    context = b.op("MatMul", b.op("Softmax", scores, axis=3), value)
    return (
        b.merge_heads(context, HEADS * size)
        if merges
        else b.op("Transpose", context, perm=[0, 2, 1, 3])
    )


def add_projections(b, size):
    return [b.linear(b.x, WIDTH, HEADS * size) for _ in "qkv"]


def add_packed_projections(b, size):
    packed, width = b.op("MatMul", b.x, b.weight(WIDTH, 3 * HEADS * size)), HEADS * size
    return [add_slice(b, packed, role * width, (role + 1) * width, 2) for role in (2, 0, 1)]


@pytest.mark.parametrize("project", [add_projections, add_packed_projections])
@pytest.mark.parametrize(
    ("size", "padded_size", "dtype"),
    [(26, 32, np.float32), (7, 8, np.float32), (36, 40, np.float16)],
)
def test_heads_are_padded_in_the_weights(project, size, padded_size, dtype):
    b = AttentionBuilder(dtype=dtype)
    context = add_attention(b, size, project(b, size))
    result = rewrite_and_verify(b.build_case(b.linear(context, HEADS * size, WIDTH)))
    projection, attention, output = list_specs(result.model)
    assert attention.head_size == padded_size
    assert projection.out_features == 3 * output.in_features == 3 * HEADS * padded_size
    assert list_standard_ops(result) == []


@pytest.mark.parametrize(
    ("variant", "size", "reason"),
    [
        ("small heads", 4, "padding it to 8 adds too much work"),
        ("key is an output", 12, "is not a projection for it alone"),
        ("activation", 12, "is not a projection for it alone"),
        ("residual", 12, "is not a projection for it alone"),
        ("context is an output", 12, "no output projection alone reads the result"),
    ],
)
def test_heads_stay_unpadded(variant, size, reason):
    b = AttentionBuilder()
    query, key, value = add_projections(b, size)
    if variant == "activation":
        value = b.op("Sigmoid", value)
    if variant == "residual":
        value = b.op("Add", value, b.input("B", "S", HEADS * size))
    context = add_attention(b, size, (query, key, value))
    others = {"key is an output": [key], "context is an output": [context]}.get(variant, [])
    result = rewrite_and_verify(b.build_case(b.linear(context, HEADS * size, WIDTH), *others))
    assert "Softmax" in list_standard_ops(result)
    assert reason in join_reasons(result)


@pytest.mark.parametrize("target", [(-1, HEADS * 12), (-1, 1, HEADS * 12)])
def test_padded_heads_pass_through_a_reshape(target):
    b = AttentionBuilder()
    rows = b.op(
        "Reshape", add_attention(b, 12, add_projections(b, 12), merges=False), b.ints(*target)
    )
    result = rewrite_and_verify(b.build_case(b.linear(rows, HEADS * 12, WIDTH)))
    assert list_specs(result.model)[1].head_size == 16
