"""Renders the results of `check`, `optimize` and `explain`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from onnxopt.api.explain import Explanation, FusedNode
from onnxopt.api.latency import LatencyResult
from onnxopt.api.optimize import OptimizeResult
from onnxopt.checking.comparison import Difference
from onnxopt.checking.result import CheckResult, OutputResult, describe_sample_counts
from onnxopt.cli.coverage_report import render_coverage
from onnxopt.cli.formatting import escape_text, format_significant, make_table
from onnxopt.cli.tune_report import render_tuning_summary
from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.io.models import list_data_files
from onnxopt.precision.result import PrecisionResult

MIN_GROUPED_OUTPUTS = 4


def render_check(result: CheckResult) -> RenderableType:
    table = make_table(
        "Output", "Run", "Relative L2", "Max error", "Worst slice", first_numeric_column=2
    )
    for name, output in _group_outputs(result.outputs):
        difference = output.difference
        table.add_row(
            escape_text(name),
            result.ran_on if output.with_library else "CPU, without the library",
            *(
                ("mismatch", "", "")
                if difference.mismatch
                else (
                    f"{difference.relative_l2:.1e}",
                    f"{difference.largest:.1e}",
                    _format_slice(difference),
                )
            ),
            style="" if output.passed else "red",
        )
    skipped = [
        escape_text(f"The reference rejected a generated input, which was skipped: {sample}")
        for sample in result.skipped_samples
    ]
    summary = escape_text(str(result), "green" if result.passed else "red")
    return Group(table, "", *skipped, summary)


def _group_outputs(outputs: Sequence[OutputResult]) -> Iterator[tuple[str, OutputResult]]:
    """Many passed outputs whose names differ only from a number on, as a cache's do, share the row
    of the worst."""
    groups: dict[tuple[str, bool], list[OutputResult]] = defaultdict(list)
    for output in outputs:
        pattern = re.sub(r"\d.*", "*", output.name) if output.passed else output.name
        groups[pattern, output.with_library].append(output)
    for (pattern, _), group in groups.items():
        if len(group) < MIN_GROUPED_OUTPUTS:
            yield from ((output.name, output) for output in group)
        else:
            worst = max(group, key=lambda output: output.difference.relative_l2)
            yield f"{pattern} (worst of {len(group)})", worst


def _format_slice(difference: Difference) -> Text:
    if difference.worst_slice is None:
        return Text()
    return Text(f"{difference.worst_slice} {difference.slice_error:.1e}")


def render_optimize(result: OptimizeResult, target: Path) -> RenderableType:
    before, after = result.ops_before, result.ops_after
    table = make_table("Op", "Before", "After")
    for op in sorted(before | after, key=lambda op: after.get(op, 0) - before.get(op, 0)):
        if before.get(op) != after.get(op):
            table.add_row(escape_text(op), str(before.get(op, 0)), str(after.get(op, 0)))
    table.add_row("All nodes", str(sum(before.values())), str(sum(after.values())), style="bold")
    hint = _describe_regions(result.explanation)
    if not result.explanation.fused:
        hint = ["Nothing fused; `onnxopt explain` says why."]
    if any(op.startswith(f"{DOMAIN}.") for op in before) and not result.precision:
        hint += ["The model was optimized already. To start over, `onnxopt unfuse` it first."]
    formats = [render_precision(result.precision), ""] if result.precision else []
    written = " and ".join([str(target), *(file.name for file in list_data_files(target))])
    parts = [
        render_coverage(result.explanation.coverage),
        "",
        table,
        "",
        *formats,
        render_check(result.check),
        *map(escape_text, hint),
        escape_text(f"Wrote {written}."),
    ]
    if result.tunings:
        parts += ["", render_tuning_summary(result.tunings)]
    if result.latency:
        parts += ["", render_latency(result.latency)]
    return Group(*parts)


def render_optimize_directory(results: dict[str, OptimizeResult], target: Path) -> RenderableType:
    parts: list[RenderableType] = []
    for name, result in results.items():
        parts += [escape_text(name, "bold"), render_optimize(result, target / name), ""]
    return Group(*parts, escape_text(f"Copied the other files to {target}."))


def render_latency(result: LatencyResult) -> RenderableType:
    notes = list(map(escape_text, result.notes))
    if not result.comparisons:
        return Group(*notes)
    table = make_table("Input", "Before (default onnxruntime), ms", "After, ms", "Speedup")
    for row in result.comparisons:
        times = (format_significant(ms) if ms else "" for ms in (row.before_ms, row.after_ms))
        table.add_row(escape_text(row.inputs), *times, f"{row.speedup:.2f}x" if row.speedup else "")
    if result.is_slower:
        warning = (
            f"WARNING: the optimized model is SLOWER than default onnxruntime on {result.device}.\n"
            "Keep the input model, or run `onnxopt tune` at these shapes and optimize again."
        )
        notes += [Text(""), *(escape_text(line, "bold red") for line in warning.splitlines())]
    return Group(escape_text(f"Median latency of session.run on {result.device}:"), table, *notes)


def render_precision(result: PrecisionResult) -> RenderableType:
    table = make_table("Node", "Op", "Format", "Reason", "Error alone", first_numeric_column=4)
    for node in result.nodes:
        error = "" if node.error is None else f"{node.error:.1e}"
        table.add_row(
            escape_text(node.name), node.op, node.precision, escape_text(node.reason), error
        )
    counts = Counter(node.precision for node in result.nodes).most_common()
    agreements = result.top1_agreement.items()
    lines = [
        f"Formats: {', '.join(f'{n} in {name}' for name, n in counts) or 'no fused GEMM'}.",
        _format_precision_errors(result),
        *(f"Top-1 agreement of {name!r}: {fraction:.1%}." for name, fraction in agreements),
    ]
    return Group(table, "", *map(escape_text, lines))


def _format_precision_errors(result: PrecisionResult) -> str:
    if not result.confirming_samples:
        samples = describe_sample_counts(result.searched_samples, result.generated_samples)
        return f"Error {result.searched_error:.1e} on {samples}."
    others = describe_sample_counts(result.confirming_samples, result.generated_samples)
    return (
        f"Error {result.searched_error:.1e} on the {result.searched_samples} given inputs that "
        f"chose them, and {result.confirming_error:.1e} on {others}."
    )


def render_explanation(explanation: Explanation, shows_kernels: bool) -> RenderableType:
    groups: dict[tuple[str, ...], list[FusedNode]] = defaultdict(list)
    for node in explanation.fused:
        groups[f"{node.op} {node.summary}", node.tuning, *node.kernels].append(node)

    lines = [Text(f"{len(explanation.fused)} fused nodes, for {explanation.target}", "bold")]
    lines += map(escape_text, _describe_regions(explanation))
    for (title, tuning, *kernels), nodes in groups.items():
        lines.append(Text(f"\n{title}", "cyan"))
        lines += [Text(f"  kernel: {kernel}") for kernel in kernels if shows_kernels]
        advice = ": run `onnxopt tune` again" * (tuning == "stale")
        lines.append(Text(f"  {tuning}{advice}", "yellow" if advice else ""))
        for node in nodes:
            origin = f"  ({_format_ops(node.replaces)})" if node.replaces else ""
            lines.append(escape_text(f"  {node.name}{origin}"))
    lines.append(Text(f"\n{len(explanation.near_misses)} near misses", "bold"))
    lines += [escape_text(f"  {m.node} [{m.rule}]: {m.reason}") for m in explanation.near_misses]
    missed = {miss.node for miss in explanation.near_misses}
    unfused = explanation.coverage.unfused if explanation.coverage else ()
    if others := [node for node in unfused if node.name not in missed]:
        lines.append(
            Text(f"\n{len(others)} other GEMMs, convolutions, softmaxes and norms", "bold")
        )
        lines += [escape_text(f"  {node.name} [{node.op}]: {node.reason}") for node in others]
    return Group(render_coverage(explanation.coverage), "", *lines)


def _describe_regions(explanation: Explanation) -> list[str]:
    lines = []
    if names := ", ".join(map(repr, explanation.zeroed_outputs)):
        lines.append(f"The padded positions of {names} are zeros.")
    if not (count := len(explanation.regions)):
        return lines
    node_count = sum(len(region.nodes) for region in explanation.regions)
    lines.append(f"{node_count} fused nodes run in {count} region{'s' * (count > 1)}.")
    masks = dict.fromkeys(r.packing_mask for r in explanation.regions if r.packing_mask)
    lines += (f"Rows are packed: tokens that {mask!r} pads are skipped." for mask in masks)
    blockers = [r.packing_blocker for r in explanation.regions if r.packing_blocker]
    lines += (f"Padded tokens are computed, because {blocker}." for blocker in blockers[-1:])
    suggestion = "To skip them, optimize the original model with --padded-outputs zero."
    return lines + [suggestion] * explanation.suggests_zero_outputs


def _format_ops(ops: tuple[str, ...]) -> str:
    """In order, or counted if they are many, as in an unrolled LSTM."""
    counted = (f"{count} {op}" for op, count in Counter(ops).items())
    return " + ".join(counted if len(ops) > 12 else ops)
