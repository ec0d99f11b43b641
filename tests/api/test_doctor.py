import json
import os
import subprocess
import sys

import onnxruntime
import pytest
from rich.console import Console

from onnxopt.api import doctor
from onnxopt.api.doctor import Finding, Status, diagnose, is_healthy
from onnxopt.cli.doctor_report import render_findings
from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.cuda.jit import toolkit

H100 = Gpu("NVIDIA H100", "sm_90", 132, 1980, (13, 0))


def index_by_subject(findings):
    return {finding.subject: finding for finding in findings}


def render_text(findings):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render_findings(findings))
    return capture.get()


def run_doctor(*options, env=None):
    command = [sys.executable, "-P", "-m", "onnxopt", "doctor", *options]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def write_fake_distribution(directory, name):
    info = directory / f"{name.replace('-', '_')}-1.30.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.30.0\n")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No GPU and no compilers."""
    monkeypatch.setattr(doctor, "get_gpu", lambda: None)
    monkeypatch.setattr(toolkit, "list_pypi_cuda_directories", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    toolkit.find_toolkit.cache_clear()
    yield
    toolkit.find_toolkit.cache_clear()


def test_doctor_passes_in_test_environment(tmp_path):
    process = run_doctor("--json", tmp_path / "findings.json")
    assert process.returncode == 0 and onnxruntime.__version__ in process.stdout
    findings = json.loads((tmp_path / "findings.json").read_text())
    assert {finding["subject"] for finding in findings if finding["status"] != "ok"} <= {"GPU"}
    assert len(findings) >= 7


def test_doctor_accepts_missing_cuda_tools_without_gpu(bare_machine):
    findings = diagnose()
    missing = {
        finding.subject: finding.cure for finding in findings if finding.status is Status.MISSING
    }
    assert missing.keys() == {"C++ compiler", "nvcc", "PyCUDA", "GPU"}
    assert missing["nvcc"] == missing["PyCUDA"] == "Run: onnxopt doctor --install-cuda"
    assert is_healthy(findings)
    assert "Ready for the CPU." in render_text(findings)


def test_doctor_requires_cuda_tools_with_gpu(bare_machine, monkeypatch):
    monkeypatch.setattr(doctor, "get_gpu", lambda: H100)
    findings = diagnose()
    assert index_by_subject(findings)["GPU"].status is Status.OK
    assert index_by_subject(findings)["nvcc"].status is Status.PROBLEM
    assert not is_healthy(findings)


@pytest.mark.parametrize(
    ("gpu", "expected_hint"),
    [
        (Gpu("Tesla V100", "sm_70", 80, 1530, (13, 0)), "--device cpu"),
        (Gpu("NVIDIA A100", "sm_80", 108, 1410, (12, 4)), "driver 580"),
    ],
)
def test_doctor_reports_old_gpu_or_driver(bare_machine, monkeypatch, gpu, expected_hint):
    monkeypatch.setattr(doctor, "get_gpu", lambda: gpu)
    finding = index_by_subject(diagnose())["GPU"]
    assert finding.status is Status.PROBLEM and expected_hint in finding.cure


@pytest.mark.parametrize(("gpu_wheel_directory", "status"), [("a", "problem"), ("b", "ok")])
def test_doctor_reports_both_onnxruntime_wheels_in_one_directory(
    bare_machine, tmp_path, monkeypatch, gpu_wheel_directory, status
):
    write_fake_distribution(tmp_path / "a", "onnxruntime")
    write_fake_distribution(tmp_path / gpu_wheel_directory, "onnxruntime-gpu")
    monkeypatch.syspath_prepend(tmp_path / "a")
    monkeypatch.syspath_prepend(tmp_path / "b")
    finding = index_by_subject(diagnose())["onnxruntime"]
    assert finding.status == status
    assert ("pip uninstall -y onnxruntime onnxruntime-gpu" in finding.cure) == (status != "ok")


def test_doctor_reports_old_onnxruntime(bare_machine, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.9.0")
    finding = index_by_subject(diagnose())["onnxruntime"]
    assert finding.status is Status.PROBLEM and "1.9.0 is older than" in finding.detail


def test_doctor_runs_when_onnxruntime_import_fails(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('half removed')")
    process = run_doctor(env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert process.returncode == 2
    assert "It cannot be imported: half removed" in process.stdout and not process.stderr


def test_doctor_reports_unwritable_cache(bare_machine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path / "file/cache"))
    finding = index_by_subject(diagnose())["cache"]
    assert finding.status is Status.PROBLEM and "ONNXOPT_CACHE_DIR" in finding.cure


def test_render_findings_escapes_markup():
    text = render_text([Finding("cache", Status.PROBLEM, "/home/[bold]x", "pip install a[red]")])
    assert "/home/[bold]x" in text and "pip install a[red]" in text
    assert "Fix the problems above" in text
