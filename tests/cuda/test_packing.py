"""Token packing on CUDA: whole models give the results of the unfused graph for every mask."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.cuda.planning.gemm_variants import ceil_div
from tests.cuda import jobs, region_jobs
from tests.cuda.harness import ON_HARDWARE, PDL_VARIABLE, emulator_only
from tests.cuda.test_packed_kernels import MIN_PACKED_ROWS_PER_SM
from tests.cuda.test_region import assert_one_graph_launch
from tests.support.deberta import DebertaLayer
from tests.support.models import load_two_layer_model, make_token_feed
from tests.support.packing import (
    MASK_KINDS,
    PACKABLE_HEADS,
    Transformer,
    add_last_token,
    make_random_mask,
)
from tests.support.regions import fuse_with_regions, list_ops
from tests.support.rotary import Rope
from tests.support.running import assert_close, open_session

FLOAT16_TOLERANCE = 5e-3
HALF = Transformer(PACKABLE_HEADS["masked_mean"], np.float16)
NETWORKS = {
    **{name: replace(HALF, head=head) for name, head in PACKABLE_HEADS.items()},
    "gathered": Transformer(PACKABLE_HEADS["gathered"]),  # its Mul needs a CPU kernel
    "causal_bias": replace(HALF, is_causal=True, has_bias=True),
    "rotary": replace(HALF, head=add_last_token, is_causal=True, rope=Rope()),
    "soft_float32": replace(
        HALF, dtype=np.float32, is_additive=True, mask_dtype=np.float32, fill=-1e9
    ),
}


def deploy_model(gpu, model):
    _, deployed = fuse_with_regions(model)
    for node in deployed.graph.node:
        if not node.domain:  # the emulator cannot run onnxruntime's own kernels
            node.metadata_props.add(key="layer_ann", value="host")
    gpu.apply(onnxopt.library_path, deployed)
    return deployed


def deploy(gpu, network):
    model = network.make_model()
    return model, deploy_model(gpu, model)


def make_masks(gpu, lengths, kinds=MASK_KINDS):
    """Each has enough rows to be packed."""
    rng, min_rows = np.random.default_rng(0), MIN_PACKED_ROWS_PER_SM * gpu.sm_count
    return [make_random_mask(rng, 3 + ceil_div(min_rows, n), n, kinds) for n in lengths]


def count_packed_runs(gpu):
    return [launch.kernel for launch in gpu.read_launches()].count("onnxopt_row_map")


@pytest.mark.parametrize("name", NETWORKS)
def test_random_masks_give_the_original_results(gpu, name):
    network = NETWORKS[name]
    model, deployed = deploy(gpu, network)
    masks = make_masks(gpu, [2, 7, 7, 7, 19, 70])
    feeds = [network.make_feed(model, mask, seed) for seed, mask in enumerate(masks)]
    outputs = gpu.call(jobs.run_each, deployed, feeds, use_tf32=0)
    reference = open_session(model, optimizations=False)
    tolerance = FLOAT16_TOLERANCE if network.dtype == np.float16 else None
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_close(actual, reference.run(None, feed)[0], tolerance)
    assert ON_HARDWARE or count_packed_runs(gpu) == len(feeds)


@pytest.mark.parametrize("name", ["llama_dynamo", "qwen3_dynamo_half"])
def test_exported_rotary_model_gives_the_original_results(gpu_for, name):
    gpu, model = gpu_for("sm_90"), load_two_layer_model(name)
    deployed = deploy_model(gpu, model)
    feeds = list(map(make_token_feed, make_masks(gpu, [7, 19], ["right", "left", "gapped"])))
    outputs = gpu.call(jobs.run_each, deployed, feeds, use_tf32=0)
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_close(actual, open_session(model, optimizations=False).run(None, feed)[0])
    assert ON_HARDWARE or count_packed_runs(gpu) == len(feeds)


@pytest.mark.parametrize("head", ["first", "argmax", "masked_mean", "masked_max", "masked_rows"])
def test_padded_rows_are_not_read(gpu, head):
    model, deployed = deploy(gpu, NETWORKS[head])
    (mask,) = make_masks(gpu, [12], ["right"])
    feed, reference = NETWORKS[head].make_feed(model, mask), open_session(model)
    (expected,) = reference.run(None, feed)
    feed[model.graph.input[0].name][mask == 0] = np.nan
    assert np.isnan(reference.run(None, feed)[0]).any()
    assert_close(gpu.call(jobs.run_each, deployed, [feed])[0], expected, FLOAT16_TOLERANCE)


@pytest.mark.parametrize("uses_pdl", [True, False])
def test_one_graph_serves_every_mask_of_a_shape(gpu, uses_pdl):
    model, deployed = deploy(gpu, HALF)
    assert list_ops(deployed.graph) == ["Region"]
    feeds = [HALF.make_feed(model, mask) for mask in make_masks(gpu, [9] * 6)]
    environment = {PDL_VARIABLE: f"{uses_pdl:d}"}
    results = gpu.call(region_jobs.run_and_count_calls, deployed, feeds, environment=environment)
    for feed, (actual, _) in zip(feeds, results, strict=True):
        assert_close(actual, open_session(model).run(None, feed)[0], FLOAT16_TOLERANCE)
    calls = [run_calls for _, run_calls in results]
    assert_one_graph_launch(calls[-1])
    if not ON_HARDWARE:
        assert sum(run_calls["cuGraphInstantiateWithFlags"] for run_calls in calls[3:]) == 0
        assert not any("Synchronize" in name or "DtoH" in name for name in calls[-1])
        assert count_packed_runs(gpu) == len(feeds)


@emulator_only
def test_only_pack_rows_interrupts_the_pdl_chain(gpu_for):
    gpu = gpu_for("sm_90")
    model, deployed = deploy(gpu, HALF)
    gpu.call(jobs.run_each, deployed, [HALF.make_feed(model, *make_masks(gpu, [9]))])
    assert [x.kernel for x in gpu.read_launches() if not x.dependent] == ["onnxopt_pack_rows"]


@emulator_only
def test_packing_starts_at_the_minimum_row_count(gpu):
    model, deployed = deploy(gpu, HALF)
    min_rows = MIN_PACKED_ROWS_PER_SM * gpu.sm_count
    for length, packed_run_count in (min_rows - 1, 0), (min_rows, 1):
        feed = HALF.make_feed(model, np.arange(length)[None] < 5)
        (actual,) = gpu.call(jobs.run_each, deployed, [feed])
        assert_close(actual, open_session(model).run(None, feed)[0], FLOAT16_TOLERANCE)
        assert count_packed_runs(gpu) == packed_run_count


def optimize_to_fp8(mask):
    network = replace(HALF, width=64)
    model = network.make_model()
    feeds = [network.make_feed(model, mask, seed) for seed in range(2)]
    result = onnxopt.optimize(
        model, device="cuda", inputs=feeds, measure=False, precision="fp8", tolerance=0.2
    )
    return result.check.passed


@emulator_only
def test_optimize_checks_packed_fp8_model(gpu_for):
    gpu = gpu_for("sm_90")
    (mask,) = make_masks(gpu, [12], ["right", "left"])
    assert gpu.apply(optimize_to_fp8, mask)
    kernels = [launch.kernel for launch in gpu.read_launches()]
    assert ("onnxopt_pack_rows", "onnxopt_quantize") in pairwise(kernels)


def test_disentangled_attention_is_packed(gpu_for):
    gpu = gpu_for("sm_90")
    masks = make_masks(gpu, [7, 7, 7, 70])
    case = DebertaLayer(
        add_head=PACKABLE_HEADS["first"], sizes=[m.shape for m in masks]
    ).make_case()
    deployed = deploy_model(gpu, case.model)
    for feed, mask in zip(case.feeds, masks, strict=True):
        feed[case.model.graph.input[1].name] = np.int64(mask)
    outputs = gpu.call(jobs.run_each, deployed, case.feeds, use_tf32=0)
    for feed, actual in zip(case.feeds, outputs, strict=True):
        assert_close(actual, open_session(case.model, optimizations=False).run(None, feed)[0])
    assert ON_HARDWARE or count_packed_runs(gpu) == len(masks)
