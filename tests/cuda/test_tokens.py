"""The kernels of the token ops and Rotary, in onnxruntime's CUDA provider."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from tests.cuda import jobs
from tests.cuda.harness import FLOAT32_TOLERANCE, assert_matches, assert_no_spills_or_warnings
from tests.support.embedding import EMBEDDING_SPECS, EmbeddingCase
from tests.support.rotary import ROTARY_SPECS, RotaryCase
from tests.support.tokens import COPY_CASES, TOKEN_POOL_SPECS, TokenPoolCase, make_token_pool_feeds


def run_case(gpu, case, feeds):
    plan = make_plan(case.spec, get_gpu_spec(gpu.arch))
    gpu.install(plan)
    assert_no_spills_or_warnings(gpu.compile(plan))
    return [outputs[0] for outputs in gpu.call(jobs.run_for_all_outputs, case.make_model(), feeds)]


def check_case(gpu, case, feeds):
    for feed, output in zip(feeds, run_case(gpu, case, feeds), strict=True):
        assert_matches(case, feed, output, FLOAT32_TOLERANCE)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", TOKEN_POOL_SPECS)
def test_token_pool_kinds(gpu_for, name):
    case = TokenPoolCase(TOKEN_POOL_SPECS[name])
    check_case(gpu_for("sm_90"), case, make_token_pool_feeds(case))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", COPY_CASES)
def test_copies(gpu, name):
    case, shapes = COPY_CASES[name]
    check_case(gpu, case, [case.make_feed(*shape) for shape in shapes])


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ROTARY_SPECS)
def test_rotary_variants(gpu_for, name):
    case = RotaryCase(ROTARY_SPECS[name])
    check_case(gpu_for("sm_90"), case, case.make_feeds())


@pytest.mark.sanitize
@pytest.mark.parametrize("name", EMBEDDING_SPECS)
def test_embedding_variants(gpu_for, name):
    case = EmbeddingCase(EMBEDDING_SPECS[name])
    check_case(gpu_for("sm_90"), case, case.make_feeds())


def test_embedding_index_out_of_range_gives_zeros(gpu_for):
    case = EmbeddingCase(EMBEDDING_SPECS["panels"])
    (output,) = run_case(gpu_for("sm_90"), case, [{"ids": np.int64([1, 37, -38, 2**32])}])
    np.testing.assert_array_equal(output[0], case.compute_expected({"ids": 1}))
    assert not output[1:].any()


def test_gather_rows_index_out_of_range_gives_zeros(gpu):
    case, _ = COPY_CASES["gathered rows of f32"]
    feed = case.make_feed(1, 3, 1) | {"indices": np.int32([[1], [7], [-8]])}
    (output,) = run_case(gpu, case, [feed])
    np.testing.assert_array_equal(output[0], feed["x"][1])
    assert not output[1:].any()


def test_index_out_of_range_gives_nan(gpu_for):
    case = TokenPoolCase(TOKEN_POOL_SPECS["index"])
    feed = case.make_feed(4, 3) | {"index": np.int64([1, 3, -4, 2**32])}
    (output,) = run_case(gpu_for("sm_90"), case, [feed])
    np.testing.assert_array_equal(output[0], feed["x"][0, 1])
    assert np.isnan(output[1:]).all()
