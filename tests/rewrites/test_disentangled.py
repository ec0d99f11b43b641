"""DeBERTa: its position terms, its mask of queries and keys, and the constants that it folds."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Attention
from tests.support.builder import Builder, Case
from tests.support.deberta import SPAN, WIDTH, DebertaLayer, add_distances
from tests.support.models import load_two_layer_model, make_token_feed
from tests.support.packing import make_random_mask
from tests.support.running import (
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


def get_attention(result):
    (spec,) = (spec for spec in list_specs(result.model) if isinstance(spec, Attention))
    return spec


LAYERS = {
    "float32": DebertaLayer(),
    "float16": DebertaLayer(dtype=np.float16),
    "zeroed weights": DebertaLayer(zeros_masked_weights=True),
    "another scale": DebertaLayer(position_divisor=-2.0),
    "reversed distances": DebertaLayer(add_distances=lambda b, p: b.op("Neg", add_distances(b, p))),
    "negative indices": DebertaLayer(
        add_index=lambda b, x: b.op("Clip", x, b.const(-SPAN, np.int64), b.const(2, np.int64))
    ),
    "fixed batch": DebertaLayer(batch=3, sizes=((3, 9),)),
    "short fixed length": DebertaLayer(length=5, sizes=((3, 5),)),
    "long fixed sizes": DebertaLayer(2, 70, sizes=((2, 70),)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_disentangled_attention_leaves_only_the_mask_of_its_input(name):
    result = rewrite_and_verify(LAYERS[name].make_case())
    assert list_fused_ops(result) == ["Linear", "Attention", "Linear"], join_reasons(result)
    assert get_attention(result).is_disentangled
    assert list_standard_ops(result) == ["Unsqueeze", "Cast", "Mul"]


def add_index_of_sum(b, positions):
    return b.op("Add", b.op("Unsqueeze", positions, b.ints(1)), positions)


def add_reversed_rows(b, positions):
    bounds = map(b.ints, (-1, -(2**63), 0, -1))
    return b.op("Slice", add_distances(b, positions), *bounds)


LOOKALIKES = {
    "sum of positions": (DebertaLayer(add_distances=add_index_of_sum), "more than the distance"),
    "constant sum of positions": (
        DebertaLayer(length=5, sizes=((3, 5),), add_distances=add_index_of_sum),
        "more than the distance",
    ),
    "reversed rows": (
        DebertaLayer(length=70, sizes=((1, 70),), add_distances=add_reversed_rows),
        "more than the distance",
    ),
    "zeroed weights after a small fill": (
        DebertaLayer(zeros_masked_weights=True, fill=-3.0),
        "zeroes weights that may not be zero already",
    ),
    "unclamped": (
        DebertaLayer(add_index=lambda b, x: x),
        "may be out of range for a table of 12 rows",
    ),
    "periodic": (
        DebertaLayer(add_index=lambda b, x: b.op("Mod", x, b.const(SPAN, np.int64))),
        "still change at distances over",
    ),
    "swapped rows": (
        DebertaLayer(select_rows=lambda query, key, value: (key, query)),
        "does not hold the attention's queries",
    ),
    "values for keys": (
        DebertaLayer(select_rows=lambda query, key, value: (query, value)),
        "does not hold the attention's keys",
    ),
    "tables from an input": (
        DebertaLayer(add_embeddings=lambda b: b.input(2 * SPAN, WIDTH)),
        "is not one constant table",
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_disentangled_attention_rejects_lookalike(name):
    layer, reason = LOOKALIKES[name]
    result = rewrite_and_verify(layer.make_case())
    assert "Attention" not in list_fused_ops(result)
    assert reason in join_reasons(result)


def make_mask_product(first_axes, second_axes, add_second=lambda b, mask: mask, op="Mul"):
    def add_mask(b, mask):
        first = b.op("Unsqueeze", mask, b.ints(*first_axes))
        return b.op(op, first, b.op("Unsqueeze", add_second(b, mask), b.ints(*second_axes)))

    return add_mask


@pytest.mark.parametrize(
    ("add_mask", "masks_queries"),
    [
        (make_mask_product((1, 3), (1, 2)), True),
        (make_mask_product((1, 3), (1, 3)), False),
        (make_mask_product((1, 3), (1, 2), op="Add"), False),
        (make_mask_product((1, 3), (1, 2), lambda b, mask: b.op("Sub", b.ints(1), mask)), False),
        (lambda b, m: b.op("Equal", make_mask_product((1, 3), (1, 2))(b, m), b.ints(0)), False),
    ],
)
def test_only_a_product_of_one_mask_masks_queries(add_mask, masks_queries):
    spec = get_attention(rewrite_and_verify(DebertaLayer(add_mask=add_mask).make_case()))
    assert (spec.masks_queries, spec.mask) == (masks_queries, "keys" if masks_queries else "full")


def test_exported_deberta_keeps_only_the_mask_of_its_embeddings():
    rng = np.random.default_rng(0)
    feeds = [make_token_feed(make_random_mask(rng, *size)) for size in [(1, 2), (9, 40), (2, 130)]]
    result = rewrite_and_verify(Case(load_two_layer_model("deberta_optimum"), feeds))
    specs = [spec for spec in list_specs(result.model) if isinstance(spec, Attention)]
    assert [(spec.is_disentangled, spec.masks_queries) for spec in specs] == [(True, True)] * 2
    assert list_standard_ops(result) == ["Unsqueeze", "Cast", "Mul"]


@pytest.mark.parametrize("is_constant", [True, False])
def test_fold_projections_needs_constant_operands(is_constant):
    b = Builder(17)
    weight, rows = b.weight(16, 16), b.param(5, 16) if is_constant else b.input(5, 16)
    table = b.op("MatMul", b.op("LayerNormalization", rows, *b.norm_params(16)), weight)
    y = b.op("Add", b.op("MatMul", b.input(5, 16), weight), table)
    assert len(list_fused_ops(rewrite_and_verify(b.build_case(y)))) == (1 if is_constant else 3)


@pytest.mark.parametrize(
    ("compared_axis", "else_op", "is_removed"),
    [(0, "Identity", True), (1, "Identity", False), (0, "Abs", False)],
)
def test_if_is_removed_only_if_it_always_forwards_a_value(compared_axis, else_op, is_removed):
    b = Builder(17, sizes=[{"A": 3, "B": 3}, {"A": 2, "B": 3}])
    x = b.input("A", "B", 8)
    y = b.op("Neg", x)
    sizes = (b.op("Gather", b.op("Shape", t), b.ints(i)) for t, i in ((x, 0), (y, compared_axis)))
    then_branch, else_branch = (
        b.subgraph(lambda op=op: [b.value_info(b.op(op, y), ["A", "B", 8])])
        for op in ("Relu", else_op)
    )
    differs = b.op("Not", b.op("Equal", *sizes))
    selected = b.op("If", differs, then_branch=then_branch, else_branch=else_branch)
    result = rewrite_and_verify(b.build_case(b.linear(selected, 8, 4)))
    assert (list_standard_ops(result) == ["Neg"]) == is_removed
