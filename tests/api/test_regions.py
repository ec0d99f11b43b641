"""The commands write regions, and report on the nodes inside them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.custom_ops.region_nodes import is_region
from onnxopt.custom_ops.schema import DOMAIN, OPSET_VERSION
from onnxopt.profiling.flops import count_flops
from onnxopt.rewrites.ir import protos
from tests.support.regions import list_ops, make_mlp, make_mlp_feed
from tests.support.running import assert_close

DATA = Path(__file__).parents[1] / "data"


def optimize(model, **options):
    return onnxopt.optimize(model, device="cpu", measure=False, **options)


@pytest.fixture(scope="module")
def result():
    return optimize(make_mlp())


def test_optimize_writes_region_and_reports_its_nodes(result):
    assert list_ops(result.model.graph) == ["Region"]
    assert result.ops_after == {f"{DOMAIN}.Linear": 4}
    for explanation in result.explanation, onnxopt.explain(result.model, device="cpu"):
        assert [node.op for node in explanation.fused] == ["Linear"] * 4
        assert [r.nodes for r in explanation.regions] == [tuple(n.name for n in explanation.fused)]


def test_skip_regions_writes_separate_nodes():
    assert list_ops(optimize(make_mlp(), skip=["regions"]).model.graph) == ["Linear"] * 4


def test_optimize_is_idempotent(result):
    assert optimize(result.model).model == result.model


def test_flops_count_inner_nodes(result):
    feed = make_mlp_feed(result.model, 2, 3)
    assert count_flops(result.model, feed, "cpu") == {"float": 4 * 2 * 6 * 16 * 16}


@pytest.mark.parametrize("name", ["opset_1_blocks", "opset_1_images_lstm"])
def test_optimize_upgrades_op_set_1(name):
    recorded, stored = dict(np.load(DATA / f"{name}.npz")), onnx.load(DATA / f"{name}.onnx")
    feed = {value.name: recorded[value.name] for value in stored.graph.input}
    upgraded = optimize(stored, inputs=feed).model
    assert any(map(is_region, upgraded.graph.node))
    assert {e.version for e in upgraded.opset_import if e.domain == DOMAIN} == {OPSET_VERSION}
    outputs = onnxopt.session(upgraded, device="cpu").run(None, feed)
    for value, actual in zip(upgraded.graph.output, outputs, strict=True):
        assert_close(actual, recorded[value.name])


def test_check_runs_the_stored_body(result):
    corrupt = protos.copy(result.model)
    body = corrupt.graph.node[0].attribute[0]
    body.s = body.s.replace(b",tanh", b",relu", 1)
    assert not onnxopt.check(make_mlp(), corrupt, device="cpu").passed


def test_check_runs_the_stored_definition(result):
    corrupt = protos.copy(result.model)
    function = next(f for f in corrupt.functions if f.overload == corrupt.graph.node[0].overload)
    function.node[1].input[1] = function.node[2].input[1]
    checked = onnxopt.check(make_mlp(), corrupt, device="cpu")
    assert [output.with_library for output in checked.outputs if not output.passed] == [False]
    assert "Try --skip regions" in checked.diagnosis


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b"Linear", b"Future", "Future"), (b" 1,2,", b" 1,999,", "value 999"), (b":int=", b"=", "")],
)
def test_malformed_region_gets_clear_error(result, old, new, cause):
    corrupt = protos.copy(result.model)
    body = corrupt.graph.node[0].attribute[0]
    assert old in body.s
    body.s = body.s.replace(old, new, 1)
    for command in onnxopt.explain, onnxopt.session:
        with pytest.raises(onnxopt.OnnxoptError, match=f"malformed or from a newer.*{cause}"):
            command(corrupt, device="cpu")
