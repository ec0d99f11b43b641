"""`onnxopt optimize`."""

from pathlib import Path
from typing import Annotated

import typer

import onnxopt
from onnxopt.cli.options import (
    Arch,
    Device,
    Inputs,
    Json,
    PaddedOutputs,
    Precision,
    Shape,
    Skip,
    Threads,
    Tolerance,
    Verbose,
    parse_shapes,
    parse_tolerances,
    require_json_path,
)
from onnxopt.cli.output import print_result, report_check_failure
from onnxopt.profiling.timing import DEFAULT_TUNE_BUDGET


def optimize(
    source: Annotated[Path, typer.Argument(metavar="IN")],
    target: Annotated[Path, typer.Argument(metavar="OUT")],
    device: Device = "auto",
    arch: Arch = None,
    inputs: Inputs = None,
    shape: Shape = None,
    tolerance: Tolerance = None,
    precision: Precision = None,
    padded_outputs: PaddedOutputs = None,
    skip: Skip = None,
    threads: Threads = None,
    tune_budget: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Time for tuning on a GPU. 0 turns tuning off."),
    ] = DEFAULT_TUNE_BUDGET,
    measure: Annotated[
        bool, typer.Option(help="Report the latency before and after optimization.")
    ] = True,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Rewrite, tune and compile kernels, check against IN, write OUT, then time both.

    IN is an ONNX file, or a directory with ONNX files, configuration and tokenizer files.
    """
    from onnxopt.cli import reports

    require_json_path(json, source, target, inputs=inputs)
    optimize_source = onnxopt.optimize_directory if source.is_dir() else onnxopt.optimize
    with report_check_failure(target, json) as progress:
        result = optimize_source(
            source,
            target,
            device=device,
            arch=arch,
            inputs=inputs,
            shapes=parse_shapes(shape),
            tolerance=parse_tolerances(tolerance),
            precision=precision,
            padded_outputs=padded_outputs or "keep",
            skip=skip or (),
            threads=threads,
            tune_budget=tune_budget,
            measure=measure,
            progress=progress,
        )
    if isinstance(result, dict):
        print_result(reports.render_optimize_directory(result, target), result, json)
    else:
        print_result(reports.render_optimize(result, target), result, json)
