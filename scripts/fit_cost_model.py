#!/usr/bin/env python3
"""Fit the cost model's parameters to a GEMM sweep from an H100, and print them.

Copy the printed values into `CostParameters` in custom_ops/cuda/planning/cost_model.py.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
from bundle.layout import CHECKOUT
from measurements.gemm_sweep import CUBLAS, SWEEP_FILE, GemmShape
from numpy.typing import NDArray
from scipy.optimize import least_squares

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.cost_model import (
    DEFAULT_PARAMETERS,
    CostParameters,
    estimate_cycles,
)
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS, WgmmaVariant

CYCLES_PER_MICROSECOND = 1755  # only a unit: the fitted rates absorb the real clock
_MAX_SLOWDOWN = 2  # a variant further behind the fastest only has to rank low

# For each shape and row count, the microseconds of each variant.
Sweep = Mapping[tuple[GemmShape, int], Mapping[str, float]]


def read_sweep(path: Path) -> Sweep:
    sweep: dict[tuple[GemmShape, int], dict[str, float]] = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["variant"] != CUBLAS:
                shape = GemmShape(int(row["k"]), int(row["n"]), row["epilogue"])
                sweep[shape, int(row["m"])][row["variant"]] = float(row["microseconds"])
    return sweep


def estimate_sweep(sweep: Sweep, costs: CostParameters) -> Sweep:
    gpu, specs = get_gpu_spec("sm_90"), {shape: shape.spec for shape, _ in sweep}
    return {
        (shape, row_count): {
            name: estimate_cycles(specs[shape], VARIANTS[name], row_count, gpu, costs)
            / CYCLES_PER_MICROSECOND
            for name in times
        }
        for (shape, row_count), times in sweep.items()
    }


def compute_log_errors(sweep: Sweep, costs: CostParameters) -> list[float]:
    estimates = estimate_sweep(sweep, costs)
    return [
        math.log(estimates[problem][name] / time)
        for problem, times in sweep.items()
        for name, time in times.items()
        if time < _MAX_SLOWDOWN * min(times.values()) and estimates[problem][name] < math.inf
    ]


def compute_slowdowns(sweep: Sweep, costs: CostParameters) -> list[float]:
    """For each problem, the time of the wgmma variant that the model picks over the fastest one."""
    slowdowns = []
    for problem, estimates in estimate_sweep(sweep, costs).items():
        times = {n: t for n, t in sweep[problem].items() if isinstance(VARIANTS[n], WgmmaVariant)}
        slowdowns.append(times[min(times, key=estimates.__getitem__)] / min(times.values()))
    return slowdowns


def fit_parameters(sweep: Sweep, initial: CostParameters) -> CostParameters:
    def compute_residuals(log_values: NDArray[Any]) -> list[float]:
        return compute_log_errors(sweep, CostParameters(*np.exp(log_values).tolist()))

    start = np.log(astuple(initial))  # logarithms keep the parameters positive
    fit = least_squares(compute_residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=30)
    return CostParameters(*(float(f"{value:.3g}") for value in np.exp(fit.x)))


def describe_accuracy(sweep: Sweep, costs: CostParameters) -> str:
    error = statistics.median(map(abs, compute_log_errors(sweep, costs)))
    slowdowns = compute_slowdowns(sweep, costs)
    return (
        f"median error {error:.1%}; the pick takes {statistics.geometric_mean(slowdowns):.3f} "
        f"times the fastest variant's time on average, and {max(slowdowns):.2f} at worst"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", type=Path, default=CHECKOUT / SWEEP_FILE)
    if not (path := parser.parse_args().sweep).is_file():
        parser.error(f"{path} does not exist; `scripts/gpu-bundle publish` writes it")
    sweep = read_sweep(path)
    fitted = fit_parameters(sweep, DEFAULT_PARAMETERS)
    print(f"Current: {describe_accuracy(sweep, DEFAULT_PARAMETERS)}")
    print(f"Fitted: {describe_accuracy(sweep, fitted)}")
    for name, value in asdict(fitted).items():
        print(f"    {name}: float = {value:g}")


if __name__ == "__main__":
    main()
