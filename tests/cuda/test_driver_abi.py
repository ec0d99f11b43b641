import subprocess
import sys
from pathlib import Path

from onnxopt.custom_ops.cuda.jit.compiler import INCLUDE_ROOT
from onnxopt.custom_ops.cuda.jit.toolkit import find_cxx, find_toolkit


def test_driver_abi_matches_cuda_h(tmp_path):
    # The wheel, which INCLUDE_ROOT may be in, does not have the generator.
    generator = Path(__file__).parents[2] / "custom_ops/library/write_schema_header.py"
    subprocess.run([sys.executable, "-B", generator, tmp_path / "schema.h"], check=True)
    source = Path(__file__).with_name("driver_abi_check.cpp")
    includes = [f"-I{tmp_path}", f"-I{INCLUDE_ROOT}", f"-I{find_toolkit().include}"]
    command = [find_cxx(), "-std=c++20", "-fsyntax-only", *includes, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
