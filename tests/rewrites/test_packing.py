"""Token packing on the CPU: when it applies, and that it changes no result."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import Linear
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_and_report_regions, inline_regions
from tests.support.builder import Builder
from tests.support.deberta import DebertaLayer
from tests.support.models import load_two_layer_model, make_token_feed
from tests.support.packing import (
    PACKABLE_HEADS,
    WIDTH,
    Transformer,
    add_indexed_token,
    add_masked_mean,
    add_masked_rows,
    make_random_mask,
)
from tests.support.running import assert_close, open_session

RIGHT_PADDED = np.array([[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]])


def deploy(model):
    """The model with regions, and the report on the one with its last attention."""
    deployed, regions = form_and_report_regions(rewrite_model(model).model, ())
    onnx.checker.check_model(deployed, full_check=True)
    return deployed, [r for r in regions if r.packing_mask or r.packing_blocker][-1]


def assert_matches_original(model, deployed, feeds):
    reference = open_session(model, optimizations=False)
    sessions = open_session(deployed, library=True), open_session(deployed)
    for feed in feeds:
        for session in sessions:
            for pair in zip(session.run(None, feed), reference.run(None, feed), strict=True):
                assert_close(*pair)


VARIANTS = {
    "plain": Transformer(),
    "causal": Transformer(is_causal=True),
    "bias": Transformer(has_bias=True),
    "additive": Transformer(is_additive=True),
    "soft": Transformer(is_additive=True, mask_dtype=np.float32, fill=-1e9),
    "causal_bias": Transformer(is_causal=True, has_bias=True),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("head", PACKABLE_HEADS)
def test_random_masks_give_the_original_results(head, variant):
    network = replace(VARIANTS[variant], head=PACKABLE_HEADS[head])
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask == model.graph.input[1].name, region.packing_blocker
    rng = np.random.default_rng(0)
    sizes = [(9, 7), (9, 7), (1, 2), (3, 40), (4, 150), (12, 19)]
    masks = [make_random_mask(rng, *size) for size in sizes]
    feeds = [network.make_feed(model, mask, seed) for seed, mask in enumerate(masks)]
    assert_matches_original(model, deployed, feeds)


@pytest.mark.parametrize(
    "head",
    ["first", "last_token", "argmax", "gathered", "masked_mean", "masked_max", "masked_rows"],
)
def test_padded_rows_are_not_computed(head):
    """A NaN in a padded row would reach the mean, and gapped keys, if that row were computed."""
    network = Transformer(PACKABLE_HEADS[head], is_additive=True, fill=-1e9)
    deployed, _ = deploy(model := network.make_model())
    feed = network.make_feed(model, RIGHT_PADDED)
    expected = open_session(model).run(None, feed)[0]
    feed[model.graph.input[0].name][RIGHT_PADDED == 0] = np.nan
    assert np.isnan(open_session(model).run(None, feed)[0]).any()
    assert_close(open_session(deployed, library=True).run(None, feed)[0], expected)


def test_float16_matches():
    network = Transformer(add_masked_mean, np.float16)
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask
    mask = make_random_mask(np.random.default_rng(0), 8, 20, ["right", "left", "gapped"])
    assert_matches_original(model, deployed, [network.make_feed(model, mask)])


def test_left_padding_under_infinite_causal_fill_stays_nan():
    network = Transformer(add_masked_mean, is_causal=True, fill=-np.inf)
    deployed, region = deploy(model := network.make_model())
    feed = network.make_feed(model, np.array([[0, 0, 1, 1], [1, 1, 0, 0]]))
    assert region.packing_mask and np.isnan(open_session(model).run(None, feed)[0][0]).all()
    assert_matches_original(model, deployed, [feed])


@pytest.mark.parametrize(("tokens", "mask"), [((3, 6), (1, 6)), ((3, 6), (3, 1))])
def test_broadcast_mask_runs_unpacked(tokens, mask):
    network = Transformer(is_additive=True)
    deployed, _ = deploy(model := network.make_model())
    feed = network.make_feed(model, np.ones(tokens))
    feed[model.graph.input[1].name] = RIGHT_PADDED[: mask[0], : mask[1]]
    assert_matches_original(model, deployed, [feed])


def test_index_input_may_have_any_value_and_fewer_elements():
    def add_head(b, x, mask):
        index = b.input_with_values(["count"], np.zeros(1, np.int64))
        return add_indexed_token(b, x, index, index)

    network, rng = Transformer(add_head), np.random.default_rng(0)
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask
    names, feeds = [value.name for value in model.graph.input], []
    for count in [12] * 6 + [5, 1, 0]:
        x, mask = np.float32(rng.normal(size=(12, 7, WIDTH))), make_random_mask(rng, 12, 7)
        feeds.append(dict(zip(names, (x, np.int64(mask), rng.integers(-7, 7, count)), strict=True)))
    assert_matches_original(model, deployed, feeds)
    with pytest.raises(Exception, match="index=7 is out of range"):
        open_session(deployed, library=True).run(None, feeds[0] | {names[2]: np.full(12, 7)})


def test_indexed_token_of_one_sequence_broadcasts_with_the_mask():
    network = Transformer(PACKABLE_HEADS["last_token"])
    model = network.make_model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "token_batch"
    deployed, _ = deploy(model)
    feed = network.make_feed(model, np.ones((1, 6))) | {model.graph.input[1].name: RIGHT_PADDED}
    assert_matches_original(model, deployed, [feed])


def test_empty_batch_runs():
    network = Transformer(add_masked_mean)
    deployed, _ = deploy(model := network.make_model())
    feed = network.make_feed(model, np.ones((0, 5)))
    assert open_session(deployed, library=True).run(None, feed)[0].shape == (0, WIDTH)


def add_token_convolution(b, x, mask):
    image = b.op("Transpose", x, perm=[0, 2, 1])
    mixed = b.op("Conv", image, b.weight(WIDTH, WIDTH, 3, fan_in=3 * WIDTH), pads=[1, 1])
    return add_masked_mean(b, b.op("Transpose", mixed, perm=[0, 2, 1]), mask)


def add_other_mask_mean(b, x, mask):
    return add_masked_mean(b, x, b.op("Sub", b.const(1, np.int64), mask))


def add_largest_token(b, x, mask):
    index = b.op("ArgMax", b.op("ReduceMax", x, axes=[2], keepdims=0), axis=1, keepdims=0)
    return add_indexed_token(b, x, index, x)


LOOKALIKES = {
    "every token": (Transformer(lambda b, x, mask: x), "has every row"),
    "tokens and pooled": (Transformer(lambda b, x, m: [x, add_masked_mean(b, x, m)]), "every row"),
    "unmasked mean": (
        Transformer(lambda b, x, mask: b.op("ReduceMean", x, axes=[1], keepdims=0)),
        "pools without the mask",
    ),
    "another mask": (Transformer(add_other_mask_mean), "pools without the mask"),
    "rows by another mask": (
        Transformer(lambda b, x, m: add_masked_rows(b, x, b.op("Sub", b.const(1, np.int64), m))),
        "does not mask its rows",
    ),
    "convolution over tokens": (Transformer(add_token_convolution), "reads every row"),
    "sum over tokens": (Transformer(lambda b, x, m: b.op("ReduceSum", x, b.ints(1))), "ReduceSum"),
    "two indices": (
        Transformer(lambda *args: [PACKABLE_HEADS[h](*args) for h in ("last_token", "from_end")]),
        "more than one index",
    ),
    "index from tokens": (Transformer(add_largest_token), "reads every row"),
    "weak fill": (Transformer(fill=-2.0), "masks with -2"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_stays_unpacked(name):
    network, reason = LOOKALIKES[name]
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask is None and reason in region.packing_blocker
    assert_matches_original(model, deployed, [network.make_feed(model, RIGHT_PADDED)])


@pytest.mark.parametrize("first_bias", [float(np.finfo(np.float32).min), -np.inf])
def test_bias_that_can_hide_every_unmasked_key_prevents_packing(first_bias):
    network = Transformer(add_masked_mean, has_bias=True, first_bias=first_bias, fill=-1e9)
    deployed, region = deploy(model := network.make_model())
    assert "has a bias" in region.packing_blocker
    feed = network.make_feed(model, RIGHT_PADDED[[0, 2]])
    feed[model.graph.input[2].name][0] = 0
    assert_matches_original(model, deployed, [feed])


def test_packed_input_may_become_a_constant():
    """onnxruntime folds the residual once it knows the sizes."""
    b, network = Builder(17, sizes=[{"batch": 1, "length": 6}]), Transformer()
    x = b.input("batch", "length", WIDTH)
    sizes = b.op("Shape", x, end=2)
    mask = b.input_with_values(["batch", "length"], RIGHT_PADDED[:1])
    table = b.op("Slice", b.param(1, 6, WIDTH), b.ints(0, 0), sizes)
    attended = b.op("Add", network._add_attention(b, x, mask, None), table)
    case = b.build_case(
        PACKABLE_HEADS["first"](b, network._add_attention(b, attended, mask, None), mask)
    )
    deployed, region = deploy(case.model)
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 1)
    options.add_free_dimension_override_by_name("length", 6)
    (actual,) = onnxopt.session(deployed, device="cpu", options=options).run(None, case.feeds[0])
    assert region.packing_mask
    assert_close(actual, open_session(case.model).run(None, case.feeds[0])[0])


@pytest.mark.parametrize("skip", [[], ["packing"], ["regions"]])
def test_explain_reports_the_stored_regions(skip):
    result = onnxopt.optimize(Transformer().make_model(), device="cpu", skip=skip, measure=False)
    assert onnxopt.explain(result.model, device="cpu").regions == result.explanation.regions


def test_inlining_a_region_removes_its_packing():
    fused = rewrite_model(Transformer(add_masked_mean).make_model()).model
    assert list(inline_regions(form_and_report_regions(fused, ())[0]).graph.node) == list(
        fused.graph.node
    )


def test_explain_says_whether_rows_are_packed(run_cli):
    for network, expected in [
        (Transformer(), "Rows are packed"),
        (LOOKALIKES["unmasked mean"][0], "Padded tokens are computed, because TokenPool"),
    ]:
        onnx.save(network.make_model(), "in.onnx")
        assert expected in run_cli("explain", "in.onnx", "--device", "cpu")[1]
    (region,) = onnxopt.explain(Transformer().make_model(), device="cpu", skip=["packing"]).regions
    assert region.packing_mask is None


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8", "int16", "int8"])
def test_packing_composes_with_precision(precision):
    network = Transformer(add_masked_mean, width=64)
    model, rng = network.make_model(), np.random.default_rng(0)
    masks = [make_random_mask(rng, 6, 12, ["right", "left"]) for _ in range(4)]
    feeds = [network.make_feed(model, mask, seed) for seed, mask in enumerate(masks)]
    result = onnxopt.optimize(
        model, device="cpu", inputs=feeds, precision=precision, tolerance=0.2, measure=False
    )
    assert precision in {node.precision for node in result.precision.nodes}
    assert any(region.packing_mask for region in result.explanation.regions)


def count_pooled_linears(model):
    """The Linears that follow a TokenPool."""
    pooled, count = set(), 0
    for node in iter_fused_nodes(model):
        if node.op_type == "TokenPool" or not pooled.isdisjoint(node.input):
            pooled.update(node.output)
            count += isinstance(read_spec(node), Linear)
    return count


@pytest.mark.parametrize(
    ("head", "linear_count"),
    [
        *[("first", 3), ("final", 3), ("last_token", 3), ("argmax", 4), ("flat_argmax", 4)],
        *[("masked_mean", 0), ("masked_max", 0)],
    ],
)
def test_last_layer_computes_only_the_selected_token(head, linear_count):
    model = Transformer(PACKABLE_HEADS[head]).make_model()
    assert count_pooled_linears(rewrite_model(model).model) == linear_count


@pytest.mark.parametrize("other_use", ["output", "other position"])
def test_selection_stays_after_rows_that_something_else_reads(other_use):
    def add_heads(b, x, mask):
        other = x if other_use == "output" else PACKABLE_HEADS["second"](b, x, mask)
        return [PACKABLE_HEADS["first"](b, x, mask), other]

    network = Transformer(add_heads)
    deployed, _ = deploy(model := network.make_model())
    assert count_pooled_linears(deployed) == 0
    assert_matches_original(model, deployed, [network.make_feed(model, RIGHT_PADDED)])


@pytest.mark.parametrize("shape", [(WIDTH,), (1, 1, WIDTH), (6, WIDTH), (1, 6, WIDTH)])
def test_selection_respects_constant_operands(shape):
    def add_head(b, x, mask):
        y = b.op("Add", b.op("Relu", b.linear(x, WIDTH, WIDTH)), b.param(*shape))
        return PACKABLE_HEADS["second"](b, y, mask)

    network = Transformer(add_head)
    deployed, _ = deploy(model := network.make_model())
    assert_matches_original(model, deployed, [network.make_feed(model, RIGHT_PADDED)])


def make_padded_deberta(head):
    return DebertaLayer(add_head=head, sizes=((9, 7), (3, 40), (4, 150))).make_case()


def test_disentangled_attention_is_packed():
    case, rng = make_padded_deberta(PACKABLE_HEADS["first"]), np.random.default_rng(0)
    deployed, region = deploy(case.model)
    assert region.packing_mask, region.packing_blocker
    for feed in case.feeds:
        feed[region.packing_mask] = np.int64(
            make_random_mask(rng, *feed[region.packing_mask].shape)
        )
    assert_matches_original(case.model, deployed, case.feeds)


@pytest.mark.parametrize("head", ["first", "masked_mean", "masked_rows"])
def test_mask_compared_with_one_is_packed(head):
    """The head reads a token whose mask is 2, which the attention takes for padding."""
    network, rng = Transformer(PACKABLE_HEADS[head], compares_mask=True), np.random.default_rng(0)
    deployed, region = deploy(model := network.make_model())
    assert region.packing_mask, region.packing_blocker
    masks = make_random_mask(rng, 30, 7), 2 * RIGHT_PADDED, RIGHT_PADDED + np.eye(3, 6, 3)
    assert_matches_original(model, deployed, [network.make_feed(model, mask) for mask in masks])


def test_query_mask_is_not_packed_if_the_head_may_read_a_masked_token():
    _, region = deploy(make_padded_deberta(PACKABLE_HEADS["second"]).model)
    assert "attends to the padding too" in region.packing_blocker


@pytest.mark.parametrize("name", ["deberta_optimum", "modernbert_optimum"])
def test_exported_encoder_is_packed_with_zeroed_padding(name):
    model, rng = load_two_layer_model(name), np.random.default_rng(0)
    result = onnxopt.optimize(model, device="cpu", measure=False, padded_outputs="zero")
    assert [bool(region.packing_mask) for region in result.explanation.regions] == [True]
    feed = make_token_feed(make_random_mask(rng, 12, 19, ["right", "left", "gapped", "both"]))
    expected = open_session(model).run(None, feed)[0] * (feed["attention_mask"][..., None] != 0)
    assert_close(open_session(result.model, library=True).run(None, feed)[0], expected)
