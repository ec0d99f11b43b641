"""Each kernel on packed rows. A region of one packed node exposes the rows that it wrote."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS, can_run, ceil_div
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.nodes import read_spec, to_numpy_dtype
from onnxopt.custom_ops.region_nodes import make_region
from onnxopt.custom_ops.schema import (
    Causality,
    ElementType,
    HeadLayout,
    IndexType,
    MaskKind,
    PackRows,
    Pointwise,
    RowMap,
    TokenPool,
    TokenPoolKind,
    parse_epilogue,
)
from onnxopt.rewrites.regions.liveness import Packing
from onnxopt.rewrites.regions.packing import insert_packing
from tests.cuda import attention_builds, jobs, region_jobs
from tests.cuda.fp8_builds import LARGE_K_SPEC, LARGE_K_VARIANTS, compile_large_k_variants
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    PARTIAL_TILE_SPECS,
    Tf32Case,
    assert_matches,
    assert_no_spills_or_warnings,
    get_default_arch,
    get_kernel_symbol,
    make_forced_plan,
    round_to_operand_type,
    round_to_tf32,
)
from tests.cuda.lstm_builds import FullSizeGpuProcess
from tests.cuda.test_linear import REPRESENTATIVE_VARIANTS, get_small_variant
from tests.cuda.test_quantized import FP8_TOLERANCE, QuantizedCase, get_fp8_gpu
from tests.support.attention import AttentionCase
from tests.support.linear import LinearCase, make_linear_spec
from tests.support.norm import NormCase, make_norm_spec
from tests.support.packing import make_mask_row, make_random_mask
from tests.support.single_node import make_single_node_model

UNWRITTEN = 7
MIN_PACKED_ROWS_PER_SM = 8


def pack_model(gpu, model, mask_type=IndexType.I64, packs_inputs=True):
    """Puts the model's one node in a region that packs its inputs by the input `mask`."""
    (node,), row_map = model.graph.node, RowMap(ElementType.F32, mask_type)
    inputs = {value.name for value in model.graph.input}
    if "mask" not in inputs:
        model.graph.input.append(helper.make_tensor_value_info("mask", mask_type.onnx_type, None))
    token_names = inputs - {"mask", "bias"} if packs_inputs else set()
    indices = [index for index, name in enumerate(node.input) if name in token_names]
    nodes, packed = insert_packing([node], Packing("mask", row_map, {0: indices}), set())
    node.CopyFrom(make_region("region", nodes, ["y"], packed))
    for spec in row_map, PackRows(ElementType.F32):
        gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    return model


def find_kept_rows(mask):
    """For a binary mask. A sequence without an unmasked token keeps all its rows."""
    is_kept = (np.cumsum(mask, 1) > 0) & (np.cumsum(mask[:, ::-1], 1)[:, ::-1] > 0)
    return is_kept | ~mask.any(1, keepdims=True)


def run_packed(gpu, model, feeds, width, mask_type=IndexType.I64):
    """Returns the kept rows of each output, after asserting that no other row was written."""
    dtype = to_numpy_dtype(read_spec(model.graph.node[0]).output_type)
    template = np.full((*feeds[0]["mask"].shape, width), UNWRITTEN, dtype)
    model = pack_model(gpu, model, mask_type)
    outputs = gpu.call(region_jobs.run_with_filled_output, model, feeds, template)
    results = []
    for feed, output in zip(feeds, outputs, strict=True):
        kept, skipped = np.split(output.reshape(-1, width), [find_kept_rows(feed["mask"]).sum()])
        assert (skipped == UNWRITTEN).all()
        results.append(kept)
    return results


def make_counted_feeds(gpu, case, row_counts):
    """Feeds of one shape, each a sequence that has this many rows after one row of padding."""
    length = max(MIN_PACKED_ROWS_PER_SM * gpu.sm_count, 2 * max(row_counts))
    feed, positions = case.make_feed(1, length), np.arange(length)[None]
    masks = [(positions > 0) & (positions <= count) for count in row_counts]
    return [feed | {"mask": mask.astype(np.int64)} for mask in masks]


def select_kept_rows(feed):
    is_kept = find_kept_rows(feed["mask"])
    return {name: array[is_kept] for name, array in feed.items() if name != "mask"}


def check_linear(gpu, case, row_counts, *tolerance):
    feeds = make_counted_feeds(gpu, case, row_counts)
    outputs = run_packed(gpu, case.make_model(), feeds, case.spec.out_features)
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_matches(case, select_kept_rows(feed), actual, *tolerance)


def list_boundary_row_counts(variant):
    return [variant.block_m - 1, variant.block_m, variant.cluster_m + 1]


def assert_gemm_ran(gpu, variant):
    assert ON_HARDWARE or gpu.read_launches()[-1].kernel == get_kernel_symbol(variant)


