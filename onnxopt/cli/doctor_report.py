"""Renders the findings of `doctor`."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from onnxopt.api.doctor import Finding, Status, is_healthy
from onnxopt.custom_ops.support.errors import escape_controls


def render_findings(findings: Sequence[Finding]) -> RenderableType:
    colors = {Status.OK: "green", Status.MISSING: "yellow", Status.PROBLEM: "bold red"}
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        detail = Text(escape_controls(finding.detail))
        if finding.cure:
            detail.append(f"\n{finding.cure}", style="bold")
        table.add_row(finding.subject, Text(finding.status, colors[finding.status]), detail)
    if not is_healthy(findings):
        summary = "Fix the problems above, then run onnxopt doctor again."
    elif any(finding.status is Status.MISSING for finding in findings):
        summary = "Ready for the CPU. Only CUDA needs what is missing."
    else:
        summary = "Ready for the CPU and CUDA."
    return Group(table, Text(f"\n{summary}"))
