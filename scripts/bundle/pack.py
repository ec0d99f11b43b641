"""Pack into .gpu-bundle/ all that an offline host with Python 3.12, torch and nvcc 13 lacks."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from bundle import slim_onnxruntime
from bundle.layout import (
    BUNDLE,
    CHECKOUT,
    HOST_PYTHON,
    ONNXRUNTIME_ARCHIVE,
    SKELETON_SUFFIX,
    SKELETONS,
    SOURCE_DIGEST,
    TINY_SKELETONS,
    WHEEL_ARCHIVE,
    hash_sources,
)
from bundle.parts import DECODER_EXPORT_NAMES, EXPORT_NAMES
from bundle.skeletons import strip_weights
from onnxopt.custom_ops.cuda.jit.install import PYCUDA, get_pycuda_build_settings
from onnxopt.custom_ops.cuda.jit.toolkit import find_toolkit, run_tool
from onnxopt.custom_ops.support.cache import get_or_build, hash_contents
from onnxopt.custom_ops.support.errors import OnnxoptError

MAX_MIB = 64  # of the bundle and the checkout, which are copied together
TAR_ENTRY_BYTES = 1024  # a file's header and padding
ONNXRUNTIME = "onnxruntime-gpu==1.30.0"  # later releases are too large

# Without their dependencies: those that the host lacks are listed too.
SMALL_PACKAGES = ("onnx-graphsurgeon", "pytools", "siphash24", "platformdirs", "mako")

EXPORTERS = {
    (
        "export_models.py",
        *(f"suite/{name}.py" for name in ("networks", "vision", "detector", "processing")),
    ): EXPORT_NAMES,
    ("export_decoders.py",): DECODER_EXPORT_NAMES,
}

HOST_PIP_OPTIONS = (
    "--only-binary=:all:",
    f"--python-version={HOST_PYTHON}",
    "--platform=manylinux_2_28_x86_64",
    "--platform=manylinux2014_x86_64",
)


def run_pip(
    verb: str,
    *arguments: str | Path,
    python: str = sys.executable,
    environment: Mapping[str, str] | None = None,
) -> None:
    command = [python, "-m", "pip", verb, "--quiet", "--no-deps", *arguments]
    if subprocess.run(command, env=environment).returncode:
        raise OnnxoptError(f"pip {verb} {arguments[-1]} failed; its output is above.")


def build_onnxruntime_archive() -> Path:
    def build(archive: Path) -> None:
        print("Shrinking onnxruntime, which takes a few minutes the first time", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            run_pip("download", *HOST_PIP_OPTIONS, "--dest", directory, ONNXRUNTIME)
            slim_onnxruntime.write_slim_archive(next(Path(directory).glob("*.whl")), archive)

    key = hash_contents(ONNXRUNTIME, Path(slim_onnxruntime.__file__).read_bytes())
    return get_or_build("gpu-bundle", f"onnxruntime-{key}.tar.xz", build)


def build_pycuda_wheel(python: str | None) -> Path:
    def build(directory: Path) -> None:
        interpreter = find_host_python(python)
        print("Building PyCUDA, which takes a minute or two the first time", flush=True)
        options, environment = get_pycuda_build_settings()
        arguments = [*options, "--no-cache-dir", f"--wheel-dir={directory}", PYCUDA]
        run_pip("wheel", *arguments, python=interpreter, environment=environment)

    key = hash_contents(PYCUDA, HOST_PYTHON, find_toolkit().version)
    return next(get_or_build("gpu-bundle", f"pycuda-{key}", build).glob("*.whl"))


def find_host_python(requested: str | None) -> str:
    """An interpreter of the host's version, to build PyCUDA's extension with."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    defaults = [
        f"python{HOST_PYTHON}",
        *map(str, pyenv.glob(f"versions/{HOST_PYTHON}.*/bin/python")),
    ]
    for name in [requested] if requested else defaults:
        if python := shutil.which(name):
            version = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
            if version.startswith(f"Python {HOST_PYTHON}."):
                return python
    raise OnnxoptError(
        f"Building PyCUDA for the host needs Python {HOST_PYTHON}.\nName one with --python."
    )


