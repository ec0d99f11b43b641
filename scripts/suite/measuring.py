"""Measure one case: each backend's error, latency, memory and start-up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from onnxopt.bench.benchmark import Backend, Measurement, measure_backends
from onnxopt.bench.footprint import Footprint, measure_footprint
from onnxopt.checking.comparison import compare_values
from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.profiling.flops import count_flops
from onnxopt.profiling.hardware import Hardware
from onnxopt.runtime.model_run import ModelRun
from suite.backends import (
    CUBLAS,
    DEFAULT,
    OURS,
    TORCH_ATTENTION,
    TORCH_COMPILE,
    BackendConfig,
    OpenVinoRun,
)
from suite.cases import Case, ModelCase, is_first_of_its_network
from suite.padding import MASK, BatchesRun
from suite.preparation import Optimization, PreparedCase, Settings
from suite.timing_lock import TimingLock
from suite.torch_runs import TorchRun, configure_torch, make_compiled_call, make_layer_call

LAYER_TIME_FRACTION = 1 / 3  # of a model's seconds: layers are many, and each run is short


@dataclass
class CaseResult:
    """Each table is keyed by backend."""

    name: str
    failure: str | None = None
    errors: dict[str, float] = field(default_factory=dict)
    timings: dict[str, Measurement] = field(default_factory=dict)
    footprints: dict[str, Footprint] = field(default_factory=dict)
    optimizations: dict[str, Optimization] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why it did not run
    padding_share: float | None = None  # of a padded case's rows
    memory_bandwidth: float | None = None  # of the device in GB/s, for a decode case
    bandwidth_shares: dict[str, float] = field(default_factory=dict)


def prepare_case(case: Case, settings: Settings) -> CaseResult:
    prepared, result = PreparedCase(case, settings), CaseResult(case.name)
    prepared.get_expected()
    for backend in settings.list_backends(case):
        with _record_failure(backend, result):
            prepared.get_model_path(backend)
            if backend.runtime == TORCH_COMPILE:  # fills torch's own cache
                _open_torch_backend(backend, case, prepared, settings)
    return result


def measure_case(
    case: Case, settings: Settings, hardware: Hardware | None, lock: TimingLock | None
) -> CaseResult:
    """With no `hardware` every backend runs and is checked, but none is timed."""
    prepared, result = PreparedCase(case, settings), CaseResult(case.name)
    runs: dict[str, Callable[[], object]] = {}
    for backend in settings.list_backends(case):
        with _record_failure(backend, result):
            if backend.runtime in (CUBLAS, TORCH_ATTENTION, TORCH_COMPILE):
                runs[backend.name] = _open_torch_backend(backend, case, prepared, settings)
            else:
                runs[backend.name] = _open_backend(backend, case, prepared, settings, result)

    # Every backend gets the same count: that of the fused model, which loads fastest.
    fused = prepared.get_model_path(BackendConfig(OURS))
    flops = {} if prepared.batches else count_flops(fused, prepared.feed, settings.device)
    if masks := [feed[MASK].ravel() for feed in prepared.batches]:
        result.padding_share = float(np.mean(np.concatenate(masks) == 0))
    if lock and not lock.acquire_exclusive():
        result.failure = "It was timed while another process was still loading."
    if hardware:
        backends = [Backend(name, run, flops) for name, run in runs.items()]
        seconds = settings.seconds * (1 if isinstance(case, ModelCase) else LAYER_TIME_FRACTION)
        for timing in measure_backends(backends, hardware, seconds):
            latency = timing.latency.divide_times(prepared.copy_count)
            result.timings[timing.name] = replace(timing, latency=latency, share_of_peak=None)
    return result


@contextmanager
def _record_failure(backend: BackendConfig, result: CaseResult) -> Iterator[None]:
    """A peer may be missing, or may reject the model in any way. Our own failure fails the case."""
    try:
        yield
    except Exception as error:
        if backend.name in (DEFAULT, OURS):
            raise
        # The emulator runs standard nodes on the CPU, which onnxruntime cannot capture.
        if backend.runtime == OURS and not (backend.cuda_graph and emulator.is_active()):
            result.failure = f"{backend.name}: {format_one_line(error)}"
        else:
            result.absent[backend.name] = format_one_line(error)


def _open_torch_backend(
    backend: BackendConfig, case: Case, prepared: PreparedCase, settings: Settings
) -> TorchRun:
    if settings.is_dry_run and settings.device == "cuda":
        raise OnnxoptError("torch needs a real GPU.")
    configure_torch(settings.threads)
    if isinstance(case, ModelCase):
        calls = [make_compiled_call(case, prepared.feed, settings.dtype, settings.device)]
    else:
        calls = [
            make_layer_call(case, settings.dtype, settings.device)
            for _ in range(prepared.copy_count)
        ]
    return TorchRun(calls, settings.device)


def _open_backend(
    backend: BackendConfig,
    case: Case,
    prepared: PreparedCase,
    settings: Settings,
    result: CaseResult,
) -> Callable[[], object]:
    """Open a backend, and record its error and what it costs."""
    model = prepared.get_model_path(backend)
    load: Callable[[], ModelRun | OpenVinoRun | BatchesRun]
    if prepared.batches:
        load = partial(
            backend.open_batches, model, prepared.batches, settings.device, settings.threads
        )
    else:
        load = partial(backend.open, model, prepared.feed, settings.device, settings.threads)
    run = load()
    if backend.cuda_graph or (backend.runtime == OURS and settings.device == "cuda"):
        run()  # so that the outputs below come from a replay
    difference = compare_values(run.get_outputs(1)[0], prepared.get_expected())
    if difference.mismatch:
        raise OnnxoptError(f"The output of {backend.name} is wrong: {difference.mismatch}.")
    result.errors[backend.name] = difference.relative_l2
    is_default_mode = backend.uses_replay and not (backend.cuda_graph or backend.uses_numpy)
    if is_first_of_its_network(case) and is_default_mode and not backend.batching:
        if backend.runtime == OURS:
            result.optimizations[backend.name] = prepared.read_optimization(backend)
        measures_memory = (
            settings.memory and not settings.is_dry_run and backend.runtime in (DEFAULT, OURS)
        )
        if measures_memory and (
            footprint := measure_footprint(load, on_gpu=settings.device == "cuda")
        ):
            result.footprints[backend.name] = footprint
    return run
