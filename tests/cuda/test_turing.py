"""The sm_75 paths: copies through registers, m16n8k8, and FMAs for float32 and bfloat16.

float32 operands are not rounded to TF32 here, and get the tolerance of `use_tf32=0`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.gemm_variants import MMA_VARIANTS, VARIANTS, MmaVariant
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.planners import batched_matmul
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import attention_builds, batched_matmul_builds, conv_builds, jobs, lstm_builds
from tests.cuda.cached_attention_builds import DECODE_KERNEL, CachedAttentionRunner
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    PARTIAL_TILE_SPECS,
    TENSOR_CORE_TOLERANCE,
    assert_no_spills_or_warnings,
    compile_family,
    get_kernel_symbol,
    make_forced_plan,
    make_routed_plan,
)
from tests.cuda.sass import disassemble, find_instructions
from tests.cuda.test_block_linear import CASES as BLOCK_CASES
from tests.cuda.test_block_linear import make_case as make_block_case
from tests.support.attention import AttentionCase
from tests.support.conv import ConvCase
from tests.support.linear import BatchedMatMulCase, LinearCase, make_linear_spec
from tests.support.lstm import LstmCase, make_lstm_spec

ARCH = "sm_75"
GPU_SPEC = get_gpu_spec(ARCH)
FMA_VARIANTS = "gemv_8x16", "mma_16x32_split4", "mma_128x128"
FMA_SPECS = {
    "f32": make_linear_spec(140, 44, "add.column.f32,relu,add.tensor.f32"),
    "bf16": make_linear_spec(272, 44, "add.column.bf16,clip", (-1.5, 2), dtype="bf16"),
}


@pytest.fixture
def turing(gpu_for):
    gpu = gpu_for(ARCH)
    if gpu.arch != ARCH:
        pytest.skip("needs an sm_75 GPU")
    return gpu


def get_tolerance(dtype):
    return TENSOR_CORE_TOLERANCE if dtype == "f16" else FLOAT32_TOLERANCE


def assert_no_spills_in_mainloop(code):
    """The largest tiles may keep a few values for the epilogue in local memory."""
    multiplies = find_instructions(code, "HMMA")
    assert not find_instructions(code[multiplies[0] : multiplies[-1]], "LDL|STL")


@cache
def compile_fma_variants(dtype):
    plan = make_routed_plan(FMA_SPECS[dtype], ARCH, dict(enumerate(FMA_VARIANTS, 1)))
    return compile_fatbin(plan.source, ARCH)


@pytest.mark.parametrize("variant", MMA_VARIANTS, ids=lambda variant: variant.name)
def test_float16_linear_rows_at_tile_boundaries(turing, variant):
    case = LinearCase(PARTIAL_TILE_SPECS["f16"])
    turing.force_variant(case.spec, variant.name)
    turing.check(case, [case.make_feed(rows) for rows in (1, variant.block_m + 1)])
    turing.assert_launched([get_kernel_symbol(variant)] * 2)


@pytest.mark.parametrize("name", FMA_VARIANTS)
@pytest.mark.parametrize("dtype", FMA_SPECS)
def test_fma_linear_has_float32_accuracy_and_range(turing, dtype, name):
    case = LinearCase(FMA_SPECS[dtype])
    turing.install(make_forced_plan(case.spec, ARCH, name), compile_fma_variants(dtype))
    case.weight[5] = 2.0**-100
    feed = case.make_feed(VARIANTS[name].block_m + 1)
    feed["x"][:4, 5] = np.inf, -np.inf, np.nan, 2.0**100
    turing.check(case, [feed], FLOAT32_TOLERANCE)
    turing.assert_launched([get_kernel_symbol(VARIANTS[name])])


def test_bfloat16_output_rounds_ties_to_even(turing):
    """Each output is 1 + i / 256 times a power of two, and bfloat16 keeps multiples of 1 / 128."""
    case = LinearCase(FMA_SPECS["bf16"])
    turing.install(make_forced_plan(case.spec, ARCH, "gemv_8x16"), compile_fma_variants("bf16"))
    case.weight[:], case.columns["operand_0"][:] = 0, 0
    case.weight[0], case.weight[1] = 1, np.arange(44) / 256
    feed = case.make_feed(3)
    feed["x"][:, :2] = [[1], [-1], [2.0**-90]]
    [actual] = turing.call(jobs.run_each, case.make_model(), [feed])
    expected = case.compute_expected(feed).astype(np.float32).astype(bfloat16)
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("name", ["f16_4bit_short_blocks", "f16_8bit"])
def test_block_weight_in_decode_and_prefill(turing, name):
    _, spec, gemv_columns, tile = BLOCK_CASES[name]
    case, names = make_block_case(spec), [f"gemv_8x{gemv_columns}", f"mma_{tile}"]
    plan = make_routed_plan(spec, ARCH, dict(zip((1, 9), names, strict=True)))
    turing.install(plan)
    turing.check(case, [case.make_feed(rows) for rows in (3, VARIANTS[names[1]].block_m + 1)])
    turing.assert_launched([get_kernel_symbol(VARIANTS[name]) for name in names])
    assert_no_spills_in_mainloop(disassemble(turing.compile(plan))[f"onnxopt_linear_{names[1]}"])


@pytest.mark.parametrize(("key", "name"), [("ampere", "mma_128x128"), ("stem", "mma_64x64")])
def test_conv_loaders(turing, key, name):
    build = replace(conv_builds.BUILDS[key], arch=ARCH, variant_names=(name,))
    case = ConvCase(build.spec)
    build.install(turing, name)
    turing.check(case, [case.make_feed(*shape) for shape in build.input_shapes])
    turing.assert_launched([f"onnxopt_conv_{name}"] * len(build.input_shapes))
    assert_no_spills_in_mainloop(disassemble(build.compile())[f"onnxopt_conv_{name}"])


@pytest.mark.parametrize("build", ["f16", "f32"])
def test_batched_matmul(turing, build):
    spec, routes = batched_matmul_builds.BUILDS[build][1], {1: batched_matmul.VARIANTS[1]}
    plan = batched_matmul.assemble_plan(spec, GPU_SPEC, routes, routes if build == "f32" else {})
    turing.install(plan)
    case = BatchedMatMulCase(spec)
    turing.check(case, [case.make_feed((2,), 65, 136, 72)], get_tolerance(build))
    turing.assert_launched(["onnxopt_batched_mma_64x64"])


@pytest.mark.parametrize(
    ("build", "index"), [("bert", 0), ("bert", 2), ("gpt2", 1), ("modernbert", 1)]
)
def test_attention_across_key_blocks(turing, build, index):
    """The last build's head is too wide for a block in registers."""
    spec = attention_builds.BUILDS[build][1]
    config, case = attention_builds.list_configs(spec, ARCH)[index], AttentionCase(spec)
    plan = attention_builds.make_forced_plan(spec, ARCH, config)
    turing.install(plan)
    feed = case.make_feed(2, config.block_m + 1, 2 * config.block_n + 5)
    [actual] = turing.call(jobs.run_each, case.make_model(), [feed])
    attention_builds.assert_matches(case, feed, actual, is_3xtf32=spec.output_type == "f32")
    turing.assert_launched([f"onnxopt_attention_{config.name}"])
    assert_no_spills_or_warnings(turing.compile(plan))


