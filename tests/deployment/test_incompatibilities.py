"""A model that cannot run gets an error with a hint, and `doctor` detects it beforehand."""

import ctypes
import subprocess
import sys

import onnx
import pytest
from onnx import helper

import onnxopt
from onnxopt import OnnxoptError
from onnxopt.api import doctor
from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.cuda.planning import kernel_cache
from onnxopt.custom_ops.schema import DOMAIN, OPSET_VERSION
from onnxopt.rewrites.definitions import attach_definitions
from onnxopt.runtime import devices
from tests.support.op_cases import OP_CASES
from tests.support.running import open_session

LINEAR = OP_CASES["linear"]


@pytest.fixture
def model():
    attach_definitions(model := LINEAR.make_model())
    return model


def increment_opset(model):
    next(entry for entry in model.opset_import if entry.domain == DOMAIN).version += 1


def add_unknown_attribute(model):
    model.graph.node[0].attribute.append(helper.make_attribute("sparsity", 2))


def set_unknown_op_type(model):
    model.graph.node[0].op_type = "Scan3000"


@pytest.mark.parametrize("change", [increment_opset, add_unknown_attribute, set_unknown_op_type])
def test_entry_points_reject_newer_model(model, change, tmp_path):
    change(model)
    onnx.save(model, path := tmp_path / "newer.onnx")
    for call in (
        lambda: onnxopt.session(path, device="cpu"),
        lambda: onnxopt.library_path(path, arch="sm_90"),
        lambda: onnxopt.explain(path),
        lambda: onnxopt.build(path, tmp_path / "build"),
    ):
        with pytest.raises(OnnxoptError, match="Upgrade onnxopt"):
            call()
    finding = doctor._run_probe("model", lambda: doctor._probe_model(path, None))
    assert finding.status == "problem" and "Upgrade onnxopt" in finding.cure


def test_library_rejects_node_of_newer_opset(model):
    increment_opset(model)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", OPSET_VERSION + 1))
    with pytest.raises(Exception, match=rf"'linear' needs op set {OPSET_VERSION + 1} .* upgrade"):
        open_session(model, library=True)


def test_runtime_without_overloads_fails_instead_of_running_wrong_function(model):
    for function in model.functions[0], model.functions[-1]:
        without_overloads = onnx.ModelProto(
            ir_version=10, opset_import=model.opset_import, graph=model.graph
        )
        without_overloads.functions.append(function)
        without_overloads.functions[0].overload = without_overloads.graph.node[0].overload = ""
        with pytest.raises(Exception, match=r"NeedsFunctionOverloads|formal parameters|input size"):
            open_session(without_overloads)


def test_library_rejects_old_onnxruntime(tmp_path):
    """The mock has only the first function of the table, which is all that API version 1 needs."""
    messages, pointer = [], ctypes.c_void_p
    create_status = ctypes.CFUNCTYPE(pointer, ctypes.c_int, ctypes.c_char_p)(
        lambda code, message: messages.append(message) or 1
    )
    table = (pointer * 1)(ctypes.cast(create_status, pointer))
    get_api = ctypes.CFUNCTYPE(pointer, ctypes.c_uint32)(
        lambda version: ctypes.addressof(table) if version <= 17 else None
    )
    # The test needs a separately loaded copy of the library.
    onnxopt.build(LINEAR.make_model(), tmp_path / "copy", device="cpu")
    register = ctypes.CDLL(tmp_path / "copy/libonnxopt.so").RegisterCustomOps
    assert register(None, (pointer * 2)(ctypes.cast(get_api, pointer))) == 1
    assert b"onnxruntime is too old; upgrade" in messages[0]


@pytest.mark.parametrize(
    ("gpu", "device", "expected_hint"),
    [
        (Gpu("V100", "sm_70", 80, 1530, (13, 0)), "cuda", "sm_75 or later.\nUse --device cpu"),
        (Gpu("NVIDIA A100", "sm_80", 108, 1410, (12, 4)), "cuda", "driver 580"),
        (None, "cuda", "No CUDA device"),
    ],
)
def test_session_does_not_fall_back_to_cpu(model, monkeypatch, gpu, device, expected_hint):
    monkeypatch.setattr(devices, "get_gpu", lambda index: gpu)
    with pytest.raises(OnnxoptError, match=expected_hint):
        onnxopt.session(model, device=device)


def test_doctor_detects_missing_or_corrupt_kernel_and_hint_fixes_it(model, tmp_path, monkeypatch):
    onnx.save(model, path := tmp_path / "model.onnx")
    gpu = Gpu("NVIDIA H100", "sm_90", 132, 1980, (13, 0))
    monkeypatch.setattr(kernel_cache, "get_cache_root", lambda: tmp_path)
    for corrupted_pattern in None, "*.fatbin", "*.plan":
        if corrupted_pattern:
            [file] = tmp_path.rglob(corrupted_pattern)
            file.write_bytes(file.read_bytes()[::-1])
        with pytest.raises(OnnxoptError, match=r"no current sm_90 kernel linear.*\n.*library_path"):
            doctor._probe_model(path, gpu)
        onnxopt.library_path(path, arch="sm_90")
        assert doctor._probe_model(path, gpu) == "1 fused nodes, with kernels for sm_90"


def test_doctor_command_checks_model(model, tmp_path):
    increment_opset(model)
    onnx.save(model, path := tmp_path / "newer.onnx")
    command = [sys.executable, "-P", "-m", "onnxopt", "doctor", path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and f"op set {OPSET_VERSION + 1}" in process.stdout
