"""Evicts a GPU's L2 cache, so that a timed kernel reads its weights from device memory."""

import ctypes
import math
from functools import cached_property

import numpy as np
import onnx
import onnxruntime

from onnxopt.custom_ops.cuda.device import load_driver
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.runtime.probing import count_weight_bytes

_L2_CACHE_SIZE = 38  # a CUdevice_attribute
_BUFFER_TO_CACHE_RATIO = 2  # replacement is not strictly LRU
_RESIDENT_FRACTION = 0.5  # activations take the rest of the cache


class L2Flush:
    """A call flushes L2, unless the weights of `model` stay in it from one run to the next."""

    def __init__(self, model: onnx.ModelProto) -> None:
        device, cache_bytes = ctypes.c_int(), ctypes.c_int()
        self._driver = load_driver()
        self._call_driver("cuDeviceGet", ctypes.byref(device), 0)
        self._call_driver("cuDeviceGetAttribute", ctypes.byref(cache_bytes), _L2_CACHE_SIZE, device)
        self._buffer_bytes = _BUFFER_TO_CACHE_RATIO * cache_bytes.value
        max_resident_bytes = math.floor(_RESIDENT_FRACTION * cache_bytes.value)
        self.is_enabled = count_weight_bytes(model) > max_resident_bytes

    def __call__(self) -> None:
        if self.is_enabled:
            address = ctypes.c_uint64(self._buffer.data_ptr())
            self._call_driver("cuMemsetD8_v2", address, 0, ctypes.c_size_t(self._buffer_bytes))
            self._call_driver("cuCtxSynchronize")

    @cached_property
    def _buffer(self) -> onnxruntime.OrtValue:
        """Allocated on first use, when a session has loaded onnxruntime's CUDA provider."""
        zeros = np.zeros(self._buffer_bytes, np.uint8)
        return onnxruntime.OrtValue.ortvalue_from_numpy(zeros, "cuda", 0)

    def _call_driver(self, function: str, *arguments: object) -> None:
        assert self._driver
        if status := self._driver[function](*arguments):
            raise OnnxoptError(
                f"{function} failed with CUDA error {status} during tuning.\nRun `onnxopt doctor`."
            )
