"""Run parts as child processes, so that a crash or a hang costs only that part."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

from bundle.parts import RESULT, Command, Part

GRACE_SECONDS = 2

Status = Literal["passed", "failed", "timed out", "interrupted", "skipped"]

# Parts have process groups of their own, which an interrupt from the terminal does not reach.
interrupted = threading.Event()


@dataclass(frozen=True)
class PartResult:
    name: str
    status: Status
    seconds: float
    log: str
    result: object = None


def run_part(
    part: Part, seconds: float, directory: Path, environment: Mapping[str, str]
) -> PartResult:
    if part.skip_reason:
        return PartResult(part.name, "skipped", 0, part.skip_reason)
    if seconds <= 0:
        return PartResult(part.name, "skipped", 0, "no time is left; name this part in another run")
    log_file, result_file = directory / f"{part.name}.log", directory / f"{part.name}.json"
    start = time.monotonic()
    status: Status = "passed"
    with log_file.open("a") as log:
        for command in part.commands:
            filled = tuple(
                str(result_file) if argument == RESULT else argument for argument in command
            )
            status = _run_command(
                filled, start + seconds - time.monotonic(), directory, environment, log
            )
            if status != "passed":
                break
    elapsed = round(time.monotonic() - start, 1)
    result = None
    with contextlib.suppress(FileNotFoundError, ValueError):  # missing, or truncated by the timeout
        result = json.loads(result_file.read_text())
    return PartResult(part.name, status, elapsed, log_file.read_text(errors="replace"), result)


def _run_command(
    command: Command, seconds: float, directory: Path, environment: Mapping[str, str], log: TextIO
) -> Status:
    try:
        child = subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    except OSError as error:
        print(f"{command[0]} does not start: {error.strerror}", file=log, flush=True)
        return "failed"
    deadline = time.monotonic() + seconds
    try:
        while (exit_status := child.poll()) is None:
            if interrupted.wait(0.02):
                return "interrupted"
            if time.monotonic() > deadline:
                child.send_signal(signal.SIGINT)  # pytest then prints the failures so far
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(GRACE_SECONDS)
                return "timed out"
    finally:
        # With its descendants, which would otherwise disturb the benchmarks that follow.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
            child.wait(2)
    if exit_status < 0:
        print(f"Ended by signal {-exit_status}", file=log, flush=True)
    return "failed" if exit_status else "passed"
