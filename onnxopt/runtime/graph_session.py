"""CUDA graphs behind an ordinary `run`."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.runtime.binding import Binding, get_host_inputs

MAX_GRAPHS = 32
_NO_GRAPH = -1

# While a stream is captured, CUDA rejects some calls from any thread, such as allocations.
_capture_lock = threading.Lock()


class GraphSession:
    """Captures one CUDA graph for each set of input shapes, and replays it on later runs.

    Threads may share it; their runs are serialized. onnxruntime cannot free a graph, so shapes
    after the first `max_graphs` run without one.
    """

    def __init__(self, session: onnxruntime.InferenceSession, max_graphs: int) -> None:
        self._session, self._max_graphs = session, max_graphs
        self.get_inputs, self.get_outputs = session.get_inputs, session.get_outputs
        self.get_modelmeta, self.get_providers = session.get_modelmeta, session.get_providers
        self._output_indices = {
            output.name: index for index, output in enumerate(session.get_outputs())
        }
        self._host_inputs = get_host_inputs(session)
        self._graphs: dict[object, tuple[Binding, onnxruntime.RunOptions]] = {}
        self._captured: set[tuple[object, int]] = set()  # by which thread
        self._graph_ids = itertools.count()
        self._run_lock = threading.Lock()
        self._worker = _Worker()

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, NDArray[Any]]
    ) -> list[NDArray[Any]]:
        """As `InferenceSession.run`, for NumPy arrays."""
        for name, array in input_feed.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
                raise OnnxoptError(
                    f"With cuda_graph, input {name!r} must be a numeric NumPy array."
                )
        if unknown := [name for name in output_names or () if name not in self._output_indices]:
            raise OnnxoptError(
                f"{unknown[0]!r} is none of the outputs {list(self._output_indices)}."
            )
        indices = [self._output_indices[name] for name in output_names or self._output_indices]
        # onnxruntime keeps graphs and library handles for every thread that runs, and never frees
        # them. So only two threads run: the main one, to avoid a context switch, and a worker.
        if threading.current_thread() is threading.main_thread():
            return self._run(indices, dict(input_feed))
        return self._worker.call(partial(self._run, indices, dict(input_feed)))

    def _run(self, indices: list[int], feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        # A graph replays only the GPU's work, so it is valid for one value of the host inputs.
        key = frozenset(
            (name, array.dtype, array.shape, name in self._host_inputs and array.tobytes())
            for name, array in feed.items()
        )
        with self._run_lock:
            if key in self._graphs:
                binding, options = self._graphs[key]
                binding.update(feed)
            elif len(self._graphs) < self._max_graphs:
                binding, options = (
                    Binding(self._session, feed),
                    _make_run_options(next(self._graph_ids)),
                )
            else:
                warnings.warn(
                    f"This session has {self._max_graphs} CUDA graphs, and runs other shapes "
                    "without one. Pad inputs to fewer shapes, or raise max_graphs.",
                    stacklevel=1,
                )
                binding = Binding(self._session, feed)
                binding.run(_make_run_options(_NO_GRAPH))
                return binding.get_outputs(indices)

            if (capture := (key, threading.get_ident())) in self._captured:
                binding.run(options)
            else:
                with _capture_lock:
                    binding.run(options)
                self._graphs[key] = binding, options
                self._captured.add(capture)
            return binding.get_outputs(indices)


Outputs = list[NDArray[Any]]
_Job = tuple[Callable[[], Outputs], Future[Outputs]]


class _Worker:
    """Not an executor, which would reject work from threads that outlive the main one."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        threading.Thread(target=self._process_jobs, args=[self._jobs], daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def call(self, function: Callable[[], Outputs]) -> Outputs:
        self._jobs.put((function, result := Future[Outputs]()))
        return result.result()

    @staticmethod
    def _process_jobs(jobs: SimpleQueue[_Job | None]) -> None:
        while job := jobs.get():
            try:
                job[1].set_result(job[0]())
            except Exception as error:
                job[1].set_exception(error)
            del job  # or waiting for the next would keep the session alive


def _make_run_options(graph_id: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
