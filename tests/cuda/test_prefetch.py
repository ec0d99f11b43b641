"""A GEMM in a region prefetches the next one's weight into L2."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.registry import list_candidate_names
from onnxopt.custom_ops.cuda.planning.tuned_choices import make_candidate_plan
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_regions
from tests.cuda import jobs
from tests.cuda.harness import emulator_only, make_forced_plan
from tests.support.builder import Builder

pytestmark = emulator_only

BLOCK_LIMIT_BYTES = 64 << 10
SM_86_L2_BYTES = 6 << 20


def make_linear_chain(*features):
    b = Builder(17, "float16", sizes=[{"rows": 1}])
    x = b.input("rows", features[0])
    for in_features, out_features in itertools.pairwise(features):
        x = b.op("Relu", b.linear(x, in_features, out_features))
    return rewrite_model(b.build_case(x).model, ()).model


def install_plans(gpu, model, variant, **changes):
    for node in iter_fused_nodes(model):
        gpu.install(replace(make_forced_plan(read_spec(node), gpu.arch, variant), **changes))


def run_rows(gpu, model, *row_counts):
    """Returns the outputs, and the bytes that each launch prefetched."""
    (value,) = model.graph.input
    features = value.type.tensor_type.shape.dim[1].dim_value
    rng = np.random.default_rng(0)
    feeds = [{value.name: rng.normal(size=(n, features)).astype(np.float16)} for n in row_counts]
    outputs = gpu.call(jobs.run_each, model, feeds)
    return outputs, [launch.prefetched_bytes for launch in gpu.read_launches()]


@pytest.mark.parametrize(
    ("arch", "variant"),
    [
        ("sm_90", "wgmma_64x64_split2"),
        ("sm_90", "wgmma_128x128_pingpong"),
        ("sm_90", "mma_64x64"),
        ("sm_80", "mma_16x32_split4"),
        ("sm_90", "gemv_8x32"),
    ],
)
def test_linear_prefetches_next_weight_only_in_region(gpu_for, arch, variant):
    gpu, model = gpu_for(arch), make_linear_chain(128, 128, 128, 128, 96)
    install_plans(gpu, model, variant)
    (expected,), byte_counts = run_rows(gpu, model, 70)
    assert byte_counts == [0] * 4

    (actual, _), byte_counts = run_rows(gpu, form_regions(model), 70, 70)
    assert byte_counts == [2 * 128 * 128, 2 * 128 * 128, 2 * 128 * 96, 0] * 2
    assert gpu.read_launches()[-1].replayed
    np.testing.assert_array_equal(actual, expected)


def test_prefetch_follows_plan_sizes(gpu_for):
    gpu, model = gpu_for("sm_80"), make_linear_chain(128, 128, 128)
    for sizes, expected in ((range(2, 4), range(5, 6)), [0, 1, 1, 0, 1, 0]), ((), [0] * 6):
        install_plans(gpu, model, "mma_16x32_split4", prefetch_sizes=sizes)
        _, byte_counts = run_rows(gpu, form_regions(model), *range(1, 7))
        assert byte_counts[::2] == [2 * 128 * 128 * is_enabled for is_enabled in expected]


def test_prefetch_is_limited_by_block_count_and_l2_size(gpu_for):
    gpu, model = gpu_for("sm_86"), make_linear_chain(8, 1024, 1024)
    install_plans(gpu, model, "mma_64x64")
    _, byte_counts = run_rows(gpu, form_regions(model), 1, 65)
    assert byte_counts[::2] == [16 * BLOCK_LIMIT_BYTES, SM_86_L2_BYTES // 4]


def test_prefetch_is_skipped_when_working_set_exceeds_half_of_l2(gpu_for):
    gpu, model = gpu_for("sm_86"), make_linear_chain(1024, 1472, 8)
    install_plans(gpu, model, "mma_64x64")
    spare_bytes = SM_86_L2_BYTES // 2 - 2 * 1024 * 1472
    max_row_count = spare_bytes // (2 * (1024 + 1472))
    _, byte_counts = run_rows(gpu, form_regions(model), max_row_count, max_row_count + 1)
    assert byte_counts[::2] == [2 * 1472 * 32, 0]


def test_conv_prefetches_next_weight(gpu):
    b = Builder(17, "float16")
    x = b.op("Relu", b.conv(b.input(1, 64, 4, 4), 64, 64))
    case = b.build_case(b.op("Relu", b.conv(x, 64, 32)))
    model, gpu_spec = rewrite_model(case.model, ()).model, get_gpu_spec(gpu.arch)
    for spec in map(read_spec, iter_fused_nodes(model)):
        names = list_candidate_names(spec, gpu_spec)
        gpu.install(make_candidate_plan(spec, gpu_spec, names[0] if names else ""))
    gpu.call(jobs.run_each, form_regions(model), case.feeds[:1])
    convs = [launch for launch in gpu.read_launches() if launch.kernel.startswith("onnxopt_conv_")]
    assert [launch.prefetched_bytes for launch in convs] == [2 * 3 * 3 * 64 * 32, 0]
