"""Cached environments on top of the current one, for large or conflicting packages."""

import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from onnxopt.custom_ops.support.cache import get_cache_root, hash_contents

OPTIMUM_REQUIREMENTS = (
    "diffusers==0.35.2",  # Optimum would import the suite's, which needs a newer huggingface-hub
    "optimum-onnx==0.1.0",
    "sentence-transformers==5.7.0",
    "torch==2.13.0",
    "transformers==4.57.6",
)
# Before upgrading, review the network settings in tests/integrations/test_ray_serve.py.
RAY_REQUIREMENTS = (
    "jinja2",  # ray.serve imports it, but the `serve` extra does not declare it
    "ray[serve]==2.58.2",
)


def create_environment(requirements: Sequence[str]) -> Path:
    """Returns its interpreter, which also imports the current environment's packages."""
    base = sysconfig.get_path("purelib")
    # Not `get_or_build`, which would move the environment and hash its gigabyte on every use.
    directory = get_cache_root() / "environments" / hash_contents(base, sys.version, *requirements)
    python, marker = directory / "bin/python", directory / "complete"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            venv.create(directory, clear=True, symlinks=True)
            site = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
            (site / "base.pth").write_text(f"import site; site.addsitedir({base!r})\n")
            options = "--quiet", "--no-compile", "--no-warn-conflicts"
            subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
            marker.touch()
    return python
