"""Times a whole model with and without its GEMMs' prefetch of the next weight into L2."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime

from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec
from onnxopt.custom_ops.cuda.jit.compiler import compile_all
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import LaunchPlan
from onnxopt.custom_ops.cuda.planning.registry import get_node_route_size, make_tuned_plan
from onnxopt.custom_ops.cuda.planning.tuned_choices import (
    PREFETCH_OFF,
    PREFETCH_ON,
    get_prefetch_choices,
    get_prefetch_version,
    override_prefetch,
)
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.region_nodes import is_region, list_inner_nodes
from onnxopt.custom_ops.schema import Conv, Linear, Op
from onnxopt.custom_ops.support.tuning_records import get_bucket, save_record
from onnxopt.inputs.samples import Feed
from onnxopt.progress import Progress
from onnxopt.rewrites.regions.conversion import form_regions
from onnxopt.runtime.model_run import ModelRun
from onnxopt.runtime.plan_override import copy_library, override_plans
from onnxopt.runtime.probing import list_sized_nodes
from onnxopt.tuning.harness import OUT_OF_TIME, Trial, TuningHarness

# The nodes that may prefetch: for each signature, its buckets of route sizes.
_Buckets = dict[Op, set[range]]


def time_prefetch(
    fused: onnx.ModelProto,
    skip: Collection[str],
    feed: Feed,
    harness: TuningHarness,
    gpu_spec: GpuSpec,
    progress: Progress,
) -> list[Trial]:
    """One comparison decides for every node, since a prefetch speeds up another node than its own.

    The model's kernels must be in the cache. Its plans there are not updated.
    """
    deployed = form_regions(fused, skip)
    buckets = _find_prefetching_nodes(fused, deployed, feed, gpu_spec)
    if not buckets or (harness.reuses_records and _has_current_records(buckets, gpu_spec)):
        return []
    sizes = [bucket[-1] for spec_buckets in buckets.values() for bucket in spec_buckets]
    size_text = f"up to {max(sizes)} rows"
    trial = Trial("prefetch", "L2 prefetch, whole model", 1, size_text, PREFETCH_ON)
    if harness.seconds_left <= 0:
        return [replace(trial, note=OUT_OF_TIME)]

    progress("Timing the L2 prefetch", 0, 1)
    plans = {spec: make_plan(spec, gpu_spec) for spec in buckets}
    sources = [plan.source for plan in plans.values()]
    fatbins = compile_all(sources, f"sm_{gpu_spec.compute_capability}")
    with copy_library() as library:
        runs = {}
        for choice in PREFETCH_ON, PREFETCH_OFF:
            forced = (
                override_prefetch(plan, dict.fromkeys(buckets[spec], choice))
                for spec, plan in plans.items()
            )
            overrides = zip(forced, fatbins, strict=True)
            runs[choice] = _load_model(deployed, feed, harness, library, overrides)
        microseconds = harness.time_runs(runs)
    # Unlike a kernel variant, it has no margin: its whole gain may be a few percent.
    is_faster = microseconds[PREFETCH_ON] < microseconds[PREFETCH_OFF]
    trial = replace(
        trial, choice=PREFETCH_ON if is_faster else PREFETCH_OFF, microseconds=microseconds
    )
    for spec, spec_buckets in buckets.items():
        version = get_prefetch_version(spec, gpu_spec)
        for bucket in spec_buckets:
            save_record(harness.make_record(trial, [spec], bucket[-1], version))
    return [trial]


def _find_prefetching_nodes(
    fused: onnx.ModelProto, deployed: onnx.ModelProto, feed: Feed, gpu_spec: GpuSpec
) -> _Buckets:
    specs: dict[str, Op] = {}
    for region in filter(is_region, deployed.graph.node):
        inner_specs = map(read_spec, list_inner_nodes(region))
        weighted = [spec for spec in inner_specs if isinstance(spec, Linear | Conv)]
        specs |= {spec.signature: spec for spec in weighted[:-1]}
    buckets: _Buckets = {}
    for node in list_sized_nodes(fused, feed) if specs else ():
        if spec := specs.get(node.spec.signature):
            size = get_node_route_size(spec, node.inputs, node.outputs)
            if any(size in sizes for sizes in make_tuned_plan(spec, gpu_spec).prefetch_sizes or ()):
                first, last = get_bucket(size)
                buckets.setdefault(spec, set()).add(range(first, last + 1))
    return buckets


def _has_current_records(buckets: _Buckets, gpu_spec: GpuSpec) -> bool:
    return all(
        spec_buckets <= get_prefetch_choices(spec, gpu_spec).keys()
        for spec, spec_buckets in buckets.items()
    )


def _load_model(
    model: onnx.ModelProto,
    feed: Feed,
    harness: TuningHarness,
    library: Path,
    plans: Iterable[tuple[LaunchPlan, Path]],
) -> ModelRun:
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    with override_plans(library, plans):
        run = ModelRun(model, feed, "cuda", harness.threads, options=options, library=False)
    run()  # a region's first run launches directly, and later ones replay
    return run
