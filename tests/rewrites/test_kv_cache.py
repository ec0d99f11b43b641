"""Key-value caches fuse into CachedAttention, and share buffers only where that is harmless."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.schema import CachedAttention, CacheKind, RotaryTables
from onnxopt.inputs.configs import INPUT_CONFIGS
from onnxopt.rewrites.regions.conversion import form_regions
from tests.support.builder import Builder, Case
from tests.support.cache_graphs import STEPS, CacheLayers, UncroppedCacheLayers
from tests.support.decoder_feeds import generate_tokens, list_step_feeds, make_left_padded_mask
from tests.support.models import load_two_layer_model
from tests.support.running import (
    assert_close,
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)
from tests.support.size_variants import iter_accepted_feeds

LAYER = ["Linear", "CachedAttention", "Linear", "Linear", "Linear"]
SHARED = {"cache": CacheKind.CONCAT_OR_SHARED, "causal": "end", "mask": "keys"}
# By graph: the attributes of its first layer's node.
EXPORTS = {
    "llama_cache_optimum": SHARED | {"rotary_size": 16, "has_half_tables": True},
    "llama_cache_optimum_half": SHARED | {"rotary_size": 16, "output_type": "f16"},
    "llama_cache_dynamo": SHARED | {"rotary_size": 16, "key_value_heads": 4},
    "qwen3_cache_dynamo": SHARED | {"has_norm": True},
    "neox_cache_optimum": SHARED | {"rotary_size": 4, "value_offset": 128},
    "gptj_cache_optimum": SHARED | {"is_interleaved": True, "causal_uses_mask_columns": True},
    "gemma2_cache_dynamo": SHARED | {"head_size": 256, "sliding_window": 4, "softcap": 50},
    "gemma3_cache_optimum": SHARED | {"sliding_window": 4, "has_norm": True},
    "gpt2_cache_dynamo": SHARED,
    "gpt2_cache_optimum": {"cache": CacheKind.CONCAT, "mask": "full"},
}


def list_cached_specs(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, CachedAttention)]


def has_irregular_cache(feed):
    """Whether the feed is one of those that the rules' documentation exempts."""
    pasts = [x.shape for name, x in feed.items() if name.startswith("past")]
    batch, length = feed["input_ids"].shape
    has_one_key = min(shape[2] for shape in pasts) + length <= 1
    if has_one_key and len({shape[2] for shape in pasts}) > 1:
        return True
    return batch * length == 0 or any(shape[0] == 0 for shape in pasts)


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_decoder_fuses_and_keeps_its_tokens(name):
    model = load_two_layer_model(name)
    drawn = [feed for feed, _ in iter_accepted_feeds(model, 60) if not has_irregular_cache(feed)]
    result = rewrite_and_verify(Case(model, list_step_feeds(model) + drawn))
    first, second = list_cached_specs(result)
    assert {key: getattr(first, key) for key in EXPORTS[name]} == EXPORTS[name]
    assert (second.cache, second.causal, second.mask) == (first.cache, first.causal, first.mask)
    if name.startswith(("llama", "qwen3", "neox")):
        ops = [op for op in list_fused_ops(result) if op in LAYER]
        assert ops == [*LAYER * 2, "Linear"] and len(result.model.graph.node) == len(ops) + 2
        assert [node.op_type for node in form_regions(result.model).graph.node] == ["Region"]
    assert bool(first.rotary_size) == (RotaryTables.__name__ in list_fused_ops(result))

    if first.output_type == "f16":
        return  # its rounding may swap two nearly equal logits
    original, fused = open_session(model), open_session(form_regions(result.model), library=True)
    for mask in make_left_padded_mask(3, 0), make_left_padded_mask(5, 0, 3):
        expected = generate_tokens(model, original, mask, 8)
        for capacity in (None, 12)[: 1 + (first.cache is CacheKind.CONCAT_OR_SHARED)]:
            np.testing.assert_array_equal(
                generate_tokens(model, fused, mask, 8, capacity), expected
            )


