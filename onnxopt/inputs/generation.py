"""Generates inputs that are valid for a model, and small enough to run."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.axis_roles import AxisRole, AxisRoles, infer_axis_roles
from onnxopt.inputs.cache_sizes import infer_cache_sizes
from onnxopt.inputs.configs import (
    INPUT_CONFIGS,
    TYPICAL_REQUEST,
    InputConfig,
)
from onnxopt.inputs.cost import estimate_run_cost
from onnxopt.inputs.gqa_limits import find_gqa_limits
from onnxopt.inputs.samples import (
    Feed,
    Inputs,
    Shapes,
    ShapeSets,
    describe_shapes,
    is_float,
    list_shape_sets,
    read_feeds,
)
from onnxopt.inputs.signature import ModelInput, get_table_sizes, list_model_inputs
from onnxopt.inputs.values import ValueGenerator
from onnxopt.rewrites.ir.protos import iter_weights

MAX_PEAK_BYTES = 2**30
MAX_MULTIPLY_ADDS = 5 * 10**10
MIN_MULTIPLY_ADDS_PER_WEIGHT = 300  # so that a large model still gets a long sequence

InputShapes = dict[str, tuple[int, ...]]


def generate_feeds(
    model: onnx.ModelProto,
    shapes: Shapes | None = None,
    configs: Iterable[InputConfig] = INPUT_CONFIGS,
) -> list[Feed]:
    """One seeded feed per config. A size in `shapes` applies to every axis of that name."""
    generator = FeedGenerator(model, shapes or {})
    return [generator.generate(config, seed) for seed, config in enumerate(configs)]


def get_timing_feeds(
    model: onnx.ModelProto, inputs: Inputs, shapes: ShapeSets | None
) -> list[Feed]:
    feeds = read_feeds(model, inputs)
    for shape_set in list_shape_sets(shapes) or ([] if feeds else [{}]):
        generator = FeedGenerator(model, shape_set)
        feeds.append(generator.generate(generator.shrink_to_fit(TYPICAL_REQUEST), seed=0))
    return feeds


class FeedGenerator:
    """Generates feeds whose axes have the sizes in `shapes`, or else those of a config."""

    def __init__(self, model: onnx.ModelProto, shapes: Shapes) -> None:
        self._model, self._shapes = model, shapes
        self._inputs, self._tables = list_model_inputs(model), get_table_sizes(model)
        self._roles = infer_axis_roles(model)
        if any(map(_has_dynamic_head_axis, self._inputs)):
            self._roles.axes |= infer_cache_sizes(model)
        self._axes = {spec.name: _infer_axes(spec, self._roles) for spec in self._inputs}
        self._named_sizes = _get_named_sizes(self._inputs, self._axes, shapes)
        roles = {axis.role for axes in self._axes.values() for axis in axes}
        self.has_cache = AxisRole.PAST in roles
        self._gqa_limits = find_gqa_limits(model)
        self._fitting_element_count = 0  # of the largest feed that is known to fit

    def generate(self, config: InputConfig, seed: int) -> Feed:
        config = self._adapt_to_cache(config)
        shapes = self.get_shapes(config)
        require_enough_memory(shapes, _count_elements(shapes) * np.dtype(float).itemsize)
        length = _get_sequence_length(shapes, self._roles)
        rng = np.random.default_rng(seed)
        generator = ValueGenerator(rng, config, self._tables, self._roles, length)
        return {spec.name: generator.generate(spec, shapes[spec.name]) for spec in self._inputs}

    def get_shapes(self, config: InputConfig) -> InputShapes:
        config, sizes = self._adapt_to_cache(config), dict(self._named_sizes)
        return {
            spec.name: tuple(map(int, self._shapes[spec.name]))
            if spec.name in self._shapes
            else _choose_shape(spec, self._axes[spec.name], config, sizes)
            for spec in self._inputs
        }

    def count_elements(self, config: InputConfig) -> int:
        return _count_elements(self.get_shapes(config))

    def shrink_to_fit(self, config: InputConfig) -> InputConfig:
        """Halves the guessed sizes until a run's estimated memory and work are within limits."""
        smaller = config.halve_sizes()
        shapes = self.get_shapes(config)
        if shapes == self.get_shapes(smaller) or self._is_within_limits(shapes):
            return config
        return self.shrink_to_fit(smaller)

    def _is_within_limits(self, shapes: InputShapes) -> bool:
        if _count_elements(shapes) <= self._fitting_element_count:
            return True  # an estimate takes about as long as a small run
        cost = estimate_run_cost(self._model, shapes)
        weight_count = sum(math.prod(tensor.dims) for tensor in iter_weights(self._model))
        work_limit = max(MAX_MULTIPLY_ADDS, MIN_MULTIPLY_ADDS_PER_WEIGHT * weight_count)
        if cost.peak_bytes > MAX_PEAK_BYTES or cost.multiply_adds > work_limit:
            return False
        self._fitting_element_count = _count_elements(shapes)
        return True

    def _adapt_to_cache(self, config: InputConfig) -> InputConfig:
        if self._gqa_limits and (self.has_cache or self._gqa_limits.min_past):
            return self._gqa_limits.restrict(config)
        return config if self.has_cache else replace(config, past=0)


