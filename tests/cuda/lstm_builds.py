"""The LSTM signatures that the tests compile, and the tolerances of their results."""

import os
import re
from dataclasses import replace
from unittest import mock

import numpy as np

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.planners import lstm
from onnxopt.custom_ops.emulator import MULTIPROCESSORS_VARIABLE
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    UNIT_ROUNDOFF,
    GpuProcess,
    make_forced_plan,
)
from tests.support.lstm import LstmCase, make_lstm_spec

COOPERATIVE_LAUNCH_VARIABLE = "ONNXOPT_CUDA_COOPERATIVE_LAUNCH"
USABLE_SMS_VARIABLE = "ONNXOPT_EMULATED_USABLE_MULTIPROCESSORS"
ALL_OPTIONAL_IO = {"has_lengths": True, "has_initial_states": True, "outputs_states": True}

BUILDS = {
    "suite": ("sm_90", make_lstm_spec(256, 256, 10, dtype="f16")),
    "suite_f32": ("sm_80", make_lstm_spec(256, 256, 10)),
    "mixed": ("sm_90", make_lstm_spec(35, 21, 3, "reverse", weight="f16", output="bf16")),
    "bidirectional": ("sm_80", make_lstm_spec(19, 45, 3, "bidirectional", dtype="bf16")),
    "wide_input": ("sm_80", make_lstm_spec(301, 20, 3, dtype="f16")),
    "one_wide_layer": ("sm_90", make_lstm_spec(8, 650, 1, dtype="f16")),
    "gru": ("sm_90", make_lstm_spec(9, 21, 2, "bidirectional", cell="gru")),
    "gru_wide_input": ("sm_80", make_lstm_spec(301, 20, 3, dtype="f16", cell="gru")),
    "streaming": ("sm_90", make_lstm_spec(7, 150, 2, "bidirectional")),
}


def make_build_plan(build, arch=None):
    default_arch, spec = BUILDS[build]
    gpu_spec = get_gpu_spec(arch or default_arch)
    if build != "streaming":
        return lstm.make_plan(spec, gpu_spec)
    # The config of a layer too large for the GPU, at a size small enough to emulate.
    config = lstm.LstmConfig(16, 3, 2, 0, register_k_tiles=1, streams_weights=True, is_3xtf32=False)
    return lstm.assemble_plan(spec, gpu_spec, 0, {1: config}, {1: replace(config, is_3xtf32=True)})


class FullSizeGpuProcess(GpuProcess):
    """On the emulator, has the real GPU's SM count, of which `usable_sm_count` are usable."""

    def __init__(self, arch, directory, usable_sm_count=None):
        super().__init__(arch, directory)
        sm_count = get_gpu_spec(arch).sm_count
        self._environment = {
            MULTIPROCESSORS_VARIABLE: str(sm_count),
            USABLE_SMS_VARIABLE: str(usable_sm_count or sm_count),
        }

    def _get_executor(self):
        with mock.patch.dict(os.environ, self._environment):
            return super()._get_executor()


class LstmRunner:
    def __init__(self, gpu, build):
        self.gpu, self.spec = gpu, BUILDS[build][1]
        self.plan = make_build_plan(build, self.gpu.arch)
        self.gpu.install(self.plan)
        for linear in self.plan.dependencies:
            name = "mma_64x64_exact" if linear.input_type is ElementType.F32 else "mma_64x64"
            self.gpu.install(make_forced_plan(linear, self.gpu.arch, name))

    def make_case(self, seed=0, **attributes):
        case = LstmCase(replace(self.spec, **attributes), seed)
        assert case.spec.signature == self.spec.signature
        return case

    def call(self, job, case, *arguments, stepwise=False, **options):
        environment = {COOPERATIVE_LAUNCH_VARIABLE: int(not stepwise)}
        return self.gpu.call(job, case.make_model(), *arguments, environment=environment, **options)

    def check(self, case, feeds, **options):
        results = self.call(jobs.run_for_all_outputs, case, feeds, **options)
        for feed, outputs in zip(feeds, results, strict=True):
            assert_matches(case, feed, outputs, is_3xtf32=options.get("use_tf32") == 0)
        return results

    def assert_launched(self, pattern):
        """Matches the emulator's launches against a regular expression with a letter for each.

        S is setup, P an input projection, W a persistent wavefront, and d a single diagonal.
        """
        if not ON_HARDWARE:
            launched = "".join(map(_get_launch_letter, self.gpu.read_launches()))
            assert re.fullmatch(pattern, launched), launched


def _get_launch_letter(launch):
    if launch.kernel.startswith("onnxopt_lstm_mma"):
        return "W" if launch.cooperative else "d"
    return "S" if launch.kernel == "onnxopt_lstm_setup" else "P" * ("linear" in launch.kernel)


def assert_matches(case, feed, outputs, is_3xtf32=False):
    """Each GEMM's operands are rounded once, and each layer propagates its error to the next."""
    spec = case.spec
    operand_roundoff = max(UNIT_ROUNDOFF[spec.weight_type], UNIT_ROUNDOFF[ElementType.F16])
    atol = FLOAT32_TOLERANCE if is_3xtf32 else (2 + spec.layers) * operand_roundoff
    for actual, expected in zip(outputs, case.compute_expected(feed)[: len(outputs)], strict=True):
        assert actual.shape == expected.shape
        rtol = UNIT_ROUNDOFF[spec.output_type] + atol
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol, atol)
