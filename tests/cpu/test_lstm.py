"""The LSTM kernel against a float64 reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxopt.rewrites.definitions import attach_definitions
from tests.cpu.harness import FLOAT32_TOLERANCE, UNIT_ROUNDOFF, open_session
from tests.support import running
from tests.support.lstm import LstmCase, make_lstm_spec

ALL_OPTIONAL_IO = {"has_lengths": True, "has_initial_states": True, "outputs_states": True}
LAYOUTS = "time_major", "batch_major"
parametrize_cells = pytest.mark.parametrize("cell", ["lstm", "gru"])


def assert_matches(case, session, feed):
    for actual, expected in zip(session.run(None, feed), case.compute_expected(feed), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(
            actual.astype(np.float64),
            expected,
            rtol=UNIT_ROUNDOFF[case.spec.output_type] + FLOAT32_TOLERANCE,
            atol=FLOAT32_TOLERANCE,
            err_msg=f"{case.spec} on {feed['x'].shape}",
        )


def check_lstm(spec, sizes, threads=1):
    case = LstmCase(spec)
    session = open_session(case, threads)
    for size in sizes:
        assert_matches(case, session, case.make_feed(*size))


def test_lstm_reference_depends_on_input_through_ten_layers():
    case = LstmCase(make_lstm_spec(32, 32, 10))
    x = case.make_feed(20, 1)["x"]
    (y,), (negated,) = case.compute_expected({"x": x}), case.compute_expected({"x": -x})
    assert np.linalg.norm(y - negated) > 0.2 * np.linalg.norm(y)


@parametrize_cells
@pytest.mark.parametrize("hidden_size", [1, 15, 16, 17, 70])
def test_lstm_sizes_at_group_and_tile_boundaries(isa, hidden_size, cell):
    check_lstm(
        make_lstm_spec(9, hidden_size, 2, cell=cell, outputs_states=True),
        [(3, n) for n in (1, 2, 3, 6, 7, 9, 25, 65)],
    )


@pytest.mark.parametrize("seed", range(36))
def test_lstm_random_specs(isa, seed):
    rng = np.random.default_rng(seed)
    spec = make_lstm_spec(
        *map(int, rng.integers(1, [40, 50, 4])),
        rng.choice(["forward", "reverse", "bidirectional"]),
        *rng.choice(["f32", "f32", "f16", "bf16"], 3),
        *rng.choice(LAYOUTS, 2),
        cell="lstm" if seed < 24 else "gru",
        **{flag: bool(rng.integers(2)) for flag in ALL_OPTIONAL_IO},
    )
    check_lstm(spec, [*rng.integers(1, [7, 15], (3, 2)), (1, 1), (4, 1), (1, 3)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lstm_empty_and_short_sequences(layout):
    spec = make_lstm_spec(5, 20, 2, "bidirectional", output_layout=layout, **ALL_OPTIONAL_IO)
    lengths = [0, 0, 0, 0], [2, 0, 1, 2], [5, 4, 2, 0], [0, 1, 5, 5]
    check_lstm(
        spec, [(0, 3), (4, 0), (0, 0), *((5, 4, batch_lengths) for batch_lengths in lengths)]
    )
    check_lstm(make_lstm_spec(5, 20, output_layout=layout), [(0, 3), (4, 0)])


def test_lstm_ignores_values_past_sequence_length():
    case = LstmCase(make_lstm_spec(5, 20, 2, "bidirectional", **ALL_OPTIONAL_IO))
    session, feed = open_session(case), case.make_feed(4, 3, [4, 1, 3])
    expected = session.run(None, feed)
    feed["x"][1:, 1] = feed["x"][3:, 2] = np.nan
    np.testing.assert_equal(session.run(None, feed), expected)


@parametrize_cells
@pytest.mark.parametrize("scale", [1e30, np.inf])
def test_lstm_saturated_gates(isa, cell, scale):
    case = LstmCase(make_lstm_spec(1, 16, cell=cell, outputs_states=True))
    assert_matches(case, open_session(case), {"x": case.make_feed(6, 2)["x"] * np.float32(scale)})


@parametrize_cells
def test_lstm_projects_long_sequences_in_chunks(cell):
    check_lstm(
        make_lstm_spec(4, 130, 2, "bidirectional", cell=cell, **ALL_OPTIONAL_IO),
        [(41, 14), (300, 1, [299])],
        threads=2,
    )


@pytest.mark.parametrize(("format", "tolerance"), [("int16", 1e-3), ("int8", 5e-2)])
@pytest.mark.parametrize(
    ("input_size", "hidden_size", "cell"),
    [(7, 21, "lstm"), (300, 70, "lstm"), (3, 259, "lstm"), (300, 70, "gru")],
)
def test_lstm_integer_formats(isa, format, tolerance, input_size, hidden_size, cell):
    case = LstmCase(
        make_lstm_spec(
            input_size, hidden_size, 2, "bidirectional", format=format, cell=cell, **ALL_OPTIONAL_IO
        )
    )
    session = open_session(case)
    for feed in case.make_feed(4, 1, [3]), case.make_feed(3, 2, [3, 1]), case.make_feed(3, 13):
        for actual, expected in zip(
            session.run(None, feed), case.compute_expected(feed), strict=True
        ):
            assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format", "tolerance"), [("float", 1e-5), ("int16", 1e-3), ("int8", 5e-2)]
)
@parametrize_cells
def test_lstm_function_definition_reads_each_format(format, tolerance, cell):
    case = LstmCase(
        make_lstm_spec(67, 21, 2, "bidirectional", format=format, cell=cell, **ALL_OPTIONAL_IO)
    )
    model, feed = case.make_model(), case.make_feed(3, 4)
    attach_definitions(model)
    results = running.open_session(model).run(None, feed)
    for actual, expected in zip(results, case.compute_expected(feed), strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_lstm_rejects_integer_weights_that_could_overflow():
    case = LstmCase(make_lstm_spec(5, 20, 2, format="int16"))
    constants = case.make_constants()
    constants["weight"][-4:] = 2**15 - 1
    case.make_constants = lambda: constants
    with pytest.raises(Exception, match="could overflow"):
        open_session(case)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("direction", "format"), [("forward", "float"), ("reverse", "int16")])
def test_lstm_wavefront_is_bitwise_equal_to_single_steps(threads, direction, format):
    """A single time step is one wavefront stage, so the layers run sequentially."""
    case = LstmCase(make_lstm_spec(8, 40, 5, direction, format=format, **ALL_OPTIONAL_IO))
    session = open_session(case, threads)
    for steps, batch in (61, 1), (30, 3), (7, 50):
        feed = case.make_feed(steps, batch, [steps] * batch)
        y, *final_states = session.run(None, feed)
        for t in range(steps)[:: 1 if direction == "forward" else -1]:
            step_feed = {"x": feed["x"][t : t + 1], "lengths": np.ones(batch, np.int32)}
            step, feed["initial_hidden"], feed["initial_cell"] = session.run(None, feed | step_feed)
            np.testing.assert_array_equal(step[0], y[t])
        np.testing.assert_equal(final_states, [feed["initial_hidden"], feed["initial_cell"]])


@parametrize_cells
def test_lstm_wavefront_with_lengths(cell):
    spec = make_lstm_spec(
        8, 40, 4, "reverse", cell=cell, output_layout="batch_major", **ALL_OPTIONAL_IO
    )
    check_lstm(spec, [(50, 2, [49, 20]), (20, 9)], threads=2)


@pytest.mark.parametrize(
    ("threads", "hidden_size", "format"), [(2, 200, "float"), (5, 200, "int16"), (3, 100, "float")]
)
def test_lstm_is_bitwise_independent_of_threads_and_concurrent_runs(threads, hidden_size, format):
    case = LstmCase(
        make_lstm_spec(8, hidden_size, 2, "bidirectional", format=format, **ALL_OPTIONAL_IO)
    )
    single_threaded, multi_threaded = open_session(case), open_session(case, threads)
    feeds = [case.make_feed(20, 1, [20]), case.make_feed(10, 3), case.make_feed(3, 30)] * 2
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda feed: multi_threaded.run(None, feed), feeds))
    np.testing.assert_equal(results, [single_threaded.run(None, feed) for feed in feeds])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.zeros((4, 3, 6), np.float32), "last of size in_features"),
        ("x", np.zeros((4, 5), np.float32), "three axes"),
        ("lengths", np.array([1, 5, 1], np.int32), "between 0 and the input's 4 steps"),
        ("lengths", np.array([1, -1, 1], np.int32), "between 0 and"),
        ("lengths", np.array([1, 1], np.int32), r"must be \[batch\]"),
        ("initial_cell", np.zeros((1, 2, 20), np.float32), "an initial state has shape"),
    ],
)
def test_lstm_rejects_invalid_inputs(name, value, message):
    case = LstmCase(make_lstm_spec(5, 20, **ALL_OPTIONAL_IO))
    with pytest.raises(Exception, match=message):
        open_session(case).run(None, case.make_feed(4, 3) | {name: value})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers", 2, "the weight has shape"),
        ("layers", 2**20, "layers=1048576 is not between 1 and 1024"),
        ("hidden_size", 2**30, "too large|too many"),
        ("has_lengths", 1, "expected 5 inputs"),
    ],
)
def test_lstm_rejects_invalid_attributes(name, value, message):
    case = LstmCase(make_lstm_spec(5, 20))
    model = case.make_model()
    next(item for item in model.graph.node[0].attribute if item.name == name).i = value
    case.make_model = lambda: model
    with pytest.raises(Exception, match=message):
        open_session(case)
