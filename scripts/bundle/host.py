"""Unpack the bundle, test every kernel and run the benchmarks, in under 10 minutes.

Writes results.json, logs.txt and the tuning records. The exit status is 1 if any part failed.
"""

import argparse
import fnmatch
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from bundle.layout import (
    BUNDLE,
    CHECKOUT,
    HOST_PYTHON,
    ONNXRUNTIME_ARCHIVE,
    SKELETONS,
    SOURCE_DIGEST,
    TINY_SKELETONS,
    WHEEL_ARCHIVE,
    hash_sources,
)
from bundle.parts import Stage, plan_stages
from bundle.runner import PartResult, interrupted, run_part

DRY_RUN_TIMEOUT_SECONDS = 900  # a part's limit on the emulator, which is slow
MAX_LOG_CHARACTERS = 200_000


def find_bundle_problem() -> str | None:
    if sysconfig.get_python_version() != HOST_PYTHON:
        return f"The bundle is for Python {HOST_PYTHON}. Put that first on PATH, as python3."
    if not (BUNDLE / SOURCE_DIGEST).is_file():
        return f"There is no bundle in {BUNDLE}. Pack one with scripts/gpu-bundle."
    if (BUNDLE / SOURCE_DIGEST).read_text() != hash_sources():
        return "The sources have changed since the bundle was packed. Run scripts/gpu-bundle again."
    return None


def unpack_bundle(directory: Path, output_directory: Path, is_dry_run: bool) -> dict[str, str]:
    """Install the bundle under `directory`, and return the environment that uses it."""
    site = directory / "site"
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
    with tarfile.open(BUNDLE / WHEEL_ARCHIVE, "r|xz") as archive:
        archive.extractall(directory / "wheels", filter="data")
    wheels = map(str, (directory / "wheels").iterdir())
    install = [sys.executable, "-m", "pip", "install", *options, f"--target={site}", *wheels]
    subprocess.run(install, check=True)
    with tarfile.open(BUNDLE / ONNXRUNTIME_ARCHIVE, "r|xz") as archive:
        archive.extractall(site, filter="data")
    # Not run in the checkout, whose onnxopt directory would shadow the wheel's.
    for name in ("tests", "scripts", "custom_ops"):  # tests compile against the last
        shutil.copytree(CHECKOUT / name, directory / name)
    shutil.copy(CHECKOUT / "pyproject.toml", directory)
    shutil.copytree(BUNDLE / (TINY_SKELETONS if is_dry_run else SKELETONS), directory / SKELETONS)

    def prepend_paths(variable: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))

    return {
        **os.environ,
        "PATH": prepend_paths("PATH", site / "bin"),
        "PYTHONPATH": os.pathsep.join(map(str, (site, directory / "scripts"))),
        "LD_LIBRARY_PATH": prepend_paths("LD_LIBRARY_PATH", *list_torch_cuda_libraries()),
        "ONNXOPT_CACHE_DIR": str(directory / "cache"),
        "ONNXOPT_TUNING_DIR": str(output_directory.absolute() / "tuned"),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
        "ONNXOPT_TEST_DEVICE": "emulator" if is_dry_run else "gpu",
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }


def list_torch_cuda_libraries() -> list[Path]:
    """onnxruntime borrows the cuBLAS and cuDNN that were installed for torch."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    return [directory for root in roots or () for directory in sorted(Path(root).glob("*/lib"))]


def select_parts(stages: Sequence[Stage], patterns: Sequence[str]) -> list[Stage]:
    def is_selected(name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    return [
        replace(s, parts=tuple(part for part in s.parts if is_selected(part.name))) for s in stages
    ]


def run_stages(
    stages: Sequence[Stage],
    directory: Path,
    environment: Mapping[str, str],
    output_directory: Path,
    is_dry_run: bool,
) -> list[PartResult]:
    outcomes: list[PartResult] = []
    part_names = [part.name for stage in stages for part in stage.parts]
    deadline = time.monotonic()
    for stage in stages:
        deadline += stage.seconds  # also if none of its parts was selected
        seconds = DRY_RUN_TIMEOUT_SECONDS if is_dry_run else deadline - time.monotonic()
        with ThreadPoolExecutor(1 if is_dry_run else max(len(stage.parts), 1)) as pool:
            jobs = [pool.submit(run_part, p, seconds, directory, environment) for p in stage.parts]
            for job in as_completed(jobs):
                outcomes.append(outcome := job.result())
                outcomes.sort(key=lambda item: part_names.index(item.name))
                # Now, in case the whole run is stopped.
                write_results(outcomes, output_directory, is_dry_run)
                print(f"{outcome.name:34}{outcome.status:12}{outcome.seconds:5.0f} s", end="  ")
                print(get_last_line(outcome)[:120], flush=True)
    return outcomes


def get_last_line(outcome: PartResult) -> str:
    return outcome.log.strip().rpartition("\n")[2]


def write_results(outcomes: Sequence[PartResult], output_directory: Path, is_dry_run: bool) -> None:
    parts = {
        outcome.name: {
            "status": outcome.status,
            "seconds": outcome.seconds,
            "last_line": get_last_line(outcome),
            "result": outcome.result,
        }
        for outcome in outcomes
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    results = {"ran_on": "emulator" if is_dry_run else "gpu", "parts": parts}
    (output_directory / "results.json").write_text(json.dumps(results, indent=1))
    logs = (f"=== {o.name}: {o.status}\n{o.log[-MAX_LOG_CHARACTERS:]}\n" for o in outcomes)
    (output_directory / "logs.txt").write_text("".join(logs), encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-bundle run", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["*"], help="names or patterns; default: all")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the emulator")
    default_out = os.environ.get("OUT") or CHECKOUT / "build/gpu-results"
    parser.add_argument("--out", type=Path, default=default_out, help="default: $OUT")
    arguments = parser.parse_args()

    stages = plan_stages(arguments.rehearse)
    for pattern in arguments.parts:
        if not any(stage.parts for stage in select_parts(stages, [pattern])):
            names = ", ".join(part.name for stage in stages for part in stage.parts)
            parser.error(f"no part matches {pattern}; the parts are {names}")
    if reason := find_bundle_problem():
        print(reason, file=sys.stderr)
        return 2

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    with tempfile.TemporaryDirectory(prefix="onnxopt-bundle-") as temp_directory:
        environment = unpack_bundle(Path(temp_directory), arguments.out, arguments.rehearse)
        selected = select_parts(stages, arguments.parts)
        outcomes = run_stages(
            selected, Path(temp_directory), environment, arguments.out, arguments.rehearse
        )
    print(f"Results are in {arguments.out}")
    return int(any(outcome.status not in ("passed", "skipped") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