def require_enough_memory(shapes: InputShapes, byte_count: int) -> None:
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if byte_count > total_bytes:
        raise OnnxoptError(
            f"A run on {describe_shapes(shapes)} needs about {byte_count // 2**30:,} GiB of "
            f"memory, and this machine has {total_bytes // 2**30}.\nGive a smaller --shape."
        )


def _count_elements(shapes: InputShapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_cache(spec: ModelInput) -> bool:
    name = spec.name.lower()
    return len(spec.dims or ()) == 4 and bool(re.search("past|cache", name)) and "mask" not in name


def _has_dynamic_head_axis(spec: ModelInput) -> bool:
    """Besides a cache's batch and length."""
    return _is_cache(spec) and sum(isinstance(dim, str) for dim in (spec.dims or ())[1:]) > 1


@dataclass(frozen=True)
class _Axis:
    dim: int | str
    role: AxisRole | int

    @property
    def key(self) -> str:
        """Axes without a name are taken to agree with others of the same role."""
        return str(self.dim or f"unnamed {self.role}")


def _infer_axes(spec: ModelInput, roles: AxisRoles) -> list[_Axis]:
    dims, name = spec.dims or (), spec.name.lower()

    def guess_role(axis: int, label: str) -> AxisRole | int:
        role = roles.axes.get((spec.name, axis - len(dims)))
        if isinstance(role, int):
            return role
        if "past" in label and "+" not in label and not label.startswith(name):
            return AxisRole.PAST
        if role:
            return role
        if axis == 0 or "batch" in label:
            return AxisRole.BATCH
        if _is_cache(spec):  # that of an encoder's output does not grow
            return (
                AxisRole.LENGTH
                if "encoder" in name or isinstance(dims[axis], int)
                else AxisRole.PAST
            )
        if (
            len(dims) == 4
            and "mask" not in name
            and (is_float(spec.dtype) or spec.dtype == np.uint8)
        ):
            is_channels_last = isinstance(dims[3], int) and isinstance(dims[1], str)
            image_roles: list[AxisRole | int] = [3, AxisRole.HEIGHT, AxisRole.WIDTH, 3]
            return image_roles[axis - 1 + is_channels_last]
        return AxisRole.LENGTH

    return [_Axis(dim, guess_role(axis, str(dim).lower())) for axis, dim in enumerate(dims)]


def _get_named_sizes(
    inputs: list[ModelInput], axes: dict[str, list[_Axis]], shapes: Shapes
) -> dict[str, int]:
    by_name = {spec.name: spec for spec in inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise OnnxoptError(
                f"A shape is given for {name!r}, but the inputs are {list(by_name)}."
            )
        if not all(map(_is_size, shape)) or not by_name[name].accepts(tuple(shape)):
            shape_text = "x".join(map(str, shape))
            raise OnnxoptError(
                f"Input {name!r} is {by_name[name]}, so its shape cannot be {shape_text}."
            )
        sizes |= {axis.key: size for axis, size in zip(axes[name], shape, strict=False)}
    return sizes


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and 0 <= int(size) <= np.iinfo(np.int32).max


def _choose_shape(
    spec: ModelInput, axes: list[_Axis], config: InputConfig, sizes: dict[str, int]
) -> tuple[int, ...]:
    if spec.dims is None:
        raise OnnxoptError(
            f"Input {spec.name!r} declares no shape. Give --shape {spec.name}=... or --inputs."
        )

    def get_size(axis: _Axis) -> int:
        if isinstance(axis.dim, int):
            return axis.dim
        guess = config.get_size(axis.role) if isinstance(axis.role, AxisRole) else axis.role
        return sizes.setdefault(axis.key, guess)

    shape, name = list(map(get_size, axes)), spec.name.lower()
    if len(axes) > 1 and isinstance(axes[-1].dim, str) and "mask" in name and "encoder" not in name:
        shape[-1] += config.past  # a mask covers the cache too, whatever its axis is called
    return tuple(shape)


def _get_sequence_length(shapes: dict[str, tuple[int, ...]], roles: AxisRoles) -> int:
    """How long the sequences are: as a recurrent layer reads them, or else as [batch, steps]."""
    known = [
        shapes[name][axis] for (name, axis), role in roles.axes.items() if role is AxisRole.LENGTH
    ]
    return next(iter(known or [shape[1] for shape in shapes.values() if len(shape) > 1]), 1)
