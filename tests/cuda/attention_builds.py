"""The Attention signatures that the tests compile, and the tolerances of their results."""

from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.planners.attention import (
    assemble_plan,
    make_plan,
    select_configs,
)
from onnxopt.custom_ops.schema import Attention, Causality, ElementType, IndexType, MaskKind
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    TENSOR_CORE_TOLERANCE,
    UNIT_ROUNDOFF,
    round_to_tf32,
)
from tests.support.attention import LOWEST, AttentionCase


def _make_spec(dtype, head_size, mask="none", mask_type="bool", causal="none", **options):
    mask_options = {
        "mask": MaskKind(mask),
        "mask_type": IndexType(mask_type),
        "causal": Causality(causal),
    }
    fills = {"fill": LOWEST, "weight_fill": LOWEST}
    return Attention(ElementType(dtype), 1, 1, head_size, 0.125, **mask_options, **fills, **options)


BUILDS = {
    "bert": ("sm_90", _make_spec("f16", 64, "keys", "i64")),
    "llama": ("sm_90", _make_spec("bf16", 128, "keys", "bool", "end", fill_replaces=True)),
    "biased": (
        "sm_90",
        _make_spec("f16", 48, "full", "i32", "start", has_bias=True, zeros_nan_rows=True),
    ),
    "wide_f32": ("sm_90", _make_spec("f32", 104, "full", "bool", fill_replaces=True)),
    "weighted": ("sm_80", _make_spec("f16", 32, "key_weights", "f32", "start")),
    "t5": ("sm_80", _make_spec("bf16", 72, has_bias=True)),
    "tiny_f32": ("sm_80", _make_spec("f32", 8)),
    "gpt2": ("sm_80", _make_spec("f32", 64, "keys", "i32", "start")),
    "gemma": (
        "sm_90",
        _make_spec("bf16", 256, "keys", "i64", "end", sliding_window=70, softcap=2.0),
    ),
    "modernbert": ("sm_86", _make_spec("f16", 136, sliding_window=40)),
    "weighted_window": ("sm_80", _make_spec("f16", 16, "key_weights", "f32", sliding_window=9)),
}
_DEBERTA = {"is_disentangled": True, "masks_queries": True, "fill_replaces": True}
DISENTANGLED_BUILDS = {
    "deberta": ("sm_90", _make_spec("f16", 64, "keys", "i64", **_DEBERTA)),
    "deberta_turing": ("sm_75", _make_spec("f16", 32, "keys", "i64", **_DEBERTA)),
    "disentangled_f32": ("sm_80", _make_spec("f32", 40, is_disentangled=True)),
}


def list_configs(spec, arch):
    """In order of increasing block_m, followed by the 3xTF32 configs."""
    modes = (False, True) if spec.output_type is ElementType.F32 else (False,)
    return [
        config
        for is_3xtf32 in modes
        for config in select_configs(spec, get_gpu_spec(arch), is_3xtf32).values()
    ]


def make_forced_plan(spec, arch, config):
    routes = {1: config}
    return assemble_plan(
        spec, get_gpu_spec(arch), routes, routes if spec.output_type == "f32" else {}
    )


class AttentionRunner:
    """Runs one build's nodes with the config at `index`, or with its default plan."""

    def __init__(self, gpu_for, build, index=None):
        arch, self.spec = (BUILDS | DISENTANGLED_BUILDS)[build]
        self.gpu = gpu_for(arch)
        full_plan = make_plan(self.spec, get_gpu_spec(self.gpu.arch))
        configs = list_configs(self.spec, self.gpu.arch)
        self.config = None if index is None else configs[index % len(configs)]
        plan = make_forced_plan(self.spec, self.gpu.arch, self.config) if self.config else full_plan
        self.gpu.install(plan, self.gpu.compile(full_plan))

    def make_case(self, seed=0, **attributes):
        case = AttentionCase(replace(self.spec, **attributes), seed)
        assert case.spec.signature == self.spec.signature
        return case

    def run(self, case, feeds, **options):
        return self.gpu.call(jobs.run_each, case.make_model(), feeds, **options)

    def check(self, case, feeds, **options):
        """Except for 3xTF32 kernels, float32 operands are first rounded to TF32."""
        is_3xtf32 = self.config.is_3xtf32 if self.config else options.get("use_tf32") == 0
        if not is_3xtf32:
            feeds = [f | {n: round_to_tf32(f[n]) for n in ("query", "key", "value")} for f in feeds]
        for feed, actual in zip(feeds, self.run(case, feeds, **options), strict=True):
            assert_matches(case, feed, actual, is_3xtf32)


def assert_matches(case, feed, actual, is_3xtf32=False):
    """Allows one rounding of each probability, for the tensor cores, and one of the output."""
    dtype = case.spec.output_type
    weight_rounding = 0 if is_3xtf32 else max(UNIT_ROUNDOFF[dtype], UNIT_ROUNDOFF[ElementType.F16])
    expected = case.compute_expected(feed)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    tolerance = (
        weight_rounding * case.compute_expected(feed | {"value": np.abs(feed["value"])})
        + UNIT_ROUNDOFF[dtype] * np.abs(expected)
        + (FLOAT32_TOLERANCE if is_3xtf32 else TENSOR_CORE_TOLERANCE)
    )
    mismatches = np.argwhere(np.abs(actual - expected) > tolerance)
    shapes = [array.shape for array in feed.values()]
    assert not mismatches.size, f"{len(mismatches)} mismatches from {mismatches[0]} on {shapes}"
