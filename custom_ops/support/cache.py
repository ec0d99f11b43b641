"""The user's cache: compiled kernels, launch plans and emulator builds."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from .errors import OnnxoptError

VARIANT_VARIABLE = "ONNXOPT_CUDA_VARIANT"

_VALID_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


def get_cache_root() -> Path:
    """The op library derives the same directory from the same variables."""
    if configured := os.environ.get("ONNXOPT_CACHE_DIR"):
        return Path(configured).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxopt"


def get_variant_directory() -> Path | None:
    """Where plans and tuning records go while ONNXOPT_CUDA_VARIANT is set; otherwise None.

    Only a process that forces the same variant reads it. launcher/plan.cpp has the same rule.
    """
    if not (variant := os.environ.get(VARIANT_VARIABLE)):
        return None
    if not re.fullmatch("[a-z0-9_]{1,200}", variant):
        raise OnnxoptError(
            f"{VARIANT_VARIABLE}={variant!r} is not a kernel variant's name.\n"
            "Unset it, or name a variant such as mma_64x64."
        )
    return get_cache_root() / "forced-variants" / variant


def hash_contents(*parts: str | bytes) -> str:
    """A cache key that covers every input of a build."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


def get_or_build(category: str, name: str, build: Callable[[Path], object]) -> Path:
    """Return a cache entry. If it is missing or corrupt, `build` creates the file or directory.

    The entry is built at a temporary path and published by an atomic rename.
    """
    for part in category, name:
        if not _VALID_NAME.fullmatch(part):
            raise ValueError(f"{part!r} is not a valid cache entry name")
    entry = get_cache_root() / category / name
    if _is_valid(entry):
        return entry
    with ExitStack() as stack:
        with report_write_errors(entry.parent):
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_name(f".{name}.lock")))
            if _is_valid(entry):
                return entry
            temp_directory = tempfile.TemporaryDirectory(dir=entry.parent, prefix=".building-")
            staged = Path(stack.enter_context(temp_directory)) / name
        build(staged)
        with report_write_errors(entry.parent):
            if os.path.lexists(entry):
                entry.rename(staged.with_name(".corrupt"))
            _get_checksum_path(entry).write_bytes(_compute_checksum(staged))
            staged.rename(entry)
    return entry


@contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    """Converts an OSError from a write to a cache directory into an OnnxoptError."""
    try:
        yield
    except OSError as error:
        raise OnnxoptError(
            f"Cannot write to {directory}: {error.strerror}.\n"
            "Set ONNXOPT_CACHE_DIR to a writable directory."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one. A file that is up to date is not written to."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as temp_directory:
        staged = Path(temp_directory) / "draft"
        staged.write_bytes(content)
        staged.replace(path)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_valid(entry: Path) -> bool:
    try:
        return entry.exists() and _get_checksum_path(entry).read_bytes() == _compute_checksum(entry)
    except OSError:
        return False


def _get_checksum_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.seal")


def _compute_checksum(entry: Path) -> bytes:
    files = filter(Path.is_file, sorted([entry, *entry.rglob("*")]))
    return hash_contents(*(f"{hash_file(f)} {f.relative_to(entry)}" for f in files)).encode()
