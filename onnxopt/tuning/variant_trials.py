"""Times each fused node's CUDA kernel variants."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx

from onnxopt.checking.node_reference import NodeReference
from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans
from onnxopt.custom_ops.cuda.planning.launch_plan import UNTUNED, LaunchPlan
from onnxopt.custom_ops.cuda.planning.registry import (
    get_node_route_size,
    list_candidate_names,
    make_tuned_plan,
)
from onnxopt.custom_ops.cuda.planning.tuned_choices import (
    get_kernel_version,
    get_tuned_choices,
    make_candidate_plan,
)
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.custom_ops.support.tuning_records import get_bucket, save_record
from onnxopt.inputs.samples import Feed
from onnxopt.precision.costs import estimate_time
from onnxopt.progress import Progress
from onnxopt.runtime.model_run import ModelRun, make_library_options
from onnxopt.runtime.plan_override import copy_library, override_plans
from onnxopt.runtime.probing import SizedNode, list_sized_nodes, make_feed, probe_inputs
from onnxopt.tuning.harness import OUT_OF_TIME, Trial, TuningHarness, select_fastest
from onnxopt.tuning.ranking import rank_variants

# Starting nvcc and parsing the headers takes as long as compiling a few variants.
VARIANTS_PER_FATBIN = 5

CompiledPlans = dict[str, tuple[LaunchPlan, Path]]  # by variant name, each with its fatbin
Batch = tuple["_NodeTuner", list[str]]


def time_variants(
    model: onnx.ModelProto,
    feed: Feed,
    harness: TuningHarness,
    gpu_spec: GpuSpec,
    progress: Progress,
) -> list[Trial]:
    """Every node's likeliest variants go first, from the slowest node. Each batch is saved."""
    nodes = _select_node_per_bucket(list_sized_nodes(model, feed), gpu_spec)
    if harness.reuses_records:
        nodes = [node for node in nodes if not _get_recorded_choice(node, gpu_spec)]
    if not nodes:
        return []
    values = probe_inputs(model, (node.model for node in nodes), feed)
    tuners = [
        _NodeTuner(node, make_feed(node.model, values), gpu_spec, harness.threads) for node in nodes
    ]
    batches = [
        (tuner, names)
        for start in range(0, max(len(c.variant_names) for c in tuners), VARIANTS_PER_FATBIN)
        for tuner in tuners
        if (names := tuner.variant_names[start : start + VARIANTS_PER_FATBIN])
    ]
    with copy_library() as library, closing(_compile_ahead(batches, gpu_spec)) as compiled:
        for index, (tuner, _) in enumerate(batches):
            if harness.seconds_left <= 0:
                break
            progress("Timing kernel variants", index, len(batches))
            tuner.time_batch(
                next(compiled), library, harness.with_time_fraction(1 / (len(batches) - index))
            )
    return [tuner.get_trial() for tuner in tuners]


def _get_route_size(node: SizedNode) -> int:
    return get_node_route_size(node.spec, node.inputs, node.outputs)


def _get_recorded_choice(node: SizedNode, gpu_spec: GpuSpec) -> str | None:
    choices, _ = get_tuned_choices(node.spec, gpu_spec)
    return next((name for sizes, name in choices.items() if _get_route_size(node) in sizes), None)


def _select_node_per_bucket(nodes: list[SizedNode], gpu_spec: GpuSpec) -> list[SizedNode]:
    def estimate_total_time(node: SizedNode) -> float:
        return node.count * estimate_time(node.spec, node.inputs, node.outputs, None, on_cuda=True)

    tunable = [node for node in nodes if len(list_candidate_names(node.spec, gpu_spec)) > 1]
    tunable = [node for node in tunable if _get_route_size(node)]
    selected: dict[object, SizedNode] = {}
    for node in sorted(tunable, key=estimate_total_time, reverse=True):
        selected.setdefault((node.spec.signature, get_bucket(_get_route_size(node))), node)
    return list(selected.values())


