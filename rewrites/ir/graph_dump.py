"""Writes the graph as text after each pass that changes it, if ONNXOPT_DUMP_DIR is set."""

import itertools
import os
import reprlib
from pathlib import Path

from .graph import Graph, Node

DUMP_DIRECTORY_VARIABLE = "ONNXOPT_DUMP_DIR"

_dump_indices = itertools.count()  # shared by subgraphs and by a process's later rewrites
_attribute_repr = reprlib.Repr()
_attribute_repr.maxstring = _attribute_repr.maxother = 120


def dump_graph(graph: Graph, pass_name: str) -> None:
    if not (directory := os.environ.get(DUMP_DIRECTORY_VARIABLE)):
        return
    path = Path(directory, f"{next(_dump_indices):03}-{pass_name}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(_format_node, graph.sort_nodes())), encoding="utf-8")


def _format_node(node: Node) -> str:
    """One line per node, so that `diff` shows what a pass did."""
    outputs = ", ".join(repr(tensor.name) for tensor in node.outputs)
    arguments = [
        *(repr(tensor.name) for tensor in node.inputs),
        *(f"{name}={_attribute_repr.repr(value)}" for name, value in node.attrs.items()),
    ]
    op_type = f"{node.domain}.{node.op}" if node.domain else node.op
    return f"{outputs} = {op_type}({', '.join(arguments)})\n"
