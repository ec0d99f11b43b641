"""`optimize_directory`: every model of a directory, beside its configuration and tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from onnxopt.api.optimize import OptimizeResult, optimize
from onnxopt.checking.result import CheckFailed
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.samples import (
    Inputs,
    Shapes,
    ShapeSets,
    list_input_sources,
    list_shape_sets,
    read_feeds,
)
from onnxopt.io.directories import list_model_files, stage_directory
from onnxopt.io.models import PathLike, load_model


def optimize_directory(
    directory: PathLike,
    output: PathLike,
    *,
    inputs: Inputs = None,
    shapes: ShapeSets | None = None,
    **options: Any,
) -> dict[str, OptimizeResult]:
    """Optimize every ONNX file in a directory, and copy its other files.

    Args:
        directory: As Optimum, sentence-transformers or onnxruntime-genai writes it.
        output: The directory to write. It must be empty or not exist.
        inputs: Sample inputs. Each source serves the models that accept it.
        shapes: Shapes for generated inputs. Each serves the models that have its input.
        **options: The other keywords of `optimize`, for every model.

    Returns:
        The result for each model, by its path in the directory.

    Raises:
        CheckFailed: A model's result differs by more than its tolerance. Nothing is written.
        OnnxoptError: A model, an argument or the environment is invalid. Nothing is written.
    """
    source, results = Path(directory), {}
    models = {n: load_model(source / n, external_data=False) for n in list_model_files(source)}
    model_inputs, model_shapes = _assign_inputs(models, inputs), _assign_shapes(models, shapes)
    with stage_directory(source, Path(output)) as staged:
        for name in models:
            options |= {"inputs": model_inputs[name], "shapes": model_shapes[name]}
            try:
                results[name.as_posix()] = optimize(source / name, staged / name, **options)
            except CheckFailed as failure:
                failure.add_note(f"{source / name} failed the check.")
                raise
            except OnnxoptError as error:
                raise OnnxoptError(f"{name}: {error}") from error
    return results


def _assign_inputs(models: Mapping[Path, onnx.ModelProto], inputs: Inputs) -> dict[Path, Any]:
    assigned: dict[Path, list[Any]] = {name: [] for name in models}
    for source in list_input_sources(inputs):
        errors = []
        for name, model in models.items():
            try:
                read_feeds(model, source)
                assigned[name].append(source)
            except OnnxoptError as error:
                errors.append(f"{name}: {error}")
        if len(errors) == len(models):
            raise OnnxoptError("\n".join(["No model accepts these inputs.", *errors]))
    return assigned


def _assign_shapes(
    models: Mapping[Path, onnx.ModelProto], shapes: ShapeSets | None
) -> dict[Path, list[Shapes]]:
    shape_sets = list_shape_sets(shapes)
    input_names = {name: {v.name for v in model.graph.input} for name, model in models.items()}
    if unknown := sorted(set().union(*shape_sets) - set().union(*input_names.values())):
        raise OnnxoptError(f"A shape is given for {unknown[0]!r}, but no model has that input.")
    return {
        name: list_shape_sets([{k: v for k, v in s.items() if k in names} for s in shape_sets])
        for name, names in input_names.items()
    }
