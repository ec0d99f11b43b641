"""The BatchedMatMul kernels' results, in onnxruntime's CUDA provider."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.planners.batched_matmul import (
    VARIANTS,
    VARIANTS_3XTF32,
    assemble_plan,
    make_plan,
)
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.cuda.batched_matmul_builds import (
    BUILDS,
    F16_SPEC,
    LARGEST,
    WGMMA_BUILDS,
    compile_wgmma_build,
    make_batched_spec,
)
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    TENSOR_CORE_TOLERANCE,
    assert_matches,
    assert_no_spills_or_warnings,
    round_to_tf32,
)
from tests.support.linear import BatchedMatMulCase


def iter_variant_params():
    for build, (_, spec) in BUILDS.items():
        for variant in VARIANTS + VARIANTS_3XTF32 * (spec.input_type is ElementType.F32):
            yield pytest.param(build, variant, id=f"{build}-{variant.name}")


def install_variant(gpu, spec, variant, fatbin):
    """Runs only `variant`, from a fatbin that may hold others."""
    gpu_spec, routes = get_gpu_spec(gpu.arch), {1: variant}
    assert_no_spills_or_warnings(fatbin)
    routes_3xtf32 = routes if spec.input_type is ElementType.F32 else {}
    gpu.install(assemble_plan(spec, gpu_spec, routes, routes_3xtf32), fatbin)
    return BatchedMatMulCase(spec)


def install_default_plan(gpu, spec):
    gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    return BatchedMatMulCase(spec)


@pytest.mark.parametrize(("build", "variant"), list(iter_variant_params()))
def test_batched_matmul_mma_sizes_at_tile_boundaries(gpu_for, build, variant):
    arch, spec = BUILDS[build]
    gpu = gpu_for(arch)
    case = install_variant(gpu, spec, variant, gpu.compile(make_plan(spec, get_gpu_spec(gpu.arch))))
    m, n = variant.block_m, variant.block_n
    sizes = [(1, 1, 1), (m - 1, 13, n - 3), (m, 64, n), (m + 1, 808, n + 8), (2 * m + 3, 37, 2 * n)]
    feeds = [case.make_feed((2,), *size) for size in sizes]
    if not variant.is_3xtf32:
        feeds = [{name: round_to_tf32(array) for name, array in feed.items()} for feed in feeds]
    gpu.check(case, feeds, FLOAT32_TOLERANCE if variant.is_3xtf32 else TENSOR_CORE_TOLERANCE)


@pytest.mark.parametrize(
    ("build", "variant"),
    [(build, variant) for build, (_, variants) in WGMMA_BUILDS.items() for variant in variants],
    ids=lambda value: getattr(value, "name", value),
)
def test_batched_matmul_wgmma_sizes_at_tile_boundaries(gpu_for, build, variant):
    gpu = gpu_for("sm_90")
    case = install_variant(gpu, WGMMA_BUILDS[build][0], variant, compile_wgmma_build(build))
    m, n = variant.cluster_m, variant.block_n
    # The last size gives each persistent warpgroup several tiles.
    sizes = [(2, m - 1, 13, n - 4), (2, m, 64, n), (2, m + 1, 520, n + 8), (35, 3, 136, 8)]
    feeds = [case.make_feed((batch,), *size) for batch, *size in sizes]
    gpu.check(
        case, [{name: round_to_tf32(array) for name, array in feed.items()} for feed in feeds]
    )


@pytest.mark.sanitize
def test_batched_matmul_wgmma_broadcasts_and_isolates_batches(gpu_for):
    gpu = gpu_for("sm_90")
    case = install_variant(gpu, F16_SPEC, LARGEST, compile_wgmma_build("f16"))
    poisoned = case.make_feed((3,), 5, 24, 8)
    poisoned["left"][1] = poisoned["right"][1] = np.nan
    feeds = [
        poisoned,
        case.make_feed(
            (2, 1, 3), 5, 16, 12, right_batch=(2, 1)
        ),  # only the right operand is staged
        case.make_feed((), 5, 12, 8, right_batch=(3,)),
        case.make_feed((3,), 5, 16, 8, right_batch=()),
    ]
    gpu.check(case, feeds)


def test_batched_matmul_selects_wgmma_for_large_aligned_gemms(gpu_for):
    gpu, case = gpu_for("sm_90"), BatchedMatMulCase(F16_SPEC)
    gpu.install(make_plan(F16_SPEC, replace(get_gpu_spec(gpu.arch), sm_count=2)))
    kernels = {
        (1, 40, 8, 40): "mma_16x32_split4",
        (1, 64, 8, 64): "wgmma_64x64",
        (2, 128, 8, 128): "wgmma_64x128",
        (5, 128, 8, 128): "wgmma_128x128_pingpong",
        (3, 256, 8, 128): "wgmma_128x128_pingpong_multicast",
        (2, 128, 0, 128): "mma_128x128",
    }
    gpu.check(case, [case.make_feed((batch,), *size) for batch, *size in kernels])
    gpu.assert_launched([f"onnxopt_batched_{name}" for name in kernels.values()])
    gpu.check(case, [case.make_feed((2,), 128, 8, 130)])
    gpu.assert_launched(["onnxopt_gather", "onnxopt_batched_mma_128x128"])


def test_batched_matmul_prefers_tuned_variant_that_supports_shape(gpu_for):
    gpu, case = gpu_for("sm_90"), BatchedMatMulCase(F16_SPEC)
    tuned = {range(1, 1001): "wgmma_64x128", range(2001, 2**62): "mma_64x64"}
    tuned_plan = make_plan(F16_SPEC, get_gpu_spec(gpu.arch), tuned)
    assert "wgmma_64x128: 1-1000 outputs, as tuned" in tuned_plan.describe()
    gpu.install(tuned_plan)
    kernels = {
        (25, 8, 40): "wgmma_64x128",
        (26, 8, 40): "mma_16x32_split4",
        (51, 8, 40): "mma_64x64",
    }
    gpu.check(case, [case.make_feed((1,), *size) for size in kernels])
    gpu.assert_launched([f"onnxopt_batched_{name}" for name in kernels.values()])
    gpu.check(case, [case.make_feed((1,), 25, 8, 38)])
    gpu.assert_launched(["onnxopt_gather", "onnxopt_batched_mma_16x32_split4"])


@pytest.mark.parametrize(
    ("arch", "dtype", "transposed", "has_wgmma"),
    [
        ("sm_90", "f16", False, True),
        ("sm_90", "f32", True, True),
        ("sm_90", "f32", False, False),
        ("sm_100", "f16", False, False),
    ],
)
def test_batched_matmul_plan_describes_when_wgmma_runs(arch, dtype, transposed, has_wgmma):
    gpu_spec = replace(get_gpu_spec(arch), sm_count=1)
    lines = make_plan(make_batched_spec(dtype, dtype, transposed, "relu"), gpu_spec).describe()
    assert "mma_64x64: 1537-12288 outputs" in lines
    line = "wgmma_64x64: 1025-4096 outputs, in place of mma if the columns are a multiple of 4"
    assert (line in lines) == has_wgmma


@pytest.mark.sanitize
def test_batched_matmul_broadcast_batches_and_empty_sizes(gpu_for):
    gpu = gpu_for("sm_90")
    case = install_default_plan(gpu, F16_SPEC)
    feeds = [
        case.make_feed((2, 1, 3), 5, 12, 7, right_batch=(4, 1)),
        case.make_feed((), 5, 16, 8, right_batch=(3,), operand_shape=(8,)),
        case.make_feed((3,), 5, 16, 9, right_batch=(), operand_shape=(3, 5, 1)),
        case.make_feed((2,), 5, 0, 7),
        case.make_feed((0,), 5, 8, 8),
    ]
    gpu.check(case, feeds)


def test_batched_matmul_confines_nan_to_its_batch(gpu_for):
    gpu = gpu_for("sm_90")
    case = install_default_plan(gpu, F16_SPEC)
    feed = case.make_feed((3,), 5, 24, 8)
    feed["left"][1] = feed["right"][1] = np.nan
    gpu.check(case, [feed])


def test_batched_matmul_selects_tile_by_size_and_shape(gpu_for):
    gpu = gpu_for("sm_90")
    case = install_default_plan(gpu, F16_SPEC)
    feeds = [case.make_feed((2,), 128, 8, 128), case.make_feed((16,), 128, 8, 128)]
    gpu.check(case, [*feeds, case.make_feed((32,), 16, 8, 512)])
    kernels = ["mma_16x32_split4", "wgmma_64x64", "mma_16x32_split4"]
    gpu.assert_launched([f"onnxopt_batched_{name}" for name in kernels])


def test_batched_matmul_cuda_graph_replays_padded_output(gpu_for):
    gpu = gpu_for("sm_90")
    case = install_default_plan(gpu, F16_SPEC)
    feeds = [case.make_feed((2,), 9, 11, 7) for _ in range(4)]
    output_template = feeds[0]["operand_1"]
    results = gpu.call(
        jobs.run_with_io_binding, case.make_model(), feeds, output_template, enable_cuda_graph=1
    )
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(case, feed, actual)
