"""The kernels of CachedAttention and RotaryTables, in onnxruntime's CUDA provider."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.planners.cached_attention import MAX_DECODE_TOKENS
from onnxopt.custom_ops.schema import CacheKind
from onnxopt.rewrites.definitions import attach_definitions
from onnxopt.rewrites.regions.conversion import form_regions
from onnxopt.runtime.devices import select_device
from onnxopt.tuning import variant_trials
from onnxopt.tuning.harness import TuningHarness
from tests.cuda import jobs
from tests.cuda.cached_attention_builds import (
    APPEND_KERNEL,
    BUILDS,
    DECODE_KERNEL,
    SHARED_BUILDS,
    CachedAttentionRunner,
)
from tests.cuda.harness import (
    ON_HARDWARE,
    UNIT_ROUNDOFF,
    GpuProcess,
    assert_no_spills_or_warnings,
    emulator_only,
)
from tests.cuda.tuning_candidates import call_with_few_variants
from tests.support.cached_attention import ROTARY_TABLES_SPECS, TABLE_ROWS, RotaryTablesCase
from tests.support.tuning import ScriptedTimer

# batch, new tokens, past tokens. New rows start, end and straddle a key block, split or not.
DECODE_SIZES = [(1, 1, 0), (5, 1, 9), (3, 3, 0), (1, 1, 127), (2, 4, 126), (1, 1, 512), (1, 2, 639)]
PREFILL_SIZES = [(5, 7, 0), (2, 40, 130), (1, 5, 800)]
PAST_NAMES = "past_key", "past_value"


def make_shared_feed(case, batch, length, past_length, spare_rows=5):
    """The rows that each sequence does not use yet are NaN."""
    feed = case.make_feed(batch, length, past_length, past_length + length + spare_rows)
    first_rows = np.full(batch, past_length)
    if past_length and "last_indices" in feed:
        first_rows = feed["last_indices"] + 1 - length
    for name in PAST_NAMES:
        for sequence, first_row in enumerate(first_rows):
            feed[name][sequence, :, first_row:] = np.nan
    return feed


@pytest.mark.sanitize
@pytest.mark.parametrize("build", BUILDS)
def test_decode_is_one_launch_that_copies_the_past(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    runner.check([runner.case.make_feed(*size) for size in DECODE_SIZES])
    runner.gpu.assert_launched([DECODE_KERNEL] * len(DECODE_SIZES))


@pytest.mark.sanitize
@pytest.mark.parametrize("build", BUILDS)
def test_prefill_copies_the_past(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    runner.check([runner.case.make_feed(*size) for size in (*PREFILL_SIZES, (0, 2, 3))])


@pytest.mark.sanitize
@pytest.mark.parametrize("build", SHARED_BUILDS)
def test_shared_buffer_is_appended_in_place_and_its_tail_is_not_read(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    sizes = enumerate(DECODE_SIZES + PREFILL_SIZES)
    feeds = [make_shared_feed(runner.case, *size, spare_rows=i % 2 * 5) for i, size in sizes]
    runner.check(feeds, is_in_place=True)


def test_use_tf32_selects_3xtf32_decode_and_prefill(gpu_for):
    runner = CachedAttentionRunner(gpu_for, "gemma")
    runner.check([runner.case.make_feed(*size) for size in ((1, 2, 90), (1, 20, 3))], use_tf32=0)
    prefill = "onnxopt_attention_mma_16x16_exact"
    runner.gpu.assert_launched([f"{DECODE_KERNEL}_exact", APPEND_KERNEL, prefill])


@pytest.mark.parametrize("build", ["llama", "lengths with rotary"])
def test_generation_in_one_buffer_repeats_one_launch(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    case, capacity = runner.case, 400
    steps = [(380, 0), *((1, past_length) for past_length in range(380, 388))]
    feeds = [case.make_feed(1, length, past, capacity) for length, past in steps]
    feeds[0] |= {name: np.full_like(feeds[0][name], np.nan) for name in PAST_NAMES}
    results = runner.gpu.call(jobs.run_in_place, case.make_model(), feeds)
    past = {name: feeds[0][name] for name in PAST_NAMES}
    for feed, outputs in zip(feeds, results, strict=True):
        runner.assert_matches(feed | past, outputs, is_in_place=True)
        past = dict(zip(PAST_NAMES, outputs[1:], strict=True))
    assert np.isfinite(results[-1][0]).all()


@emulator_only
@pytest.mark.parametrize("build", ["llama", "lengths with rotary"])
def test_decode_launch_does_not_depend_on_cache_length(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    runner.run([runner.case.make_feed(1, 1, past_length) for past_length in (0, 1, 200, 1100)])
    launches = {replace(launch, prefetched_bytes=0) for launch in runner.gpu.read_launches()}
    assert [launch.kernel for launch in launches] == [DECODE_KERNEL]


@emulator_only
def test_decode_fills_an_h100_and_prefetches_the_past(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPT_EMULATED_MULTIPROCESSORS", "132")
    runner = CachedAttentionRunner(lambda arch: GpuProcess(arch, tmp_path), "llama")
    feed = make_shared_feed(runner.case, 1, 1, 2500)
    try:
        runner.check([feed], is_in_place=True)
    finally:
        runner.gpu.close()
    (launch,) = runner.gpu.read_launches()
    assert launch.grid == (132, 1, 1)
    assert launch.prefetched_bytes == 2 * feed["past_key"][:, :, :2500].nbytes


@pytest.mark.parametrize("length", [1, MAX_DECODE_TOKENS + 1])
def test_window_skips_old_keys_unless_row_is_fully_masked(gpu_for, length):
    """A masked NaN that is read propagates to the output, even with a probability of zero."""
    runner = CachedAttentionRunner(gpu_for, "qwen")
    feed = make_shared_feed(runner.case, 1, length, 1500)
    feed["mask"][:] = 1
    masked = feed | {"mask": np.zeros_like(feed["mask"])}
    runner.check([feed, masked], is_in_place=True)
    poisoned = {"past_value": feed["past_value"].copy()}
    poisoned["past_value"][:, :, :768] = np.nan
    clean, skipped, read = runner.run([feed, feed | poisoned, masked | poisoned], is_in_place=True)
    np.testing.assert_array_equal(skipped[0], clean[0])
    assert np.isnan(read[0]).all()


def test_decode_appends_a_masked_token(gpu_for):
    runner = CachedAttentionRunner(gpu_for, "llama")
    feed = make_shared_feed(runner.case, 1, 1, 300)
    feed["mask"][:] = np.arange(301) < 100
    runner.check([feed], is_in_place=True)


def test_decode_zeroed_rows_keep_nan_of_past_and_new_values(gpu_for):
    runner = CachedAttentionRunner(gpu_for, "llama")
    feeds = [runner.case.make_feed(1, 1, past_length) for past_length in (20, 600)]
    for feed in feeds:
        feed["mask"][:] = 1
        feed["query"][0, 0, 0] = feed["value"][0, 0, 41] = feed["past_value"][0, 0, 3, 7] = np.nan
    runner.check(feeds)


@pytest.mark.parametrize("build", ["lengths", "lengths with rotary"])
def test_lengths_zero_the_tail_of_a_present_that_is_not_shared(gpu_for, build):
    runner = CachedAttentionRunner(gpu_for, build)
    runner.check([make_shared_feed(runner.case, 3, length, 6, 300) for length in (1, 9)])


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [2, 9])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_invalid_last_index_gives_nan_and_appends_nothing(gpu_for, length, is_in_place):
    runner = CachedAttentionRunner(gpu_for, "lengths with rotary")
    capacity = TABLE_ROWS + 20
    last_indices = np.int32([20, -1, -(2**31), length - 2, TABLE_ROWS, capacity, 2**31 - 1])
    feed = runner.case.make_feed(len(last_indices), length, 30, capacity)
    ((output, *presents),) = runner.run([feed | {"last_indices": last_indices}], is_in_place)
    assert np.isfinite(output[0]).all() and np.isnan(output[1:]).all()
    for name, present in zip(PAST_NAMES, presents, strict=True):
        np.testing.assert_array_equal(present[1:], feed[name][1:] * is_in_place)


def test_mask_enlarges_the_batch_and_empty_tokens_copy_the_past(gpu_for):
    runner = CachedAttentionRunner(gpu_for, "split with bias")
    broadcast = runner.case.make_feed(1, 1, 20) | {"mask": runner.case.make_feed(3, 1, 20)["mask"]}
    runner.check([broadcast, runner.case.make_feed(2, 0, 5)])


def test_short_mask_raises_unless_buffers_are_shared(gpu_for):
    runner = CachedAttentionRunner(gpu_for, "llama")
    with pytest.raises(jobs.RunFailed, match=r"mask has 4 columns, but must have 10 .* one buffer"):
        runner.run([runner.case.make_feed(1, 1, 3, capacity=9)])


@pytest.mark.sanitize
@pytest.mark.parametrize("guard_size", [64, 1])
@pytest.mark.parametrize("build", ["qwen", "lengths"])
def test_misaligned_tensors_keep_guard_bands(gpu_for, build, guard_size):
    runner = CachedAttentionRunner(gpu_for, build)
    is_in_place = runner.case.spec.cache is not CacheKind.LENGTHS
    for length in 1, 6:
        feed = make_shared_feed(runner.case, 2, length, 20)
        expected = runner.case.compute_outputs(feed, is_in_place)
        templates = {"y": expected[0]}
        for name, present in zip(PAST_NAMES, expected[1:], strict=True):
            templates[name.replace("past", "present")] = name if is_in_place else present
        templates |= {n: np.float16(t) for n, t in templates.items() if not isinstance(t, str)}
        buffers = runner.gpu.call(
            jobs.run_all_with_guard_bands, runner.case.make_model(), feed, templates, guard_size
        )
        outputs = []
        for buffer, array in zip(buffers, expected, strict=True):
            assert (buffer[:guard_size] == 7).all() and (buffer[-guard_size:] == 7).all()
            outputs.append(buffer[guard_size:-guard_size].reshape(array.shape))
        runner.assert_matches(feed, outputs, is_in_place)


def time_variants(model, feed):
    harness = TuningHarness(select_device(), 1, ScriptedTimer({"mma_64x64": 1}), deadline=1)
    return variant_trials.time_variants(model, feed, harness, harness.gpu_spec, lambda *_: None)


def test_tune_times_only_prefill_kernels(gpu_for, tmp_path):
    runner = CachedAttentionRunner(gpu_for, "lengths")
    attach_definitions(model := runner.case.make_model())
    for length, choices in (1, []), (9, ["mma_64x64"]):
        feed = runner.case.make_feed(1, length, 20)
        trials = runner.gpu.apply(call_with_few_variants, tmp_path, time_variants, model, feed)
        assert [(trial.choice, trial.wrong) for trial in trials] == [(c, ()) for c in choices]


def make_layers(case, layer_count):
    """Each node has its own cache, and takes the previous one's output as its query."""
    graph = (model := case.make_model()).graph
    (first,), inputs = graph.node, {value.name: value for value in graph.input}
    for layer in range(1, layer_count):
        graph.node[-1].output[0] = query = f"query_{layer}"
        node = graph.node.add()
        node.CopyFrom(first)
        node.name, node.input[case.spec.QUERY_INPUT], node.output[0] = f"layer_{layer}", query, "y"
        for index, name in enumerate(PAST_NAMES):
            past, present = f"{name}_{layer}", f"{name}_{layer}".replace("past", "present")
            node.input[case.spec.past_key_input + index], node.output[1 + index] = past, present
            graph.input.add(name=past, type=inputs[name].type)
            graph.output.add(name=present, type=inputs[name].type)
    return model


