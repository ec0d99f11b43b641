"""The reference model, and its outputs on the user's inputs and on generated ones."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.checking.comparison import RUN_FAILED, Difference, compare_values
from onnxopt.checking.noise import TRIAL_COUNT, is_quantized, perturb_feed, perturb_model
from onnxopt.checking.randomness import fix_random_seeds, has_random_ops
from onnxopt.checking.slices import PooledScales
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.inputs.configs import DECODE_CONFIG, InputConfig
from onnxopt.inputs.cost import estimate_run_cost
from onnxopt.inputs.generation import FeedGenerator, require_enough_memory
from onnxopt.inputs.samples import Feed, Shapes, describe_shapes, is_float
from onnxopt.progress import Progress
from onnxopt.rewrites.conversion import MIN_IR_WITH_OVERRIDABLE_INITIALIZERS
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.runtime.runner import Outputs, RunFailed, Runner
from onnxopt.runtime.upcast import get_compute_types

Sample = tuple[Feed, Outputs]

MAX_OVERRIDDEN_ELEMENTS = 2**26
OVERRIDE_FACTOR, OVERRIDE_OFFSET = 1.25, 2.0**-7  # the offset changes a default of zeros


class Reference:
    """`samples` has the user's inputs first. A random model needs them run in that order."""

    def __init__(
        self,
        model: onnx.ModelProto,
        user_feeds: Sequence[Feed],
        shape_sets: Sequence[Shapes],
        configs: Sequence[InputConfig],
        threads: int | None,
        progress: Progress,
    ) -> None:
        self.model, self.is_random = model, has_random_ops(model)
        self.user_sample_count = len(user_feeds)
        self.samples: list[Sample] = []
        self.skipped_samples: list[str] = []
        self._threads, self._progress = threads, progress
        self._noise: dict[float, dict[str, float]] = {}

        shape_sets = shape_sets or ([] if user_feeds else [{}])
        self._total_count = len(user_feeds) + len(shape_sets) * len(configs)
        progress("Running the reference", 0, self._total_count)
        run = Runner.for_reference(model, threads)
        for feed in user_feeds:
            self._add_sample(run, feed)
        for shapes in shape_sets:
            self._add_generated_samples(run, shapes, configs)
        for overrides in _list_overrides(model) if shape_sets else ():
            with suppress(RunFailed):  # they may be settings that allow no other value
                self._add_sample(run, self.samples[len(user_feeds)][0] | overrides)
        del run
        # Only now, because a failed run would have advanced the random generators.
        if self.is_random:
            self.samples = self.compute_samples(self.feeds)
        self._scales = {
            name: PooledScales([outputs[name] for _, outputs in self.samples])
            for name in self.samples[0][1]
        }
        self._dtypes = {
            output.name: helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
            for output in model.graph.output
            if output.type.tensor_type.elem_type
        }

    @property
    def feeds(self) -> list[Feed]:
        return [feed for feed, _ in self.samples]

    def make_deterministic(self, model: onnx.ModelProto) -> onnx.ModelProto:
        return fix_random_seeds(model) if self.is_random else model

    def compute_samples(self, feeds: Sequence[Feed]) -> list[Sample]:
        run = Runner.for_reference(self.make_deterministic(self.model), self._threads)
        return [(feed, run(feed)) for feed in feeds]

    def compare_output(self, name: str, actual: Any, expected: Any) -> Difference:
        return compare_values(actual, expected, self._dtypes.get(name), self._scales[name])

    def get_noise_floor(self, perturbation: float) -> dict[str, float]:
        """How far each output moves when a rounding error perturbs the weights and inputs.

        A float16 model also rounds its activations, so its own error counts too.
        """
        if perturbation not in self._noise:
            trials = self._iter_perturbed_outputs(perturbation)
            noise = self._noise[perturbation] = self._find_max_errors(trials)
            if onnx.TensorProto.FLOAT16 in get_compute_types(self.model):
                with suppress(OnnxoptError):  # the CPU may lack a float16 kernel
                    noise |= {n: max(noise[n], error) for n, error in self.deployed_errors.items()}
        return self._noise[perturbation]

    @cached_property
    def deployed_errors(self) -> dict[str, float]:
        """The error of each output when the model itself runs on the CPU as users would run it."""
        self._progress("Measuring the model's own error", 0, 1)
        run = Runner(self.make_deterministic(self.model), "cpu", self._threads, library=True)
        return self._find_max_errors((run(feed), expected) for feed, expected in self.samples)

    def _find_max_errors(self, trials: Iterable[tuple[Outputs, Outputs]]) -> dict[str, float]:
        errors = dict.fromkeys(self._scales, 0.0)
        for actual, expected in trials:
            for name in actual:
                severity = self.compare_output(name, actual[name], expected[name]).severity()
                errors[name] = max(errors[name], severity if severity < math.inf else 0.0)
        return errors

    def _iter_perturbed_outputs(self, perturbation: float) -> Iterator[tuple[Outputs, Outputs]]:
        model, rng = self.make_deterministic(self.model), np.random.default_rng(0)
        # onnxruntime's integer kernels round in their own way, which takes a further trial.
        trial_count = TRIAL_COUNT + is_quantized(model)
        for trial in range(trial_count):
            self._progress("Measuring the model's own noise", trial, trial_count)
            if trial < TRIAL_COUNT:
                run = Runner.for_reference(perturb_model(model, perturbation, rng), self._threads)
            else:
                run = Runner(model, "cpu", self._threads, library=False)
            for feed, expected in self.samples:
                with suppress(RunFailed):
                    yield run(perturb_feed(feed, perturbation, rng)), expected

    def _add_sample(self, run: Runner, feed: Feed) -> None:
        self.samples.append((feed, run(feed)))
        self._progress("Running the reference", len(self.samples), self._total_count)

    def _add_generated_samples(
        self, run: Runner, shapes: Shapes, configs: Sequence[InputConfig]
    ) -> None:
        generator, errors = FeedGenerator(self.model, shapes), []
        if generator.has_cache:
            configs, self._total_count = [*configs, DECODE_CONFIG], self._total_count + 1
        if shapes:
            input_shapes = generator.get_shapes(configs[0])
            require_enough_memory(
                input_shapes, estimate_run_cost(self.model, input_shapes).peak_bytes
            )
        # Largest first, so that one cost estimate usually covers the others.
        by_size = sorted(configs, key=generator.count_elements, reverse=True)
        fitting_configs = {config: generator.shrink_to_fit(config) for config in by_size}
        for seed, config in enumerate(map(fitting_configs.__getitem__, configs)):
            if error := self._try_config(run, generator, config, seed):
                self.skipped_samples.append(describe_shapes(generator.get_shapes(config)))
                errors.append(error)
        if len(errors) == len(configs):
            raise OnnxoptError(f"{errors[0]}\nGive valid --inputs or --shape.") from errors[0]

    def _try_config(
        self, run: Runner, generator: FeedGenerator, config: InputConfig, seed: int
    ) -> RunFailed | None:
        """Sizes and values are only guesses. Returns the first error if every fallback fails."""
        errors: dict[object, RunFailed] = {}
        for fallback in map(generator.shrink_to_fit, config.iter_fallbacks()):
            key = *generator.get_shapes(fallback).values(), fallback.varies_integers
            if key not in errors:
                try:
                    self._add_sample(run, generator.generate(fallback, seed))
                except RunFailed as error:
                    errors[key] = error
                else:
                    return None
        return next(iter(errors.values()))


