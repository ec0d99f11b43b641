"""`onnxopt bench`: latency, throughput and memory side by side, and where the time goes."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from onnxopt.bench.footprint import Footprint, measure_footprint
from onnxopt.bench.generation import (
    GenerationComparison,
    measure_generation,
    select_generation_sizes,
)
from onnxopt.bench.roofline import NodeTime, time_nodes
from onnxopt.custom_ops.schema import RowMap
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.decoding.decoder import Decoder
from onnxopt.decoding.interface import NotADecoder
from onnxopt.inputs.generation import get_timing_feeds
from onnxopt.inputs.padding import compute_padding_share
from onnxopt.inputs.samples import Feed, Inputs, ShapeSets, describe_feed, read_feeds
from onnxopt.io.models import ModelSource, describe_source, load_model, materialize_file
from onnxopt.profiling.flops import count_flops
from onnxopt.profiling.hardware import Hardware, get_timing_hardware
from onnxopt.profiling.timing import (
    DEFAULT_SECONDS,
    Latency,
    time_interleaved,
)
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.ir.protos import list_kernel_specs
from onnxopt.runtime.devices import Device, DeviceName, select_device
from onnxopt.runtime.model_run import ModelRun
from onnxopt.runtime.runner import RunFailed

CUDA_GRAPH_SUFFIX = ", CUDA graph"
PACKING_NOTE = (
    "skips padded tokens. Its TFLOP/s count them too, so they can exceed the peak, and its nodes "
    "are timed without skipping."
)


@dataclass(frozen=True)
class Backend:
    name: str
    run: Callable[[], object]
    flops: Mapping[str, int]  # by the operands' type


@dataclass(frozen=True)
class Measurement:
    name: str
    latency: Latency
    speedup: float  # over the first backend
    tflops: float | None  # None if the model has no GEMMs or convolutions that can be counted
    share_of_peak: float | None
    runs_per_second: float
    footprint: Footprint | None = None
    nodes: tuple[NodeTime, ...] = ()  # the slowest first


@dataclass(frozen=True)
class Comparison:
    """All the backends on one input."""

    inputs: str
    measurements: tuple[Measurement, ...]
    notes: tuple[str, ...]  # what could not be measured, and why
    padding_share: float | None = None  # of the positions of the input's masks, if it has any


@dataclass(frozen=True)
class BenchResult:
    hardware: Hardware
    comparisons: tuple[Comparison, ...]
    generation: GenerationComparison | None = None  # if every model is a decoder


def bench(
    models: Sequence[ModelSource],
    *,
    device: DeviceName = "auto",
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    threads: int | None = None,
    seconds: float = DEFAULT_SECONDS,
    brief: bool = False,
    prompt_length: int | None = None,
    new_tokens: int | None = None,
    progress: Progress = ignore_progress,
) -> BenchResult:
    """Time models side by side; on CUDA, each with and without a CUDA graph.

    Args:
        models: Paths or `onnx.ModelProto` objects that all take the same inputs.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        inputs: Sample inputs, as files or dictionaries of arrays. Default: generated.
        shapes: Shapes for generated inputs, by input name, or a list of such dictionaries.
        threads: The CPU thread count. Default: onnxruntime's.
        seconds: The timing duration for each model and input.
        brief: Leaves out memory, startup and per-node times, for which each model is loaded again.
        prompt_length: For decoders, the tokens to prefill. Default: 128, or half the context.
        new_tokens: For decoders, the decode steps after the prompt. Default: 64, or what fits.
        progress: Called with the task name, the completed count and the total count.

    Returns:
        The hardware, and the measurements of every model on each input. For decoders, also the
        prefill and decode rates; with `prompt_length` or `new_tokens`, only those unless there are
        `inputs` or `shapes`.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    if isinstance(models, str | os.PathLike | onnx.ModelProto):
        raise OnnxoptError(f"models must be a list of models; got {type(models).__name__}.")
    if not models:
        raise OnnxoptError("models is empty. Give one or more models.")
    if not 0 < seconds < math.inf:
        raise OnnxoptError(f"seconds={seconds} is invalid. Give a positive number.")
    selected_device = select_device(device)
    hardware = get_timing_hardware(selected_device, threads)
    names, comparisons = _get_unique_names(models), []
    graphs = [load_model(model, external_data=False) for model in models]
    requires_generation = prompt_length is not None or new_tokens is not None
    feeds_by_model = []
    if inputs or shapes or not requires_generation:
        feeds_by_model = _get_feeds_by_model(models, graphs, inputs, shapes)
    generation, generation_notes = None, []
    try:
        sizes = select_generation_sizes(names, graphs, prompt_length, new_tokens)
        load = partial(Decoder, device=selected_device.name, threads=threads)
        generation = measure_generation(names, map(load, models), *sizes, seconds, progress)
    except (NotADecoder, RunFailed) as error:
        if requires_generation:
            raise
        if isinstance(error, RunFailed):
            generation_notes.append(f"There are no token rates. {get_first_line(error)}")
    for feeds in zip(*feeds_by_model, strict=True):
        backends, notes = _load_backends(models, feeds, selected_device, threads, progress)
        measurements = measure_backends(backends, hardware, seconds, progress)
        del backends  # frees their sessions before the next ones load
        rows = {row.name: row for row in measurements}
        for index, (name, model, feed) in enumerate(zip(names, models, feeds, strict=True)):
            if not brief:
                progress("Measuring memory and nodes", index, len(models))
                rows[name] = _add_details(
                    rows[name], model, feed, selected_device, threads, hardware
                )
        share = compute_padding_share(feeds[0], graphs)
        notes += tuple(
            f"{name} {PACKING_NOTE}"
            for name, graph in zip(names, graphs, strict=True)
            if share != 0 and _is_packed(graph)
        )
        notes += tuple(generation_notes)
        comparisons.append(Comparison(describe_feed(feeds[0]), tuple(rows.values()), notes, share))
    return BenchResult(hardware, tuple(comparisons), generation)


