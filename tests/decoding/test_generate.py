from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxopt
from onnxopt import OnnxoptError
from onnxopt.decoding import state
from tests.support.decoders import (
    MAX_LENGTH,
    PROMPTS,
    VOCABULARY_SIZE,
    generate_without_cache,
    make_decoder,
)
from tests.support.models import make_mlp_case
from tests.support.regions import fuse_with_regions

VARIANTS = {
    "concat": {},
    "no_positions": {"has_positions": False},
    "no_mask": {"has_mask": False},
    "last_logits_only": {"has_last_logits_only": True},
    "unnamed_presents": {"present_names": ("cat_2", "cat_1")},
    "gqa": {"style": "gqa"},
    "gqa_float16": {"style": "gqa", "dtype": np.float16},
    "gqa_last_logits_only": {"style": "gqa", "has_last_logits_only": True},
}


def load_decoder(model):
    return onnxopt.Decoder(model, device="cpu", threads=1)


@pytest.fixture(scope="module", params=["concat", "gqa", "optimized"])
def decoder(request):
    if request.param == "optimized":
        return load_decoder(fuse_with_regions(make_decoder())[1])
    return load_decoder(make_decoder(request.param))


@pytest.mark.parametrize("chunk_token_count", [2, 512])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tokens_equal_those_without_a_cache(variant, chunk_token_count, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_TOKEN_COUNT", chunk_token_count)
    model = make_decoder(**VARIANTS[variant])
    expected = [generate_without_cache(model, prompt, 9) for prompt in PROMPTS]
    assert min(len(set(tokens)) for tokens in expected) > 2
    decoder = load_decoder(model)
    assert decoder.interface.shares_buffers == variant.startswith("gqa")
    assert decoder.generate(PROMPTS, max_new_tokens=9) == expected
    assert [decoder.generate(prompt, max_new_tokens=9) for prompt in PROMPTS] == expected


@pytest.mark.parametrize("variant", ["concat", "last_logits_only", "no_positions", "gqa"])
def test_optimized_decoder_shares_its_cache_and_gives_the_original_tokens(variant, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_TOKEN_COUNT", 6)
    model = make_decoder(**VARIANTS[variant])
    expected = [generate_without_cache(model, prompt, 9) for prompt in PROMPTS]
    decoder = load_decoder(fuse_with_regions(model)[1])
    assert decoder.interface.shares_buffers
    assert decoder.interface.max_length == load_decoder(model).interface.max_length
    assert decoder.generate(PROMPTS, max_new_tokens=9) == expected
    assert [decoder.generate(prompt, max_new_tokens=9) for prompt in PROMPTS] == expected


@pytest.mark.parametrize("is_optimized", [False, True])
def test_rotary_tables_are_selected_by_each_whole_prompt(is_optimized, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_TOKEN_COUNT", 4)
    model = make_decoder("gqa", short_length=12)
    prompts = [*PROMPTS, list(range(20, 35))]  # no generation crosses short_length
    expected = [generate_without_cache(model, prompt, 6) for prompt in prompts]
    decoder = load_decoder(fuse_with_regions(model)[1] if is_optimized else model)
    assert [decoder.generate(prompt, max_new_tokens=6) for prompt in prompts] == expected
    assert decoder.generate(prompts, max_new_tokens=6) == expected
    assert decoder.generate([PROMPTS[1]] * 2, max_new_tokens=6) == [expected[1]] * 2


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=12), min_size=1, max_size=4))
def test_batch_equals_separate_calls_on_a_reused_cache(decoder, prompts):
    expected = [decoder.generate(prompt, max_new_tokens=5) for prompt in prompts]
    assert decoder.generate(prompts, max_new_tokens=5) == expected


def test_generate_takes_a_path_and_arrays(tmp_path):
    onnx.save(model := make_decoder(), tmp_path / "model.onnx")
    prompts = np.array([[1, 2], [3, 4]], np.int32)
    tokens = onnxopt.generate(tmp_path / "model.onnx", prompts, max_new_tokens=3, device="cpu")
    assert tokens == [generate_without_cache(model, prompt, 3) for prompt in prompts]
    assert type(tokens[0][0]) is int


