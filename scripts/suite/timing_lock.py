"""Lets several processes load their models at the same time, and then time them one at a time."""

import fcntl
import time
from pathlib import Path

LOADING_TIMEOUT_SECONDS = 30


class TimingLock:
    """A process counts as loading from creation until `acquire_exclusive`."""

    def __init__(self, path: Path) -> None:
        self._timing_file = path.open("a")
        self._loading_file = path.with_name(f"{path.name}.loading").open("a")
        fcntl.flock(self._loading_file, fcntl.LOCK_SH)

    def acquire_exclusive(self, timeout: float = LOADING_TIMEOUT_SECONDS) -> bool:
        """Holds the lock until the process exits. Returns whether all loading had ended.

        The timeout keeps one hung process from costing every other its results.
        """
        fcntl.flock(self._loading_file, fcntl.LOCK_UN)
        deadline = time.monotonic() + timeout
        while not (is_quiet := self._has_loading_ended()) and time.monotonic() < deadline:
            time.sleep(0.05)
        fcntl.flock(self._timing_file, fcntl.LOCK_EX)
        return is_quiet

    def _has_loading_ended(self) -> bool:
        try:
            fcntl.flock(self._loading_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._loading_file, fcntl.LOCK_UN)
        return True
