"""Adds token packing to the nodes of a region. schema/packing.py describes it."""

from collections.abc import Sequence

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import DOMAIN, ElementType, Op, PackRows, get_attributes

from ..ir import protos
from .liveness import Packing, is_packing_sink

PACKING_STEP = "packing"  # can be skipped as a rule can


def insert_packing(
    nodes: Sequence[onnx.NodeProto],
    packing: Packing,
    used_names: set[str],
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes with a RowMap and with a PackRows wherever an ordinary tensor meets a packed node.

    Also returns the first output of each of the given nodes that runs packed.
    """

    def make_node(spec: Op, source: str, suffix: str) -> onnx.NodeProto:
        name = protos.make_unique_name(f"{source}_{suffix}", used_names)
        attributes = get_attributes(spec)
        return helper.make_node(
            type(spec).__name__, [source], [name], name, None, DOMAIN, **attributes
        )

    result = [make_node(packing.row_map, packing.mask, "row_map")]
    if packing.pool_index:
        result[0].input.append(packing.pool_index)
    packed_names: dict[str, str] = {}
    for index, node in enumerate(map(protos.copy, nodes)):
        spec = read_spec(node)
        for position in packing.token_inputs.get(index, ()):
            if (name := node.input[position]) not in packed_names:
                pack = PackRows(ElementType(spec.input_types[position]))
                result.append(make_node(pack, name, "packed"))
                packed_names[name] = result[-1].output[0]
            node.input[position] = packed_names[name]
        if index in packing.token_inputs and not is_packing_sink(spec):
            packed_names.update(zip(node.output, node.output, strict=True))
        result.append(node)
    return result, {nodes[index].output[0] for index in packing.token_inputs}
