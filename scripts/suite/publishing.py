"""Puts the suite's results in the docs: the tables of benchmarks.md, and the README's chart."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxopt.cli.bench_plot import DARK, STYLE
from onnxopt.custom_ops.support.errors import OnnxoptError
from suite.backends import CPU_PRECISIONS, OPENVINO, OURS, BackendConfig
from suite.cases import MODEL_CASES
from suite.report import Results, compute_speedups, format_sections

PAGE, CHART = "benchmarks.md", "speedups.svg"

_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
_SERIES = {
    f"{OPENVINO} f32": ("OpenVINO, float32", "#c4c4c4"),
    f"{OPENVINO} bf16": ("OpenVINO, bfloat16", "#8c8c8c"),
    OURS: ("onnxopt, float32", "#9cc3e6"),
    **{
        BackendConfig(OURS, precision).name: (f"onnxopt, tolerance {precision.label}", color)
        for precision, color in zip(CPU_PRECISIONS, ("#3f86c6", "#123f6b"), strict=True)
    },
}


def publish_suite(suite: Results, docs: Path) -> None:
    if suite["hardware"] is None or suite["ran_on"] != "the CPU":
        raise OnnxoptError("The docs' tables take timings from a CPU. Run with --device cpu.")
    sections = format_sections(suite)
    if "models" in sections:
        draw_chart(suite, docs / CHART)
    replace_sections(docs / PAGE, sections)


def replace_sections(page: Path, new_sections: Mapping[str, str]) -> None:
    """Each section replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, section in new_sections.items():
        if not (match := re.search(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", text)):
            raise OnnxoptError(f"{page} has no <!-- {name} --> mark. Put it back.")
        text = f"{text[: match.start(1)]}\n{section}\n\n{text[match.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def draw_chart(suite: Results, path: Path) -> None:
    """The cases that run at every precision."""
    import matplotlib
    from matplotlib.figure import Figure

    names = {case.name for case in MODEL_CASES if case.has_lower_precisions}
    rows = compute_speedups(
        [case for case in suite["cases"] if case["name"] in names and case["timings"]]
    )
    if not rows:
        raise OnnxoptError("These results have no model to chart. Run the suite's models.")
    series = [name for name in _SERIES if any(name in ratios for ratios in rows.values())]
    width = 0.86 / len(series)
    # Text stays text, and the file is the same for the same results.
    style: Any = STYLE | {"svg.fonttype": "none", "svg.hashsalt": "onnxopt"}
    with matplotlib.rc_context(style):
        figure = Figure((11, 3.9), layout="constrained")
        axes = figure.subplots()
        for index, name in enumerate(series):
            shift = (index - (len(series) - 1) / 2) * width
            heights = {
                position + shift: r[name] for position, r in enumerate(rows.values()) if name in r
            }
            label, color = _SERIES[name]
            bars = axes.bar(list(heights), list(heights.values()), width, color=color, label=label)
            axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2, bbox=_LABEL_BOX)
        axes.axhline(1, color=DARK, linewidth=0.8, linestyle="--", label="onnxruntime", zorder=0)
        axes.set_xticks(range(len(rows)), [title.replace(", ", "\n") for title in rows])
        axes.set_xlim(-0.55, len(rows) - 0.45)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.tick_params(axis="x", length=0)
        axes.set_title(f"Speedup over default onnxruntime: {suite['hardware']['name']}")
        figure.legend(loc="outside lower center", ncols=len(series) + 1)
        figure.savefig(path, metadata={"Date": None})
