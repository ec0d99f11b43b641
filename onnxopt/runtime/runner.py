"""Runs a model for the check, as the reference or as users would."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.inputs.signature import list_model_inputs
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.input_quantization import CONFIG_KEY, remove_int8_accuracy_levels
from onnxopt.runtime.qk_norms import decompose_qk_norms
from onnxopt.runtime.sessions import session
from onnxopt.runtime.unsigned_weights import make_weights_unsigned
from onnxopt.runtime.upcast import HALF_TYPES, upcast_model

Outputs = dict[str, Any]

FATAL_ONLY = 4  # errors arrive as exceptions; onnxruntime need not print them too


class RunFailed(OnnxoptError):
    """The model loaded but rejected an input."""


class Runner:
    def __init__(
        self,
        model: onnx.ModelProto,
        device: DeviceName,
        threads: int | None,
        *,
        library: bool | Path,
        is_reference: bool = False,
        always_packs: bool = False,
        quantizes_inputs: bool = True,
    ) -> None:
        """A reference run is in float32, with onnxruntime's optimizations off.

        Any other is as users would run it, except for standard bfloat16 nodes, which the CPU lacks,
        and for standard integer GEMMs, which are exact in every run.
        A path as `library` is a copy of the op library to use instead of the installed one.
        With `always_packs`, CUDA regions also pack batches that are too small to gain from it.
        Without `quantizes_inputs`, fused nodes with block-quantized weights keep float32 inputs.
        """
        types = HALF_TYPES if is_reference else {onnx.TensorProto.BFLOAT16}
        model = make_weights_unsigned(upcast_model(model, types, keep_fused=bool(library)))
        if device == "cpu":
            model = decompose_qk_norms(model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        if not quantizes_inputs:
            options.add_session_config_entry(CONFIG_KEY, "0")
        if is_reference:
            model = remove_int8_accuracy_levels(model)
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")  # costs memory
        if always_packs:
            options.add_session_config_entry("onnxopt.always_pack", "1")
        if isinstance(library, Path):
            options.register_custom_ops_library(str(library))
        self._session = session(
            model, device=device, threads=threads, options=options, library=library is True
        )
        inputs = (*list_model_inputs(model), *list_model_inputs(model, optional=True))
        self._input_types = {spec.name: spec.dtype for spec in inputs}

    @staticmethod
    def for_reference(model: onnx.ModelProto, threads: int | None) -> "Runner":
        return Runner(model, "cpu", threads, library=False, is_reference=True)

    def __call__(self, feed: Feed) -> Outputs:
        options = onnxruntime.RunOptions()
        options.log_severity_level = FATAL_ONLY
        cast_feed = {name: _cast_value(x, self._input_types.get(name)) for name, x in feed.items()}
        try:
            values = self._session.run(None, cast_feed, options)
        except Exception as error:  # onnxruntime's errors share no common base class
            raise RunFailed(
                f"The run on {describe_feed(feed)} failed: {format_one_line(error)}"
            ) from error
        names = (output.name for output in self._session.get_outputs())
        # The arrays may be views of the session's arena, which they would keep alive.
        return {
            n: v.copy() if isinstance(v, np.ndarray) else v
            for n, v in zip(names, values, strict=True)
        }


def _cast_value(value: Any, dtype: np.dtype[Any] | None) -> Any:
    if isinstance(value, list):
        return [np.asarray(item, dtype) for item in value]
    return value if isinstance(value, dict) else np.asarray(value, dtype)
