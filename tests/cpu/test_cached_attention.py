"""CachedAttention and RotaryTables, on every ISA and as their definitions."""

import numpy as np
import onnxruntime
import pytest

from onnxopt.custom_ops.schema import CacheKind, MaskIndexing
from onnxopt.rewrites.definitions import attach_definitions
from tests.cpu.harness import FLOAT32_TOLERANCE, UNIT_ROUNDOFF, open_session
from tests.support.cached_attention import (
    CACHED_SPECS,
    OUTPUTS,
    ROTARY_TABLES_SPECS,
    TABLE_ROWS,
    CachedAttentionCase,
    RotaryTablesCase,
    make_cached_spec,
)

# batch, new tokens, past tokens: prompts, decoding with and without split keys, and chunks
SIZES = [(1, 1, 0), (5, 7, 0), (5, 1, 9), (1, 1, 700), (3, 2, 300), (2, 40, 130), (0, 2, 3)]
SHARED_NAMES = [name for name, spec in CACHED_SPECS.items() if spec.cache is not CacheKind.CONCAT]


def assert_outputs_match(spec, outputs, expected_outputs):
    # Rotated queries and keys are rounded to the node's type before they are multiplied.
    roundoff = UNIT_ROUNDOFF[spec.output_type]
    atol = FLOAT32_TOLERANCE + 4 * roundoff * bool(getattr(spec, "rotary_size", 0))
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, roundoff + FLOAT32_TOLERANCE, atol)


def open_definition(case):
    attach_definitions(model := case.make_model())
    return onnxruntime.InferenceSession(model.SerializeToString(), None, ["CPUExecutionProvider"])


def run_in_place(session, feed, present_rows=None):
    """Binds each present to its past's memory, which it changes."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name in OUTPUTS[1:]:
        past = feed[name.replace("present", "past")]
        shape = (*past.shape[:2], present_rows or past.shape[2], past.shape[3])
        binding.bind_output(name, "cpu", 0, past.dtype, shape, past.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", CACHED_SPECS)
def test_kernel_matches_reference(name):
    case = CachedAttentionCase(CACHED_SPECS[name])
    session = open_session(case, threads=2)
    for size in SIZES:
        feed = case.make_feed(*size)
        assert_outputs_match(case.spec, session.run(None, feed), case.compute_outputs(feed))


@pytest.mark.parametrize("name", CACHED_SPECS)
def test_definition_matches_reference(name):
    case = CachedAttentionCase(CACHED_SPECS[name])
    session = open_definition(case)
    for size in SIZES[:-1]:
        feed = case.make_feed(*size)
        assert_outputs_match(case.spec, session.run(None, feed), case.compute_outputs(feed))


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_shared_buffer_is_appended_in_place_and_its_tail_is_not_read(name):
    case = CachedAttentionCase(CACHED_SPECS[name])
    session = open_session(case, threads=2)
    for batch, length, past_length in SIZES[:-1]:
        keys = past_length + length
        for capacity in keys, keys + 5:
            feed = case.make_feed(batch, length, past_length, capacity)
            for role in "past_key", "past_value":
                feed[role][:, :, past_length:] = np.nan
            expected = case.compute_outputs(feed, is_in_place=True)
            assert np.isfinite(expected[0]).all()
            assert_outputs_match(case.spec, run_in_place(session, feed), expected)


def test_lengths_copy_a_preallocated_past_that_is_not_shared():
    case = CachedAttentionCase(CACHED_SPECS["lengths"])
    feed = case.make_feed(3, 2, 6, capacity=20)
    for session in open_session(case), open_definition(case):
        assert_outputs_match(case.spec, session.run(None, feed), case.compute_outputs(feed))


def test_mask_of_one_column_still_broadcasts():
    case = CachedAttentionCase(
        make_cached_spec("concat_or_shared", mask_indexing=MaskIndexing.BROADCAST)
    )
    feed = case.make_feed(2, 1, 6) | {"mask": np.ones((2, 1), np.int64)}
    assert_outputs_match(case.spec, open_session(case).run(None, feed), case.compute_outputs(feed))


def test_short_mask_raises_unless_buffers_are_shared():
    case = CachedAttentionCase(CACHED_SPECS["llama"])
    with pytest.raises(Exception, match=r"mask has 4 columns, but must have 10 .* one buffer"):
        open_session(case).run(None, case.make_feed(1, 1, 3, capacity=9))


def test_overflowing_a_shared_buffer_raises():
    case = CachedAttentionCase(CACHED_SPECS["llama"])
    with pytest.raises(Exception, match=r"mask has 10 columns, .* or between 3 and 9"):
        run_in_place(open_session(case), case.make_feed(1, 3, 7, capacity=9))


def test_sharing_a_buffer_between_different_shapes_raises():
    case = CachedAttentionCase(CACHED_SPECS["concat"])
    feed = case.make_feed(1, 1, 3)
    for name in "past_key", "past_value":
        feed[name] = np.zeros(1000, np.float32)[: feed[name].size].reshape(feed[name].shape)
    with pytest.raises(Exception, match="one buffer, but have 3 and 4 rows"):
        run_in_place(open_session(case), feed, present_rows=4)


@pytest.mark.parametrize(
    ("last_index", "past_length", "message"),
    [
        (-1, 5, "0 tokens"),
        (0, 5, "1 tokens, which does not fit 2 new"),
        (7, 5, "8 tokens"),
        (2**31 - 1, 5, f"{2**31} tokens"),
        (TABLE_ROWS, TABLE_ROWS, f"only {TABLE_ROWS} positions"),
    ],
)
def test_invalid_last_index_raises(last_index, past_length, message):
    case = CachedAttentionCase(CACHED_SPECS["lengths with rotary"])
    feed = case.make_feed(1, 2, past_length) | {"last_indices": np.array([last_index], np.int32)}
    with pytest.raises(Exception, match=message):
        open_session(case).run(None, feed)


@pytest.mark.parametrize("name", ROTARY_TABLES_SPECS)
def test_rotary_tables(name):
    case = RotaryTablesCase(ROTARY_TABLES_SPECS[name])
    for session in open_session(case, threads=2), open_definition(case):
        for shape in (1, 1), (3, 700), (5,), (2, 0):
            feed = case.make_feed(*shape)
            assert_outputs_match(case.spec, session.run(None, feed), case.compute_outputs(feed))


@pytest.mark.parametrize("position", [50, -51])
def test_lookup_out_of_range_raises(position):
    case = RotaryTablesCase(ROTARY_TABLES_SPECS["lookup"])
    with pytest.raises(Exception, match=f"position {position} is out of range"):
        open_session(case).run(None, {"positions": np.array([position])})
