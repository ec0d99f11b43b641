import ctypes
import warnings

import pytest

from onnxopt.api import doctor
from onnxopt.custom_ops.cuda import device
from onnxopt.custom_ops.cuda.device import Gpu, get_gpu
from onnxopt.custom_ops.cuda.jit import toolkit
from onnxopt.custom_ops.cuda.jit.install import NVCC_RELEASE
from onnxopt.custom_ops.cuda.jit.toolkit import (
    find_cxx,
    find_toolkit,
    list_driver_functions,
    run_tool,
)
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.runtime.devices import UnusedGpuWarning, select_device


def write_nvcc(directory, version, include=""):
    directory.mkdir(parents=True)
    nvcc = directory / "nvcc"
    nvcc.write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n"
        f"""echo '#$ INCLUDES="-I{include}"' >&2\n"""
    )
    nvcc.chmod(0o755)
    return nvcc


def write_headers(directory):
    directory.mkdir(parents=True)
    (directory / "cuda.h").touch()
    return directory


@pytest.fixture
def machine(tmp_path, monkeypatch, cleared_toolkit_cache, empty_cache):
    """A machine whose only toolkits are those that a test writes into pypi/ and path/."""
    monkeypatch.setattr(toolkit, "list_pypi_cuda_directories", lambda: [tmp_path / "pypi"])
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    return tmp_path


def test_find_toolkit_prefers_pypi_to_path(machine):
    write_nvcc(machine / "path", "13.2.1")
    nvcc = write_nvcc(machine / "pypi/bin", "13.0.88")
    include = write_headers(machine / "pypi/include")
    assert find_toolkit() == toolkit.Toolkit(nvcc, include, "13.0.88")


def write_logging_nvcc(root, version):
    """Logs each test compile to root/compiles, and fails it while root/broken exists."""
    nvcc = write_nvcc(root / "bin", version)
    write_headers(root / "include")
    with nvcc.open("a") as script:
        script.write(
            f'case "$*" in *-cubin*) echo >> {root}/compiles\n'
            f"  if [ -e {root}/broken ]; then echo 'error: rsqrt'; exit 1; fi;; esac\n"
        )
    return nvcc


@pytest.mark.parametrize("broken_root", ["pypi", "first"])
def test_find_toolkit_skips_broken_nvcc(machine, monkeypatch, broken_root):
    monkeypatch.setenv("PATH", f"{machine}/first/bin:{machine}/second/bin")
    broken = write_logging_nvcc(machine / broken_root, "13.0.88")
    working = write_logging_nvcc(machine / "second", "13.2.86")
    (machine / broken_root / "broken").touch()
    for _ in range(2):  # the second iteration is a warm start
        find_toolkit.cache_clear()
        assert find_toolkit().nvcc == working
        assert [log.read_text() for log in machine.glob("*/compiles")] == ["\n", "\n"]

    (machine / broken_root / "broken").unlink()
    assert toolkit.verify_toolkit().nvcc == broken


def test_find_toolkit_retests_upgraded_nvcc(machine, monkeypatch):
    monkeypatch.setenv("PATH", f"{machine}/path/bin")
    pypi_nvcc = write_logging_nvcc(machine / "pypi", "13.0.88")
    path_nvcc = write_logging_nvcc(machine / "path", "13.2.86")
    (machine / "pypi/broken").touch()
    assert find_toolkit().nvcc == path_nvcc
    pypi_nvcc.write_text("#!/bin/sh\necho V13.2.86\n")
    find_toolkit.cache_clear()
    assert find_toolkit().nvcc == pypi_nvcc


def test_find_toolkit_leaves_testing_single_nvcc_to_doctor(machine, monkeypatch):
    monkeypatch.setenv("PATH", f"{machine}/path/bin")
    nvcc = write_logging_nvcc(machine / "path", "13.0.88")
    (machine / "path/broken").touch()
    assert find_toolkit().nvcc == nvcc and not (machine / "path/compiles").exists()
    finding = doctor._run_probe("nvcc", doctor._probe_nvcc)
    assert finding.status is doctor.Status.PROBLEM
    assert "cannot compile a test kernel: error: rsqrt" in finding.detail


def test_installed_nvcc_compiles_against_glibc_2_42(
    tmp_path, monkeypatch, empty_cache, cleared_toolkit_cache
):
    """glibc 2.42 declares rsqrt, which nvcc 13.0 declares with another exception specification."""
    if not find_toolkit().version.startswith(f"{NVCC_RELEASE}."):
        pytest.skip("needs the nvcc that `onnxopt doctor --install-cuda` installs")
    header = tmp_path / "bits/mathcalls.h"
    header.parent.mkdir()
    header.write_text("#include_next <bits/mathcalls.h>\n__MATHCALL (rsqrt,, (_Mdouble_ __x));\n")
    version_macro = "#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ 42\n"
    (tmp_path / "features.h").write_text(f"#include_next <features.h>\n{version_macro}")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-I{tmp_path}")
    assert toolkit._compile_test_kernel(find_toolkit().nvcc) == ""


