import subprocess
import sys
from pathlib import Path

import pytest

from onnxopt.custom_ops.cuda.jit import compiler
from onnxopt.custom_ops.cuda.jit.compiler import (
    CompileError,
    compile_all,
    compile_fatbin,
    parse_arch,
    read_compiler_log,
)
from onnxopt.custom_ops.cuda.jit.toolkit import Toolkit, find_toolkit, run_tool
from onnxopt.custom_ops.support.errors import OnnxoptError

FILL_KERNEL = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }\n'


def make_fill_kernel(value):
    return FILL_KERNEL.replace("VALUE", str(value))


@pytest.fixture
def fake_worker(empty_cache, monkeypatch):
    """Replaces PyCUDA where only the caching is under test. Returns the compiled sources."""
    compiled = []

    def run_job(job):
        compiled.append(job["arguments"]["source"])
        Path(job["output"]).write_text(compiled[-1])
        return subprocess.CompletedProcess([], 0, "")

    monkeypatch.setattr(compiler, "_run_worker", run_job)
    return compiled


@pytest.mark.parametrize(("arch", "target"), [("sm_80", "sm_80"), ("sm_90", "sm_90a")])
def test_fatbin_has_sass_and_uncompressed_ptx(empty_cache, arch, target):
    fatbin = compile_fatbin(make_fill_kernel(1), arch)
    assert f".target {target}\n".encode() in fatbin.read_bytes()
    assert f"{target}.cubin" in run_tool(
        [find_toolkit().find_tool("cuobjdump"), "--list-elf", fatbin]
    )
    assert "0 bytes spill stores" in read_compiler_log(fatbin)


def test_compile_loads_neither_pycuda_nor_stub_into_caller(empty_cache):
    script = f"""
import os, sys
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
before = dict(os.environ)
assert compile_fatbin({make_fill_kernel(2)!r}, "sm_80").stat().st_size
assert "pycuda" not in sys.modules and dict(os.environ) == before
assert "libcuda" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    assert not list(empty_cache.rglob("libcuda.so.1"))


def test_compile_error_names_first_error_and_is_not_cached(empty_cache):
    with pytest.raises(CompileError, match='"unheard_of" is undefined') as error:
        compile_fatbin(make_fill_kernel("unheard_of"), "sm_80")
    assert len(str(error.value).splitlines()) == 2
    assert "1 error detected" in error.value.log
    assert not list(empty_cache.rglob("*.fatbin"))


def test_compile_tracks_nested_headers(empty_cache, tmp_path, monkeypatch):
    root = tmp_path / "custom ops"
    (root / "common").mkdir(parents=True)
    (root / "common/outer.h").write_text('#include "inner.h"\n')
    monkeypatch.setattr(compiler, "INCLUDE_ROOT", root)
    for value in (123454321, 987656789):
        (root / "common/inner.h").write_text(f"constexpr int kValue = {value};\n")
        fatbin = compile_fatbin('#include "common/outer.h"\n' + make_fill_kernel("kValue"), "sm_80")
        assert str(value).encode() in fatbin.read_bytes()


def test_read_project_headers_handles_cycles(tmp_path, monkeypatch):
    (tmp_path / "a.h").write_text("#include <b.h>\n#include <cstdint>\n")
    (tmp_path / "b.h").write_text('  #  include "a.h"\n')
    (tmp_path / "unused.h").touch()
    monkeypatch.setattr(compiler, "INCLUDE_ROOT", tmp_path)
    assert [path.name for path in compiler.read_project_headers('#include "a.h"')] == ["a.h", "b.h"]


def test_cache_key_covers_all_compiler_inputs(fake_worker, monkeypatch):
    fatbins = [
        compile_fatbin("a", "sm_80"),
        compile_fatbin("b", "sm_80"),
        compile_fatbin("a", "sm_86"),
        compile_fatbin("a", "sm_80", ["-DFLAG"]),
    ]
    assert compile_fatbin("a", "sm_80") == fatbins[0]
    toolkit = find_toolkit()
    monkeypatch.setattr(
        compiler, "find_toolkit", lambda: Toolkit(toolkit.nvcc, toolkit.include, "99.0")
    )
    fatbins.append(compile_fatbin("a", "sm_80"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    fatbins.append(compile_fatbin("a", "sm_80"))
    assert len(set(fatbins)) == len(fake_worker) == 6


def test_compile_all_keeps_the_order_and_builds_each_source_once(fake_worker):
    progress_calls = []
    fatbins = compile_all("abac", "sm_90", lambda *step: progress_calls.append(step))
    assert [fatbin.read_text() for fatbin in fatbins] == list("abac")
    assert sorted(fake_worker) == list("abc")
    assert progress_calls == [(1, 3), (2, 3), (3, 3)]
    assert compile_all([], "sm_90") == []


@pytest.mark.parametrize("arch", ["sm_70", "90", "sm_90a", "sm_090", "sm_90\n", "sm_90 -G", ""])
def test_parse_arch_rejects_unsupported_architecture(arch):
    with pytest.raises(OnnxoptError, match="sm_75 or a later one"):
        parse_arch(arch)


def test_compile_lists_architectures_that_nvcc_supports(empty_cache):
    with pytest.raises(OnnxoptError, match=r"cannot compile for sm_85.\nName one of sm_75, sm_80"):
        compile_fatbin(make_fill_kernel(1), "sm_85")


def test_compile_with_broken_pycuda_names_install_command(empty_cache, tmp_path, monkeypatch):
    (tmp_path / "pycuda.py").write_text("raise ImportError('undefined symbol: cuOld')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(OnnxoptError, match=r"cuOld.\nRun: onnxopt doctor --install-cuda"):
        compile_fatbin(make_fill_kernel(1), "sm_80")
