"""An emulated GPU: a PTX interpreter that replaces libcuda.so.1.

See docs/internals/emulator.md.
"""

import ctypes
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..support.errors import OnnxoptError

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
ARCH_VARIABLE = "ONNXOPT_EMULATED_ARCH"
MULTIPROCESSORS_VARIABLE = "ONNXOPT_EMULATED_MULTIPROCESSORS"
DEVICES_VARIABLE = "ONNXOPT_EMULATED_DEVICES"
LOG_VARIABLE = "ONNXOPT_EMULATOR_LOG"


def environment(arch: str = "sm_90") -> dict[str, str]:
    """Return the complete environment for a child process that uses an emulated GPU.

    The first call builds the emulator into the cache.
    """
    if arch not in ARCHITECTURES:
        raise OnnxoptError(f"Cannot emulate arch={arch!r}.\nUse one of {', '.join(ARCHITECTURES)}.")
    if sys.platform != "linux":
        raise OnnxoptError(
            f"The emulator needs Linux, not {sys.platform}.\nRun it in a Linux container."
        )
    from .build import build_libraries

    search_path = [*map(str, build_libraries()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        ARCH_VARIABLE: arch,
    }


def is_active() -> bool:
    """Whether this process's GPU is the emulator."""
    return bool(os.environ.get(ARCH_VARIABLE))


def living_objects() -> dict[str, int]:
    """Count, by type, the driver objects that this process has created and not yet freed."""
    driver = ctypes.CDLL("libcuda.so.1")
    object_types = "allocations", "modules", "streams", "events", "graphs"
    return {name: getattr(driver, f"onnxoptEmulatorCount{name.title()}")() for name in object_types}


def count_driver_calls(library: Path) -> dict[str, int]:
    """Count, by symbol name, the driver calls that `library` has made directly in this process."""
    counts: Counter[str] = Counter()

    def add_count(caller: bytes, name: bytes, count: int) -> None:
        if Path(os.fsdecode(caller)).resolve() == library.resolve():
            counts[name.decode()] += count

    callback_type = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint64)
    ctypes.CDLL("libcuda.so.1").onnxoptEmulatorVisitCallCounts(callback_type(add_count))
    return dict(counts)


@dataclass(frozen=True)
class Launch:
    """One kernel launch, as recorded in the log."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int  # dynamic
    dependent: bool  # has programmatic stream serialization or an incoming programmatic edge
    replayed: bool  # run by a CUDA graph
    cooperative: bool = False  # all its blocks are resident at once
    device: int = 0
    prefetched_bytes: int = 0  # of global memory, other than through tensor maps


def read_launches(log: Path) -> list[Launch]:
    """Read the launches, in order, from a file that ONNXOPT_EMULATOR_LOG named."""
    lines = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    return [
        Launch(**(record | {field: tuple(record[field]) for field in ("grid", "block", "cluster")}))
        for record in map(json.loads, lines)
    ]
