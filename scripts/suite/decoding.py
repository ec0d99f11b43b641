"""The decoder cases: one language model from two exporters, run as `onnxopt.Decoder` runs it."""

import math
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import onnxopt
from onnxopt.bench.benchmark import Backend, measure_backends
from onnxopt.bench.generation import GenerationRun, make_prompt
from onnxopt.checking.comparison import compare_values
from onnxopt.custom_ops.schema.base import OPSET_VERSION
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.decoding.interface import MASK, POSITIONS, TOKENS, read_interface
from onnxopt.io.models import load_model
from onnxopt.profiling.hardware import Hardware, get_gpu_bandwidth, measure_cpu_bandwidth
from onnxopt.runtime.devices import select_device
from onnxopt.runtime.runner import Runner
from suite.cases import DECODER_EXPORTS, DEFAULT, OURS, DecoderCase, DecoderExport
from suite.measuring import CaseResult
from suite.preparation import Settings, write_if_missing
from suite.timing_lock import TimingLock

STEP_COUNT = 16  # decode steps, after which the cache returns to the case's length


class PreparedDecoder:
    """One export's files for one case, each made when it is first needed."""

    def __init__(self, export: DecoderExport, case: DecoderCase, settings: Settings) -> None:
        self._case, self._settings = case, settings
        self._source = settings.models / f"{export.stems[settings.dtype]}.onnx"
        if not self._source.is_file():
            raise OnnxoptError(
                f"There is no {self._source}. Run: scripts/export_decoders.py {self._source.stem}"
            )
        self._model = load_model(self._source, external_data=False)
        self._interface = read_interface(self._model, str(self._source))
        self.prompt = make_prompt(case.length, self._interface.vocabulary_size)

    def get_model_path(self, runtime: str) -> Path:
        def optimize(path: Path) -> None:
            device, threads = self._settings.device, self._settings.threads
            options: dict[str, Any] = {"tune_budget": 0, "measure": False}
            onnxopt.optimize(self._source, path, device=device, threads=threads, **options)

        if runtime == DEFAULT:
            return self._source
        return write_if_missing(self._get_path(f"onnxopt-opset{OPSET_VERSION}.onnx"), optimize)

    def get_expected(self) -> NDArray[Any]:
        """The logits of the prefill and of the first decode step, from one run without a cache."""

        def run_reference(path: Path) -> None:
            tokens = np.append(self.prompt, self.prompt[0])[None]
            arrays = {TOKENS: tokens, MASK: tokens * 0 + 1, POSITIONS: [np.arange(tokens.size)]}
            feed = {name: arrays[name] for name in self._interface.step_inputs}
            feed |= {c.past: np.zeros(c.get_shape(1, 0)) for c in self._interface.caches}
            outputs = Runner.for_reference(load_model(self._source), None)(feed)
            np.save(path, outputs[self._interface.logits][0, -2:])

        path = write_if_missing(self._get_path(f"{self._case.length}.npy"), run_reference)
        return np.asarray(np.load(path))

    def count_step_bytes(self) -> int:
        """What a decode step must read: the GEMMs' weights and the cache."""
        sizes = {tensor.name: _count_bytes(tensor) for tensor in self._model.graph.initializer}
        weight_bytes = 0
        for node in self._model.graph.node:
            if node.op_type == "Transpose":  # of a tied embedding
                sizes[node.output[0]] = sizes.get(node.input[0], 0)
            elif node.op_type in ("Gemm", "MatMul", "MatMulNBits"):
                weight_bytes += sum(sizes.get(name, 0) for name in node.input)
        return weight_bytes + sum(
            math.prod(cache.get_shape(1, self._case.length)) * cache.dtype.itemsize
            for cache in self._interface.caches
        )

    def _get_path(self, suffix: str) -> Path:
        return self._settings.create_directory() / f"{self._source.stem}.{suffix}"


def _count_bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _for_each_backend(
    case: DecoderCase, settings: Settings, action: Callable[[str, Path, PreparedDecoder], object]
) -> CaseResult:
    """A missing or rejected peer is recorded as absent. Any other error fails the case."""
    result = CaseResult(case.name)
    for export in DECODER_EXPORTS:
        for runtime, name in zip(export.runtimes, export.backend_names, strict=True):
            if _matches_any(name, settings.without):
                continue
            prepared = None
            try:
                prepared = PreparedDecoder(export, case, settings)
                action(name, prepared.get_model_path(runtime), prepared)
            except OnnxoptError as error:
                if not export.prefix:
                    raise
                if prepared and runtime == OURS:
                    result.failure = f"{name}: {format_one_line(error)}"
                else:
                    result.absent[name] = format_one_line(error)
    return result


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def prepare_decoder_case(case: DecoderCase, settings: Settings) -> CaseResult:
    return _for_each_backend(case, settings, lambda name, path, prepared: prepared.get_expected())


def measure_decoder_case(
    case: DecoderCase, settings: Settings, hardware: Hardware | None, lock: TimingLock | None
) -> CaseResult:
    """With no `hardware` every backend runs and is checked, but none is timed."""
    backends, errors, step_bytes = [], {}, {}
    is_decode = case.phase == "decode"

    def open_backend(name: str, path: Path, prepared: PreparedDecoder) -> None:
        expected = prepared.get_expected()[int(is_decode)]
        decoder = onnxopt.Decoder(path, device=settings.device, threads=settings.threads)
        run = GenerationRun(decoder, prepared.prompt, STEP_COUNT)
        difference = compare_values(run.first_logits[is_decode][0].astype(np.float32), expected)
        if difference.mismatch:
            raise OnnxoptError(f"The logits of {name} are wrong: {difference.mismatch}.")
        errors[name], step_bytes[name] = difference.relative_l2, prepared.count_step_bytes()
        backends.append(Backend(name, run.decode if is_decode else run.prefill, {}))

    result = _for_each_backend(case, settings, open_backend)
    result.errors = errors
    if lock and not lock.acquire_exclusive():
        result.failure = "It was timed while another process was still loading."
    if hardware:
        result.timings = {t.name: t for t in measure_backends(backends, hardware, settings.seconds)}
    if hardware and is_decode:
        gpu = select_device(settings.device).gpu
        peak = get_gpu_bandwidth(gpu) if gpu else measure_cpu_bandwidth(settings.threads)
        result.memory_bandwidth = peak
        result.bandwidth_shares = {
            name: step_bytes[name] / timing.latency.median_ms / 1e6 / peak
            for name, timing in result.timings.items()
        }
    return result
