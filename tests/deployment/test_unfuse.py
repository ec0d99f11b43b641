"""`onnxopt unfuse` gives standard ONNX of the original's size, which another runtime runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.rewrites.definitions import attach_definitions
from onnxopt.rewrites.expansion import expand_fused_nodes
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.linear import compute_relative_error
from tests.support.op_cases import OP_CASES
from tests.support.running import assert_close, open_session

DATA = Path(__file__).parents[1] / "data"


def assert_standard(model):
    assert all(map(protos.is_standard, protos.iter_nodes(model)))
    assert DOMAIN.encode() not in model.SerializeToString()


def run_in_openvino(model, feed):
    import openvino

    core, settings = (
        openvino.Core(),
        {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1},
    )
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    return compiled(feed).to_tuple()


def parse_model(text, **shapes):
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}'),
        np.random.default_rng(0),
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name)
        for name, shape in shapes.items()
    )
    return model


def assert_round_trip(model, tmp_path, fused_count):
    result = onnxopt.unfuse(rewrite_model(model).model, tmp_path / "out.onnx")
    assert result.unfused == fused_count
    assert onnxopt.check(model, tmp_path / "out.onnx", device="cpu").passed
    standard = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(standard, full_check=True)
    assert_standard(standard)
    assert standard.ByteSize() < 1.1 * model.ByteSize()
    return standard


@pytest.mark.parametrize("name", OP_CASES)
def test_unfused_op_runs_in_openvino(name):
    model, feed = OP_CASES[name].make_model(), OP_CASES[name].make_feed(3)
    if "lengths" in feed:  # with shorter ones, OpenVINO differs on ONNX's own LSTM too
        feed["lengths"][:] = len(feed["x"])
    attach_definitions(model)
    expected = open_session(model).run(None, feed)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim.extend(
            [onnx.TensorShapeProto.Dimension()] * feed[value.name].ndim
        )
    standard = expand_fused_nodes(model)
    assert_standard(standard)
    for actual, reference in zip(run_in_openvino(standard, feed), expected, strict=True):
        assert compute_relative_error(actual, reference) < 2e-3
    constants = {tensor.name for tensor in standard.graph.initializer}
    assert not any(constants.issuperset(node.input) for node in standard.graph.node)


@pytest.mark.parametrize("name", ["opset_1", "opset_1_blocks", "opset_2_packed"])
def test_unfuse_command_rewrites_stored_file_in_place(name, tmp_path):
    model = onnx.load(DATA / f"{name}.onnx")
    model.doc_string, model.model_version = "kept", 7
    helper.set_model_props(model, {"licence": "kept too"})
    onnx.save(model, path := tmp_path / "model.onnx")
    recorded = dict(np.load(DATA / f"{name}.npz"))
    np.savez(
        tmp_path / "inputs.npz", **(feed := {v.name: recorded[v.name] for v in model.graph.input})
    )
    arguments = ["-m", "onnxopt", "unfuse", path, path, "--inputs", tmp_path / "inputs.npz"]
    subprocess.run([sys.executable, "-P", *arguments], check=True)

    assert_standard(standard := onnx.load(path))
    for field in "doc_string", "model_version", "metadata_props", "producer_name":
        assert getattr(standard, field) == getattr(model, field)
    assert (standard.graph.input, standard.graph.output) == (model.graph.input, model.graph.output)
    for output, value in zip(model.graph.output, run_in_openvino(standard, feed), strict=True):
        assert_close(value, recorded[output.name], 5e-3)


def test_unfuse_unpacks_shared_weight_once(tmp_path):
    text = """g (float[n, 100] x) => (float[n, 100] y) {
        a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) y = Tanh(c) }"""
    model = parse_model(text, w=(100, 100))
    standard = assert_round_trip(model, tmp_path, fused_count=2)
    assert [node.op_type for node in standard.graph.node] == ["MatMul", "Relu", "MatMul", "Tanh"]
    assert standard.graph.initializer[0].raw_data == model.graph.initializer[0].raw_data


def test_unfuse_stores_tied_embedding_once(tmp_path):
    text = """g (int64[n] ids) => (float[n, 300] y) {
        e = Gather(w, ids) turned = Transpose(w) a = MatMul(e, turned) y = Relu(a) }"""
    assert_round_trip(parse_model(text, w=(300, 64)), tmp_path, fused_count=2)


def test_unfuse_expands_nodes_in_subgraphs(tmp_path):
    text = """g (float[n, 100] x, bool flag) => (float[n, 100] y) {
        y = If(flag) <
            then_branch = t () => (float[n, 100] b) { a = MatMul(x, w) b = Relu(a) },
            else_branch = e () => (float[n, 100] d) { c = MatMul(x, v) d = Tanh(c) }> }"""
    assert_round_trip(parse_model(text, w=(100, 100), v=(100, 100)), tmp_path, fused_count=2)


def test_unfuse_leaves_standard_model_unchanged(tmp_path):
    model = parse_model("g (float[n, 9] x) => (float[n, 9] y) { y = MatMul(x, w) }", w=(9, 9))
    assert onnxopt.unfuse(model, tmp_path / "out.onnx").unfused == 0
    assert onnx.load(tmp_path / "out.onnx") == model


def test_unfuse_fails_when_node_differs_from_stored_definition(tmp_path):
    text = "g (float[n, 9] x) => (float[n, 9] y) { a = MatMul(x, w) y = Relu(a) }"
    model = rewrite_model(parse_model(text, w=(9, 9))).model
    next(item for item in model.graph.node[0].attribute if item.name == "epilogue").s = b"tanh"
    with pytest.raises(onnxopt.CheckFailed):
        onnxopt.unfuse(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_unfuse_rebuilds_definitions_that_onnxruntime_dropped(tmp_path):
    text = "g (float[n, 9] x) => (float[n, 9] y) { a = MatMul(x, w) y = Relu(a) }"
    model, options = parse_model(text, w=(9, 9)), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(saved := tmp_path / "saved.onnx")
    onnxopt.session(rewrite_model(model).model, device="cpu", options=options)
    assert not onnx.load(saved).functions
    assert onnxopt.unfuse(saved, tmp_path / "out.onnx").unfused == 1
    assert onnxopt.check(model, tmp_path / "out.onnx", device="cpu").passed
