"""GroupNorm on every ISA."""

import numpy as np
import pytest
from onnx import helper

from onnxopt.custom_ops.schema import DOMAIN, ElementType, Slice, get_attributes
from onnxopt.rewrites.regions.conversion import form_regions
from tests.cpu.harness import assert_matches, open_session, run
from tests.support import running
from tests.support.group_norm import GroupNormCase, make_extreme_feeds, make_group_norm_spec
from tests.support.regions import list_ops
from tests.support.single_node import make_single_node_model

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize(
    "spec",
    [
        make_group_norm_spec(64, 32, "silu", addend="f32"),
        make_group_norm_spec(90, 9, "mul.tensor.f16,add.column.f32", "f16", addend="bf16"),
        make_group_norm_spec(3, 3, "relu", "bf16", "f32"),
        make_group_norm_spec(21, 1, output="f16"),
    ],
    ids=lambda spec: spec.signature,
)
def test_group_norm_sizes_and_dtypes(spec):
    case = GroupNormCase(spec)
    session = open_session(case, threads=2)
    for shape in (2,), (1, 1, 1), (3, 7), (2, 23, 29), (1, 2, 3, 4), (0, 3), (2, 0, 3):
        assert_matches(case, session, case.make_feed(*shape))
    assert_matches(case, session, case.make_feed(3, 5, addend_rows=1))


def test_group_norm_splits_wide_rows():
    case = GroupNormCase(make_group_norm_spec(4100, 5, addend="f32"))
    assert_matches(case, open_session(case), case.make_feed(2, 3))


def test_group_norm_stays_accurate_on_extreme_values():
    case = GroupNormCase(make_group_norm_spec(40, 4, addend="f32"))
    for feed in make_extreme_feeds(case, 2, 40, 31):
        assert_matches(case, open_session(case), feed)


def test_group_norm_ignores_thread_count_and_other_samples():
    case = GroupNormCase(make_group_norm_spec(48, 8, "silu"))
    feed = case.make_feed(3, 37, 41)
    alone = run(open_session(case, threads=3), {"x": feed["x"][1:2]})
    np.testing.assert_array_equal(alone, run(open_session(case), feed)[1:2])


def test_region_gives_group_norm_dense_parameters():
    """The second Slice's output could otherwise stay inside the first's, with a row stride."""
    case = GroupNormCase(make_group_norm_spec(8, 2))
    model = make_single_node_model(case.spec, ["x", "parameters"], {})
    model.graph.input[1].name = "table"
    for size, source, result in (8, "columns", "parameters"), (12, "table", "columns"):
        attributes = get_attributes(Slice(ElementType.F32, size, axis=1))
        inputs = ["output_type", source]
        node = helper.make_node("Slice", inputs, [result], result, None, DOMAIN, **attributes)
        model.graph.node.insert(0, node)
    deployed = form_regions(model)
    assert list_ops(deployed.graph) == ["Region"]
    feed = case.make_feed(2, 3) | {"table": np.pad(case.parameters, [(0, 0), (0, 8)])}
    actual = run(running.open_session(deployed, library=True), feed)
    np.testing.assert_array_equal(actual, run(open_session(case), {"x": feed["x"]}))


@pytest.mark.parametrize(
    ("name", "shape"), [("x", (2, 3, 7)), ("x", (8,)), ("addend", (3, 11)), ("addend", (2, 10))]
)
def test_group_norm_rejects_invalid_shapes(name, shape):
    case = GroupNormCase(make_group_norm_spec(8, 2, addend="f32"))
    with pytest.raises(Exception, match=r"has shape .* but must be"):
        run(open_session(case), case.make_feed(2, 3) | {name: np.ones(shape, np.float32)})
