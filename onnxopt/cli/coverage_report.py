"""Renders how much of a model is fused."""

from rich.console import Group, RenderableType

from onnxopt.cli.formatting import escape_text, make_table
from onnxopt.profiling.coverage import Coverage

MAX_LISTED_OPS = 5
MIN_LISTED_SHARE = 0.001


def render_coverage(coverage: Coverage | None) -> RenderableType:
    if coverage is None:
        return escape_text("Give --shape to see the share of the work that is fused.")
    shares = f"{coverage.fused_traffic_share:.1%} of the memory traffic"
    if coverage.fused_flop_share is not None:
        shares = f"{coverage.fused_flop_share:.1%} of the FLOPs and {shares}"
    parts: list[RenderableType] = [
        escape_text(f"Fused: {shares}.", "bold"),
        escape_text(f"Counted for: {coverage.inputs}"),
    ]
    if count := coverage.uncounted_nodes:
        parts.append(escape_text(f"That leaves out nodes whose shapes are unknown: {count}."))
    table = make_table("Heaviest standard ops", "Nodes", "FLOPs", "Traffic")
    for op in coverage.standard_ops[:MAX_LISTED_OPS]:
        if max(op.flop_share, op.traffic_share) >= MIN_LISTED_SHARE:
            cells = str(op.node_count), f"{op.flop_share:.1%}", f"{op.traffic_share:.1%}"
            table.add_row(escape_text(op.op), *cells)
    if table.row_count:
        parts += ["", table]
    return Group(*parts)
