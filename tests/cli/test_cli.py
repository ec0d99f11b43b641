import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.io import models
from onnxopt.runtime import sessions
from tests.support.builder import Builder
from tests.support.running import assert_close, list_specs, open_session


@pytest.fixture
def case(tmp_path):
    b = Builder(17, sizes=[{"rows": 3}])
    h = b.gelu_erf(b.linear(b.input("rows", 40), 40, 48))
    case = b.build_case(b.op("MatMul", h, b.op("Transpose", h)))
    onnx.save(case.model, tmp_path / "in.onnx")
    return case


def test_optimize_output_runs_as_in_readme(run_cli, case, tmp_path):
    status, stdout, stderr = run_cli("optimize", "in.onnx", "out.onnx", "--json", "report.json")
    assert (status, stderr) == (0, "")
    assert ["ai.onnxopt.Linear", "0", "1"] in [line.split() for line in stdout.splitlines()]
    report = json.loads((tmp_path / "report.json").read_text())
    assert f"{report['check']['outputs'][0]['difference']['relative_l2']:.1e}" in stdout
    assert {path.name for path in tmp_path.iterdir()} == {"in.onnx", "out.onnx", "report.json"}

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxopt.library_path())
    plain_session = onnxruntime.InferenceSession(
        "out.onnx", options, providers=["CPUExecutionProvider"]
    )
    (expected,) = open_session(case.model).run(None, case.feeds[0])
    for session in plain_session, onnxopt.session("out.onnx", device="cpu"):
        assert_close(session.run(None, case.feeds[0])[0], expected)
    assert run_cli("check", "in.onnx", "out.onnx", "--shape", "input_1=5x40")[0] == 0


def test_session_options_can_be_reused(case):
    options, model = (
        onnxruntime.SessionOptions(),
        onnxopt.optimize(case.model, device="cpu", measure=False).model,
    )
    first, second = (onnxopt.session(model, device="cpu", options=options) for _ in range(2))
    np.testing.assert_array_equal(first.run(None, case.feeds[0]), second.run(None, case.feeds[0]))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4],
        lambda data: data[:2],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: b"PK\x03\x04" + bytes(100),
        lambda data: data.replace(b"Erf", b"Urf"),
    ],
)
def test_cli_reports_bad_file_briefly_and_keeps_output(run_cli, case, tmp_path, corrupt):
    if (data := corrupt((tmp_path / "in.onnx").read_bytes())) is not None:
        (tmp_path / "bad.onnx").write_bytes(data)
    (tmp_path / "out.onnx").write_text("existing")
    for command in ("optimize", "bad.onnx", "out.onnx"), ("check", "in.onnx", "bad.onnx"):
        status, stdout, stderr = run_cli(*command)
        assert (status, stdout) == (2, "")
        assert "bad.onnx" in stderr and len(stderr.splitlines()) <= 2 and "Internal" not in stderr
    assert (tmp_path / "out.onnx").read_text() == "existing"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.onnx", "--shape", "input_1=3by40"], "NAME=8x128"),
        (["out.onnx", "--inputs", "none.npz"], "Cannot read none.npz"),
        (["out.onnx", "--skip", "gelu"], "No rule is named"),
        (["out.onnx", "--arch", "../sm_90"], "sm_"),
        (["out.onnx", "--tolerance", "nan"], "tolerance"),
        (["out.onnx", "--json", "in.onnx"], "would overwrite"),
        (["out.onnx", "--json", "nowhere/r.json"], "Cannot write"),
        (["nowhere/out.onnx"], "Cannot write"),
        (["."], "is a directory"),
    ],
)
def test_optimize_writes_nothing_on_bad_option(run_cli, case, tmp_path, arguments, message):
    status, _, stderr = run_cli("optimize", "in.onnx", *arguments)
    assert status == 2 and message in stderr and "Internal" not in stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "in.onnx"]


def test_optimize_for_cuda_never_falls_back_to_cpu(run_cli, case, monkeypatch):
    monkeypatch.setattr("onnxopt.runtime.devices.get_gpu", lambda index: None)
    status, _, stderr = run_cli("optimize", "in.onnx", "out.onnx", "--device", "cuda")
    assert status == 2 and "No CUDA device" in stderr


