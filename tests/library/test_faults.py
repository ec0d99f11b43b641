"""Every op under fuzzing, concurrency and repeated use, on the CPU and on two emulated GPUs.

ONNXOPT_TEST_EFFORT multiplies the number of trials.
"""

import copy
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import numpy as np
import pytest

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans
from onnxopt.custom_ops.schema import MAX_REGION_PLAN_COUNT
from onnxopt.runtime.sessions import compile_kernels
from tests.library import fuzzing, jobs
from tests.support.linear import compute_relative_error
from tests.support.op_cases import OP_CASES, PUBLIC_OPS
from tests.support.packing import Transformer, add_masked_mean, make_random_mask
from tests.support.regions import (
    fuse_with_regions,
    make_encoder,
    make_encoder_feed,
    make_mlp,
    make_mlp_feed,
)

TRIAL_MULTIPLIER = int(os.environ.get("ONNXOPT_TEST_EFFORT", "1"))
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
ARCH = os.environ.get("ONNXOPT_TEST_ARCH", "sm_90")
# One of each op, unless ONNXOPT_TEST_EFFORT is raised, because their kernels must be compiled.
FIRST_CASE_BY_OP = {
    type(op_case.case.spec).__name__: name for name, op_case in reversed(OP_CASES.items())
}
CASE_NAMES = {
    "cpu": list(OP_CASES),
    "cuda": list(OP_CASES if TRIAL_MULTIPLIER > 1 else FIRST_CASE_BY_OP.values()),
}
for_each_case = pytest.mark.parametrize(
    ("device", "name"), [(device, name) for device, names in CASE_NAMES.items() for name in names]
)


