"""--verbose, graph dumps, errors in passes, and the files kept beside a fatbin."""

import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import onnx
import pytest

from onnxopt.custom_ops.cuda.jit.compiler import LINEINFO_VARIABLE, compile_fatbin
from onnxopt.rewrites import pipeline
from onnxopt.rewrites.ir.graph_dump import DUMP_DIRECTORY_VARIABLE
from tests.support.builder import Builder


@pytest.fixture
def model_path(tmp_path):
    b = Builder(17)
    model = b.build_case(b.op("Relu", b.linear(b.input(2, 8), 8, 8))).model
    model.graph.node[0].name = "../first\nlayer"
    onnx.save(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_version_option_prints_the_installed_version(run_cli):
    assert run_cli("--version") == (0, f"onnxopt {version('onnxopt')}\n", "")


def test_verbose_logs_passes_to_stderr_and_names_kernels(model_path):
    command = [sys.executable, "-m", "onnxopt", "explain", model_path, "--arch", "sm_90"]
    quiet, verbose = (
        subprocess.run([*command, *options], capture_output=True, text=True, check=True)
        for options in ([], ["--verbose"])
    )
    assert quiet.stderr == "" and "Pass linear" not in verbose.stdout
    assert "wgmma" in verbose.stdout and "wgmma" not in quiet.stdout
    assert "Pass linear: 1 changes, 0 near misses" in verbose.stderr


def test_dump_has_the_input_and_each_changed_graph(model_path, tmp_path, monkeypatch):
    model = onnx.load(model_path)
    expected = pipeline.rewrite_model(model).model
    monkeypatch.setenv(DUMP_DIRECTORY_VARIABLE, str(tmp_path / "dumps"))
    assert pipeline.rewrite_model(model).model == expected

    paths = sorted((tmp_path / "dumps").iterdir())
    dumps = {path.stem.partition("-")[2]: path.read_text().splitlines() for path in paths}
    assert list(dumps)[:2] == ["input", "linear"]
    assert len(dumps["input"]) == 3 and " = MatMul(" in dumps["input"][0]
    (fused,) = list(dumps.values())[-1]
    assert " = ai.onnxopt.Linear(" in fused and "relu" in fused


def test_pass_exception_names_pass_and_node(run_cli, model_path, monkeypatch):
    rules = tuple(
        replace(rule, rewrite=lambda graph, node: 1 / 0) if rule.name == "linear" else rule
        for rule in pipeline.AFTER_SHAPES
    )
    monkeypatch.setattr(pipeline, "AFTER_SHAPES", rules)
    status, _, errors = run_cli("explain", model_path)
    assert status == 2 and "ZeroDivisionError" in errors
    assert r"the pass 'linear' at the MatMul node '../first\nlayer'" in errors


def test_compile_keeps_the_source_and_adds_line_info_on_request(monkeypatch):
    source = 'extern "C" __global__ void store_one(int* output) { *output = 1; }\n'
    plain = compile_fatbin(source, "sm_80")
    monkeypatch.setenv(LINEINFO_VARIABLE, "1")
    with_line_info = compile_fatbin(source, "sm_80")
    assert with_line_info.with_name("kernel.cu").read_text() == source
    assert b".debug_line" in with_line_info.read_bytes()
    assert b".debug_line" not in plain.read_bytes()
