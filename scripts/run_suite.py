#!/usr/bin/env python3
"""Measure onnxopt beside its peers on the suite's models and layers, and print Markdown tables.

A case is `models`, `deployed`, `decoders`, `layers`, or a name or shell pattern such as 'minilm-*'.
Models come from scripts/export_models.py and scripts/export_decoders.py. The exit status is 1 if
any case failed; the others still run.
"""

import argparse
import contextlib
import importlib.metadata
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

from suite.cases import Case, DecoderCase, match_cases
from suite.decoding import measure_decoder_case, prepare_decoder_case
from suite.measuring import CaseResult, measure_case, prepare_case
from suite.preparation import Settings
from suite.publishing import publish_suite
from suite.report import format_markdown
from suite.timing_lock import TimingLock

from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.io.models import require_writable
from onnxopt.profiling.hardware import get_timing_hardware
from onnxopt.runtime.devices import select_device

CHECKOUT = Path(__file__).resolve().parent.parent
PACKAGES = ("onnxopt", "onnxruntime-gpu", "onnxruntime", "openvino", "torch")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_option = parser.add_argument
    add_option("cases", nargs="*", help="default: all")
    add_option("--list", action="store_true", help="print the names of the cases")
    add_option("--device", choices=["cpu", "cuda"], default="cpu")
    add_option("--threads", type=int, help="for every backend; default: each one's own default")
    add_option(
        "--export",
        choices=["dynamo", "ts", "dynamo_half", "ts_half"],
        help="default: dynamo on the CPU, dynamo_half on CUDA; layers take its precision",
    )
    add_option("--models", type=Path, default=CHECKOUT / "models")
    add_option("--seconds", type=float, default=1, help="of timed runs for each backend and model")
    add_option("--minutes", type=float, default=math.inf, help="start no case after this long")
    add_option("--without", action="append", default=[], help="backends, such as 'OpenVINO*'")
    add_option("--no-memory", action="store_true", help="skip measuring memory and start-up")
    add_option("--json", type=Path, help="written again after each case")
    add_option("--resume", action="store_true", help="skip the cases that --json has, unless named")
    add_option("--publish", action="store_true", help="then put the results in docs/")
    add_option("--optimized", type=Path, help="keep optimized models here, and use those that are")
    add_option("--prepare", action="store_true", help="only fill the --optimized directory")
    add_option("--lock", type=Path, help="processes that share this file time one at a time")
    add_option(
        "--rehearse", action="store_true", help="tiny shapes and no timings, for the emulator"
    )
    arguments = parser.parse_args()

    for pattern in arguments.cases:
        if not match_cases(pattern, arguments.device):
            parser.error(f"no case matches {pattern} on this device; --list names them")
    if arguments.prepare and not arguments.optimized:
        parser.error("--prepare needs --optimized")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be positive")
    return arguments


def get_installed_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def run_cases(
    cases: Sequence[Case | DecoderCase], settings: Settings, arguments: argparse.Namespace
) -> int:
    lock = TimingLock(arguments.lock) if arguments.lock else None
    device = select_device(settings.device)
    hardware = None if settings.is_dry_run else get_timing_hardware(device, settings.threads)
    suite: dict[str, Any] = {
        "ran_on": str(device),
        "hardware": hardware and {"name": hardware.name},
        "export": settings.export,
        "versions": get_installed_versions(),
    }
    results = read_previous_results(arguments.json, suite) if arguments.resume else {}
    if not arguments.cases:
        cases = [case for case in cases if results.get(case.name, {"failure": True})["failure"]]
    if arguments.json:
        require_writable(arguments.json)

    order = {case.name: index for index, case in enumerate(match_cases("*", settings.device))}
    suite["cases"], start, failures = list(results.values()), time.monotonic(), 0
    for number, case in enumerate(cases, start=1):
        if time.monotonic() - start > 60 * arguments.minutes:
            log_progress(f"No time is left for {case.name} and what follows. Go on with --resume.")
            failures += len(cases) - number + 1
            break
        log_progress(f"[{number}/{len(cases)}, {time.monotonic() - start:.0f} s] {case.name}")
        try:
            if isinstance(case, DecoderCase) and arguments.prepare:
                result = prepare_decoder_case(case, settings)
            elif isinstance(case, DecoderCase):
                result = measure_decoder_case(case, settings, hardware, lock)
            elif arguments.prepare:
                result = prepare_case(case, settings)
            else:
                result = measure_case(case, settings, hardware, lock)
        except Exception as error:  # the other cases are still worth having
            result = CaseResult(case.name, format_one_line(error))
        if result.failure:
            failures += 1
            log_progress(result.failure)
        results[case.name] = asdict(result)
        suite["cases"] = sorted(results.values(), key=lambda item: order.get(item["name"], 0))
        if arguments.json and not arguments.prepare:
            write_json(suite, arguments.json)
    if not arguments.prepare:
        print(format_markdown(suite), flush=True)
    if arguments.publish:
        publish_suite(suite, CHECKOUT / "docs/reference")
    log_progress(f"{len(cases) - failures} of {len(cases)} cases done")
    return int(failures > 0)


def read_previous_results(path: Path, setup: dict[str, Any]) -> dict[str, Any]:
    if not path.exists():
        return {}
    previous = json.loads(path.read_bytes())
    if differing := [key for key in setup if previous.get(key) != setup[key]]:
        raise OnnxoptError(f"{path} differs from this run in its {differing[0]}. Drop --resume.")
    return {case["name"]: case for case in previous["cases"]}


def log_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main() -> int:
    arguments = parse_arguments()
    on_cpu = arguments.device == "cpu"
    patterns = arguments.cases or ["*"]
    selected = (case for pattern in patterns for case in match_cases(pattern, arguments.device))
    cases = list(
        dict.fromkeys(case.make_tiny() if arguments.rehearse else case for case in selected)
    )
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0
    with tempfile.TemporaryDirectory(prefix="onnxopt-suite-") as temp_directory:
        settings = Settings(
            device=arguments.device,
            threads=arguments.threads,
            export=arguments.export or ("dynamo" if on_cpu else "dynamo_half"),
            models=arguments.models,
            optimized=arguments.optimized or Path(temp_directory),
            seconds=arguments.seconds,
            memory=not arguments.no_memory,
            is_dry_run=arguments.rehearse,
            without=tuple(arguments.without),
        )
        try:
            return run_cases(cases, settings, arguments)
        except OnnxoptError as error:
            print(error, file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main())
