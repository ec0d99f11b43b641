"""How long steps report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the task name, the completed count and the total count


def ignore_progress(task: str, completed: int, total: int) -> None:
    """Report nothing."""
