"""The Rotary kernel."""

import pytest

from tests.cpu.harness import assert_matches, open_session
from tests.support.rotary import ROTARY_SPECS, RotaryCase


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", ROTARY_SPECS)
def test_rotary_variants(name):
    case = RotaryCase(ROTARY_SPECS[name])
    session = open_session(case, threads=2)
    for feed in [*case.make_feeds(), case.make_feed(13, 111)]:
        assert_matches(case, session, feed)


@pytest.mark.parametrize(
    ("name", "index", "message"),
    [
        ("x", (..., slice(64)), "a width of at least 72"),
        ("x", (..., slice(76)), "a multiple of 8"),
        ("cos", (..., slice(8)), r"cos has shape \[2, 3, 8\]"),
        ("sin", 0, r"sin has shape \[3, 16\]"),
        ("sin", (slice(None), slice(2)), "broadcast"),
    ],
)
def test_invalid_shapes_raise(name, index, message):
    case = RotaryCase(ROTARY_SPECS["halves"])
    feed = case.make_feed(2, 3)
    with pytest.raises(Exception, match=message):
        open_session(case).run(None, feed | {name: feed[name][index].copy()})
