"""Norm's terms, sizes and statistics, on every ISA."""

import itertools

import numpy as np
import pytest

from onnxopt.custom_ops.schema import ElementType, NormKind
from tests.cpu.harness import UNIT_ROUNDOFF, assert_matches, open_session
from tests.support.norm import TABLE_ROWS, NormCase, make_norm_spec

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("dtype", ElementType)
@pytest.mark.parametrize("kind", NormKind)
def test_norm_sizes(kind, dtype):
    for features in [1, 3, 4, 7, 8, 15, 16, 17, 33, 63, 64, 65, 768, 9001]:
        case = NormCase(make_norm_spec(features, f"tensor.{dtype}", kind))
        session = open_session(case, threads=2)
        for leading in [(), (0,), (3, 5)]:
            assert_matches(case, session, case.make_feed(*leading))


@pytest.mark.parametrize("output", ElementType)
def test_norm_scale_bias_and_sum_output(output):
    term_lists = ["tensor.f32", "tensor.f16,tensor.f32,tensor.bf16"]
    for terms, has_scale, has_bias in itertools.product(term_lists, [False, True], [False, True]):
        flags = {"has_scale": has_scale, "has_bias": has_bias, "outputs_sum": True}
        case = NormCase(make_norm_spec(70, terms, output=output, **flags))
        session, feed = open_session(case), case.make_feed(4, 3)
        assert_matches(case, session, feed)
        (actual_sum,) = session.run(["sum"], feed)
        np.testing.assert_allclose(
            actual_sum, case.compute_expected_sum(feed), rtol=UNIT_ROUNDOFF[output], atol=1e-6
        )


@pytest.mark.parametrize("dtype", ElementType)
def test_norm_broadcasts_embeddings(dtype):
    terms = f"lookup.{dtype}.i64,position.{dtype},lookup.{dtype}.i32,tensor.{dtype}"
    case = NormCase(make_norm_spec(40, terms))
    session = open_session(case, threads=2)
    for shapes in [None, {2: (1, 90)}, {2: (), 3: (3, 1)}, {0: (90,)}]:
        assert_matches(case, session, case.make_feed(3, 90, shapes=shapes))


@pytest.mark.parametrize("index", [TABLE_ROWS, -TABLE_ROWS - 1, -(2**63)])
@pytest.mark.parametrize("rows", [1, 2000])
def test_norm_rejects_out_of_range_index(index, rows):
    case = NormCase(make_norm_spec(40, "lookup.f32.i64"))
    session, feed = open_session(case, threads=2), case.make_feed(rows)
    feed["term_0"][-1] = index
    message = f"lookup index {index} is out of range for a table of {TABLE_ROWS} rows"
    with pytest.raises(Exception, match=message):
        session.run(None, feed)


@pytest.mark.parametrize(
    ("dtype", "mean", "scale"),
    [("f32", 1e5, 1), ("f32", 1e6, 0), ("f16", 3e4, 5e3), ("f32", 0, 1e-6)],
)
def test_norm_statistics_with_large_mean_or_small_variance(dtype, mean, scale):
    case = NormCase(make_norm_spec(1001, f"tensor.{dtype}"))
    assert_matches(case, open_session(case), case.make_feed(5, mean=mean, scale=scale))


@pytest.mark.parametrize("kind", NormKind)
def test_norm_confines_non_finite_values_to_their_rows(kind):
    case = NormCase(make_norm_spec(37, kind=kind))
    feed = case.make_feed(5)
    feed["term_0"][1, 36], feed["term_0"][3, 0] = np.nan, np.inf
    assert_matches(case, open_session(case), feed)
