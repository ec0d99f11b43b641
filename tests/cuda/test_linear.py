"""The Linear kernels' results, element by element, in onnxruntime's CUDA provider."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import (
    VARIANTS,
    VARIANTS_3XTF32,
    GemvVariant,
    can_run,
    ceil_div,
)
from onnxopt.custom_ops.cuda.planning.launch_plan import GATHER_KERNEL
from onnxopt.custom_ops.schema import ElementType, Operation
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    PARTIAL_TILE_SPECS,
    TENSOR_CORE_TOLERANCE,
    Tf32Case,
    assert_matches,
    get_default_arch,
    get_kernel_symbol,
    round_to_operand_type,
)
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec

# One variant for each code path of the kernels.
REPRESENTATIVE_VARIANTS = [
    "wgmma_64x64",
    "wgmma_64x32_split4",
    "wgmma_128x128_pingpong_multicast",
    "wgmma_128x256_cooperative",
    "mma_16x32_split4",
    "mma_128x128",
    "gemv_8x16",
]


def get_small_variant(gpu):
    return "wgmma_64x32" if gpu.arch == "sm_90" else "mma_64x64"


def iter_variant_params():
    for dtype, spec in PARTIAL_TILE_SPECS.items():
        for name, variant in VARIANTS.items():
            if can_run(variant, spec, get_gpu_spec(get_default_arch(variant))):
                marks = (
                    [pytest.mark.sanitize]
                    if name in REPRESENTATIVE_VARIANTS and dtype == "bf16"
                    else []
                )
                yield pytest.param(dtype, name, marks=marks)


@pytest.mark.parametrize(("dtype", "name"), list(iter_variant_params()))
def test_linear_rows_at_tile_boundaries(gpu_for, dtype, name):
    variant, spec = VARIANTS[name], PARTIAL_TILE_SPECS[dtype]
    gpu = gpu_for(get_default_arch(variant))
    gpu.force_variant(spec, name)
    case = LinearCase(spec) if variant.is_3xtf32 else Tf32Case(spec)
    row_counts = [1, variant.block_m - 1, variant.block_m, variant.cluster_m + 1]
    tolerance = FLOAT32_TOLERANCE if variant.is_3xtf32 else TENSOR_CORE_TOLERANCE
    gpu.check(case, [case.make_feed(rows) for rows in row_counts], tolerance)
    padding = [GATHER_KERNEL] if dtype == "bf16" and not isinstance(variant, GemvVariant) else []
    gpu.assert_launched([*padding, get_kernel_symbol(variant)] * len(row_counts))


@pytest.mark.parametrize("name", [name for name in VARIANTS if VARIANTS[name].is_persistent])
def test_linear_persistent_blocks_process_multiple_tiles(gpu_for, name):
    gpu, variant, spec = gpu_for("sm_90"), VARIANTS[name], PARTIAL_TILE_SPECS["f32"]
    gpu.force_variant(spec, name)
    tiles = 7 * gpu.sm_count // 2  # three for some blocks, and four for others
    rows = ceil_div(tiles, ceil_div(spec.out_features, variant.block_n)) * variant.block_m - 5
    case = Tf32Case(spec)
    gpu.check(case, [case.make_feed(rows)])


@pytest.mark.parametrize("name", REPRESENTATIVE_VARIANTS)
def test_linear_full_tiles_across_rasterization_groups(gpu_for, name):
    variant = VARIANTS[name]
    gpu = gpu_for(get_default_arch(variant))
    k, n = 64 * variant.split_k, 2 * variant.block_n
    case = LinearCase(make_linear_spec(k, n, "add.column.f16,add.tensor.f16", dtype="f16"))
    gpu.force_variant(case.spec, name)
    gpu.check(case, [case.make_feed(min(19 * variant.block_m, 2304))])


@pytest.mark.parametrize(
    ("k", "n", "dtype", "output", "layout"),
    [
        (1, 1, "f16", "f16", "panels"),
        (3, 2, "f32", "f32", "kn"),
        (65, 33, "f32", "f32", "nk"),
        (64, 36, "f32", "f16", "kn"),
        (63, 34, "f16", "bf16", "nk"),
        (8, 40, "bf16", "f32", "panels"),
    ],
)
def test_linear_small_sizes_mixed_dtypes_and_weight_layouts(gpu, k, n, dtype, output, layout):
    epilogue = "mul.column.f32,sub.tensor.bf16,add.tensor.f32,add.column.f16"
    case = Tf32Case(make_linear_spec(k, n, epilogue, (), dtype, output, layout))
    gpu.force_variant(case.spec, get_small_variant(gpu))
    gpu.check(case, [case.make_feed(), case.make_feed(3), case.make_feed(2, 5, 7)])


@pytest.mark.parametrize(
    ("arch", "k", "input_dtype", "weight_dtype"),
    [("sm_90", 72, "f32", "f16"), ("sm_90", 37, "f16", "f32"), ("sm_80", 44, "f16", "bf16")],
)
def test_linear_casts_input_to_weight_dtype(gpu_for, arch, k, input_dtype, weight_dtype):
    spec = replace(
        make_linear_spec(k, 40, dtype=weight_dtype, output="f32"),
        input_type=ElementType(input_dtype),
    )
    gpu, case = gpu_for(arch), Tf32Case(spec)
    gpu.force_variant(spec, get_small_variant(gpu))
    feeds = [case.make_feed(1), case.make_feed(3, 45)]
    feeds[1]["x"][0, :2, -1] = np.nan, np.inf
    for feed, actual in zip(feeds, gpu.call(jobs.run_each, case.make_model(), feeds), strict=True):
        assert_matches(case, {"x": round_to_operand_type(feed["x"], spec.weight_type)}, actual)
    gpu.assert_launched(["onnxopt_convert", f"onnxopt_linear_{get_small_variant(gpu)}"] * 2)


@pytest.mark.parametrize(
    ("name", "n", "dtype"),
    [
        ("wgmma_128x96_pingpong", 100, "f16"),
        ("wgmma_64x32_split4", 37, "f32"),
        ("mma_64x64", 50, "bf16"),
        ("mma_16x32_split4", 64, "f16"),
    ],
)
def test_gated_linear_variants(gpu_for, name, n, dtype):
    gpu = gpu_for(get_default_arch(VARIANTS[name]))
    epilogue = f"add.column.{dtype},silu,mul.product.{dtype},add.tensor.{dtype}"
    case = Tf32Case(make_linear_spec(200, n, epilogue, dtype=dtype))
    gpu.force_variant(case.spec, name)
    gpu.check(case, [case.make_feed(1), case.make_feed(131)])
    gpu.assert_launched([get_kernel_symbol(VARIANTS[name])] * 2)


# Saturating ops alternate with others, so that an error in any op reaches the output.
EPILOGUES = [
    ("mul.scalar,gelu,sub.column.f32,leaky_relu,div.tensor.f16,silu,sub.scalar", (2.5, 0.1, 1)),
    ("tanh,mul.tensor.f32,quick_gelu,div.column.bf16,add.scalar,gelu_tanh", (1.702, -0.25)),
    ("div.scalar,hard_swish,add.tensor.bf16,clip,sigmoid", (0.3, -1.5, 2)),
    ("hard_sigmoid,mul.column.f16,sub.tensor.f32,relu", (0.3, 0.4)),
    ("quantize", (0.05, 100)),
    ("", ()),
]


def test_epilogue_cases_cover_every_operation():
    operations = {op.split(".")[0] for text, _ in EPILOGUES for op in text.split(",")}
    assert operations >= set(Operation)


@pytest.mark.parametrize(("epilogue", "parameters"), EPILOGUES)
def test_linear_epilogue_ops_with_non_finite_values(gpu, epilogue, parameters):
    case = Tf32Case(make_linear_spec(16, 40, epilogue, parameters))
    gpu.force_variant(case.spec, get_small_variant(gpu))
    feed = case.make_feed(70)
    feed["x"][[1, 2, 69], [0, 15, 7]] = np.nan, np.inf, -np.inf
    feed["x"][3] = 0
    gpu.check(case, [feed], FLOAT32_TOLERANCE)


def test_linear_with_eight_tensor_operands(gpu):
    case = LinearCase(make_linear_spec(16, 64, ",".join(["add.tensor.f32"] * 8), dtype="f16"))
    gpu.force_variant(case.spec, get_small_variant(gpu))
    gpu.check(case, [case.make_feed(65)])


@pytest.mark.parametrize("name", ["wgmma_64x64", "wgmma_64x32_split4", "mma_64x64"])
def test_linear_confines_non_finite_weight_to_its_column(gpu_for, name):
    gpu, case = gpu_for(get_default_arch(VARIANTS[name])), Tf32Case(PARTIAL_TILE_SPECS["f32"])
    gpu.force_variant(case.spec, name)
    case.weight[[0, 40, 299], [0, 3, 291]] = np.inf, np.nan, -np.inf
    gpu.check(case, [case.make_feed(9)])


def test_linear_tf32_rounds_to_nearest(gpu):
    case = LinearCase(make_linear_spec(16, 40))
    gpu.force_variant(case.spec, get_small_variant(gpu))
    value = np.float32(1 + 0.9 * 2**-10)
    case.weight[:] = value
    [actual] = gpu.call(jobs.run_each, case.make_model(), [{"x": np.full((3, 16), value)}])
    np.testing.assert_allclose(actual, 16 * (1 + 2**-10) ** 2, rtol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS_3XTF32, ids=lambda variant: variant.name)
def test_linear_3xtf32_preserves_infinity_and_float_max(gpu_for, variant):
    gpu, case = gpu_for("sm_80"), LinearCase(PARTIAL_TILE_SPECS["f32"])
    gpu.force_variant(case.spec, variant.name)
    case.weight[5] = 0.25  # no low bits to multiply an infinity by
    case.weight[9, 7] = np.inf
    feed = case.make_feed(6)
    feed["x"][:4, 5] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    gpu.check(case, [feed], FLOAT32_TOLERANCE)


def test_linear_3xtf32_stays_accurate_with_large_k(gpu):
    case = LinearCase(make_linear_spec(8192, 32))
    gpu.force_variant(case.spec, "mma_64x64_exact")
    case.weight = abs(case.weight)
    feed = {"x": abs(case.make_feed(4)["x"])}
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed], use_tf32=0)
    assert compute_relative_error(actual, case.compute_expected(feed)) < 2e-6


@pytest.mark.skipif(not ON_HARDWARE, reason="too large to emulate")
def test_linear_output_with_more_than_int32_max_elements(gpu):
    case = LinearCase(make_linear_spec(8, 2**14, dtype="f16"))
    gpu.force_variant(
        case.spec, "wgmma_128x256_cooperative" if gpu.arch == "sm_90" else "mma_128x128"
    )
    feed = case.make_feed(2**17 + 100)
    actual = gpu.call(jobs.run_for_last_rows, case.make_model(), feed, 200)
    assert_matches(case, {"x": feed["x"][-200:]}, actual)
