"""Reads saved inputs: .npz, .npy, .pb, .json and .safetensors files, and directories of them."""

import base64
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.signature import ModelInput
from onnxopt.rewrites.ir.constants import to_array

Values = dict[str, Any]  # of one run, by name

TENSOR_SUFFIXES = ".npy", ".pb"  # a file of one value
FEED_SUFFIXES = ".npz", ".json", ".safetensors"
UNNAMED = "arr_0"  # NumPy's name for a positional array
SAFETENSORS_TYPES = {
    "F64": TensorProto.DOUBLE,
    "F32": TensorProto.FLOAT,
    "F16": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "BOOL": TensorProto.BOOL,
    **{f"I{bits}": TensorProto.DataType.Value(f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": TensorProto.DataType.Value(f"UINT{bits}") for bits in (8, 16, 32, 64)},
}
# What the parsers raise on a corrupt file. A corrupt header can ask for any amount of memory.
PARSE_ERRORS = (
    *(OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, RuntimeError),
    *(MemoryError, OverflowError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error),
    DecodeError,
)


def read_samples(path: Path, inputs: list[ModelInput]) -> list[tuple[str, Values]]:
    """Each run's origin and values. An unnamed value takes its file's name, or its index."""
    if not path.is_dir():
        return [(str(path), values) for values in _read_file(path, inputs)]
    samples: list[tuple[str, Values]] = []
    by_directory: dict[Path, list[Path]] = {}
    for file in list_sample_files(path):
        if file.suffix.lower() in FEED_SUFFIXES:
            runs = read_samples(file, inputs)
            # A JSON file that names no input holds labels or settings.
            is_json = file.suffix.lower() == ".json"
            samples += (run for run in runs if not is_json or _names_input(run[1], inputs))
        elif not re.fullmatch(r"output_\d+", file.stem):
            by_directory.setdefault(file.parent, []).append(file)
    for directory, files in by_directory.items():
        samples += _group_tensor_files(directory, files, inputs)
    if not samples:
        suffixes = ", ".join(TENSOR_SUFFIXES + FEED_SUFFIXES)
        raise OnnxoptError(f"The directory {path} has no sample file ({suffixes}).")
    return samples


def list_sample_files(path: Path) -> list[Path]:
    """A file itself, or the samples in a directory and its direct subdirectories."""
    if not path.is_dir():
        return [path]
    files = sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])
    return [f for f in files if f.suffix.lower() in TENSOR_SUFFIXES + FEED_SUFFIXES and f.is_file()]


def _names_input(values: Values, inputs: list[ModelInput]) -> bool:
    return not {key.casefold() for key in values}.isdisjoint(x.name.casefold() for x in inputs)


def _group_tensor_files(
    directory: Path, files: list[Path], inputs: list[ModelInput]
) -> list[tuple[str, Values]]:
    """The files are one run's inputs or, for a model of one input, one run each."""
    if len(inputs) == 1:  # beside a file that is named after the input, others may be labels
        prefixes = inputs[0].name.casefold(), "input_"
        runs = [file for file in files if file.stem.casefold().startswith(prefixes)] or files
        return [sample for file in runs for sample in read_samples(file, inputs)]
    parts = (_read_file(file, inputs)[0] for file in files)
    return [(str(directory), {name: value for part in parts for name, value in part.items()})]


def _read_file(path: Path, inputs: list[ModelInput]) -> list[Values]:
    spec = _find_named_input(path, inputs) or (inputs[0] if len(inputs) == 1 else None)
    name, suffix = spec.name if spec else path.stem, path.suffix.lower()
    parse, content = _PARSERS.get(suffix, (_parse_numpy, "plain NumPy arrays"))
    try:
        if suffix == ".pb":
            content = "ONNX tensor"
            stored_name, value = _parse_protobuf(path.read_bytes(), spec)
            is_known = any(other.name == stored_name for other in inputs)
            return [{stored_name if is_known or (stored_name and not spec) else name: value}]
        return [{name: run[UNNAMED]} if list(run) == [UNNAMED] else run for run in parse(path)]
    except PARSE_ERRORS as error:
        reason = error.strerror if isinstance(error, OSError) else None
        raise OnnxoptError(
            f"Cannot read {path}: {reason or f'it holds no {content}, or is corrupt'}.\n"
            "Save inputs with numpy.savez(file, input_name=array, ...)."
        ) from error


def _parse_numpy(path: Path) -> list[Values]:
    with path.open("rb") as file:
        loaded = np.load(file)
        if isinstance(loaded, np.ndarray):
            return [{UNNAMED: loaded}]
        arrays = {}
        for name in loaded:
            try:
                arrays[name] = loaded[name]
            except ValueError as error:  # an object array is never unpickled, and may be a label
                if "allow_pickle" not in str(error) or len(loaded) == 1:
                    raise
        return [arrays]


def _parse_json(path: Path) -> list[Values]:
    """An object of nested lists by name, a list of such runs, or Polygraphy's saved inputs."""
    content = json.loads(path.read_bytes(), object_hook=_decode_polygraphy_array)
    is_run_list = isinstance(content, list) and content and isinstance(content[0], dict)
    if not is_run_list:
        return [content if isinstance(content, dict) else {UNNAMED: content}]
    return [dict(run.items()) for run in content]


def _decode_polygraphy_array(fields: Values) -> Any:
    if fields.get("polygraphy_class") != "ndarray":
        return fields
    return np.load(io.BytesIO(base64.b64decode(fields["array"])))


def _parse_safetensors(path: Path) -> list[Values]:
    """The library's own NumPy loader lacks bfloat16."""
    import safetensors  # the GPU bundle runs without it

    def to_numpy(tensor: Values) -> NDArray[Any]:
        dtype = helper.tensor_dtype_to_np_dtype(SAFETENSORS_TYPES[tensor["dtype"]])
        return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])

    try:
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError from error
    return [{name: to_numpy(tensor) for name, tensor in tensors}]


_PARSERS: dict[str, tuple[Callable[[Path], list[Values]], str]] = {
    ".json": (_parse_json, "JSON arrays"),
    ".safetensors": (_parse_safetensors, "safetensors"),
}


def _find_named_input(path: Path, inputs: list[ModelInput]) -> ModelInput | None:
    """ONNX's test data is numbered, so there `input_1` is an index even if it is a name too."""
    by_index = {f"input_{index}": spec for index, spec in enumerate(inputs)}
    by_name = {spec.name.casefold(): spec for spec in inputs} | {spec.name: spec for spec in inputs}
    input_by_stem = by_name | by_index if path.suffix == ".pb" else by_index | by_name
    return input_by_stem.get(path.stem) or input_by_stem.get(path.stem.casefold())


def _parse_protobuf(data: bytes, spec: ModelInput | None) -> tuple[str, Any]:
    """The bytes do not say which message they are, so the input's type has to."""
    if spec and spec.is_sequence:
        sequence = onnx.SequenceProto.FromString(data)
        return sequence.name, list(map(to_array, sequence.tensor_values))
    if spec and spec.key_type is not None:
        mapping = onnx.MapProto.FromString(data)
        return mapping.name, numpy_helper.to_dict(mapping)
    tensor = onnx.TensorProto.FromString(data)
    if not tensor.data_type:
        raise DecodeError
    return tensor.name, to_array(tensor)
