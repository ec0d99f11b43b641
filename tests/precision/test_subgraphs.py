"""`--precision` inside If, Loop and Scan."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import onnxopt
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from tests.support.running import open_session

# Sibling subgraphs use the same value names, as a merged decoder's do.
IF = """y = If(flag) <
    then_branch = t () => (float[n, 64] r) { p = MatMul(x, w) q = Tanh(p) r = MatMul(q, v) },
    else_branch = e () => (float[n, 64] r) { p = MatMul(x, v) q = Relu(p) r = MatMul(q, w) }>"""
LOOP = """y = Loop(count, , x) <body = b (int64 i, bool c, float[n, 64] h)
    => (bool d, float[n, 64] r)
    { d = Identity(c) p = MatMul(h, w) q = Tanh(p) r = MatMul(q, v) }>"""
SCAN = """y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0], body = b (float[64] h)
    => (float[64] r) { p = MatMul(h, w) q = Tanh(p) r = MatMul(q, v) }>"""
IF_IN_LOOP = f"""z, steps = Loop(count, , x) <body = b (int64 i, bool c, float[n, 64] h)
    => (bool d, float[n, 64] s, float[n, 64] y) {{ d = Identity(c) {IF} s = Add(h, y) }}>
    y2 = Neg(z)"""


def make_model(nodes, scale=1):
    output = "y2" if "y2" in nodes else "y"
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
        g (float[n, 64] x, bool flag) => (float[n, 64] {output})
        <int64 count = {{3}}> {{ {nodes} }}""")
    rng = np.random.default_rng(0)
    for name in "wv":
        values = rng.standard_normal((64, 64), np.float32) / 8 * (scale if name == "w" else 1)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def make_feeds(*flags):
    x = np.random.default_rng(1).standard_normal((20, 64), np.float32)
    return [{"x": x, "flag": np.array(flag)} for flag in flags]


def optimize(model, precision, feeds):
    return onnxopt.optimize(model, precision=precision, inputs=feeds, device="cpu", measure=False)


@pytest.mark.parametrize(
    "nodes", [IF, LOOP, SCAN, IF_IN_LOOP], ids=["if", "loop", "scan", "nested"]
)
@pytest.mark.parametrize(
    ("precision", "stored"), [("fp16", "f16"), ("bf16", "bf16"), ("int16", "int16")]
)
def test_precision_converts_nodes_in_subgraphs(nodes, precision, stored):
    model, feeds = make_model(nodes), make_feeds(True, False)
    result = optimize(model, precision, feeds)
    assert {node.precision for node in result.precision.nodes} == {precision}
    specs = [spec for spec in map(read_spec, iter_fused_nodes(result.model)) if spec.has_gemm]
    assert len(specs) >= 2 and all(stored in (spec.weight_type, spec.format) for spec in specs)
    for feed in feeds:
        (actual,) = onnxopt.session(result.model, device="cpu").run(None, feed)
        (expected,) = open_session(model).run(None, feed)
        assert 1e-5 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 2e-2


def test_precision_skips_branch_that_no_sample_takes():
    nodes = optimize(make_model(IF), "fp16", make_feeds(True)).precision.nodes
    assert sorted(node.precision for node in nodes) == ["f32", "f32", "fp16", "fp16"]
    assert all(("no sample runs it" in node.reason) == (node.precision == "f32") for node in nodes)


def test_fp16_measures_ranges_inside_subgraphs():
    nodes = optimize(make_model(IF, scale=1e4), "fp16", make_feeds(True, False)).precision.nodes
    assert [node.precision for node in nodes] == ["fp16"] * 4
    model = make_model(IF.replace("Tanh", "Abs"), scale=1e4)
    nodes = optimize(model, "fp16", make_feeds(True, False)).precision.nodes
    (rejected,) = (node for node in nodes if node.precision == "f32")
    assert "outside the range of f16" in rejected.reason
