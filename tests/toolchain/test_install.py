"""What the installer asks of pip. scripts/test runs it for real, to set up the other tests."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.cuda.jit import install
from onnxopt.custom_ops.cuda.jit.toolkit import run_tool
from onnxopt.custom_ops.support.errors import OnnxoptError


@pytest.fixture
def pip_calls(tmp_path, monkeypatch):
    """Replaces pip with a recorder, on a machine without a GPU. Returns a function that lists its
    calls.
    """
    record = tmp_path / "calls"
    script = f"import json, sys; print(json.dumps(sys.argv[1:]), file=open({str(record)!r}, 'a'))"
    monkeypatch.setattr(install, "_get_installer_command", lambda: [sys.executable, "-c", script])
    monkeypatch.setattr(install, "get_gpu", lambda: None)
    return lambda: [tuple(json.loads(line)) for line in record.read_text().splitlines()]


def test_install_skips_working_pycuda(pip_calls):
    install.install_cuda_tools()
    assert pip_calls() == [install.TOOLKIT]


@pytest.mark.parametrize(
    ("name", "is_expected"), [("NVIDIA H100", True), ("onnxopt emulator", False)]
)
def test_install_adds_provider_libraries_only_for_real_gpu(
    pip_calls, monkeypatch, name, is_expected
):
    monkeypatch.setattr(install, "_can_import_pycuda", lambda: True)
    monkeypatch.setattr(install, "get_gpu", lambda: Gpu(name, "sm_90", 132, 1980, (13, 0)))
    install.install_cuda_tools()
    assert (install.PROVIDER_LIBRARIES in pip_calls()) == is_expected


def test_provider_libraries_do_not_downgrade_the_toolkit():
    extras = re.findall(r"cuda-toolkit\[(.*)\]", " ".join(install.PROVIDER_LIBRARIES))[0]
    assert not {"cudart", "nvcc", "crt", "cccl", "nvvm"} & set(extras.split(","))


def test_install_rebuilds_broken_pycuda_once(pip_calls, tmp_path, monkeypatch):
    (tmp_path / "pycuda.py").write_text("raise ImportError('undefined symbol: cuOld')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(OnnxoptError, match="cuOld"):
        install.install_cuda_tools()
    _, first, second = pip_calls()
    assert first[-1] == second[-1] == install.PYCUDA
    assert "--no-cache-dir" in second and "--no-cache-dir" not in first


def test_install_failure_gives_cause_and_keeps_log(empty_cache, monkeypatch):
    script = "print('Looking in indexes'); exit('ERROR: No matching distribution')"
    monkeypatch.setattr(install, "_get_installer_command", lambda: [sys.executable, "-c", script])
    with pytest.raises(OnnxoptError, match=r"No matching distribution\n.*install\.log"):
        install.install_cuda_tools()
    assert "Looking in indexes" in (empty_cache / "install.log").read_text()


def test_installed_pycuda_has_no_path_to_stub():
    (extension,) = Path(find_spec("pycuda").origin).parent.glob("_driver*.so")
    dynamic_section = run_tool(["readelf", "--dynamic", extension])
    assert "[libcuda.so.1]" in dynamic_section
    assert "driver-stub" not in dynamic_section
