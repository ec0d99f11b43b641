"""A session's inputs and outputs at fixed addresses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike, NDArray

MemoryDevice = tuple[str, int]  # onnxruntime's device type and index

_HOST = ("cpu", 0)
_ALIGNMENT = 64  # bytes of a cache line


class Binding:
    """Each value stays where the session computes with it.

    The first run allocates the outputs, except those whose contents `initial_outputs` gives.
    """

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        feed: Mapping[str, NDArray[Any]],
        initial_outputs: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        devices = get_input_devices(session)  # it lacks the inputs that have a default
        all_devices = [*devices.values(), *get_output_devices(session).values()]
        default_device = next((device for device in all_devices if device != _HOST), _HOST)
        self._buffers: list[onnxruntime.OrtValue] = []  # a binding does not keep them alive
        self._inputs = {
            name: self._bind_copy(name, array, devices.get(name, default_device), is_input=True)
            for name, array in feed.items()
        }
        for name, device in get_output_devices(session).items():
            if initial_outputs and name in initial_outputs:
                self._bind_copy(name, initial_outputs[name], device, is_input=False)
            else:
                self._binding.bind_output(name, *device)
        self._binding.synchronize_inputs()

    def update(self, feed: Mapping[str, NDArray[Any]]) -> None:
        """The arrays must have the first feed's shapes and types."""
        for name, array in feed.items():
            if array.size:
                self._inputs[name].update_inplace(_view_as_bits(array))
        self._binding.synchronize_inputs()

    def run(self, options: onnxruntime.RunOptions | None = None) -> None:
        self._session.run_with_iobinding(self._binding, options)

    def get_outputs(self, indices: Iterable[int]) -> list[NDArray[Any]]:
        """Returns copies, which later runs do not modify."""
        values = self._binding.get_outputs()
        return [_to_numpy(values[index]) for index in indices]

    def _bind_copy(
        self, name: str, array: NDArray[Any], device: MemoryDevice, *, is_input: bool
    ) -> onnxruntime.OrtValue:
        binding = self._binding
        # On the host a value would share the caller's memory.
        value = onnxruntime.OrtValue.ortvalue_from_numpy(_view_as_bits(array).copy(), *device)
        self._buffers.append(value)
        if array.dtype == ml_dtypes.bfloat16:
            bind = binding.bind_input if is_input else binding.bind_output
            bind(name, *device, onnx.TensorProto.BFLOAT16, array.shape, value.data_ptr())
        else:
            (binding.bind_ortvalue_input if is_input else binding.bind_ortvalue_output)(name, value)
        return value


class Buffer:
    """A zero-initialized vector at a fixed address, of which any part can be bound as a tensor."""

    def __init__(self, count: int, dtype: np.dtype[Any], device: MemoryDevice) -> None:
        self._device, self._onnx_type = device, onnx.helper.np_dtype_to_tensor_dtype(dtype)
        byte_count = max(count, 1) * dtype.itemsize
        storage = np.zeros(byte_count + _ALIGNMENT, np.uint8)
        storage = storage[-storage.ctypes.data % _ALIGNMENT :][:byte_count]
        self._array = storage.view(dtype)  # for a GPU, a staging copy
        self._host_value = self._value = onnxruntime.OrtValue.ortvalue_from_numpy(storage)
        if device != _HOST:
            self._value = onnxruntime.OrtValue.ortvalue_from_numpy(storage, *device)
        self._address = self._value.data_ptr()

    def bind(
        self, bind_tensor: Callable[..., None], name: str, shape: Sequence[int], offset: int = 0
    ) -> None:
        """`bind_tensor` is an IOBinding's `bind_input` or `bind_output`. `offset` is an index."""
        address = self._address + offset * self._array.itemsize
        bind_tensor(name, *self._device, self._onnx_type, shape, address)

    def write(self, values: ArrayLike, count: int | None = None) -> None:
        """Sets the first `count` elements, or all."""
        self._array[:count] = values
        if self._value is not self._host_value:
            self._value.update_inplace(self._array.view(np.uint8))

    def read(self) -> NDArray[Any]:
        """Returns an array that the next write, run or read may modify."""
        if self._value is not self._host_value:
            self._host_value.update_inplace(self._value)
        return self._array


def read_elements(
    session: onnxruntime.InferenceSession,
    name: str,
    value: onnxruntime.OrtValue,
    device: MemoryDevice,
    indices: range,
) -> NDArray[Any]:
    """Copies consecutive elements of output `name`. Only a binding can make a view of a value."""
    binding, onnx_type = session.io_binding(), value.element_type()
    offset = indices.start * onnx.helper.tensor_dtype_to_np_dtype(onnx_type).itemsize
    binding.bind_output(name, *device, onnx_type, [len(indices)], value.data_ptr() + offset)
    return _to_numpy(binding.get_outputs()[0])


def get_host_inputs(session: onnxruntime.InferenceSession) -> set[str]:
    """The inputs that are read on the CPU, such as sizes."""
    return {name for name, device in get_input_devices(session).items() if device == _HOST}


def get_input_devices(session: onnxruntime.InferenceSession) -> dict[str, MemoryDevice]:
    return _get_devices(session.get_inputs(), session.get_input_memory_infos())


def get_output_devices(session: onnxruntime.InferenceSession) -> dict[str, MemoryDevice]:
    return _get_devices(session.get_outputs(), session.get_output_memory_infos())


def _get_devices(
    values: Iterable[onnxruntime.NodeArg], memories: Iterable[onnxruntime.OrtMemoryInfo]
) -> dict[str, MemoryDevice]:
    """Not from the provider options: the CUDA plugin provider leaves `device_id` out of them."""
    return {
        value.name: ("cuda", memory.device_id) if memory.name == "Cuda" else _HOST
        for value, memory in zip(values, memories, strict=True)
    }


def _view_as_bits(array: NDArray[Any]) -> NDArray[Any]:
    """onnxruntime cannot exchange bfloat16 with NumPy."""
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def _to_numpy(value: onnxruntime.OrtValue) -> NDArray[Any]:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.array(value.numpy(), copy=value.device_name() == "cpu" or None)
    bits = np.empty(value.shape(), np.uint16)
    host = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, value.element_type())
    host.update_inplace(value)
    return np.asarray(bits.view(ml_dtypes.bfloat16))
