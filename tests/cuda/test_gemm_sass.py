"""The GEMM and Conv kernels' SASS. The emulator runs PTX, so it cannot check this."""

import re

import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin, read_compiler_log
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS, MmaVariant, WgmmaVariant
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.planners.batched_matmul import VARIANTS as BATCHED_VARIANTS
from onnxopt.custom_ops.cuda.planning.planners.batched_matmul import WGMMA_VARIANTS
from tests.cuda import conv_builds, fp8_builds
from tests.cuda.batched_matmul_builds import WGMMA_BUILDS, compile_wgmma_build
from tests.cuda.harness import (
    ON_HARDWARE,
    PARTIAL_TILE_SPECS,
    assert_no_spills_or_warnings,
    compile_family,
    get_kernel_symbol,
    make_forced_plan,
)
from tests.cuda.sass import disassemble, find_instructions, find_tensor_accesses
from tests.support.linear import make_linear_spec

pytestmark = pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")

FAMILIES = {"sm_90": WgmmaVariant, "sm_80": MmaVariant}
BUILDS = [(arch, dtype) for arch in FAMILIES for dtype in PARTIAL_TILE_SPECS]
BERT_LAYER = make_linear_spec(768, 3072, "add.column.f16,gelu,add.tensor.f16", dtype="f16")


def compile_partial_tile_spec(arch, dtype):
    return compile_family(PARTIAL_TILE_SPECS[dtype], arch, FAMILIES[arch])


def compile_bert_layer(arch):
    return compile_fatbin(make_plan(BERT_LAYER, get_gpu_spec(arch)).source, arch)


def disassemble_variants(fatbin, op="linear"):
    """Returns each tiled GEMM kernel's instructions, by variant."""
    functions = {n: code for n, code in disassemble(fatbin).items() if f"_{op}_" in n}
    functions = {name: code for name, code in functions.items() if "_gemv_" not in name}
    variants = VARIANTS.values() if op != "batched" else (*BATCHED_VARIANTS, *WGMMA_VARIANTS)
    symbols = {variant: f"onnxopt_{op}_{variant.name}" for variant in variants}
    kernels = {
        variant: functions[symbol] for variant, symbol in symbols.items() if symbol in functions
    }
    assert len(kernels) == len(functions) > 0
    return kernels


def read_register_counts(fatbin):
    matches = re.findall(r"properties for (\w+)\n.*\n.*Used (\d+) reg", read_compiler_log(fatbin))
    return {symbol: int(count) for symbol, count in matches}


def assert_wgmma_in_flight(code, variant, suffix=""):
    mma_indices = find_instructions(code, rf"[HQ]GMMA\.64x{variant.block_n}x{suffix}")
    assert len(mma_indices) == 4 * variant.accumulators_per_thread // (variant.block_n // 2), (
        variant
    )
    assert len(find_instructions(code, "WARPGROUP.ARRIVE")) == 1, variant
    waits = find_instructions(code, "WARPGROUP.DEPBAR")
    assert [code[index][-3:] for index in waits] == ["0x1", "0x0"], variant
    assert waits[0] > mma_indices[-1], variant


@pytest.mark.parametrize(("arch", "dtype"), BUILDS)
def test_linear_has_no_spills_or_serialized_wgmma(arch, dtype):
    assert_no_spills_or_warnings(compile_partial_tile_spec(arch, dtype))


@pytest.mark.parametrize("dtype", PARTIAL_TILE_SPECS)
def test_hopper_linear_keeps_wgmma_in_flight(dtype):
    suffix = {"f16": "16.F32 ", "bf16": "16.F32.BF16", "f32": "8.F32.TF32"}[dtype]
    for variant, code in disassemble_variants(compile_partial_tile_spec("sm_90", dtype)).items():
        assert_wgmma_in_flight(code, variant, suffix)
        assert len(find_instructions(code, "UTMALDG")) == 2, variant
        assert len(find_instructions(code, "UTMALDG.*MULTICAST")) == variant.multicast - 1, variant


@pytest.mark.parametrize("build", WGMMA_BUILDS)
def test_hopper_batched_matmul_keeps_wgmma_in_flight_and_stores_full_sectors(build):
    (spec, variants), fatbin = WGMMA_BUILDS[build], compile_wgmma_build(build)
    for variant in variants:
        code = disassemble_variants(fatbin, "batched")[variant]
        assert_wgmma_in_flight(code, variant)
        assert bool(find_instructions(code, "HGMMA.*tnspB")) != spec.transpose_right, variant
        stores = find_instructions(code, "STG")
        assert stores == find_instructions(code, rf"STG\.E\.{32 * spec.output_type.size}") != [], (
            variant
        )
        assert not find_instructions(code, r"LDG\..*CONSTANT"), variant
        assert (
            not variant.is_persistent
            or read_register_counts(fatbin)[f"onnxopt_batched_{variant.name}"] == 168
        )


