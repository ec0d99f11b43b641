"""`build`: a directory with the op library and a model's kernels, for a host with no Python."""

import importlib.metadata
import json
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path, PurePosixPath

from onnxopt.custom_ops.cuda.gpu_spec import get_default_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_all, parse_arch
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plans, select_plans, write_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import LaunchPlan
from onnxopt.custom_ops.schema import OPS, OPSET_VERSION, Op
from onnxopt.custom_ops.support.cache import hash_file
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.custom_ops.support.library_loader import get_library_path
from onnxopt.io.models import ModelSource, PathLike, describe_source, load_model
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.ir.protos import list_kernel_specs
from onnxopt.runtime.devices import DeviceName, get_kernel_arch, select_device

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"  # beside it, the library looks for kernels nowhere else
LIBRARY_NAME = "libonnxopt.so"


@dataclass(frozen=True)
class Build:
    """A build directory's manifest. Users keep these, so a field's meaning never changes.

    The plans and kernels are private to the library beside them, and only it ever reads them.
    """

    onnxopt_build: int  # the version of this format
    onnxopt_version: str
    platform: str
    opset: int  # of ai.onnxopt
    ops: list[str]
    kernels: dict[str, list[str]]  # signatures, by architecture
    files: dict[str, str]  # SHA-256, by path within the directory


