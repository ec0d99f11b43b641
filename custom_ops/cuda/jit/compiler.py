"""Compile CUDA source to cached fatbins, through PyCUDA."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ...support.cache import get_cache_root, get_or_build, hash_contents
from ...support.errors import OnnxoptError
from . import pycuda_worker
from .driver_stub import get_driver_stub
from .toolkit import (
    INSTALL_COMMAND,
    NVCC_VARIABLES,
    find_first_error,
    find_toolkit,
    run_tool,
)

INCLUDE_ROOT = Path(__file__).resolve().parents[2]
MIN_COMPUTE_CAPABILITY = 75

# The emulator reads the fatbin's PTX, so it must not be compressed.
FLAGS = ("-std=c++20", "-O3", "--compress-mode=none", "-Xptxas=-v")

LINEINFO_VARIABLE = "ONNXOPT_CUDA_LINEINFO"

_logger = logging.getLogger(__name__)
_SOURCE = "kernel.cu"
_FATBIN = "kernel.fatbin"
_LOG = "compiler.log"
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class CompileError(OnnxoptError):
    """nvcc rejected a source. The message has its first error, and `log` its full output."""

    def __init__(self, arch: str, log: str) -> None:
        super().__init__(
            f"nvcc could not compile a kernel for {arch}: {find_first_error(log)}\n"
            "Run `onnxopt doctor`; if it finds nothing wrong, report this as a bug."
        )
        self.log = log
        self.add_note(log)  # shown in tracebacks only


def parse_arch(arch: str) -> int:
    """Returns 90 for "sm_90". Raises if onnxopt's kernels do not support `arch`."""
    match = re.fullmatch(r"sm_([1-9][0-9]{1,2})", arch)
    if not match or int(match[1]) < MIN_COMPUTE_CAPABILITY:
        raise OnnxoptError(
            f"{arch!r} is not a supported GPU architecture.\n"
            f"Name sm_{MIN_COMPUTE_CAPABILITY} or a later one, such as sm_86 or sm_90."
        )
    return int(match[1])


def compile_fatbin(source: str, arch: str, flags: Sequence[str] = ()) -> Path:
    """A fatbin with SASS and PTX. Includes are relative to the custom_ops directory."""
    compute_capability = parse_arch(arch)
    # wgmma and setmaxnreg need the suffix.
    target = "90a" if compute_capability == 90 else str(compute_capability)
    options = [*FLAGS, *flags, *["-lineinfo"] * (os.environ.get(LINEINFO_VARIABLE) == "1")]
    key = hash_contents(
        find_toolkit().version,
        json.dumps([target, options, [os.environ.get(name) for name in NVCC_VARIABLES]]),
        source,
        *read_project_headers(source).values(),
    )

    def build(directory: Path) -> None:
        _require_nvcc_support(arch)
        directory.mkdir()
        (directory / _SOURCE).write_text(source, encoding="utf-8")
        _logger.info("Compiling %s for %s", get_cache_root() / "fatbin" / key / _SOURCE, arch)
        arguments = {
            "source": source,
            "nvcc": str(find_toolkit().nvcc),
            "options": options,
            "include_dirs": [str(INCLUDE_ROOT)],
            "arch": f"compute_{target}",
            "code": f"sm_{target},compute_{target}",
            "target": "fatbin",
            "no_extern_c": True,
            "cache_dir": False,
        }
        result = _run_worker({"arguments": arguments, "output": str(directory / _FATBIN)})
        if result.returncode:
            raise CompileError(arch, result.stdout)
        (directory / _LOG).write_text(result.stdout, encoding="utf-8")

    return get_or_build("fatbin", key, build) / _FATBIN


def compile_all(
    sources: Iterable[str], arch: str, progress: Callable[[int, int], object] | None = None
) -> list[Path]:
    """Compile on every core, and return the fatbins in the sources' order.

    `progress(done, total)` is called in the caller's thread, counting distinct sources.
    """
    parse_arch(arch)
    ordered = list(sources)
    pool = ThreadPoolExecutor(_count_usable_cores())
    try:
        jobs = {text: pool.submit(compile_fatbin, text, arch) for text in dict.fromkeys(ordered)}
        for completed_count, job in enumerate(as_completed(jobs.values()), start=1):
            job.result()
            if progress:
                progress(completed_count, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return [jobs[source].result() for source in ordered]


def read_compiler_log(fatbin: Path) -> str:
    """The output of nvcc and `ptxas -v` for a fatbin: registers, spills, warnings."""
    return fatbin.with_name(_LOG).read_text(encoding="utf-8")


def read_project_headers(source: str) -> dict[Path, str]:
    """The text of each of onnxopt's headers that `source` includes, directly or not."""
    headers: dict[Path, str] = {}
    pending = [(INCLUDE_ROOT, source)]
    while pending:
        directory, text = pending.pop()
        for name in _INCLUDE.findall(text):
            candidates = (root / name for root in (directory, INCLUDE_ROOT))
            header = next((path.resolve() for path in candidates if path.is_file()), None)
            if header and header not in headers:
                headers[header] = header.read_text(encoding="utf-8")
                pending.append((header.parent, headers[header]))
    return headers


def get_pycuda_version() -> str:
    """PyCUDA's version, once it has really been imported, as a compile would."""
    result = _run_worker({})
    if result.returncode:
        raise _make_pycuda_error(result.stdout)
    return result.stdout.split()[-1]


def _run_worker(job: dict[str, object]) -> subprocess.CompletedProcess[str]:
    request = json.dumps({**job, "stub": str(get_driver_stub())})
    # PyCUDA leaves its temporary directory behind when a compilation fails.
    with tempfile.TemporaryDirectory(prefix="onnxopt-nvcc-") as temp_directory:
        result = subprocess.run(
            [sys.executable, "-P", pycuda_worker.__file__],
            input=request,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # nvcc crashes if a sanitizer that is meant for this process is preloaded into it.
            env={**os.environ, "TMPDIR": temp_directory, "PYTHONUTF8": "1", "LD_PRELOAD": ""},
            encoding="utf-8",
            errors="replace",
        )
    if result.returncode == pycuda_worker.PYCUDA_UNUSABLE:
        raise _make_pycuda_error(result.stdout)
    return result


def _make_pycuda_error(log: str) -> OnnxoptError:
    return OnnxoptError(
        f"PyCUDA cannot be imported: {find_first_error(log)}.\nRun: {INSTALL_COMMAND}"
    )


def _require_nvcc_support(arch: str) -> None:
    toolkit = find_toolkit()
    listed = re.findall(r"\bsm_(\d+)\b", run_tool([toolkit.nvcc, "--list-gpu-code"]))
    supported = [
        f"sm_{compute_capability}"
        for compute_capability in sorted(map(int, listed))
        if compute_capability >= MIN_COMPUTE_CAPABILITY
    ]
    if arch not in supported:
        raise OnnxoptError(
            f"nvcc {toolkit.version} cannot compile for {arch}.\n"
            f"Name one of {', '.join(supported)}."
        )


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
