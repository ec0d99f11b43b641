"""`onnxopt tune`."""

from pathlib import Path
from typing import Annotated

import typer

import onnxopt
from onnxopt.cli.options import (
    Device,
    Inputs,
    Json,
    Shape,
    Skip,
    Threads,
    Verbose,
    parse_shapes,
    require_json_path,
)
from onnxopt.cli.output import CHECK_FAILED, exit_with_error, print_result, show_progress
from onnxopt.profiling.timing import DEFAULT_BUDGET


def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    device: Device = "auto",
    inputs: Inputs = None,
    shape: Shape = None,
    skip: Skip = None,
    threads: Threads = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="When to stop starting new measurements.")
    ] = DEFAULT_BUDGET,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Measure kernels and fusions here, and remember the best."""
    from onnxopt.cli.tune_report import render_tune

    require_json_path(json, model, inputs=inputs)
    with show_progress() as progress:
        result = onnxopt.tune(
            model,
            device=device,
            inputs=inputs,
            shapes=parse_shapes(shape),
            skip=skip or (),
            threads=threads,
            budget=budget,
            progress=progress,
        )
    print_result(render_tune(result), result, json)
    if not result.passed:
        exit_with_error(
            "A kernel variant gave a wrong result, and was not chosen. Please report it.",
            CHECK_FAILED,
        )
