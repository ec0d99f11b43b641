"""`onnxopt doctor`: what is installed, what is missing, and the command that fixes it."""

import importlib
import importlib.metadata
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from onnxopt.custom_ops.cuda.device import Gpu, explain_unavailable_gpu, get_gpu, load_driver
from onnxopt.custom_ops.cuda.jit.compiler import get_pycuda_version
from onnxopt.custom_ops.cuda.jit.toolkit import INSTALL_COMMAND, find_cxx, run_tool, verify_toolkit
from onnxopt.custom_ops.support.cache import get_cache_root
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_library_path, load_library
from onnxopt.runtime.devices import require_supported

ONNXRUNTIME_WHEELS = ("onnxruntime", "onnxruntime-gpu")


class Status(StrEnum):
    OK = auto()
    MISSING = auto()  # only CUDA needs it, and this machine has no GPU
    PROBLEM = auto()


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str
    cure: str = ""


def diagnose(model: Path | None = None) -> list[Finding]:
    """Exercises each component. A broken one is a finding, never an exception."""
    gpu = get_gpu()
    cuda_failure_status = Status.PROBLEM if gpu or explain_unavailable_gpu() else Status.MISSING
    findings = [
        _run_probe("op library", _probe_op_library),
        _run_probe("onnxruntime", _probe_onnxruntime),
        _run_probe("cache", _probe_cache),
        _run_probe("C++ compiler", _probe_cxx, cuda_failure_status),
        _run_probe("nvcc", _probe_nvcc, cuda_failure_status),
        _run_probe("PyCUDA", get_pycuda_version, cuda_failure_status),
        _run_probe("GPU", _probe_gpu, cuda_failure_status),
    ]
    if gpu:
        findings.append(_run_probe("CUDA provider", _probe_cuda_provider))
    if model:
        findings.append(_run_probe("model", lambda: _probe_model(model, gpu)))
    return findings


def is_healthy(findings: Sequence[Finding]) -> bool:
    """Whether onnxopt can use all the devices that this machine has."""
    return all(finding.status is not Status.PROBLEM for finding in findings)


def _run_probe(subject: str, probe: Callable[[], str], failure: Status = Status.PROBLEM) -> Finding:
    try:
        return Finding(subject, Status.OK, probe())
    except OnnxoptError as error:
        cause, _, hint = str(error).partition("\n")
        return Finding(subject, failure, cause, hint)
    except (ImportError, OSError) as error:
        return Finding(subject, failure, str(error))


def _probe_op_library() -> str:
    try:
        load_library()
    except OSError as error:
        raise OnnxoptError(f"It does not load: {error}\nReinstall onnxopt.") from error
    return str(get_library_path())


def _probe_onnxruntime() -> str:
    wheel, min_version = _get_required_onnxruntime()
    reinstall = f"Run: pip uninstall -y {' '.join(ONNXRUNTIME_WHEELS)} && pip install {wheel}"
    installed = [
        distribution
        for name in ONNXRUNTIME_WHEELS
        for distribution in importlib.metadata.distributions(name=name)
    ]
    installations = {
        (distribution.name, str(distribution.locate_file(""))) for distribution in installed
    }
    if len({directory for _, directory in installations}) < len(installations):
        raise OnnxoptError(
            f"Both {' and '.join(ONNXRUNTIME_WHEELS)} are installed, over each other.\n{reinstall}"
        )
    try:
        onnxruntime = importlib.import_module("onnxruntime")
        version, providers = onnxruntime.__version__, onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:
        raise OnnxoptError(f"It cannot be imported: {error}\n{reinstall}") from error
    if _parse_version(version) < _parse_version(min_version):
        raise OnnxoptError(f"{version} is older than {min_version}.\n{reinstall}")
    return f"{version}, {'with' if 'CUDAExecutionProvider' in providers else 'without'} CUDA"


def _get_required_onnxruntime() -> tuple[str, str]:
    """The wheel that suits this platform, and the oldest release that onnxopt declares."""
    requirements = " ".join(importlib.metadata.requires("onnxopt") or ())
    has_gpu_wheel = (sys.platform, platform.machine()) == ("linux", "x86_64")
    wheel = "onnxruntime-gpu" if has_gpu_wheel else "onnxruntime"
    return wheel, re.findall(rf"{wheel}>=([\d.]+)", requirements)[0]


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _probe_cache() -> str:
    root = get_cache_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise OnnxoptError(
            f"{root} cannot be written: {error.strerror}.\n"
            "Set ONNXOPT_CACHE_DIR to a writable directory."
        ) from error
    return str(root)


def _probe_cxx() -> str:
    return run_tool([find_cxx(), "--version"]).splitlines()[0]


def _probe_nvcc() -> str:
    toolkit = verify_toolkit()
    return f"{toolkit.version}, {toolkit.nvcc}, compiles a test kernel"


def _probe_gpu() -> str:
    gpu = get_gpu()
    if not gpu:
        cause = explain_unavailable_gpu() or (
            "The driver finds no GPU." if load_driver() else "No NVIDIA driver."
        )
        raise OnnxoptError(f"{cause}\nTo check kernels without one: onnxopt emulate -- COMMAND")
    require_supported(gpu)
    driver = "CUDA {}.{}".format(*gpu.driver_version)
    return f"{gpu.name}, {gpu.arch}, {gpu.sm_count} SMs, driver for {driver}"


def _probe_model(path: Path, gpu: Gpu | None) -> str:
    """Whether the library alone would run it here, as under `register_custom_ops_library`."""
    from onnxopt.custom_ops.cuda.planning.kernel_cache import list_missing_plans
    from onnxopt.io.models import load_model
    from onnxopt.rewrites.ir.protos import list_kernel_specs

    specs = list_kernel_specs(load_model(path, external_data=False))
    if not gpu:
        return f"{len(specs)} fused nodes"
    if missing := list_missing_plans(specs, gpu):
        raise OnnxoptError(
            f"The cache has no current {gpu.arch} kernel {missing[0]}.\n"
            "Call onnxopt.library_path(model) or onnxopt.session(model), which compile it."
        )
    return f"{len(specs)} fused nodes, with kernels for {gpu.arch}"


def _probe_cuda_provider() -> str:
    try:
        # Imported here, so that the other findings survive a broken onnx or onnxruntime.
        from onnx import parser

        from onnxopt.runtime.sessions import session

        model = parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 20]> g (float x) => (float y) { y = Relu(x) }'
        )
        session(model, device="cuda")
    except (ImportError, AttributeError, OnnxoptError) as error:
        raise OnnxoptError(f"{str(error).splitlines()[0]}\nRun: {INSTALL_COMMAND}") from error
    return "loads, with the op library"
