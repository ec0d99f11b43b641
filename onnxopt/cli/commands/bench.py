"""`onnxopt bench`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import (
    Device,
    Inputs,
    Json,
    Shape,
    Threads,
    Verbose,
    parse_shapes,
    require_json_path,
)
from onnxopt.cli.output import CHECK_FAILED, exit_with_error, print_result, show_progress
from onnxopt.profiling.timing import DEFAULT_SECONDS


def bench(
    models: Annotated[list[Path], typer.Argument(metavar="A [B ...]")],
    device: Device = "auto",
    inputs: Inputs = None,
    shape: Shape = None,
    threads: Threads = None,
    seconds: Annotated[
        float, typer.Option(metavar="X", help="How long to time each model on each input.")
    ] = DEFAULT_SECONDS,
    brief: Annotated[
        bool, typer.Option("--brief", help="Leave out memory, start-up and the nodes' times.")
    ] = False,
    prompt_length: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="A decoder's tokens to prefill. Default: 128."),
    ] = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A decoder's steps to time. Default: 64.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the result: .png, .svg or .pdf.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Fail if slower than this earlier --json result."),
    ] = None,
    slowdown: Annotated[
        float, typer.Option(metavar="X", help="The fraction by which a median may grow.")
    ] = 0.1,
    json: Json = None,
    verbose: Verbose = False,
) -> None:
    """Measure latency, memory and each node's time and a decoder's tokens per second."""
    from onnxopt import bench
    from onnxopt.cli.baseline import Baseline
    from onnxopt.cli.bench_plot import draw_bench, require_plottable
    from onnxopt.cli.bench_report import render_bench

    require_json_path(json, *models, *filter(None, [baseline, plot]), inputs=inputs)
    stored_baseline = Baseline(baseline, slowdown) if baseline else None
    if plot:
        require_plottable(plot)
    with show_progress() as progress:
        result = bench.bench(
            models,
            device=device,
            inputs=inputs,
            shapes=parse_shapes(shape),
            threads=threads,
            seconds=seconds,
            brief=brief,
            prompt_length=prompt_length,
            new_tokens=new_tokens,
            progress=progress,
        )
    print_result(render_bench(result), result, json)
    if plot:
        draw_bench(result, plot)
    if stored_baseline and (slowdowns := stored_baseline.find_slowdowns(result)):
        exit_with_error("\n".join(slowdowns), CHECK_FAILED)
