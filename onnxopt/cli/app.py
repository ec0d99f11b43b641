"""The command line: a thin layer over the Python API."""

import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from onnxopt.cli.commands.bench import bench
from onnxopt.cli.commands.build import build
from onnxopt.cli.commands.check import check
from onnxopt.cli.commands.doctor import doctor
from onnxopt.cli.commands.emulate import emulate
from onnxopt.cli.commands.explain import explain
from onnxopt.cli.commands.optimize import optimize
from onnxopt.cli.commands.tune import tune
from onnxopt.cli.commands.unfuse import unfuse
from onnxopt.cli.output import BAD_INPUT, exit_with_error
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line

app = typer.Typer(
    help="Fuse ONNX graphs into checked custom ops that run inside onnxruntime.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version  # slow to import, and --help does not need it

        print(f"onnxopt {version('onnxopt')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(optimize)
app.command()(check)
app.command()(explain)
app.command()(bench)
app.command()(build)
app.command()(unfuse)
app.command()(tune)
app.command(context_settings={"allow_interspersed_args": False})(emulate)
app.command()(doctor)


def main() -> None:
    for ending in signal.SIGTERM, signal.SIGHUP:  # through Python, which removes scratch files
        if signal.getsignal(ending) is signal.SIG_DFL:  # nohup has it ignored
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except Exception as error:
        if os.environ.get("ONNXOPT_TRACEBACK"):
            raise
        if isinstance(error, OnnxoptError | OSError):
            exit_with_error(str(error), BAD_INPUT)
        notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", ()))
        exit_with_error(
            f"Internal error: {type(error).__name__}: {format_one_line(error)}\n{notes}"
            "Please report it, with the output of a run with ONNXOPT_TRACEBACK=1.",
            BAD_INPUT,
        )
