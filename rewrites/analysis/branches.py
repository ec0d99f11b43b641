"""An If with a known condition, whose selected branch only passes on outer values."""

import onnx

from ..ir import protos
from ..ir.graph import Node, TensorInfo


def list_forwarded_names(node: Node, condition: TensorInfo) -> list[str] | None:
    """The outer value that each output of the If equals, or None if it is not such an If."""
    value = condition.value
    if value is None or value.size != 1 or not value.item().is_Integer:
        return None
    branch = node.attrs.get("then_branch" if value.item() else "else_branch")
    if not isinstance(branch, onnx.GraphProto) or branch.initializer:
        return None
    sources: dict[str, str] = {}
    for inner in branch.node:
        if inner.op_type != "Identity" or not protos.is_standard(inner):
            return None
        sources[inner.output[0]] = sources.get(inner.input[0], inner.input[0])
    names = [sources.get(output.name, output.name) for output in branch.output]
    return names if len(names) == len(node.outputs) else None
