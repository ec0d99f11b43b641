"""Running the command line on the emulator."""

import json
import subprocess
import sys

import numpy as np
import onnx

import onnxopt
from onnxopt.checking.run_check import CUDA_REGION_RUN_COUNT
from onnxopt.custom_ops import emulator
from tests.support.models import make_padded_feed

ONNXOPT = [sys.executable, "-m", "onnxopt"]
# For tests that count a model's launches, to which the forced kernel variants would add.
ONNXOPT_WITHOUT_VARIANT_CHECK = [
    sys.executable,
    "-c",
    "from onnxopt.cli import app as cli; from onnxopt.checking import checker; "
    "checker.check_variants = lambda *arguments: (); cli.main()",
]


def optimize_on_emulator(path, arch, directory, monkeypatch, *options):
    """Returns the kernel launches of one run: the check repeats it if the model has regions."""
    monkeypatch.setenv(emulator.LOG_VARIABLE, str(directory / "launches"))
    np.savez(directory / "inputs.npz", **make_padded_feed(onnx.load(path)))
    options = [*options, "--inputs", directory / "inputs.npz", "--json", directory / "report.json"]
    optimize = [*ONNXOPT_WITHOUT_VARIANT_CHECK, "optimize", path, directory / "out.onnx", *options]
    subprocess.run([*ONNXOPT, "emulate", "--arch", arch, "--", *optimize], check=True)

    check = json.loads((directory / "report.json").read_text())["check"]
    assert (check["passed"], check["ran_on"], check["samples"]) == (True, "emulator", 1)
    launches = emulator.read_launches(directory / "launches")
    if regions := onnxopt.explain(directory / "out.onnx", device="cpu").regions:
        assert not any(region.packing_mask for region in regions), "the check adds a packed run"
        run_length, remainder = divmod(len(launches), CUDA_REGION_RUN_COUNT)
        kernels = [launch.kernel for launch in launches]
        assert not remainder and kernels == kernels[:run_length] * CUDA_REGION_RUN_COUNT
        launches = launches[:run_length]
    assert {launch.dependent for launch in launches} == {arch == "sm_90"}
    return launches
