"""Finds the native op library and calls the helpers that it exports besides its ops."""

import ctypes
import os
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from .errors import OnnxoptError


@cache
def get_library_path() -> Path:
    """ONNXOPT_LIBRARY names another build of it, such as one with sanitizers."""
    if configured := os.environ.get("ONNXOPT_LIBRARY"):
        return Path(configured).absolute()
    # Not relative to this file: an editable install keeps the sources elsewhere.
    path = Path(str(distribution("onnxopt").locate_file("onnxopt/custom_ops/libonnxopt.so")))
    if not path.is_file():
        raise OnnxoptError(f"The op library {path} is missing. Reinstall onnxopt.")
    return path


@cache
def load_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(get_library_path()))


def get_cpu_kernel_name() -> str:
    """The instruction set and register tile that a session made now would use: `avx2 6x16`."""
    describe = load_library().onnxopt_cpu_kernel_name
    describe.restype = ctypes.c_bool
    buffer = ctypes.create_string_buffer(512)
    is_supported = describe(buffer, ctypes.c_size_t(len(buffer)))
    if not is_supported:
        raise OnnxoptError(buffer.value.decode(errors="replace"))
    return buffer.value.decode()


@cache
def measure_cpu_peak_gflops() -> float:
    """One core's float32 multiply-add rate with its widest vectors, measured in about 20 ms."""
    measure = load_library().onnxopt_cpu_peak_gflops
    measure.restype = ctypes.c_double
    return float(measure())
