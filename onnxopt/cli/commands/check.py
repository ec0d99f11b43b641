"""`onnxopt check`."""

from pathlib import Path
from typing import Annotated

import typer

import onnxopt
from onnxopt.cli.options import (
    Device,
    Inputs,
    Json,
    PaddedOutputs,
    Shape,
    Threads,
    Tolerance,
    Verbose,
    parse_shapes,
    parse_tolerances,
    require_json_path,
)
from onnxopt.cli.output import CHECK_FAILED, print_result, show_progress


def check(
    reference: Annotated[Path, typer.Argument(metavar="A")],
    candidate: Annotated[Path, typer.Argument(metavar="B")],
    device: Device = "auto",
    inputs: Inputs = None,
    shape: Shape = None,
    tolerance: Tolerance = None,
    padded_outputs: PaddedOutputs = None,
    threads: Threads = None,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Compare B's outputs with those of the reference A."""
    from onnxopt.cli import reports

    require_json_path(json, reference, candidate, inputs=inputs)
    with show_progress() as progress:
        result = onnxopt.check(
            reference,
            candidate,
            device=device,
            inputs=inputs,
            shapes=parse_shapes(shape),
            tolerance=parse_tolerances(tolerance),
            padded_outputs=padded_outputs,
            threads=threads,
            progress=progress,
        )
    print_result(reports.render_check(result), result, json)
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)
