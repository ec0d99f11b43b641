"""Add nvcc and PyCUDA to this Python environment, from PyPI. Needs no toolkit and no driver."""

import importlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ...support.cache import get_cache_root
from ...support.errors import OnnxoptError
from ..device import get_gpu
from .compiler import get_pycuda_version
from .driver_stub import get_driver_stub
from .toolkit import (
    find_cxx,
    find_first_error,
    find_toolkit,
    list_driver_functions,
)

# nvcc 13.0's headers conflict with glibc 2.42's. Any 13.x cubin loads on driver 580, by CUDA's
# minor version compatibility; only its PTX does not, and a plan has a cubin for its architecture.
NVCC_RELEASE = "13.2"
# By wheel, since an environment has one version of cuda-toolkit and PROVIDER_LIBRARIES pins it.
TOOLKIT = tuple(
    f"nvidia-{wheel}=={NVCC_RELEASE}.*"
    for wheel in ("cuda-crt", "cuda-runtime", "cuda-cccl", "cuda-profiler-api", "nvvm", "cuda-nvcc")
)
PYCUDA = "pycuda>=2026.1"
# These may pass PTX to the driver, so they stay at driver 580's release. TOOLKIT has cudart.
PROVIDER_LIBRARIES = (
    "cuda-toolkit[cublas,cufft,curand,nvrtc]==13.0.*",
    "nvidia-cudnn-cu13~=9.0",
)


def install_cuda_tools(report_step: Callable[[str], object] = lambda step: None) -> None:
    """Install whatever is missing, and call `report_step` as each step begins."""
    _require_build_tools()
    report_step(f"Installing nvcc {NVCC_RELEASE}")
    _pip_install(TOOLKIT)
    if not _can_import_pycuda():
        report_step("Building PyCUDA, which takes a minute or two")
        _install_pycuda()
        get_pycuda_version()
    gpu = get_gpu()
    if gpu and not gpu.is_emulated:
        report_step("Installing cuBLAS, cuDNN and the other libraries that onnxruntime needs")
        _pip_install(PROVIDER_LIBRARIES)


def get_pycuda_build_settings() -> tuple[list[str], dict[str, str]]:
    """The pip options and the environment that build PyCUDA against our toolkit and stub."""
    toolkit = find_toolkit()
    settings = {
        "CUDA_INC_DIR": [str(toolkit.include)],
        "CUDADRV_LIB_DIR": [str(get_driver_stub().parent)],  # for the linker only: no run path
        "CUDA_ENABLE_CURAND": False,
        "CXXFLAGS": ["-g0", "-O1", "-w"],  # builds faster, and nothing in it is hot for us
    }
    # PyCUDA's setup.py takes settings as Python statements on its command line.
    statements = "; ".join(f"{name} = {value!r}" for name, value in settings.items())
    option = f"--config-settings=--global-option={shlex.quote(f'--conf:{statements}')}"
    path = os.pathsep.join([str(toolkit.nvcc.parent), os.environ.get("PATH", os.defpath)])
    return [option], {**os.environ, "PATH": path}


def _require_build_tools() -> None:
    if sys.platform != "linux":
        raise OnnxoptError("onnxopt's CUDA kernels need Linux.\nUse --device cpu on this system.")
    find_cxx()
    if not (Path(sysconfig.get_path("include")) / "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise OnnxoptError(
            f"Building PyCUDA needs Python's headers.\nRun: sudo apt-get install {package}"
        )


def _can_import_pycuda() -> bool:
    try:
        get_pycuda_version()
    except OnnxoptError:
        return False
    return True


def _install_pycuda() -> None:
    options, environment = get_pycuda_build_settings()
    _pip_install([*options, PYCUDA], environment)
    if not _can_import_pycuda():
        # What was installed already, or came from pip's cache, was built for another toolkit.
        reinstall_options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
        _pip_install([*options, *reinstall_options, PYCUDA], environment)


def _pip_install(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    result = subprocess.run(
        [*_get_installer_command(), *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        log = get_cache_root() / "install.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(result.stdout, encoding="utf-8")
        raise OnnxoptError(
            f"Installing {arguments[-1]} failed: {find_first_error(result.stdout)}\n"
            f"The whole output is in {log}."
        )
    importlib.invalidate_caches()
    find_toolkit.cache_clear()
    list_driver_functions.cache_clear()


def _get_installer_command() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):  # its environments come without pip
        return [uv, "pip", "install", "--python", sys.executable]
    raise OnnxoptError(f"This environment has no pip.\nRun: {sys.executable} -m ensurepip")
