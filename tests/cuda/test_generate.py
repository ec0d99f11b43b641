"""`Decoder` on CUDA, with the cache, the inputs and the logits in device memory."""

from collections import Counter

import pytest

import onnxopt
from tests.cuda.harness import ON_HARDWARE, emulator_only
from tests.cuda.region_jobs import count_driver_calls
from tests.support.decoders import PROMPTS, generate_without_cache, make_decoder
from tests.support.models import load_two_layer_model
from tests.support.regions import fuse_with_regions

TOKEN_COUNT = 6


def generate_on_gpu(model):
    decoder = onnxopt.Decoder(model, device="cuda")
    batch = decoder.generate(PROMPTS, max_new_tokens=TOKEN_COUNT)
    single = decoder.generate(PROMPTS[1], max_new_tokens=TOKEN_COUNT)
    return decoder.interface.shares_buffers, batch, single


@pytest.mark.parametrize(
    ("style", "has_mask"), [("concat", True), ("concat", False), ("gqa", True)]
)
def test_tokens_equal_the_original_on_the_cpu(gpu_for, style, has_mask):
    gpu = gpu_for("sm_90", allow_other_arch=True)
    model = make_decoder(style, has_mask=has_mask)
    expected = [generate_without_cache(model, prompt, TOKEN_COUNT) for prompt in PROMPTS]
    actual = gpu.apply(generate_on_gpu, fuse_with_regions(model)[1])
    assert actual == (has_mask, expected, expected[1])
    if not ON_HARDWARE:
        assert any("attention" in launch.kernel for launch in gpu.read_launches())


def count_calls_per_token(model, prompts):
    counts, before = [], count_driver_calls()
    for _ in onnxopt.Decoder(model, device="cuda").stream(prompts, max_new_tokens=10):
        counts.append(count_driver_calls() - before)
        before = count_driver_calls()
    return counts


@emulator_only
def test_decode_steps_of_two_layers_reuse_one_graph(gpu_for):
    model = fuse_with_regions(load_two_layer_model("llama_cache_optimum_half"))[1]
    gpu = gpu_for("sm_90")
    counts = gpu.apply(count_calls_per_token, model, PROMPTS)
    assert sum(counts, Counter())["cuGraphInstantiateWithFlags"] == 1
    for calls in counts[3:]:
        assert calls["cuGraphLaunch"] == 1 and not calls["cuLaunchKernelEx"], calls
    kernels = [launch.kernel for launch in gpu.read_launches() if launch.replayed]
    step_count = sum(calls["cuGraphLaunch"] for calls in counts)
    # Besides five kernels a layer: the embedding, the rotary tables and the head.
    assert len(kernels) <= step_count * (2 * 5 + 3), kernels
