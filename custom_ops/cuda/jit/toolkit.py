"""Find nvcc, the CUDA headers and the host's C++ compiler."""

import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...support.cache import get_cache_root, hash_contents, write_atomically
from ...support.errors import OnnxoptError

INSTALL_COMMAND = "onnxopt doctor --install-cuda"
INSTALL_CXX_COMMAND = "sudo apt-get install g++"
MIN_NVCC_VERSION = (12, 8)  # the first with --compress-mode
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")

_TEST_KERNEL = """
#include <cuda_fp16.h>
extern "C" __global__ void test_kernel(__half* values) { values[threadIdx.x] = 1.0f; }
"""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    include: Path
    version: str  # such as "13.0.88"

    def find_tool(self, name: str) -> Path:
        """Another of the toolkit's programs, such as cuobjdump."""
        directories = [self.nvcc.parent, *_list_program_directories()]
        path = shutil.which(name, path=os.pathsep.join(map(str, directories)))
        if not path:
            raise OnnxoptError(f"{name} is not installed.\nRun: pip install nvidia-cuda-{name}")
        return Path(path)


def list_pypi_cuda_directories() -> list[Path]:
    """The directories, each with bin, include and lib, that NVIDIA's wheels install into."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    return [Path(root) / "cu13" for root in roots or () if (Path(root) / "cu13").is_dir()]


@functools.cache
def find_toolkit() -> Toolkit:
    """The first toolkit that compiles a test kernel: those from PyPI, then those on PATH.

    If none does, the first one, whose kernels may already be in the cache.
    """
    candidates = _list_nvcc_candidates()
    if not candidates:
        raise OnnxoptError(f"nvcc, the CUDA compiler, is not installed.\nRun: {INSTALL_COMMAND}")
    if len(candidates) > 1:
        for nvcc in candidates:
            with suppress(OnnxoptError):
                if not _get_cached_compile_error(nvcc):
                    return _inspect_toolkit(nvcc)
    return _inspect_toolkit(candidates[0])


def verify_toolkit() -> Toolkit:
    """As `find_toolkit`, but ignores cached test results, and raises if no nvcc compiles."""
    find_toolkit.cache_clear()
    errors = {nvcc: _compile_test_kernel(nvcc) for nvcc in _list_nvcc_candidates()}
    toolkit = find_toolkit()
    if error := errors[toolkit.nvcc]:
        raise OnnxoptError(
            f"nvcc {toolkit.version} ({toolkit.nvcc}) cannot compile a test kernel: {error}\n"
            f"Run: {INSTALL_COMMAND}, or set NVCC_CCBIN to a g++ that this nvcc supports"
        )
    return toolkit


def find_cxx() -> Path:
    """The host compiler, which nvcc, PyCUDA's build and the emulator's all need."""
    path = shutil.which("g++")
    if not path:
        raise OnnxoptError(f"g++, the C++ compiler, is not installed.\nRun: {INSTALL_CXX_COMMAND}")
    return Path(path)


@functools.cache
def list_driver_functions() -> tuple[str, ...]:
    """The symbols that a program built with this toolkit may ask of libcuda.so.1, sorted."""
    headers = """
        #include <cuda.h>
        #if __has_include(<cudaProfiler.h>)
        #include <cudaProfiler.h>
        #endif
    """
    # Macros rename many functions (cuMemAlloc to cuMemAlloc_v2), so read them expanded.
    command = [str(find_cxx()), "-E", "-P", "-xc", f"-I{find_toolkit().include}", "-"]
    declarations = run_tool(command, stdin=headers)
    return tuple(sorted(set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", declarations))))


def run_tool(command: Sequence[str | Path], stdin: str = "") -> str:
    """Run one of the toolchain's programs and return all that it printed."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise OnnxoptError(f"{name} does not start: {error}.\nRun: onnxopt doctor") from error
    if result.returncode:
        cause = find_first_error(result.stderr + result.stdout)
        raise OnnxoptError(f"{name} failed: {cause}\nRun: onnxopt doctor")
    return result.stdout + result.stderr


