"""The command-line options by which a measurement names the suite's optimized models."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from suite.cases import ModelCase, match_cases
from suite.preparation import PreparedCase, Settings

from onnxopt.custom_ops import emulator


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="+", help="as for run_suite.py, in float16")
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--optimized", type=Path, default=Path("optimized"))
    parser.add_argument("--json", type=Path, required=True)


def prepare_cases(arguments: argparse.Namespace) -> Iterator[tuple[ModelCase, PreparedCase]]:
    is_dry_run = emulator.is_active()
    settings = Settings(
        "cuda", None, "dynamo_half", arguments.models, arguments.optimized, is_dry_run=is_dry_run
    )
    cases = (case for pattern in arguments.cases for case in match_cases(pattern, "cuda"))
    for case in dict.fromkeys(case.make_tiny() if is_dry_run else case for case in cases):
        assert isinstance(case, ModelCase), f"{case.name} is not a model"
        yield case, PreparedCase(case, settings)
