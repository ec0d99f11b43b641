"""onnxruntime's real C header, which no wheel ships, from conda-forge."""

import shutil
import subprocess

import pytest

from onnxopt.custom_ops.support.cache import get_or_build

needs_header = pytest.mark.skipif(
    not shutil.which("micromamba"), reason="needs micromamba for the real header"
)


def fetch_headers(directory):
    create = ["micromamba", "create", "-qy", "--no-deps", "-c", "conda-forge", "-p", directory]
    subprocess.run([*create, "onnxruntime-cpp"], check=True)


def get_c_api_header():
    return next(
        get_or_build("tests", "onnxruntime-cpp", fetch_headers).rglob("onnxruntime_c_api.h")
    )
