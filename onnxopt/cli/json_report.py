"""Writes a result for `--json`."""

import json
import math
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any


def write_json(result: object, path: Path) -> None:
    path.write_text(
        json.dumps(_to_json_value(result), indent=2, allow_nan=False) + "\n", encoding="utf-8"
    )


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value):
        names = (field.name for field in fields(value) if not field.name.startswith("_"))
        return {name: _to_json_value(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return str(value) if isinstance(value, Path) else value
