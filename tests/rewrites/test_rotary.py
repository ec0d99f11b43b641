"""Rotary position embeddings: what fuses, what must not, and that such models are packed."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt.custom_ops.schema import Attention, Rotary, RotaryTables
from tests.rewrites.test_packing import assert_matches_original, deploy
from tests.support.builder import Builder, Case
from tests.support.models import ROTARY_MODELS, load_two_layer_model, make_token_feed
from tests.support.packing import PACKABLE_HEADS, Transformer, make_random_mask
from tests.support.rotary import ROPES, Rope, add_columns, make_rope_case
from tests.support.running import (
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

FREQUENCIES = np.geomspace(1, 0.01, 8)
MASK_KINDS = ("full", "right", "left", "both", "gapped")
MASK_SIZES = [(9, 7), (1, 2), (3, 40), (6, 19)]


def list_rotaries(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, Rotary)]


@pytest.mark.parametrize(
    ("table_shape", "head_axis"), [(("B", 1, "S"), 1), (("S",), 1), ((1, "S", 1), 2)]
)
@pytest.mark.parametrize("name", ROPES)
def test_decomposed_forms_fuse(name, table_shape, head_axis):
    result = rewrite_and_verify(make_rope_case(ROPES[name], table_shape, head_axis))
    (spec,) = list_rotaries(result)
    assert ROPES[name] == Rope(
        spec.head_size, spec.rotary_size, spec.is_interleaved, spec.has_half_tables
    )
    assert set(list_standard_ops(result)) <= {"Squeeze", "Unsqueeze", "Reshape", "Transpose"}


def test_float16_fuses_unless_skipped():
    case = make_rope_case(Rope(), dtype=np.float16)
    assert list_rotaries(rewrite_and_verify(case))
    assert not list_rotaries(rewrite_and_verify(case, skip=["rotary"]))


class WrongSign(Rope):
    def add_partners(self, b, first, second):
        return self.add_join(b, second, b.op("Neg", first))


class SwappedHalves(Rope):
    def add_pairs(self, b, x):
        return super().add_pairs(b, x)[::-1]


class UnequalHalves(Rope):
    def add_pairs(self, b, x):
        return add_columns(b, x, 0, 4), add_columns(b, x, 4, 16)


class HalvesOfAnotherTensor(Rope):
    def add_pairs(self, b, x):
        return super().add_pairs(b, x)[0], super().add_pairs(b, b.op("Abs", x))[1]


class ConcatenatedPairs(Rope):
    def add_join(self, b, *parts):
        return b.op("Concat", *parts, axis=-1)


LOOKALIKES = {
    "wrong sign": (WrongSign(), ""),
    "swapped halves": (SwappedHalves(), "are not range(0, 8) and range(8, 16)"),
    "swapped halves with half tables": (SwappedHalves(has_half_tables=True), "are not range(0, 8)"),
    "swapped pairs": (SwappedHalves(is_interleaved=True), "are not range(0, 16, 2)"),
    "unequal halves": (UnequalHalves(), "are not range(0, 8)"),
    "halves of another tensor": (HalvesOfAnotherTensor(), ""),
    "concatenated pairs": (ConcatenatedPairs(is_interleaved=True), "are not range(0, 8)"),
    "odd pair count": (Rope(16, 6), "rotary_size=6"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_unfused(name):
    rope, reason = LOOKALIKES[name]
    result = rewrite_and_verify(make_rope_case(rope))
    assert not list_rotaries(result) and reason in join_reasons(result)


@pytest.mark.parametrize(("table_shape", "head_axis"), [((2, "S"), 1), (("S", 2), 2)])
def test_tables_that_vary_by_head_stay_unfused(table_shape, head_axis):
    result = rewrite_and_verify(make_rope_case(Rope(), table_shape, head_axis))
    assert not list_rotaries(result) and "varies by head" in join_reasons(result)


@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(("rank", "interleaved", "size"), [(4, 0, 0), (4, 1, 8), (3, 0, 8)])
def test_standard_op_fuses(rank, interleaved, size, has_positions):
    b = Builder(23, sizes=[{"B": 2, "S": 3}])
    x, width = b.linear(b.input("B", "S", 8), 8, 32), (size or 16) // 2
    if has_positions:
        positions = b.input_with_values(["B", "S"], np.array([[0, 1, 2], [6, 3, 3]]))
        tables = b.param(7, width), b.param(7, width), positions
    else:
        tables = b.input("B", "S", width), b.input("B", "S", width)
    x, options = (x, {"num_heads": 2}) if rank == 3 else (b.heads(x, 2, 16), {})
    options |= {"interleaved": interleaved, "rotary_embedding_dim": size}
    result = rewrite_and_verify(b.build_case(b.op("RotaryEmbedding", x, *tables, **options)))
    assert len(list_rotaries(result)) == 1


def make_table_case(add_tables, dtype=np.float32):
    """`add_tables` gets the positions, and gives cos and sin as [batch, length, columns]."""
    b = Builder(17, dtype, sizes=[{"B": 2, "S": 3}])
    positions = b.input_with_values(["B", "S"], np.array([[0, 1, 2], [-2, 5, 4]]))
    heads = b.heads(b.linear(b.input("B", "S", 8), 8, 32), 2, 16)
    tables = (b.op("Unsqueeze", x, b.ints(1)) for x in add_tables(b, positions))
    return b.build_case(Rope().add_rotation(b, heads, *tables))


def add_angles(b, positions, *frequencies, to=TensorProto.FLOAT):
    angles = b.op("Cast", b.op("Unsqueeze", positions, b.ints(2)), to=to)
    for factor in frequencies or [np.tile(FREQUENCIES, 2)]:
        angles = b.op("Mul", angles, b.const(factor, helper.tensor_dtype_to_np_dtype(to)))
    return angles


def add_cos_sin(b, angles, sin_angles=None, scales=(1.0, 1.0)):
    pairs = zip(("Cos", "Sin"), (angles, sin_angles or angles), scales, strict=True)
    to = helper.np_dtype_to_tensor_dtype(b.dtype)
    return [b.op("Mul", b.op("Cast", b.op(f, x), to=to), scale) for f, x, scale in pairs]


def add_lookups(b, positions, row_count=None):
    tables = [b.const(np.tile(b.random(9, 8), 2)) for _ in range(2)]
    if row_count:
        tables = [b.op("Slice", x, b.ints(0), row_count, b.ints(0)) for x in tables]
    return [b.op("Gather", table, positions) for table in tables]


# By name: the nodes, and the width of the RotaryTables that they become, if any.
TABLES = {
    "equal halves": (lambda b, p: add_cos_sin(b, add_angles(b, p)), 8),
    "scaled": (lambda b, p: add_cos_sin(b, add_angles(b, p), scales=(1.5, 1.5)), 8),
    "unequal halves": (lambda b, p: add_cos_sin(b, add_angles(b, p, np.arange(16))), 16),
    "lookup": (add_lookups, 8),
    "two scales": (lambda b, p: add_cos_sin(b, add_angles(b, p), scales=(1.5, 1.0)), None),
    "two frequencies": (
        lambda b, p: add_cos_sin(b, add_angles(b, p), add_angles(b, p, np.arange(16))),
        None,
    ),
    "two positions": (
        lambda b, p: add_cos_sin(b, add_angles(b, p), add_angles(b, b.op("Abs", p))),
        None,
    ),
    "swapped": (lambda b, p: add_cos_sin(b, add_angles(b, p))[::-1], None),
    "two products": (lambda b, p: add_cos_sin(b, add_angles(b, p, 0.3, np.arange(16))), None),
    "phase": (lambda b, p: add_cos_sin(b, b.op("Add", add_angles(b, p), 0.5)), None),
    "float64 angles": (lambda b, p: add_cos_sin(b, add_angles(b, p, to=TensorProto.DOUBLE)), None),
    "lookup in sliced rows": (
        lambda b, p: add_lookups(b, p, b.op("Add", b.op("Shape", p, start=1), b.ints(4))),
        None,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_cos_and_sin_of_positions_become_one_node(name):
    add_tables, width = TABLES[name]
    result = rewrite_and_verify(make_table_case(add_tables))
    widths = [spec.width for spec in list_specs(result.model) if isinstance(spec, RotaryTables)]
    assert widths == ([width] if width else [])
    assert [spec.has_half_tables for spec in list_rotaries(result)] == [width == 8]


@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_float16_tables_need_float32_angles(to):
    case = make_table_case(lambda b, p: add_cos_sin(b, add_angles(b, p, to=to)), dtype=np.float16)
    assert ("RotaryTables" in list_fused_ops(rewrite_and_verify(case))) == (to == TensorProto.FLOAT)


def test_modernbert_has_a_window_and_two_tables():
    model, rng = load_two_layer_model("modernbert_optimum"), np.random.default_rng(0)
    feeds = [make_token_feed(make_random_mask(rng, *size, MASK_KINDS)) for size in MASK_SIZES]
    result = rewrite_and_verify(Case(model, feeds))
    windows = [x.sliding_window for x in list_specs(result.model) if isinstance(x, Attention)]
    assert windows == [0, 3] and list_fused_ops(result).count("RotaryTables") == 2
    assert list_standard_ops(result).count("Reshape") == 1  # of the length, for the positions


@pytest.mark.parametrize("is_shared", [False, True])
def test_projection_that_alternates_roles_is_reordered_unless_it_is_shared(is_shared):
    b = Builder(17, sizes=[{"B": 2, "S": 3}])
    projection = b.linear(b.input("B", "S", 8), 8, 96)
    query, key, value = b.multi_output_op("Split", 3, b.heads(projection, 2, 48), axis=3)
    weights = b.op("Softmax", b.op("MatMul", key, b.op("Transpose", value, perm=[0, 1, 3, 2])))
    context = b.merge_heads(b.op("MatMul", weights, query), 32)
    result = rewrite_and_verify(b.build_case(context, *[projection] * is_shared))
    assert bool(list_standard_ops(result)) == is_shared


def test_projection_whose_bias_raises_the_rank_is_not_reordered():
    b = Builder(17, sizes=[{"B": 2, "S": 3}])
    product = b.op("MatMul", b.input("B", "S", 8), b.weight(8, 96))
    projection = b.op("Squeeze", b.op("Add", product, b.param(1, 1, 1, 96)), b.ints(0))
    parts = b.multi_output_op("Split", 3, b.heads(projection, 2, 48), axis=3)
    assert "Split" in list_standard_ops(rewrite_and_verify(b.build_case(*parts)))


@pytest.mark.parametrize("axis", [-1, 1, 2])
def test_only_a_norm_of_each_head_moves_before_the_transpose(axis):
    b = Builder(17, sizes=[{"B": 2, "S": 3}])
    heads = b.heads(b.linear(b.input("B", "S", 8), 8, 32), 2, 16)
    rms = b.op("Sqrt", b.op("Add", b.mean(b.op("Pow", heads, 2.0), axis), 0.25))
    normalized = b.op("Mul", b.op("Div", heads, rms), b.param(16))
    case = b.build_case(Rope().add_rotation(b, normalized, b.input("S", 16), b.input("S", 16)))
    assert [spec.has_norm for spec in list_rotaries(rewrite_and_verify(case))] == [True] * (
        axis < 0
    )


def make_attention_case(has_cache=False, add_norm=None, shares_tables=True):
    b = Builder(17, sizes=[{"B": 2, "S": 3, "P": 4}, {"B": 1, "S": 1, "P": 0}])
    x, tables = b.input("B", "S", 32), [b.input("S", 16) for _ in range(4)]

    def add_heads(cos, sin):
        heads = b.op("Reshape", b.linear(x, 32, 32), b.ints(0, 0, 2, 16))
        heads = add_norm(b, heads) if add_norm else heads
        return Rope().add_rotation(b, b.op("Transpose", heads, perm=[0, 2, 1, 3]), cos, sin)

    key, query = add_heads(*tables[:2]), add_heads(*tables[:2] if shares_tables else tables[2:])
    value = b.heads(b.linear(x, 32, 32), 2, 16)
    if has_cache:
        key, value = (b.op("Concat", b.input("B", 2, "P", 16), new, axis=2) for new in (key, value))
    weights = b.op("Softmax", b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2])))
    context = b.merge_heads(b.op("MatMul", weights, value), 32)
    return b.build_case(context, *[key, value] * has_cache)


@pytest.mark.parametrize("shares_tables", [True, False])
def test_query_and_key_share_a_node_if_they_share_tables(shares_tables):
    result = rewrite_and_verify(make_attention_case(shares_tables=shares_tables))
    ops = [op for op in list_fused_ops(result) if op != "View"]  # of cos and sin
    assert ops == ["Linear", *["Rotary"] * (2 - shares_tables), "Attention"]
    assert not list_standard_ops(result)


def test_cache_stays_if_the_tables_may_lengthen_only_the_keys():
    result = rewrite_and_verify(make_attention_case(has_cache=True))
    assert len(list_rotaries(result)) == 2 and list_standard_ops(result).count("Transpose") == 2
    assert "may differ in shape" in join_reasons(result)


def add_rms_norm(b, x):
    rms = b.op("Sqrt", b.op("Add", b.mean(b.op("Pow", x, 2.0), -1), 0.25))
    return b.op("Mul", b.op("Div", x, rms), b.param(16))


def test_rms_norm_of_each_head_is_absorbed():
    result = rewrite_and_verify(make_attention_case(add_norm=add_rms_norm))
    assert [spec.has_norm for spec in list_rotaries(result)] == [True]
    assert "Norm" not in list_fused_ops(result) and not list_standard_ops(result)


@pytest.mark.parametrize(
    "add_norm",
    [
        lambda b, x: b.op("LayerNormalization", x, b.param(16)),
        lambda b, x: b.op("Add", add_rms_norm(b, x), b.param(16)),
    ],
    ids=["layer norm", "bias"],
)
def test_heads_are_merged_again_after_another_norm(add_norm):
    result = rewrite_and_verify(make_attention_case(add_norm=add_norm))
    assert [spec.has_norm for spec in list_rotaries(result)] == [False, False]
    assert "Transpose" not in list_standard_ops(result)


@pytest.mark.parametrize("head", ["first", "last_token", "masked_mean"])
@pytest.mark.parametrize("name", ["halves", "partial interleaved half tables"])
def test_packed_rows_are_rotated_by_their_padded_positions(name, head):
    network = Transformer(PACKABLE_HEADS[head], is_causal=head != "first", rope=ROPES[name])
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask, region.packing_blocker
    assert [node.op_type for node in deployed.graph.node if node.domain] == ["Region"]
    rng = np.random.default_rng(0)
    masks = [make_random_mask(rng, *size, MASK_KINDS) for size in MASK_SIZES]
    assert_matches_original(model, deployed, [network.make_feed(model, mask) for mask in masks])


@pytest.mark.parametrize("head", ["final", "masked_mean", "second", "last_token"])
def test_sliding_window_is_packed_unless_the_head_may_read_an_inner_masked_row(head):
    network = Transformer(PACKABLE_HEADS[head], is_causal=True, window=2)
    deployed, region = deploy(model := network.make_model())
    assert bool(region.packing_mask) == (head in ("final", "masked_mean"))
    rng = np.random.default_rng(0)
    masks = [make_random_mask(rng, *size, MASK_KINDS) for size in MASK_SIZES]
    assert_matches_original(model, deployed, [network.make_feed(model, mask) for mask in masks])


@pytest.mark.parametrize("name", ROTARY_MODELS)
def test_exported_model_is_one_packed_region(name):
    model, rng = load_two_layer_model(name), np.random.default_rng(0)
    feeds = [make_token_feed(make_random_mask(rng, *size, MASK_KINDS)) for size in MASK_SIZES]
    result = rewrite_and_verify(Case(model, feeds))
    specs = [type(spec) for spec in list_specs(result.model)]
    assert specs.count(Rotary) == specs.count(Attention) == 2
    deployed, region = deploy(model)
    assert region.packing_mask == "attention_mask", region.packing_blocker
    *standard, last = deployed.graph.node
    assert last.op_type == "Region" and not any(node.domain for node in standard)
    assert_matches_original(model, deployed, feeds)


def test_lower_precision_keeps_cos_and_sin_in_float32():
    feed = make_token_feed(make_random_mask(np.random.default_rng(0), 4, 9, MASK_KINDS))
    options = {"precision": "fp16", "device": "cpu", "threads": 1, "measure": False}
    result = onnxopt.optimize(load_two_layer_model("llama_dynamo"), inputs=feed, **options)
    types = {(spec.input_type, spec.table_type, spec.output_type) for spec in list_rotaries(result)}
    assert result.check.passed and types == {("f16", "f32", "f16")}
