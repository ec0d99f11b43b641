"""What all reports share. Names from a model are never markup."""

import math
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from onnxopt.custom_ops.support.errors import escape_controls


def escape_text(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style)


def format_significant(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def make_table(*headers: str, first_numeric_column: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        justify: Any = "right" if index >= first_numeric_column else "left"
        table.add_column(header, justify=justify, overflow="fold")
    return table
