"""Disentangled attention and query masks, in onnxruntime's CUDA provider."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.planners.attention import make_plan
from tests.cuda.attention_builds import DISENTANGLED_BUILDS, AttentionRunner, assert_matches
from tests.cuda.harness import ON_HARDWARE, assert_no_spills_or_warnings
from tests.support.attention import PADDINGS


def make_exact_feed(case, batch, length):
    """With small integers, the bias is exact in float16 and the products in TF32."""
    feed = case.make_feed(batch, length, length)
    return feed | {name: np.round(feed[name]) for name in ("query", "key", "value", "tables")}


@pytest.mark.sanitize
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("build", DISENTANGLED_BUILDS)
def test_disentangled_attention_at_tile_boundaries(gpu_for, build, index):
    runner = AttentionRunner(gpu_for, build, index)
    case = runner.make_case(heads=2, key_value_heads=2, key_offset=8)
    sizes = (len(PADDINGS), 19), (1, 1), (1, 64), (2, 131)
    runner.check(case, [make_exact_feed(case, *size) for size in sizes])
    kernels = ["onnxopt_attention_bias", f"onnxopt_attention_{runner.config.name}"]
    runner.gpu.assert_launched(kernels * len(sizes))


def test_disentangled_attention_without_tf32(gpu_for):
    runner = AttentionRunner(gpu_for, "disentangled_f32")
    case = runner.make_case()
    runner.check(case, [case.make_feed(1, 70, 70)], use_tf32=0)


def test_position_index_out_of_range_reads_zeros(gpu_for):
    runner = AttentionRunner(gpu_for, "deberta")
    case = runner.make_case()
    feed = make_exact_feed(case, 1, 9)
    (actual,) = runner.run(case, [feed | {"indices": np.int32([[11], [-12]])}])
    assert_matches(case, feed | {"tables": 0 * feed["tables"]}, actual)


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
@pytest.mark.parametrize("build", DISENTANGLED_BUILDS)
def test_disentangled_kernels_do_not_spill(gpu_for, build):
    arch, spec = DISENTANGLED_BUILDS[build]
    assert_no_spills_or_warnings(gpu_for(arch).compile(make_plan(spec, get_gpu_spec(arch))))
