"""How commands show progress, results and failures."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops.support.errors import escape_controls
from onnxopt.progress import Progress

if TYPE_CHECKING:
    from rich.console import RenderableType

CHECK_FAILED, BAD_INPUT = 1, 2
LOG_INTERVAL_SECONDS = 10


def print_result(rendered: "RenderableType", result: object, json: Path | None) -> None:
    from rich.console import Console

    # In a log, wrapping would only split names.
    Console(highlight=False, width=None if sys.stdout.isatty() else 1000).print(rendered)
    if json:
        write_json(result, json)


@contextmanager
def show_progress() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), "{task.description}", progress.BarColumn()
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _make_progress_logger()
        return
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda name, done, total: bar.update(
            task, description=name, completed=done, total=total
        )


def _make_progress_logger() -> Progress:
    """For a log, which gets a line when a task first starts, and then at intervals."""
    start = time.monotonic()
    logged_times: dict[str, float] = {}  # by task

    def log_task(task: str, completed: int, total: int) -> None:
        seconds = time.monotonic() - start
        if task not in logged_times or seconds > logged_times[task] + LOG_INTERVAL_SECONDS:
            logged_times[task] = seconds
            print(
                f"[{seconds:5.1f} s] {escape_controls(task)}: {completed}/{total}", file=sys.stderr
            )

    return log_task


@contextmanager
def report_check_failure(target: Path, json: Path | None) -> Iterator[Progress]:
    """A progress bar for work that writes `target`. A failed check is reported, and exits."""
    from onnxopt import CheckFailed
    from onnxopt.cli import reports

    try:
        with show_progress() as progress:
            yield progress
    except CheckFailed as failure:
        print_result(reports.render_check(failure.result), {"check": failure.result}, json)
        notes = getattr(failure, "__notes__", ())
        exit_with_error(" ".join([*notes, f"{target} was not written."]), CHECK_FAILED)


def exit_with_error(message: str, status: int) -> NoReturn:
    print(f"onnxopt: {escape_controls(message)}", file=sys.stderr)
    sys.exit(status)
