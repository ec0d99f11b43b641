"""An optimized model runs on every input that the original runs on, with the same result."""

import pytest

from onnxopt.custom_ops.schema import Attention, Norm
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Case
from tests.support.models import ROTARY_MODELS, load_two_layer_model
from tests.support.running import list_fused_ops, list_specs, rewrite_and_verify
from tests.support.size_variants import (
    SIZE_VARIANTS,
    iter_accepted_feeds,
    make_open_head_count_case,
)

DRAW_COUNT = 150


def list_accepted_feeds(model):
    feeds = [feed for feed, _ in iter_accepted_feeds(model, DRAW_COUNT)]
    assert len(feeds) >= DRAW_COUNT // 10
    return feeds


@pytest.mark.parametrize("name", SIZE_VARIANTS)
def test_rewrite_keeps_outputs_at_drawn_sizes(name):
    make_case, fused_op = SIZE_VARIANTS[name]
    model = make_case().model
    # onnxruntime's NCHWc pools crash on an empty output, in the original model too.
    case = Case(model, list_accepted_feeds(model))
    result = rewrite_and_verify(case, optimizes_definitions=fused_op != "Pool")
    assert fused_op in list_fused_ops(result)


@pytest.mark.parametrize("name", ["bert_ts", "bert_dynamo_half", "gpt2_ts", "gpt2_dynamo_half"])
def test_exported_transformer_keeps_outputs_at_drawn_sizes(name):
    model = load_two_layer_model(name)
    result = rewrite_and_verify(Case(model, list_accepted_feeds(model)))
    assert all(node.domain for node in result.model.graph.node)


@pytest.mark.parametrize("name", ["deberta_optimum", "modernbert_optimum"])
def test_exported_encoder_keeps_outputs_at_drawn_sizes(name):
    model = load_two_layer_model(name)
    result = rewrite_and_verify(Case(model, list_accepted_feeds(model)))
    assert list_fused_ops(result).count("Attention") == 2


@pytest.mark.parametrize("name", ROTARY_MODELS)
def test_exported_rotary_model_keeps_outputs_at_drawn_sizes(name):
    model = load_two_layer_model(name)
    assert "Rotary" in list_fused_ops(rewrite_and_verify(Case(model, list_accepted_feeds(model))))


@pytest.mark.parametrize(
    ("name", "indexing", "causal_uses_mask_columns"),
    [
        ("padding mask", "broadcast", False),
        ("row-indexed mask", "rows", True),
        ("flat-indexed mask", "flat", False),
        ("reshaped mask", "reshaped", False),
    ],
)
def test_attention_reads_key_mask_as_the_graph_does(name, indexing, causal_uses_mask_columns):
    specs = list_specs(rewrite_model(SIZE_VARIANTS[name][0]().model).model)
    (spec,) = (spec for spec in specs if isinstance(spec, Attention))
    assert (spec.causal, spec.mask, spec.mask_indexing) == ("start", "keys", indexing)
    assert spec.causal_uses_mask_columns == causal_uses_mask_columns


def test_attention_stays_if_no_node_enforces_the_head_count():
    model = make_open_head_count_case(has_projection=False).model
    feeds = list_accepted_feeds(model)
    assert any(x.size and x.shape[1] != mask.shape[1] for x, mask in map(dict.values, feeds))
    assert "Attention" not in list_fused_ops(rewrite_and_verify(Case(model, feeds)))


def test_norm_counts_positions_by_the_term_that_the_graph_does():
    (spec,) = list_specs(rewrite_model(SIZE_VARIANTS["embeddings"][0]().model).model)
    assert isinstance(spec, Norm)
    assert (spec.terms[-1].kind, spec.length_term) == ("position", 1)