def test_cached_attention_decodes_across_key_blocks(turing):
    runner = CachedAttentionRunner(lambda arch: turing, "llama")
    sizes = (1, 1, 0), (2, 4, 126), (1, 2, 639)
    runner.check([runner.case.make_feed(*size) for size in sizes])
    turing.assert_launched([DECODE_KERNEL] * len(sizes))


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_lstm(turing, dtype):
    case = LstmCase(make_lstm_spec(19, 21, 2, dtype=dtype))
    turing.install(make_plan(case.spec, GPU_SPEC))
    feed = case.make_feed(4, 3)
    [outputs] = turing.call(jobs.run_for_all_outputs, case.make_model(), [feed])
    lstm_builds.assert_matches(case, feed, outputs, is_3xtf32=dtype == "f32")


@pytest.mark.parametrize("dtype", ElementType)
@pytest.mark.parametrize("size", [8, 256, 1000, 4096, 14336, 40000])
def test_plans_fit_in_64_kib_and_need_no_3xtf32_kernel(dtype, size):
    specs = [
        make_linear_spec(size, 4096, dtype=dtype),
        make_lstm_spec(size // 8, size // 8, 2, dtype=dtype),
    ]
    for plan in (make_plan(spec, GPU_SPEC) for spec in specs):
        assert max(kernel.shared_bytes for kernel in plan.kernels) <= 64 * 1024
        assert plan.routes_3xtf32 == (plan.routes if dtype is ElementType.F32 else ())


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
def test_linear_loads_next_block_between_mmas_without_spills():
    fatbin = compile_family(PARTIAL_TILE_SPECS["f16"], ARCH, MmaVariant)
    for compiled in fatbin, *map(compile_fma_variants, FMA_SPECS):
        assert_no_spills_or_warnings(compiled)
    for variant in MMA_VARIANTS:
        code = disassemble(fatbin)[get_kernel_symbol(variant)]
        multiplies = find_instructions(code, r"HMMA\.1688\.F32")
        loads, stores = (
            [index for index in find_instructions(code, name) if index < multiplies[-1]]
            for name in (r"LDG\.E\.\S*128", r"STS\.128")
        )
        # A block's loads follow the previous block's stores, so they span a whole iteration.
        assert multiplies[0] < stores[-1] < loads[-1], variant
