"""A model's start-up time and memory, measured in a process of its own."""

import ctypes
import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxopt.custom_ops.cuda.device import load_driver
from onnxopt.custom_ops.support.errors import OnnxoptError

# Loads a model, and returns a function that runs it.
ModelLoader = Callable[[], Callable[[], object]]

RUN_COUNT = 3  # onnxruntime plans its buffers in the first, and allocates that plan in the second


@dataclass(frozen=True)
class Footprint:
    """Memory is above that of the process once it has imported the runtime."""

    load_ms: float
    first_run_ms: float
    loaded_mib: float
    after_runs_mib: float
    peak_mib: float
    gpu_mib: float | None  # after the runs; what other processes allocate meanwhile counts too


def measure_footprint(load: ModelLoader, *, on_gpu: bool = False) -> Footprint | None:
    """`load` must be picklable. Returns None except on Linux, where the figures come from /proc."""
    if sys.platform != "linux":
        return None
    # Not multiprocessing, which would run the caller's script again.
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as temp_directory:
        job = Path(temp_directory) / "job"
        job.write_bytes(pickle.dumps((load, on_gpu)))
        code = f"from {__name__} import run_worker; run_worker()"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-c", code, str(job)]
        result = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if result.returncode:
            last_line = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise OnnxoptError(f"Measuring memory failed: {last_line}\nLeave it out with --brief.")
        footprint: Footprint = pickle.loads(job.read_bytes())
        return footprint


def run_worker() -> None:
    job = Path(sys.argv[1])
    job.write_bytes(pickle.dumps(_measure_in_process(*pickle.loads(job.read_bytes()))))


def _measure_in_process(load: ModelLoader, on_gpu: bool) -> Footprint:
    gpu_before = _get_gpu_mib() if on_gpu else 0
    before = _get_resident_mib()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
    start = time.perf_counter()
    run = load()
    load_seconds = time.perf_counter() - start
    loaded = _get_resident_mib()
    start = time.perf_counter()
    run()
    first_seconds = time.perf_counter() - start
    for _ in range(RUN_COUNT - 1):
        run()
    return Footprint(
        load_ms=load_seconds * 1e3,
        first_run_ms=first_seconds * 1e3,
        loaded_mib=loaded - before,
        after_runs_mib=_get_resident_mib() - before,
        peak_mib=_get_resident_mib("VmHWM") - before,
        gpu_mib=_get_gpu_mib() - gpu_before if on_gpu else None,
    )


def _get_resident_mib(field: str = "VmRSS") -> float:
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def _get_gpu_mib() -> float:
    """The memory in use on the first GPU, including this process's context."""
    driver, context = load_driver(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver is None
        or driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        raise OnnxoptError("Querying the GPU's memory use (cuMemGetInfo) failed.")
    return (total.value - free.value) / 2**20
