"""ISA dispatch, and what it requires of the build."""

import ctypes
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_cpu_kernel_name, measure_cpu_peak_gflops
from tests.cpu.harness import open_session
from tests.support.linear import LinearCase, make_linear_spec

CUSTOM_OPS_DIRECTORY = Path(__file__).parents[2] / "custom_ops"
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20


def read_cpu_flags():
    return set(Path("/proc/cpuinfo").read_text().split())


def test_dispatch_defaults_to_widest_isa(monkeypatch):
    monkeypatch.delenv("ONNXOPT_CPU_ISA", raising=False)
    expected = "portable"
    if platform.machine() == "aarch64":  # QEMU may show the host's /proc/cpuinfo
        expected = "neon-dot" if ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP else expected
    elif {"avx2", "fma", "f16c"} <= read_cpu_flags():
        expected = "avx512" if "avx512bw" in read_cpu_flags() else "avx2"
    assert get_cpu_kernel_name().split()[0] == expected


def test_kernel_name_has_forced_isa_and_tile_shape(isa):
    assert re.fullmatch(rf"{isa} \dx\d\d", get_cpu_kernel_name())


@pytest.mark.parametrize("name", ["avx512", "avx3"])
def test_dispatch_rejects_unsupported_isa(monkeypatch, name):
    if platform.machine() == "x86_64" and f"{name}bw" in read_cpu_flags():
        pytest.skip(f"this CPU has {name}")
    monkeypatch.setenv("ONNXOPT_CPU_ISA", name)
    message = f"ONNXOPT_CPU_ISA is '{name}'.*Unset it, or choose from:.*portable"
    with pytest.raises(OnnxoptError, match=message):
        get_cpu_kernel_name()
    with pytest.raises(Exception, match=message):
        open_session(LinearCase(make_linear_spec(4, 4)))


def test_peak_gflops_is_plausible():
    assert (
        0 < measure_cpu_peak_gflops() < 1000
    )  # the measurement would be higher if its loop were optimized away


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles the x86-64 ISAs")
@pytest.mark.skipif(not (shutil.which("c++") and shutil.which("nm")), reason="needs a compiler")
@pytest.mark.parametrize(("name", "flag"), [("avx2", "-mavx2"), ("avx512", "-mavx512bw")])
def test_microkernels_export_only_their_isa_table(tmp_path, name, flag):
    # The linker may give all callers any one copy of a weak function. Without optimization, every
    # inline function that the file uses is emitted as one.
    header_writer = CUSTOM_OPS_DIRECTORY / "library/write_schema_header.py"
    subprocess.run([sys.executable, header_writer, tmp_path / "schema.h"], check=True)
    flags = ["-std=c++20", flag, "-mfma", "-mf16c", f"-I{CUSTOM_OPS_DIRECTORY}", f"-I{tmp_path}"]
    for source in CUSTOM_OPS_DIRECTORY.glob("cpu/microkernels/*.cpp"):
        object_file = tmp_path / "kernels.o"
        isa_flags = ["-include", f"cpu/isa/{name}.h"]
        subprocess.run(["c++", *flags, *isa_flags, "-c", source, "-o", object_file], check=True)
        symbols = subprocess.check_output(["nm", "-C", "--defined-only", object_file], text=True)
        exported = re.findall(r"^\w+ [TW] (.*)", symbols, re.MULTILINE)
        assert exported and all("get_isa_table<" in symbol for symbol in exported), source.name
