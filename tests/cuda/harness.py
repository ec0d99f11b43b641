"""Runs single-node models in onnxruntime's CUDA provider and compares them with NumPy.

The provider runs in a child process: on the emulator, or on the GPU if ONNXOPT_TEST_DEVICE=gpu.
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from unittest import mock

import numpy as np
import pytest

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.device import get_gpu
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import INCLUDE_ROOT, compile_fatbin, read_compiler_log
from onnxopt.custom_ops.cuda.planning.gemm_variants import (
    VARIANTS,
    MmaVariant,
    can_run,
    get_operand_size,
)
from onnxopt.custom_ops.cuda.planning.kernel_cache import write_plan
from onnxopt.custom_ops.cuda.planning.planners.linear import assemble_plan, lower_linear
from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.support.linear import LinearCase, make_linear_spec

ON_HARDWARE = os.environ.get("ONNXOPT_TEST_DEVICE") == "gpu"
emulator_only = pytest.mark.skipif(ON_HARDWARE, reason="needs the emulator")
PDL_VARIABLE = "ONNXOPT_CUDA_DEPENDENT_LAUNCH"
SWITCH_VARIABLES = PDL_VARIABLE, "ONNXOPT_CUDA_REPLAY", "ONNXOPT_CUDA_COOPERATIVE_LAUNCH"

# Half an ULP, which allows exactly one rounding of the output.
UNIT_ROUNDOFF = {ElementType.F32: 2.0**-24, ElementType.F16: 2.0**-11, ElementType.BF16: 2.0**-8}
# For values near 1. Tensor cores round each of a few hundred partial sums toward zero.
TENSOR_CORE_TOLERANCE = 1e-4
FLOAT32_TOLERANCE = 1e-5

# Every variant is compiled for these. No size is a multiple of a tile size. Together they cover
# vector and scalar stores, rows that need padding, and a K that wraps around every pipeline.
PARTIAL_TILE_SPECS = {
    "f16": make_linear_spec(1160, 328, "add.column.f16,gelu,add.tensor.f16", dtype="f16"),
    "bf16": make_linear_spec(517, 301, "add.column.bf16,add.tensor.bf16", dtype="bf16"),
    "f32": make_linear_spec(300, 292, "add.column.f32,relu,add.tensor.f32"),
}


def get_kernel_symbol(variant):
    return f"onnxopt_linear_{variant.name}"


def get_default_arch(variant):
    return "sm_80" if isinstance(variant, MmaVariant) else "sm_90"


@cache
def compile_family(spec, arch, family):
    """Compiles all variants of one kernel template together, which is much faster."""
    gpu_spec = get_gpu_spec(arch)
    variants = [
        v for v in VARIANTS.values() if isinstance(v, family) and can_run(v, spec, gpu_spec)
    ]
    return compile_fatbin(
        assemble_plan(spec, gpu_spec, dict(enumerate(variants, 1)), {}).source, arch
    )


def make_forced_plan(spec, arch, name):
    """Runs one variant regardless of the row count and use_tf32, so no other is compiled."""
    return make_routed_plan(spec, arch, {1: name})


def make_routed_plan(spec, arch, names):
    """`names` has the variant from each row count on, for both values of use_tf32."""
    routes, gpu_spec = {rows: VARIANTS[name] for rows, name in names.items()}, get_gpu_spec(arch)
    routes_3xtf32 = routes if get_operand_size(lower_linear(spec, gpu_spec)) == 4 else {}
    return assemble_plan(spec, gpu_spec, routes, routes_3xtf32)


def round_to_tf32(values):
    """Rounds float32 to the nearest TF32."""
    if values.dtype != np.float32:
        return values
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def round_to_operand_type(values, dtype):
    """Rounds to the nearest values that tensor cores multiply exactly as `dtype`."""
    return round_to_tf32(values.astype(to_numpy_dtype(dtype))).astype(values.dtype)


class Tf32Case(LinearCase):
    """Has operands that are exact in TF32, so the tolerance need not cover their rounding."""

    def __post_init__(self):
        super().__post_init__()
        self.weight = round_to_tf32(self.weight)
        if self.spec.is_gated:
            self.second_weight = round_to_tf32(self.second_weight)

    def make_feed(self, *leading, **options):
        feed = super().make_feed(*leading, **options)
        return feed | {"x": round_to_tf32(feed["x"])}


def assert_matches(case, feed, actual, tolerance=TENSOR_CORE_TOLERANCE):
    expected = case.compute_expected(feed)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=UNIT_ROUNDOFF[case.spec.output_type] + tolerance,
        atol=tolerance,
        err_msg=f"{case.spec.signature} on {[array.shape for array in feed.values()]}",
    )


def assert_no_spills_or_warnings(fatbin, except_suffix=None):
    """Kernels whose symbols end in `except_suffix` may spill."""
    log = read_compiler_log(fatbin)
    if except_suffix:
        log = re.sub(rf"properties for \w+{except_suffix}\n.*", "", log)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert not re.search("warning|serialized|ignored|Performance Loss", log), log


def inline_headers(source, seen):
    """Expands the project's #includes, so that a test can inject a bug into a header."""

    def inline_header(match):
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return inline_headers((INCLUDE_ROOT / match[1]).read_text(), seen)

    return re.sub(r'#include "(.*)"', inline_header, source.replace("#pragma once", ""))


