"""Runs sessions with other launch plans than the cache's, without changing the cache."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxopt.custom_ops.cuda.planning.kernel_cache import write_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import LaunchPlan
from onnxopt.custom_ops.support.library_loader import get_library_path


@contextmanager
def copy_library() -> Iterator[Path]:
    """A temporary copy of the op library, which reads the plans beside it before the cache's."""
    with tempfile.TemporaryDirectory(prefix="onnxopt-plans-") as directory:
        yield Path(shutil.copy(get_library_path(), directory))


@contextmanager
def override_plans(library: Path, plans: Iterable[tuple[LaunchPlan, Path]]) -> Iterator[None]:
    """Sessions opened with `library` inside the block use these plans, each with its fatbin."""
    with ExitStack() as cleanup:
        for plan, fatbin in plans:
            cleanup.callback(write_plan(plan, fatbin, library.with_name("kernels")).unlink)
        yield