def test_cache_with_another_consumer_is_not_shared():
    model = make_decoder("gqa")
    model.graph.node.append(onnx.helper.make_node("Shape", ["past_key_values.0.key"], ["sizes"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("sizes", 7, [4]))
    decoder = load_decoder(model)
    assert not decoder.interface.shares_buffers
    expected = [generate_without_cache(model, prompt, 6) for prompt in PROMPTS]
    assert decoder.generate(PROMPTS, max_new_tokens=6) == expected


def test_prefill_runs_are_bounded_by_the_chunk_size(decoder, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_TOKEN_COUNT", 8)
    shapes, run = [], state.DecodingState._run

    def record_run(*arguments):
        outputs = run(*arguments)
        shapes.append(outputs[0].shape())
        return outputs

    monkeypatch.setattr(state.DecodingState, "_run", record_run)
    decoder.generate([[1] * 30, [2] * 11], max_new_tokens=1)
    assert max(np.prod(shape) for shape in shapes) == 8 * VOCABULARY_SIZE


def test_each_sequence_ends_with_its_first_eos_token(decoder):
    full = decoder.generate(PROMPTS, max_new_tokens=9)
    eos_ids = {full[0][2], full[1][5]}
    ends = [next((i + 1 for i, t in enumerate(row) if t in eos_ids), 9) for row in full]
    expected = [row[:end] for row, end in zip(full, ends, strict=True)]
    assert decoder.generate(PROMPTS, max_new_tokens=9, eos_token_id=eos_ids) == expected
    steps = list(decoder.stream(PROMPTS[:2], max_new_tokens=9, eos_token_id=eos_ids))
    assert len(steps) == max(ends[:2]) and None in steps[-1]
    assert decoder.generate(PROMPTS[0], max_new_tokens=9, eos_token_id=full[0][0]) == full[0][:1]
    assert decoder.generate(PROMPTS, max_new_tokens=0) == [[], [], []]


def test_interleaved_streams_and_threads_do_not_share_a_cache(decoder):
    expected = [decoder.generate(prompt, max_new_tokens=9) for prompt in PROMPTS]
    next(decoder.stream([7], max_new_tokens=9))  # abandoned
    steps = zip(*(decoder.stream(prompt, max_new_tokens=9) for prompt in PROMPTS), strict=True)
    assert np.transpose(list(steps)).tolist() == expected
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(lambda prompt: decoder.generate(prompt, max_new_tokens=9), PROMPTS * 8)
        assert list(actual) == expected * 8


def test_seed_makes_sampling_repeatable(decoder):
    def sample(prompt, seed):
        return decoder.generate(prompt, max_new_tokens=12, temperature=3, seed=seed)

    first, second = sample([[1], [1]], 0)
    assert first == sample([1], 0) and first != second and first != sample([1], 1)


def test_context_may_be_filled_but_not_exceeded(decoder):
    assert len(decoder.generate([1] * (MAX_LENGTH - 2), max_new_tokens=3)) == 3
    with pytest.raises(
        OnnxoptError, match="38 tokens and max_new_tokens=4 exceed the 40 positions"
    ):
        decoder.stream([1] * (MAX_LENGTH - 2), max_new_tokens=4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([[1], []], {}, r"prompt\[1\] is empty"),
        ("text", {}, "prompt has dtype <U1"),
        (5, {}, "prompt has the type int"),
        ([1.5], {}, "prompt has dtype float64"),
        ([[[1]]], {}, r"prompt\[0\] has dtype int64 and shape \(1, 1\)"),
        ([1, 100], {}, r"token id 100, outside the vocabulary \[0, 100\)"),
        ([-1], {}, "token id -1"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens=-1 is invalid"),
        ([1], {"eos_token_id": "</s>"}, "eos_token_id='.' is invalid"),
        ([1], {"temperature": float("nan")}, "temperature=nan is invalid"),
        ([1], {"top_k": 0}, "top_k=0 is invalid"),
        ([1], {"top_p": 0}, "top_p=0 is invalid"),
        ([1], {"seed": -1}, "seed=-1 is invalid"),
        ([1], {"extra_inputs": {"pixels": [1]}}, "extra_inputs has 'pixels'"),
    ],
)
def test_invalid_argument_is_rejected_before_the_first_token(decoder, prompt, options, message):
    with pytest.raises(OnnxoptError, match=message):
        decoder.stream(prompt, **{"max_new_tokens": 1} | options)


def test_extra_input_is_required_with_a_row_per_prompt():
    model = make_decoder("gqa")
    model.graph.node[-1].output[0] = "unbiased"
    model.graph.node.append(onnx.helper.make_node("Add", ["unbiased", "bias"], ["logits"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("bias", 1, ["batch", 1, 100]))
    decoder, bias = load_decoder(model), 1e3 * np.eye(100)[[7, 9], None]
    tokens = decoder.generate(PROMPTS[:2], max_new_tokens=2, extra_inputs={"bias": bias})
    assert tokens == [[7, 7], [9, 9]]
    with pytest.raises(OnnxoptError, match=r"'bias' .* is missing from extra_inputs"):
        decoder.generate([1], max_new_tokens=2)
    with pytest.raises(OnnxoptError, match="one row for each of the 1 prompts"):
        decoder.generate([1], max_new_tokens=2, extra_inputs={"bias": bias})


def test_failed_run_raises_an_onnxopt_error():
    decoder = load_decoder(make_decoder(has_positions=False))  # so the table's size is not known
    with pytest.raises(OnnxoptError, match="Generation with The model failed: "):
        decoder.generate([1], max_new_tokens=2 * MAX_LENGTH)


def test_model_that_is_not_a_decoder_is_rejected():
    without_cache, static = make_decoder(), make_decoder()
    del without_cache.graph.output[1:]
    static.graph.input[2].type.tensor_type.shape.dim[2].dim_value = 64
    for model, message in (
        (make_mlp_case().model, "not a decoder: it has no input 'input_ids'"),
        (without_cache, "not a decoder with a key-value cache"),
        (static, "batchx2x64x16, and generation needs a dynamic length"),
    ):
        with pytest.raises(OnnxoptError, match=message):
            load_decoder(model)
