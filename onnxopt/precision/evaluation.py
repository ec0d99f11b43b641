"""Evaluates mixed-precision models on the CPU, whose kernels round operands as the CUDA ones do."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

import numpy as np

from onnxopt.checking.criteria import Criteria
from onnxopt.checking.reference import Reference, Sample
from onnxopt.rewrites.precision.builder import MixedPrecisionBuilder
from onnxopt.rewrites.precision.choices import PrecisionChoices
from onnxopt.rewrites.regions.conversion import form_regions
from onnxopt.runtime.runner import Runner

SCORE_NAME_PATTERN = re.compile("logit|score|prob|pred|class|softmax", re.IGNORECASE)
MAX_ERROR_RATIO = 2  # more comes from samples of different kinds, not from chance


@dataclass(frozen=True)
class Evaluation:
    errors: list[float]  # for each sample: the minimum tolerance that all its outputs pass
    top1: dict[str, float]

    @property
    def error(self) -> float:
        return max(self.errors, default=0.0)


def estimate_tail_error(errors: Sequence[float]) -> float:
    """What to expect of rarer inputs: as far above the worst as that is above the median.

    In language models, a token near a threshold can multiply the usual error.
    """
    worst, median = max(errors), median_high(errors)
    return worst * min(worst / median if median else 1, MAX_ERROR_RATIO)


@dataclass(frozen=True)
class Evaluator:
    builder: MixedPrecisionBuilder
    reference: Reference
    criteria: Criteria
    skip: Collection[str]
    threads: int | None

    def compute_baseline(self, samples: Sequence[Sample]) -> list[Sample]:
        """With the fused model's own outputs, so that a trial shows only the error that it adds."""
        run = self._open_runner({})
        return [(feed, run(feed)) for feed, _ in samples]

    def evaluate_choices(self, choices: PrecisionChoices, samples: Sequence[Sample]) -> Evaluation:
        if not samples:
            return Evaluation([], {})
        run, errors = self._open_runner(choices), list[float]()
        agreements: defaultdict[str, list[bool]] = defaultdict(list)
        for feed, expected in samples:
            errors.append(0.0)
            for name, actual in run(feed).items():
                errors[-1] = max(errors[-1], self._compute_error(name, actual, expected[name]))
                if _is_score_output(name, actual) and actual.shape == expected[name].shape:
                    same = actual.argmax(-1) == expected[name].argmax(-1)
                    agreements[name] += same[expected[name].any(-1)].tolist()  # not zeroed rows
        top1 = {name: float(np.mean(same)) for name, same in agreements.items() if same}
        return Evaluation(errors, top1)

    def _compute_error(self, name: str, actual: Any, expected: Any) -> float:
        """Scaled, so that it is at the common tolerance when the output is at its own."""
        difference = self.reference.compare_output(name, actual, expected)
        if difference.mismatch or self.criteria.apply_metric(name, actual, expected):
            return math.inf
        error, tolerance = difference.severity(), self.criteria.get_tolerance(name)
        if not error or tolerance == math.inf:
            return 0.0
        return error * self.criteria.get_tolerance() / tolerance if tolerance else math.inf

    def _open_runner(self, choices: PrecisionChoices) -> Runner:
        model = self.reference.make_deterministic(self.builder.build(choices))
        return Runner(form_regions(model, self.skip), "cpu", self.threads, library=True)


def _is_score_output(name: str, values: object) -> bool:
    """Going by the name, or by one row of floats for each example."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or values.ndim < 2:
        return False
    is_row_per_example = (
        values.ndim == 2 and "embed" not in name.lower() and "pool" not in name.lower()
    )
    return (
        values.size > 0
        and values.shape[-1] > 1
        and (is_row_per_example or bool(SCORE_NAME_PATTERN.search(name)))
    )
