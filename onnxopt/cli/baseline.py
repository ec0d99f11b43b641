"""Compares `bench`'s result with an earlier one, for CI."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxopt.bench.benchmark import BenchResult
from onnxopt.cli.formatting import format_significant
from onnxopt.custom_ops.support.errors import OnnxoptError

_HINT = "Write a new baseline with --json."


class Baseline:
    """`max_slowdown` is the fraction by which a median may grow."""

    def __init__(self, path: Path, max_slowdown: float) -> None:
        if not 0 <= max_slowdown < math.inf:
            raise OnnxoptError(
                f"--slowdown {max_slowdown} is invalid. Give a fraction, such as 0.1."
            )
        self._path, self._max_slowdown = path, max_slowdown
        try:
            stored = json.loads(path.read_bytes())
            self._hardware = str(stored["hardware"]["name"])
            self._medians = _get_medians(stored)
            self._has_generation = "generation" in stored  # earlier releases lack the key
            if not all(0 < median < math.inf for median in self._medians.values()):
                raise ValueError(f"the medians {list(self._medians.values())} are not all positive")
        except OSError as error:
            raise OnnxoptError(f"Cannot read {path}: {error.strerror}.\n{_HINT}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise OnnxoptError(f"{path} is not a result of `onnxopt bench`.\n{_HINT}") from error

    def find_slowdowns(self, result: BenchResult) -> list[str]:
        """One line for each. What cannot be compared is an error, so that it never passes."""
        if result.hardware.name != self._hardware:
            raise OnnxoptError(
                f"{self._path} was measured on {self._hardware}, not {result.hardware.name}.\n"
                + _HINT
            )
        lines = []
        current = asdict(result)
        if not self._has_generation and result.comparisons:
            del current["generation"]
        for label, median_ms in _get_medians(current).items():
            if (baseline_ms := self._medians.get(label)) is None:
                raise OnnxoptError(f"{self._path} has no time for {label}.\n{_HINT}")
            if median_ms > baseline_ms * (1 + self._max_slowdown):
                lines.append(
                    f"{label} is {median_ms / baseline_ms - 1:.0%} slower than its baseline: "
                    f"{format_significant(median_ms)} ms, from {format_significant(baseline_ms)}."
                )
        return lines


def _get_medians(result: dict[str, Any]) -> dict[str, float]:
    """In milliseconds, by a label that names the model and its input."""
    timings = {
        f"{row['name']} on {comparison['inputs']}": row
        for comparison in result["comparisons"]
        for row in comparison["measurements"]
    }
    if generation := result.get("generation"):
        sizes = f"{generation['prompt_length']} + {generation['new_token_count']} tokens"
        timings |= {
            f"{row['name']} on the {phase} of {sizes}": row[phase]
            for row in generation["measurements"]
            for phase in ("prefill", "decode")
        }
    return {label: float(timing["latency"]["median_ms"]) for label, timing in timings.items()}
