"""Counts the floating-point operations in a model's GEMMs and convolutions."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import (
    ElementType,
    Format,
    Op,
    Shapes,
)
from onnxopt.inputs.samples import Feed
from onnxopt.io.models import ModelSource, load_model, open_model
from onnxopt.rewrites.analysis.multiply_adds import (
    MULTIPLY_ADD_COUNTERS,
)
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.ir.weight_store import WeightStore
from onnxopt.rewrites.regions.conversion import has_regions
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.model_run import ModelRun, make_unoptimized_options

_TYPE_NAMES = {ElementType.F32: "float", ElementType.F16: "float16", ElementType.BF16: "bfloat16"}


def get_compute_type(spec: Op, device: DeviceName) -> str:
    """The type in which the op's GEMMs are computed, as a key of `Hardware.peak_tflops`."""
    if spec.format is Format.AFFINE8 and device == "cpu":
        return str(Format.INT8)
    native = (Format.FP8,) if device == "cuda" else (Format.INT16, Format.INT8)
    if spec.format in native:
        return str(spec.format)
    return _TYPE_NAMES[ElementType(spec.data_type)]


@dataclass(frozen=True)
class NodeProfile:
    """One run of one node, as onnxruntime's profile has it."""

    name: str
    op: str
    spec: Op | None  # of a fused node
    input_types: Sequence[str]
    inputs: Shapes
    output_types: Sequence[str]
    outputs: Shapes
    microseconds: float  # on the host

    @property
    def flops(self) -> int:
        if self.spec:
            return 2 * self.spec.count_multiply_adds(self.inputs, self.outputs)
        counter = MULTIPLY_ADD_COUNTERS.get(self.op)
        return 2 * counter(self.inputs, self.outputs) if counter else 0

    def get_compute_type(self, device: DeviceName) -> str:
        return get_compute_type(self.spec, device) if self.spec else self.input_types[0]


def profile_model(
    model: ModelSource,
    feed: Feed,
    device: DeviceName,
    options: onnxruntime.SessionOptions,
    threads: int | None = None,
    runs: int = 1,
) -> list[NodeProfile]:
    """A profile has the real shapes, even in loops."""
    store = WeightStore()
    if has_regions(load_model(model, external_data=False)):  # a profile would not show their nodes
        model = open_model(model, store)
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as temp_directory:
        options.profile_file_prefix = str(Path(temp_directory) / "profile")
        run = ModelRun(model, feed, device, threads, options=options)
        for _ in range(runs):
            run()
        events = json.loads(Path(run.session.end_profiling()).read_text(errors="replace"))

    fused = iter_fused_nodes(load_model(model, external_data=False))
    specs = {(node.name, node.op_type): read_spec(node) for node in fused}
    profiles = []
    for event in events:
        if "input_type_shape" in (node := event.get("args", {})):
            name, op = event["name"].removesuffix("_kernel_time"), node["op_name"]
            tensors = (
                *_parse_type_shapes(node["input_type_shape"]),
                *_parse_type_shapes(node["output_type_shape"]),
            )
            profiles.append(NodeProfile(name, op, specs.get((name, op)), *tensors, event["dur"]))
    return profiles


def disable_prepacking(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """A profile leaves out the shapes of weights that onnxruntime has packed."""
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def count_flops(model: ModelSource, feed: Feed, device: DeviceName) -> dict[str, int]:
    """The operations in one run, by the type or format of their operands."""
    flops: Counter[str] = Counter()
    for node in profile_model(model, feed, device, disable_prepacking(make_unoptimized_options())):
        if node.flops:
            flops[node.get_compute_type(device)] += node.flops
    return dict(flops)


def _parse_type_shapes(tensors: Sequence[Mapping[str, Any]]) -> tuple[list[str], Shapes]:
    pairs = [pair for tensor in tensors for pair in tensor.items()]
    return [type_name for type_name, _ in pairs], [tuple(shape) for _, shape in pairs]
