"""Precision choices, and the value ranges that make a 16-bit float safe."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import (
    Attention,
    ElementType,
    InputNorm,
    Linear,
    Op,
    Precision,
)

# Later inputs may be larger than the samples.
HEADROOM = 4
# Below the lower limit, most of a tensor's values would be subnormal.
ABSMAX_RANGES = {ElementType.F16: (2.0**-10, 65504.0), ElementType.BF16: (0.0, 3.38e38)}


PrecisionChoices = Mapping[str, Precision]  # by each node's first output


@dataclass(frozen=True)
class TensorStatistics:
    """Of one tensor, over all samples."""

    absmax: float  # of its finite values
    # For each feature, if a GEMM with a weight reads it.
    mean_squares: NDArray[np.float64] | None = None

    def is_representable_in(self, half: ElementType) -> bool:
        low, high = ABSMAX_RANGES[half]
        return self.absmax == 0 or low <= self.absmax <= high / HEADROOM


def has_input_norm(spec: Op) -> bool:
    return isinstance(spec, Linear) and spec.input_norm is not InputNorm.NONE


def list_gemm_operands(node: onnx.NodeProto, spec: Op) -> list[str]:
    """The keys of the statistics of the values that the node's GEMMs multiply."""
    if has_input_norm(spec):
        return [f"{node.output[0]} (normalized input)"]
    return [node.input[index] for index in spec.data_inputs]


def find_range_violation(
    node: onnx.NodeProto,
    half: ElementType,
    statistics: Mapping[str, TensorStatistics],
    constants: Mapping[str, object],
) -> str:
    """Why the node must not round its operands to a 16-bit float, or ""."""
    spec = read_spec(node)
    names = list_gemm_operands(node, spec)
    if isinstance(spec, Attention):
        if spec.has_bias and node.input[spec.BIAS_INPUT] not in constants:
            return f"its bias may hold a mask's fill, which would overflow {half}"
        names.append(node.output[0])
    for name in names:
        if not statistics[name].is_representable_in(half):
            absmax = statistics[name].absmax
            return f"the largest value of '{name}', {absmax:.1e}, is outside the range of {half}"
    return ""