def describe_run_failure(error: RunFailed) -> Difference:
    return Difference(mismatch=f"{RUN_FAILED}: {format_one_line(error.__cause__)}")


def _list_overrides(model: onnx.ModelProto) -> list[Feed]:
    """Other values for the inputs that have defaults, which a candidate must not fold.

    Integers get a feed of their own, since they are the likelier to be rejected.
    """
    if model.ir_version < MIN_IR_WITH_OVERRIDABLE_INITIALIZERS:
        return []
    floats, integers, remaining_count = {}, {}, MAX_OVERRIDDEN_ELEMENTS
    inputs = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if tensor.name not in inputs or math.prod(tensor.dims) > remaining_count:
            continue
        default, remaining_count = to_array(tensor), remaining_count - math.prod(tensor.dims)
        if is_float(default.dtype):
            upcast = default.astype(np.float64)
            changed = upcast * OVERRIDE_FACTOR if upcast.any() else upcast + OVERRIDE_OFFSET
            with np.errstate(over="ignore"):
                floats[tensor.name] = np.asarray(changed).astype(default.dtype)
        elif default.dtype.kind == "i":  # a negative one may mean an axis or an inferred size
            is_changed = (default >= 0) & (default < np.iinfo(default.dtype).max)
            integers[tensor.name] = np.asarray(default + is_changed, default.dtype)
    return list(filter(None, [floats, integers]))
