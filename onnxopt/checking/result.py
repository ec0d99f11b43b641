"""The result of a check."""

import math
from dataclasses import dataclass

from onnxopt.checking.comparison import Difference


@dataclass(frozen=True)
class Evidence:
    """What was compared instead of an output that rounding alone can change."""

    compared: str
    error: float  # the worst relative L2 error of that
    is_int8_rounding: bool = False  # the cause, which the reference model permits


@dataclass(frozen=True)
class OutputResult:
    """One output, on the sample where its error was largest."""

    name: str
    difference: Difference
    sample: str
    passed: bool
    with_library: bool = True  # False where fused nodes ran as their ONNX definitions
    noise: float | None = None  # the reference's own, if that is why `evidence` was accepted
    evidence: Evidence | None = None  # if the output passed despite `difference`
    tolerance: float | None = None  # infinite if the output's values are exempt

    @property
    def judged_error(self) -> float:
        """The relative L2 error that was held to the tolerance."""
        return self.evidence.error if self.evidence else self.difference.relative_l2

    def __str__(self) -> str:
        suffix = "" if self.with_library else " without the library"
        return f"{self.name!r}{suffix}: {self.difference}" + f", on {self.sample}" * bool(
            self.sample
        )


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    ran_on: str  # "CPU", "GPU" or "emulator"
    device: str
    tolerance: float  # of the outputs that have none of their own
    samples: int
    outputs: tuple[OutputResult, ...]
    skipped_samples: tuple[str, ...] = ()  # generated ones that the reference model rejected
    diagnosis: str | None = None
    culprit: str | None = None  # the first fused node that differs from its own definition
    notes: tuple[str, ...] = ()  # where the criteria came from, and what else was compared
    variant_count: int = 0  # CUDA kernel variants that were forced and compared
    generated_samples: int = 0  # how many of `samples` were not the user's

    @property
    def error(self) -> float:
        """The worst relative L2 error with the library."""
        measured = (output for output in self.outputs if output.with_library)
        return max((output.difference.relative_l2 for output in measured), default=0.0)

    def __str__(self) -> str:
        context = f"on {self.device} at tolerance {self.tolerance:g}"
        if not self.passed:
            failure = next(output for output in self.outputs if not output.passed)
            lines = f"Check failed {context}: {failure}.", self.diagnosis, *self.notes
            return "\n".join(filter(None, lines))
        lines = self._format_pass(context), *self._list_pass_details(), *self.notes
        return "\n".join(lines)

    def _format_pass(self, context: str) -> str:
        compared = dict.fromkeys(o.evidence.compared for o in self.outputs if o.evidence)
        error = max(
            o.judged_error
            for o in self.outputs
            if (o.with_library or o.evidence) and o.tolerance != math.inf
        )
        basis = f", judged on {' and on '.join(compared)}" * bool(compared)
        samples = describe_sample_counts(self.samples, self.generated_samples)
        return f"Check passed {context}{basis}: error {error:.1e} over {samples}."

    def _list_pass_details(self) -> list[str]:
        details = [f"All {self.variant_count} selectable kernel variants passed too."]
        details *= bool(self.variant_count)
        if indirect := [output for output in self.outputs if output.evidence]:
            worst = max(indirect, key=lambda output: output.difference.severity())
            if worst.evidence and worst.evidence.is_int8_rounding:
                details.append(
                    f"accuracy_level=4 permits int8 inputs, so the outputs differ: {worst}. The "
                    f"input model's own error there is {worst.noise:.1e}."
                )
            else:
                details.append(f"The model amplifies rounding, so its outputs differ: {worst}.")
        return details


def describe_sample_counts(total_count: int, generated_count: int) -> str:
    counts = {"given": total_count - generated_count, "generated": generated_count}
    text = " and ".join(f"{count} {origin}" for origin, count in counts.items() if count)
    return f"{text} input{'s' * (total_count != 1)}"


class CheckFailed(AssertionError):
    """Two models disagree. `result` has the details."""

    def __init__(self, result: CheckResult) -> None:
        super().__init__(result)
        self.result = result