def build(
    model: ModelSource,
    folder: PathLike,
    *,
    device: DeviceName = "auto",
    arch: str | Iterable[str] | None = None,
    progress: Progress = ignore_progress,
) -> Build:
    """Write the op library and the CUDA kernels of an optimized model, for a host without Python.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        folder: The output directory, which is written whole or not at all. An earlier build there
            is replaced.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        arch: One or more CUDA architectures, such as "sm_90". Default: the GPU's.
        progress: Called with the task name, the completed count and the total count.

    Returns:
        The manifest of the directory.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    specs, architectures = _read_fused_specs(model), _get_architectures(device, arch)
    target = Path(folder).resolve()
    _require_replaceable(target)
    compiled: list[tuple[LaunchPlan, Path]] = []
    kernels = {}
    for name in architectures:
        plans = select_plans(specs, name, portable=True)
        sources = [plan.source for plan in plans]
        fatbins = compile_all(sources, name, partial(progress, f"Compiling for {name}"))
        compiled += zip(plans, fatbins, strict=True)
        kernels[name] = sorted({plan.signature for plan in plans})

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".onnxopt-") as temp_directory:
            (staged := Path(temp_directory) / "new").mkdir()
            shutil.copy(get_library_path(), staged / LIBRARY_NAME)
            for plan, fatbin in compiled:
                write_plan(plan, fatbin, staged / "kernels")
            manifest = _write_manifest(staged, kernels)
            _require_replaceable(target)  # again, since compiling takes a while
            _replace_directory(staged, target)
    except OSError as error:
        raise OnnxoptError(
            f"Cannot write {target}: {error.strerror}.\n"
            "Check that its parent directory is writable and has free space."
        ) from error
    return manifest


def check_build(
    model: ModelSource,
    folder: PathLike,
    *,
    device: DeviceName = "auto",
    arch: str | Iterable[str] | None = None,
) -> Build:
    """Verify that a build directory is intact and runs a model on all its architectures.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        folder: The directory that `build` wrote. Nothing in it is run.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        arch: The CUDA architectures that it must include. Default: the GPU's.

    Returns:
        The manifest of the directory.

    Raises:
        OnnxoptError: The directory is corrupt, or lacks a kernel or an architecture.
    """
    specs, manifest = _read_fused_specs(model), read_build(folder)
    hint = "Run onnxopt build again."
    for name, digest in manifest.files.items():
        file = Path(folder, name)
        if not file.is_file() or hash_file(file) != digest:
            raise OnnxoptError(f"{file} is missing or corrupt.\n{hint}")
    if unknown := sorted({type(spec).__name__ for spec in specs} - set(manifest.ops)):
        raise OnnxoptError(f"The library in {folder} is too old for {unknown[0]} nodes.\n{hint}")
    for name in sorted({*_get_architectures(device, arch), *manifest.kernels}):
        required = {plan.signature for plan in make_plans(specs, get_default_gpu_spec(name))}
        if missing := sorted(required - set(manifest.kernels.get(name, ()))):
            raise OnnxoptError(
                f"{folder} has no {name} kernel {missing[0]}.\n"
                f"Run onnxopt build for this model, with --arch {name}."
            )
    return manifest


def read_build(directory: PathLike) -> Build:
    path = Path(directory, MANIFEST_NAME)
    try:
        stored = json.loads(path.read_bytes())
        if stored["onnxopt_build"] > FORMAT_VERSION:
            raise OnnxoptError(f"A newer release wrote {directory}.\nUpgrade onnxopt.")
        manifest = Build(**{field.name: stored[field.name] for field in fields(Build)})
        listed = [manifest.ops, *manifest.kernels.values(), list(manifest.files.values())]
        if not all(isinstance(x, list) and set(map(type, x)) <= {str} for x in listed):
            raise ValueError("ops, kernels and files must hold only strings")
        if LIBRARY_NAME not in manifest.files or not all(map(_is_contained_path, manifest.files)):
            raise ValueError("`files` lacks the library or has an outside path")
    except (OSError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise OnnxoptError(
            f"{directory} is not a build directory, or its manifest is corrupt "
            f"({format_one_line(error)}).\n"
            "Run onnxopt build with a new or empty directory."
        ) from error
    return manifest


def _is_contained_path(name: str) -> bool:
    return not (name.startswith("/") or ".." in PurePosixPath(name).parts)


def _read_fused_specs(model: ModelSource) -> list[Op]:
    if specs := list_kernel_specs(load_model(model, external_data=False)):
        return specs
    raise OnnxoptError(
        f"{describe_source(model)} has no fused nodes, so it needs no library.\n"
        "Give the model that onnxopt optimize wrote."
    )


def _get_architectures(device: DeviceName, arch: str | Iterable[str] | None) -> list[str]:
    requested = {arch} if isinstance(arch, str) else set(arch or ())
    if not requested and (device_arch := get_kernel_arch(select_device(device), None)):
        requested = {device_arch}
    return sorted(requested, key=parse_arch)


def _list_files(directory: Path) -> list[str]:
    entries = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(directory).as_posix() for path in entries)


def _require_replaceable(target: Path) -> None:
    """Nothing but what `build` wrote is ever deleted."""
    hint = "Give a dedicated directory for the build."
    if Path.cwd().is_relative_to(target):
        raise OnnxoptError(f"{target} contains the working directory.\n{hint}")
    if target.exists() and not target.is_dir():
        raise OnnxoptError(f"{target} is a file.\n{hint}")
    build_files = (
        [MANIFEST_NAME, *read_build(target).files] if (target / MANIFEST_NAME).exists() else []
    )
    if foreign := [name for name in _list_files(target) if name not in build_files]:
        raise OnnxoptError(f"{target} holds {foreign[0]}, which no build wrote.\n{hint}")


def _write_manifest(directory: Path, kernels: dict[str, list[str]]) -> Build:
    manifest = Build(
        onnxopt_build=FORMAT_VERSION,
        onnxopt_version=importlib.metadata.version("onnxopt"),
        platform=f"{sys.platform}-{platform.machine()}",
        opset=OPSET_VERSION,
        ops=sorted(OPS),
        kernels=kernels,
        files={name: hash_file(directory / name) for name in _list_files(directory)},
    )
    (directory / MANIFEST_NAME).write_text(
        json.dumps(asdict(manifest), indent=2) + "\n", encoding="utf-8"
    )
    return manifest


def _replace_directory(staged: Path, target: Path) -> None:
    """A rename cannot replace a non-empty directory, so the old one is moved and, on failure,
    restored.
    """
    old = staged.with_name("old")
    try:
        if target.exists():
            shutil.copymode(target, staged)
            target.rename(old)
        staged.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