def test_merged_decoder_fuses_in_both_branches():
    model = load_two_layer_model("whisper_cache_optimum")
    result = rewrite_and_verify(Case(model, list_step_feeds(model)))
    (branches,) = (node.attribute for node in result.model.graph.node if node.op_type == "If")
    ops = {branch.name: [node.op_type for node in branch.g.node] for branch in branches}
    assert [ops[f"{x}_branch"].count("CachedAttention") for x in ("then", "else")] == [2, 4]
    assert not {"Transpose", "Softmax", "MatMul"} & {*ops["then_branch"], *ops["else_branch"]}
    sessions = open_session(model), open_session(form_regions(result.model), library=True)
    mask = make_left_padded_mask(3, 0, 0)
    np.testing.assert_array_equal(*(generate_tokens(model, x, mask, 6) for x in sessions))


def test_default_check_takes_a_decode_step():
    result = onnxopt.optimize(load_two_layer_model("llama_cache_dynamo"), threads=1)
    assert result.check.passed and not result.check.skipped_samples
    assert result.check.samples == len(INPUT_CONFIGS) + 1


def test_lower_precision_keeps_the_cache_in_float32():
    model = load_two_layer_model("llama_cache_dynamo")
    options = {"precision": "fp16", "threads": 1, "measure": False}
    result = onnxopt.optimize(model, inputs=list_step_feeds(model)[4], **options)
    assert result.check.passed
    assert {spec.output_type for spec in list_cached_specs(result)} == {"f32"}
    assert "f16" in {getattr(spec, "weight_type", None) for spec in list_specs(result.model)}


@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("layers_class", [CacheLayers, UncroppedCacheLayers])
def test_layer_with_another_past_length_keeps_the_first_layers_diagonal(layers_class, window):
    steps = [*STEPS, (2, 3, 5, 1), (2, 3, 40, 0), (1, 1, 9, 4)]
    if layers_class is UncroppedCacheLayers:
        steps += (2, 3, 1, 5), (2, 2, 0, 40)
    result = rewrite_and_verify(layers_class(tuple(steps), window).make_case())
    specs = list_cached_specs(result)
    if layers_class is UncroppedCacheLayers and window:  # a mask of one column would disable it
        assert [spec.mask for spec in specs] == ["full"] * 2
        return
    assert not list_standard_ops(result)
    assert [(spec.sliding_window, spec.has_past_reference) for spec in specs] == [
        (window, False),
        (window, True),
    ]


def test_past_without_rows_may_have_any_batch_size():
    case = CacheLayers(((3, 4, 0, 0),)).make_case()
    case.feeds[0] |= {name: x[:1] for name, x in case.feeds[0].items() if x.ndim == 4}
    assert len(list_cached_specs(rewrite_and_verify(case))) == 2


def test_one_key_that_the_original_broadcasts_is_an_error():
    result = rewrite_and_verify(CacheLayers().make_case())
    case = CacheLayers(((2, 1, 0, 3),)).make_case()
    open_session(case.model).run(None, case.feeds[0])
    with pytest.raises(Exception, match="has 3 rows, but the past that sizes the mask has 0"):
        open_session(result.model, library=True).run(None, case.feeds[0])


class RightAlignedMask(CacheLayers):
    def slice_mask(self, visible, key_count):
        b = self.b
        return b.op("Slice", visible, b.op("Neg", key_count), b.ints(2**62), b.ints(3))


class NewRowsFirst(CacheLayers):
    def add_present(self, past, new):
        return super().add_present(new, past)


class ReversedValues(CacheLayers):
    def read_values(self, present):
        return self.b.op("Slice", present, *map(self.b.ints, (-1, -(2**62), 2, -1)))


class TruncatedPresent(CacheLayers):
    def list_outputs(self, x, presents):
        b = self.b
        return x, *presents[:3], b.op("Slice", presents[3], *map(b.ints, (-2, 2**62, 2)))


class PastValuesAreRead(CacheLayers):
    def list_outputs(self, x, presents):
        return x, *presents, self.b.op("Neg", self.pasts[3])


class PastShapeIsAnOutput(CacheLayers):
    def list_outputs(self, x, presents):
        return x, *presents, self.b.op("Shape", self.pasts[1])


class PresentIsRead(CacheLayers):
    def list_outputs(self, x, presents):
        return x, *presents, self.b.op("Neg", presents[0])


