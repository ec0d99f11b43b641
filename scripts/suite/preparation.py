"""The slow, untimed work before a case is measured: optimizing it and running the reference."""

import fnmatch
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnxopt
from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops.schema.base import OPSET_VERSION
from onnxopt.custom_ops.support.cache import hash_contents
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.samples import Feed
from onnxopt.io.models import load_model, save_model
from onnxopt.profiling.flops import get_compute_type
from onnxopt.rewrites.ir.protos import list_kernel_specs
from onnxopt.rewrites.regions.conversion import REGIONS_STEP
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.runner import Runner
from suite.backends import (
    DEFAULT,
    OPTIMIZER,
    OURS,
    BackendConfig,
    list_backends,
    run_transformer_optimizer,
)
from suite.cases import Case, LayerCase, ModelCase, PaddedCase, get_export_name
from suite.inputs import generate_feed, make_search_feeds, make_timed_feed
from suite.layers import get_gpu_copy_count, make_layer_model
from suite.padding import (
    Batching,
    gather_live_outputs,
    generate_passage_feeds,
    make_passage_feeds,
    rebatch_feeds,
)


@dataclass(frozen=True)
class Settings:
    device: DeviceName
    threads: int | None
    export: str  # such as dynamo or ts_half
    models: Path
    optimized: Path  # what is already here is used again
    seconds: float = 1
    memory: bool = False
    is_dry_run: bool = False
    without: tuple[str, ...] = ()  # patterns of backend names

    @property
    def dtype(self) -> str:
        return "float16" if self.export.endswith("_half") else "float32"

    def create_directory(self) -> Path:
        """For the optimized models and the expected outputs."""
        directory = self.optimized / ("dry-run" if self.is_dry_run else self.device)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def list_backends(self, case: Case) -> list[BackendConfig]:
        return [
            backend
            for backend in list_backends(case, self.device, self.dtype)
            if backend.name in (DEFAULT, OURS)
            or not any(fnmatch.fnmatchcase(backend.name, pattern) for pattern in self.without)
        ]


@dataclass(frozen=True)
class Optimization:
    """How a backend's model was made."""

    seconds: float
    gemm_counts: dict[str, int]  # fused nodes with a GEMM, by their operands' type or format


class PreparedCase:
    """A case's files, each made when it is first needed."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self._case, self._settings = case, settings
        self._directory = settings.create_directory()
        self.copy_count = 1  # of a layer, or of padded batches, in one run
        if isinstance(case, LayerCase):
            self.copy_count = get_gpu_copy_count(case) if settings.device == "cuda" else 1
            self.source = write_if_missing(
                self._directory / f"{case.name}-{settings.dtype}.onnx",
                lambda path: save_model(
                    make_layer_model(case, settings.dtype, self.copy_count), path
                ),
            )
        else:
            self.source = find_exported_model(case, settings)
        self._model = load_model(self.source, external_data=False)

        # A GPU host may have no network for tokenizers, and its weights are random anyway.
        realistic = settings.device == "cpu" and not settings.is_dry_run
        self.batches: list[Feed] = []  # of a padded case; `feed` is the first
        self._search_feeds: Callable[[], list[Feed]]
        if isinstance(case, PaddedCase):
            make_feeds = make_passage_feeds if realistic else generate_passage_feeds
            self.batches, search_feeds = make_feeds(case, self._model)
            self.feed, self.copy_count = self.batches[0], len(self.batches)
            self._search_feeds = partial(list, search_feeds)
        elif realistic and isinstance(case, ModelCase):
            self.feed = make_timed_feed(case, self._model)
            self._search_feeds = partial(make_search_feeds, case, self._model)
        else:
            self.feed = generate_feed(case, self._model)
            self._search_feeds = partial(list, [self.feed])

    def get_expected(self) -> NDArray[Any]:
        """The first output, which is a model's only one. Of padded batches, its live rows."""
        feeds = rebatch_feeds(self.batches, Batching.UNPADDED) if self.batches else [self.feed]

        def run_reference(path: Path) -> None:
            run = Runner.for_reference(load_model(self.source), None)
            outputs = [next(iter(run(feed).values())) for feed in feeds]
            np.save(path, gather_live_outputs(feeds, outputs) if self.batches else outputs[0])

        inputs = hash_contents(*(array.tobytes() for feed in feeds for array in feed.values()))[:8]
        return np.asarray(np.load(write_if_missing(self._get_path(f"{inputs}.npy"), run_reference)))

    def get_model_path(self, backend: BackendConfig) -> Path:
        case, on_gpu = self._case, self._settings.device == "cuda"
        if backend.runtime == OPTIMIZER and isinstance(case, ModelCase) and case.optimizer_type:
            write = partial(run_transformer_optimizer, self.source, case.optimizer_type, on_gpu)
            return write_if_missing(self._get_path("transformer.onnx"), write)
        if backend.runtime == OURS:
            return write_if_missing(
                self._get_path(f"{self._get_stem(backend)}.onnx"), partial(self._optimize, backend)
            )
        return self.source

    def read_optimization(self, backend: BackendConfig) -> Optimization:
        return Optimization(
            **json.loads(self._get_path(f"{self._get_stem(backend)}.json").read_text())
        )

    def _optimize(self, backend: BackendConfig, path: Path) -> None:
        settings = self._settings
        options: dict[str, Any] = {"inputs": self.feed}
        if precision := backend.precision:
            options = {"inputs": self._search_feeds()}
            options |= {"precision": precision.precision, "tolerance": precision.tolerance}
        if isinstance(self._case, PaddedCase):
            options |= {"inputs": self._search_feeds(), "padded_outputs": self._case.padded_outputs}
        start = time.perf_counter()
        onnxopt.optimize(
            self.source,
            path,
            device=settings.device,
            threads=settings.threads,
            # A layer case times its kernels alone, with no replay or prefetch between its copies.
            skip=[REGIONS_STEP] * isinstance(self._case, LayerCase),
            tune_budget=0,  # other cases may be using the GPU
            measure=False,
            **options,
        )
        seconds = time.perf_counter() - start
        specs = list_kernel_specs(load_model(path, external_data=False))
        gemm_specs = (spec for spec in specs if spec.has_gemm)
        counts = Counter(get_compute_type(spec, settings.device) for spec in gemm_specs)
        write_json(
            Optimization(seconds, dict(counts)), self._get_path(f"{self._get_stem(backend)}.json")
        )

    def _get_path(self, suffix: str) -> Path:
        return self._directory / f"{self.source.stem}.{suffix}"

    def _get_stem(self, backend: BackendConfig) -> str:
        """With the op set's version, so that a model cached in an earlier format is not reused."""
        stem = f"onnxopt-opset{OPSET_VERSION}" + "-padded" * isinstance(self._case, PaddedCase)
        return f"{stem}-{backend.precision.label}" if backend.precision else stem


def find_exported_model(case: ModelCase, settings: Settings) -> Path:
    path = settings.models / f"{get_export_name(case, settings.export)}.onnx"
    if not path.is_file():
        raise OnnxoptError(f"There is no {path}. Run: scripts/export_models.py {path.stem}")
    return path


def write_if_missing(path: Path, write: Callable[[Path], object]) -> Path:
    """A run that is stopped leaves no half-written file under the final name."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="unfinished-") as temp_directory:
            write(Path(temp_directory, path.name))
            # A model's external data goes first.
            for file in sorted(
                Path(temp_directory).iterdir(), key=lambda file: file.name == path.name
            ):
                file.rename(path.with_name(file.name))
    return path
