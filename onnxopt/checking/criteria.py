"""What an output must meet: its tolerance, and the user's metric."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.checking.comparison import (
    FLOAT32_TOLERANCE,
    TF32_TOLERANCE,
    TOLERANCES,
    get_op_tolerance,
)
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.rewrites.ir.protos import get_metadata, iter_fused_nodes, set_metadata
from onnxopt.runtime.devices import Device
from onnxopt.runtime.upcast import HALF_TYPES, get_compute_types

Tolerances = float | Mapping[str, float]
# Takes an output's name, its value and the reference's. Returns pass or fail, or an error.
Metric = Callable[[str, Any, Any], bool | float]

OTHER_OUTPUTS = "*"
METADATA_KEY = "onnxopt.tolerance"  # its value is a JSON object of tolerances by output name
MAX_RECORDED_TOLERANCE = 0.25  # the loosest at which a zeroed slice still fails


@dataclass(frozen=True)
class Criteria:
    default_tolerance: float
    user_tolerances: Mapping[str, float] = field(default_factory=dict)
    recorded_tolerances: Mapping[str, float] = field(default_factory=dict)
    metric: Metric | None = None

    def get_tolerance(self, name: str = OTHER_OUTPUTS) -> float:
        if self.is_strict(name):
            return _look_up_tolerance(self.user_tolerances, name)
        return max(self.default_tolerance, _look_up_tolerance(self.recorded_tolerances, name))

    def is_strict(self, name: str = OTHER_OUTPUTS) -> bool:
        """Whether the user set the tolerance, which the output itself must then meet."""
        return name in self.user_tolerances or OTHER_OUTPUTS in self.user_tolerances

    def apply_metric(self, name: str, actual: Any, expected: Any) -> str | None:
        """Why the metric rejects the output, if it does."""
        if self.metric is None:
            return None
        value = self.metric(name, actual, expected)
        if isinstance(value, bool | np.bool_):
            return None if value else "the metric returned False"
        if not isinstance(value, Real):
            raise OnnxoptError(
                f"metric returned {value!r} for {name!r}. Return a bool or an error."
            )
        limit = self.get_tolerance(name)
        return None if value <= limit else f"the metric returned {value:.3g}, above {limit:g}"

    def list_notes(self) -> list[str]:
        """What a reader of the common tolerance would not expect."""
        names = [
            n for n in {**self.recorded_tolerances, **self.user_tolerances} if n != OTHER_OUTPUTS
        ]
        notes = [f"Output {name!r} has tolerance {self.get_tolerance(name):g}." for name in names]
        if self.recorded_tolerances and not self.is_strict():
            notes.append("The tolerance is the one that the candidate file records.")
        return notes

    def with_recorded_tolerances(
        self, reference: onnx.ModelProto, candidate: onnx.ModelProto
    ) -> "Criteria":
        """A record applies only to reduced precision, and cannot make the check meaningless."""
        text = get_metadata(candidate, METADATA_KEY)
        try:
            recorded = dict(json.loads(text).items()) if text is not None else {}
            _require_valid_tolerances(recorded)
        except (ValueError, AttributeError, RecursionError, OnnxoptError) as error:
            raise OnnxoptError(
                f"The metadata {METADATA_KEY}={text!r} is malformed. Optimize the model again."
            ) from error
        specs = map(read_spec, iter_fused_nodes(candidate))
        is_reduced = any(get_op_tolerance(spec) or spec.format.is_block_format for spec in specs)
        if text == get_metadata(reference, METADATA_KEY) or not is_reduced:
            return self
        bounded = {name: min(value, MAX_RECORDED_TOLERANCE) for name, value in recorded.items()}
        return replace(self, recorded_tolerances=bounded)

    def record_tolerances(self, model: onnx.ModelProto) -> None:
        """So that a later check of a reduced-precision model needs no option."""
        names = OTHER_OUTPUTS, *self.user_tolerances
        tolerances = {name: min(self.get_tolerance(name), MAX_RECORDED_TOLERANCE) for name in names}
        set_metadata(model, METADATA_KEY, json.dumps(tolerances, sort_keys=True))


def make_criteria(
    reference: onnx.ModelProto, device: Device, tolerance: Tolerances | None, metric: Metric | None
) -> Criteria:
    tolerances = tolerance if isinstance(tolerance, Mapping) else {OTHER_OUTPUTS: tolerance}
    user_tolerances = {name: value for name, value in tolerances.items() if value is not None}
    _require_valid_tolerances(user_tolerances)
    outputs = [output.name for output in reference.graph.output]
    if unknown := user_tolerances.keys() - {OTHER_OUTPUTS, *outputs}:
        raise OnnxoptError(
            f"A tolerance is given for {unknown.pop()!r}, but the outputs are {outputs}."
        )
    if all(user_tolerances.get(name) == math.inf for name in outputs):
        raise OnnxoptError(f"Every output is exempt ({outputs}), so nothing would be compared.")
    user_tolerances = {name: float(value) for name, value in user_tolerances.items()}
    return Criteria(get_default_tolerance(reference, device), user_tolerances, metric=metric)


def get_default_tolerance(model: onnx.ModelProto, device: Device) -> float:
    """The tolerance of the model's lowest precision. On CUDA, float32 means TF32."""
    half_types = get_compute_types(model) & HALF_TYPES
    names = (helper.tensor_dtype_to_np_dtype(element_type).name for element_type in half_types)
    float32_tolerance = TF32_TOLERANCE if device.gpu else FLOAT32_TOLERANCE
    formats = map(get_op_tolerance, map(read_spec, iter_fused_nodes(model)))
    return max([float32_tolerance, *(TOLERANCES[name] for name in names), *formats])


def _require_valid_tolerances(tolerances: Mapping[str, Any]) -> None:
    for name, value in tolerances.items():
        is_valid = isinstance(value, Real) and float(value) >= 0
        if not is_valid or (name == OTHER_OUTPUTS and value == math.inf):
            raise OnnxoptError(f"tolerance={value!r} is invalid. Give a number >= 0, like 1e-3.")


def _look_up_tolerance(tolerances: Mapping[str, float], name: str) -> float:
    return tolerances.get(name, tolerances.get(OTHER_OUTPUTS, 0.0))
