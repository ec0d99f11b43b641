"""Finds the fastest mix of precisions whose error is within the tolerance.

Errors of separate nodes add roughly in quadrature. That orders the steps to lower precisions by
their error per time saved. How many of them to take is then measured, not predicted.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import onnx

from onnxopt.checking.checker import Checker
from onnxopt.checking.reference import Sample
from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import Format, Precision
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.precision.calibration import calibrate
from onnxopt.precision.costs import estimate_time
from onnxopt.precision.evaluation import Evaluation, Evaluator, estimate_tail_error
from onnxopt.precision.requests import PrecisionRequest
from onnxopt.precision.result import NodePrecision, PrecisionResult
from onnxopt.precision.sample_sets import require_validation_samples, select_samples, split_samples
from onnxopt.progress import Progress
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.precision.builder import MixedPrecisionBuilder
from onnxopt.rewrites.precision.choices import PrecisionChoices
from onnxopt.rewrites.precision.unique_names import make_subgraph_names_unique
from onnxopt.rewrites.regions.conversion import REGIONS_STEP, form_and_report_regions

SEARCH_MARGIN = 0.8  # of the tolerance, which the samples may use: others will be somewhat worse
VALIDATION_MARGIN = 0.9
# In all runs that measure single nodes; deterministic, unlike a time limit.
MAX_SENSITIVITY_MULTIPLY_ADDS = 2e12
MIN_ERROR_GROWTH = 16  # of a node's error, from a 16-bit precision to an 8-bit one
MIN_INT4_ERROR_GROWTH = 4  # from int8
BACKOFF_FACTOR = 0.7  # of the squared error, each time that a mix fails validation
MIN_SAVING = 0.03  # of a node's time
MIN_BFLOAT16_OPSET = 13
MAX_NAMED_GROUPS = 16
MIN_CONVERTED_FRACTION = 0.5  # of the work, for a named precision to count as applied


@dataclass(frozen=True)
class PrecisionStep:
    """Lowers the precision of one node by one level."""

    node: str
    precision: Precision
    saving: float = 0.0
    squared_error: float = 0.0  # that it adds


class PrecisionSearch:
    def __init__(
        self,
        model: onnx.ModelProto,
        checker: Checker,
        request: PrecisionRequest,
        skip: Collection[str],
        threads: int | None,
        progress: Progress,
    ) -> None:
        self._request, self._progress = request, progress
        self._tolerance, reference = checker.criteria.get_tolerance(), checker.reference
        self._precisions = list(request.precisions)
        if (
            Precision.BF16 in self._precisions
            and protos.get_standard_opset(model) < MIN_BFLOAT16_OPSET
        ):
            if not request.is_auto:
                raise OnnxoptError(
                    "bf16 needs opset 13 or later. Export with that, or choose fp16."
                )
            self._precisions.remove(Precision.BF16)
        model = make_subgraph_names_unique(model)
        self._nodes = _get_gemm_nodes(model)
        self._sets = (
            split_samples(reference, threads) if request.is_auto else select_samples(reference)
        )
        self._has_user_samples = reference.user_sample_count > 0
        if request.is_auto and self._nodes:
            require_validation_samples(self._sets, self._tolerance)
        feeds = [feed for feed, _ in self._sets.search]
        regions = form_and_report_regions(model, skip)[1]
        masks = {name: r.packing_mask for r in regions if r.packing_mask for name in r.packed_nodes}
        self._calibration = calibrate(
            reference.make_deterministic(model), feeds, masks, threads, progress
        )
        self._builder = MixedPrecisionBuilder(model, self._calibration.get_statistics())
        skip = skip if masks else [REGIONS_STEP]  # only packing makes regions worth their time
        self._evaluator = Evaluator(self._builder, reference, checker.criteria, skip, threads)
        self._errors: dict[tuple[str, Precision | None], float] = {}
        self._reasons: dict[str, str] = {}

    def iter_candidates(self) -> Iterator[tuple[onnx.ModelProto, PrecisionResult]]:
        """The best mix, then ever safer ones.

        They end with the model's own precision or, for a named one, before most work has left it.
        """
        options = {}
        for completed_count, name in enumerate(self._nodes, 1):
            options[name] = self._list_precisions(name)
            self._progress("Converting weights", completed_count, len(self._nodes))
        if not self._request.is_auto:  # a named precision needs no search if it fits everywhere
            choices: PrecisionChoices = {name: each[-1] for name, each in options.items() if each}
            self._require_mostly_converted(choices)
            evaluations = self._evaluate_on_both_sets(choices)
            # The check decides, since it can accept a decision that rounding flips.
            yield self._builder.build(choices), self._make_result(choices, *evaluations, ())
        steps = self._rank_steps(options)
        totals = [0.0, *accumulate(step.squared_error for step in steps)]
        count = self._find_longest_prefix(steps)
        while count and self._is_mostly_converted(choices := _to_choices(steps[:count])):
            yield from self._validate_choices(choices, steps[count:])
            count = min(count - 1, bisect_left(totals, BACKOFF_FACTOR * totals[count]))
        if self._request.is_auto:
            evaluations = self._evaluate_on_both_sets({})
            yield self._builder.build({}), self._make_result({}, *evaluations, steps)

    def _is_mostly_converted(self, choices: PrecisionChoices) -> bool:
        """Among the nodes whose op supports a named precision. Always true for `auto`."""
        if self._request.is_auto:
            return True
        precision = self._precisions[-1]
        eligible = [n for n, node in self._nodes.items() if read_spec(node).can_lower_to(precision)]
        converted = [name for name in eligible if choices.get(name) is precision]
        return self._count_work(converted) >= MIN_CONVERTED_FRACTION * self._count_work(eligible)

    def _require_mostly_converted(self, choices: PrecisionChoices) -> None:
        originals = set(map(_get_original_precision, self._nodes.values()))
        precision = self._precisions[-1]
        if not (
            choices or {precision, precision.half_type} & originals
        ) and self._is_mostly_converted(choices):
            raise OnnxoptError(
                f"No node can take {precision}: it applies to fused GEMMs, convolutions, attention "
                "and LSTMs of a higher precision.\nRun `onnxopt explain`, or leave out --precision."
            )
        if not self._is_mostly_converted(choices):
            rejected = (n for n in self._reasons if choices.get(n) is not self._precisions[-1])
            name = max(rejected, key=lambda each: self._count_work([each]))
            raise OnnxoptError(
                f"Most of the work cannot take {self._request.name} at any tolerance. At node "
                f"{self._nodes[name].name!r}, {self._reasons[name]}.\n"
                "Choose another --precision, such as bf16 or auto."
            )

    def _count_work(self, names: Iterable[str], feed_index: int | None = None) -> int:
        return sum(
            read_spec(self._nodes[name]).count_multiply_adds(*shapes)
            for name in names
            for shapes in self._calibration.list_runs(self._nodes[name], feed_index)
        )

    def _list_precisions(self, name: str) -> list[Precision]:
        """The precisions that are safe for a node and, if the choice is ours, faster."""
        node, options = self._nodes[name], list[Precision]()
        spec = read_spec(node)
        if not self._calibration.list_runs(node):
            self._reasons[name] = "no sample runs it, so its error cannot be measured"
            return options
        for precision in self._precisions:
            if precision.half_type and options:
                continue
            if not spec.can_lower_to(precision):
                if not precision.half_type:
                    self._reasons.setdefault(name, f"it cannot take {precision}")
                continue
            previous_cost = self._estimate_time(name, options[-1] if options else None)
            if (
                self._request.is_auto
                and self._estimate_time(name, precision) > (1 - MIN_SAVING) * previous_cost
            ):
                self._reasons[name] = f"{precision} would be no faster"
            elif rejection := self._builder.find_rejection_reason(node, precision):
                self._reasons[name] = rejection
            else:
                options.append(precision)
        return options

    def _estimate_time(self, name: str, precision: Precision | None) -> float:
        node, on_cuda = self._nodes[name], self._request.on_cuda
        spec = read_spec(node)
        return sum(
            estimate_time(spec, *shapes, precision, on_cuda)
            for shapes in self._calibration.list_runs(node)
        )

    def _rank_steps(self, options: dict[str, list[Precision]]) -> list[PrecisionStep]:
        groups = self._group_nodes(options)
        total = sum(len(options[group[0]]) for group in groups)
        samples = self._evaluator.compute_baseline(self._select_sensitivity_samples(total))
        budget, completed_count = SEARCH_MARGIN * self._tolerance, 0
        steps: list[PrecisionStep] = []
        for group in groups:
            error, precisions = 0.0, options[group[0]]
            for precision in precisions:
                reason = f"{precision} would exceed the tolerance"
                growth = MIN_INT4_ERROR_GROWTH if precision is Precision.INT4 else MIN_ERROR_GROWTH
                if error * growth <= budget:
                    choices = dict.fromkeys(group, precision)
                    error = self._evaluator.evaluate_choices(choices, samples).error
                    error /= math.sqrt(len(group))
                    self._errors |= {(name, precision): error for name in group}
                    reason = f"in {precision} it alone gives an error of {error:.1e}" * (
                        error > budget
                    )
                self._reasons |= dict.fromkeys(group, reason) if reason else {}
                completed_count += 1
                self._progress("Measuring each node's error", completed_count, total)
            fitting = [p for p in precisions if self._errors.get((group[0], p), math.inf) <= budget]
            steps += (step for name in group for step in self._make_steps(name, fitting))
        return sorted(steps, key=_compute_error_per_saving)

    def _group_nodes(self, options: dict[str, list[Precision]]) -> list[list[str]]:
        """A named precision need not find the best mix, so neighbors share one measurement."""
        size = 1 if self._request.is_auto else -(-len(options) // MAX_NAMED_GROUPS)
        by_options: defaultdict[tuple[Precision, ...], list[str]] = defaultdict(list)
        for name, precisions in options.items():
            by_options[tuple(precisions)].append(name)
        groups = [ns[i : i + size] for ns in by_options.values() for i in range(0, len(ns), size)]
        indices = {name: index for index, name in enumerate(options)}
        return sorted(groups, key=lambda group: indices[group[0]])

    def _make_steps(self, name: str, precisions: list[Precision]) -> list[PrecisionStep]:
        """Error per saving increases along the steps; a step that breaks that absorbs the previous
        one.
        """
        steps: list[PrecisionStep] = []
        previous = None
        for precision in precisions:
            saving = max(
                self._estimate_time(name, previous) - self._estimate_time(name, precision), 1.0
            )
            added = self._errors[name, precision] ** 2 - self._errors.get((name, previous), 0) ** 2
            step, previous = PrecisionStep(name, precision, saving, max(added, 0.0)), precision
            if steps and _compute_error_per_saving(step) < _compute_error_per_saving(steps[-1]):
                merged = steps.pop()
                step = PrecisionStep(
                    name,
                    precision,
                    saving + merged.saving,
                    step.squared_error + merged.squared_error,
                )
            steps.append(step)
        return steps

    def _select_sensitivity_samples(self, run_count: int) -> list[Sample]:
        """As many search samples as can be run `run_count` times, and at least one."""
        work = (self._count_work(self._nodes, i) for i in range(self._calibration.feed_count))
        count = sum(
            total * run_count <= MAX_SENSITIVITY_MULTIPLY_ADDS for total in accumulate(work)
        )
        return self._sets.search[: max(count, 1)]

    def _find_longest_prefix(self, steps: list[PrecisionStep]) -> int:
        rounds = len(steps).bit_length() + 1

        @cache
        def exceeds_tolerance(count: int) -> bool:
            self._progress(
                "Choosing the mix", min(exceeds_tolerance.cache_info().misses, rounds), rounds
            )
            error = self._evaluator.evaluate_choices(
                _to_choices(steps[:count]), self._sets.search
            ).error
            return not error <= SEARCH_MARGIN * self._tolerance

        if not exceeds_tolerance(len(steps)):
            return len(steps)
        min_count = bisect_left(
            range(len(steps)), True, key=lambda n: self._is_mostly_converted(_to_choices(steps[:n]))
        )
        if min_count and exceeds_tolerance(min_count):
            return 0
        return bisect_left(range(len(steps)), True, min_count + 1, key=exceeds_tolerance) - 1

    def _evaluate_on_both_sets(self, choices: PrecisionChoices) -> tuple[Evaluation, Evaluation]:
        self._progress("Validating on other samples", 0, 1)
        search, validation = self._sets.search, self._sets.validation
        return self._evaluator.evaluate_choices(choices, search), self._evaluator.evaluate_choices(
            choices, validation
        )

    def _validate_choices(
        self, choices: PrecisionChoices, skipped_steps: Sequence[PrecisionStep] = ()
    ) -> Iterator[tuple[onnx.ModelProto, PrecisionResult]]:
        search, validation = trials = self._evaluate_on_both_sets(choices)
        # Augmented samples are outliers already.
        user_errors = search.errors + validation.errors[: self._sets.user_validation_count]
        limit = VALIDATION_MARGIN * self._tolerance
        tail_error = estimate_tail_error(user_errors) if self._request.is_auto else search.error
        if tail_error <= limit and validation.error <= limit:
            yield self._builder.build(choices), self._make_result(choices, *trials, skipped_steps)

    def _make_result(
        self,
        choices: PrecisionChoices,
        search: Evaluation,
        validation: Evaluation,
        skipped_steps: Sequence[PrecisionStep],
    ) -> PrecisionResult:
        budget_reasons = {
            step.node: f"the tolerance leaves no room for {step.precision}"
            for step in skipped_steps[::-1]
        }
        nodes = []
        for name, node in self._nodes.items():
            choice, reason = (
                choices.get(name),
                budget_reasons.get(name) or self._reasons.get(name, ""),
            )
            error = self._errors.get((name, choice))
            precision = str(choice or _get_original_precision(node))
            nodes.append(NodePrecision(node.name, node.op_type, precision, error, reason))
        counts = len(self._sets.search), len(self._sets.validation)
        return PrecisionResult(
            self._request.name,
            tuple(nodes),
            counts[0],
            search.error,
            counts[1],
            validation.error,
            (validation if self._sets.validation else search).top1
            if self._has_user_samples
            else {},
            counts[1] - self._sets.user_validation_count if self._has_user_samples else sum(counts),
        )


def _get_gemm_nodes(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """By first output."""
    graphs = protos.list_graph_tree(model.graph)
    fused = (node for graph in graphs for node in graph.node if is_fused(node))
    return {node.output[0]: node for node in fused if read_spec(node).has_gemm}


def _get_original_precision(node: onnx.NodeProto) -> str:
    spec = read_spec(node)
    stored = spec.format
    if stored is Format.BLOCK4:
        return Precision.INT4.value
    return str(spec.data_type if stored is Format.FLOAT else stored)


def _to_choices(steps: Sequence[PrecisionStep]) -> PrecisionChoices:
    return {step.node: step.precision for step in steps}


def _compute_error_per_saving(step: PrecisionStep) -> float:
    return step.squared_error / step.saving
