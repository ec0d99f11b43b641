"""`onnxopt build`, and its output in a C program without Python, a compiler or a cache."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt import OnnxoptError
from onnxopt.api import build as build_api
from onnxopt.custom_ops import emulator
from tests.support.c_api import get_c_api_header, needs_header
from tests.support.deployment import make_library_only_model, make_original_model
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec
from tests.support.running import open_session

DATA = Path(__file__).parents[1] / "data"
ARCHITECTURES = ["sm_80", "sm_90"]
X = np.random.default_rng(0).standard_normal((5, 32), np.float32)


def run_build_command(*arguments):
    command = [sys.executable, "-P", "-m", "onnxopt", "build", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(make_library_only_model(), path := tmp_path_factory.mktemp("model") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def build_directory(model, tmp_path_factory):
    """Moved after it was written, as it would be to another host."""
    parent = tmp_path_factory.mktemp("built")
    process = run_build_command(
        model, parent / "new/directory", *(f"--arch={name}" for name in ARCHITECTURES)
    )
    assert process.returncode == 0 and "the CPU and sm_80, sm_90" in process.stdout, process.stderr
    return (parent / "new/directory").rename(parent / "déployé here")


@pytest.fixture
def directory_copy(build_directory, tmp_path):
    return shutil.copytree(build_directory, tmp_path / "copy")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    directory = tmp_path_factory.mktemp("program")
    for library in (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime*.so*"):
        name = "libonnxruntime.so.1" if "providers" not in library.name else library.name
        (directory / name).symlink_to(library)
    source, output = Path(__file__).with_name("run_model.c"), directory / "run_model"
    options = ["-Wall", "-Werror", f"-I{get_c_api_header().parent}", f"-Wl,-rpath,{directory}"]
    subprocess.run(
        ["cc", *options, source, directory / "libonnxruntime.so.1", "-o", output], check=True
    )
    return output


def run_in_c(program, directory, model, arch=None, **variables):
    """The program has no PATH, and its HOME can be neither read nor written."""
    environment = {"HOME": "/dev/null", "ORT_DISABLE_TELEMETRY": "1", **variables}
    if arch:
        emulated = emulator.environment(arch)
        environment |= {
            name: emulated[name] for name in ("LD_LIBRARY_PATH", emulator.ARCH_VARIABLE)
        }
    command = [
        program,
        directory / "libonnxopt.so",
        model,
        "cuda" if arch else "cpu",
        *map(str, X.shape),
    ]
    return subprocess.run(command, input=X.tobytes(), env=environment, capture_output=True)


@needs_header
@pytest.mark.parametrize("arch", [None, *ARCHITECTURES])
def test_build_runs_in_c_program(program, build_directory, model, arch, tmp_path):
    log = tmp_path / "launches"
    process = run_in_c(program, build_directory, model, arch, **{emulator.LOG_VARIABLE: log})
    assert process.returncode == 0, process.stderr.decode()
    [expected] = open_session(make_original_model()).run(None, {"x": X})
    actual = np.frombuffer(process.stdout, np.float32).reshape(expected.shape)
    assert compute_relative_error(actual, expected) < (2e-3 if arch else 1e-5)
    ops = [launch.kernel.split("_")[1] for launch in emulator.read_launches(log)]
    assert ops == (["linear", "norm"] if arch else [])


@needs_header
def test_build_ignores_cache_for_missing_architecture(program, directory_copy, model, tmp_path):
    (tmp_path / "kernels").mkdir()
    (directory_copy / "kernels/sm_80").rename(tmp_path / "kernels/sm_80")
    process = run_in_c(program, directory_copy, model, "sm_80", ONNXOPT_CACHE_DIR=tmp_path)
    assert process.returncode == 1
    assert b"run `onnxopt build MODEL DIR --arch sm_80`" in process.stderr


def test_build_is_relocatable_and_reproducible(build_directory, model, tmp_path):
    rebuilt = onnxopt.build(model, tmp_path / "again", arch=ARCHITECTURES[::-1])
    assert (
        rebuilt
        == build_api.read_build(build_directory)
        == onnxopt.check_build(model, build_directory)
    )
    assert str(tmp_path) not in (tmp_path / "again/manifest.json").read_text()


def test_build_replaces_previous_build(directory_copy, model):
    assert onnxopt.build(model, directory_copy, device="cpu").kernels == {}
    assert sorted(path.name for path in directory_copy.iterdir()) == [
        "libonnxopt.so",
        "manifest.json",
    ]
    assert list(directory_copy.parent.iterdir()) == [directory_copy]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("step", ["copy", "rename"])
def test_build_failure_keeps_previous_build(directory_copy, model, monkeypatch, failure, step):
    owner = shutil if step == "copy" else Path
    original_function = getattr(owner, step)

    def fail_call(source, target):
        if step == "copy" or source.name == "new":
            raise failure
        return original_function(source, target)

    monkeypatch.setattr(owner, step, fail_call)
    with pytest.raises((KeyboardInterrupt, OnnxoptError)):
        onnxopt.build(model, directory_copy, device="cpu")
    assert list(onnxopt.check_build(model, directory_copy).kernels) == ARCHITECTURES
    assert list(directory_copy.parent.iterdir()) == [directory_copy]


def test_build_never_deletes_user_files(directory_copy, model, tmp_path, monkeypatch):
    (notes := directory_copy / "kernels/notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for target, message in [
        (directory_copy, "holds kernels/notes.txt, which no build wrote"),
        (notes.parent, "which no build wrote"),
        (notes, "is a file"),
        (".", "working directory"),
    ]:
        with pytest.raises(OnnxoptError, match=message):
            onnxopt.build(model, target, device="cpu")
    assert notes.read_text() == "mine"


def test_build_rejects_unoptimized_model(tmp_path):
    with pytest.raises(OnnxoptError, match="no fused nodes"):
        onnxopt.build(make_original_model(), tmp_path / "build")
    assert not list(tmp_path.iterdir())


def test_check_build_detects_corrupt_and_missing_kernels(directory_copy, model):
    with pytest.raises(OnnxoptError, match=r"no sm_86 kernel .*\n.*--arch sm_86"):
        onnxopt.check_build(model, directory_copy, arch="sm_86")
    with pytest.raises(OnnxoptError, match="no sm_80 kernel linear-f32-f32-f32-k3-n4"):
        onnxopt.check_build(LinearCase(make_linear_spec(3, 4)).make_model(), directory_copy)
    fatbin = next(directory_copy.rglob("*.fatbin"))
    fatbin.write_bytes(fatbin.read_bytes()[::-1])
    process = run_build_command(model, directory_copy, "--check")
    assert process.returncode == 2 and f"{fatbin} is missing or corrupt" in process.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"onnxopt_build": 2}, "Upgrade onnxopt"),
        ({"onnxopt_build": "1"}, "corrupt"),
        ({"files": {"libonnxopt.so": "", "../elsewhere": ""}}, "corrupt"),
        ({"files": {}}, "corrupt"),
        ({"kernels": ["sm_80"]}, "corrupt"),
        ({"kernels": {"sm_80": [[]]}}, "corrupt"),
        ({"ops": ["Norm"]}, "too old for Linear"),
    ],
)
def test_check_build_rejects_invalid_manifest(directory_copy, model, change, message):
    path = directory_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(OnnxoptError, match=message):
        onnxopt.check_build(model, directory_copy)


def test_build_directory_version_1_opens(tmp_path):
    """Never regenerate the sample. Text stands in for its machine code, which no test loads."""
    directory, model = shutil.copytree(DATA / "build_1", tmp_path / "old"), DATA / "opset_1.onnx"
    stored = onnxopt.check_build(model, directory, arch="sm_90")
    assert (stored.onnxopt_build, stored.onnxopt_version, stored.opset) == (1, "0.1.0", 1)
    assert (
        onnxopt.build(model, directory, device="cpu") == build_api.read_build(directory) != stored
    )
