"""The check finds a wrong kernel variant that none of its inputs would select."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt.checking import checker
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning import kernel_cache as plans
from onnxopt.custom_ops.cuda.planning.registry import list_candidate_names
from onnxopt.custom_ops.cuda.planning.tuned_choices import make_candidate_plan
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.model_run import ModelRun
from tests.cuda.harness import ON_HARDWARE
from tests.support.builder import Builder

NEEDS_POISONED_MEMORY = pytest.mark.skipif(
    ON_HARDWARE, reason="an unwritten intermediate may hold an earlier, correct result"
)


def build_linear(b):
    return b.op("Relu", b.linear(b.input("n", 64), 64, 32))


def build_wide_linear(b):
    """Every architecture has different kernels for few and for many rows of it."""
    return b.op("Relu", b.linear(b.input("n", 512), 512, 256))


def build_conv(b):
    return b.op("Relu", b.conv(b.input("n", 32, 4, 4), 32, 32))


def build_global_pool(b):
    return b.op("GlobalAveragePool", build_conv(b))


def build_norm(b):
    return b.op("LayerNormalization", b.input("n", 768), *b.norm_params(768))


def build_batched_matmul(b):
    return b.op("Relu", b.op("MatMul", b.input("n", 8, 16), b.input("n", 16, 8)))


def build_attention(b):
    query, key, value = b.input("n", 2, 8, 32), b.input("n", 2, 32, 8), b.input("n", 2, 8, 32)
    return b.op("MatMul", b.op("Softmax", b.op("MatMul", query, key), axis=-1), value)


def build_lstm(b):
    return b.op("LSTM", b.input(3, "n", 8), b.param(1, 32, 8), b.param(1, 32, 8), hidden_size=8)


def build_subgraph(b):
    x = b.input("n", 64)

    def build_branch():
        output = b.op("Relu", b.linear(x, 64, 32))
        return [helper.make_tensor_value_info(output, TensorProto.FLOAT16, None)]

    branches = [b.subgraph(build_branch) for _ in range(2)]
    return b.op(
        "If",
        b.input_with_values([], np.array(True)),
        then_branch=branches[0],
        else_branch=branches[1],
    )


def make_model(build, dtype="float16"):
    b = Builder(17, dtype, sizes=[{"n": 2}])
    return b.build_case(build(b)).model


def remove_body(kernel):
    body = "arguments) {\nptx::pdl_wait_and_trigger();\n"
    return replace(kernel, source=re.sub(r"arguments\) \{\n.*\n", body, kernel.source))


def check_with_injected_bug(model, op_type):
    """The op's last kernel, for the largest sizes or for use_tf32=0, returns without a store."""
    broken_names = set()

    def make_broken_plan(spec, gpu_spec, make_plan=plans.make_plan):
        plan = make_plan(spec, gpu_spec)
        if type(spec).__name__ != op_type:
            return plan
        field = (
            "helper_kernels"
            if op_type == "Pool"
            else "routes_3xtf32"
            if plan.routes_3xtf32
            else "routes"
        )
        *others, last = getattr(plan, field)
        kernel = last if field == "helper_kernels" else last.kernel
        broken = remove_body(kernel)
        broken_names.add(kernel.name.replace("from_parts", "to_parts"))
        if field == "helper_kernels":
            return replace(plan, helper_kernels=(*others, broken))
        routes = (replace(r, kernel=broken) if r.kernel == kernel else r for r in (*others, last))
        return replace(plan, **{field: tuple(routes)})

    fused = rewrite_model(model).model
    with mock.patch.object(plans, "make_plan", make_broken_plan):
        with mock.patch.object(checker, "check_variants", lambda *arguments: ()):
            passes_on_samples = onnxopt.check(model, fused).passed
        with pytest.raises(onnxopt.CheckFailed) as failure:
            onnxopt.optimize(model, tune_budget=0, measure=False)
        return passes_on_samples, broken_names, failure.value.result, onnxopt.check(model, fused)


@pytest.mark.parametrize(
    ("build", "op_type", "dtype"),
    [
        (build_wide_linear, "Linear", "float16"),
        (build_conv, "Conv", "float16"),
        (build_global_pool, "Pool", "float16"),
        (build_norm, "Norm", "float16"),
        (build_batched_matmul, "BatchedMatMul", "float16"),
        (build_attention, "Attention", "float16"),
        (build_lstm, "LSTM", "float32"),
        (build_wide_linear, "Linear", "bfloat16"),
        pytest.param(build_subgraph, "Linear", "float16", marks=NEEDS_POISONED_MEMORY),
    ],
)
def test_check_and_optimize_fail_on_broken_variant(gpu_for, build, op_type, dtype):
    passes_on_samples, (name,), *results = gpu_for("sm_80").apply(
        check_with_injected_bug, make_model(build, dtype), op_type
    )
    assert passes_on_samples
    for result in results:
        assert not result.passed and result.culprit
        assert f"kernel variant {name} of node" in str(result)


def run_kernel_without_stores(model, initial_output):
    fused = rewrite_model(model).model

    def make_empty_plan(spec, gpu_spec):
        plan = make_candidate_plan(spec, gpu_spec, list_candidate_names(spec, gpu_spec)[0])
        kernel = remove_body(plan.routes[0].kernel)
        return replace(plan, routes=(replace(plan.routes[0], kernel=kernel),))

    feed = {fused.graph.input[0].name: np.ones((2, 64), np.float16)}
    initial_outputs = {fused.graph.output[0].name: initial_output}
    with mock.patch.object(plans, "make_plan", make_empty_plan):
        return ModelRun(fused, feed, "cuda", initial_outputs=initial_outputs).get_outputs()[0]


def test_initial_outputs_remain_where_kernel_stores_nothing(gpu_for):
    expected = np.full((2, 32), 7, np.float16)
    actual = gpu_for("sm_80").apply(run_kernel_without_stores, make_model(build_linear), expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(ON_HARDWARE, reason="only the emulator logs launches")
@pytest.mark.parametrize(
    ("build", "dtype"), [(build_linear, "float32"), (build_batched_matmul, "float16")]
)
def test_check_launches_every_kernel_of_plan(gpu_for, build, dtype):
    gpu, model = gpu_for("sm_90"), make_model(build, dtype)
    result = gpu.apply(onnxopt.optimize, model)
    (spec,) = map(read_spec, iter_fused_nodes(result.model))
    symbols = {kernel.symbol for kernel in plans.make_plan(spec, get_gpu_spec("sm_90")).kernels}
    assert {launch.kernel for launch in gpu.read_launches()} >= symbols
    assert result.check.variant_count == len(symbols) > 1
