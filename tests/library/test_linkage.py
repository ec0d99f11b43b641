"""What the manylinux wheel requires of the op library's dynamic section."""

import re
import shutil
import subprocess

import pytest

from onnxopt.custom_ops.support.library_loader import get_library_path

pytestmark = pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")

# All are in the manylinux policy. scripts/sanitize adds the last two.
ALLOWED_LIBRARIES = (
    r"(libc|libm|libdl|libpthread|libgcc_s|libstdc\+\+|ld-linux.*|libasan|libubsan)\.so\.\d+"
)


def run_readelf(option):
    return subprocess.check_output(["readelf", "--wide", option, get_library_path()], text=True)


def test_library_needs_only_system_libraries():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run_readelf("--dynamic"))
    assert "libc.so.6" in needed
    assert not [name for name in needed if not re.fullmatch(ALLOWED_LIBRARIES, name)]


def test_library_exports_only_its_entry_points():
    """An exported symbol of the wheel's static libstdc++ could be mixed with the host's."""
    defined = re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", run_readelf("--dyn-syms"))
    assert set(defined) == {
        "RegisterCustomOps",
        "onnxopt_cpu_kernel_name",
        "onnxopt_cpu_peak_gflops",
    }
