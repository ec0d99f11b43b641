"""The device that a benchmark runs on, and the highest rates that it can reach."""

import os
import platform
import re
import sys
import timeit
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.cuda.gpu_spec import TURING_FMA_RATE, get_default_gpu_spec, get_gpu_spec
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import measure_cpu_peak_gflops
from onnxopt.runtime.devices import Device

# Over float32's rate. 16-bit floats and fp8 are computed in float32; integers fill more lanes.
CPU_RELATIVE_RATES = {
    "float": 1,
    "float16": 1,
    "bfloat16": 1,
    "fp8": 1,
    "int16": 2,
    "int8": 4,
    "uint8": 4,
}
STREAMED_BYTES = 2**28


@dataclass(frozen=True)
class Hardware:
    name: str
    peak_tflops: dict[str, float]  # by onnxruntime's name for the operands' type, or their format

    def get_min_time_ms(self, flops: Mapping[str, int]) -> float | None:
        """The time for `flops` at the peak rates; None where a peak is unknown."""
        if not flops or not flops.keys() <= self.peak_tflops.keys():
            return None
        return sum(count / self.peak_tflops[name] for name, count in flops.items()) / 1e9


def describe_cpu(threads: int | None) -> Hardware:
    """With no `threads`, onnxruntime starts one on each physical core."""
    available = count_physical_cores()
    threads = threads or available
    per_core = max(measure_cpu_peak_gflops() for _ in range(3)) / 1e3  # noise only ever lowers it
    peak = per_core * min(threads, available)  # the threads of one core share its arithmetic
    name = f"{get_cpu_name()}, {threads} thread{'s' if threads > 1 else ''}"
    return Hardware(name, {operands: peak * rate for operands, rate in CPU_RELATIVE_RATES.items()})


def describe_gpu(gpu: Gpu) -> Hardware:
    spec = get_default_gpu_spec(gpu.arch)
    if spec.peak_flops is None:
        return Hardware(gpu.name, {})
    peak = spec.peak_flops * gpu.sm_count * gpu.clock_mhz / 1e6
    if "GeForce" in gpu.name:
        peak /= 2  # these accumulate in float32 at half the rate
    rates = {"float16": peak, "bfloat16": peak, "float": peak / 2}  # as TF32
    if spec.is_turing:
        fma_peak = 2 * TURING_FMA_RATE * gpu.sm_count * gpu.clock_mhz / 1e6
        rates |= {"bfloat16": fma_peak, "float": fma_peak}
    return Hardware(gpu.name, rates | {"fp8": peak * 2 if spec.has_fp8 else peak})


def get_gpu_bandwidth(gpu: Gpu) -> float:
    """In GB/s, approximately, for the architecture's most common GPU."""
    return get_gpu_spec(gpu.arch).memory_bandwidth * gpu.clock_mhz / 1e3


@cache
def measure_cpu_bandwidth(threads: int | None) -> float:
    """In GB/s, for `threads` that read more memory than most caches hold."""
    threads = min(threads or count_physical_cores(), count_physical_cores())
    parts = np.array_split(np.ones(STREAMED_BYTES // 4, np.float32), threads)
    with ThreadPoolExecutor(threads) as pool:
        seconds = timeit.repeat(lambda: list(pool.map(np.max, parts)), repeat=3, number=1)
    return STREAMED_BYTES / min(seconds) / 1e9


def count_physical_cores() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    usable = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(siblings.format(cpu)).read_text() for cpu in usable})
    except OSError:
        return len(usable)


def get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1].strip() if match else platform.machine()


def get_timing_hardware(device: Device, threads: int | None) -> Hardware:
    require_timeable(device, threads)
    return describe_gpu(device.gpu) if device.gpu else describe_cpu(threads)


def require_timeable(device: Device, threads: int | None) -> None:
    if device.kind == "emulator":
        raise OnnxoptError(
            "The emulator says nothing about speed, so nothing is timed on it.\n"
            "Run this on a real GPU, or with --device cpu."
        )
    if threads is not None and threads < 1:
        raise OnnxoptError(f"threads={threads} is invalid. Give 1 or more.")
