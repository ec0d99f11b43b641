"""`tune`: measure on this device, and record the fastest choices."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.tuning_records import get_user_directory
from onnxopt.inputs.generation import get_timing_feeds
from onnxopt.inputs.samples import Inputs, ShapeSets, describe_feed
from onnxopt.io.models import ModelSource, open_model
from onnxopt.profiling.hardware import require_timeable
from onnxopt.profiling.timing import DEFAULT_BUDGET
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.ir.weight_store import WeightStore
from onnxopt.rewrites.pipeline import require_known_rules, rewrite_model
from onnxopt.runtime.devices import DeviceName, select_device
from onnxopt.runtime.runner import Runner
from onnxopt.runtime.sessions import compile_kernels
from onnxopt.tuning.decisions import get_device_key, inline_as_in_rewrite
from onnxopt.tuning.fusion_trials import time_fusions
from onnxopt.tuning.harness import VARIANTS_TIME_FRACTION, Timer, Trial, Tuning, TuningHarness
from onnxopt.tuning.l2_cache import L2Flush
from onnxopt.tuning.prefetch_trials import time_prefetch
from onnxopt.tuning.variant_trials import time_variants


@dataclass(frozen=True)
class TuneResult:
    device: str
    folder: Path  # of the records
    tunings: tuple[Tuning, ...]

    @property
    def passed(self) -> bool:
        """Whether every variant's output was right."""
        return not any(trial.wrong for tuning in self.tunings for trial in tuning.trials)


def tune(
    model: ModelSource,
    *,
    device: DeviceName = "auto",
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    skip: Collection[str] = (),
    threads: int | None = None,
    budget: float = DEFAULT_BUDGET,
    progress: Progress = ignore_progress,
    stopwatch: Timer | None = None,
) -> TuneResult:
    """Time kernel variants, the L2 prefetch and fusions, and save the fastest as tuning records.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        inputs: Sample inputs, as files or dictionaries of arrays. Default: generated.
        shapes: Shapes for generated inputs, by input name, or a list of such dictionaries.
        skip: Names of rules to leave out.
        threads: The CPU thread count. Default: onnxruntime's.
        budget: Seconds after which no new trial starts.
        progress: Called with the task name, the completed count and the total count.
        stopwatch: Replaces the timer. With one, the emulator is accepted for timing.

    Returns:
        Every trial, and the directory of the records.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    if not 0 < budget < math.inf:
        raise OnnxoptError(f"budget={budget} seconds is invalid. Give a positive number.")
    selected_device = select_device(device)
    require_known_rules(skip)
    if stopwatch is None:
        require_timeable(selected_device, threads)
        stopwatch = Timer()
    harness = TuningHarness(selected_device, threads, stopwatch, stopwatch.now() + budget)

    store = WeightStore()
    original = open_model(model, store)
    feeds = get_timing_feeds(original, inputs, shapes)
    Runner.for_reference(original, threads)  # rules see only graphs that onnxruntime accepts
    progress("Fusing", 0, 1)
    original = inline_as_in_rewrite(original, skip)
    fused = rewrite_model(original, skip).model
    if selected_device.gpu:
        harness = replace(harness, flush_l2=L2Flush(fused))
    tunings = []
    for index, feed in enumerate(feeds):
        feed_harness, trials = harness.with_time_fraction(1 / (len(feeds) - index)), list[Trial]()
        if gpu_spec := harness.gpu_spec:
            trials += time_variants(
                fused,
                feed,
                feed_harness.with_time_fraction(VARIANTS_TIME_FRACTION),
                gpu_spec,
                progress,
            )
            # After each kind of trial, so that the cached plans use the tuned choices.
            arch = f"sm_{gpu_spec.compute_capability}"
            compile_kernels(fused, arch)
            trials += time_prefetch(fused, skip, feed, feed_harness, gpu_spec, progress)
            compile_kernels(fused, arch)
        trials += time_fusions(original, fused, skip, feed, feed_harness, progress)
        tunings.append(Tuning(describe_feed(feed), tuple(trials)))
    return TuneResult(get_device_key(harness.gpu_spec), get_user_directory(), tuple(tunings))
