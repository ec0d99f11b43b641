"""`optimize`: rewrite, tune, compile, check, only then write, and time the result."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxopt.api.explain import Explanation, explain_rewrite
from onnxopt.api.latency import (
    EMULATOR_NOTE,
    NO_PADDING_NOTE,
    LatencyResult,
    measure_latency,
    select_timing_feeds,
)
from onnxopt.api.outputs import is_same_file, require_model_output
from onnxopt.checking.checker import Checker
from onnxopt.checking.criteria import Metric, Tolerances
from onnxopt.checking.reference import Reference
from onnxopt.checking.result import CheckFailed, CheckResult
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.generation import FeedGenerator
from onnxopt.inputs.padding import compute_padding_share
from onnxopt.inputs.samples import (
    Inputs,
    Shapes,
    ShapeSets,
    list_input_sources,
    list_shape_sets,
)
from onnxopt.inputs.signature import list_model_inputs
from onnxopt.io.models import (
    ModelSource,
    PathLike,
    list_data_files,
    needs_external_data_on_cuda,
    save_model,
)
from onnxopt.precision.requests import parse_precision_request
from onnxopt.precision.result import PrecisionResult
from onnxopt.precision.selection import select_precision
from onnxopt.profiling.timing import DEFAULT_TUNE_BUDGET
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.ir.protos import iter_fused_nodes, list_graph_tree
from onnxopt.rewrites.ir.weight_store import WeightStore, get_store, inline_weights
from onnxopt.rewrites.padded_outputs import PaddedOutputs, apply_padded_outputs
from onnxopt.rewrites.pipeline import require_known_rules, rewrite_model
from onnxopt.rewrites.regions.conversion import form_and_report_regions, form_regions
from onnxopt.runtime.devices import DeviceName, get_kernel_arch, select_device
from onnxopt.runtime.probing import count_feed_elements
from onnxopt.runtime.sessions import compile_kernels
from onnxopt.tuning.autotune import Autotuner, can_save_records
from onnxopt.tuning.decisions import rewrite_with_tuning
from onnxopt.tuning.harness import Timer, Tuning


@dataclass(frozen=True)
class OptimizeResult:
    check: CheckResult
    explanation: Explanation
    ops_before: dict[str, int]
    ops_after: dict[str, int]
    precision: PrecisionResult | None  # if one was asked for
    tunings: tuple[Tuning, ...]  # the trials of this call
    latency: LatencyResult | None  # None with measure=False
    _external_model: onnx.ModelProto = field(repr=False)
    _store: WeightStore | None = field(repr=False, compare=False)  # keeps the weights on disk

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The optimized model. Its weights are read into memory on first use."""
        return inline_weights(self._external_model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A store serves one process only, so a pickle holds the weights."""
        reported = self.check, self.explanation, self.ops_before, self.ops_after, self.precision
        return OptimizeResult, (*reported, self.tunings, self.latency, self.model, None)


def optimize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    device: DeviceName = "auto",
    arch: str | None = None,
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    tolerance: Tolerances | None = None,
    metric: Metric | None = None,
    precision: str | None = None,
    padded_outputs: PaddedOutputs = "keep",
    skip: Collection[str] = (),
    threads: int | None = None,
    tune_budget: float = DEFAULT_TUNE_BUDGET,
    measure: bool = True,
    progress: Progress = ignore_progress,
    stopwatch: Timer | None = None,
) -> OptimizeResult:
    """Fuse a model, check the result against it, and write it.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        output: The path to write. With None, nothing is written.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        arch: The CUDA architecture, such as "sm_90". Default: the GPU's.
        inputs: Sample inputs, as files or dictionaries of arrays. Default: generated.
        shapes: Shapes for generated inputs, by input name, or a list of such dictionaries.
        tolerance: The maximum relative L2 error, or a dictionary of them by output name, with "*"
            for the other outputs. Default: by the model's precision.
        metric: A further criterion. It takes an output's name, value and reference value, and
            returns whether that passes, or an error to compare with the output's tolerance.
        precision: A number format such as "fp16", or "auto" for the fastest mix within `tolerance`.
            `auto` and the integer formats need `inputs`. Default: the model's own.
        padded_outputs: "zero" gives zeros at the padded positions of outputs that hold every
            token, so that padded tokens can be skipped. "keep" leaves their values.
        skip: Names of rules to leave out.
        threads: The CPU thread count. Default: onnxruntime's.
        tune_budget: Seconds for tuning, on a GPU, the kernels and fusions that have no current
            record. 0 turns it off.
        measure: Whether to time the result beside default onnxruntime.
        progress: Called with the task name, the completed count and the total count.
        stopwatch: Replaces the timer. With one, the emulator is accepted for timing.

    Returns:
        The optimized model, with the results of the check, the tuning and the timing.

    Raises:
        CheckFailed: The result differs by more than `tolerance`. Nothing is written.
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    if not 0 <= tune_budget < math.inf:
        raise OnnxoptError(
            f"The tune budget is {tune_budget} seconds. Give a positive number, or 0 for no tuning."
        )
    if not isinstance(model, onnx.ModelProto) and Path(model).is_dir():
        raise OnnxoptError(f"{model} is a directory. Give a model file, or use optimize_directory.")
    selected_device = select_device(device)
    target_arch = get_kernel_arch(selected_device, arch)
    require_known_rules(skip)
    inputs = list_input_sources(inputs)
    request = (
        None if precision is None else parse_precision_request(precision, target_arch, bool(inputs))
    )
    external_data = bool(list_data_files(model))
    if output is not None:
        require_model_output(output, model, inputs)
        if (
            request
            and not isinstance(model, onnx.ModelProto)
            and is_same_file(Path(model), Path(output))
        ):
            raise OnnxoptError(
                f"--precision would replace the only full-precision weights, in {output}.\n"
                "Give another file name."
            )

    # The reference goes first, so that rules see only graphs that onnxruntime accepts.
    # A reduced precision is judged on real inputs alone, if there are any.
    checked_shapes = None if request and inputs else shapes
    transform = partial(apply_padded_outputs, option=padded_outputs)
    checker = Checker(
        model,
        selected_device,
        inputs,
        checked_shapes,
        tolerance,
        threads,
        progress,
        metric,
        transform,
    )
    original = checker.reference.model
    for shape_set in list_shape_sets(shapes) if shapes and not checked_shapes else ():
        FeedGenerator(original, shape_set)  # rejects invalid shapes
    can_time = selected_device.kind != "emulator" or stopwatch is not None
    can_tune = (
        can_time
        and tune_budget > 0
        and selected_device.gpu is not None
        and selected_device.gpu.arch == target_arch
    )
    stopwatch, feeds, tuner = stopwatch or Timer(), [], None
    if can_tune or (can_time and measure):
        feeds = select_timing_feeds(checker.reference, shapes, threads)
    if can_tune and can_save_records():
        tuner = Autotuner(selected_device, feeds, threads, stopwatch, tune_budget, progress)

    progress("Fusing", 0, 1)
    if request:  # what was tuned at the model's own precision says nothing about another
        rewritten = rewrite_model(original, skip)
    else:
        if tuner and target_arch:
            _tune_model(tuner, original, skip, target_arch, progress)
        rewritten = rewrite_with_tuning(original, skip, target_arch)
    progress("Fusing", 1, 1)

    def check_candidate(candidate: onnx.ModelProto) -> CheckResult:
        if tuner and request:
            tuner.tune_kernels(candidate, reserves_fusion_time=False)
        deployed = form_regions(candidate, skip)
        if target_arch:
            _compile_model(deployed, target_arch, progress)
        return checker.check(candidate, deployed)

    if request:
        candidate, precision_result, result = select_precision(
            rewritten.model, checker, request, check_candidate, skip, threads, progress
        )
    else:
        candidate, precision_result = rewritten.model, None
        if not (result := check_candidate(candidate)).passed:
            raise CheckFailed(checker.diagnose(result, candidate))
    if tuner and target_arch:  # a prefetch changes no value, so the check stays valid
        tuner.tune_prefetch(candidate, skip)
        _compile_model(candidate, target_arch, progress)
    rewritten = replace(rewritten, model=candidate)
    deployed, regions = form_and_report_regions(candidate, skip)
    counted_shapes = _select_counted_shapes(checker.reference, shapes)
    explanation = explain_rewrite(original, rewritten, regions, skip, target_arch, counted_shapes)
    if output is not None:
        if target_arch and needs_external_data_on_cuda(rewritten.model):
            external_data = True
        save_model(deployed, output, external_data=external_data)
    op_counts = _count_ops(checker.input_model), _count_ops(rewritten.model)
    tunings, latency = tuner.get_tunings() if tuner else (), None
    if measure and can_time:
        latency = measure_latency(
            checker.input_model, deployed, feeds, selected_device, threads, stopwatch, progress
        )
        is_generated = bool(shapes) or not checker.reference.user_sample_count
        is_packed = any(region.packing_mask for region in regions)
        if (
            is_generated
            and is_packed
            and not any(compute_padding_share(f, [candidate]) for f in feeds)
        ):
            latency = replace(latency, notes=(*latency.notes, NO_PADDING_NOTE))
    elif measure:
        latency = LatencyResult(str(selected_device), (), False, (EMULATOR_NOTE,))
    return OptimizeResult(
        result,
        explanation,
        *op_counts,
        precision_result,
        tunings,
        latency,
        deployed,
        get_store(deployed),
    )


def _select_counted_shapes(reference: Reference, shapes: ShapeSets | None) -> Shapes:
    """For the coverage: the first given shapes, or else those of the largest given input."""
    if shapes or not reference.user_sample_count:
        return next(iter(list_shape_sets(shapes)), {})
    feed = max(reference.feeds[: reference.user_sample_count], key=count_feed_elements)
    values = {spec.name: feed[spec.name] for spec in list_model_inputs(reference.model)}
    return {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}


def _tune_model(
    tuner: Autotuner,
    original: onnx.ModelProto,
    skip: Collection[str],
    arch: str,
    progress: Progress,
) -> None:
    fused = rewrite_model(original, skip).model
    if any(iter_fused_nodes(fused)):
        tuner.tune_kernels(fused, reserves_fusion_time=True)
        _compile_model(fused, arch, progress)  # fusions are timed with the tuned kernels
        tuner.tune_fusions(original, fused, skip)


def _compile_model(model: onnx.ModelProto, arch: str, progress: Progress) -> None:
    compile_kernels(model, arch, partial(progress, f"Compiling for {arch}"))


def _count_ops(model: onnx.ModelProto) -> dict[str, int]:
    nodes = (node for graph in list_graph_tree(model.graph) for node in graph.node)
    names = (f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes)
    return dict(Counter(names))
