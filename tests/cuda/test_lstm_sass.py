"""The LSTM planner's configs, and their SASS."""

import re

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin, read_compiler_log
from onnxopt.custom_ops.cuda.planning.planners import lstm
from onnxopt.custom_ops.schema import Direction
from tests.cuda.harness import ON_HARDWARE
from tests.cuda.lstm_builds import BUILDS, make_build_plan
from tests.cuda.sass import disassemble, find_instructions
from tests.support.lstm import make_lstm_spec

pytestmark = pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")

# These use all the registers.
LARGE_BUILDS = {
    "suite_f32_hopper": ("sm_90", BUILDS["suite_f32"][1]),
    "2048": ("sm_90", make_lstm_spec(2048, 2048, dtype="f16")),
    "gru_1024": ("sm_90", make_lstm_spec(1024, 1024, 4, dtype="f16", cell="gru")),
    "4096": ("sm_120", make_lstm_spec(8, 4096, dtype="bf16")),
}


@pytest.mark.parametrize("build", [*BUILDS, *LARGE_BUILDS])
def test_lstm_step_uses_tensor_cores_without_spills_or_fences(build):
    arch, spec = (BUILDS | LARGE_BUILDS)[build]
    plan = make_build_plan(build) if build in BUILDS else lstm.make_plan(spec, get_gpu_spec(arch))
    fatbin = compile_fatbin(plan.source, arch)
    assert "warning" not in read_compiler_log(fatbin)
    suffix = {"f16": "16.F32 ", "bf16": "16.F32.BF16", "f32": "8.F32.TF32"}[spec.weight_type]
    for route in plan.routes + plan.routes_3xtf32:
        code = disassemble(fatbin)[route.kernel.symbol]
        step = find_step_loop(code)
        assert find_instructions(step, f"HMMA.168{suffix}") == find_instructions(step, "HMMA") != []
        assert find_instructions(step, "LDG.E.128.STRONG.GPU") and find_instructions(
            step, "STG.E.STRONG.GPU"
        )
        assert not find_instructions(step, r"\b(LDL|STL|MEMBAR|CCTL|ATOM)"), route.kernel.name
        assert len(find_instructions(step, "BAR.SYNC")) == 2
        if arch != "sm_80":
            # A non-coherent load may be moved above the wait for the previous kernel.
            assert not find_instructions(code, r"LDG\..*CONSTANT")


def find_step_loop(code):
    """The innermost loop around the last barrier. An instruction is 16 bytes long."""
    barrier = find_instructions(code, "BAR.SYNC")[-1]
    for end in find_instructions(code, r"\bBRA"):
        start = int(re.search(r"0x\w+", code[end])[0], 16) // 16
        if start < barrier < end:
            return code[start : end + 1]
    raise AssertionError("no loop")


def test_lstm_step_of_suite_model_is_short_and_loads_no_weights():
    plan = make_build_plan("suite")
    step = find_step_loop(disassemble(compile_fatbin(plan.source, "sm_90"))[plan.kernels[0].symbol])
    assert len(step) < 330
    assert len(find_instructions(step, r"\bLDS")) == 8  # one for each warp's partial sums
    assert find_instructions(step, "LDG.E.128") == find_instructions(step, "LDG.E.128.STRONG")


@pytest.mark.parametrize(
    ("spec", "projection_count"),
    [
        (make_lstm_spec(256, 256, 10, dtype="f16"), 0),
        (make_lstm_spec(256, 256, 10), 0),
        (make_lstm_spec(4096, 256, 10, dtype="f16"), 1),
        (make_lstm_spec(80, 1024, 4, dtype="f16"), 0),
        (make_lstm_spec(2048, 2048, dtype="f16"), 1),
    ],
)
def test_lstm_plan_keeps_recurrent_weights_on_chip_on_h100(spec, projection_count):
    gpu_spec = get_gpu_spec("sm_90")
    plan, config = lstm.make_plan(spec, gpu_spec), lstm.list_candidates(spec, gpu_spec)[0]
    assert not config.streams_weights and spec.hidden_size <= config.units * gpu_spec.sm_count
    assert len(plan.dependencies) == projection_count


@pytest.mark.parametrize(("arch", "limit_kib"), [("sm_80", 163), ("sm_86", 99), ("sm_90", 227)])
def test_lstm_kernels_fit_in_shared_memory(arch, limit_kib):
    rng, gpu_spec = np.random.default_rng(0), get_gpu_spec(arch)
    for _ in range(300):
        features, hidden, layers = (int(2 ** rng.uniform(0, bits)) for bits in (14, 13.2, 3))
        options = rng.choice(list(Direction)), rng.choice(["f16", "f32"])
        spec = make_lstm_spec(features, hidden, layers, *options)
        plan = lstm.make_plan(spec, gpu_spec)
        assert bool(plan.routes_3xtf32) == (spec.weight_type == "f32")
        sizes = [
            option.shared_bytes for option in (*plan.kernels, *lstm.list_candidates(spec, gpu_spec))
        ]
        assert max(sizes) <= limit_kib * 1024, spec
