"""Converts between a Region node and the nodes inside it. schema/region.py defines the format."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import onnx
from onnx import AttributeProto, helper

from .nodes import is_fused, make_malformed_error, read_spec
from .schema import (
    DOMAIN,
    OPS,
    PACKED_ATTRIBUTE,
    REGION_HOST_INPUT_COUNT,
    REGION_OP_TYPE,
    ElementType,
    Op,
    RowMap,
)

_PACKED_FIELD = f"{PACKED_ATTRIBUTE}:int=1"


def _parse_floats(text: str) -> list[float]:
    return list(map(float, text.split(",")))


_ATTRIBUTE_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "floats": _parse_floats,
    "string": unquote,
}


@dataclass(frozen=True)
class RegionBody:
    """A value's number is its index among the region's inputs, followed by all nodes' outputs."""

    nodes: tuple[onnx.NodeProto, ...]  # with their stored output names, and "" for each input
    input_numbers: tuple[tuple[int, ...], ...]  # of each node
    output_numbers: tuple[int, ...]

    def bind_names(
        self, inputs: Sequence[str], outputs: Sequence[str], rename: Callable[[str], str] = str
    ) -> list[onnx.NodeProto]:
        """The nodes, on these inputs and outputs. `rename` maps each other value's stored name.

        The nodes that only pack rows are left out, since they change no result.
        """
        names, nodes = list(inputs), []
        output_names = dict(zip(self.output_numbers, outputs, strict=True))
        for stored, numbers in zip(self.nodes, self.input_numbers, strict=True):
            if _is_internal(stored):
                names.append(names[numbers[0]])
                continue
            nodes.append(node := onnx.NodeProto())
            node.CopyFrom(stored)
            node.input[:] = [names[number] for number in numbers]
            node.output[:] = [
                output_names.get(number) or rename(name)
                for number, name in enumerate(stored.output, len(names))
            ]
            names += node.output
        return nodes


def _is_internal(node: onnx.NodeProto) -> bool:
    return node.op_type in OPS and OPS[node.op_type].IS_INTERNAL


def is_region(node: onnx.NodeProto) -> bool:
    return is_fused(node) and node.op_type == REGION_OP_TYPE


def list_inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Copies of a region's nodes. Any other node is its own only inner node."""
    return read_body(node).bind_names(node.input, node.output) if is_region(node) else [node]


def get_packing_mask(region: onnx.NodeProto) -> str | None:
    """The input by which a region packs its rows, if it does."""
    body = read_body(region)
    for node, numbers in zip(body.nodes, body.input_numbers, strict=True):
        if node.op_type == RowMap.__name__ and numbers[0] < len(region.input):
            return region.input[numbers[0]]
    return None


def get_onnx_types(node: onnx.NodeProto) -> dict[str, int]:
    """The element type of each input and output of a fused node or a region."""
    types: dict[str, int] = {}
    for inner in list_inner_nodes(node):
        spec = read_spec(inner)
        types |= {n: t.onnx_type for n, t in zip(inner.input, spec.input_types, strict=True)}
        types |= dict.fromkeys(inner.output, spec.output_type.onnx_type)
    return types


def split_inputs(node: onnx.NodeProto, spec: Op) -> tuple[list[str], list[str]]:
    """The node's inputs that stay on the host on CUDA, and the others."""
    host_count = 0 if spec.IS_INTERNAL else 1 + spec.HAS_HOST_INPUT
    return node.input[:host_count], node.input[host_count:]


def make_region(
    name: str, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], packed: Collection[str] = ()
) -> onnx.NodeProto:
    """The nodes must be in execution order, and fit the host inputs.

    `packed` has the first output of each node that runs on packed rows.
    """
    produced = [output for node in nodes for output in node.output]
    float16_type_input, host_inputs, device_inputs = "", dict[str, None](), dict[str, None]()
    for node in nodes:
        spec = read_spec(node)
        on_host, on_device = split_inputs(node, spec)
        host_inputs |= dict.fromkeys(on_host)
        device_inputs |= dict.fromkeys(on_device)
        if spec.output_type is ElementType.F16:
            float16_type_input = node.input[spec.TYPE_INPUT]
    inputs = [float16_type_input, *(name for name in host_inputs if name != float16_type_input)]
    inputs += [""] * (REGION_HOST_INPUT_COUNT - len(inputs))
    produced_names = set(produced)
    inputs += (name for name in device_inputs if name not in produced_names)
    numbers = {name: number for number, name in enumerate((*inputs, *produced))}

    def format_numbers(names: Iterable[str]) -> str:
        return ",".join(str(numbers[name]) for name in names)

    lines = (
        " ".join(
            (node.op_type, quote(node.name), format_numbers(node.input))
            + (",".join(map(quote, node.output)), *map(_format_attribute, node.attribute))
            + (_PACKED_FIELD,) * (node.output[0] in packed)
        )
        for node in nodes
    )
    region = helper.make_node(REGION_OP_TYPE, inputs, outputs, name, domain=DOMAIN)
    attributes = {"body": "\n".join(lines), "outputs": format_numbers(outputs)}
    region.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return region


def _format_attribute(attribute: AttributeProto) -> str:
    type_name, text = {
        AttributeProto.INT: ("int", str(attribute.i)),
        AttributeProto.FLOAT: ("float", repr(attribute.f)),
        AttributeProto.FLOATS: ("floats", ",".join(map(repr, attribute.floats))),
        AttributeProto.STRING: ("string", quote(attribute.s, safe=",")),
    }[attribute.type]
    return f"{attribute.name}:{type_name}={text}"


def read_body(region: onnx.NodeProto) -> RegionBody:
    """Validates the data flow. `read_spec` validates each node."""
    try:
        attributes = {item.name: item.s.decode() for item in region.attribute}
        if unknown := sorted(attributes.keys() - {"body", "outputs"}):
            raise ValueError(f"unknown attribute {unknown[0]!r}")
        nodes, input_numbers, value_count = [], [], len(region.input)
        for line in attributes["body"].split("\n"):
            op_type, name, inputs, outputs, *fields = line.split(" ")
            input_numbers.append(_parse_value_numbers(inputs, range(value_count)))
            output_names = list(map(unquote, outputs.split(",")))
            input_names = [""] * len(input_numbers[-1])
            node = helper.make_node(op_type, input_names, output_names, unquote(name), None, DOMAIN)
            node.attribute.extend(_parse_attribute(f) for f in fields if f != _PACKED_FIELD)
            if _is_internal(node):
                read_spec(node)
            nodes.append(node)
            value_count += len(output_names)
        numbers = _parse_value_numbers(attributes["outputs"], range(len(region.input), value_count))
        if not len(numbers) == len(set(numbers)) == len(region.output):
            raise ValueError(f"outputs={numbers} does not give {len(region.output)} values")
        return RegionBody(tuple(nodes), tuple(input_numbers), numbers)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise make_malformed_error(region, error) from error


def _parse_value_numbers(text: str, allowed: range) -> tuple[int, ...]:
    numbers = tuple(map(int, text.split(",")))
    if invalid := [number for number in numbers if number not in allowed]:
        raise ValueError(f"value {invalid[0]} is not in [{allowed.start}, {allowed.stop})")
    return numbers


def _parse_attribute(field: str) -> AttributeProto:
    key, text = field.split("=")
    name, type_name = key.split(":")
    return helper.make_attribute(name, _ATTRIBUTE_PARSERS[type_name](text))
