"""The Norm kernel's results, in onnxruntime's CUDA provider."""

from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    UNIT_ROUNDOFF,
    assert_matches,
    assert_no_spills_or_warnings,
)
from tests.cuda.sass import disassemble, find_instructions, find_tensor_accesses
from tests.support.norm import TABLE_ROWS, NormCase, make_norm_spec

EMBEDDING = make_norm_spec(
    72, "lookup.f32.i64,position.f16,lookup.bf16.i32,tensor.f32", outputs_sum=True
)
BERT = make_norm_spec(768, "tensor.f16,tensor.f16")
LONG_ROW = make_norm_spec(1030, "tensor.f32")
SPECS = {
    "warp": BERT,
    "one feature": make_norm_spec(1, "tensor.f32", has_scale=False),
    "odd": make_norm_spec(45, "tensor.bf16,tensor.f32", "rms", has_bias=False, outputs_sum=True),
    "block": LONG_ROW,
    "l2": make_norm_spec(384, "tensor.f16", "l2", epsilon=19.5, has_scale=False, has_bias=False),
    "softmax": make_norm_spec(1001, "tensor.f32", "softmax", has_scale=False, has_bias=False),
    "largest in registers": replace(
        make_norm_spec(16384, "tensor.f16"), parameter_type=ElementType.F32
    ),
    "reread": make_norm_spec(8195, "tensor.f32,tensor.f16", output="f16", outputs_sum=True),
    "embedding": EMBEDDING,
    "downcast": replace(
        make_norm_spec(776, "tensor.f32,tensor.bf16", output="f16", outputs_sum=True),
        parameter_type=ElementType.F32,
    ),
    "upcast": replace(
        make_norm_spec(388, "tensor.f16,tensor.f32", output="f32"), parameter_type=ElementType.BF16
    ),
    "block downcast": replace(
        make_norm_spec(4100, "tensor.f32", "rms", output="bf16"), parameter_type=ElementType.F16
    ),
}


def prepare_case(gpu, spec):
    gpu.install(make_plan(spec, get_gpu_spec(gpu.arch)))
    return NormCase(spec)


def check_norm(gpu, case, feeds):
    results = gpu.call(jobs.run_for_all_outputs, case.make_model(), feeds)
    for feed, (output, *sum_outputs) in zip(feeds, results, strict=True):
        assert_matches(case, feed, output, FLOAT32_TOLERANCE)
        assert len(sum_outputs) == case.spec.outputs_sum
        for actual in sum_outputs:
            rtol = UNIT_ROUNDOFF[case.spec.output_type]
            np.testing.assert_allclose(
                actual, case.compute_expected_sum(feed), rtol, FLOAT32_TOLERANCE
            )


@pytest.mark.sanitize
@pytest.mark.parametrize("name", SPECS)
def test_norm_variants(gpu_for, name):
    gpu = gpu_for("sm_90")
    case = prepare_case(gpu, SPECS[name])
    plan = make_plan(case.spec, get_gpu_spec(gpu.arch))
    feeds = [case.make_feed(1, 1), case.make_feed(0, 3), case.make_feed(3, 3)]
    feeds += [case.make_feed(1, route.first_size) for route in plan.routes[1:]]
    check_norm(gpu, case, feeds)
    gpu.assert_launched([kernel.symbol for kernel in (plan.kernels[0], *plan.kernels)])
    assert_no_spills_or_warnings(gpu.compile(plan))


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
@pytest.mark.parametrize("variant", ["warp", "spread"])
def test_norm_prefetches_before_pdl_wait_and_loads_before_second_reduction(variant):
    fatbin = compile_fatbin(make_plan(BERT, get_gpu_spec("sm_90")).source, "sm_90")
    code = disassemble(fatbin)[f"onnxopt_norm_{variant}"]
    [wait] = find_instructions(code, "ACQBULK")
    accesses = find_tensor_accesses(code, row_map_load_count=1)
    assert find_instructions(code, "CCTL.*PF2")[-1] < wait < accesses[0]
    assert accesses == find_instructions(code, r"\b(LDG|STG).E.128")
    assert find_instructions(code, r"\bLDG")[-1] < find_instructions(code, "SHFL")[5]


def test_norm_broadcasts_terms_without_copy(gpu):
    case = prepare_case(gpu, EMBEDDING)
    feeds = [
        case.make_feed(3, 5, shapes={2: (1, 5), 3: (3, 1)}),
        case.make_feed(2, 3, 4, shapes={0: (3, 1), 2: (), 3: (2, 1, 4)}),
    ]
    check_norm(gpu, case, feeds)
    gpu.assert_launched(["onnxopt_norm_warp"] * 2)


@pytest.mark.parametrize(("spec", "mean", "scale"), [(LONG_ROW, 1e5, 1), (BERT, 3e4, 3e3)])
def test_norm_rows_with_large_mean(gpu_for, spec, mean, scale):
    gpu = gpu_for("sm_90")
    case = prepare_case(gpu, spec)
    check_norm(gpu, case, [case.make_feed(5, mean=mean, scale=scale)])


def test_norm_isolates_non_finite_and_constant_rows(gpu_for):
    gpu = gpu_for("sm_90")
    case = prepare_case(gpu, BERT)
    feed = case.make_feed(6)
    feed["term_0"][[0, 2], [767, 3]] = np.nan, np.inf
    feed["term_0"][4] = feed["term_1"][4] = 100.1
    check_norm(gpu, case, [feed])


def test_norm_out_of_range_index_gives_nan_row(gpu_for):
    gpu = gpu_for("sm_90")
    case = prepare_case(gpu, EMBEDDING)
    feed = case.make_feed(1, 7)
    feed["term_0"][0, 5:] = -TABLE_ROWS, TABLE_ROWS - 1
    expected = case.compute_expected(feed)
    feed["term_0"][0, :4] = TABLE_ROWS, -TABLE_ROWS - 1, 2**63 - 1, -(2**63)
    expected[0, :4] = np.nan
    [[output, actual_sum]] = gpu.call(jobs.run_for_all_outputs, case.make_model(), [feed])
    np.testing.assert_allclose(output, expected, FLOAT32_TOLERANCE, FLOAT32_TOLERANCE)
    np.testing.assert_array_equal(np.isnan(actual_sum), np.isnan(expected))


@pytest.mark.parametrize("guard_size", [1, 4096], ids=["misaligned", "aligned"])
def test_norm_keeps_guard_bands_of_bound_output(gpu_for, guard_size):
    gpu = gpu_for("sm_90")
    case = prepare_case(gpu, BERT)
    feed = case.make_feed(3, 2, shapes={1: (2,)})
    guarded = gpu.call(
        jobs.run_with_guard_bands, case.make_model(), feed, feed["term_0"], guard_size
    )
    assert_matches(case, feed, guarded[guard_size:-guard_size].reshape(3, 2, -1), FLOAT32_TOLERANCE)
    assert (guarded[:guard_size] == 7).all() and (guarded[-guard_size:] == 7).all()
