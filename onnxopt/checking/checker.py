"""Compares a model with a reference model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from onnxopt.checking.comparison import RUN_FAILED
from onnxopt.checking.coverage import require_informative_outputs
from onnxopt.checking.criteria import Metric, Tolerances, get_default_tolerance, make_criteria
from onnxopt.checking.diagnosis import find_first_failing_node
from onnxopt.checking.graph_diff import GraphDiff
from onnxopt.checking.interface import compare_interfaces
from onnxopt.checking.reference import Reference
from onnxopt.checking.result import CheckResult, OutputResult
from onnxopt.checking.run_check import INT8_INPUT_FAULT, REGION_FAULT, RunCheck
from onnxopt.checking.variants import check_variants
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.inputs.configs import EMULATOR_CONFIGS, INPUT_CONFIGS
from onnxopt.inputs.samples import Inputs, ShapeSets, list_shape_sets, read_feeds
from onnxopt.io.models import ModelSource, describe_source, load_into_store, open_model
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.definitions import restore_definitions
from onnxopt.rewrites.ir.protos import iter_fused_nodes, iter_subgraphs
from onnxopt.rewrites.ir.weight_store import WeightStore
from onnxopt.rewrites.padded_outputs import (
    PaddedOutputs,
    read_zeroed_outputs,
    require_padded_outputs,
    zero_padded_outputs,
)
from onnxopt.rewrites.regions.conversion import inline_regions, read_regions
from onnxopt.runtime.devices import Device, DeviceName, select_device
from onnxopt.runtime.input_quantization import may_quantize_inputs
from onnxopt.runtime.sessions import LoadFailed


def check(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    device: DeviceName = "auto",
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    tolerance: Tolerances | None = None,
    metric: Metric | None = None,
    padded_outputs: PaddedOutputs | None = None,
    threads: int | None = None,
    progress: Progress = ignore_progress,
) -> CheckResult:
    """Compare `candidate` on the device with `reference` in unoptimized float32 on the CPU.

    Args:
        reference: The original model, as a path or an `onnx.ModelProto`.
        candidate: The model to check, with the same inputs and outputs.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        inputs: Sample inputs, as files or dictionaries of arrays. Default: generated.
        shapes: Shapes for generated inputs, by input name, or a list of such dictionaries.
        tolerance: The maximum relative L2 error, or a dictionary of them by output name, with "*"
            for the other outputs. Default: by the model's precision.
        metric: A further criterion. It takes an output's name, value and reference value, and
            returns whether that passes, or an error to compare with the output's tolerance.
        padded_outputs: "zero" expects zeros at the padded positions of outputs that hold every
            token, and "keep" expects the reference's values. Default: as `candidate` records.
        threads: The CPU thread count. Default: onnxruntime's.
        progress: Called with the task name, the completed count and the total count.

    Returns:
        Whether it passed, and the error of each output. A failed check is returned, not raised.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid, or the inputs prove
            nothing.
    """
    if padded_outputs is not None:
        require_padded_outputs(padded_outputs)
    store, selected_device = WeightStore(), select_device(device)
    deployed = load_into_store(candidate, store)
    model = inline_regions(deployed)
    transform = partial(_adapt_reference, read_zeroed_outputs(model), padded_outputs)
    checker = Checker(
        reference, selected_device, inputs, shapes, tolerance, threads, progress, metric, transform
    )
    checker.criteria = checker.criteria.with_recorded_tolerances(checker.reference.model, model)
    with _name_load_errors(candidate):
        result = checker.check(model, deployed)
    if checker.reference.model is not checker.input_model:
        names = ", ".join(map(repr, read_zeroed_outputs(checker.reference.model)))
        origin = ", as the candidate file records" * (padded_outputs is None)
        note = f"The padded positions of {names} must be zeros{origin}."
        result = replace(result, notes=(*result.notes, note))
    return result if result.passed else checker.diagnose(result, model)


def _adapt_reference(
    record: dict[str, str], option: PaddedOutputs | None, reference: onnx.ModelProto
) -> onnx.ModelProto:
    """`record` is the candidate's."""
    if option == "keep" or not (record or option) or read_zeroed_outputs(reference):
        return reference
    return zero_padded_outputs(reference, record)


