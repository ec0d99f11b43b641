"""The few-row kernel, and Linear's input norm. test_linear.py also runs each variant."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import (
    GEMV_VARIANTS,
    VARIANTS,
    GemvVariant,
    count_staged_rows,
    get_gemm_n,
)
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import GATHER_KERNEL
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    PARTIAL_TILE_SPECS,
    UNIT_ROUNDOFF,
    assert_no_spills_or_warnings,
    compile_family,
    emulator_only,
)
from tests.cuda.sass import disassemble, find_instructions
from tests.support.linear import (
    LinearCase,
    compute_relative_error,
    make_block_spec,
    make_linear_spec,
    with_input_norm,
)

NORM_KERNEL = "onnxopt_input_norm"


def make_gated_spec(k, n, dtype):
    return make_linear_spec(k, n, f"silu,mul.product.{dtype},add.tensor.{dtype}", dtype=dtype)


def check_rounded_input(gpu, case, feeds, **options):
    """The normalized input is rounded to the weight's type, and the gate can double that error."""
    tolerance = max(6 * UNIT_ROUNDOFF[case.spec.weight_type], FLOAT32_TOLERANCE)
    results = gpu.call(jobs.run_each, case.make_model(), feeds, **options)
    for feed, actual in zip(feeds, results, strict=True):
        for row, expected in zip(actual, case.compute_expected(feed), strict=True):
            assert compute_relative_error(row, expected) < tolerance


@pytest.mark.parametrize(
    ("arch", "name", "kind", "input_type", "dtype", "k", "n"),
    [
        pytest.param("sm_90", "gemv_8x4", "rms", "f32", "f16", 576, 40, marks=pytest.mark.sanitize),
        pytest.param(
            "sm_90", "gemv_8x32", "layer", "bf16", "bf16", 301, 37, marks=pytest.mark.sanitize
        ),
        ("sm_80", "gemv_8x16", "layer", "f32", "f32", 2500, 24),  # several batches in each pass
        ("sm_90", "gemv_8x128", "rms", "f16", "f16", 40, 100),  # most threads have no vector
    ],
)
def test_input_norm_takes_one_launch_for_few_rows(
    gpu_for, arch, name, kind, input_type, dtype, k, n
):
    gpu = gpu_for(arch)
    case = LinearCase(with_input_norm(make_gated_spec(k, n, dtype), kind, input_type))
    tiled = "mma_64x64_exact" if dtype == "f32" else "mma_64x64"
    gpu.route_variants(case.spec, {1: name, 9: tiled})
    row_counts = [1, 2, 3, 5, 8, 11]
    check_rounded_input(gpu, case, [case.make_feed(rows) for rows in row_counts], use_tf32=0)
    padding = [GATHER_KERNEL] * (k * case.spec.weight_type.size % 16 != 0)
    gpu.assert_launched(
        [*[f"onnxopt_linear_{name}"] * 5, NORM_KERNEL, *padding, f"onnxopt_linear_{tiled}"]
    )


def test_input_norm_keeps_rows_apart_and_accepts_values_beyond_float16(gpu_for):
    gpu, case = (
        gpu_for("sm_90"),
        LinearCase(with_input_norm(make_gated_spec(576, 40, "f16"), "rms", "f32")),
    )
    gpu.route_variants(case.spec, {1: "gemv_8x4", 9: "mma_64x64"})
    feed = case.make_feed(4)
    feed["x"][0] *= 1e7
    feed["x"][1] = 0
    feed["x"][2, 575] = np.nan
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert np.isnan(actual[2]).all()
    for row in 0, 1, 3:
        assert compute_relative_error(actual[row], case.compute_expected(feed)[row]) < 2e-3


def test_input_norm_precedes_fp8_quantization(gpu_for):
    gpu = gpu_for("sm_90")
    spec = with_input_norm(make_linear_spec(70, 40, dtype="f16", format="fp8"), "layer", "f32")
    case = LinearCase(spec)
    gpu.force_variant(spec, "wgmma_64x32")
    feed = case.make_feed(3)
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert 0.01 < compute_relative_error(actual, case.compute_expected(feed)) < 0.06
    gpu.assert_launched([NORM_KERNEL, "onnxopt_quantize", "onnxopt_linear_wgmma_64x32"])


def test_gemv_converts_its_input_and_shrinks_its_tile_for_long_rows(gpu_for):
    spec = replace(
        make_linear_spec(13001, 3, dtype="f16", output="f32"), input_type=ElementType.F32
    )
    assert count_staged_rows(spec, get_gpu_spec("sm_80")) == 3
    gpu, case = gpu_for("sm_80"), LinearCase(spec)
    gpu.force_variant(spec, "gemv_8x8")
    feeds = [case.make_feed(rows) for rows in (1, 7)]
    for feed in feeds:
        feed["x"] = feed["x"].astype(np.float16).astype(np.float32)
    gpu.check(case, feeds)
    gpu.assert_launched(["onnxopt_linear_gemv_8x8"] * 2)


@emulator_only
def test_gemv_takes_shared_memory_only_for_the_rows_that_it_has(gpu_for):
    gpu, case = gpu_for("sm_90"), LinearCase(PARTIAL_TILE_SPECS["f16"])
    gpu.force_variant(case.spec, "gemv_8x128")
    gpu.check(case, [case.make_feed(rows) for rows in (1, 2, 9)])
    one, two, full = (launch.shared_bytes for launch in gpu.read_launches())
    assert two - one >= 2 * case.spec.in_features and full == one + 7 * (two - one)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
@pytest.mark.parametrize(("k", "n"), [(1536, 576), (576, 49152), (4096, 14336), (14336, 4096)])
def test_plan_routes_few_rows_to_enough_gemv_blocks(arch, k, n):
    gpu_spec = get_gpu_spec(arch)
    for spec in make_linear_spec(k, n), make_gated_spec(k, n, "f16"), make_block_spec(k, n):
        plan = make_plan(with_input_norm(spec, "rms", "f32"), gpu_spec)
        for first, second, *_ in filter(None, (plan.routes, plan.routes_3xtf32)):
            variant = VARIANTS[first.kernel.name]
            assert isinstance(variant, GemvVariant) and second.first_size == 9
            assert get_gemm_n(spec) // variant.block_n >= min(gpu_spec.sm_count, n // 4)


def test_plan_has_no_gemv_if_a_row_exceeds_shared_memory():
    plan = make_plan(make_linear_spec(30000, 64), get_gpu_spec("sm_90"))
    assert not any(isinstance(VARIANTS[kernel.name], GemvVariant) for kernel in plan.kernels)


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
@pytest.mark.parametrize("dtype", PARTIAL_TILE_SPECS)
def test_gemv_loads_weights_in_vectors_before_the_pdl_wait(dtype):
    spec = PARTIAL_TILE_SPECS[dtype]
    fatbin = compile_family(spec, "sm_90", GemvVariant)
    assert_no_spills_or_warnings(fatbin)
    for variant in GEMV_VARIANTS:
        code = disassemble(fatbin)[f"onnxopt_linear_{variant.name}"]
        early_loads = find_instructions(
            code[: find_instructions(code, "ACQBULK")[0]], r"LDG.*\.128"
        )
        assert len(early_loads) == variant.get_stage_count(spec) * (1 + (variant.block_n >= 16))
        assert find_instructions(code, "PREEXIT")[0] < early_loads[0]
        assert find_instructions(code, "HMMA") and find_instructions(code, "UBLKPF")
        assert not find_instructions(code, r"LDG\..*CONSTANT")