def test_find_toolkit_follows_wrapper_script_to_headers(machine):
    include = write_headers(machine / "opt/cuda 13/include")
    write_nvcc(machine / "path", "13.2.1", include)
    assert find_toolkit().include == include


def test_missing_tool_errors_give_hints(machine):
    with pytest.raises(OnnxoptError, match=r"not installed.\nRun: onnxopt doctor --install-cuda"):
        find_toolkit()
    with pytest.raises(OnnxoptError, match=r"install g\+\+"):
        find_cxx()


def test_find_toolkit_rejects_old_nvcc(machine):
    write_nvcc(machine / "path", "11.8.89")
    with pytest.raises(OnnxoptError, match=r"not nvcc 12\.8 or later"):
        find_toolkit()


def test_driver_functions_are_the_symbols_that_programs_link():
    names = set(list_driver_functions())
    assert {"cuInit", "cuMemAlloc_v2", "cuTensorMapEncodeTiled", "cuProfilerStart"} <= names
    assert "cuMemAlloc" not in names


FAKE_DRIVER = """
#include <cuda.h>
#include <string.h>
CUresult cuInit(unsigned flags) { return STATUS; }
CUresult cuGetErrorName(CUresult status, const char** name) { *name = NAME; return 0; }
CUresult cuDriverGetVersion(int* version) { *version = 12080; return 0; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = 7; return index != 0; }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  strcpy(name, "Test GPU");
  return 0;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1410000; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 108; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 6; break;
    default: return 1;
  }
  return device != 7;
}
"""


def install_fake_driver(directory, monkeypatch, status):
    library = directory / "fake.so"
    flags = ["-shared", "-fPIC", f"-DSTATUS={status}", f'-DNAME="{status}"']
    command = [find_cxx(), *flags, f"-I{find_toolkit().include}", "-xc", "-", "-o", library]
    run_tool(command, stdin=FAKE_DRIVER)
    monkeypatch.setattr(device, "load_driver", lambda: ctypes.CDLL(str(library)))


@pytest.mark.parametrize(
    ("status", "gpu"),
    [
        ("CUDA_SUCCESS", Gpu("Test GPU", "sm_86", 108, 1410, (12, 8))),
        ("CUDA_ERROR_NO_DEVICE", None),
    ],
)
def test_get_gpu_reports_driver_attributes(tmp_path, monkeypatch, status, gpu):
    install_fake_driver(tmp_path, monkeypatch, status)
    assert get_gpu() == gpu
    assert get_gpu(1) is None


def test_get_gpu_returns_none_without_driver(monkeypatch):
    monkeypatch.setattr(device, "load_driver", lambda: None)
    assert get_gpu() is None


NVIDIA_GPU, NVIDIA_BRIDGE, OTHER_GPU = (
    ("0x10de", "0x030200"),
    ("0x10de", "0x060400"),
    ("0x1002", "0x030000"),
)


@pytest.mark.parametrize(
    ("status", "pci_device", "expected_reason"),
    [
        (None, NVIDIA_GPU, "libcuda.so.1 does not load"),
        ("CUDA_ERROR_NO_DEVICE", NVIDIA_GPU, "NO_DEVICE.*CUDA_VISIBLE_DEVICES='5'"),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", OTHER_GPU, "cuInit returned .*DRIVER_MISMATCH"),
        ("CUDA_SUCCESS", NVIDIA_GPU, r"stops at CUDA 12\.8"),
        (None, OTHER_GPU, None),
        (None, NVIDIA_BRIDGE, None),
        ("CUDA_ERROR_NO_DEVICE", OTHER_GPU, None),
        ("CUDA_ERROR_STUB_LIBRARY", OTHER_GPU, None),
    ],
)
def test_auto_explains_unused_gpu(tmp_path, monkeypatch, status, pci_device, expected_reason):
    (tmp_path / "0000:01:00.0").mkdir()
    for name, value in zip(("vendor", "class"), pci_device, strict=True):
        (tmp_path / "0000:01:00.0" / name).write_text(f"{value}\n")
    monkeypatch.setattr(device, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    if status:
        install_fake_driver(tmp_path, monkeypatch, status)
    else:
        monkeypatch.setattr(device, "load_driver", lambda: None)

    with warnings.catch_warnings(action="error"):
        assert select_device("cpu" if expected_reason else "auto").kind == "CPU"
    if expected_reason:
        with pytest.warns(UnusedGpuWarning, match=expected_reason):
            assert select_device("auto").kind == "CPU"
        with pytest.raises(OnnxoptError, match=expected_reason):
            select_device("cuda")
        with pytest.raises(OnnxoptError, match=expected_reason):
            doctor._probe_gpu()


def test_auto_explains_unsupported_architecture(monkeypatch):
    monkeypatch.setattr(
        "onnxopt.runtime.devices.get_gpu", lambda index: Gpu("V100", "sm_70", 80, 1530, (13, 0))
    )
    with pytest.warns(UnusedGpuWarning, match="V100 is sm_70"):
        assert select_device("auto").kind == "CPU"