class MaskReadsPresent(CacheLayers):
    def add_present(self, past, new):
        self.present = super().add_present(past, new)
        return self.present

    def slice_mask(self, visible, key_count):
        first_column = self.b.op("Gather", self.present, self.b.ints(0), axis=3)
        return self.b.op("Greater", self.b.op("Transpose", first_column, perm=[0, 1, 3, 2]), 0.0)


# By class: the masks of the CachedAttention nodes, and a near miss.
LOOKALIKES = {
    RightAlignedMask: (["full"] * 2, ""),
    NewRowsFirst: ([], "may differ in shape"),
    ReversedValues: ([], "may read other rows"),
    MaskReadsPresent: ([], "computed from the present"),
    TruncatedPresent: (["keys"] * 2, "is not only an output"),
    PresentIsRead: (["keys"] * 2, "is not only an output"),
    PastValuesAreRead: (["keys"] * 2, "cannot be one buffer, because Neg"),
    PastShapeIsAnOutput: (["keys"] * 2, "cannot be one buffer, because Shape"),
}


@pytest.mark.parametrize("layers_class", LOOKALIKES)
def test_lookalike_shares_no_buffer(layers_class):
    masks, reason = LOOKALIKES[layers_class]
    result = rewrite_and_verify(layers_class((*STEPS, (2, 3, 5, 1))).make_case())
    assert [(spec.cache, spec.mask) for spec in list_cached_specs(result)] == [
        (CacheKind.CONCAT, mask) for mask in masks
    ]
    assert reason in join_reasons(result)


class PositionsAreAnOutput(CacheLayers):
    def list_outputs(self, x, presents):
        return x, *presents, self.add_range(self.start, self.b.op("Add", self.start, self.length))


def test_past_length_follows_the_mask_only_in_a_shared_buffer():
    case = PositionsAreAnOutput().make_case()
    _, mask, *pasts = case.feeds[1]
    wide = case.feeds[1] | {mask: np.ones((2, 11), np.int64)}
    result = rewrite_and_verify(Case(case.model, [*case.feeds, wide]))
    expected = open_session(case.model).run(None, case.feeds[1])

    session = open_session(result.model, library=True)
    binding, outputs = session.io_binding(), [output.name for output in case.model.graph.output]
    buffers = {
        name: np.pad(case.feeds[1][name], [(0, 0), (0, 0), (0, 5), (0, 0)]) for name in pasts
    }
    for name, values in (case.feeds[1] | buffers).items():
        binding.bind_cpu_input(name, values)
    for name in outputs[0], outputs[-1]:
        binding.bind_output(name)
    for name, x in zip(outputs[1:-1], buffers.values(), strict=True):
        binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    context, positions = (value.numpy() for value in binding.get_outputs()[:2])
    assert_close(context, expected[0])
    assert positions.tolist() == expected[-1].tolist() == [6]


@pytest.mark.parametrize("opset", [23, 24])
def test_attention_op_with_a_past_and_a_mask_fuses(opset):
    sizes = [{"B": 2, "S": 3, "P": 0}, {"B": 2, "S": 1, "P": 6}, {"B": 1, "S": 4, "P": 2}]
    b = Builder(opset, sizes=sizes)
    x, pasts = b.input("B", "S", 32), [b.input("B", 1, "P", 16) for _ in "kv"]
    masks = [b.random(s["B"], 1, s["S"], s["P"] + s["S"]) > -0.5 for s in sizes]
    mask = b.input_with_values(["B", 1, "S", "T"], *masks)
    operands = *(b.linear(x, 32, width) for width in (32, 16, 16)), mask, *pasts
    options = {"q_num_heads": 2, "kv_num_heads": 1, "is_causal": 1, "softcap": 1.5}
    case = b.build_case(*b.multi_output_op("Attention", 3, *operands, **options))
    for output, rank in zip(case.model.graph.output, (3, 4, 4), strict=True):
        output.CopyFrom(b.value_info(output.name, [None] * rank))
    result = rewrite_and_verify(case)
    assert [node.op_type for node in result.model.graph.node] == ["Linear", "CachedAttention"]
