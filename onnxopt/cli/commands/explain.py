"""`onnxopt explain`."""

from pathlib import Path
from typing import Annotated

import typer

import onnxopt
from onnxopt.cli.options import (
    Arch,
    Device,
    Json,
    PaddedOutputs,
    Shape,
    Skip,
    Verbose,
    parse_shapes,
    require_json_path,
)
from onnxopt.cli.output import print_result


def explain(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    device: Device = "auto",
    arch: Arch = None,
    padded_outputs: PaddedOutputs = None,
    skip: Skip = None,
    shape: Shape = None,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Say what fuses, into which kernel; what does not, and why."""
    from onnxopt.cli import reports

    require_json_path(json, model)
    result = onnxopt.explain(
        model,
        device=device,
        arch=arch,
        padded_outputs=padded_outputs or "keep",
        skip=skip or (),
        shapes=next(iter(parse_shapes(shape)), None),
    )
    print_result(reports.render_explanation(result, shows_kernels=verbose), result, json)