@pytest.mark.parametrize(("build", "window"), [("llama", 0), ("lengths with rotary", 500)])
def test_replayed_decode_kernels_share_a_workspace(gpu_for, build, window):
    """The splits' counters are in scratch memory that every node of a graph reuses."""
    runner, layer_count = CachedAttentionRunner(gpu_for, build, sliding_window=window), 4
    model = make_layers(runner.case, layer_count)
    feeds = [runner.case.make_feed(1, 1, past, 700) for past in (381, 382, 383, 384, 690)]
    for feed in feeds:
        feed |= {f"{n}_{layer}": feed[n] for n in PAST_NAMES for layer in range(1, layer_count)}
    expected = runner.gpu.call(jobs.run_in_place, model, feeds)
    np.testing.assert_equal(
        runner.gpu.call(jobs.run_in_place, form_regions(model), feeds), expected
    )
    if not ON_HARDWARE:
        replayed = [launch.replayed for launch in runner.gpu.read_launches()]
        assert replayed == [False] * layer_count + [True] * layer_count * (len(feeds) - 1)


def run_rotary_tables(gpu, case, feeds):
    plan = make_plan(case.spec, get_gpu_spec(gpu.arch))
    gpu.install(plan)
    assert_no_spills_or_warnings(gpu.compile(plan))
    return gpu.call(jobs.run_for_all_outputs, case.make_model(), feeds)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ROTARY_TABLES_SPECS)
