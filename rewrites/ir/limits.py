"""Limits on graph size. Past them, an early error is better than running out of memory."""

from collections import Counter
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import onnx

from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.custom_ops.support.errors import OnnxoptError

from . import protos

MAX_NODES = 500_000
MAX_NESTING_DEPTH = 24  # protobuf itself reads no more than about 30 levels

FunctionKey = tuple[str, str, str]


def make_nesting_error() -> OnnxoptError:
    return OnnxoptError(
        f"The model nests subgraphs or functions more than {MAX_NESTING_DEPTH} deep.\n"
        "Flatten its control flow, or optimize its parts one by one."
    )


def require_within_limits(model: onnx.ModelProto) -> None:
    """A function counts once for each call, since onnxruntime inlines it."""
    require_node_count(len(model.graph.node))
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain != DOMAIN}
    function_op_counts = {key: _count_ops(function.node) for key, function in functions.items()}
    calls = {
        key: [k for k, _ in body if k in functions] for key, body in function_op_counts.items()
    }
    sizes: dict[FunctionKey, tuple[int, int]] = {}  # nodes, and levels below the call

    def get_size(op_counts: Counter[tuple[FunctionKey, int]]) -> tuple[int, int]:
        nodes = depth = 0
        for (key, level), count in op_counts.items():
            inner_nodes, inner_depth = sizes.get(key, (1, 0))
            nodes, depth = nodes + count * inner_nodes, max(depth, level + inner_depth)
        return nodes, depth

    try:
        for key in TopologicalSorter(calls).static_order():
            nodes, depth = get_size(function_op_counts[key])
            sizes[key] = min(max(nodes, 1), MAX_NODES + 1), depth + 1
    except CycleError as error:
        raise OnnxoptError("A function of the model calls itself. Export it again.") from error
    nodes, depth = get_size(_count_ops(model.graph.node))
    require_node_count(nodes)
    if depth > MAX_NESTING_DEPTH:
        raise make_nesting_error()


def _count_ops(nodes: Iterable[onnx.NodeProto]) -> Counter[tuple[FunctionKey, int]]:
    """How often each op occurs at each level of nesting."""
    op_counts: Counter[tuple[FunctionKey, int]] = Counter()
    pending = [(nodes, 0)]
    while pending:
        body, level = pending.pop()
        if level > MAX_NESTING_DEPTH:
            raise make_nesting_error()
        for node in body:
            op_counts[(node.domain, node.op_type, node.overload), level] += 1
            pending += [(graph.node, level + 1) for graph in protos.iter_direct_subgraphs(node)]
    return op_counts


def require_node_count(node_count: int) -> None:
    if node_count > MAX_NODES:
        raise OnnxoptError(
            f"The model has more than {MAX_NODES:,} nodes, with its functions inlined.\n"
            "Export its loops as Loop or Scan, or optimize its parts one by one."
        )
