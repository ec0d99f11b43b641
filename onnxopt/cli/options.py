"""The options that commands share. Each has one meaning everywhere."""

import logging
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxopt.custom_ops.support.errors import OnnxoptError

# NAME=8x128, trtexec's NAME:8x128,OTHER:8 and Polygraphy's NAME:[8,128]. Names may have colons.
SHAPE_PATTERN = r"(?>(?P<name>.+?)[=:](?P<sizes>\[[0-9, ]*\]|[0-9]+(?:[xX,][0-9]+)*)(?:[, ]+|$))"

Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    typer.Option(help="Where to run. auto takes a GPU if there is one."),
]
Arch = Annotated[
    str | None, typer.Option(metavar="sm_NN", help="CUDA architecture. Default: the GPU's.")
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="A .npz, .npy, .pb, .json or .safetensors file, or a directory of them. Repeatable. "
        "Default: generated.",
    ),
]
Shape = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=8x128", help="An input's shape. Repeat a name for several sizes."),
]
Tolerance = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[OUTPUT=]X",
        help="Largest relative L2 error, of one output or of all. Repeatable. Default: 1e-4 for "
        "float32, 1e-2 for TF32 and float16, 5e-2 for bfloat16.",
    ),
]
Precision = Annotated[
    Literal["auto", "fp16", "bf16", "fp8", "int16", "int8", "int4"] | None,
    typer.Option(
        help="Number format. auto takes the fastest mix within --tolerance. It and the integer "
        "formats need --inputs. Default: the model's own."
    ),
]
PaddedOutputs = Annotated[
    Literal["keep", "zero"] | None,
    typer.Option(
        help="zero: outputs with every token have zeros at padded positions, so that those can be "
        "skipped. Default: keep, or as the optimized file records."
    ),
]
Skip = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Leave out a rule. Repeatable.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="CPU threads. Default: onnxruntime's choice.")
]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")
]


def _enable_logging(is_verbose: bool) -> bool:
    if is_verbose:
        logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
        logging.getLogger("onnxopt").setLevel(logging.INFO)
    return is_verbose


Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose",
        callback=_enable_logging,
        help="Log each pass and compilation to stderr. `explain` also names the kernels.",
    ),
]


def parse_shapes(options: list[str] | None) -> list[dict[str, tuple[int, ...]]]:
    """A name's nth shape belongs to the nth run. A name with fewer shapes keeps its last one."""
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for option in options or ():
        if not re.fullmatch(f"(?:{SHAPE_PATTERN})+", option):
            raise OnnxoptError(f"--shape {option} is not of the form NAME=8x128.")
        for match in re.finditer(SHAPE_PATTERN, option):
            shape = tuple(map(int, re.findall("[0-9]+", match["sizes"])))
            by_name.setdefault(match["name"].strip("'\""), []).append(shape)
    return [
        {name: shapes[min(index, len(shapes) - 1)] for name, shapes in by_name.items()}
        for index in range(max(map(len, by_name.values()), default=0))
    ]


def parse_tolerances(options: list[str] | None) -> dict[str, float]:
    """By output name, with "*" for the others."""
    tolerances = {}
    for option in options or ():
        name, _, number = option.rpartition("=")
        try:
            tolerances[name or "*"] = float(number)
        except ValueError:
            raise OnnxoptError(
                f"--tolerance {option} is not of the form 1e-3 or NAME=1e-3."
            ) from None
    return tolerances


def require_json_path(json: Path | None, *others: Path, inputs: list[Path] | None = None) -> None:
    if json is None:
        return
    from onnxopt.api.outputs import is_same_file, require_not_sample
    from onnxopt.io.models import require_writable

    require_not_sample(json, inputs or ())
    is_other_file = json.is_file() and not _is_report(json)
    if is_other_file or any(is_same_file(json, other) for other in others):
        raise OnnxoptError(f"--json {json} would overwrite a file that is no report. Name another.")
    if not json.exists() or json.is_dir():
        require_writable(json)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"", b"{\n", b"[\n") or path.suffix == ".json"
