"""Skeletons: the suite's graphs without their weights, small enough to travel in the bundle.

`python -m bundle.skeletons SKELETON OUTPUT` fills one with random weights. The graph and the shapes
are the exported model's, so the timings are too.
"""

import json
import lzma
import math
import sys
from pathlib import Path

import numpy as np
import onnx

_WEIGHT_TYPES = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.UINT8,
    onnx.TensorProto.INT8,
)
_MIN_ELEMENT_COUNT = 64
_MIN_DISTINCT_COUNT = 16  # a mask or a table of scales has fewer values, and must stay as it is
_SAMPLE_COUNT = 2**20
_STATISTICS_KEY = "skeleton.statistics"


def strip_weights(source: Path, skeleton: Path) -> None:
    """Replace each weight with its mean, standard deviation and minimum."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.data_type not in _WEIGHT_TYPES or math.prod(tensor.dims) < _MIN_ELEMENT_COUNT:
            continue
        values = onnx.numpy_helper.to_array(tensor).ravel()[:_SAMPLE_COUNT].astype(np.float64)
        if np.isfinite(values).all() and len(np.unique(values)) >= _MIN_DISTINCT_COUNT:
            statistics = [values.mean(), values.std(), values.min()]
            tensor.CopyFrom(
                onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
            tensor.metadata_props.add(key=_STATISTICS_KEY, value=json.dumps(statistics))
    for node in model.graph.node:
        del node.metadata_props[:]
    skeleton.write_bytes(lzma.compress(model.SerializeToString()))


def fill_weights(skeleton: Path, output: Path) -> None:
    model = onnx.load_from_string(lzma.decompress(skeleton.read_bytes()))
    generator = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if [entry.key for entry in tensor.metadata_props] == [_STATISTICS_KEY]:
            mean, deviation, minimum = json.loads(tensor.metadata_props.pop().value)
            values = generator.standard_normal(tuple(tensor.dims), np.float32) * deviation + mean
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            # The minimum keeps a variance positive.
            values = values.clip(minimum, np.iinfo(dtype).max if dtype.kind in "iu" else None)
            tensor.raw_data = values.astype(dtype).tobytes()
    output.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, output)


if __name__ == "__main__":
    fill_weights(*map(Path, sys.argv[1:]))
