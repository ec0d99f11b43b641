"""`onnxopt unfuse`."""

from pathlib import Path
from typing import Annotated

import typer

import onnxopt
from onnxopt.cli.options import (
    Inputs,
    Json,
    Shape,
    Threads,
    Tolerance,
    Verbose,
    parse_shapes,
    parse_tolerances,
    require_json_path,
)
from onnxopt.cli.output import print_result, report_check_failure


def unfuse(
    source: Annotated[Path, typer.Argument(metavar="IN")],
    target: Annotated[Path, typer.Argument(metavar="OUT")],
    inputs: Inputs = None,
    shape: Shape = None,
    tolerance: Tolerance = None,
    threads: Threads = None,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Go back to standard ONNX, check against IN, then write OUT."""
    from rich.console import Group

    from onnxopt.cli import reports
    from onnxopt.cli.formatting import escape_text

    require_json_path(json, source, target, inputs=inputs)
    with report_check_failure(target, json) as progress:
        result = onnxopt.unfuse(
            source,
            target,
            inputs=inputs,
            shapes=parse_shapes(shape),
            tolerance=parse_tolerances(tolerance),
            threads=threads,
            progress=progress,
        )
    written = escape_text(f"Wrote {target}, with {result.unfused} nodes unfused.")
    print_result(Group(reports.render_check(result.check), written), result, json)
