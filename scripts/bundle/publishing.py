"""Copy a GPU run's results into the checkout: the tables of gpu-benchmarks.md, the GEMM sweep
that the cost model is fitted to, and the tuning records. A table whose parts did not run stays.
"""

import argparse
import csv
import json
import re
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from measurements.gemm_sweep import CUBLAS as SWEEP_CUBLAS
from measurements.gemm_sweep import SWEEP_FILE
from suite.backends import CUBLAS, DEFAULT, OURS, TORCH_ATTENTION, WITH_NUMPY, WITHOUT_REPLAY
from suite.cases import DEPLOYED
from suite.publishing import replace_sections
from suite.report import (
    DECODING,
    ONNXRUNTIME_SETUPS,
    Results,
    format_decoder_tables,
    format_footprints,
    format_table,
    get_column,
)

from bundle.layout import CHECKOUT
from onnxopt.bench.benchmark import CUDA_GRAPH_SUFFIX
from onnxopt.cli.formatting import format_significant
from onnxopt.custom_ops.support.errors import OnnxoptError

PAGE = "docs/reference/gpu-benchmarks.md"
RECORDS_DIRECTORY = "custom_ops/tuned"

Latencies = Mapping[str, float]  # milliseconds, by backend
Comparison = Callable[[Latencies], tuple[float, float]]  # the baseline's time, and ours

_OURS_WITH_GRAPH = OURS + CUDA_GRAPH_SUFFIX
_SWEEP_ROW_COUNTS = (1, 128, 1024, 4096, 16384)


def _get_best_setup(latencies: Latencies) -> float:
    return min(time for name, time in latencies.items() if name.startswith(ONNXRUNTIME_SETUPS))


def _get_layer_peer(latencies: Latencies) -> float:
    return (
        latencies.get(CUBLAS + CUDA_GRAPH_SUFFIX) or latencies[TORCH_ATTENTION + CUDA_GRAPH_SUFFIX]
    )


_MODEL_COMPARISONS: dict[str, Comparison] = {
    "Plain `run`": lambda ms: (ms[DEFAULT + WITH_NUMPY], ms[OURS + WITH_NUMPY]),
    "IOBinding": lambda ms: (ms[DEFAULT], ms[OURS]),
    "Best against CUDA graph": lambda ms: (_get_best_setup(ms), ms[_OURS_WITH_GRAPH]),
}
_REPLAY_COMPARISONS: dict[str, Comparison] = {
    "Plain `run`: no replay / replay": lambda ms: (
        ms[OURS + WITHOUT_REPLAY + WITH_NUMPY],
        ms[OURS + WITH_NUMPY],
    ),
    "IOBinding: no replay / replay": lambda ms: (ms[OURS + WITHOUT_REPLAY], ms[OURS]),
    "IOBinding: onnxruntime's CUDA graph / replay": lambda ms: (ms[_OURS_WITH_GRAPH], ms[OURS]),
}
_LAYER_COMPARISONS: dict[str, Comparison] = {
    "onnxruntime": lambda ms: (1e3 * ms[DEFAULT + CUDA_GRAPH_SUFFIX], 1e3 * ms[_OURS_WITH_GRAPH]),
    "Bare cuBLAS, or torch's attention": lambda ms: (
        1e3 * _get_layer_peer(ms),
        1e3 * ms[_OURS_WITH_GRAPH],
    ),
}


def collect_cases(parts: Results, group: str) -> list[Results]:
    results = (part["result"] for name, part in parts.items() if name.startswith(group))
    cases = (case for result in results if result for case in result["cases"])
    return [case for case in cases if case["timings"] and not case.get("failure")]


def get_latencies(cases: Sequence[Results]) -> dict[str, Latencies]:
    return {
        title: {name: timing["latency"]["median_ms"] for name, timing in timings.items()}
        for title, timings in get_column(cases, "timings").items()
    }


def format_comparisons(
    title: str, cases: Sequence[Results], comparisons: Mapping[str, Comparison]
) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    latencies_by_case, means = get_latencies(cases), {}
    for heading, compare in comparisons.items():
        ratios = []
        for case, latencies in latencies_by_case.items():
            try:
                baseline, ours = compare(latencies)
            except KeyError:  # a backend did not run
                continue
            ratios.append(baseline / ours)
            times = f"{format_significant(baseline)} / {format_significant(ours)}"
            cells[case][heading] = f"{times} = {ratios[-1]:.2f}x"
        if ratios and len(ratios) == len(cases):
            means[heading] = f"{statistics.geometric_mean(ratios):.2f}x"
    return format_table(title, {**cells, "Geometric mean": means}, str)


