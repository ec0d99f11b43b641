"""Read which NVIDIA libraries, and which of their functions, the CUDA provider links."""

import importlib.util
import re
from pathlib import Path

from ..cuda.jit.toolkit import find_toolkit, run_tool
from ..support.errors import OnnxoptError

# Function names by library, then by symbol version.
Imports = dict[str, dict[str, list[str]]]

_NVIDIA_LIBRARY = re.compile(r"lib(?!cuda\.)(cu|nv)\w+\.so[.\d]*")

# The provider also opens cuDNN by name, if it can. A real one would fail on the emulated driver.
_CUDNN = "libcudnn.so.9"
_CUDNN_FUNCTIONS = ["cudnnCreate", "cudnnDestroy", "cudnnGetErrorString", "cudnnSetStream"]


def read_provider_imports() -> Imports:
    """Return the CUDA provider's imports other than the driver; empty if it is not installed."""
    spec = importlib.util.find_spec("onnxruntime")
    if not spec or not spec.origin:
        return {}
    provider = Path(spec.origin).parent / "capi" / "libonnxruntime_providers_cuda.so"
    if not provider.exists():
        return {}
    imports = read_imports(provider)
    _require_matching_toolkit(imports)
    return {_CUDNN: {_CUDNN: _CUDNN_FUNCTIONS}} | imports


def read_imports(binary: Path) -> Imports:
    options = ["--wide", "--dynamic", "--dyn-syms", "--version-info"]
    listing = run_tool(["env", "LC_ALL=C", "readelf", *options, binary])
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", listing)
    imports: Imports = {name: {} for name in needed if _NVIDIA_LIBRARY.fullmatch(name)}
    library_by_version_index = {}
    for section in listing.split("File: ")[1:]:
        for version_index in re.findall(r"Name: .* Version: (\d+)", section):
            library_by_version_index[version_index] = section.split()[0]
    for name, version, version_index in sorted(
        re.findall(r" UND (\w+)@([\w.]+) \((\d+)\)", listing)
    ):
        if (library := library_by_version_index[version_index]) in imports:
            imports[library].setdefault(version, []).append(name)
    return imports


def _require_matching_toolkit(imports: Imports) -> None:
    """The runtime's structures, which the stubs fill, change between major versions."""
    toolkit_major = find_toolkit().version.split(".")[0]
    for library in imports:
        provider_major = library.removeprefix("libcudart.so.")
        if provider_major not in (library, toolkit_major):
            raise OnnxoptError(
                f"onnxruntime-gpu is built for CUDA {provider_major}, "
                f"but nvcc is from CUDA {toolkit_major}.\n"
                "To emulate a GPU, install both for the same major version of CUDA."
            )
