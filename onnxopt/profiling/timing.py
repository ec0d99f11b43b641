"""Times several callables interleaved, so that a machine's drift affects them all equally."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from onnxopt.progress import Progress, ignore_progress

DEFAULT_SECONDS = 1.5  # for each model in `bench`
DEFAULT_PROMPT_LENGTH, DEFAULT_NEW_TOKENS = 128, 64  # for a decoder in `bench`
DEFAULT_BUDGET = 120.0  # for all of `tune`
DEFAULT_TUNE_BUDGET = 30.0  # for the tuning in `optimize`
MIN_ROUNDS = 5
MIN_ALTERNATING_ROUNDS = 15
BRIEF_ROUNDS = 3
BURST_SECONDS = 0.05
WARM_UP_SECONDS = 0.01  # wakes the thread pool and refills the caches
LONG_RUN_SECONDS = 0.2  # beside which that makes no difference

# A window longer than a scheduler tick, at which other threads' CPU time is counted.
IDLE_WINDOW_SECONDS = 0.012
MAX_IDLE_CPU_FRACTION = 0.2
MAX_IDLE_WINDOWS = 40  # the caller may have threads of its own that are never idle


@dataclass(frozen=True)
class Latency:
    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    runs: int

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> "Latency":
        percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
        selected = (percentiles[rank - 1] * 1e3 for rank in (50, 25, 75, 90, 99))
        median, lower, upper, p90, p99 = selected
        return cls(median, lower, upper, p90, p99, statistics.fmean(seconds) * 1e3, len(seconds))

    def divide_times(self, parts: int) -> "Latency":
        times = (field.name for field in fields(self) if field.name.endswith("_ms"))
        return replace(self, **{name: getattr(self, name) / parts for name in times})


def time_interleaved(
    runs: Sequence[Callable[[], object]], seconds: float, progress: Progress = ignore_progress
) -> list[Latency]:
    """Time each call for about `seconds`, in short bursts taken in turn.

    A call must return only once its work is done.
    """
    for run in runs:
        run()  # the first run allocates, loads kernels and picks algorithms
    durations = [_time_burst(run, 0)[0] for run in runs]
    burst_seconds = min(BURST_SECONDS, seconds / MIN_ROUNDS)
    rounds = max(MIN_ROUNDS, round(seconds / max(burst_seconds, *durations)))

    count = len(runs)
    samples: list[list[float]] = [[] for _ in runs]
    for round_number in range(rounds):
        for offset in range(count):
            index = (round_number + offset) % count  # rotates the order
            wait_until_idle()
            if durations[index] < LONG_RUN_SECONDS:
                _time_burst(runs[index], min(WARM_UP_SECONDS, burst_seconds))
            samples[index] += _time_burst(runs[index], burst_seconds)
        progress("Timing", round_number + 1, rounds)
    return [Latency.from_seconds(times) for times in samples]


def time_interleaved_briefly(runs: Sequence[Callable[[], object]], seconds: float) -> list[Latency]:
    """As `time_interleaved`, for warm runs. Those longer than a burst get a few single calls."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(BRIEF_ROUNDS):
        for run, durations in zip(runs, samples, strict=True):
            wait_until_idle()
            durations += _time_burst(run, 0)
        if max(map(min, samples)) < BURST_SECONDS:
            return time_interleaved(runs, seconds)
    return [Latency.from_seconds(durations) for durations in samples]


def time_alternately(
    runs: Sequence[Callable[[], object]], seconds: float, before_run: Callable[[], object]
) -> list[Latency]:
    """Time single GPU runs in turn, for about `seconds` in all, each after an untimed `before_run`.

    There is no pause, in which the GPU would lower its clock.
    """
    for run in runs:
        run()
    samples: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < MIN_ALTERNATING_ROUNDS or time.perf_counter() < deadline:
        for run, durations in zip(runs, samples, strict=True):
            before_run()
            durations += _time_burst(run, 0)
    return [Latency.from_seconds(durations) for durations in samples]


def wait_until_idle() -> None:
    """A thread pool spins for a while after its run, and would take a core from the next one."""
    for _ in range(MAX_IDLE_WINDOWS):
        before = time.process_time()
        time.sleep(IDLE_WINDOW_SECONDS)
        if time.process_time() - before < MAX_IDLE_CPU_FRACTION * IDLE_WINDOW_SECONDS:
            return


def _time_burst(run: Callable[[], object], seconds: float) -> list[float]:
    """The durations of back-to-back calls that together last `seconds`; at least one."""
    durations = []
    end = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        run()
        finish = time.perf_counter()
        durations.append(finish - start)
        if finish >= end:
            return durations
