"""The latency of an optimized model beside that of its input model in default onnxruntime."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx

from onnxopt.checking.reference import Reference
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.inputs.generation import get_timing_feeds
from onnxopt.inputs.samples import Feed, ShapeSets, describe_feed
from onnxopt.progress import Progress
from onnxopt.runtime.devices import Device
from onnxopt.runtime.model_run import ModelRun
from onnxopt.runtime.probing import count_feed_elements, select_feeds_by_size
from onnxopt.runtime.runner import RunFailed, Runner
from onnxopt.tuning.harness import MIN_SIGNIFICANT_SPEEDUP, Timer

MAX_TIMED_FEEDS = 3
BEFORE, AFTER = "before", "after"
EMULATOR_NOTE = "The emulator cannot time a model. Run on a GPU to see the latency."
NO_PADDING_NOTE = "Generated inputs have no padding to skip. Give padded --inputs to time packing."


@dataclass(frozen=True)
class LatencyComparison:
    """Medians of a plain `session.run` on one input. A time is None if that model did not run."""

    inputs: str
    before_ms: float | None  # the input model in default onnxruntime
    after_ms: float | None
    speedup: float | None


@dataclass(frozen=True)
class LatencyResult:
    device: str
    comparisons: tuple[LatencyComparison, ...]
    is_slower: bool  # on any input, by more than the noise
    notes: tuple[str, ...]  # what could not be timed, and why


def select_timing_feeds(
    reference: Reference, shapes: ShapeSets | None, threads: int | None
) -> list[Feed]:
    """The given shapes or inputs, or else a typical request, if the model accepts that."""
    if reference.user_sample_count and not shapes:
        return select_feeds_by_size(reference.feeds, MAX_TIMED_FEEDS)
    feeds, run = [], Runner.for_reference(reference.model, threads)
    for feed in get_timing_feeds(reference.model, None, shapes):
        with suppress(RunFailed):  # a length of 128 may exceed a position table, for example
            run(feed)
            feeds.append(feed)
    return feeds or [max(reference.feeds, key=count_feed_elements)]


def measure_latency(
    original: onnx.ModelProto,
    optimized: onnx.ModelProto,
    feeds: Sequence[Feed],
    device: Device,
    threads: int | None,
    timer: Timer,
    progress: Progress,
) -> LatencyResult:
    """A model that fails to load or run gives a note and no error: the check has passed."""
    comparisons, notes = [], []
    models = {BEFORE: ("input", original), AFTER: ("optimized", optimized)}
    for index, feed in enumerate(feeds):
        progress("Timing", index, len(feeds))
        runs, microseconds = {}, {}
        for name, (label, model) in models.items():
            try:
                runs[name] = ModelRun(
                    model, feed, device.name, threads, library=name == AFTER, io_binding=False
                )
                runs[name]()
            except OnnxoptError as error:
                runs.pop(name, None)
                notes.append(f"The {label} model was not timed: {format_one_line(error)}")
        try:
            microseconds = timer.compare_models(runs) if runs else {}
        except OnnxoptError as error:
            notes.append(f"Timing failed: {format_one_line(error)}")
        before, after = (microseconds[n] / 1e3 if n in microseconds else None for n in models)
        speedup = before / after if before and after else None
        comparisons.append(LatencyComparison(describe_feed(feed), before, after, speedup))
    is_slower = optimized != original and any(
        row.speedup and row.speedup * MIN_SIGNIFICANT_SPEEDUP < 1 for row in comparisons
    )
    return LatencyResult(str(device), tuple(comparisons), is_slower, tuple(dict.fromkeys(notes)))
