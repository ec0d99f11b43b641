"""Removes one synchronization at a time from the GEMM kernels; the emulator must report it.

Otherwise the other tests would say little about synchronization.
"""

import pytest

from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE, inline_headers, make_forced_plan
from tests.support.linear import LinearCase, make_linear_spec

pytestmark = pytest.mark.skipif(ON_HARDWARE, reason="these kernels could hang a GPU")

# The input needs padding, so each GEMM depends on a previous kernel.
SPEC = make_linear_spec(636, 128, "add.tensor.f16", dtype="f16")
SMALL, SPLIT, MMA = "wgmma_64x64", "wgmma_64x32_split4", "mma_64x64"
PING_PONG = "wgmma_128x128_pingpong_multicast"

# The variant, the original code, its replacement, and the expected error.
INJECTED_BUGS = {
    "stage released early": (SMALL, "ptx::wgmma_wait_group<1>();", "", "race: this write"),
    "accumulators read early": (
        SMALL,
        "wgmma_wait_group<0>();",
        "wgmma_wait_group<1>();",
        "accumulator read",
    ),
    "input read early": (
        SMALL,
        "if (tile_index == first_tile_index())",
        "if (false)",
        "griddepcontrol.wait",
    ),
    "ping-pong unordered": (PING_PONG, "Config::kIsPingPong && tile", "false && tile", "race"),
    "exit before the peer": (PING_PONG, "pipeline_.producer_tail();", ";", "the block exits"),
    "partial sums not released": (SPLIT, "ptx::fence_release_cluster();", "", "race: this read"),
    "exit while being read": (SPLIT, "(kSplits > 1) ptx::cluster_sync();", "(false);", "exits"),
    "copy not awaited": (
        MMA,
        "wait_group<kStages - 2>",
        "wait_group<kStages - 1>",
        "race: this read",
    ),
}


@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_emulator_detects_injected_gemm_bug(gpu_for, bug):
    name, original, replacement, expected_error = INJECTED_BUGS[bug]
    gpu, case = gpu_for("sm_90"), LinearCase(SPEC)
    plan = make_forced_plan(SPEC, gpu.arch, name)
    source = inline_headers(plan.source, set())
    assert original in source
    gpu.install(plan, compile_fatbin(source.replace(original, replacement), gpu.arch))
    with pytest.raises(jobs.RunFailed, match=expected_error):
        gpu.call(
            jobs.run_each, case.make_model(), [case.make_feed(2048 if name == PING_PONG else 5)]
        )
