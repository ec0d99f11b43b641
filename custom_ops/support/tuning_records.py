"""The tuning database: what `onnxopt tune` measured, as one JSON record per line.

docs/guide/tuning.md describes the format. A record can only name a choice that onnxopt offers.
"""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from ..schema import OPS, Op, get_attributes, parse_attributes
from .cache import (
    get_cache_root,
    get_variant_directory,
    hash_contents,
    write_atomically,
)
from .errors import OnnxoptError

# The format that introduced each kind. A record declares it, so that an earlier release skips
# only what it cannot read.
_KIND_FORMATS = {"kernel": 1, "fusion": 1, "prefetch": 2}
RECORD_FORMAT = max(_KIND_FORMATS.values())
DIRECTORY_VARIABLE = "ONNXOPT_TUNING_DIR"
SHIPPED_DIRECTORY = Path(__file__).parents[1] / "tuned"

RecordKind = Literal["kernel", "fusion", "prefetch"]
TuningState = Literal["tuned", "modelled", "stale"]

_SIGNATURE_SEPARATOR = " + "


@dataclass(frozen=True)
class TuningRecord:
    """A `kernel` record chooses among one node's variants; a `fusion` record, whether to fuse.

    A `prefetch` record says whether one node prefetches the next weight into L2.
    """

    kind: RecordKind
    device: str
    op: str  # each node's signature, which holds its types and fixed sizes
    context: str  # for a fusion, a digest of the original ops and the declared shapes
    threads: int  # 0 on a GPU
    sizes: tuple[int, int]  # the first and last of a bucket
    version: str  # of the kernels that were timed
    choice: str
    microseconds: Mapping[str, float]  # of each choice that was timed
    measured_at: str  # UTC, in ISO 8601
    measured_on: str
    nodes: tuple[Mapping[str, Any], ...]  # enough to recompute `op` and `version`

    def __post_init__(self) -> None:
        texts = (self.device, self.op, self.context, self.version, self.choice, self.measured_at)
        first, last = self.sizes
        if not (
            self.kind in _KIND_FORMATS
            and all(isinstance(text, str) for text in texts)
            and all(type(number) is int for number in (first, last, self.threads))
            and last >= 1
            and (first, last) == get_bucket(last)
            and self.choice in self.microseconds
            and all(0 < time < math.inf for time in self.microseconds.values())
        ):
            raise ValueError(f"a field of {self} is out of range")

    @property
    def subject(self) -> tuple[object, ...]:
        """What was measured. With the version, this is the record's key."""
        return self.kind, self.device, self.op, self.context, self.threads, self.sizes

    @property
    def signatures(self) -> list[str]:
        return self.op.split(_SIGNATURE_SEPARATOR)

    @property
    def specs(self) -> list[Op]:
        return [parse_attributes(OPS[node.pop("op_type")], node) for node in map(dict, self.nodes)]

    @property
    def json_line(self) -> str:
        return json.dumps({"format": _KIND_FORMATS[self.kind], **asdict(self)}, allow_nan=False)


