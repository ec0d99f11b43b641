"""Finds a tensor's external data. A location comes from the model, so it is not trusted."""

import math
import os
import re
import stat
from pathlib import Path

from onnx import TensorProto, helper

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.rewrites.ir.weight_store import FileRegion, get_external_entries

MODEL_FILE_LOCATION = "#model"  # the location of a weight that was left in the model's own file


class DataFiles:
    """The files that hold one model's weights."""

    def __init__(self, model_path: Path) -> None:
        self._model = model_path
        # In a download cache, the model and its data are links into one directory of blobs.
        self._directories = model_path.parent.resolve(), model_path.resolve().parent
        self._files_by_location: dict[str, tuple[Path, int]] = {}

    def get_region(self, tensor: TensorProto) -> FileRegion:
        entries = get_external_entries(tensor)
        location = entries.get("location", "")
        if location not in self._files_by_location:
            self._files_by_location[location] = self._resolve_location(location)
        file, size = self._files_by_location[location]
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", _count_bytes(tensor)))
        except (KeyError, ValueError):
            offset = length = -1
        if min(offset, length) < 0 or offset + length > size:
            raise self._make_read_error(f"{location!r} does not hold all of tensor {tensor.name!r}")
        return FileRegion(file, offset, length)

    def _resolve_location(self, location: str) -> tuple[Path, int]:
        try:
            file = Path(
                os.path.realpath(
                    self._model
                    if location == MODEL_FILE_LOCATION
                    else self._model.parent / location
                )
            )
            has_parent_prefix = Path(os.path.normpath(location)).parts[:1] == ("..",)
            if (
                Path(location).anchor
                or has_parent_prefix
                or not any(map(file.is_relative_to, self._directories))
            ):
                raise self._make_read_error(f"{location!r} leads outside the model's directory")
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):
                raise self._make_read_error(f"{location!r} is not a file")
            file.open("rb").close()
        except OSError as error:
            raise self._make_read_error(f"{location!r}: {error.strerror}") from error
        except (TypeError, ValueError) as error:
            raise self._make_read_error(f"{location!r} is not a valid file name") from error
        return file, status.st_size

    def _make_read_error(self, reason: str) -> OnnxoptError:
        return OnnxoptError(
            f"Cannot read the external data of {self._model}: {reason}.\n"
            "Keep the complete data files in the model's directory."
        )


def _count_bytes(tensor: TensorProto) -> int:
    """The length is optional, and other tensors may follow in the file."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed_bits = re.match(r"(?:u?int|float)([246])(?:_|$)", dtype.name)
    bits = int(packed_bits[1]) if packed_bits else 8 * dtype.itemsize
    return -(-math.prod(tensor.dims) * bits // 8)