def find_first_error(log: str) -> str:
    """The one line of a tool's output that best says what went wrong."""
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["no message"]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b", line, re.IGNORECASE)]
    return errors[0] if errors else lines[-1]


def _list_program_directories() -> list[Path]:
    return [
        *(root / "bin" for root in list_pypi_cuda_directories()),
        *map(Path, os.get_exec_path()),
    ]


def _list_nvcc_candidates() -> list[Path]:
    unique: dict[Path, Path] = {}
    for directory in _list_program_directories():
        if nvcc := shutil.which("nvcc", path=directory):
            unique.setdefault(Path(nvcc).resolve(), Path(nvcc))
    return list(unique.values())


def _inspect_toolkit(nvcc: Path) -> Toolkit:
    version = _get_nvcc_version(nvcc)
    return Toolkit(nvcc, _find_include_directory(nvcc), version)


def _get_cached_compile_error(nvcc: Path) -> str:
    try:
        return _get_test_result_path(nvcc).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return _compile_test_kernel(nvcc)


def _compile_test_kernel(nvcc: Path) -> str:
    """Return nvcc's first error, or "" on success, and cache that for later processes."""
    try:
        with tempfile.TemporaryDirectory(prefix="onnxopt-nvcc-") as temp_directory:
            (source := Path(temp_directory) / "test.cu").write_text(_TEST_KERNEL, encoding="ascii")
            result = subprocess.run(
                [nvcc, "-std=c++20", "-arch=sm_80", "-cubin", source, "-o", f"{source}bin"],
                env={**os.environ, "LD_PRELOAD": ""},  # a preloaded sanitizer crashes nvcc
                capture_output=True,
                text=True,
                errors="replace",
            )
    except OSError as start_error:
        return str(start_error)
    error = find_first_error(result.stderr + result.stdout) if result.returncode else ""
    with suppress(OSError):  # a read-only cache only costs the next process this test
        write_atomically(_get_test_result_path(nvcc), error.encode())
    return error


def _get_test_result_path(nvcc: Path) -> Path:
    """Keyed by nvcc, its headers, the host compiler and glibc, without starting a process."""
    files = (nvcc, nvcc.resolve().parent.parent / "include", shutil.which("g++"))
    statuses = {
        Path(file).resolve(): Path(file).stat() for file in files if file and Path(file).exists()
    }
    key = hash_contents(
        *(f"{path} {status.st_size} {status.st_mtime_ns}" for path, status in statuses.items()),
        *(os.environ.get(name, "") for name in NVCC_VARIABLES),
        *platform.libc_ver(),
    )
    return get_cache_root() / "nvcc-tests" / key


def _get_nvcc_version(nvcc: Path) -> str:
    match = re.search(r"\bV((\d+)\.(\d+)\.\d+)", run_tool([nvcc, "--version"]))
    if not match or (int(match[2]), int(match[3])) < MIN_NVCC_VERSION:
        min_version = ".".join(map(str, MIN_NVCC_VERSION))
        raise OnnxoptError(f"{nvcc} is not nvcc {min_version} or later.\nRun: {INSTALL_COMMAND}")
    return match[1]


def _find_include_directory(nvcc: Path) -> Path:
    sibling = nvcc.resolve().parent.parent / "include"
    if (sibling / "cuda.h").is_file():
        return sibling
    # A wrapper script, or a distribution's own layout: ask nvcc where it would look.
    steps = run_tool([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
    flags = shlex.split(" ".join(re.findall(r"^#\$ INCLUDES=(.*)", steps, re.MULTILINE)))
    for directory in [*(flag[2:] for flag in flags if flag.startswith("-I")), "/usr/include"]:
        if (Path(directory) / "cuda.h").is_file():
            return Path(directory).resolve()
    raise OnnxoptError(f"The toolkit of {nvcc} has no cuda.h.\nRun: {INSTALL_COMMAND}")