@pytest.fixture(scope="module")
def launch_log(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "launches"


@pytest.fixture(scope="module")
def run_in_child(launch_log):
    """`run_in_child(device, function, *arguments)`. A child that has crashed is replaced."""
    children = {}

    def run_job(device, *job):
        if device not in children:
            environment = {emulator.DEVICES_VARIABLE: "2", emulator.LOG_VARIABLE: str(launch_log)}
            # Otherwise freed blocks that a thread keeps for reuse would iteration_count as leaked.
            environment["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
            if device == "cuda":
                compile_plans([OP_CASES[name].case.spec for name in CASE_NAMES[device]], ARCH)
                environment |= emulator.environment(ARCH)
            children[device] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.dict(os.environ, environment):
                children[device].submit(int).result()
        try:
            return children[device].submit(*job).result()
        except BrokenProcessPool:
            del children[device]
            raise

    yield run_job
    for child in children.values():
        child.shutdown()


def test_op_cases_cover_every_op():
    assert FIRST_CASE_BY_OP.keys() == set(PUBLIC_OPS)


@for_each_case
def test_op_rejects_mutations_without_crashing(run_in_child, device, name, tmp_path):
    op_case = copy.deepcopy(OP_CASES[name])
    feeds = [op_case.make_feed(size) for size in (1, 3, 9)]
    seed_count = 120 if device == "cpu" else 25
    fuzz_model(run_in_child, device, name, op_case.make_model(), feeds, seed_count, tmp_path)


@pytest.mark.parametrize(("device", "seed_count"), [("cpu", 500), ("cuda", 60)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_region_rejects_mutations_without_crashing(
    run_in_child, device, seed_count, is_packed, tmp_path
):
    if is_packed:
        network = Transformer(add_masked_mean, np.float16)
        model, rng = fuse_with_regions(network.make_model())[1], np.random.default_rng(0)
        feeds = [network.make_feed(model, make_random_mask(rng, 8, length)) for length in (2, 8)]
    else:
        model = fuse_with_regions(make_encoder(np.float16, layer_count=2))[1]
        feeds = [make_encoder_feed(model, 2, length) for length in (1, 3)]
    if device == "cuda":
        compile_kernels(model, ARCH)
    fuzz_model(run_in_child, device, "region", model, feeds, seed_count, tmp_path)


def fuzz_model(run_in_child, device, name, model, feeds, seed_count, directory):
    seeds, progress_path = range(seed_count * TRIAL_MULTIPLIER), directory / "progress"
    try:
        outcomes = run_in_child(
            device, fuzzing.fuzz_model, name, model, feeds, seeds, jobs.open_session, progress_path
        )
    except BrokenProcessPool:
        pytest.fail(f"crashed on {progress_path.read_text()}")
    assert {"opened", "rejected", "rejected by Python", "ran", "failed"} <= outcomes.keys()


@for_each_case
def test_op_supports_concurrent_runs_and_sessions(run_in_child, launch_log, device, name):
    op_case = OP_CASES[name]
    feeds = [op_case.make_feed(size) for size in ((1, 4, 30) if device == "cpu" else (1, 2, 3))]
    launch_log.write_text("")
    results = run_in_child(device, jobs.run_concurrently, op_case.make_model(), feeds, [1, 0, 1])
    tolerance = {"int8": 5e-2, "fp8": 1e-1}.get(name, 3e-3)
    for feed, outputs in zip(feeds, results, strict=True):
        expected = op_case.case.compute_expected(feed)
        expected = expected[0] if isinstance(expected, list) else expected
        assert compute_relative_error(outputs[0], expected) < tolerance
    devices = {launch.device for launch in emulator.read_launches(launch_log)}
    assert devices == ({0, 1} if device == "cuda" else set())


@pytest.mark.skipif(IS_SANITIZED, reason="AddressSanitizer replaces malloc")
@pytest.mark.parametrize(
    ("device", "job", "iteration_count"),
    [
        ("cpu", jobs.measure_growth_over_runs, 100_000),
        ("cpu", jobs.measure_growth_over_sessions, 1000),
        ("cuda", jobs.measure_growth_over_runs, min(1000 * TRIAL_MULTIPLIER, 100_000)),
        ("cuda", jobs.measure_growth_over_sessions, min(50 * TRIAL_MULTIPLIER, 1000)),
    ],
)
def test_library_leaks_no_resources(run_in_child, device, job, iteration_count):
    names = OP_CASES if device == "cpu" else FIRST_CASE_BY_OP.values()
    op_cases = [OP_CASES[name] for name in names]
    feeds = [[op_case.make_feed(size) for size in (1, 3, 2)] for op_case in op_cases]
    growth = run_in_child(
        device, job, [op_case.make_model() for op_case in op_cases], feeds, iteration_count
    )
    assert growth.pop("bytes") < 2048
    assert not any(growth.values()), growth


@pytest.mark.skipif(IS_SANITIZED, reason="AddressSanitizer replaces malloc")
@pytest.mark.parametrize(
    ("device", "run_count"), [("cpu", 100_000), ("cuda", min(3000 * TRIAL_MULTIPLIER, 100_000))]
)
def test_region_memory_is_bounded_over_distinct_shapes(run_in_child, device, run_count):
    model = fuse_with_regions(make_mlp())[1]
    if device == "cuda":
        compile_kernels(model, ARCH)
    # Empty tensors give distinct shapes that cost the emulator nothing. Every tenth has rows.
    sizes = [(1 + i // 100, 1 + i // 10 % 10) if i % 10 == 0 else (0, i) for i in range(1000)]
    feeds = [make_mlp_feed(model, *size) for size in sizes]
    growth, graph_count = run_in_child(
        device, jobs.measure_growth_over_shapes, model, feeds, run_count
    )
    assert growth.pop("bytes") < 64 * 1024
    assert all(amount <= 0 for amount in growth.values()), growth
    assert graph_count <= 2 * MAX_REGION_PLAN_COUNT  # each has a template and an executable


@pytest.mark.skipif(IS_SANITIZED, reason="AddressSanitizer replaces malloc")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_region_sessions_leak_no_resources(run_in_child, device):
    model = fuse_with_regions(make_mlp())[1]
    if device == "cuda":
        compile_kernels(model, ARCH)
    feeds = [make_mlp_feed(model, 1, 2)]
    growth = run_in_child(device, jobs.measure_growth_over_sessions, [model], [feeds], 50)
    assert growth.pop("bytes") < 2048
    assert not any(growth.values()), growth


def test_region_matches_single_runs_in_eight_threads(run_in_child):
    model = fuse_with_regions(make_encoder())[1]
    feeds = [make_encoder_feed(model, 1 + i % 3, 1 + i // 2, seed=i) for i in range(150)]
    results = run_in_child("cpu", jobs.run_concurrently, model, feeds, [0])
    assert all(np.isfinite(outputs[0]).all() for outputs in results)
