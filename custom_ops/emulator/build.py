"""Build the emulator's libraries from the shipped sources, into the user's cache."""

import functools
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..cuda.jit.toolkit import (
    find_cxx,
    find_toolkit,
    list_driver_functions,
    run_tool,
)
from ..support.cache import get_or_build, hash_contents
from ..support.errors import OnnxoptError
from .provider import Imports, read_provider_imports

SOURCE_ROOT = Path(__file__).resolve().parent
DRIVER_LIBRARY = "libcuda.so.1"
MIN_GCC_VERSION = 12

_DRIVER_SOURCE_DIRECTORIES = ("machine", "ptx", "instructions", "api")
_RUNTIME_SOURCE = SOURCE_ROOT / "stubs" / "runtime.cpp"
_FLAGS = ("-std=c++20", "-fPIC", "-w")
_DRIVER_FLAGS = (
    "-O2",
    "-fvect-cost-model=dynamic",
    "-fwrapv",  # GPU integers wrap
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-semantic-interposition",
)
_SIMD_FEATURES = ("avx2", "fma", "f16c", "bmi2", "popcnt")


@functools.cache
def _get_toolchain_key() -> tuple[str, ...]:
    """Return the inputs of a build other than its sources."""
    version = run_tool([find_cxx(), "-dumpfullversion"]).strip()
    if int(version.split(".")[0]) < MIN_GCC_VERSION:
        raise OnnxoptError(
            f"The emulator needs g++ {MIN_GCC_VERSION} or later, and {find_cxx()} is {version}.\n"
            "Install a newer g++ and put it first on PATH."
        )
    return version, platform.machine(), find_toolkit().version, Path(__file__).read_text()


def build_libraries() -> list[Path]:
    """Build the driver, and the stubs if onnxruntime-gpu is installed; return their directories."""
    driver_directory = _build_driver()
    imports = read_provider_imports()
    return (
        [driver_directory, _build_stubs(imports, driver_directory)]
        if imports
        else [driver_directory]
    )


def _build_driver() -> Path:
    files = sorted(
        path for name in _DRIVER_SOURCE_DIRECTORIES for path in (SOURCE_ROOT / name).iterdir()
    )
    flags = [*_DRIVER_FLAGS, *_get_simd_flags()]

    def build(directory: Path) -> None:
        directory.mkdir()
        # As one translation unit, the standard headers are compiled only once.
        names = [path.relative_to(SOURCE_ROOT) for path in files if path.suffix == ".cpp"]
        object_file = _compile_object(
            "".join(f'#include "{name}"\n' for name in names), directory / "code.o", flags
        )
        exports = "{ global: cu*; onnxopt*; local: *; };"
        _link_library(
            directory / DRIVER_LIBRARY,
            list_driver_functions(),
            exports,
            [object_file, "-ldl", "-pthread"],
        )
        (directory / "libcuda.so").symlink_to(DRIVER_LIBRARY)
        object_file.unlink()

    key = hash_contents(*_get_toolchain_key(), *flags, *(path.read_bytes() for path in files))
    return get_or_build("emulator", f"driver-{key}", build)


def _build_stubs(imports: Imports, driver_directory: Path) -> Path:
    source = _RUNTIME_SOURCE.read_text(encoding="utf-8")

    def build(directory: Path) -> None:
        directory.mkdir()
        object_file = _compile_object(source, directory / "code.o", ["-O1"])
        for library, versions in imports.items():
            exports = "".join(
                f"{version} {{ global: {'; '.join(names)}; }};\n"
                for version, names in versions.items()
            )
            exports += "ONNXOPT_PRIVATE { local: *; };"
            functions = [name for names in versions.values() for name in names]
            _link_library(
                directory / library,
                functions,
                exports,
                [object_file, driver_directory / DRIVER_LIBRARY],
            )
        object_file.unlink()

    key = hash_contents(*_get_toolchain_key(), source, repr(imports))
    return get_or_build("emulator", f"stubs-{key}", build)


def _get_simd_flags() -> list[str]:
    """Not -march=native, so that CI machines with different CPUs can share one cached build."""
    cpuinfo = Path("/proc/cpuinfo")
    features = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    if not features.issuperset(_SIMD_FEATURES):
        return []
    # Copy warp registers in 256-bit vectors: a load after two 128-bit stores stalls.
    return [*(f"-m{name}" for name in _SIMD_FEATURES), "-mmove-max=256", "-mstore-max=256"]


def _compile_object(source: str, output: Path, flags: Sequence[str]) -> Path:
    includes = [f"-I{SOURCE_ROOT}", f"-I{find_toolkit().include}"]
    run_tool([find_cxx(), *_FLAGS, *flags, *includes, "-c", "-xc++", "-", "-o", output], source)
    return output


def _link_library(
    library: Path, functions: Iterable[str], exports: str, inputs: Sequence[str | Path]
) -> None:
    """Link `inputs`. Each of `functions` that they do not define becomes a stub that fails."""
    weak_stubs = "int onnxoptEmulatorReportUnsupported(const char*, const char*);\n" + "".join(
        f"__attribute__((weak)) int {name}(void) "
        f'{{ return onnxoptEmulatorReportUnsupported("{name}", '
        f'"the emulator does not implement {name}"); }}\n'
        for name in functions
    )
    version_script = library.with_name("exports.map")
    version_script.write_text(exports)
    options = [f"-Wl,-soname,{library.name}", "-Xlinker", f"--version-script={version_script}"]
    command = [find_cxx(), "-shared", "-fPIC", *options, "-xc", "-", "-xnone", *inputs]
    run_tool([*command, "-o", library], weak_stubs)
    version_script.unlink()
