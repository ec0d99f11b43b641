"""A stub of the CUDA driver, so that PyCUDA links and imports on a machine with none."""

from pathlib import Path

from ...support.cache import get_or_build, hash_contents
from ..device import CUDA_ERROR_STUB_LIBRARY
from .toolkit import (
    find_cxx,
    find_toolkit,
    list_driver_functions,
    run_tool,
)


def get_driver_stub() -> Path:
    """A library in which every driver function fails.

    Its soname is libcuda.so.1 but its file name is not, so no search path can resolve to it instead
    of a real driver. Only the linker and the compiler's child process open it.
    """
    key = hash_contents(find_toolkit().version, str(find_toolkit().include))
    return get_or_build("driver-stub", key, _build_stub) / "libcuda.so"


def _build_stub(directory: Path) -> None:
    directory.mkdir()
    source = "".join(
        f"int {name}(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}\n"
        for name in list_driver_functions()
    )
    flags = ["-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1"]
    run_tool([find_cxx(), *flags, "-xc", "-", "-o", directory / "libcuda.so"], stdin=source)
