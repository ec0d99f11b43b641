"""The Attention kernels' results, in onnxruntime's CUDA provider."""

import itertools

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.planners import attention
from onnxopt.custom_ops.schema import Format, HeadLayout, MaskKind
from tests.cuda import jobs
from tests.cuda.attention_builds import BUILDS, AttentionRunner, assert_matches, list_configs
from tests.cuda.harness import ON_HARDWARE
from tests.support.attention import LOWEST, PADDINGS

PADDING_COUNT = len(PADDINGS)


def parametrize_configs(*builds):
    cases = [
        pytest.param((build, index), id=f"{build}-{config.name}")
        for build in builds
        for index, config in enumerate(list_configs(BUILDS[build][1], BUILDS[build][0]))
    ]
    return pytest.mark.parametrize("runner", cases, indirect=True)


@pytest.fixture
def runner(request, gpu_for):
    return AttentionRunner(gpu_for, *request.param)


def round_score_inputs(feed):
    """Makes the scores multiples of 1/8, so that adding a fill of some thousands is exact."""
    return feed | {name: np.round(feed[name]) for name in ("query", "key", "bias") if name in feed}


@pytest.mark.sanitize
@parametrize_configs(*BUILDS)
def test_attention_lengths_at_tile_boundaries(runner):
    case, rows, keys = runner.make_case(), runner.config.block_m, runner.config.block_n
    sizes = [(1, 1), (rows - 1, keys + 1), (rows, keys), (rows + 1, 2 * keys - 1), (3, 0), (0, 3)]
    runner.check(case, [case.make_feed(2, *size) for size in sizes])
    runner.gpu.assert_launched([f"onnxopt_attention_{runner.config.name}"] * (len(sizes) - 1))


@parametrize_configs("bert", "llama", "biased", "wide_f32", "weighted", "gpt2", "weighted_window")
def test_attention_paddings_and_fills(runner):
    for seed, fill in enumerate([LOWEST, -np.inf, -65504.0, -1e4, 2.0]):
        case = runner.make_case(seed, fill=fill, weight_fill=max(fill, LOWEST))
        feed = case.make_feed(PADDING_COUNT, 19, 3 * runner.config.block_n + 6)
        runner.check(case, [round_score_inputs(feed)])


@pytest.mark.parametrize("zeros_only_masked_rows", [False, True])
@parametrize_configs("biased")
def test_attention_zeroed_rows_keep_nan_of_values(runner, zeros_only_masked_rows):
    case = runner.make_case(fill=-np.inf, zeros_only_masked_rows=zeros_only_masked_rows)
    feeds = [case.make_feed(1, *size) for size in ((19, 30), (7, 12 * runner.config.block_n))]
    for feed in feeds:
        feed["query"][0, 0, 0] = feed["value"][0, 0, 41] = np.nan
    runner.check(case, feeds)


@parametrize_configs("llama", "weighted", "gpt2")
def test_attention_causal_with_unequal_query_and_key_counts(runner):
    case = runner.make_case(seed=1)
    runner.check(case, [case.make_feed(2, 270, 270), case.make_feed(1, 140, 9)])


@parametrize_configs("bert", "llama", "weighted", "gpt2")
def test_attention_skips_masked_blocks_unless_row_is_fully_masked(runner):
    """A masked NaN that is read propagates to the output, even with a probability of zero."""
    case, keys = runner.make_case(), runner.config.block_n
    is_causal = case.spec.causal != "none"
    feed = round_score_inputs(case.make_feed(3, keys if is_causal else 5, 5 * keys))
    feed["value"], feed["mask"][:] = np.round(feed["value"]), 1
    feed["mask"][0, keys:] = 0
    feed["mask"][2] = 0
    poisoned = feed | {"value": feed["value"].copy()}
    poisoned["value"][0, keys:] = poisoned["value"][2, -1] = np.nan
    if case.spec.causal == "start":
        poisoned["value"][1, max(keys, runner.config.block_m) :] = np.nan
    else:
        feed["mask"][1, : 3 * keys] = 0
        poisoned["value"][1, keys : 3 * keys] = np.nan  # the first block is always read
    clean, actual = runner.run(case, [feed, poisoned])
    assert_matches(case, feed, clean)
    np.testing.assert_array_equal(actual[:2], clean[:2])
    assert np.isnan(actual[2]).all()


@parametrize_configs("gemma", "modernbert", "weighted_window")
def test_attention_sliding_window(runner):
    """With more queries than keys, some rows have no key in their window."""
    keys = runner.config.block_n
    for window, fill in (1, LOWEST), (keys + 1, -np.inf), (2**30, LOWEST), (5, -2.0):
        case = runner.make_case(sliding_window=window, fill=fill)
        sizes = (1, 2 * keys + 20, 2 * keys + 3), (2, 3, 3 * keys)
        runner.check(case, [case.make_feed(*size) for size in sizes])


