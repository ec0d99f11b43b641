"""Keeps large weights out of protobuf messages, in a temporary file that onnxruntime can map.

A model whose weights are external data in a store is cheap to copy, change and open, and it is
valid for as long as something holds the store.
"""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxopt.custom_ops.support.errors import OnnxoptError

from . import protos

MIN_STORED_BYTES = 4096
MIN_STORED_INT64_BYTES = 2**20  # int64 may be sizes, which shape inference reads only in place
ALIGNMENT = 4096
CHUNK_BYTES = 2**22

# By file name. The names are random, so a model from elsewhere cannot point into a store.
_STORES: "weakref.WeakValueDictionary[str, WeightStore]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class FileRegion:
    """A byte range of a file."""

    file: Path
    offset: int
    length: int

    def iter_chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, CHUNK_BYTES):
                size = min(CHUNK_BYTES, self.length - start)
                if len(chunk := file.read(size)) < size:
                    raise OnnxoptError(f"{self.file} changed while it was read. Try again.")
                yield chunk

    def read(self) -> bytes:
        return b"".join(self.iter_chunks())


class WeightStore:
    def __init__(self) -> None:
        self.location = f"{secrets.token_hex(16)}.data"
        self.derived: dict[Hashable, TensorProto] = {}  # for callers that would store one again
        _STORES[self.location] = self

    @cached_property
    def file(self) -> Path:
        directory = Path(tempfile.mkdtemp(prefix="onnxopt-"))
        weakref.finalize(self, _remove_directory, directory, os.getpid())
        return directory / self.location

    def put(self, tensor: TensorProto, chunks: Iterable[Any]) -> None:
        """Make these bytes the tensor's data."""
        try:
            with self.file.open("ab") as file:
                file.write(bytes(-file.tell() % ALIGNMENT))
                offset = file.tell()
                length = sum(map(file.write, chunks))
        except OSError as error:
            raise OnnxoptError(
                f"Cannot keep weights in {tempfile.gettempdir()}: {error.strerror}.\n"
                "Set TMPDIR to a directory with space for a few copies of the model."
            ) from error
        set_external_location(tensor, self.location, offset, length)


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked child
        shutil.rmtree(directory, ignore_errors=True)


def belongs_in_store(tensor: TensorProto, length: int) -> bool:
    is_int64 = tensor.data_type == TensorProto.INT64
    return length >= (MIN_STORED_INT64_BYTES if is_int64 else MIN_STORED_BYTES)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def get_external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def set_external_location(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for field in "raw_data", "external_data":
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def set_data(tensor: TensorProto, data: bytes) -> None:
    for field in "data_location", "external_data":
        tensor.ClearField(field)
    tensor.raw_data = data


def get_store(model: onnx.ModelProto) -> WeightStore | None:
    """None if no weight of the model is in a store."""
    return next(filter(None, map(_get_tensor_store, protos.iter_weights(model))), None)


def _get_tensor_store(tensor: TensorProto) -> WeightStore | None:
    if not is_external(tensor):
        return None
    return _STORES.get(get_external_entries(tensor).get("location", ""))


def get_stored_region(tensor: TensorProto) -> FileRegion:
    if (store := _get_tensor_store(tensor)) is None:
        raise OnnxoptError(
            f"The data of tensor {tensor.name!r} was not loaded. Pass the model's path instead."
        )
    entries = get_external_entries(tensor)
    return FileRegion(store.file, int(entries["offset"]), int(entries["length"]))


def make_tensor(name: str, values: NDArray[Any], store: WeightStore | None) -> TensorProto:
    """A tensor whose data is in the store, if there is one and the data is large."""
    element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = TensorProto(name=name, data_type=element_type, dims=values.shape)
    if (
        store is None
        or not _has_numpy_layout(values.dtype)
        or not belongs_in_store(tensor, values.nbytes)
    ):
        return numpy_helper.from_array(values, name)
    store.put(tensor, [np.ascontiguousarray(values).reshape(-1).view(np.uint8)])
    return tensor


def read_tensor(tensor: TensorProto) -> NDArray[Any]:
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    region, dtype = get_stored_region(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if _has_numpy_layout(dtype):
        data = np.fromfile(region.file, np.uint8, region.length, offset=region.offset)
        return data.view(dtype).reshape(tensor.dims)
    inlined = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=region.read())
    return numpy_helper.to_array(inlined)


def _has_numpy_layout(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX stores the type as NumPy does. It packs those narrower than a byte."""
    return dtype.kind in "biu" or (dtype.itemsize > 1 and not dtype.hasobject)


def inline_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that needs no store, or the model itself if it has none."""
    if get_store(model) is None:
        return model
    inlined = protos.copy(model)
    for tensor in filter(is_external, protos.iter_weights(inlined)):
        set_data(tensor, get_stored_region(tensor).read())
    return inlined
