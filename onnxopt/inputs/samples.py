"""Feeds, and their conversion from the user's samples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.sample_files import read_samples
from onnxopt.inputs.signature import ModelInput, list_model_inputs
from onnxopt.io.models import PathLike

Feed = dict[str, Any]  # arrays; a list of them for a sequence, a dictionary for a map
Shapes = Mapping[str, Sequence[int]]
ShapeSets = Shapes | Sequence[Shapes]  # one size to run at, or several
InputSource = PathLike | Mapping[str, Any]
Inputs = InputSource | Iterable[InputSource] | None


def list_shape_sets(shapes: ShapeSets | None) -> list[Shapes]:
    return list(filter(None, [shapes] if isinstance(shapes, Mapping) else shapes or ()))


def list_input_sources(inputs: Inputs) -> list[InputSource]:
    """A list, because an iterator could be read only once."""
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs or ())


def read_feeds(model: onnx.ModelProto, inputs: Inputs) -> list[Feed]:
    """Load arrays by input name, and convert them to the model's types where nothing is lost."""
    required, optional = list_model_inputs(model), list_model_inputs(model, optional=True)
    samples: list[tuple[str, Mapping[str, Any]]] = []
    for source in list_input_sources(inputs):
        if isinstance(source, Mapping):
            samples.append(("the given inputs", source))
        else:
            samples += read_samples(Path(source), required)
    return [make_feed(values, required, optional, origin) for origin, values in samples]


def make_feed(
    values: Mapping[str, Any], required: list[ModelInput], optional: list[ModelInput], origin: str
) -> Feed:
    """Other keys, such as labels, are ignored. Letter case matters only where it is ambiguous."""
    feed, specs = {}, (*required, *optional)
    spare_keys = values.keys() - {spec.name for spec in specs}
    for spec in specs:
        similar = [key for key in spare_keys if str(key).casefold() == spec.name.casefold()]
        keys = [spec.name] if spec.name in values else similar
        if len(keys) == 1:
            feed[spec.name] = _convert_value(values[keys[0]], spec, origin)
        elif spec in required:
            raise OnnxoptError(
                f"Input {spec.name!r} ({spec}) is missing from {origin}, "
                f"where the names are {sorted(map(str, values))}."
            )
    return feed


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # NumPy files bfloat16 under no kind


def get_shape(value: Any) -> tuple[int, ...]:
    """Of a feed's value. A list or a dictionary counts as a vector."""
    return (len(value),) if isinstance(value, list | dict) else tuple(value.shape)


def _convert_value(value: Any, spec: ModelInput, origin: str) -> Any:
    try:
        if spec.key_type is not None:
            return {
                key: _convert_array(np.asarray(x), spec, origin).item() for key, x in value.items()
            }
        if spec.is_sequence:  # a file has its items along a first axis
            return [_convert_array(np.asarray(item), spec, origin) for item in value]
        return _convert_array(np.asarray(value), spec, origin)
    except (AttributeError, TypeError, ValueError) as error:
        raise OnnxoptError(
            f"Input {spec.name!r} must fit {spec}, but {origin} has a {type(value).__name__} "
            "that does not."
        ) from error


def _convert_array(array: NDArray[Any], spec: ModelInput, origin: str) -> NDArray[Any]:
    if array.dtype == np.dtype((np.void, spec.dtype.itemsize)) and spec.dtype.kind == "V":
        array = array.view(spec.dtype)  # NumPy saves bfloat16 as bare bytes
    if array.dtype.kind == "S":
        array = np.char.decode(array)
    is_numeric = (
        is_float(array.dtype) or array.dtype.kind in "biu" or array.dtype == spec.dtype != object
    )
    if spec.accepts(array.shape) and is_numeric != spec.dtype.hasobject:
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        is_only_rounded = (
            is_float(spec.dtype) and (np.isfinite(converted) == np.isfinite(array)).all()
        )
        if is_only_rounded or (converted == array).all():
            return converted
    shape = "x".join(map(str, array.shape)) or "scalar"
    raise OnnxoptError(
        f"Input {spec.name!r} must fit {spec}, but {origin} has {array.dtype} {shape}."
    )


def describe_feed(feed: Feed) -> str:
    return describe_shapes({name: get_shape(value) for name, value in feed.items()})


def describe_shapes(shapes: Shapes) -> str:
    items = [f"{name}={'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes.items()]
    return " ".join(items[:3] + ["..."] * (len(items) > 3)) or "no inputs"