def test_optimize_writes_nothing_when_check_fails(run_cli, case, tmp_path):
    (tmp_path / "out.onnx").write_text("existing")
    status, stdout, stderr = run_cli(
        "optimize", "in.onnx", "out.onnx", "--tolerance", "0", "--json", "r.json"
    )
    assert status == 1 and "Check failed" in stdout and "out.onnx was not written" in stderr
    assert (tmp_path / "out.onnx").read_text() == "existing"
    assert json.loads((tmp_path / "r.json").read_text())["check"]["passed"] is False


def test_optimize_in_place_keeps_permissions(run_cli, case, tmp_path):
    (tmp_path / "in.onnx").chmod(0o600)
    assert run_cli("optimize", "in.onnx", "in.onnx")[0] == 0
    assert len(list_specs(onnx.load("in.onnx"))) == 1
    assert (tmp_path / "in.onnx").stat().st_mode & 0o777 == 0o600


def test_optimize_reads_and_writes_external_data(run_cli, case, tmp_path, monkeypatch):
    (tmp_path / "ünï").mkdir()
    onnx.save(case.model, tmp_path / "ünï/m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.setattr(models, "MAX_SINGLE_FILE_BYTES", 4000)
    assert run_cli("optimize", "ünï/m.onnx", "out.onnx")[0] == 0
    assert len(list(tmp_path.glob("out.onnx.*.data"))) == 1
    weights = (tmp_path / "ünï/m.data").read_bytes()
    assert run_cli("optimize", "ünï/m.onnx", "ünï/m.data")[0] == 2
    assert run_cli("explain", "ünï/m.onnx", "--json", "ünï/m.data")[0] == 2
    assert (tmp_path / "ünï/m.data").read_bytes() == weights
    (tmp_path / "ünï/m.data").unlink()
    assert run_cli("check", "in.onnx", "out.onnx")[0] == 0
    status, _, stderr = run_cli("explain", "ünï/m.onnx")
    assert status == 2 and "external data" in stderr


def test_explain_names_nodes_and_reasons(run_cli, case):
    case.model.graph.node[0].name = "[bold]first\x1b[2J"
    onnx.save(case.model, "in.onnx")
    status, stdout, _ = run_cli("explain", "in.onnx", "--device", "cpu")
    assert status == 0
    assert "Linear f32 40 -> 48, add.column.f32, gelu\n" in stdout and "kernel: " not in stdout
    assert r"[bold]first\x1b[2J  (MatMul + Add + Div + Erf + Add + Mul + Mul)" in stdout
    assert "[batched-matmul]: no operand is a constant" in stdout


def test_reports_open_with_coverage_and_log_progress(run_cli, case):
    # Per row, the Linear has 40 * 48 multiply-adds, and the MatMul of 40 rows has as many.
    expected = "Fused: 50.0% of the FLOPs"
    shape = f"{case.model.graph.input[0].name}=40x40"
    assert run_cli("explain", "in.onnx", "--shape", shape)[1].startswith(expected)
    arguments = "optimize", "in.onnx", "out.onnx", "--no-measure", "--shape", shape
    _, stdout, stderr = run_cli(*arguments, keeps_progress=True)
    assert stdout.startswith(expected) and " s] Fusing: 0/1\n" in stderr


def test_check_report_groups_only_passed_numbered_outputs(run_cli):
    b = Builder(17)
    x = b.input(2, 8)
    model = b.build_case(*(b.op("Neg", x) for _ in range(6))).model
    for index, (node, output) in enumerate(zip(model.graph.node, model.graph.output, strict=True)):
        node.output[0] = output.name = f"present.{index}.key"
    onnx.save(model, "a.onnx")
    model.graph.node[3].op_type = "Abs"
    onnx.save(model, "b.onnx")
    stdout = run_cli("check", "a.onnx", "b.onnx")[1]
    assert "present.* (worst of 5)" in stdout and "present.3.key" in stdout
    assert "present.2.key" not in stdout


def test_help_loads_no_heavy_library():
    script = (
        "import sys, onnxopt.cli.app\n"
        "assert not {'numpy', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_optimize_rejects_special_output_file(run_cli, case, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert run_cli("optimize", "in.onnx", "pipe")[0] == 2
    assert (tmp_path / "pipe").is_fifo()


def test_library_path_preloads_cuda_libraries_when_driver_exists(monkeypatch):
    calls = []
    monkeypatch.setattr(sessions, "load_driver", object)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CUDA_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(
        sessions, "_preload_cuda_libraries", sessions._preload_cuda_libraries.__wrapped__
    )
    onnxopt.library_path()
    assert calls == ["preload"]