def export_skeletons(sources: Sequence[str], names: Sequence[str], weights: str) -> Path:
    """A directory in the cache with the skeleton of each of these exports.

    `sources` are the exporting script, and then the modules that define its networks.
    """
    scripts = CHECKOUT / "scripts"

    def build(output_directory: Path) -> None:
        print(f"Exporting {len(names)} models, which takes minutes the first time", flush=True)
        output_directory.mkdir()
        with tempfile.TemporaryDirectory() as temp_directory:
            options = f"--weights={weights}", f"--folder={temp_directory}"
            run_tool([sys.executable, scripts / sources[0], *options, *names])
            for model in Path(temp_directory).glob("*.onnx"):
                strip_weights(model, output_directory / f"{model.stem}{SKELETON_SUFFIX}")

    contents = ((scripts / source).read_bytes() for source in (*sources, "bundle/skeletons.py"))
    key = hash_contents(*names, *contents)
    return get_or_build("gpu-bundle", f"skeletons-{weights}-{key}", build)


def archive_wheels(directory: Path) -> None:
    """Replace the wheels with one archive, which compresses better than their own entries."""
    with tarfile.open(directory / WHEEL_ARCHIVE, "w:xz") as archive:
        for path in sorted(directory.glob("*.whl")):
            with zipfile.ZipFile(path) as wheel:
                members = [(info, wheel.read(info)) for info in wheel.infolist()]
            with zipfile.ZipFile(path, "w") as wheel:
                for info, data in members:
                    wheel.writestr(info, data, zipfile.ZIP_STORED)
            archive.add(path, path.name)
            path.unlink()


def pack_bundle(directory: Path, python: str | None) -> float:
    """Fill `directory`, and return its size in MiB."""
    shutil.copy(build_pycuda_wheel(python), directory)
    shutil.copy(build_onnxruntime_archive(), directory / ONNXRUNTIME_ARCHIVE)
    run_pip("download", *HOST_PIP_OPTIONS, "--dest", directory, *SMALL_PACKAGES)
    for sources, names in EXPORTERS.items():
        for weights, subdirectory in ("random", SKELETONS), ("tiny", TINY_SKELETONS):
            skeletons = export_skeletons(sources, names, weights)
            shutil.copytree(skeletons, directory / subdirectory, dirs_exist_ok=True)
    print("Building onnxopt's wheel", flush=True)
    (directory / SOURCE_DIGEST).write_text(hash_sources())
    run_pip(
        "wheel", "--config-settings=build-dir=build/gpu-bundle", "--wheel-dir", directory, CHECKOUT
    )
    archive_wheels(directory)
    size = sum(path.stat().st_size for path in directory.rglob("*")) / 2**20
    tracked = (
        CHECKOUT / name for name in run_tool(["git", "-C", CHECKOUT, "ls-files"]).splitlines()
    )
    sizes = (path.stat().st_size + TAR_ENTRY_BYTES for path in tracked if path.exists())
    total = size + sum(sizes) / 2**20
    if total >= MAX_MIB:
        raise OnnxoptError(
            f"The bundle and the checkout have {total:.1f} MiB.\nShrink them to under {MAX_MIB}."
        )
    return size


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-bundle", description=__doc__)
    parser.add_argument("--python", help=f"a Python {HOST_PYTHON}; default: from PATH or pyenv")
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as temp_directory:
        try:
            size = pack_bundle(Path(temp_directory), python)
        except OnnxoptError as error:
            print(error, file=sys.stderr)
            return 2
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(temp_directory, BUNDLE)
    BUNDLE.chmod(0o755)  # it took the temporary directory's private mode
    print(f"{BUNDLE}: {size:.1f} MiB. Copy the checkout with it, and run: scripts/gpu-bundle run")
    return 0


if __name__ == "__main__":
    sys.exit(main())
