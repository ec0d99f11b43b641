"""`unfuse`: back to standard ONNX, checked before it is written."""

from dataclasses import dataclass

from onnxopt.api.outputs import require_model_output
from onnxopt.checking.checker import Checker
from onnxopt.checking.criteria import Tolerances
from onnxopt.checking.result import CheckFailed, CheckResult
from onnxopt.inputs.samples import Inputs, ShapeSets, list_input_sources
from onnxopt.io.models import ModelSource, PathLike, list_data_files, save_model
from onnxopt.progress import Progress, ignore_progress
from onnxopt.rewrites.expansion import expand_fused_nodes
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.runtime.devices import Device


@dataclass(frozen=True)
class UnfuseResult:
    check: CheckResult
    unfused: int  # nodes


def unfuse(
    model: ModelSource,
    output: PathLike,
    *,
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    tolerance: Tolerances | None = None,
    threads: int | None = None,
    progress: Progress = ignore_progress,
) -> UnfuseResult:
    """Write a model with standard ops and ordinary weights in place of its fused nodes.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        output: The path to write.
        inputs: Sample inputs, as files or dictionaries of arrays. Default: generated.
        shapes: Shapes for generated inputs, by input name, or a list of such dictionaries.
        tolerance: The maximum relative L2 error, or a dictionary of them by output name, with "*"
            for the other outputs. Default: by the model's precision.
        threads: The CPU thread count. Default: onnxruntime's.
        progress: Called with the task name, the completed count and the total count.

    Returns:
        The result of the check, and the number of nodes that were unfused.

    Raises:
        CheckFailed: The result differs by more than `tolerance`. Nothing is written.
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    external_data = bool(list_data_files(model))
    inputs = list_input_sources(inputs)
    require_model_output(output, model, inputs)
    checker = Checker(model, Device(), inputs, shapes, tolerance, threads, progress)
    progress("Unfusing", 0, 1)
    standard = expand_fused_nodes(checker.reference.model)
    result = checker.check(standard)
    if not result.passed:
        raise CheckFailed(checker.diagnose(result, standard))
    save_model(standard, output, external_data=external_data)
    return UnfuseResult(result, sum(1 for _ in iter_fused_nodes(checker.reference.model)))
