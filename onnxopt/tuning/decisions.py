"""Leaves unfused what `onnxopt tune` found slower than the original nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

import onnx

from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec, get_gpu_spec
from onnxopt.custom_ops.cuda.planning.launch_plan import UNTUNED
from onnxopt.custom_ops.cuda.planning.registry import list_candidate_names, make_tuned_plan
from onnxopt.custom_ops.cuda.planning.tuned_choices import (
    get_gpu_key,
    get_tuned_choices,
    hash_plan_sources,
)
from onnxopt.custom_ops.schema import Op
from onnxopt.custom_ops.support.cache import hash_contents
from onnxopt.custom_ops.support.library_loader import get_cpu_kernel_name, get_library_path
from onnxopt.custom_ops.support.tuning_records import (
    TuningRecord,
    TuningState,
    deduplicate_specs,
    find_records,
)
from onnxopt.profiling.hardware import get_cpu_name
from onnxopt.rewrites.fusions.quantized.profitability import find_cpu_int8_rejection
from onnxopt.rewrites.inlining import inline_functions
from onnxopt.rewrites.ir.qdq import INT8_RULE_NAME
from onnxopt.rewrites.ir.rule import NearMiss
from onnxopt.rewrites.pipeline import FUNCTIONS_STEP, RewriteResult, rewrite_model
from onnxopt.tuning.partitions import Partitioning

FUSED, UNFUSED = "fused", "unfused"


def get_device_key(gpu_spec: GpuSpec | None) -> str:
    return get_gpu_key(gpu_spec) if gpu_spec else f"{get_cpu_name()}, {get_cpu_kernel_name()}"


def get_fusion_version(specs: Iterable[Op], gpu_spec: GpuSpec | None) -> str:
    if gpu_spec:
        return hash_plan_sources(
            make_tuned_plan(spec, gpu_spec, UNTUNED) for spec in deduplicate_specs(specs)
        )
    return _get_library_version()


@cache
def _get_library_version() -> str:
    return hash_contents(get_library_path().read_bytes())[:16]


def rewrite_with_tuning(
    model: onnx.ModelProto, skip: Collection[str], arch: str | None
) -> RewriteResult:
    """Skips the fusions that were slower at every timed size. `arch=None` means the CPU."""
    if not arch and INT8_RULE_NAME not in skip and (reason := find_cpu_int8_rejection(model)):
        result = rewrite_with_tuning(model, [*skip, INT8_RULE_NAME], arch)
        miss = NearMiss(INT8_RULE_NAME, model.graph.name, reason)
        return replace(result, near_misses=(miss, *result.near_misses))
    rewritten = rewrite_model(model, skip)
    gpu_spec = get_gpu_spec(arch) if arch else None
    records = find_records("fusion", get_device_key(gpu_spec))
    if all(record.choice != UNFUSED for record in records):
        return rewritten

    by_context = defaultdict(list)
    for record in records:
        by_context[record.context].append(record)
    partitioning, excluded = (
        Partitioning(inline_as_in_rewrite(model, skip), rewritten.model),
        dict[str, str](),
    )
    for context, partitions in partitioning.group_by_context().items():
        if any(record.choice == UNFUSED for record in by_context[context]):
            version = get_fusion_version(partitions[0].specs, gpu_spec)
            current = [record for record in by_context[context] if record.version == version]
            if {record.choice for record in current} == {UNFUSED}:
                excluded |= dict.fromkeys(
                    partitioning.get_exclusive_nodes(partitions), _format_reason(current)
                )
    return rewrite_model(model, skip, excluded) if excluded else rewritten


def inline_as_in_rewrite(model: onnx.ModelProto, skip: Collection[str]) -> onnx.ModelProto:
    """Nodes inside the model's own functions can be named only once those are inlined."""
    return model if FUNCTIONS_STEP in skip else inline_functions(model)


def _format_reason(records: Sequence[TuningRecord]) -> str:
    times = [record.microseconds for record in records]
    speed = max((time[UNFUSED] / time[FUSED] for time in times if FUSED in time), default=0)
    return f"`onnxopt tune` measured it fused at {speed:.2f}x the original nodes' speed"


def get_tuning_states(specs: Iterable[Op], arch: str | None) -> dict[str, TuningState]:
    """By signature. A node is stale if a measurement of it is outdated and was not repeated."""
    gpu_spec = get_gpu_spec(arch) if arch else None
    by_signature = {spec.signature: spec for spec in specs}
    records = find_records("fusion", get_device_key(gpu_spec))
    relevant = [record for record in records if by_signature.keys() >= set(record.signatures)]
    versions = {
        op: get_fusion_version((by_signature[name] for name in names), gpu_spec)
        for op, names in {record.op: record.signatures for record in relevant}.items()
    }
    current = {record.subject for record in relevant if record.version == versions[record.op]}
    states: dict[str, set[TuningState]] = defaultdict(set)
    for record in relevant:
        for signature in record.signatures:
            states[signature].add("tuned" if record.subject in current else "stale")

    def get_state(spec: Op) -> TuningState:
        spec_states = states[spec.signature]
        if gpu_spec and list_candidate_names(
            spec, gpu_spec
        ):  # then only a choice of kernel counts as tuned
            spec_states = spec_states - {"tuned"} | {get_tuned_choices(spec, gpu_spec)[1]}
        return (
            "stale" if "stale" in spec_states else "tuned" if "tuned" in spec_states else "modelled"
        )

    return {signature: get_state(spec) for signature, spec in by_signature.items()}
