"""What the timing of kernel variants and of fusions share."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import onnxruntime

from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec, get_gpu_spec
from onnxopt.custom_ops.schema import Op
from onnxopt.custom_ops.support.tuning_records import (
    RecordKind,
    TuningRecord,
    get_bucket,
    join_signatures,
    serialize_nodes,
)
from onnxopt.profiling.hardware import count_physical_cores, get_cpu_name
from onnxopt.profiling.timing import (
    Latency,
    time_alternately,
    time_interleaved,
    time_interleaved_briefly,
)
from onnxopt.runtime.devices import Device
from onnxopt.tuning.decisions import get_device_key

MIN_SIGNIFICANT_SPEEDUP = 1.03  # anything less may be noise
MIN_TIMING_SECONDS, MAX_TIMING_SECONDS = 0.01, 0.5  # for one candidate
MAX_GPU_TIMING_SECONDS = 0.025  # for one run: about a hundred samples of a short kernel
MODEL_TIMING_SECONDS = 0.25
VARIANTS_TIME_FRACTION = 0.75  # of the time on a GPU

Runs = Mapping[str, Callable[[], object]]


class Timer:
    """The only source of time in tuning, so that tests can replace it."""

    def now(self) -> float:
        return time.monotonic()

    def compare(self, runs: Runs, seconds: float) -> dict[str, float]:
        """Each run's median, in microseconds, from about `seconds` in all."""
        seconds_per_run = min(max(seconds / len(runs), MIN_TIMING_SECONDS), MAX_TIMING_SECONDS)
        latencies = time_interleaved(list(runs.values()), seconds_per_run)
        return _get_medians(runs, latencies)

    def compare_on_gpu(
        self, runs: Runs, seconds: float, before_run: Callable[[], object]
    ) -> dict[str, float]:
        """As `compare`, with an untimed call of `before_run` before every run."""
        seconds_per_run = min(max(seconds / len(runs), MIN_TIMING_SECONDS), MAX_GPU_TIMING_SECONDS)
        latencies = time_alternately(list(runs.values()), seconds_per_run * len(runs), before_run)
        return _get_medians(runs, latencies)

    def compare_models(self, runs: Runs) -> dict[str, float]:
        """As `compare`, for whole models, in the least time that gives a usable median."""
        latencies = time_interleaved_briefly(list(runs.values()), MODEL_TIMING_SECONDS)
        return _get_medians(runs, latencies)


def _get_medians(runs: Runs, latencies: Iterable[Latency]) -> dict[str, float]:
    return {name: latency.median_ms * 1e3 for name, latency in zip(runs, latencies, strict=True)}


@dataclass(frozen=True)
class Trial:
    """One comparison. It has no record if there was no time for it, or nothing to remember."""

    kind: RecordKind
    name: str
    count: int  # of such nodes in the model
    size: str
    default: str  # the choice without a record
    choice: str | None = None
    microseconds: Mapping[str, float] | None = None
    wrong: tuple[str, ...] = ()  # variants whose output was wrong, with their errors
    note: str = ""


@dataclass(frozen=True)
class Tuning:
    """All the trials on one input."""

    inputs: str
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class TuningHarness:
    """Where trials run, and by when they should end."""

    device: Device
    threads: int | None
    timer: Timer
    deadline: float
    flush_l2: Callable[[], object] | None = None  # on a GPU
    reuses_records: bool = False  # what has a current record is not timed again

    @property
    def gpu_spec(self) -> GpuSpec | None:
        return get_gpu_spec(self.device.gpu.arch) if self.device.gpu else None

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.timer.now()

    def with_time_fraction(self, fraction: float) -> "TuningHarness":
        """A copy with `fraction` of the remaining time."""
        deadline = self.deadline - max(self.seconds_left, 0) * (1 - fraction)
        return replace(self, deadline=deadline)

    def time_runs(self, runs: Runs) -> dict[str, float]:
        """Each run's median, in microseconds, within the time that is left."""
        if self.flush_l2:
            return self.timer.compare_on_gpu(runs, self.seconds_left, self.flush_l2)
        return self.timer.compare(runs, self.seconds_left)

    def make_record(
        self, trial: Trial, specs: Iterable[Op], size: int, version: str, context: str = ""
    ) -> TuningRecord:
        assert trial.choice and trial.microseconds
        gpu, nodes = self.device.gpu, list(specs)
        return TuningRecord(
            kind=trial.kind,
            device=get_device_key(self.gpu_spec),
            op=join_signatures(nodes),
            context=context,
            threads=0 if gpu else self.threads or count_physical_cores(),
            sizes=get_bucket(size),
            version=version,
            choice=trial.choice,
            microseconds={name: float(f"{time:.4g}") for name, time in trial.microseconds.items()},
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
            measured_on=f"{gpu.name if gpu else get_cpu_name()}, "
            f"onnxruntime {onnxruntime.__version__}",
            nodes=serialize_nodes(nodes),
        )


OUT_OF_TIME = "not timed: the budget was spent"


def select_fastest(microseconds: Mapping[str, float], default: str) -> str:
    best = min(microseconds, key=microseconds.__getitem__)
    is_default_close = (
        default in microseconds
        and microseconds[default] <= MIN_SIGNIFICANT_SPEEDUP * microseconds[best]
    )
    return default if is_default_close else best
