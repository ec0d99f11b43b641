"""Renders the results of tuning."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from onnxopt.cli.formatting import escape_text, format_significant, make_table
from onnxopt.custom_ops.cuda.planning.tuned_choices import PREFETCH_OFF, PREFETCH_ON
from onnxopt.tuning.decisions import FUSED, UNFUSED
from onnxopt.tuning.harness import OUT_OF_TIME, Trial, Tuning
from onnxopt.tuning.tuner import TuneResult

_BASELINE_TITLES = {"kernel": "modelled", "prefetch": "no prefetch", "fusion": "unfused"}
# Trials with two choices show the same ratio whichever wins.
_COMPARED_CHOICES = {"prefetch": (PREFETCH_ON, PREFETCH_OFF), "fusion": (FUSED, UNFUSED)}


def render_tune(result: TuneResult) -> RenderableType:
    parts: list[RenderableType] = [escape_text(result.device, "bold")]
    for tuning in result.tunings:
        parts += ["", escape_text(tuning.inputs)]
        for kind, baseline in _BASELINE_TITLES.items():
            if trials := [trial for trial in tuning.trials if trial.kind == kind]:
                parts += _render_trials(trials, baseline)
    trials = [trial for tuning in result.tunings for trial in tuning.trials]
    if not trials:
        return Group(*parts, "Nothing fuses; `onnxopt explain` says why.")
    parts += ["", escape_text(f"Records are in {result.folder}.")]
    if any(trial.choice == UNFUSED for trial in trials):
        parts.append("Run `onnxopt optimize` on the original model to revert the slower fusions.")
    return Group(*parts)


def _render_trials(trials: list[Trial], baseline: str) -> list[RenderableType]:
    table = make_table(
        "Node", "Size", "Choice", "Count", "µs", f"Over {baseline}", first_numeric_column=3
    )
    notes = []
    for trial in trials:
        times = trial.microseconds or {}
        compared = _COMPARED_CHOICES.get(trial.kind, (trial.choice or "", trial.default))
        choice_time, baseline_time = map(times.get, compared)
        table.add_row(
            trial.name,
            trial.size,
            trial.choice or "",
            str(trial.count),
            format_significant(choice_time) if choice_time else "",
            f"{baseline_time / choice_time:.2f}x" if choice_time and baseline_time else "",
        )
        notes += [escape_text(f"{trial.name}: {trial.note}")] * bool(trial.note)
        notes += [escape_text(f"{trial.name}: rejected {text}", "red") for text in trial.wrong]
    return [table, *notes]


def render_tuning_summary(tunings: Sequence[Tuning]) -> RenderableType:
    trials = [trial for tuning in tunings for trial in tuning.trials]
    kernels = [trial for trial in trials if trial.kind == "kernel" and trial.choice]
    fusions = [trial for trial in trials if trial.kind == "fusion" and trial.choice]
    variant_count = sum(len(trial.microseconds or ()) for trial in kernels)
    changed_count = sum(trial.choice != trial.default for trial in kernels)
    loss_count = sum(trial.choice == UNFUSED for trial in fusions)
    lines = [
        Text(
            f"Kernels tuned: {len(kernels)} ({variant_count} variants timed, {changed_count} "
            f"changed). Fusions timed: {len(fusions)} ({loss_count} slower than unfused)."
        )
    ]
    if choices := [trial.choice for trial in trials if trial.kind == "prefetch"]:
        shape_counts = f"{choices.count(PREFETCH_ON)} of {len(choices)}"
        lines.append(Text(f"L2 prefetch: faster, and on, at {shape_counts} shapes."))
    if untimed_count := sum(trial.note == OUT_OF_TIME for trial in trials):
        lines.append(Text(f"Not timed within --tune-budget: {untimed_count}. Run again to resume."))
    if partial_count := sum(bool(trial.note) for trial in kernels):
        lines.append(Text(f"Timed only in part: {partial_count}. `onnxopt tune` times the rest."))
    for trial in trials:
        lines += [escape_text(f"{trial.name}: rejected {text}", "red") for text in trial.wrong]
    return Group(*lines)
