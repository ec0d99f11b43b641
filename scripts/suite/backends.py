"""The backends, and how each one is set up."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import onnxruntime

from onnxopt.bench.benchmark import CUDA_GRAPH_SUFFIX
from onnxopt.inputs.samples import Feed
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.model_run import ModelRun
from suite.cases import DEFAULT as DEFAULT
from suite.cases import OURS as OURS
from suite.cases import AttentionCase, Case, ModelCase, PaddedCase
from suite.padding import BatchesRun, Batching, rebatch_feeds

OPTIMIZER = "transformer optimizer"
NHWC = "prefer_nhwc"
AUTO_TUNE = "GEMM auto-tune"
OPENVINO = "OpenVINO"
CUBLAS = "bare cuBLAS"
TORCH_ATTENTION = "torch attention"
TORCH_COMPILE = "torch.compile"
WITH_NUMPY = ", NumPy"
WITHOUT_REPLAY = ", no replay"

_REPLAY_VARIABLE = "ONNXOPT_CUDA_REPLAY"
_MIN_AUTO_TUNE_VERSION = (1, 31)


@dataclass(frozen=True)
class PrecisionOptions:
    """Arguments of `onnxopt.optimize`."""

    label: str
    precision: str
    tolerance: float


CPU_PRECISIONS = (PrecisionOptions("1e-3", "auto", 1e-3), PrecisionOptions("5e-2", "auto", 5e-2))
# The weights are random there, so the tolerances only have to tell rounding from a fault.
GPU_PRECISIONS = (
    PrecisionOptions("fp16", "fp16", 2e-2),
    PrecisionOptions("bf16", "bf16", 0.1),
    PrecisionOptions("fp8", "fp8", 0.3),
)


@dataclass(frozen=True)
class BackendConfig:
    """Plain data, so that another process can open the same backend."""

    runtime: str  # one of the names above
    precision: PrecisionOptions | None = None
    openvino_type: Literal["", "f32", "bf16"] = ""
    cuda_graph: bool = False
    uses_numpy: bool = False  # on CUDA, in place of tensors that stay on the device
    uses_replay: bool = True  # on CUDA, regions replay CUDA graphs of their own
    batching: Batching = Batching.PADDED

    @property
    def name(self) -> str:
        parts = self.runtime, self.precision.label if self.precision else "", self.openvino_type
        suffix = CUDA_GRAPH_SUFFIX * self.cuda_graph + WITH_NUMPY * self.uses_numpy
        suffix = f", {self.batching}" * bool(self.batching) + suffix
        return " ".join(filter(None, parts)) + WITHOUT_REPLAY * (not self.uses_replay) + suffix

    def open(
        self, model: Path, feed: Feed, device: DeviceName, threads: int | None
    ) -> "ModelRun | OpenVinoRun":
        if self.runtime == OPENVINO:
            return OpenVinoRun(model, feed, threads, self.openvino_type)
        # The library reads it when the session is created.
        with mock.patch.dict(os.environ, {_REPLAY_VARIABLE: f"{self.uses_replay:d}"}):
            return ModelRun(
                model,
                feed,
                device,
                threads,
                options=make_auto_tune_options() if self.runtime == AUTO_TUNE else None,
                library=self.runtime == OURS,
                cuda_graph=self.cuda_graph,
                io_binding=not self.uses_numpy,
                provider_options={NHWC: "1"} if self.runtime == NHWC else None,
            )

    def open_batches(
        self, model: Path, feeds: Sequence[Feed], device: DeviceName, threads: int | None
    ) -> BatchesRun:
        feeds = rebatch_feeds(feeds, self.batching)
        first = self.open(model, feeds[0], device, threads)
        assert isinstance(first, ModelRun)
        return BatchesRun(first, feeds)


def list_backends(case: Case, device: DeviceName, dtype: str) -> list[BackendConfig]:
    """Default onnxruntime comes first, since speedups are over it."""
    model = case if isinstance(case, ModelCase) else None
    has_lower_precisions = bool(model and model.has_lower_precisions)
    if device == "cpu" and isinstance(case, PaddedCase):
        return [
            BackendConfig(DEFAULT),
            BackendConfig(OURS),
            *(BackendConfig(OURS, p) for p in CPU_PRECISIONS if p.tolerance in case.cpu_tolerances),
            BackendConfig(DEFAULT, batching=Batching.UNPADDED),
            *(BackendConfig(runtime, batching=Batching.SORTED) for runtime in (DEFAULT, OURS)),
        ]
    if device == "cpu":
        return [
            BackendConfig(DEFAULT),
            BackendConfig(OURS),
            *(
                BackendConfig(OURS, precision)
                for precision in CPU_PRECISIONS
                if has_lower_precisions
            ),
            BackendConfig(OPENVINO, openvino_type="f32"),
            *[BackendConfig(OPENVINO, openvino_type="bf16")] * has_lower_precisions,
            # It takes long to apply, and on a CPU it changes next to nothing: BERT stands for all.
            *[BackendConfig(OPTIMIZER)] * bool(model and model.optimizer_type == "bert"),
            *[BackendConfig(TORCH_ATTENTION)] * isinstance(case, AttentionCase),
        ]
    plain = [
        BackendConfig(DEFAULT),
        BackendConfig(OURS),
        *[BackendConfig(NHWC)] * bool(model and model.is_convolutional),
    ]
    layer_peer = TORCH_ATTENTION if isinstance(case, AttentionCase) else CUBLAS
    formats = GPU_PRECISIONS[dtype == "float16" :] if has_lower_precisions else ()
    only_with_graph = [
        *(BackendConfig(OURS, precision) for precision in formats),
        *[BackendConfig(OPTIMIZER)] * bool(model and model.optimizer_type),
        *[BackendConfig(AUTO_TUNE)] * bool(model),
        BackendConfig(TORCH_COMPILE if model else layer_peer),
    ]
    return [
        *plain,
        *(replace(backend, cuda_graph=True) for backend in (*plain, *only_with_graph)),
        *(BackendConfig(runtime, uses_numpy=True) for runtime in (DEFAULT, OURS) if model),
        # A GPU times one batch, since a CUDA graph has one shape. So there is nothing to sort.
        *[BackendConfig(DEFAULT, uses_numpy=True, batching=Batching.UNPADDED)]
        * isinstance(case, PaddedCase),
        *(
            BackendConfig(OURS, uses_numpy=uses_numpy, uses_replay=False)
            for uses_numpy in (False, True)
            if model
        ),
    ]


def make_auto_tune_options() -> onnxruntime.SessionOptions:
    """An older onnxruntime would ignore the setting, and be timed under the wrong name."""
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _MIN_AUTO_TUNE_VERSION:
        raise NotImplementedError(f"onnxruntime {onnxruntime.__version__} does not have it")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.cuda.enable_gemm_auto_tune", "1")
    return options


class OpenVinoRun:
    """Like the others it gets the model with its dynamic axes, and not reshaped to the input."""

    def __init__(self, model: Path, feed: Feed, threads: int | None, number_type: str) -> None:
        import openvino

        core = openvino.Core()
        native = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if number_type == "bf16" and "BF16" not in native:
            raise NotImplementedError("this CPU has no bfloat16 instructions")
        config = {"INFERENCE_PRECISION_HINT": number_type, "PERFORMANCE_HINT": "LATENCY"}
        if threads:
            config["INFERENCE_NUM_THREADS"] = str(threads)
        self._request = core.compile_model(model, "CPU", config).create_infer_request()
        self._feed = feed

    def __call__(self) -> None:
        self._request.infer(self._feed, share_inputs=True, share_outputs=True)

    def get_outputs(self, count: int) -> list[Any]:
        return list(self._request.infer(self._feed).values())[:count]


def run_transformer_optimizer(source: Path, model_type: str, on_gpu: bool, output: Path) -> None:
    from onnxruntime.transformers import optimizer

    logging.disable(logging.WARNING)
    try:
        optimized = optimizer.optimize_model(str(source), model_type, use_gpu=on_gpu)
        optimized.save_model_to_file(str(output))
    finally:
        logging.disable(logging.NOTSET)