@parametrize_configs("gemma", "modernbert")
def test_attention_skips_blocks_outside_window(runner):
    """Only queries whose tile is far from the NaN keys are compared."""
    case, size = (
        runner.make_case(sliding_window=8),
        max(runner.config.block_m, runner.config.block_n),
    )
    feed = case.make_feed(1, 5 * size, 5 * size)
    poisoned = feed | {"value": feed["value"].copy()}
    poisoned["value"][0, :size] = poisoned["value"][0, -size:] = np.nan
    clean, actual = runner.run(case, [feed, poisoned])
    assert_matches(case, feed, clean)
    np.testing.assert_array_equal(actual[0, 2 * size : 3 * size], clean[0, 2 * size : 3 * size])


@parametrize_configs("weighted_window")
def test_attention_key_weight_cancels_fill_outside_window(runner):
    case = runner.make_case(fill=-32768.0, weight_fill=-4.0)
    feed = round_score_inputs(case.make_feed(2, 400, 400))
    feed["mask"][:] = 1
    feed["mask"][0, 140] = feed["mask"][1, 390] = 8193
    runner.check(case, [feed])


@parametrize_configs("gemma")
def test_attention_softcap(runner):
    for scale, softcap in (0.125, 50.0), (-0.5, 0.25), (1e20, 3.0):
        case = runner.make_case(scale=scale, softcap=softcap)
        runner.check(case, [round_score_inputs(case.make_feed(2, 9, 70))])


@parametrize_configs("llama")
def test_attention_does_not_skip_keys_when_unmasked_scores_are_below_fill(runner):
    case = runner.make_case(fill=-64.0)
    feed = case.make_feed(1, 3, 300)
    feed["mask"][0, 20:] = 0
    feed["key"][:], feed["query"][0, 1] = 1, -8
    runner.check(case, [feed])


@parametrize_configs("weighted")
def test_attention_key_weights_that_are_fractional_or_cancel_causal_fill(runner):
    case = runner.make_case(fill=-32768.0, weight_fill=-4.0)
    feed = round_score_inputs(case.make_feed(2, 9, 300))
    feed["mask"] = np.float32(np.random.default_rng(0).integers(-4, 4, (2, 300)) / 4)
    feed["mask"][1, 290] = 8193
    runner.check(case, [feed])


@parametrize_configs("bert", "t5")
def test_attention_layouts_offsets_grouped_query_heads_and_negative_scale(runner):
    roles = ("query_layout", "key_layout", "value_layout", "output_layout")
    merged, split = HeadLayout
    for layouts, heads in ((merged, split, merged, split), 6), ((split, merged, split, merged), 14):
        offsets = {"query_offset": 16, "key_offset": 8, "value_offset": 24}
        options = dict(zip(roles, layouts, strict=True), **offsets)
        case = runner.make_case(heads=heads, key_value_heads=2, scale=0.9 - heads / 10, **options)
        broadcast_feed = case.make_feed(2, 1, 20)
        broadcast_feed |= {name: broadcast_feed[name][:1] for name in ("key", "value")}
        runner.check(case, [case.make_feed(2, 23, 20), broadcast_feed])


@parametrize_configs("llama")
def test_attention_causal_grouped_query_heads(runner):
    case = runner.make_case(heads=6, key_value_heads=2)
    runner.check(case, [case.make_feed(2, 1, 200), case.make_feed(1, 90, 150)])


def test_attention_broadcasts_bias_and_mask(gpu_for):
    runner = AttentionRunner(gpu_for, "biased")
    case = runner.make_case(heads=2, key_value_heads=1)
    shapes = itertools.product(*[(1, size) for size in (3, 2, 5, 70)])
    runner.check(case, [case.make_feed(3, 5, 70, bias_shape=s, mask_shape=s) for s in shapes])
    runner = AttentionRunner(gpu_for, "bert")
    case = runner.make_case(seed=1)
    runner.check(
        case, [case.make_feed(3, 5, 140, mask_shape=s) for s in [(1, 140), (3, 1), (3, 151)]]
    )


@parametrize_configs("biased", "t5")
def test_attention_nan_probabilities_and_increasing_scores(runner):
    case = runner.make_case()
    feed = case.make_feed(1, 8, 300)
    if case.spec.mask is MaskKind.FULL:
        feed["mask"][:] = 1
    bias, increasing = feed["bias"][0, 0], np.arange(300) // 2
    bias[0, 0], bias[1, 1], bias[2], bias[3, :256] = np.nan, np.inf, -np.inf, -np.inf
    bias[4, 299], bias[5], bias[6] = np.nan, increasing, increasing * 256
    feed["query"][0, 5:7], feed["query"][0, 7, 0] = 0, np.nan
    runner.check(case, [feed])


@parametrize_configs("bert")
def test_attention_large_scores_without_mask(runner):
    case = runner.make_case(scale=1e20)
    feed = case.make_feed(1, 9, 140)
    runner.check(case, [feed])


