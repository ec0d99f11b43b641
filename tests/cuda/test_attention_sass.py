"""The attention kernels' SASS, and the emulator's detection of bugs injected into them."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.planners.attention import make_plan
from onnxopt.custom_ops.cuda.planning.registry import make_tuned_plan
from onnxopt.custom_ops.schema import (
    HEAD_ALIGNMENT,
    MAX_HEAD_SIZE,
    Causality,
    ElementType,
    MaskKind,
)
from tests.cuda import cached_attention_builds, jobs
from tests.cuda.attention_builds import BUILDS, list_configs, make_forced_plan
from tests.cuda.harness import ON_HARDWARE, assert_no_spills_or_warnings, inline_headers
from tests.cuda.sass import disassemble, find_instructions, find_tensor_accesses
from tests.support.attention import AttentionCase
from tests.support.cached_attention import make_cached_spec

pytestmark = pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")

BERT = BUILDS["bert"][1]
MAX_REGISTER_SPEC = replace(
    BERT, mask=MaskKind.KEY_WEIGHTS, causal=Causality.BOTTOM_RIGHT, zeros_nan_rows=True
)
SPLIT, WGMMA = list_configs(BERT, "sm_90")[:2]
MAINLOOP = "if (!split.is_empty()) attend(split);"
PDL_WAIT = "ptx::pdl_wait_and_trigger();\n    "

# The config, the original code, its replacement, and the expected error.
INJECTED_BUGS = {
    "read before the wait": (
        SPLIT,
        PDL_WAIT + MAINLOOP,
        MAINLOOP + PDL_WAIT,
        "read before griddepcontrol",
    ),
    "write before the wait": (
        SPLIT,
        PDL_WAIT + MAINLOOP,
        "*arguments_.output.data = 0;" + PDL_WAIT + MAINLOOP,
        "write before griddepcontrol",
    ),
    "copies not awaited": (SPLIT, "ptx::cp_async_wait_group<0>();", "", "race"),
    "partial results overwrite tiles in use": (
        SPLIT,
        "__syncthreads();\n    softmax_.store_partial",
        "softmax_.store_partial",
        "race",
    ),
    "copies not fenced for wgmma": (WGMMA, "gemms_.fence_copies();", "", "fence"),
    "scores read early": (
        WGMMA,
        "overlapped_work();\n    ptx::wgmma_wait_group<0>();",
        "overlapped_work();",
        "accumulator",
    ),
}


@pytest.mark.parametrize(
    ("arch", "spec"),
    [*BUILDS.values(), ("sm_120", BERT), ("sm_90", MAX_REGISTER_SPEC)],
    ids=[*BUILDS, "sm_120", "max_registers"],
)
def test_attention_sass_has_expected_instructions_and_no_spills(arch, spec):
    fatbin = compile_fatbin(make_plan(spec, get_gpu_spec(arch)).source, arch)
    assert_no_spills_or_warnings(fatbin)
    suffix = {"f16": "16.F32 ", "bf16": "16.F32.BF16", "f32": "8.F32.TF32"}[spec.output_type]
    for config in list_configs(spec, arch):
        code = disassemble(fatbin)[f"onnxopt_attention_{config.name}"]
        if config.instruction == "wgmma":
            pv_gemms = find_instructions(code, rf"HGMMA.64x64x{suffix}.*tnspB")
            assert len(pv_gemms) == config.block_n // 16 * config.head_dim // 64, config
            # Each GEMM has one wait, and the PV GEMM overlaps the exponentials.
            assert len(find_instructions(code, "WARPGROUP.DEPBAR")) == 2, config
            overlapped = code[pv_gemms[0] : pv_gemms[-1]]
            assert len(find_instructions(overlapped, "MUFU.EX2")) >= config.block_n // 8, config
        else:
            assert find_instructions(code, f"HMMA.168{suffix}") and find_instructions(
                code, "LDSM"
            ), config
        assert find_instructions(code, "LDGSTS.*128"), config
        scalar_stores = set(find_instructions(code, r"\bSTG")) - set(
            find_instructions(code, r"\bSTG.E.128")
        )
        # Only a partial result's row maximum and row sum.
        assert find_instructions(code, r"\bSTG"), config
        assert len(scalar_stores) == bool(config.partial_bytes), config
        if get_gpu_spec(arch).has_pdl:
            # A non-coherent load may be moved above the wait for the previous kernel.
            assert not find_instructions(code, r"LDG\..*CONSTANT"), config
            row_map_load_count = 3 * (spec.mask in (MaskKind.KEYS, MaskKind.KEY_WEIGHTS))
            accesses = find_tensor_accesses(code, row_map_load_count)
            assert find_instructions(code, "ACQBULK")[0] < accesses[0], config


@pytest.mark.parametrize("build", cached_attention_builds.BUILDS)
def test_cached_attention_sass_has_wide_accesses_and_no_spills(build):
    arch, spec = cached_attention_builds.BUILDS[build]
    fatbin = compile_fatbin(make_tuned_plan(spec, get_gpu_spec(arch)).source, arch)
    # 3xTF32 does not fit in registers with the widest heads.
    assert_no_spills_or_warnings(fatbin, except_suffix="_exact" if spec.head_size > 128 else None)
    decode = disassemble(fatbin)[cached_attention_builds.DECODE_KERNEL]
    append = disassemble(fatbin)[cached_attention_builds.APPEND_KERNEL]
    assert find_instructions(decode, "HMMA") and find_instructions(decode, "LDGSTS.*128")
    if spec.rotary_size % 16 == 0:
        assert find_instructions(append, r"\bSTG") == find_instructions(append, r"\bSTG.E.128")
    if arch == "sm_90":
        for code in decode, append:
            assert not find_instructions(code, r"LDG\..*CONSTANT")
        prefetches, waits = (find_instructions(decode, name) for name in ("UBLKPF", "ACQBULK"))
        assert len(prefetches) == 2 and prefetches[-1] < waits[0]


@pytest.mark.parametrize(
    ("arch", "limit_kib"),
    [("sm_75", 64), ("sm_80", 163), ("sm_86", 99), ("sm_120", 99), ("sm_90", 227)],
)
def test_attention_kernels_fit_in_shared_memory(arch, limit_kib):
    for dtype in ElementType:
        for head_size in range(HEAD_ALIGNMENT, MAX_HEAD_SIZE + 1, HEAD_ALIGNMENT):
            spec = make_cached_spec(dtype=dtype, head_size=head_size)
            kernels = make_tuned_plan(spec, get_gpu_spec(arch)).kernels
            assert max(kernel.shared_bytes for kernel in kernels) <= limit_kib * 1024


@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_emulator_detects_injected_attention_bug(gpu_for, bug):
    config, original, replacement, expected_error = INJECTED_BUGS[bug]
    gpu, case = gpu_for("sm_90"), AttentionCase(BERT)
    plan = make_forced_plan(BERT, gpu.arch, config)
    source = inline_headers(plan.source, set())
    assert source.count(original) == 1
    gpu.install(plan, compile_fatbin(source.replace(original, replacement), gpu.arch))
    # Misaligned inputs are copied first, so the kernel depends on one before it.
    output = np.zeros((1, 16, BERT.head_size), np.float16)
    with pytest.raises(jobs.RunFailed, match=expected_error):
        gpu.call(
            jobs.run_with_guard_bands, case.make_model(), case.make_feed(1, 16, 300), output, 1
        )