class GpuProcess:
    """A child process with a GPU, and the directory that it uses as ONNXOPT_CACHE_DIR."""

    def __init__(self, arch, cache_directory):
        self.arch, self.cache_directory = arch, cache_directory
        self._log_path = cache_directory / "launches"
        self._executor = None

    def compile(self, plan):
        return compile_fatbin(plan.source, self.arch)

    def install(self, plan, fatbin=None):
        return write_plan(plan, fatbin or self.compile(plan), self.cache_directory / "kernels")

    def force_variant(self, spec, name):
        has_family_fatbin = spec in PARTIAL_TILE_SPECS.values()
        fatbin = (
            compile_family(spec, self.arch, type(VARIANTS[name])) if has_family_fatbin else None
        )
        return self.install(make_forced_plan(spec, self.arch, name), fatbin)

    def route_variants(self, spec, names):
        return self.install(make_routed_plan(spec, self.arch, names))

    def call(self, job, model, *arguments, environment=None, **options):
        """Opens a session and returns `job(session, *arguments)`."""
        # The child's environment persists across calls.
        defaults = {
            "ONNXOPT_CACHE_DIR": self.cache_directory,
        } | {name: os.environ.get(name, "") for name in SWITCH_VARIABLES}
        environment = defaults | (environment or {})
        self._log_path.write_text("")
        request = (job, model.SerializeToString(), environment, options, arguments)
        try:
            return self._get_executor().submit(jobs.run_job, *request).result()
        except (jobs.RunFailed, BrokenProcessPool):
            self.close()  # after a kernel fault, every CUDA call in the process fails
            raise

    def apply(self, function, *arguments):
        """Returns `function(*arguments)`, which may compile kernels and open its own sessions."""
        self._log_path.write_text("")
        return (
            self._get_executor()
            .submit(jobs.call_with_cache, self.cache_directory, function, arguments)
            .result()
        )

    def check(self, case, feeds, tolerance=TENSOR_CORE_TOLERANCE, **options):
        results = self.call(jobs.run_each, case.make_model(), feeds, **options)
        for feed, actual in zip(feeds, results, strict=True):
            assert_matches(case, feed, actual, tolerance)

    def read_launches(self):
        """Returns the launches of the last call. Only the emulator logs them."""
        return emulator.read_launches(self._log_path)

    def assert_launched(self, kernels):
        """Checks nothing on hardware, where the caller's numerical check is the test."""
        if not ON_HARDWARE:
            assert [launch.kernel for launch in self.read_launches()] == kernels

    @property
    def sm_count(self):
        return self._get_executor().submit(get_gpu).result().sm_count

    def close(self):
        if self._executor:
            self._executor.shutdown()
            self._executor = None

    def _get_executor(self):
        if not self._executor:
            self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            variables = {} if ON_HARDWARE else emulator.environment(self.arch)
            with mock.patch.dict(
                os.environ, variables | {emulator.LOG_VARIABLE: str(self._log_path)}
            ):
                self._executor.submit(int).result()
        return self._executor
