"""Helpers for users' test suites."""

from typing import Any

from onnxopt.checking.checker import check
from onnxopt.checking.result import CheckFailed, CheckResult
from onnxopt.io.models import ModelSource


def assert_equivalent(
    reference: ModelSource, candidate: ModelSource, **options: Any
) -> CheckResult:
    """Assert that `onnxopt.check` passes.

    Args:
        reference: The original model, as a path or an `onnx.ModelProto`.
        candidate: The model to check, with the same inputs and outputs.
        **options: Keyword arguments of `onnxopt.check`.

    Returns:
        The result of the check.

    Raises:
        AssertionError: The check failed.
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    result = check(reference, candidate, **options)
    if not result.passed:
        raise CheckFailed(result)
    return result