def _compile_ahead(
    batches: Sequence[Batch], gpu_spec: GpuSpec
) -> Generator[CompiledPlans, None, None]:
    """Yields the batches in order, while later ones compile on all cores but the timing one."""
    worker_count = max(1, len(os.sched_getaffinity(0)) - 1)
    pool = ThreadPoolExecutor(worker_count)
    # Planning holds the GIL, so it stays in this thread, where it cannot disturb a timing.
    jobs = (
        pool.submit(
            _compile_together,
            {n: make_candidate_plan(c.spec, gpu_spec, n) for n in names},
            gpu_spec,
        )
        for c, names in batches
    )
    try:
        pending = deque(islice(jobs, worker_count + worker_count // 2))
        while pending:
            compiled = pending.popleft().result()
            pending += islice(jobs, 1)
            yield compiled
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_together(plans: dict[str, LaunchPlan], gpu_spec: GpuSpec) -> CompiledPlans:
    """Plans with the same preamble share one fatbin."""
    compiled: CompiledPlans = {}
    for plan in plans.values():
        group = [other for other in plans.values() if other.preamble == plan.preamble]
        if plan is group[0]:
            merged = replace(
                plan,
                headers=tuple(header for other in group for header in other.headers),
                routes=tuple(route for other in group for route in other.routes),
            )
            fatbin = compile_fatbin(merged.source, f"sm_{gpu_spec.compute_capability}")
            compiled |= {n: (other, fatbin) for n, other in plans.items() if other in group}
    return compiled


class _NodeTuner:
    """The variants of one node, timed a batch at a time against the best so far."""

    def __init__(self, node: SizedNode, feed: Feed, gpu_spec: GpuSpec, threads: int | None) -> None:
        self.spec, self._node, self._feed, self._gpu_spec = node.spec, node, feed, gpu_spec
        size, modelled = _get_route_size(node), make_tuned_plan(node.spec, gpu_spec, UNTUNED)
        default = [route.kernel.name for route in modelled.routes if route.first_size <= size][-1]
        self._trial = Trial(
            "kernel", node.spec.summary, node.count, f"{size} {modelled.size_unit}", default
        )
        ranked = rank_variants(node.spec, size, gpu_spec)
        # The first batch's record replaces the current one, so it must include that choice.
        recorded = _get_recorded_choice(node, gpu_spec)
        self.variant_names = sorted(ranked, key=lambda name: (name != default, name != recorded))
        self._compiled: CompiledPlans = {}
        self._threads = threads
        if modelled.dependencies:
            compile_plans(modelled.dependencies, f"sm_{gpu_spec.compute_capability}")

    def get_trial(self) -> Trial:
        if not self._compiled:
            return replace(self._trial, note=OUT_OF_TIME)
        if len(self._compiled) < len(self.variant_names):
            note = f"had time for {len(self._compiled)} of {len(self.variant_names)} variants"
            return replace(self._trial, note=note)
        return self._trial

    def time_batch(self, batch: CompiledPlans, library: Path, harness: TuningHarness) -> None:
        self._compiled |= batch
        model, best = self._node.make_repeated_model(), self._trial.choice
        names = [best, *batch] if best else list(batch)
        runs = {name: self._load_variant(name, model, library) for name in names}
        if not (runs := {n: run for n, run in runs.items() if self._verify_run(n, run)}):
            return

        totals, earlier = harness.time_runs(runs), dict(self._trial.microseconds or {})
        # The best variant is timed in both batches, which cancels a drift of the GPU's clock.
        scale = earlier[best] / totals[best] if best in totals else 1 / self._node.copy_count
        microseconds = earlier | {name: total * scale for name, total in totals.items()}
        choice = select_fastest(microseconds, self._trial.default)
        self._trial = replace(self._trial, choice=choice, microseconds=microseconds)
        version = get_kernel_version(self.spec, self._gpu_spec, choice)
        assert version
        save_record(
            harness.make_record(self._trial, [self.spec], _get_route_size(self._node), version)
        )

    def _load_variant(self, name: str, model: onnx.ModelProto, library: Path) -> ModelRun:
        try:
            with override_plans(library, [self._compiled[name]]):
                run = ModelRun(
                    model,
                    self._feed,
                    "cuda",
                    options=make_library_options(library),
                    library=False,
                    cuda_graph=True,
                    initial_outputs=self._reference.poisoned_outputs,
                )
                run()
        except OnnxoptError as error:  # after a kernel's fault, the process cannot use the GPU
            raise OnnxoptError(
                f"The variant {name} fails for {self.spec.signature}: {format_one_line(error)}\n"
                "Please report it. What was measured before it has been saved."
            ) from error
        return run

    @cached_property
    def _reference(self) -> NodeReference:
        return NodeReference(self._node.model, self._feed, self._threads)

    def _verify_run(self, name: str, run: ModelRun) -> bool:
        """Whether the output matches the node's definition. A mismatch is added to the trial."""
        difference = self._reference.compare_outputs(run.get_outputs(len(self._reference.expected)))
        if difference.severity() <= self._reference.tolerance:
            return True
        reason = difference.mismatch or f"an error of {difference.severity():.1e}"
        self._trial = replace(self._trial, wrong=(*self._trial.wrong, f"{name}: {reason}"))
        return False
