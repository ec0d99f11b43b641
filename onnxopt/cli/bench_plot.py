"""Plots the result of `bench`."""

import textwrap
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxopt.bench.benchmark import BenchResult, Measurement
from onnxopt.bench.generation import TokenRate
from onnxopt.cli.bench_report import MAX_SHOWN_NODES
from onnxopt.cli.formatting import format_significant
from onnxopt.custom_ops.support.errors import OnnxoptError, escape_controls
from onnxopt.io.models import require_writable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".png", ".svg", ".pdf")
BLUE, PALE, DARK = "#2a6fb0", "#b5cfe8", "#222222"
STYLE: Any = {
    "text.parse_math": False,  # names come from models
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
}
_INCHES_PER_BAR = 0.3
_PANEL_MARGIN_BARS = 3  # the space for its title and axis


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise OnnxoptError(f"Cannot draw to {path}. End the name in {' or '.join(SUFFIXES)}.")
    if not find_spec("matplotlib"):
        raise OnnxoptError("--plot needs matplotlib. Run: pip install matplotlib")
    require_writable(path)


def draw_bench(result: BenchResult, path: Path) -> None:
    """For each input: the models' latencies, then each model's nodes against their rooflines."""
    import matplotlib
    from matplotlib.figure import Figure

    phases = _list_generation_phases(result)
    bars = list(map(len, phases.values()))
    for comparison in result.comparisons:
        rows = comparison.measurements
        bars += [len(rows), *(len(row.nodes[:MAX_SHOWN_NODES]) for row in rows if row.nodes)]
    heights = [_INCHES_PER_BAR * (count + _PANEL_MARGIN_BARS) for count in bars]
    with matplotlib.rc_context(STYLE):
        figure = Figure((11, sum(heights) + 0.4), layout="constrained")
        figure.suptitle(escape_controls(result.hardware.name), fontweight="bold")
        panels = iter(figure.subplots(len(bars), height_ratios=bars, squeeze=False).flat)
        for title, phase_rows in phases.items():
            _draw_latencies(next(panels), phase_rows, title)
        for comparison in result.comparisons:
            rows = comparison.measurements
            _draw_latencies(next(panels), rows, comparison.inputs)
            max_ms = max((node.ms for row in rows for node in row.nodes), default=0)
            for row in rows:
                if row.nodes:
                    _draw_nodes(next(panels), row, max_ms)
        figure.savefig(path, dpi=130)


def _list_generation_phases(result: BenchResult) -> dict[str, list[Measurement]]:
    def convert(name: str, rate: TokenRate) -> Measurement:
        return Measurement(name, rate.latency, rate.speedup, None, None, 1e3 / rate.latency.mean_ms)

    if not (generation := result.generation):
        return {}
    rows, length = generation.measurements, generation.prompt_length
    return {
        f"a prompt of {length} tokens": [convert(row.name, row.prefill) for row in rows],
        "a decode step": [convert(row.name, row.decode) for row in rows],
    }


def _draw_latencies(axes: "Axes", rows: Sequence[Measurement], inputs: str) -> None:
    positions, latencies = range(len(rows)), [row.latency for row in rows]
    axes.barh(
        positions, [latency.median_ms for latency in latencies], 0.6, color=PALE, label="median"
    )
    lower, upper = (
        [x.lower_quartile_ms for x in latencies],
        [x.upper_quartile_ms for x in latencies],
    )
    axes.hlines(positions, lower, upper, DARK, linewidth=2, label="IQR")
    axes.plot([x.p90_ms for x in latencies], positions, "|", color=DARK, markersize=9, label="p90")
    axes.plot([x.p99_ms for x in latencies], positions, "x", color=DARK, markersize=5, label="p99")
    for position, row in enumerate(rows):
        text = f"{format_significant(row.latency.median_ms)} ms, {row.speedup:.2f}x"
        text += f", {format_significant(row.runs_per_second)} runs/s"
        text += f", {row.footprint.after_runs_mib:.0f} MiB" if row.footprint else ""
        _annotate_bar(axes, text, row.latency.p99_ms, position)
    max_ms = max(latency.p99_ms for latency in latencies)
    _label_axes(axes, [row.name for row in rows], f"Latency on {inputs}", max_ms)


def _draw_nodes(axes: "Axes", row: Measurement, max_ms: float) -> None:
    nodes = row.nodes[:MAX_SHOWN_NODES]
    positions = range(len(nodes))
    axes.barh(positions, [node.ms for node in nodes], 0.7, color=PALE, label="measured")
    axes.barh(
        positions, [node.roofline_ms or 0 for node in nodes], 0.3, color=BLUE, label="roofline"
    )
    for position, node in enumerate(nodes):
        if node.roofline_ms and node.ms:
            text = f"{node.roofline_ms / node.ms:.0%} of the {node.bound} limit"
            _annotate_bar(axes, text, max(node.ms, node.roofline_ms), position)
    names = [f"{node.count} x {node.name}" for node in nodes]
    _label_axes(axes, names, f"Slowest nodes of {row.name}", max_ms)


def _annotate_bar(axes: "Axes", text: str, x: float, y: float) -> None:
    axes.annotate(text, (x, y), (8, 0), textcoords="offset points", va="center")


def _label_axes(axes: "Axes", names: list[str], title: str, max_ms: float) -> None:
    def wrap_label(text: str) -> str:
        return textwrap.fill(escape_controls(text), 56, max_lines=2)

    axes.set_yticks(range(len(names)), list(map(wrap_label, names)), fontsize=8)
    axes.set(title=escape_controls(title), xlabel="ms", ylim=(len(names) - 0.4, -0.6))
    axes.set_xlim(0, 1.55 * max_ms or None)
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0), ncols=4, borderaxespad=1.8, fontsize=8)