@pytest.mark.parametrize("dtype", PARTIAL_TILE_SPECS)
def test_persistent_linear_launches_with_enough_registers_for_setmaxnreg(dtype):
    """With fewer than 168 registers at launch, setmaxnreg would block forever."""
    fatbin = compile_partial_tile_spec("sm_90", dtype)
    for variant, code in disassemble_variants(fatbin).items():
        assert len(find_instructions(code, "USETMAXREG")) == (2 if variant.is_persistent else 0), (
            variant
        )
        assert (
            not variant.is_persistent
            or read_register_counts(fatbin)[get_kernel_symbol(variant)] == 168
        ), variant


@pytest.mark.parametrize("dtype", PARTIAL_TILE_SPECS)
def test_ampere_linear_uses_tensor_cores_and_cp_async(dtype):
    suffix = {"f16": "16816.F32 ", "bf16": "16816.F32.BF16", "f32": "1688.F32.TF32"}[dtype]
    for variant, code in disassemble_variants(compile_partial_tile_spec("sm_80", dtype)).items():
        for instruction in f"HMMA.{suffix}", "LDSM", "LDGSTS.*128":
            assert find_instructions(code, instruction), (variant, instruction)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_bert_linear_has_vectorized_accesses_and_no_spills(arch):
    assert_no_spills_or_warnings(compile_bert_layer(arch))
    for variant, code in disassemble_variants(compile_bert_layer(arch)).items():
        width = "64" if variant.split_k > 1 else "128"
        accesses = find_tensor_accesses(code, row_map_load_count=1)
        assert accesses and all(f".E.{width}" in code[index] for index in accesses), variant
        if arch != "sm_80":
            # A non-coherent load may be moved above the wait for the previous kernel.
            assert not find_instructions(code, r"LDG\..*CONSTANT"), variant
            assert find_instructions(code, "ACQBULK")[0] < accesses[0], variant


@pytest.mark.parametrize("key", conv_builds.BUILDS)
def test_conv_has_no_spills_or_non_coherent_loads(key):
    fatbin = conv_builds.BUILDS[key].compile()
    assert_no_spills_or_warnings(fatbin)
    for name, code in disassemble(fatbin).items():
        assert (
            not find_instructions(code, r"LDG\..*CONSTANT")
            or conv_builds.BUILDS[key].arch == "sm_80"
        ), name


def test_hopper_conv_loads_each_tap_with_one_tma_instruction():
    fatbin = conv_builds.BUILDS["hopper"].compile()
    for variant, code in disassemble_variants(fatbin, "conv").items():
        assert_wgmma_in_flight(code, variant)
        assert len(find_instructions(code, "UTMALDG.4D.IM2COL")) == 1, variant
        assert (
            not variant.is_persistent
            or read_register_counts(fatbin)[f"onnxopt_conv_{variant.name}"] == 168
        )


def test_ampere_conv_overlaps_tap_addressing_with_mma():
    code = disassemble(conv_builds.BUILDS["ampere"].compile())["onnxopt_conv_mma_128x128"]
    mma_indices = find_instructions(code, "HMMA")
    # Each occupies its tensor core for 8 cycles.
    assert mma_indices[-1] - mma_indices[0] < 4 * len(mma_indices)


def test_stem_conv_issues_all_loads_before_first_shared_store():
    code = disassemble(conv_builds.BUILDS["stem"].compile())["onnxopt_conv_mma_64x64"]
    first_store = find_instructions(code, "STS.128")[0]
    assert len(find_instructions(code[:first_store], r"LDG\.E\.U16")) >= 4 * 7


def test_fp8_linear_uses_tensor_cores_without_spills():
    for arch in fp8_builds.LARGE_K_VARIANTS:
        fatbin = fp8_builds.compile_large_k_variants(arch)
        assert_no_spills_or_warnings(fatbin)
        for variant, code in disassemble_variants(fatbin).items():
            if arch == "sm_90":
                assert_wgmma_in_flight(code, variant, "32.F32.E4M3.E4M3")
            else:
                assert find_instructions(code, r"QMMA\.16832\.F32\.E4M3"), variant


def test_epilogue_interleaves_stores_with_arithmetic():
    spec = make_linear_spec(768, 3072, "add.column.f32,gelu")
    plan = make_forced_plan(spec, "sm_90", "wgmma_128x128_pingpong")
    fatbin = compile_fatbin(plan.source, "sm_90")
    assert_no_spills_or_warnings(fatbin)
    [code] = disassemble_variants(fatbin).values()
    stores, start = find_instructions(code, "STG"), find_instructions(code, "HGMMA")[-1]
    assert stores[0] - start < (stores[-1] - start) / 4


def test_gelu_epilogue_is_shorter_than_overlapping_mainloop():
    for variant, code in disassemble_variants(compile_bert_layer("sm_90")).items():
        if variant.split_k == 1:
            values_per_thread = variant.block_m * variant.block_n / 128
            values_per_thread /= 1 if variant.ping_pong else variant.warpgroups
            epilogue_length = (
                find_instructions(code, "STG")[-1] - find_instructions(code, "HGMMA")[-1]
            )
            assert epilogue_length / values_per_thread < 16, (
                variant
            )  # at K = 768, the mainloop takes 48 cycles per value
