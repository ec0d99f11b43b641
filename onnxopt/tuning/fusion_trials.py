"""Times fused nodes against what onnxruntime, fully optimizing, makes of the originals."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxopt.custom_ops.support.errors import format_one_line
from onnxopt.custom_ops.support.tuning_records import find_records, get_bucket, save_record
from onnxopt.inputs.samples import Feed
from onnxopt.progress import Progress
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_regions
from onnxopt.runtime.model_run import ModelRun
from onnxopt.runtime.probing import make_feed, probe_inputs, probe_shapes
from onnxopt.runtime.runner import RunFailed
from onnxopt.runtime.sessions import LoadFailed
from onnxopt.tuning.decisions import FUSED, UNFUSED, get_device_key, get_fusion_version
from onnxopt.tuning.harness import OUT_OF_TIME, Trial, TuningHarness, select_fastest
from onnxopt.tuning.partitions import Partition, Partitioning

PARTITIONS_TIME_FRACTION = 0.8  # of the time; the rest confirms the losses on the whole model


@dataclass
class _Group:
    """Partitions that share a record."""

    partitions: list[Partition]
    size: int
    trial: Trial


def time_fusions(
    original: onnx.ModelProto,
    fused: onnx.ModelProto,
    skip: Collection[str],
    feed: Feed,
    harness: TuningHarness,
    progress: Progress,
) -> list[Trial]:
    partitions = Partitioning(original, fused)
    groups = _group_partitions(partitions, original, feed)
    if harness.reuses_records:
        groups = [
            g for g in groups if not (g.partitions[0].was_fused or _has_current_record(g, harness))
        ]
    pairs = [
        (
            form_regions(partitions.extract_fused_model(g.partitions[0]), skip),
            partitions.extract_unfused_model(g.partitions[0]),
        )
        for g in groups
    ]
    values = probe_inputs(original, (model for pair in pairs for model in pair), feed)
    partition_harness = harness.with_time_fraction(PARTITIONS_TIME_FRACTION)
    for index, (group, pair) in enumerate(zip(groups, pairs, strict=True)):
        progress("Timing against the original nodes", index, len(groups))
        group.trial = _time_partition(
            group.trial,
            *pair,
            values,
            partition_harness.with_time_fraction(1 / (len(groups) - index)),
        )
        if group.partitions[0].was_fused and group.trial.choice:
            note = "against its definition; tune the original model to act on that"
            group.trial = replace(group.trial, note=note)

    recorded = [
        group for group in groups if group.trial.choice and not group.partitions[0].was_fused
    ]
    if slower_groups := [group for group in recorded if group.trial.choice == UNFUSED]:
        progress("Timing the whole model", 0, 1)
        excluded = partitions.get_exclusive_nodes(
            partition for group in slower_groups for partition in group.partitions
        )
        partly_unfused = rewrite_model(
            original, skip, dict.fromkeys(excluded, "it is slower fused")
        ).model
        _confirm_on_whole_model(
            slower_groups,
            form_regions(fused, skip),
            form_regions(partly_unfused, skip),
            feed,
            harness,
        )
    for group in recorded:
        partition = group.partitions[0]
        version = get_fusion_version(partition.specs, harness.gpu_spec)
        save_record(
            harness.make_record(
                group.trial, partition.specs, group.size, version, partition.context
            )
        )
    return [group.trial for group in groups]


def _has_current_record(group: _Group, harness: TuningHarness) -> bool:
    partition = group.partitions[0]
    key = (
        partition.context,
        get_bucket(group.size),
        get_fusion_version(partition.specs, harness.gpu_spec),
    )
    records = find_records("fusion", get_device_key(harness.gpu_spec))
    return any((record.context, record.sizes, record.version) == key for record in records)


def _group_partitions(
    partitions: Partitioning, original: onnx.ModelProto, feed: Feed
) -> list[_Group]:
    """The largest first, in case the time runs out."""
    extractable = list(filter(partitions.can_extract, partitions.partitions))
    shapes = probe_shapes(original, (partition.outputs[0] for partition in extractable), feed)
    groups: dict[object, _Group] = {}
    for partition in extractable:
        shape = shapes[partition.outputs[0]]
        if size := math.prod(shape):
            trial = Trial(
                "fusion", _describe_partition(partition), 0, "x".join(map(str, shape)), FUSED
            )
            group = groups.setdefault(
                (partition.context, get_bucket(size)), _Group([], size, trial)
            )
            group.partitions.append(partition)
            group.trial = replace(group.trial, count=len(group.partitions))
    return sorted(
        groups.values(), key=lambda g: -g.size * len(g.partitions) * len(g.partitions[0].specs)
    )


def _describe_partition(partition: Partition) -> str:
    first, *others = partition.specs
    return first.summary + f"; with {len(others)} more" * bool(others)


def _time_partition(
    trial: Trial,
    fused: onnx.ModelProto,
    unfused: onnx.ModelProto,
    values: Feed,
    harness: TuningHarness,
) -> Trial:
    if harness.seconds_left <= 0:
        return replace(trial, note=OUT_OF_TIME)
    runs = {FUSED: ModelRun(fused, make_feed(fused, values), harness.device.name, harness.threads)}
    try:
        feed = make_feed(unfused, values)
        runs[UNFUSED] = ModelRun(unfused, feed, harness.device.name, harness.threads, library=False)
        runs[UNFUSED]()
    except LoadFailed as error:  # the CPU provider has no bfloat16 GEMMs, for example
        return replace(trial, note=f"onnxruntime cannot run it unfused: {error.reason}")
    except RunFailed as error:
        return replace(trial, note=f"onnxruntime cannot run it unfused: {format_one_line(error)}")
    microseconds = harness.time_runs(runs)
    return replace(trial, choice=select_fastest(microseconds, FUSED), microseconds=microseconds)


def _confirm_on_whole_model(
    slower_groups: Sequence[_Group],
    fused: onnx.ModelProto,
    partly_unfused: onnx.ModelProto,
    feed: Feed,
    harness: TuningHarness,
) -> None:
    """Alone, a partition has the caches to itself and no neighbors for onnxruntime to fuse."""
    models = {"all fused": fused, "losers unfused": partly_unfused}
    runs = {
        name: ModelRun(m, feed, harness.device.name, harness.threads) for name, m in models.items()
    }
    before, after = harness.time_runs(runs).values()
    note = f"with the slower fusions reverted, the whole model runs at {before / after:.2f}x"
    for group in slower_groups:
        group.trial = replace(group.trial, choice=UNFUSED if after < before else FUSED, note=note)