def get_bucket(size: int) -> tuple[int, int]:
    """Buckets end at 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, as whole tiles do."""
    step = 1 << max(0, (size - 1).bit_length() - 2)
    last = -(-size // step) * step
    return last - step + 1, last


def deduplicate_specs(specs: Iterable[Op]) -> list[Op]:
    """One for each signature."""
    return list({spec.signature: spec for spec in specs}.values())


def join_signatures(specs: Iterable[Op]) -> str:
    return _SIGNATURE_SEPARATOR.join(spec.signature for spec in deduplicate_specs(specs))


def serialize_nodes(specs: Iterable[Op]) -> tuple[dict[str, Any], ...]:
    def serialize_value(value: object) -> object:
        if isinstance(value, list):
            return list(map(serialize_value, value))
        # No kernel depends on a real number, and JSON has no infinity.
        return 1.0 if isinstance(value, float) else value

    return tuple(
        {"op_type": type(spec).__name__}
        | {k: serialize_value(v) for k, v in get_attributes(spec).items()}
        for spec in deduplicate_specs(specs)
    )


def get_user_directory() -> Path:
    """Where new records go. Timings of a forced variant must not replace the user's records."""
    variant_directory = get_variant_directory()
    return variant_directory / "tuning" if variant_directory else _get_data_directory()


def find_records(kind: RecordKind, device: str) -> list[TuningRecord]:
    """One for each key: the user's before a shipped one, and of those the latest."""
    directories = [_get_data_directory(), get_user_directory()]
    try:
        _import_legacy_records()
    except OSError:  # the data directory is read-only, so read them where they are
        directories.append(_get_legacy_directory())
    user_records = [
        record for path in dict.fromkeys(directories) for record in read_directory(path)
    ]
    by_key = {
        (record.subject, record.version): record
        for record in (*read_directory(SHIPPED_DIRECTORY), *_sort_by_time(user_records))
        if (record.kind, record.device) == (kind, device)
    }
    return list(by_key.values())


def read_directory(directory: Path) -> list[TuningRecord]:
    """Oldest first, whichever files and lines they are in."""
    try:
        records = [
            r for path in directory.glob("*.jsonl") for r in _parse_records(path, path.read_bytes())
        ]
    except OSError as error:
        raise OnnxoptError(
            f"Cannot read the tuning records in {error.filename}: {error.strerror}.\n"
            f"Remove them, or set {DIRECTORY_VARIABLE} to another directory."
        ) from error
    return _sort_by_time(records)


def save_record(record: TuningRecord) -> Path:
    """Add the record to the user's file for its device, replacing any with the same subject."""
    path = (
        get_user_directory()
        / f"{re.sub('[^a-z0-9]+', '-', record.device.lower()).strip('-')}.jsonl"
    )

    def is_unaffected(line: bytes) -> bool:
        return all(old.subject != record.subject for old in _parse_records(path, line))

    with suppress(OSError):  # first, so that an import cannot restore what this record replaces
        _import_legacy_records()
    with lock_user_directory():
        content = path.read_bytes() if path.exists() else b""
        _parse_records(path, content)  # reports a malformed line by its number
        _write_lines(
            path, [*filter(is_unaffected, content.splitlines()), record.json_line.encode()]
        )
    return path


@contextmanager
def lock_user_directory() -> Iterator[None]:
    """Raises OnnxoptError if records cannot be written there."""
    directory = get_user_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            yield
    except OSError as error:
        raise OnnxoptError(
            f"Cannot write tuning records to {directory}: {error.strerror}.\n"
            f"Set {DIRECTORY_VARIABLE} to a writable directory."
        ) from error


def _get_data_directory() -> Path:
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return Path(directory).absolute()
    try:
        data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    except RuntimeError:  # a user with no home directory, as in some containers
        return _get_legacy_directory()
    return (data_home / "onnxopt" / "tuning").absolute()


def _get_legacy_directory() -> Path:
    return (get_cache_root() / "tuning").absolute()


def _import_legacy_records() -> None:
    """Merge the files that earlier releases kept in the cache into the data directory.

    The originals stay, since the cache may be read-only or shared with other users. A marker for
    each file's content keeps records that are deleted later from being imported again.
    """
    directory = _get_data_directory()
    if os.environ.get(DIRECTORY_VARIABLE) or directory == _get_legacy_directory():
        return
    for source in _get_legacy_directory().glob("*.jsonl"):
        content = source.read_bytes()
        marker = directory / ".imported" / hash_contents(content)
        if marker.exists():
            continue
        marker.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            if not marker.exists():
                target = directory / source.name
                existing = target.read_bytes() if target.exists() else b""
                _write_lines(target, [*existing.splitlines(), *content.splitlines()])
                marker.touch()


def _write_lines(path: Path, lines: Iterable[bytes]) -> None:
    write_atomically(path, b"".join(line + b"\n" for line in sorted(set(lines) - {b""})))


def _sort_by_time(records: Iterable[TuningRecord]) -> list[TuningRecord]:
    return sorted(records, key=lambda record: (record.measured_at, record.choice))


@lru_cache(maxsize=64)
def _parse_records(path: Path, content: bytes) -> tuple[TuningRecord, ...]:
    records = []
    for line_number, line in enumerate(content.splitlines(), start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if fields.pop("format") > RECORD_FORMAT:
                warnings.warn(f"{path} has records that need a newer onnxopt.", stacklevel=1)
                continue
            records.append(
                TuningRecord(**fields | {n: tuple(fields[n]) for n in ("sizes", "nodes")})
            )
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise OnnxoptError(
                f"Line {line_number} of {path} is not a tuning record.\n"
                "Delete the line, and run `onnxopt tune` again."
            ) from error
    return tuple(records)
