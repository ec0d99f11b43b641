"""The LSTM kernel's results and launches, in onnxruntime's CUDA provider."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.launch_plan import ALL_SIZES
from onnxopt.custom_ops.cuda.planning.planners import lstm
from onnxopt.custom_ops.schema import Format, SequenceLayout
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE, emulator_only, inline_headers
from tests.cuda.lstm_builds import (
    ALL_OPTIONAL_IO,
    BUILDS,
    FullSizeGpuProcess,
    LstmRunner,
    assert_matches,
)

parametrize_launch_modes = pytest.mark.parametrize(
    "stepwise", [False, True], ids=["persistent", "stepwise"]
)
BATCH_MAJOR = SequenceLayout.BATCH_MAJOR

# The original code, its replacement, and the expected error.
INJECTED_BUGS = {
    "plain stores": ("st.relaxed.gpu.global", "st.global", "race"),
    "partial sums read early": (
        "__syncthreads();\n      cell.compute_step",
        "cell.compute_step",
        "race",
    ),
    "partial sums overwritten early": ("__syncthreads();  // frees the partials", "", "race"),
    "padding left unwritten": (
        "unit_ < arguments_.units",
        "unit_ < arguments_.hidden_size",
        "deadlock",
    ),
    "NaN equals the sentinel": ("kSentinel - 1", "0 * kSentinel - 1", "deadlock"),
}


@pytest.fixture(scope="module")
def runner_for(gpu_for, tmp_path_factory):
    gpus = {}

    def make_runner(build, usable_sm_count=None):
        arch = gpu_for(BUILDS[build][0], allow_other_arch=True).arch
        if (arch, usable_sm_count) not in gpus:
            gpus[arch, usable_sm_count] = FullSizeGpuProcess(
                arch, tmp_path_factory.mktemp(arch), usable_sm_count
            )
        return LstmRunner(gpus[arch, usable_sm_count], build)

    yield make_runner
    for gpu in gpus.values():
        gpu.close()


@pytest.mark.sanitize
@parametrize_launch_modes
@pytest.mark.parametrize("build", BUILDS)
def test_lstm_builds_with_lengths_and_states(runner_for, build, stepwise):
    runner = runner_for(build)
    case = runner.make_case(**ALL_OPTIONAL_IO)
    is_large = case.spec.hidden_size >= 256
    sizes = [(2, 3, [2, 0, 1])] if is_large else [(4, 9), (1, 1, [1]), (0, 2), (3, 0)]
    runner.check(case, [case.make_feed(*size) for size in sizes], stepwise=stepwise)


@pytest.mark.parametrize("build", ["suite_f32", "streaming", "gru"])
def test_lstm_has_float32_accuracy_without_use_tf32(runner_for, build):
    runner = runner_for(build)
    case = runner.make_case(outputs_states=True)
    runner.check(case, [case.make_feed(2, 2)], use_tf32=0)


@pytest.mark.parametrize(
    ("build", "launches"),
    [("suite", "SW"), ("suite_f32", "SW"), ("bidirectional", "SW" * 3), ("wide_input", "SPW")],
)
def test_lstm_launch_count_is_independent_of_step_count(runner_for, build, launches):
    runner = runner_for(build)
    case = runner.make_case()
    runner.check(case, [case.make_feed(1, 1), case.make_feed(12 if build == "suite" else 3, 1)])
    runner.assert_launched(launches * 2)


@pytest.mark.parametrize(
    ("build", "format"), [("wide_input", Format.INT16), ("bidirectional", Format.INT8)]
)
def test_lstm_dequantizes_integer_weights(runner_for, build, format):
    runner = runner_for(build)
    case = runner.make_case(format=format, **ALL_OPTIONAL_IO)
    # Weights with a single absolute value are quantized exactly.
    case.matrices = [(np.sign(matrix) / 8).astype(matrix.dtype) for matrix in case.matrices]
    runner.check(case, [case.make_feed(3, 2, [3, 2])])


def test_lstm_stepwise_launches_per_diagonal_and_is_bitwise_equal(runner_for):
    runner = runner_for("mixed")
    case = runner.make_case(input_layout=BATCH_MAJOR, **ALL_OPTIONAL_IO)
    feeds = [case.make_feed(5, 11)]
    [persistent] = runner.check(case, feeds)
    [stepwise] = runner.check(case, feeds, stepwise=True)
    runner.assert_launched("S" + "d" * (5 + case.spec.layers))
    np.testing.assert_equal(stepwise, persistent)


@emulator_only
@pytest.mark.parametrize(("usable_sm_count", "launches"), [(60, "SWSW"), (4, "S" + "d" * 12)])
def test_lstm_does_not_retry_rejected_cooperative_launch(runner_for, usable_sm_count, launches):
    runner = runner_for("suite", usable_sm_count)
    case = runner.make_case(**ALL_OPTIONAL_IO)
    runner.check(case, [case.make_feed(2, 1, [2])] * 2)
    # Each rejected cooperative launch follows a setup launch.
    runner.assert_launched("S+" + launches * 2)


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(6))
def test_lstm_random_sizes_and_layouts(runner_for, seed):
    """With few usable SMs, each block processes several tiles of sequences."""
    rng = np.random.default_rng(seed)
    runner = runner_for(
        ["mixed", "bidirectional", "wide_input"][seed % 3], None if ON_HARDWARE else 4
    )
    flags = {name: bool(rng.integers(2)) for name in ALL_OPTIONAL_IO}
    layouts = {f"{n}_layout": list(SequenceLayout)[rng.integers(2)] for n in ("input", "output")}
    case = runner.make_case(seed, **flags, **layouts)
    runner.check(case, [case.make_feed(rng.integers(1, 6), rng.integers(1, 50)) for _ in range(2)])


def test_lstm_candidates_share_weight_layout(runner_for):
    runner = runner_for("bidirectional")
    case, gpu_spec = runner.make_case(**ALL_OPTIONAL_IO), get_gpu_spec(runner.gpu.arch)
    names = [config.name for config in lstm.list_candidates(case.spec, gpu_spec)]
    tuned = {range(size, size + 1): name for size, name in enumerate(names, 1)}
    runner.gpu.install(lstm.make_plan(case.spec, gpu_spec, tuned))
    runner.check(case, [case.make_feed(3, size, [3] * size) for size in range(1, len(names) + 1)])
    runner.gpu.assert_launched(
        [f"onnxopt_lstm_{kernel}" for name in names for kernel in ("setup", name) * 3]
    )
    assert lstm.make_plan(case.spec, gpu_spec, {ALL_SIZES: names[-1]}).describe() == [
        f"{names[-1]}: 1+ sequences"
    ]


def test_lstm_confines_non_finite_values_and_invalid_lengths_to_their_sequences(runner_for):
    runner = runner_for("streaming")
    case = runner.make_case(**ALL_OPTIONAL_IO)
    feed = case.make_feed(3, 5, [3, 3, 3, 1, 3])
    # The sentinel NaN of unwritten words: within one sequence, and past the end of another.
    feed["x"].view(np.uint32)[1, 0] = feed["x"].view(np.uint32)[2, 3] = 0xFFFFFFFF
    feed["x"][0, 1, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = case.compute_expected(feed)
    for length in 4, -1:
        feed["lengths"][2] = length
        [outputs] = runner.call(jobs.run_for_all_outputs, case, [feed], use_tf32=0)
        for actual, expected_output in zip(outputs, expected, strict=True):
            expected_output[:, 2] = np.nan
            np.testing.assert_allclose(actual, expected_output, atol=1e-5)


@pytest.mark.sanitize
def test_lstm_misaligned_tensors_keep_guard_bands(runner_for):
    runner = runner_for("wide_input")
    case = runner.make_case(has_initial_states=True)
    feed = case.make_feed(3, 2)
    output_template = case.compute_expected(feed)[0].astype(np.float16)
    guarded = runner.call(jobs.run_with_guard_bands, case, feed, output_template, 1)
    assert_matches(case, feed, [guarded[1:-1].reshape(output_template.shape)])
    assert guarded[0] == guarded[-1] == 7


@parametrize_launch_modes
def test_lstm_cuda_graph_reuses_workspace(runner_for, stepwise):
    runner = runner_for("wide_input")
    case = runner.make_case(has_lengths=True)
    feeds = [case.make_feed(4, 3) for _ in range(4)]
    output_template = case.compute_expected(feeds[0])[0].astype(np.float16)
    results = runner.call(
        jobs.run_with_io_binding,
        case,
        feeds,
        output_template,
        stepwise=stepwise,
        enable_cuda_graph=1,
    )
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(case, feed, [actual])


@emulator_only
@parametrize_launch_modes
def test_lstm_launches_are_replayed_from_cuda_graph(runner_for, stepwise):
    runner = runner_for("wide_input")
    case = runner.make_case(has_lengths=True)
    feeds = [case.make_feed(4, 3) for _ in range(4)]
    output_template = case.compute_expected(feeds[0])[0].astype(np.float16)
    runner.call(
        jobs.run_with_io_binding,
        case,
        feeds,
        output_template,
        stepwise=stepwise,
        enable_cuda_graph=1,
    )
    assert runner.gpu.read_launches()[-1].replayed


def test_lstm_concurrent_runs(runner_for):
    runner = runner_for("wide_input")
    case = runner.make_case()
    feeds = [case.make_feed(3, batch) for batch in range(1, 9)]
    for feed, actual in zip(feeds, runner.call(jobs.run_concurrently, case, feeds), strict=True):
        assert_matches(case, feed, [actual])


@emulator_only
@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_emulator_detects_injected_lstm_bug(runner_for, bug):
    original, replacement, expected_error = INJECTED_BUGS[bug]
    runner = runner_for("streaming")
    case, source = runner.make_case(has_lengths=True), inline_headers(runner.plan.source, set())
    assert original in source
    fatbin = compile_fatbin(source.replace(original, replacement), runner.gpu.arch)
    runner.gpu.install(runner.plan, fatbin)
    feed = case.make_feed(3, 2, [3, 4])
    with pytest.raises(jobs.RunFailed, match=expected_error):
        runner.call(jobs.run_each, case, [feed])