def _is_packed(model: onnx.ModelProto) -> bool:
    return any(isinstance(spec, RowMap) for spec in list_kernel_specs(model))


def _get_unique_names(models: Sequence[ModelSource]) -> list[str]:
    """The names differ even for a file that is timed against itself."""
    names: list[str] = []
    for number, model in enumerate(models, start=1):
        name = f"model {number}" if isinstance(model, onnx.ModelProto) else describe_source(model)
        names.append(f"{name} ({number})" if name in names else name)
    return names


def _add_details(
    row: Measurement,
    model: ModelSource,
    feed: Feed,
    device: Device,
    threads: int | None,
    hardware: Hardware,
) -> Measurement:
    with materialize_file(model) as path:
        load = partial(ModelRun, path, feed, device.name, threads)
        footprint = measure_footprint(load, on_gpu=bool(device.gpu))
    nodes = time_nodes(model, feed, device, threads, hardware, row.latency.median_ms)
    return replace(row, footprint=footprint, nodes=nodes)


def measure_backends(
    backends: Sequence[Backend],
    hardware: Hardware,
    seconds: float,
    progress: Progress = ignore_progress,
) -> tuple[Measurement, ...]:
    latencies = time_interleaved([backend.run for backend in backends], seconds, progress)
    measurements = []
    for backend, latency in zip(backends, latencies, strict=True):
        flops, min_ms = sum(backend.flops.values()), hardware.get_min_time_ms(backend.flops)
        measurements.append(
            Measurement(
                backend.name,
                latency,
                speedup=latencies[0].median_ms / latency.median_ms,
                tflops=flops / latency.median_ms / 1e9 if flops else None,
                share_of_peak=min_ms / latency.median_ms if min_ms else None,
                runs_per_second=1e3 / latency.mean_ms,
            )
        )
    return tuple(measurements)


def _get_feeds_by_model(
    models: Sequence[ModelSource],
    graphs: Sequence[onnx.ModelProto],
    inputs: Inputs,
    shapes: ShapeSets | None,
) -> list[list[Feed]]:
    """The same values for every model, each in that model's own types."""
    feeds = get_timing_feeds(graphs[0], inputs, shapes)
    by_model = [feeds]
    for source, model in zip(models[1:], graphs[1:], strict=True):
        try:
            by_model.append(read_feeds(model, feeds))
        except OnnxoptError as error:
            raise OnnxoptError(
                f"{describe_source(source)} does not take the first model's inputs: {error}\n"
                "Time it on its own."
            ) from error
    return by_model


def _load_backends(
    models: Sequence[ModelSource],
    feeds: Sequence[Feed],
    device: Device,
    threads: int | None,
    progress: Progress,
) -> tuple[list[Backend], tuple[str, ...]]:
    backends, notes = [], []
    for index, (name, model, feed) in enumerate(
        zip(_get_unique_names(models), models, feeds, strict=True)
    ):
        progress("Loading", index, len(models))
        run = ModelRun(model, feed, device.name, threads)
        run()
        flops: Mapping[str, int] = {}
        try:
            flops = count_flops(model, feed, device.name)
        except OnnxoptError as error:
            notes.append(f"{name} has no FLOP count. {get_first_line(error)}")
        backends.append(Backend(name, run, flops))
        if device.gpu:
            try:
                run = ModelRun(model, feed, device.name, threads, cuda_graph=True)
                run()  # captures the graph
                backends.append(Backend(name + CUDA_GRAPH_SUFFIX, run, flops))
            except OnnxoptError as error:
                notes.append(f"{name} has no CUDA graph. {get_first_line(error)}")
    progress("Loading", len(models), len(models))
    return backends, tuple(notes)


def get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
