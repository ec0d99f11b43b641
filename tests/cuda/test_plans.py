"""Variant selection and plan files, without a GPU."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.cost_model import ROW_COUNTS, estimate_cycles
from onnxopt.custom_ops.cuda.planning.gemm_variants import (
    MMA_VARIANTS,
    VARIANTS,
    WGMMA_VARIANTS,
    GemvVariant,
    can_run,
    ceil_div,
    count_resident_blocks,
    get_shared_bytes,
)
from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans, describe_kernels, make_plan
from onnxopt.custom_ops.schema import MAX_FEATURES, ElementType
from onnxopt.custom_ops.support.cache import VARIANT_VARIABLE
from onnxopt.custom_ops.support.errors import OnnxoptError
from tests.support.linear import make_linear_spec

SPEC = make_linear_spec(64, 64, "mul.scalar", [2], dtype="f16")
features = st.one_of(st.integers(1, 5000), st.integers(1, MAX_FEATURES))
archs = st.sampled_from(["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120"])


def get_routed_variant(plan, rows):
    return VARIANTS[[route for route in plan.routes if route.first_size <= rows][-1].kernel.name]


@given(features, features, st.sampled_from(ElementType), archs)
def test_linear_plan_covers_all_rows_within_gpu_limits(k, n, dtype, arch):
    spec = make_linear_spec(k, n, dtype=dtype)
    plan = make_plan(spec, get_gpu_spec(arch))
    assert bool(plan.routes_3xtf32) == (dtype is ElementType.F32)
    for routes, is_3xtf32 in (plan.routes, False), (plan.routes_3xtf32, True):
        starts = [route.first_size for route in routes]
        assert starts == sorted(set(starts)) and starts[:1] in ([], [1])
        tiled = (VARIANTS[route.kernel.name] for route in routes if "gemv" not in route.kernel.name)
        assert all(variant.is_3xtf32 == is_3xtf32 for variant in tiled)
    for kernel in plan.kernels:
        variant = VARIANTS[kernel.name]
        assert can_run(variant, spec, plan.gpu)
        assert kernel.shared_bytes <= (227 if arch == "sm_90" else 99) * 1024
        if not isinstance(variant, GemvVariant):
            assert count_resident_blocks(variant, plan.gpu) >= 1
            assert get_shared_bytes(variant, plan.gpu) <= (227 if arch == "sm_90" else 99) * 1024
        row_tiles = ceil_div(plan.settings["launch_rows"], kernel.settings["cluster_rows"])
        assert row_tiles * ceil_div(n, variant.block_n) * variant.cluster_size < 2**31


@pytest.mark.parametrize(("arch", "family"), [("sm_90", WGMMA_VARIANTS), ("sm_80", MMA_VARIANTS)])
def test_linear_plan_is_near_cost_model_optimum(arch, family):
    gpu_spec = get_gpu_spec(arch)
    for k, n in itertools.product([384, 768, 3072], [384, 768, 3072, 50257]):
        spec = make_linear_spec(k, n, "add.column.f16,gelu", dtype="f16")
        plan, usable = make_plan(spec, gpu_spec), [v for v in family if can_run(v, spec, gpu_spec)]
        for rows in ROW_COUNTS:
            best = min(estimate_cycles(spec, variant, rows, gpu_spec) for variant in usable)
            assert (
                estimate_cycles(spec, get_routed_variant(plan, rows), rows, gpu_spec) < 1.25 * best
            )


def test_hopper_plan_splits_k_for_few_rows_and_overlaps_long_epilogues():
    gpu_spec = get_gpu_spec("sm_90")
    assert (
        get_routed_variant(
            make_plan(make_linear_spec(3072, 768, dtype="f16"), gpu_spec), 32
        ).split_k
        > 1
    )
    gelu = make_plan(make_linear_spec(768, 3072, "add.column.f16,gelu", dtype="f16"), gpu_spec)
    assert get_routed_variant(gelu, 16384).ping_pong
    assert (
        get_routed_variant(
            make_plan(make_linear_spec(8192, 8192, dtype="f16"), gpu_spec), 8192
        ).multicast
        == 2
    )


@pytest.mark.parametrize("rows", [128, 256])
def test_hopper_plan_avoids_clusters_of_eight_when_grid_fills_gpu(rows):
    plan = make_plan(
        make_linear_spec(4096, 1024, "add.column.f16", dtype="f16"), get_gpu_spec("sm_90")
    )
    assert get_routed_variant(plan, rows).cluster_size < 8


def test_hopper_plan_overlaps_scalar_stores_with_other_tiles():
    variant = get_routed_variant(
        make_plan(make_linear_spec(768, 50257, dtype="f16"), get_gpu_spec("sm_90")), 1024
    )
    assert variant.ping_pong or not variant.is_persistent


def test_linear_plan_uses_less_shared_memory_for_small_k(monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "wgmma_64x64")
    plans = [
        make_plan(make_linear_spec(k, 256, dtype="f16"), get_gpu_spec("sm_90"))
        for k in (64, 256, 999)
    ]
    assert [plan.kernels[0].shared_bytes // 2**14 for plan in plans] == [1, 4, 7]


def test_describe_kernels_gives_each_row_count_one_kernel():
    *lines, prefetch = describe_kernels(make_linear_spec(768, 768), "sm_90")
    assert prefetch == "L2 prefetch: 1-1024 rows"
    for is_3xtf32 in False, True:
        spans = sorted(
            [int(end) for end in span.rstrip("+").split("-")]
            for line in lines
            if line.endswith("use_tf32=0") == is_3xtf32
            for span in line.split(": ")[1].split(" rows")[0].split(", ")
        )
        assert spans[0][0] == 1 and len(spans[-1]) == 1
        assert all(before[1] + 1 == after[0] for before, after in itertools.pairwise(spans))


def test_forced_variant_must_support_arch(monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "wgmma_64x96")
    assert describe_kernels(SPEC, "sm_90")[:-1] == ["wgmma_64x96: 1+ rows"]
    with pytest.raises(OnnxoptError, match=f"Unset {VARIANT_VARIABLE}, or name one of mma_16x32"):
        describe_kernels(SPEC, "sm_80")


def test_linear_plan_rejects_too_many_columns():
    with pytest.raises(OnnxoptError, match=f"has {2 * MAX_FEATURES} features, over {MAX_FEATURES}"):
        describe_kernels(make_linear_spec(1, MAX_FEATURES, "mul.product.f32"), "sm_90")


def test_compile_plans_compiles_each_signature_once_and_repairs_corrupt_files(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(VARIANT_VARIABLE, "mma_16x32_split4")
    same_signature = make_linear_spec(64, 64, "mul.scalar", [3], dtype="f16", layout="nk")
    reports = []
    compile_plans([SPEC, same_signature], "sm_80", lambda *report: reports.append(report))
    assert reports == [(1, 1)]

    files = {path: path.read_bytes() for path in tmp_path.glob("**/kernels/sm_80/*")}
    assert sorted(path.suffix for path in files) == [".fatbin", ".plan"]
    inodes = [path.stat().st_ino for path in files]
    compile_plans([SPEC], "sm_80")
    assert [path.stat().st_ino for path in files] == inodes

    for path, content in files.items():
        path.write_bytes(content[:50])
    compile_plans([SPEC], "sm_80")
    assert {path: path.read_bytes() for path in files} == files
