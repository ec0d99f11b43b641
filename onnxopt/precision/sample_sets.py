"""Splits the samples into a search set and a validation set."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.checking.reference import Reference, Sample
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.axis_roles import AxisRole, infer_axis_roles
from onnxopt.inputs.samples import Feed, is_float
from onnxopt.runtime.runner import RunFailed, Runner

MAX_BATCH_SLICES = 16
MIN_VALIDATION_SAMPLES = 16  # enough to show how the error varies
# That the tolerance must allow, for an unchanged validation set to be significant.
MIN_LABEL_CHANGES = 3
AUGMENTATION_NOISE = 0.1  # relative to a float input's standard deviation


@dataclass(frozen=True)
class SampleSets:
    search: list[Sample]
    validation: list[Sample]  # the user's samples, then augmented ones
    user_validation_count: int


def select_samples(reference: Reference) -> SampleSets:
    """For a named precision, which is judged on the check's own samples."""
    return SampleSets(reference.samples, [], 0)


def split_samples(reference: Reference, threads: int | None) -> SampleSets:
    """Batches are sliced, so that one bad row shows. Too few samples are augmented."""
    run, axes = Runner.for_reference(reference.model, threads), _get_batch_axes(reference.model)
    slices: list[Sample] = []
    for sample in reference.samples:
        try:
            feeds = _slice_batch(sample[0], axes, MAX_BATCH_SLICES // len(reference.samples))
            slices += [(feed, run(feed)) for feed in feeds] or [sample]
        except RunFailed:  # the axis was not a batch axis
            slices.append(sample)
    search, validation = slices[::2], slices[1::2]
    rng, user_count = np.random.default_rng(0), len(validation)
    for index in range(MIN_VALIDATION_SAMPLES - user_count):
        original = search[index % len(search)][0]
        feed = {name: _augment_value(value, rng) for name, value in original.items()}
        if any(feed[name] is not value for name, value in original.items()):
            with suppress(RunFailed):
                validation.append((feed, run(feed)))
    if reference.is_random:  # each set then follows a fresh session's random numbers
        search, validation = (
            reference.compute_samples([feed for feed, _ in samples])
            for samples in (search, validation)
        )
    return SampleSets(search, validation, user_count)


def require_validation_samples(sets: SampleSets, tolerance: float) -> None:
    """Rejects samples that could not show that a mix exceeds the tolerance."""
    if not sets.validation:
        raise OnnxoptError(
            "--precision auto cannot confirm its choice on one sample that cannot be varied.\n"
            "Give --inputs with at least two samples."
        )
    values = [value for _, outputs in sets.validation for value in outputs.values()]
    if all(isinstance(value, np.ndarray) and not is_float(value.dtype) for value in values):
        count = sum(value.size for value in values)
        if count * tolerance < MIN_LABEL_CHANGES:
            raise OnnxoptError(
                f"The outputs are all labels, and {count} confirming ones cannot show whether a "
                f"fraction of {tolerance:g} changes.\n"
                "Make the scores an output too, or give --inputs with more samples."
            )


def _get_batch_axes(model: onnx.ModelProto) -> dict[str, int]:
    """By input: a recurrent layer's batch axis, or else the first, if its size may vary."""
    known = {
        name: a
        for (name, a), role in infer_axis_roles(model).axes.items()
        if role is AxisRole.BATCH
    }
    axes = {}
    for value in model.graph.input:
        sizes, axis = value.type.tensor_type.shape.dim, known.get(value.name, 0)
        if (len(sizes) > 1 or value.name in known) and sizes[axis].dim_value <= 0:
            axes[value.name] = axis
    return axes


def _slice_batch(feed: Feed, axes: dict[str, int], max_count: int) -> Iterator[Feed]:
    batches = {np.shape(feed[name])[axis] for name, axis in axes.items() if name in feed}
    count = min(*batches, max_count) if len(batches) == 1 else 0
    for index in range(count if count > 1 else 0):
        yield {
            name: np.array_split(value, count, axes[name])[index].copy() if name in axes else value
            for name, value in feed.items()
        }


def _augment_value(value: Any, rng: np.random.Generator) -> Any:
    """Returns `value` itself if it is a mask or a flag, or cannot be augmented."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf":
        return value
    if len(np.unique(value)) <= 2 or not np.isfinite(value).all():
        return value
    if value.dtype.kind != "f":
        shuffled = np.apply_along_axis(_shuffle_tokens, -1, value, rng) if value.ndim > 1 else value
        return value if np.array_equal(shuffled, value) else shuffled
    shifted, deviation = value, abs(value)
    if value.size > value.shape[-1]:  # it has several rows
        shifted = np.roll(value, rng.integers(1, 4), -2)
        deviation = value.std(tuple(range(value.ndim - 1)), dtype=float)
    return (shifted + AUGMENTATION_NOISE * deviation * rng.standard_normal(value.shape)).astype(
        value.dtype
    )


def _shuffle_tokens(tokens: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Special tokens and padding, which are at the ends, keep their positions."""
    inner = np.flatnonzero((tokens != tokens[0]) & (tokens != tokens[-1]))
    shuffled = tokens.copy()
    shuffled[inner] = tokens[rng.permutation(inner)]
    return shuffled