def format_peers(cases: Sequence[Results]) -> str:
    cells: dict[str, dict[str, float]] = defaultdict(dict)
    for case, latencies in get_latencies(cases).items():
        for name, milliseconds in latencies.items():
            if name.endswith(CUDA_GRAPH_SUFFIX):
                cells[name.removesuffix(CUDA_GRAPH_SUFFIX)][case] = milliseconds
    return format_table("ms, in a CUDA graph", cells, format_significant)


def format_sweep(rows: Iterable[Sequence[object]]) -> str:
    times: dict[tuple[object, ...], dict[object, float]] = defaultdict(dict)
    for *shape, variant, microseconds in rows:
        times[tuple(shape)][variant] = float(str(microseconds))
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for (k, n, epilogue, row_count), by_variant in times.items():
        if row_count in _SWEEP_ROW_COUNTS:
            cublas, ours = by_variant.pop(SWEEP_CUBLAS), min(by_variant.values())
            cell = f"{format_significant(ours)} ({cublas / ours:.2f}x)"
            cells[f"{k} x {n}, {epilogue}"][f"M = {row_count}"] = cell
    return format_table("K x N: µs (over bare cuBLAS)", cells, str)


def format_timelines(timelines: Results) -> str:
    """Each kernel is charged the time from the previous kernel's end to its own."""
    cells: dict[str, dict[str, str]] = {}
    for case, kernels in timelines.items():
        durations, previous_end = defaultdict(list), 0.0
        for kernel in sorted(kernels, key=lambda kernel: kernel["end_us"]):
            op = re.match(r"onnxopt_(linear|attention|norm|conv|lstm)", kernel["name"])
            durations[op[1] if op else "other"].append(kernel["end_us"] - previous_end)
            previous_end = kernel["end_us"]
        cells[case] = {op: f"{sum(times):.0f} ({len(times)})" for op, times in durations.items()}
    return format_table("µs (kernels)", cells, str)


def format_sections(parts: Results) -> dict[str, str]:
    """By the names that mark their positions in the page. Empty where no part ran."""

    def get_result(name: str) -> Results:
        return parts.get(name, {}).get("result") or {}

    def compare_group(title: str, group: str, comparisons: Mapping[str, Comparison]) -> str:
        return format_comparisons(title, collect_cases(parts, group), comparisons)

    models_title = "ms, onnxruntime / onnxopt"
    return {
        "float16": compare_group(models_title, "float16-", _MODEL_COMPARISONS),
        "float32": compare_group(models_title, "float32-", _MODEL_COMPARISONS),
        DEPLOYED: compare_group(models_title, f"{DEPLOYED}-", _MODEL_COMPARISONS),
        "replay": compare_group("ms, onnxopt in float16", "float16-", _REPLAY_COMPARISONS),
        DECODING: format_decoder_tables(collect_cases(parts, "decoding-")),
        "layers": compare_group("µs, peer / onnxopt", "layer-", _LAYER_COMPARISONS),
        "peers": format_peers(collect_cases(parts, "peers-")),
        "memory": "\n\n".join(format_footprints(collect_cases(parts, "memory")).values()).strip(),
        "gemm-sweep": format_sweep(get_result("gemm-sweep").get("rows", ())),
        "timeline": format_timelines(get_result("timeline")),
    }


def publish_results(results_directory: Path, checkout: Path) -> None:
    results = json.loads((results_directory / "results.json").read_bytes())
    if results["ran_on"] != "gpu":
        raise OnnxoptError(f"{results_directory} is from a dry run, which has no timings.")
    sections = format_sections(results["parts"])
    replace_sections(checkout / PAGE, {name: text for name, text in sections.items() if text})
    if sections["gemm-sweep"]:
        sweep = results["parts"]["gemm-sweep"]["result"]
        with (checkout / SWEEP_FILE).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([sweep["columns"], *sweep["rows"]])
    for records in results_directory.glob("tuned/*.jsonl"):
        (checkout / RECORDS_DIRECTORY).mkdir(exist_ok=True)
        shutil.copyfile(records, checkout / RECORDS_DIRECTORY / records.name)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-bundle publish", description=__doc__)
    parser.add_argument("results", type=Path, help="the output directory of `gpu-bundle run`")
    try:
        publish_results(parser.parse_args().results, CHECKOUT)
    except (OnnxoptError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