def test_rotary_tables(gpu_for, name):
    case = RotaryTablesCase(ROTARY_TABLES_SPECS[name])
    feeds = [case.make_feed(*shape) for shape in ((1, 1), (3, 70), (5,), (2, 0))]
    results = run_rotary_tables(gpu_for("sm_90"), case, feeds)
    roundoff = UNIT_ROUNDOFF[case.spec.output_type]
    for feed, outputs in zip(feeds, results, strict=True):
        np.testing.assert_allclose(outputs, case.compute_outputs(feed), roundoff, 3e-7)


def test_rotary_tables_are_accurate_for_angles_of_every_exponent(gpu_for):
    case = RotaryTablesCase(ROTARY_TABLES_SPECS["frequencies"])
    case.constants["frequencies"] = np.geomspace(1e-6, 1e30, case.spec.width, dtype=np.float32)
    feed = {"positions": np.int64(np.geomspace(1, 1e9, 64)) * np.tile([1, -1], 32)}
    (outputs,) = run_rotary_tables(gpu_for("sm_90"), case, [feed])
    with np.errstate(all="ignore"):  # the largest angles are infinite
        np.testing.assert_allclose(outputs, case.compute_outputs(feed), 0, 3e-7)


def test_lookup_out_of_range_gives_nan(gpu_for):
    case = RotaryTablesCase(ROTARY_TABLES_SPECS["lookup"])
    feed = {"positions": np.int64([49, -50, 50, -51, 2**32, -(2**63)])}
    (outputs,) = run_rotary_tables(gpu_for("sm_90"), case, [feed])
    for output, table in zip(outputs, case.constants.values(), strict=True):
        np.testing.assert_array_equal(output[:2], table[[49, 0]])
        assert np.isnan(output[2:]).all()
