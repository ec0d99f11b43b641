"""Protobuf's wire format, as far as needed to leave weights on disk.

The protobuf library reads and writes whole messages only, which takes three times their size.
"""

import mmap
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto

from onnxopt.io.external_data import MODEL_FILE_LOCATION
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.limits import require_node_count
from onnxopt.rewrites.ir.weight_store import (
    MIN_STORED_BYTES,
    FileRegion,
    get_stored_region,
    is_external,
    set_external_location,
)

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
MAX_MESSAGE_DEPTH = 100  # protobuf's own limit
# The fields that lead from a model to its weights, by the name of their message.
WEIGHT_PATH_FIELDS = {
    "ModelProto": ("graph",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g", "graphs"),
}

Segment = bytes | FileRegion


def parse_without_weights(data: mmap.mmap) -> onnx.ModelProto:
    """Parse a model, but turn large tensors into external data in the model's own file."""

    def strip_weights(descriptor: Any, start: int, end: int, depth: int) -> bytes:
        parts, reference, node_count = [], TensorProto(), 0
        for number, tag_start, content_start, stop in _iter_fields(data, start, end):
            if descriptor.name == "GraphProto" and number == onnx.GraphProto.NODE_FIELD_NUMBER:
                require_node_count(node_count := node_count + 1)
            is_large = stop - content_start >= MIN_STORED_BYTES and depth < MAX_MESSAGE_DEPTH
            field = descriptor.fields_by_number.get(number) if is_large else None
            if field and field.name == "raw_data":
                set_external_location(
                    reference, MODEL_FILE_LOCATION, content_start, stop - content_start
                )
            elif field and field.name in WEIGHT_PATH_FIELDS.get(descriptor.name, ()):
                inner = strip_weights(field.message_type, content_start, stop, depth + 1)
                parts += [_encode_header(number, len(inner)), inner]
            else:
                parts.append(data[tag_start:stop])
        return b"".join([*parts, reference.SerializeToString()])

    return onnx.ModelProto.FromString(strip_weights(onnx.ModelProto.DESCRIPTOR, 0, len(data), 0))


def serialize_message(message: Message) -> list[Segment]:
    """What `SerializeToString` would give if the external weights were inline."""
    inner_fields = WEIGHT_PATH_FIELDS.get(message.DESCRIPTOR.name, ())
    fields: dict[int, list[Segment]] = {}
    if isinstance(message, TensorProto) and is_external(message):
        region = get_stored_region(message)
        number = TensorProto.RAW_DATA_FIELD_NUMBER
        fields[number] = [_encode_header(number, region.length), region]
        message = protos.copy_without(message, "data_location", "external_data")
    elif not inner_fields or _has_no_tensor(message):
        return [message.SerializeToString()]
    for field, value in message.ListFields():
        if field.name not in inner_fields:
            fields[field.number] = [type(message)(**{field.name: value}).SerializeToString()]
            continue
        fields[field.number] = []
        for item in [value] if isinstance(value, Message) else value:
            segments = serialize_message(item)
            fields[field.number] += [
                _encode_header(field.number, get_total_length(segments)),
                *segments,
            ]
    return [segment for number in sorted(fields) for segment in fields[number]]


def get_total_length(segments: list[Segment]) -> int:
    return sum(
        len(segment) if isinstance(segment, bytes) else segment.length for segment in segments
    )


def _has_no_tensor(message: Message) -> bool:
    return isinstance(message, onnx.NodeProto) and not any(
        is_external(item.t) or item.HasField("g") or item.graphs for item in message.attribute
    )


def _iter_fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where its tag starts, its content starts and it ends."""
    while position < end:
        tag, content_start = _read_varint(data, position, end)
        if (wire_type := tag & 7) == DELIMITED:
            length, content_start = _read_varint(data, content_start, end)
        elif wire_type == VARINT:
            length = _read_varint(data, content_start, end)[1] - content_start
        elif wire_type in (FIXED_32, FIXED_64):
            length = 4 if wire_type == FIXED_32 else 8
        else:
            raise DecodeError(f"unknown wire type {wire_type} at offset {position}")
        if content_start + length > end or tag >> 3 == 0:
            raise DecodeError(f"malformed field at offset {position}")
        yield tag >> 3, position, content_start, content_start + length
        position = content_start + length


def _read_varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError(f"malformed varint at offset {start}")


def _encode_header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in number << 3 | DELIMITED, length:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
