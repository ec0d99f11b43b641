"""Model directories, as Optimum, sentence-transformers and onnxruntime-genai write them."""

import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.io.models import fsync_path, list_data_files, make_temp_directory


def list_model_files(directory: Path) -> list[Path]:
    """The ONNX files at any depth, relative to `directory`."""
    if not directory.is_dir():
        raise OnnxoptError(f"{directory} is not a directory. Check the path.")
    if not (names := list(filter(_is_model_file, _list_files(directory)))):
        raise OnnxoptError(f"{directory} has no .onnx file. Export the model to ONNX first.")
    return names


@contextmanager
def stage_directory(source: Path, target: Path) -> Iterator[Path]:
    """Yields a directory for the new models. If the block succeeds, it becomes `target` in one
    step, with copies of the files of `source` other than its models and their external data.
    """
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise OnnxoptError(
            f"{target} exists and is not an empty directory. Remove it, or give another name."
        )
    if (target := target.resolve()).is_relative_to(source.resolve()):
        raise OnnxoptError(f"{target} is inside {source}. Give a directory outside it.")
    names = _list_files(source)
    models = list(filter(_is_model_file, names))
    data_files = {file for name in models for file in list_data_files(source / name)}
    with make_temp_directory(target.parent) as temp_directory:
        staged = temp_directory / "staged"
        for name in names:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
        yield staged
        for name in names:
            if name not in models and (source / name).resolve() not in data_files:
                shutil.copy(source / name, staged / name)
        for name in models:
            for path in (staged / name, *list_data_files(staged / name)):
                shutil.copymode(source / name, path)
        for parent in {parent for name in names for parent in name.parents}:
            (staged / parent).chmod((source / parent).stat().st_mode | stat.S_IRWXU)
        for path in (*staged.rglob("*"), staged):
            fsync_path(path)
        staged.rename(target)  # fails if `target` has been filled in the meantime
        fsync_path(target.parent)


def _is_model_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _list_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Relative paths. It follows links, of which a download cache consists."""
    if (resolved := directory.resolve()) in ancestors:
        raise OnnxoptError(f"{directory} links to a directory that contains it. Remove the link.")
    names = []
    for path in sorted(directory.iterdir()):
        if path.name == ".git":
            continue
        if path.is_dir():
            names += [path.name / name for name in _list_files(path, (*ancestors, resolved))]
        elif path.is_file():
            names.append(Path(path.name))
        else:
            raise OnnxoptError(f"{path} is a broken link, a pipe or a device. Remove it.")
    return names
