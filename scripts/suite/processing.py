"""Runs onnxruntime's quantizer or Optimum's optimizer, as users do before they run onnxopt."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime import quantization


class SingleFeedReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Mapping[str, Any]) -> None:
        self._feeds = iter([feed])

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._feeds, None)


def quantize_dynamically(path: Path, feed: Mapping[str, Any]) -> None:
    """With the settings of the `model_quantized.onnx` files that transformers.js publishes."""
    quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True)


def quantize_statically(path: Path, feed: Mapping[str, Any], is_signed: bool = True) -> None:
    """QDQ. Signed activations are the default; onnxruntime runs unsigned ones faster on x86."""
    types = quantization.QuantType
    quantization.quantize_static(
        path,
        path,
        SingleFeedReader(feed),
        per_channel=True,
        activation_type=types.QInt8 if is_signed else types.QUInt8,
    )


def export_with_optimum_o3(classifier: Any, path: Path) -> None:
    """Uses Optimum's environment: O3 recognizes attention only in transformers 4's graphs."""
    from environments import OPTIMUM_REQUIREMENTS, create_environment

    with tempfile.TemporaryDirectory() as directory:
        classifier.save_pretrained(directory)
        python = create_environment(OPTIMUM_REQUIREMENTS)
        command = python, "-m", "optimum.exporters.onnx", f"--model={directory}"
        options = "--task=text-classification", "--optimize=O3", f"{directory}/onnx"
        subprocess.run([*command, *options], check=True)
        shutil.copyfile(f"{directory}/onnx/model.onnx", path)
