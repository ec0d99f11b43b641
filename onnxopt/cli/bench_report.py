"""Renders the result of `bench` as tables."""

import math
from collections.abc import Sequence

from rich.console import Group, RenderableType

from onnxopt.bench.benchmark import BenchResult, Measurement
from onnxopt.bench.generation import GenerationComparison
from onnxopt.cli.formatting import escape_text, format_significant, make_table

MAX_SHOWN_NODES = 8


def render_bench(result: BenchResult) -> RenderableType:
    parts: list[RenderableType] = [escape_text(result.hardware.name, "bold")]
    if generation := result.generation:
        title = f"A prompt of {generation.prompt_length} tokens, then {generation.new_token_count}"
        parts += ["", escape_text(f"{title} decode steps"), _render_generation(generation)]
    for comparison in result.comparisons:
        rows = comparison.measurements
        padding = "" if (share := comparison.padding_share) is None else f"; {share:.0%} padding"
        parts += ["", escape_text(comparison.inputs + padding), _render_latencies(rows)]
        parts += map(escape_text, comparison.notes)
        if any(row.footprint for row in rows):
            parts += ["", _render_footprints(rows)]
        for row in rows:
            parts += ["", _render_nodes(row)] if row.nodes else []
    return Group(*parts)


def _render_generation(generation: GenerationComparison) -> RenderableType:
    headers = "Prefill tokens/s", "Speedup", "Decode tokens/s", "Speedup", "ms per token"
    table = make_table("Model", "Cache", *headers, first_numeric_column=2)
    for row in generation.measurements:
        table.add_row(
            escape_text(row.name),
            "shared" if row.shares_cache else "copied",
            format_significant(row.prefill.tokens_per_second),
            f"{row.prefill.speedup:.2f}x",
            format_significant(row.decode.tokens_per_second),
            f"{row.decode.speedup:.2f}x",
            format_significant(row.decode.latency.median_ms),
        )
    return table


def _render_latencies(rows: Sequence[Measurement]) -> RenderableType:
    table = make_table(
        "Model",
        "Median ms",
        "IQR",
        "p90",
        "p99",
        "Runs/s",
        "Speedup",
        "TFLOP/s",
        "Of peak",
    )
    for row in rows:
        latency = row.latency
        table.add_row(
            escape_text(row.name),
            format_significant(latency.median_ms),
            f"{format_significant(latency.lower_quartile_ms)}-{format_significant(latency.upper_quartile_ms)}",
            *map(format_significant, (latency.p90_ms, latency.p99_ms, row.runs_per_second)),
            f"{row.speedup:.2f}x",
            format_significant(row.tflops) if row.tflops else "",
            f"{row.share_of_peak:.0%}" if row.share_of_peak else "",
        )
    return table


def _render_footprints(rows: Sequence[Measurement]) -> RenderableType:
    footprints = {row.name: row.footprint for row in rows if row.footprint}
    gpu_headers = ["GPU MiB"] * any(
        footprint.gpu_mib is not None for footprint in footprints.values()
    )
    table = make_table("Model", "Load ms", "First run ms", "MiB", "Peak MiB", *gpu_headers)
    for name, footprint in footprints.items():
        sizes = footprint.after_runs_mib, footprint.peak_mib, footprint.gpu_mib
        table.add_row(
            escape_text(name),
            format_significant(footprint.load_ms),
            format_significant(footprint.first_run_ms),
            *(f"{size:.0f}" for size in sizes if size is not None),
        )
    return table


def _render_nodes(row: Measurement) -> RenderableType:
    table = make_table("Node [output]", "Count", "ms", "Share", "Of roofline", "Bound by")
    total = sum(node.ms for node in row.nodes) or math.inf
    for node in row.nodes[:MAX_SHOWN_NODES]:
        efficiency = node.roofline_ms / node.ms if node.roofline_ms and node.ms else None
        table.add_row(
            escape_text(node.name),
            str(node.count),
            format_significant(node.ms),
            f"{node.ms / total:.0%}",
            *((f"{efficiency:.0%}", node.bound) if efficiency else ()),
        )
    if others := row.nodes[MAX_SHOWN_NODES:]:
        count, ms = sum(node.count for node in others), sum(node.ms for node in others)
        table.add_row("Others", str(count), format_significant(ms), f"{ms / total:.0%}")
    return Group(escape_text(row.name, "bold"), table)
