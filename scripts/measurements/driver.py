"""The CUDA driver calls that launch a compiled GEMM kernel outside onnxruntime."""

import ctypes
import statistics
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxopt.custom_ops.cuda.planning.constants import BLOCK_K_BYTES
from onnxopt.custom_ops.cuda.planning.launch_plan import Kernel
from onnxopt.custom_ops.support.errors import OnnxoptError

# Values of the driver's enumerations.
_MAX_DYNAMIC_SHARED_BYTES, _PREFERRED_SHARED_CARVEOUT = 8, 9
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAP_UINT16, _SWIZZLE_128B, _L2_PROMOTION_256B = 1, 3, 3
_CAPTURE_RELAXED = 2

_REPLAY_COUNT = 3


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Driver:
    """The primary context of GPU 0, and one stream. Resources live until the process exits."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._modules: dict[Path, c_void_p] = {}
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self._create("cuDevicePrimaryCtxRetain", 0))
        self._stream = self._create("cuStreamCreate", 0)
        self._events = [self._create("cuEventCreate", 0) for _ in range(2)]

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise OnnxoptError(f"{name} failed with CUDA error {status}.")

    def upload(self, array: NDArray[Any], byte_count: int) -> int:
        """The address of a new buffer of at least `byte_count` bytes that repeats `array`."""
        starts = range(0, byte_count, array.nbytes)
        address = self._create("cuMemAlloc_v2", c_size_t(len(starts) * array.nbytes)).value
        assert address
        source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        for start in starts:
            self.call("cuMemcpyHtoD_v2", c_uint64(address + start), source, size)
        return address

    def fill_bytes(self, address: int, value: int, byte_count: int) -> None:
        self.call("cuMemsetD8Async", c_uint64(address), value, c_size_t(byte_count), self._stream)

    def download(self, address: int, shape: tuple[int, ...]) -> NDArray[np.float16]:
        array = np.empty(shape, np.float16)
        destination, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuStreamSynchronize", self._stream)
        self.call("cuMemcpyDtoH_v2", destination, c_uint64(address), size)
        return array

    def load_function(self, fatbin: Path, kernel: Kernel) -> c_void_p:
        """Configures it as launcher/program.cpp does."""
        if fatbin not in self._modules:
            self._modules[fatbin] = self._create("cuModuleLoadData", fatbin.read_bytes())
        module = self._modules[fatbin]
        function = self._create("cuModuleGetFunction", module, kernel.symbol.encode())
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        if not kernel.is_persistent:
            self.call("cuFuncSetAttribute", function, _PREFERRED_SHARED_CARVEOUT, 100)
        return function

    def encode_tensor_map(
        self, destination: int, address: int, row_count: int, column_count: int, box_rows: int
    ) -> None:
        """For a dense float16 matrix, as in launcher/device.cpp."""
        self.call(
            "cuTensorMapEncodeTiled",
            c_void_p(destination),
            _MAP_UINT16,
            2,
            c_void_p(address),
            (c_uint64 * 2)(column_count, row_count),
            (c_uint64 * 1)(column_count * 2),
            (c_uint * 2)(BLOCK_K_BYTES // 2, box_rows),
            (c_uint * 2)(1, 1),
            *(0, _SWIZZLE_128B, _L2_PROMOTION_256B, 0),
        )

    def make_launcher(
        self, function: c_void_p, kernel: Kernel, cluster_count: int, uses_pdl: bool
    ) -> Callable[[int], None]:
        """Returns a function that launches the kernel with the argument struct at an address."""
        attributes = [LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))] * uses_pdl
        if kernel.cluster_size > 1:
            attributes.append(LaunchAttribute(_CLUSTER_DIMENSION, (kernel.cluster_size, 1, 1)))
        config = LaunchConfig(
            (cluster_count * kernel.cluster_size, 1, 1),
            (kernel.threads, 1, 1),
            kernel.shared_bytes,
            self._stream,
            (LaunchAttribute * 2)(*attributes),
            len(attributes),
        )
        return lambda arguments: self.call(
            "cuLaunchKernelEx", byref(config), function, byref(c_void_p(arguments)), None
        )

    def time_graph(
        self, enqueue: Callable[[], object], before_replay: Callable[[], object] | None
    ) -> float | None:
        """Capture what `enqueue` launches and replay it.

        With `before_replay`, which is not timed, returns a median time in microseconds.
        """
        self.call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        enqueue()
        graph = c_void_p()
        self.call("cuStreamEndCapture", self._stream, byref(graph))
        executable = self._create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.call("cuGraphLaunch", executable, self._stream)
        times: list[float] = []
        while before_replay and len(times) < _REPLAY_COUNT:
            before_replay()
            times.append(self._time_replay(executable))
        self.call("cuGraphExecDestroy", executable)
        self.call("cuGraphDestroy", graph)
        return statistics.median(times) if times else None

    def _time_replay(self, executable: c_void_p) -> float:
        start, end = self._events
        self.call("cuEventRecord", start, self._stream)
        self.call("cuGraphLaunch", executable, self._stream)
        self.call("cuEventRecord", end, self._stream)
        self.call("cuEventSynchronize", end)
        milliseconds = c_float()
        self.call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value * 1e3

    def _create(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle
