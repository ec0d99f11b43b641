"""One model on one input, set up for repeated runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from onnxopt.custom_ops.support.errors import format_one_line
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.io.models import ModelSource, describe_source
from onnxopt.runtime.binding import Binding
from onnxopt.runtime.devices import DeviceName, select_device
from onnxopt.runtime.runner import FATAL_ONLY, RunFailed
from onnxopt.runtime.sessions import session


class ModelRun:
    """A call returns when the device has finished.

    On CUDA, inputs and outputs stay there, unless `io_binding=False` asks for a plain run.
    """

    def __init__(
        self,
        model: ModelSource,
        feed: Feed,
        device: DeviceName,
        threads: int | None = None,
        *,
        options: onnxruntime.SessionOptions | None = None,
        library: bool = True,
        cuda_graph: bool = False,
        io_binding: bool = True,
        initial_outputs: Feed | None = None,
        provider_options: Mapping[str, str] | None = None,
    ) -> None:
        options = options or onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        device = select_device(device).name
        self.session = session(
            model,
            device=device,
            threads=threads,
            options=options,
            provider_options={**(provider_options or {}), "enable_cuda_graph": f"{cuda_graph:d}"},
            library=library,
        )
        self._name, self._feed = describe_source(model), feed
        self._binding: Binding | None = None
        interface = [*self.session.get_inputs(), *self.session.get_outputs()]
        # A plain run cannot exchange bfloat16 with NumPy.
        if (device == "cuda" and io_binding) or any(
            "bfloat16" in value.type for value in interface
        ):
            try:
                self._binding = Binding(self.session, feed, initial_outputs)
            except Exception as error:  # onnxruntime's errors share no common base class
                raise self._make_run_error(error) from error

    def __call__(self) -> None:
        try:
            if self._binding:
                self._binding.run()
            else:
                self.session.run(None, self._feed)
        except Exception as error:
            raise self._make_run_error(error) from error

    def get_outputs(self, count: int | None = None) -> list[Any]:
        """Runs once more, and returns all outputs or the first `count`."""
        if not self._binding:
            return list(self.session.run(None, self._feed))[:count]
        self()
        return self._binding.get_outputs(range(len(self.session.get_outputs()))[:count])

    def _make_run_error(self, error: Exception) -> RunFailed:
        return RunFailed(
            f"{self._name} fails on {describe_feed(self._feed)}: {format_one_line(error)}\n"
            "Give valid --inputs or --shape."
        )


def make_library_options(library: Path) -> onnxruntime.SessionOptions:
    """For `ModelRun(library=False)` on fused nodes as they are, with a copy of the op library."""
    options = make_unoptimized_options()
    options.register_custom_ops_library(str(library))
    return options


def make_unoptimized_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
