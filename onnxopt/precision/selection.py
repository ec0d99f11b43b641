"""Takes the first candidate of a precision search that passes the check."""

from collections.abc import Callable, Collection
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import partial

import onnx

from onnxopt.checking.checker import Checker
from onnxopt.checking.criteria import OTHER_OUTPUTS
from onnxopt.checking.result import CheckFailed, CheckResult
from onnxopt.precision.requests import PrecisionRequest
from onnxopt.precision.result import PrecisionResult
from onnxopt.precision.search import PrecisionSearch
from onnxopt.progress import Progress

SUGGESTION_MARGIN = 1.1
MAX_SUGGESTED_TOLERANCE = 0.5


def select_precision(
    model: onnx.ModelProto,
    checker: Checker,
    request: PrecisionRequest,
    check_candidate: Callable[[onnx.ModelProto], CheckResult],
    skip: Collection[str],
    threads: int | None,
    progress: Progress,
) -> tuple[onnx.ModelProto, PrecisionResult, CheckResult]:
    tolerance = max(checker.criteria.default_tolerance, request.default_tolerance)
    checker.criteria = replace(checker.criteria, default_tolerance=tolerance)
    search = PrecisionSearch(model, checker, request, skip, threads, progress)
    failures: list[CheckResult] = []
    for candidate, precision_result in search.iter_candidates():
        if not failures:
            first_candidate = candidate
        if (result := check_candidate(candidate)).passed:
            checker.criteria.record_tolerances(candidate)
            return candidate, precision_result, result
        failures.append(result)
    if request.is_auto:  # even the model's own precision fails
        raise CheckFailed(checker.diagnose(failures[-1], candidate))
    if (result := failures[0]).culprit:
        raise CheckFailed(result)
    has_user_samples = checker.reference.user_sample_count > 0
    options = _find_passing_options(checker, result, partial(check_candidate, first_candidate))
    diagnosis = (
        f"Most of the work cannot take {request.name} within the tolerance, on the "
        f"{'given' if has_user_samples else 'generated'} inputs. "
        + (f"With {options}, all of it can." if options else "No meaningful tolerance would do.")
        + " Real --inputs may need less." * (not has_user_samples)
    )
    raise CheckFailed(replace(result, diagnosis=diagnosis))


def _find_passing_options(
    checker: Checker, failure: CheckResult, check_again: Callable[[], CheckResult]
) -> str | None:
    """The --tolerance options with which the check passes, found by running it."""
    criteria, raised = checker.criteria, dict[str, float]()
    while not failure.passed:
        previous = dict(raised)
        for output in (output for output in failure.outputs if not output.passed):
            name = output.name if output.name in criteria.user_tolerances else OTHER_OUTPUTS
            error = output.difference.severity()
            if error <= checker.criteria.get_tolerance(
                name
            ):  # an intermediate value is too far off
                name, error = OTHER_OUTPUTS, 2 * checker.criteria.get_tolerance()
            raised[name] = max(raised.get(name, 0), _round_up(SUGGESTION_MARGIN * error))
        if raised == previous or max(raised.values()) > MAX_SUGGESTED_TOLERANCE:
            return None
        checker.criteria = replace(criteria, user_tolerances={**criteria.user_tolerances, **raised})
        failure = check_again()
    prefixes = {name: f"{name}=" * (name != OTHER_OUTPUTS) for name in raised}
    return " ".join(f"--tolerance {prefixes[name]}{value:g}" for name, value in raised.items())


def _round_up(value: float) -> float:
    """To two significant digits."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(value))
