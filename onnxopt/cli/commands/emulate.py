"""`onnxopt emulate`."""

import os
from typing import Annotated

import typer

from onnxopt.cli.output import show_progress
from onnxopt.custom_ops.support.errors import OnnxoptError


def emulate(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    arch: Annotated[str, typer.Option(metavar="sm_NN", help="CUDA architecture.")] = "sm_90",
) -> None:
    """Run COMMAND with an emulated GPU."""
    from onnxopt.custom_ops import emulator

    with show_progress() as progress:
        progress("Preparing the emulator", 0, 1)
        environment = emulator.environment(arch)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise OnnxoptError(f"Cannot run {command[0]}: {error.strerror}.") from error
