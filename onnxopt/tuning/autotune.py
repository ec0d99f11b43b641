"""The tuning that `optimize` does on a GPU: only what has no current record, within a budget."""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.tuning_records import lock_user_directory
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.progress import Progress
from onnxopt.runtime.devices import Device
from onnxopt.tuning.decisions import inline_as_in_rewrite
from onnxopt.tuning.fusion_trials import time_fusions
from onnxopt.tuning.harness import VARIANTS_TIME_FRACTION, Timer, Trial, Tuning, TuningHarness
from onnxopt.tuning.l2_cache import L2Flush
from onnxopt.tuning.prefetch_trials import time_prefetch
from onnxopt.tuning.variant_trials import time_variants


def can_save_records() -> bool:
    """Warns if not. A read-only home directory must not stop `optimize`."""
    try:
        with lock_user_directory():
            return True
    except OnnxoptError as error:
        warnings.warn(f"Tuning is skipped. {error}", stacklevel=1)
        return False


@dataclass
class Autotuner:
    """Only time inside its methods counts: the model's own kernels must compile in any case."""

    device: Device
    feeds: Sequence[Feed]
    threads: int | None
    timer: Timer
    budget: float
    progress: Progress

    def __post_init__(self) -> None:
        self._elapsed_seconds = 0.0
        self._trials: list[list[Trial]] = [[] for _ in self.feeds]

    def get_tunings(self) -> tuple[Tuning, ...]:
        pairs = zip(self.feeds, self._trials, strict=True)
        return tuple(Tuning(describe_feed(feed), tuple(trials)) for feed, trials in pairs if trials)

    def tune_kernels(self, fused: onnx.ModelProto, reserves_fusion_time: bool) -> None:
        start, seconds = self.timer.now(), self.budget - self._elapsed_seconds
        harness = self._make_harness(
            fused, seconds * (VARIANTS_TIME_FRACTION if reserves_fusion_time else 1)
        )
        assert harness.gpu_spec
        for index, feed in enumerate(self.feeds):
            feed_harness = harness.with_time_fraction(1 / (len(self.feeds) - index))
            self._trials[index] += time_variants(
                fused, feed, feed_harness, harness.gpu_spec, self.progress
            )
        self._elapsed_seconds += self.timer.now() - start

    def tune_fusions(
        self, original: onnx.ModelProto, fused: onnx.ModelProto, skip: Collection[str]
    ) -> None:
        """Keeps its share of the budget even if a compilation made `tune_kernels` overrun."""
        seconds = max(
            self.budget - self._elapsed_seconds, self.budget * (1 - VARIANTS_TIME_FRACTION)
        )
        harness, original = self._make_harness(fused, seconds), inline_as_in_rewrite(original, skip)
        for index, feed in enumerate(self.feeds):
            feed_harness = harness.with_time_fraction(1 / (len(self.feeds) - index))
            self._trials[index] += time_fusions(
                original, fused, skip, feed, feed_harness, self.progress
            )

    def tune_prefetch(self, fused: onnx.ModelProto, skip: Collection[str]) -> None:
        """Outside the budget: it needs the final model, and compiles nothing."""
        harness = self._make_harness(fused, math.inf)
        assert harness.gpu_spec
        for trials, feed in zip(self._trials, self.feeds, strict=True):
            trials += time_prefetch(fused, skip, feed, harness, harness.gpu_spec, self.progress)

    def _make_harness(self, model: onnx.ModelProto, seconds: float) -> TuningHarness:
        deadline = self.timer.now() + seconds
        return TuningHarness(
            self.device, self.threads, self.timer, deadline, L2Flush(model), reuses_records=True
        )
