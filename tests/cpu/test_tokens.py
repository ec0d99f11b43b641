"""View, GatherRows, PrependTokens, MaskRows, TokenPool and Embedding, on every ISA."""

import numpy as np
import pytest

from tests.cpu.harness import assert_matches, open_session
from tests.support.embedding import EMBEDDING_SPECS, EmbeddingCase
from tests.support.tokens import (
    COPY_CASES,
    TOKEN_POOL_SPECS,
    TokenPoolCase,
    ViewCase,
    make_token_pool_feeds,
    make_token_pool_spec,
    make_view_spec,
)

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("name", TOKEN_POOL_SPECS)
def test_token_pool_kinds(name):
    case = TokenPoolCase(TOKEN_POOL_SPECS[name])
    session = open_session(case, threads=2)
    for feed in [*make_token_pool_feeds(case), case.make_feed(40, 90)]:
        assert_matches(case, session, feed)


@pytest.mark.parametrize("name", COPY_CASES)
def test_copies(name):
    case, shapes = COPY_CASES[name]
    session = open_session(case, threads=2)
    for shape in shapes:
        assert_matches(case, session, case.make_feed(*shape))


@pytest.mark.parametrize("index", [3, -4, 2**32, -(2**63)])
def test_index_out_of_range_raises(index):
    case = TokenPoolCase(make_token_pool_spec("index"))
    with pytest.raises(Exception, match=f"index={index} is out of range for a sequence of 3"):
        open_session(case).run(None, case.make_feed(2, 3) | {"index": np.int64([0, index])})


@pytest.mark.parametrize("name", EMBEDDING_SPECS)
def test_embedding_variants(name):
    case = EmbeddingCase(EMBEDDING_SPECS[name])
    session = open_session(case, threads=2)
    for feed in [*case.make_feeds(), case.make_feed(700)]:
        assert_matches(case, session, feed)


@pytest.mark.parametrize("index", [37, -38, 2**32])
def test_embedding_index_out_of_range_raises(index):
    session = open_session(EmbeddingCase(EMBEDDING_SPECS["block4"]))
    with pytest.raises(Exception, match=f"index {index} is out of range for a table of 37 rows"):
        session.run(None, {"ids": np.int64([0, index])})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": np.int32([[0, 7]])}, "index 7 is out of range for a table of 7 rows"),
        ({"x": np.zeros((8, 96), np.float32)}, "must be reshapeable to"),
    ],
)
def test_gather_rows_rejects_invalid_inputs(changes, message):
    case, _ = COPY_CASES["gathered rows of f32"]
    with pytest.raises(Exception, match=message):
        open_session(case).run(None, case.make_feed(1, 1, 2) | changes)


def test_float16_mean_does_not_overflow_in_its_sum():
    case = TokenPoolCase(make_token_pool_spec("masked_mean", dtype="f16"))
    feed = case.make_feed(1, 300)
    feed["x"][:] = 60000
    np.testing.assert_array_equal(open_session(case).run(None, feed)[0], feed["x"][:, 0])


@pytest.mark.parametrize(
    ("case", "sizes", "message"),
    [
        (
            TokenPoolCase(make_token_pool_spec("position", position=-4)),
            (2, 3),
            "position=-4 is out",
        ),
        (TokenPoolCase(make_token_pool_spec("index")), (2, 0), "index=0 is out"),
        (TokenPoolCase(make_token_pool_spec("index")), (2, 3, (3,)), "each of 2 sequences"),
        (TokenPoolCase(make_token_pool_spec("masked_mean")), (2, 3, (2, 4)), "broadcast"),
        (COPY_CASES["f32 rows by i64 mask"][0], (2, 3, (2, 4)), "broadcast"),
        (COPY_CASES["f32 rows by i64 mask"][0], (2, 3, (3,)), "the mask has shape"),
        (COPY_CASES["gathered rows of f32"][0], (1, 4), "of rank 2 or more"),
        (ViewCase(make_view_spec()), (2, 5, 4), "cannot be reshaped"),
        (ViewCase(make_view_spec()), (2, 3), "of rank 3"),
    ],
)
def test_invalid_sizes_raise(case, sizes, message):
    with pytest.raises(Exception, match=message):
        open_session(case).run(None, case.make_feed(*sizes))