@pytest.mark.sanitize
@pytest.mark.parametrize("build", ["bert", "llama", "biased", "wide_f32"])
def test_attention_splits_long_kv_cache_across_blocks(gpu_for, build):
    for seed in range(PADDING_COUNT):
        runner = AttentionRunner(gpu_for, build)
        case = runner.make_case(seed, heads=2, key_value_heads=1, fill=[LOWEST, -np.inf][seed % 2])
        runner.check(case, [case.make_feed(2, 1, 1700)])
        smallest = list_configs(runner.spec, runner.gpu.arch)[0]
        runner.gpu.assert_launched([f"onnxopt_attention_{smallest.name}"] * 2)


@pytest.mark.parametrize("build", ["gemma", "weighted_window"])
def test_attention_splits_window_across_blocks(gpu_for, build):
    runner = AttentionRunner(gpu_for, build)
    window = 6 * list_configs(runner.spec, runner.gpu.arch)[0].block_n
    for seed in range(PADDING_COUNT):
        case = runner.make_case(seed, sliding_window=window)
        runner.check(case, [case.make_feed(1, 2, 2 * window + 5)])
        assert ON_HARDWARE or len(runner.gpu.read_launches()) == 2


def test_attention_use_tf32_selects_tf32_or_3xtf32(gpu_for):
    runner = AttentionRunner(gpu_for, "gpt2")
    case = runner.make_case()
    feed = case.make_feed(1, 40, 70)
    runner.check(case, [feed], use_tf32=0)
    feed["query"][:], feed["value"][:] = 0, 1 + 0.75 * 2**-10
    np.testing.assert_allclose(runner.run(case, [feed])[0], 1 + 2**-10, rtol=1e-6)


@pytest.mark.skipif(ON_HARDWARE, reason="only the emulator lists its launches")
def test_attention_plan_selects_config_by_query_count(gpu_for):
    runner = AttentionRunner(gpu_for, "bert")
    case = runner.make_case(heads=12, key_value_heads=12)
    sizes = [(1, 128, 8), (4, 128, 8), (17, 128, 8), (200, 1, 8)]
    runner.check(case, [case.make_feed(*size) for size in sizes])
    names = ["mma_16x128_split4", "wgmma_64x128", "wgmma_128x64", "mma_16x128_split4"]
    runner.gpu.assert_launched([f"onnxopt_attention_{name}" for name in names])


def test_attention_runs_tuned_config_unless_rows_fit_smaller_tile(gpu_for):
    runner = AttentionRunner(gpu_for, "bert")
    case, gpu_spec = runner.make_case(), get_gpu_spec(runner.gpu.arch)
    names = [config.name for config in attention.list_candidates(case.spec, gpu_spec)]
    tuned = {range(130 + i, 131 + i): name for i, name in enumerate(reversed(names))}
    runner.gpu.install(attention.make_plan(case.spec, gpu_spec, tuned))
    feeds = [case.make_feed(1, sizes.start, 140) for sizes in tuned]
    runner.check(case, [*feeds, case.make_feed(130, 1, 8)])
    runner.gpu.assert_launched([f"onnxopt_attention_{n}" for n in (*tuned.values(), names[0])])
    assert attention.get_route_size(case.spec, [], [case.compute_expected(feeds[0]).shape]) == 130


@pytest.mark.parametrize("build", ["bert", "tiny_f32"])
def test_attention_quantized_formats_run_in_element_type(gpu_for, build):
    runner = AttentionRunner(gpu_for, build)
    for format in Format.INT16, Format.INT8, Format.FP8:
        case = runner.make_case(format=format)
        runner.check(case, [case.make_feed(2, 9, 40)])


@pytest.mark.sanitize
def test_attention_misaligned_tensors_keep_guard_bands(gpu_for):
    runner = AttentionRunner(gpu_for, "biased")
    case = runner.make_case(heads=2, key_value_heads=2)
    feed = case.make_feed(2, 21, 70)
    output_template = case.compute_expected(feed).astype(np.float16)
    for guard_size in 64, 1:
        guarded = runner.gpu.call(
            jobs.run_with_guard_bands, case.make_model(), feed, output_template, guard_size
        )
        assert_matches(case, feed, guarded[guard_size:-guard_size].reshape(output_template.shape))
        assert (guarded[:guard_size] == 7).all() and (guarded[-guard_size:] == 7).all()


def test_attention_cuda_graph_replays_split_kv_with_new_masks(gpu_for):
    runner = AttentionRunner(gpu_for, "bert")
    feeds = [runner.make_case(seed).make_feed(1, 2, 1100) for seed in range(PADDING_COUNT)]
    case, output_template = runner.make_case(), np.zeros((1, 2, 64), np.float16)
    results = runner.gpu.call(
        jobs.run_with_io_binding, case.make_model(), feeds, output_template, enable_cuda_graph=1
    )
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(case, feed, actual)
