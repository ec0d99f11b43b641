"""`onnxopt doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import Json, require_json_path
from onnxopt.cli.output import BAD_INPUT, print_result


def doctor(
    model: Annotated[
        Path | None, typer.Argument(metavar="[MODEL]", help="Also see that this model would run.")
    ] = None,
    install_cuda: Annotated[
        bool, typer.Option("--install-cuda", help="First add nvcc and PyCUDA, from PyPI.")
    ] = False,
    json: Json = None,
) -> None:
    """Say what is installed, what is missing, and the command that fixes it."""
    from onnxopt.api import doctor
    from onnxopt.cli.doctor_report import render_findings
    from onnxopt.custom_ops.cuda.jit.install import install_cuda_tools

    require_json_path(json, *filter(None, [model]))
    if install_cuda:
        install_cuda_tools(lambda step: print(step, file=sys.stderr, flush=True))
    findings = doctor.diagnose(model)
    print_result(render_findings(findings), findings, json)
    if not doctor.is_healthy(findings):
        raise typer.Exit(BAD_INPUT)
