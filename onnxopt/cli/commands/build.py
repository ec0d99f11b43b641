"""`onnxopt build`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import Device, Json, Verbose, require_json_path
from onnxopt.cli.output import print_result, show_progress
from onnxopt.custom_ops.support.errors import OnnxoptError, escape_controls


def build(
    model: Annotated[Path, typer.Argument(metavar="MODEL")],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    device: Device = "auto",
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="sm_NN", help="CUDA architecture. Repeatable. Default: the GPU's."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail unless DIR can run MODEL.")
    ] = False,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Write the op library and kernels, for a host with no Python or compiler."""
    from rich.text import Text

    from onnxopt.api import build

    require_json_path(json, model)
    if json and json.resolve().is_relative_to(directory.resolve()):
        raise OnnxoptError(f"--json {json} is inside the build directory. Give another path.")
    if check:
        result = build.check_build(model, directory, device=device, arch=arch)
    else:
        with show_progress() as progress:
            result = build.build(model, directory, device=device, arch=arch, progress=progress)
    architectures = ", ".join(result.kernels)
    devices = (
        f"the CPU and {architectures}"
        if architectures
        else "the CPU only; --arch adds CUDA kernels"
    )
    lines = [
        f"{directory} runs {model} on {devices}.",
        f"Register {directory / build.LIBRARY_NAME} as a custom ops library ({result.platform}).",
    ]
    print_result(Text(escape_controls("\n".join(lines))), result, json)
