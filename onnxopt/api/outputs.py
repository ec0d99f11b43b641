"""Rejects output paths that would lose data, before any long work."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.sample_files import list_sample_files
from onnxopt.inputs.samples import InputSource
from onnxopt.io.models import ModelSource, PathLike, require_writable


def require_model_output(path: PathLike, model: ModelSource, inputs: Iterable[InputSource]) -> None:
    if Path(path).suffix.lower() == ".ort":
        raise OnnxoptError(
            f"onnxruntime would read {path} in its own ORT format, and onnxopt writes ONNX.\n"
            "Give a name that ends in .onnx."
        )
    require_not_sample(path, inputs)
    require_writable(path, model)


def require_not_sample(path: PathLike, inputs: Iterable[InputSource]) -> None:
    paths = (Path(source) for source in inputs if not isinstance(source, Mapping))
    if any(is_same_file(Path(path), file) for each in paths for file in list_sample_files(each)):
        raise OnnxoptError(f"{path} is one of the --inputs. Give another file name.")


def is_same_file(first: Path, second: Path) -> bool:
    """Through symbolic and hard links."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
