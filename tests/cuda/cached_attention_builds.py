"""The CachedAttention signatures that the tests compile, and the tolerances of their results."""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.schema import CacheKind, ElementType
from tests.cuda import jobs
from tests.cuda.harness import FLOAT32_TOLERANCE, TENSOR_CORE_TOLERANCE, UNIT_ROUNDOFF
from tests.support.cached_attention import CACHED_SPECS, CachedAttentionCase

BUILDS = {
    name: (arch, replace(CACHED_SPECS[name], output_type=ElementType(dtype), **options))
    for name, arch, dtype, options in [
        ("llama", "sm_90", "f16", {"zeros_nan_rows": True}),
        ("gemma", "sm_86", "f32", {}),
        ("qwen", "sm_80", "f16", {"sliding_window": 600}),
        ("split with bias", "sm_80", "bf16", {}),
        ("lengths", "sm_80", "f16", {}),
        ("lengths with rotary", "sm_90", "f16", {}),
    ]
}
SHARED_BUILDS = [name for name, (_, spec) in BUILDS.items() if spec.cache is not CacheKind.CONCAT]
DECODE_KERNEL, APPEND_KERNEL = "onnxopt_attention_decode", "onnxopt_cache_append"


class CachedAttentionRunner:
    def __init__(self, gpu_for, build, **attributes):
        arch, spec = BUILDS[build]
        self.gpu, self.case = gpu_for(arch), CachedAttentionCase(replace(spec, **attributes))
        assert self.case.spec.signature == spec.signature
        self.gpu.install(make_plan(spec, get_gpu_spec(self.gpu.arch)))

    def run(self, feeds, is_in_place=False, **options):
        job = jobs.run_each_in_place if is_in_place else jobs.run_for_all_outputs
        return self.gpu.call(job, self.case.make_model(), feeds, **options)

    def check(self, feeds, is_in_place=False, **options):
        for feed, outputs in zip(feeds, self.run(feeds, is_in_place, **options), strict=True):
            self.assert_matches(feed, outputs, is_in_place, options.get("use_tf32") == 0)

    def assert_matches(self, feed, outputs, is_in_place=False, is_3xtf32=False):
        """The presents are rounded once. Tensor cores also round the operands of both GEMMs."""
        spec = self.case.spec
        roundoff = UNIT_ROUNDOFF[spec.output_type]
        operand_roundoff = roundoff if is_3xtf32 else max(roundoff, UNIT_ROUNDOFF[ElementType.F16])
        magnitudes = {name: np.abs(feed[name]) for name in ("value", "past_value")}
        mean_magnitude = self.case.compute_outputs(feed | magnitudes, is_in_place)[0]
        rounds_scores = bool(spec.rotary_size) or spec.output_type is ElementType.F32
        tolerances = (
            (4 if rounds_scores else 1) * operand_roundoff * mean_magnitude
            + (FLOAT32_TOLERANCE if is_3xtf32 else TENSOR_CORE_TOLERANCE),
            FLOAT32_TOLERANCE,
            0,
        )
        expected_outputs = self.case.compute_outputs(feed, is_in_place)
        shapes = [array.shape for array in feed.values()]
        for actual, expected, tolerance in zip(outputs, expected_outputs, tolerances, strict=True):
            assert actual.shape == expected.shape
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected), str(shapes))
            mismatches = np.argwhere(abs(actual - expected) > tolerance + roundoff * abs(expected))
            assert not mismatches.size, f"{len(mismatches)} from {mismatches[0]} on {shapes}"
