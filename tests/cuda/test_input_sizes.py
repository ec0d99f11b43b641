"""On CUDA too, a rewritten model gives the original's result at any sizes that it accepts."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plans
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.rewrites.pipeline import rewrite_model
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE, TENSOR_CORE_TOLERANCE
from tests.support.attention_graphs import make_non_finite_attention_case
from tests.support.cache_graphs import CacheLayers
from tests.support.running import assert_close, list_specs, open_session
from tests.support.size_variants import SIZE_VARIANTS, iter_accepted_feeds

DRAW_COUNT = 40
# The variants in which a kernel or its launcher handles an unusual size.
KERNEL_VARIANTS = (
    *("batched matmul", "embeddings", "bias", "full mask", "row-indexed mask", "flat-indexed mask"),
    *("reshaped mask", "causal with bias", "mean of crop", "max of crop", "resize of crop"),
    "sliding window",
    *("padded crop", "depthwise padded crop", "max pool", "average pool", "padded average"),
)


def check_on_gpu(gpu, model, feeds, expected_outputs, fused_op):
    rewritten = rewrite_model(model).model
    for node in rewritten.graph.node:
        if not is_fused(node):  # the emulator cannot run onnxruntime's own kernels
            node.metadata_props.add(key="layer_ann", value="host")
    for plan in make_plans(list_specs(rewritten), get_gpu_spec(gpu.arch)):
        gpu.install(plan)
    results = gpu.call(jobs.run_for_all_outputs, rewritten, feeds, use_tf32=0)
    for outputs, expected in zip(results, expected_outputs, strict=True):
        for pair in zip(outputs, expected, strict=True):
            assert_close(*pair, TENSOR_CORE_TOLERANCE)
    if not ON_HARDWARE:
        prefix = {"BatchedMatMul": "batched"}.get(fused_op, fused_op.lower())
        assert any(prefix in launch.kernel for launch in gpu.read_launches())


@pytest.mark.parametrize("name", KERNEL_VARIANTS)
def test_kernels_keep_outputs_at_drawn_sizes(gpu_for, name):
    make_case, fused_op = SIZE_VARIANTS[name]
    model = make_case().model
    feeds, expected_outputs = zip(*iter_accepted_feeds(model, DRAW_COUNT), strict=True)
    check_on_gpu(gpu_for("sm_90", True), model, feeds, expected_outputs, fused_op)


def test_layer_with_a_shorter_past_keeps_the_first_layers_diagonal(gpu_for):
    steps = (2, 3, 0, 0), (2, 1, 90, 4), (1, 3, 5, 1), (2, 20, 200, 3), (1, 20, 9, 0)
    case = CacheLayers(steps, window=8).make_case()
    reference = open_session(case.model, optimizations=False)
    expected_outputs = [reference.run(None, feed) for feed in case.feeds]
    check_on_gpu(gpu_for("sm_80"), case.model, case.feeds, expected_outputs, "Attention")


@pytest.mark.parametrize("form", ["guarded", "op", "op with bool mask"])
def test_attention_keeps_visible_non_finite_values(gpu_for, form):
    case = make_non_finite_attention_case(form, np.float32, 40)
    reference = open_session(case.model, optimizations=False)
    expected_outputs = [reference.run(None, feed) for feed in case.feeds]
    check_on_gpu(gpu_for("sm_80"), case.model, case.feeds, expected_outputs, "Attention")
