"""Softmax and L2 normalization of short rows, which are computed in blocks."""

import numpy as np
import pytest

from tests.support.norm import NormCase, make_norm_spec
from tests.support.running import assert_close, open_session


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    ("kind", "features"),
    [*(("softmax", count) for count in (1, 3, 11, 12, 33, 256, 257)), ("l2", 3), ("l2", 15)],
)
def test_non_finite_rows_do_not_affect_the_others(kind, features, dtype):
    spec = make_norm_spec(features, f"tensor.{dtype}", kind, has_scale=False, has_bias=False)
    case = NormCase(spec)
    feed = case.make_feed(3, 401)
    (rows,) = feed.values()
    rows[0, 1, 0], rows[0, 3, -1], rows[0, 5], rows[0, 7, 0] = np.nan, np.inf, -np.inf, -np.inf
    rows[1, 2] *= 100
    (actual,) = open_session(case.make_model(), library=True).run(None, feed)
    with np.errstate(invalid="ignore"):
        expected = case.compute_expected(feed)
    assert_close(actual, expected.astype(actual.dtype))
