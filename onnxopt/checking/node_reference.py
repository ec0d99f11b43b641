"""The outputs that every kernel variant of one fused node must give on one input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.checking.comparison import (
    TF32_TOLERANCE,
    TOLERANCES,
    Difference,
    compare_values,
    get_op_tolerance,
)
from onnxopt.custom_ops.nodes import read_spec, to_numpy_dtype
from onnxopt.custom_ops.schema import Format
from onnxopt.custom_ops.support.cache import hash_contents
from onnxopt.inputs.samples import Feed
from onnxopt.runtime.runner import Runner

FP8_TOLERANCE = 0.1  # a definition does not round its input to e4m3, which costs about 0.03


class NodeReference:
    """Runs the definition of a one-node model, in float32 on the CPU."""

    def __init__(self, model: onnx.ModelProto, feed: Feed, threads: int | None) -> None:
        spec = read_spec(model.graph.node[0])
        outputs = Runner.for_reference(model, threads)(feed)
        self.expected, self._dtype = list(outputs.values()), to_numpy_dtype(spec.output_type)
        # A GPU reuses freed memory, where the previous variant's result would hide a missing store.
        self.poisoned_outputs = {
            name: np.full(output.shape, np.nan, self._dtype) for name, output in outputs.items()
        }
        self._differences: dict[str, Difference] = {}
        self.tolerance = max(
            TOLERANCES.get(self._dtype.name, TF32_TOLERANCE),
            FP8_TOLERANCE if spec.format is Format.FP8 else get_op_tolerance(spec),
        )

    def compare_outputs(self, outputs: Sequence[NDArray[Any]]) -> Difference:
        """Many variants give identical bits, and a hash is much cheaper than a comparison."""
        key = hash_contents(*(output.tobytes() for output in outputs))
        if key not in self._differences:
            pairs = zip(outputs, self.expected, strict=True)
            differences = (
                compare_values(actual, expected, self._dtype) for actual, expected in pairs
            )
            self._differences[key] = max(differences, key=Difference.severity)
        return self._differences[key]