@contextmanager
def _name_load_errors(source: ModelSource) -> Iterator[None]:
    """onnxruntime sees only a temporary copy, so this puts the user's path in a load error."""
    try:
        yield
    except LoadFailed as error:
        raise LoadFailed(describe_source(source), error.reason) from error


class Checker:
    """Checks candidates against one reference."""

    def __init__(
        self,
        source: ModelSource,
        device: Device,
        inputs: Inputs,
        shapes: ShapeSets | None,
        tolerance: Tolerances | None,
        threads: int | None,
        progress: Progress,
        metric: Metric | None = None,
        transform: Callable[[onnx.ModelProto], onnx.ModelProto] = lambda model: model,
    ) -> None:
        """`transform` makes the reference from the model in `source`."""
        self._device, self._threads, self._progress = device, threads, progress
        self._store = WeightStore()
        self.input_model = restore_definitions(open_model(source, self._store))
        model = transform(self.input_model)
        self.criteria = make_criteria(model, device, tolerance, metric)
        configs = EMULATOR_CONFIGS if device.kind == "emulator" else INPUT_CONFIGS
        user_feeds, shape_sets = read_feeds(model, inputs), list_shape_sets(shapes)
        with _name_load_errors(source):
            self.reference = Reference(model, user_feeds, shape_sets, configs, threads, progress)
        # A GPU has other random generators. The emulator leaves them to the CPU.
        is_cpu_only = self.reference.is_random and device.kind == "GPU"
        self._model_device = Device() if is_cpu_only else device

    def check(self, model: onnx.ModelProto, deployed: onnx.ModelProto | None = None) -> CheckResult:
        """`model` has no regions. `deployed` is the same model with them, and is what runs."""
        if differences := compare_interfaces(self.reference.model, model):
            return self._make_result(differences)
        diff = self._make_diff(model)
        result = self._check_samples(diff, None if deployed is model else deployed)
        if not result.passed:
            return result
        if model is not self.reference.model:  # which `optimize` returns if nothing fuses
            require_informative_outputs(self.reference, diff, self.criteria)
        return self._check_variants(diff, result)

    def _make_diff(self, model: onnx.ModelProto) -> GraphDiff:
        reference, candidate = map(self.reference.make_deterministic, (self.reference.model, model))
        return GraphDiff(reference, candidate, self.reference.feeds[0])

    def _check_run(
        self,
        diff: GraphDiff,
        device: Device,
        library: bool | Path,
        deployed: onnx.ModelProto | None = None,
        always_packs: bool = False,
    ) -> CheckResult:
        deployed = self.reference.make_deterministic(deployed) if deployed else diff.candidate
        run = RunCheck(
            self.reference,
            diff,
            deployed,
            self.criteria,
            device,
            library,
            self._threads,
            self._progress,
            always_packs,
        )
        return replace(self._make_result(run.compare_outputs()), diagnosis=run.diagnosis)

    def _check_samples(self, diff: GraphDiff, deployed: onnx.ModelProto | None) -> CheckResult:
        model, result = diff.candidate, self._check_run(diff, self._model_device, True, deployed)
        is_packed = deployed and any(region.packing_mask for region in read_regions(deployed))
        if result.passed and is_packed and self._model_device.gpu:
            packed = self._check_run(diff, self._model_device, True, deployed, always_packs=True)
            result = result if packed.passed else packed
        if result.passed and any(iter_fused_nodes(model)):
            second = self._check_run(diff, Device(), False, deployed)
            result = replace(second, outputs=result.outputs + second.outputs)
        if not result.passed or not self.reference.is_random:
            return result
        if failure := self._find_first_failing_node(model):
            return _attribute_failure(self._make_result([*result.outputs, failure]), failure)
        notes = ["The model draws random numbers, so both runs used the same seeds, on the CPU."]
        if count := sum(map(is_fused, model.graph.node)):
            notes.append(f"Each of {count} fused nodes also matches its own definition.")
        return replace(result, notes=(*result.notes, *notes))

    def _check_variants(self, diff: GraphDiff, result: CheckResult) -> CheckResult:
        """The samples reach only the CUDA kernels that their sizes select."""
        if not self._device.gpu:
            return result

        def check_model(library: Path) -> list[OutputResult]:
            return list(self._check_run(diff, self._model_device, library).outputs)

        feeds, gpu_spec = self.reference.feeds, get_gpu_spec(self._device.gpu.arch)
        for checked in check_variants(
            diff.candidate, feeds, gpu_spec, check_model, self._threads, self._progress
        ):
            if checked.failure:
                diagnosis = (
                    f"The kernel variant {checked.variant} of node {checked.node!r} is wrong. "
                    "Its launch plan selects it at other sizes, or with use_tf32=0."
                )
                failed = self._make_result([*result.outputs, checked.failure])
                return replace(failed, culprit=checked.node, diagnosis=diagnosis)
            result = replace(result, variant_count=result.variant_count + 1)
        return result

    def _find_first_failing_node(self, model: onnx.ModelProto) -> OutputResult | None:
        self._progress("Checking node by node", 0, 1)
        feeds, tolerance = self.reference.feeds, self.criteria.get_tolerance()
        return find_first_failing_node(model, feeds, self._device.name, self._threads, tolerance)

    def diagnose(self, result: CheckResult, model: onnx.ModelProto) -> CheckResult:
        """Adds the likely cause to a failed result, which takes several more runs."""
        failures = [output for output in result.outputs if not output.passed]
        if result.culprit or not (failures[0].with_library and failures[0].sample):
            return result  # a kernel variant, a definition or the interface is at fault
        if result.diagnosis and result.diagnosis.startswith((REGION_FAULT, INT8_INPUT_FAULT)):
            return result
        if any((o.difference.mismatch or "").startswith(RUN_FAILED) for o in failures):
            return result  # onnxruntime's message names the node
        # The emulator leaves standard nodes to the CPU.
        device = self._model_device if self._model_device.kind == "GPU" else Device()
        baseline = self._check_run(self._make_diff(self.reference.model), device, library=False)
        baseline_failure = next((o for o in baseline.outputs if not o.passed), None)
        if baseline_failure and not may_quantize_inputs(self.reference.model):
            detail = replace(baseline_failure, with_library=True, sample="")
            return replace(
                result,
                diagnosis="onnxruntime with its own optimizer and precision gets the input model "
                f"wrong too ({detail}), so the fault is not in the fusions.",
            )
        model = self.reference.make_deterministic(model)
        if failure := self._find_first_failing_node(model):
            return _attribute_failure(result, failure)
        if not any(iter_fused_nodes(model)):
            return result
        is_lower_precision = get_default_tolerance(model, self._device) > result.tolerance
        if is_lower_precision and not self.criteria.is_strict():
            diagnosis = "It has a lower precision. Give the --tolerance that it was made with."
        elif any(is_fused(n) for graph in iter_subgraphs(model.graph.node) for n in graph.node):
            diagnosis = "No fused node of the main graph is at fault. Try --skip bodies."
        else:
            diagnosis = (
                "Every fused node matches its own definition, so the graphs differ elsewhere."
            )
        return replace(result, diagnosis="\n".join(filter(None, [diagnosis, result.diagnosis])))

    def _make_result(self, outputs: list[OutputResult]) -> CheckResult:
        sample_count = len(self.reference.samples)
        return CheckResult(
            passed=all(output.passed for output in outputs),
            ran_on=self._device.kind,
            device=str(self._device),
            tolerance=self.criteria.get_tolerance(),
            samples=sample_count,
            outputs=tuple(outputs),
            skipped_samples=tuple(self.reference.skipped_samples),
            notes=tuple(self.criteria.list_notes()),
            generated_samples=sample_count - self.reference.user_sample_count,
        )


def _attribute_failure(result: CheckResult, node: OutputResult) -> CheckResult:
    detail = node.difference.mismatch or f"relative L2 error {node.difference.relative_l2:.1e}"
    diagnosis = f"Node {node.name!r} is the first to differ from its own definition ({detail})."
    return replace(result, culprit=node.name, diagnosis=diagnosis)
