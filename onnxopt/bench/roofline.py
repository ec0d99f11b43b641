"""Each node's time, against the minimum that its arithmetic and its memory traffic allow."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnxruntime

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.inputs.samples import Feed
from onnxopt.io.models import ModelSource, open_model
from onnxopt.profiling.flops import NodeProfile, disable_prepacking, profile_model
from onnxopt.profiling.hardware import Hardware, get_gpu_bandwidth, measure_cpu_bandwidth
from onnxopt.profiling.timing import time_interleaved
from onnxopt.profiling.traffic import count_bytes
from onnxopt.rewrites.ir.weight_store import WeightStore
from onnxopt.rewrites.subgraphs import CONTROL_FLOW_OPS
from onnxopt.runtime.devices import Device, DeviceName
from onnxopt.runtime.model_run import ModelRun, make_unoptimized_options
from onnxopt.runtime.probing import list_sized_nodes, make_feed, probe_inputs

PROFILED_MS = 300
MIN_RUNS, MAX_RUNS = 3, 20
SECONDS_PER_GPU_NODE = 0.05

# These contain nodes that are timed too.


@dataclass(frozen=True)
class NodeTime:
    """All the nodes of one kind and size, together."""

    name: str
    count: int
    ms: float
    flops: int
    bytes: int
    operands: str  # the type or format that sets the peak
    roofline_ms: float | None  # None where the peak is unknown
    bound: Literal["arithmetic", "memory"]


def time_nodes(
    model: ModelSource,
    feed: Feed,
    device: Device,
    threads: int | None,
    hardware: Hardware,
    run_ms: float,
) -> tuple[NodeTime, ...]:
    """The slowest first. On a GPU, only fused nodes."""
    if device.gpu:
        timed, bandwidth = _time_isolated_nodes(model, feed), get_gpu_bandwidth(device.gpu)
    else:
        timed, bandwidth = (
            _profile_nodes(model, feed, threads, run_ms),
            measure_cpu_bandwidth(threads),
        )
    groups: dict[tuple[str, str], list[tuple[NodeProfile, float]]] = defaultdict(list)
    for node, ms in timed:
        groups[_format_label(node), repr(node.inputs)].append((node, ms))
    rows = (
        _make_node_time(name, group, device.name, hardware, bandwidth)
        for (name, _), group in groups.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.ms))


def _make_node_time(
    name: str,
    group: list[tuple[NodeProfile, float]],
    device: DeviceName,
    hardware: Hardware,
    gigabytes_per_second: float,
) -> NodeTime:
    node, count = group[0][0], len(group)
    flops, byte_count = node.flops * count, count_bytes(node) * count
    operands = node.get_compute_type(device) if flops else ""
    arithmetic_ms = hardware.get_min_time_ms({operands: flops}) if flops else 0.0
    memory_ms = byte_count / gigabytes_per_second / 1e6
    return NodeTime(
        name,
        count,
        sum(ms for _, ms in group),
        flops,
        byte_count,
        operands,
        roofline_ms=None if arithmetic_ms is None else max(arithmetic_ms, memory_ms),
        bound="arithmetic" if (arithmetic_ms or 0) > memory_ms else "memory",
    )


def _profile_nodes(
    model: ModelSource, feed: Feed, threads: int | None, run_ms: float
) -> Iterator[tuple[NodeProfile, float]]:
    """The nodes that onnxruntime really runs, each with its median time in the whole model."""
    runs = min(max(round(PROFILED_MS / run_ms), MIN_RUNS), MAX_RUNS)
    times = defaultdict(list)
    for node in profile_model(model, feed, "cpu", onnxruntime.SessionOptions(), threads, runs):
        times[node.name].append(node.microseconds)
    shape_profile = profile_model(
        model, feed, "cpu", disable_prepacking(onnxruntime.SessionOptions()), threads
    )
    visits = Counter(node.name for node in shape_profile)
    for node in shape_profile:
        if node.op not in CONTROL_FLOW_OPS and (all_runs := times[node.name]):
            warm = all_runs[visits[node.name] :] or all_runs
            yield node, statistics.median(warm) / 1e3


def _time_isolated_nodes(source: ModelSource, feed: Feed) -> Iterator[tuple[NodeProfile, float]]:
    """On a GPU, a profile has only the time that it takes to launch a kernel."""
    store = WeightStore()
    model = open_model(source, store)
    nodes = list_sized_nodes(model, feed)
    values = probe_inputs(model, (node.model for node in nodes), feed)
    for node in nodes:
        inputs, spec = make_feed(node.model, values), node.spec
        run = ModelRun(
            node.make_repeated_model(),
            inputs,
            "cuda",
            options=make_unoptimized_options(),
            cuda_graph=True,
        )
        ms = time_interleaved([run], SECONDS_PER_GPU_NODE)[0].median_ms / node.copy_count
        input_types = [to_numpy_dtype(input_type).name for input_type in spec.input_types]
        output_types = [to_numpy_dtype(spec.output_type).name] * spec.output_count
        tensors = input_types, node.inputs, output_types, node.outputs
        yield from [
            (NodeProfile("", type(spec).__name__, spec, *tensors, ms * 1e3), ms)
        ] * node.count


def _format_label(node: NodeProfile) -> str:
    shape = "x".join(map(str, node.outputs[0])) if node.outputs else ""
    if node.spec:
        return f"{node.spec.summary} [{shape}]"
    operand_shape = f" by {'x'.join(map(str, node.inputs[1]))}" if node.flops else ""
    return f"{node.op}{operand_shape} [{shape}]"