LINEAR_CASES = [
    (dtype, name)
    for name, variant in VARIANTS.items()
    for dtype in ("f16", "f32")
    if can_run(variant, PARTIAL_TILE_SPECS[dtype], get_gpu_spec(get_default_arch(variant)))
    and (dtype == "f16" or variant.is_3xtf32 or name in REPRESENTATIVE_VARIANTS)
]


@pytest.mark.parametrize(("dtype", "name"), LINEAR_CASES)
def test_linear_row_count_at_tile_boundaries(gpu_for, dtype, name):
    variant, spec = VARIANTS[name], PARTIAL_TILE_SPECS[dtype]
    gpu = gpu_for(get_default_arch(variant))
    gpu.force_variant(spec, name)
    if variant.is_3xtf32:
        check_linear(gpu, LinearCase(spec), list_boundary_row_counts(variant), FLOAT32_TOLERANCE)
    else:
        check_linear(gpu, Tf32Case(spec), list_boundary_row_counts(variant))
    assert_gemm_ran(gpu, variant)


@pytest.mark.parametrize("name", [n for n in REPRESENTATIVE_VARIANTS if VARIANTS[n].is_persistent])
def test_persistent_linear_processes_multiple_packed_tiles(gpu_for, name):
    gpu, variant, spec = gpu_for("sm_90"), VARIANTS[name], PARTIAL_TILE_SPECS["f32"]
    gpu.force_variant(spec, name)
    row_tiles = ceil_div(5 * gpu.sm_count // 2, ceil_div(spec.out_features, variant.block_n))
    check_linear(gpu, Tf32Case(spec), [row_tiles * variant.block_m - 5])


@pytest.mark.parametrize(
    ("arch", "name"), [(arch, name) for arch, names in LARGE_K_VARIANTS.items() for name in names]
)
def test_fp8_linear_row_count_at_tile_boundaries(gpu_for, arch, name):
    gpu = gpu_for(arch) if arch == "sm_90" else get_fp8_gpu(gpu_for)
    fatbin = None if ON_HARDWARE else compile_large_k_variants(arch)
    gpu.install(make_forced_plan(LARGE_K_SPEC, gpu.arch, name), fatbin)
    case = QuantizedCase(LinearCase(LARGE_K_SPEC))
    check_linear(gpu, case, list_boundary_row_counts(VARIANTS[name]), FP8_TOLERANCE)
    assert_gemm_ran(gpu, VARIANTS[name])


class ConvertedCase(Tf32Case):
    """Its input is exact in the weight's type."""

    def make_feed(self, *leading):
        return {"x": round_to_operand_type(super().make_feed(*leading)["x"], self.spec.weight_type)}


def test_converting_linear_splits_packed_rows_across_launches(gpu):
    spec = replace(make_linear_spec(37, 40, dtype="f16", output="f32"), input_type=ElementType.F32)
    path = gpu.force_variant(spec, get_small_variant(gpu))
    path.write_text(re.sub(r"launch_rows \d+", "launch_rows 256", path.read_text()))
    check_linear(gpu, ConvertedCase(spec), [1, 255, 256, 257, 515])
    assert ON_HARDWARE or [x.kernel for x in gpu.read_launches()].count("onnxopt_convert") == 5 * 5


@pytest.mark.parametrize("features", [33, 1100])
def test_norm_skips_padded_rows(gpu, features):
    case = NormCase(make_norm_spec(features, "tensor.f16,tensor.f32", output="f32"))
    gpu.install(make_plan(case.spec, get_gpu_spec(gpu.arch)))
    feeds = make_counted_feeds(gpu, case, [1, 8, 13])
    for feed, actual in zip(
        feeds, run_packed(gpu, case.make_model(), feeds, features), strict=True
    ):
        assert_matches(case, select_kept_rows(feed), actual, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("mask_type", IndexType)
def test_row_map_and_pointwise_keep_exactly_the_unmasked_ranges(gpu, mask_type):
    """More sequences than the RowMap kernel has warps, and more positions than a warp has lanes."""
    spec = Pointwise(6, ElementType.F32, ElementType.F32, epilogue=parse_epilogue("relu", []))
    gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    rng, kinds = np.random.default_rng(0), ["full", "right", "left", "gapped", "single", "empty"]
    mask = make_random_mask(rng, 70, 45, kinds).astype(to_numpy_dtype(mask_type))
    feed = {"x": rng.standard_normal((*mask.shape, 6), np.float32), "mask": mask}
    (actual,) = run_packed(gpu, make_single_node_model(spec, ["x"], {}), [feed], 6, mask_type)
    np.testing.assert_equal(actual, np.maximum(select_kept_rows(feed)["x"], 0))


MERGED_LAYOUTS = {
    f"{role}_layout": HeadLayout.MERGED for role in ("query", "key", "value", "output")
}
BERT = attention_builds.BUILDS["bert"][1]
ATTENTION_BUILDS = {
    name: attention_builds.BUILDS[name] for name in ("bert", "weighted", "gpt2")
} | {
    "causal_bias": (
        "sm_90",
        replace(BERT, has_bias=True, causal=Causality.BOTTOM_RIGHT, zeros_nan_rows=True),
    )
}
ATTENTION_CASES = [
    (build, index)
    for build, (arch, spec) in ATTENTION_BUILDS.items()
    for index in range(len(attention_builds.list_configs(spec, arch)))
]


def check_attention(gpu, build, index, mask, heads=4, key_value_heads=2):
    """With a bias, odd starts break the alignment of its pairs."""
    _, spec = ATTENTION_BUILDS[build]
    configs = attention_builds.list_configs(spec, gpu.arch)
    config = configs[index % len(configs)]
    fatbin = gpu.compile(make_plan(spec, get_gpu_spec(gpu.arch)))
    assert_no_spills_or_warnings(fatbin)
    gpu.install(attention_builds.make_forced_plan(spec, gpu.arch, config), fatbin)

    spec = replace(spec, heads=heads, key_value_heads=key_value_heads, **MERGED_LAYOUTS)
    case, (batch, length) = AttentionCase(spec), mask.shape
    feed = case.make_feed(batch, length, length, bias_shape=(batch, heads, length, length))
    feed |= {name: round_to_tf32(feed[name]) for name in ("query", "key", "value")}
    feed["mask"] = mask.astype(to_numpy_dtype(spec.mask_type))
    (rows,) = run_packed(gpu, case.make_model(), [feed], heads * spec.head_size, spec.mask_type)
    actual = case.compute_expected(feed)
    actual[find_kept_rows(mask)] = rows
    attention_builds.assert_matches(case, feed, actual, config.is_3xtf32)


@pytest.mark.parametrize(("build", "index"), ATTENTION_CASES)
def test_attention_on_packed_sequences(gpu_for, build, index):
    positions, rng = np.arange(140), np.random.default_rng(0)
    ranges = [(0, 1), (1, 65), (2, 131), (75, 140)] * (2 if ON_HARDWARE else 1)
    rows = [(positions >= begin) & (positions < end) for begin, end in ranges]
    mask = np.stack([*rows, make_mask_row(rng, 140, "gapped")])
    check_attention(gpu_for(ATTENTION_BUILDS[build][0]), build, index, mask)


@pytest.mark.parametrize("build", ["bert", "causal_bias"])
def test_attention_splits_packed_keys(tmp_path, gpu_for, build):
    """Only a full-size GPU has more SMs than tiles at a length with enough key blocks to split."""
    with closing(FullSizeGpuProcess(gpu_for("sm_90").arch, tmp_path)) as gpu:
        positions = np.arange(MIN_PACKED_ROWS_PER_SM * gpu.sm_count)[None]
        check_attention(gpu, build, 0, (positions >= 3) & (positions < 420), 1, 1)
        assert (
            ON_HARDWARE or ["attention" in x.kernel for x in gpu.read_launches()].count(True) == 2
        )


@pytest.mark.parametrize(("position", "kept_position"), [(0, 3), (4, 4), (-1, 5)])
def test_token_pool_clamps_a_position_that_is_not_kept(gpu, position, kept_position):
    spec = TokenPool(TokenPoolKind.POSITION, 8, ElementType.F32, ElementType.F32, position=position)
    gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    mask = np.tile([0, 0, 0, 1, 1, 1, 0, 0], (gpu.sm_count, 1))
    x = np.random.default_rng(0).standard_normal((*mask.shape, 8), np.float32)
    model = pack_model(gpu, make_single_node_model(spec, ["x"], {}))
    (actual,) = gpu.call(jobs.run_each, model, [{"x": x, "mask": mask}])
    np.testing.assert_equal(actual, x[:, kept_position])


def test_packed_node_without_pack_rows_is_rejected(gpu):
    case = NormCase(make_norm_spec(33))
    gpu.install(make_plan(case.spec, get_gpu_spec(gpu.arch)))
    with pytest.raises(jobs.SessionCreationFailed, match="no PackRows precedes it"):
        gpu.call(jobs.run_each, pack_model(gpu, case.make_model(), packs_inputs=False), [])


def test_packed_attention_without_key_mask_is_rejected(gpu_for):
    arch, spec = attention_builds.BUILDS["tiny_f32"]
    gpu, case = gpu_for(arch), AttentionCase(replace(spec, **MERGED_LAYOUTS))
    assert spec.mask is MaskKind.NONE
    gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    feed = case.make_feed(gpu.sm_count, 8, 8) | {"mask": np.ones((gpu.sm_count, 8), np.int64)}
    with pytest.raises(jobs.RunFailed, match="needs a key mask"):
        gpu.call(jobs.run_each, pack_model(gpu, case.make_model()), [feed])
