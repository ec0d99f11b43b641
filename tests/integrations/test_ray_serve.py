"""The Ray Serve example, on a cluster that has only a loopback interface."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from environments import RAY_REQUIREMENTS, create_environment

import onnxopt
from tests.support.deployment import make_library_only_model, make_original_model
from tests.support.running import assert_close, open_session

# Each replica listens on all interfaces, and no setting changes that. The PID namespace ends every
# Ray process together with the job.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Also read on Linux: the node's address is 127.0.0.1, not that of the route to a public server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray gives its agents 15 s to start, which recompiling their modules would mostly use up.
    "PYTHONDONTWRITEBYTECODE": "",
}


def run_ray_job(directory):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs permission to create user and network namespaces")
    python, job = create_environment(RAY_REQUIREMENTS), Path(__file__).with_name("ray_job.py")
    with tempfile.TemporaryDirectory() as home:  # tmp_path is too long for Ray's socket paths
        # Without this file, Ray queries cloud metadata servers even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | RAY_VARIABLES | {"HOME": home, "RAY_TMPDIR": home}
        command = [*UNSHARE, python, job, directory]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600
        )
    assert process.returncode == 0, process.stderr[-4000:]


def test_two_replicas_run_our_kernels_from_one_build_directory(tmp_path):
    onnx.save(make_library_only_model(), tmp_path / "model.onnx")
    onnxopt.build(tmp_path / "model.onnx", tmp_path / "dist", device="cpu")
    rng = np.random.default_rng(0)
    # Requests go to random replicas, so one is left out with a probability of 2^-63.
    inputs = [rng.standard_normal((1 + index % 7, 32), np.float32) for index in range(64)]
    (tmp_path / "feeds.json").write_text(json.dumps([{"x": x.tolist()} for x in inputs]))

    run_ray_job(tmp_path)

    responses = json.loads((tmp_path / "responses.json").read_text())
    assert len({response["replica"] for response in responses}) == 2
    reference = open_session(make_original_model())
    for x, response in zip(inputs, responses, strict=True):
        assert_close(np.float32(response["outputs"]["y"]), reference.run(None, {"x": x})[0])
