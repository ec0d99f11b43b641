"""Build the CUTLASS kernels that serve as the emulator's oracles."""

import importlib.metadata
from pathlib import Path

from onnxopt.custom_ops.cuda.jit.toolkit import find_cxx, find_toolkit, run_tool
from onnxopt.custom_ops.support.cache import get_or_build, hash_contents

SOURCE_DIRECTORY = Path(__file__).parent / "oracles"
TARGETS = {
    "ampere": "80",
    "hopper_barriers": "90a",
    "hopper_layouts": "90a",
    "hopper_primitives": "90a",
    "hopper_pipeline": "90a",
}

# Only PTX is generated, and the host code is not optimized, to limit the build time.
FLAGS = [
    "-std=c++17",
    "-w",
    "-DNDEBUG",
    "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL",
    "--expt-relaxed-constexpr",
    "--compress-mode=none",
    "-Xcompiler=-fPIC,-ffunction-sections,-fvisibility-inlines-hidden",
]


def build_oracle_library(name):
    """Build a library of functions that launch the kernels. Load it after the driver."""
    toolkit, package = find_toolkit(), importlib.metadata.distribution("nvidia-cutlass")
    source, launcher = SOURCE_DIRECTORY / f"{name}.cu", SOURCE_DIRECTORY / "launch.cpp"
    flags = [*FLAGS, f"-gencode=arch=compute_{TARGETS[name]},code=compute_{TARGETS[name]}"]

    def compile_source(output):
        include_directory = package.locate_file("cutlass_library/source/include")
        run_tool([toolkit.nvcc, *flags, f"-I{include_directory}", "-c", source, "-o", output])

    def link_library(output):
        options = ["-std=c++17", "-shared", "-fPIC", "-Wl,--gc-sections,-Bsymbolic"]
        run_tool(
            [find_cxx(), *options, f"-I{toolkit.include}", launcher, object_file, "-o", output]
        )

    key = hash_contents(toolkit.version, package.version, *flags, source.read_bytes())
    object_file = get_or_build("oracles", f"{name}-{key}.o", compile_source)
    return get_or_build(
        "oracles", f"{name}-{hash_contents(key, launcher.read_bytes())}.so", link_library
    )
