"""Convolutional networks and reduced precisions in onnxruntime's CUDA provider, on the emulator."""

import json

import numpy as np
import onnx
import pytest

from tests.checking.test_int8_files import make_convolutions, make_quantized_model
from tests.support.builder import Builder
from tests.support.emulation import optimize_on_emulator
from tests.support.models import make_encoder_case
from tests.support.networks import add_small_resnet


def make_resnet(dtype):
    """The stem, a basic block, and bottlenecks with and without a projection."""
    b = Builder(17, dtype, sizes=[{"n": 1}])
    return b.build_case(add_small_resnet(b, b.input("n", 3, 28, 20))).model


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", np.float16), ("sm_80", np.float32)])
def test_resnet_takes_one_launch_per_layer(arch, dtype, tmp_path, monkeypatch):
    onnx.save(make_resnet(dtype), tmp_path / "in.onnx")
    launches = optimize_on_emulator(tmp_path / "in.onnx", arch, tmp_path, monkeypatch)
    convolutions, pools, head = 1 + 2 + 4 + 3, 2, 1
    assert len(launches) == convolutions + pools + head


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", "5e-2"), ("fp8", "0.2"), ("int8", "5e-2")]
)
def test_encoder_runs_in_reduced_precision(precision, tolerance, tmp_path, monkeypatch):
    onnx.save(make_encoder_case().model, tmp_path / "in.onnx")
    monkeypatch.setattr(
        "tests.support.emulation.make_padded_feed", lambda _: make_encoder_case().feeds[1]
    )
    options = "--precision", precision, "--tolerance", tolerance
    launches = optimize_on_emulator(tmp_path / "in.onnx", "sm_90", tmp_path, monkeypatch, *options)
    nodes = json.loads((tmp_path / "report.json").read_text())["precision"]["nodes"]
    assert [node["precision"] for node in nodes if node["op"] == "Linear"] == [precision] * 4
    assert len(launches) == 7 + 4 * (precision != "bf16")  # a kernel quantizes each Linear's input


def test_qdq_convolutions_run_on_integer_tensor_cores(tmp_path, monkeypatch):
    onnx.save(make_quantized_model("qdq_conv"), tmp_path / "in.onnx")
    feed = make_convolutions()[1][0]
    monkeypatch.setattr("tests.support.emulation.make_padded_feed", lambda _: feed)
    launches = optimize_on_emulator(tmp_path / "in.onnx", "sm_75", tmp_path, monkeypatch)
    assert [launch.kernel for launch in launches].count("onnxopt_quantize") == 4
