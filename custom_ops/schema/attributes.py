"""Converts between an op's fields and its stored attributes."""

from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Any

from .base import OPSET_VERSION, Op, get_stored_name, to_attribute_value
from .epilogue import WithEpilogue, parse_epilogue
from .norm import parse_terms
from .view import parse_view_target
from .window import parse_window


def get_attributes(spec: Op) -> dict[str, Any]:
    attributes = {}
    for field in filter(spec.is_stored, fields(spec)):
        value, field_type = getattr(spec, field.name), field.type
        convert: Any = field_type if field_type in (int, float) else to_attribute_value
        attributes[get_stored_name(field)] = convert(value)
    if isinstance(spec, WithEpilogue) and spec.parameters:  # an empty list has no attribute type
        attributes["parameters"] = spec.parameters
    if spec.required_opset:
        attributes["opset"] = spec.required_opset
    return attributes


def parse_attributes(op: type[Op], attributes: Mapping[str, Any]) -> Op:
    by_name = {get_stored_name(field): field for field in fields(op)}
    if (opset := attributes.get("opset", 0)) > OPSET_VERSION:
        raise ValueError(f"it needs op set {opset}")
    if unknown := sorted(attributes.keys() - {*by_name, "parameters", "opset"}):
        raise ValueError(f"unknown attribute {unknown[0]!r}")
    return op(
        **{
            field.name: _parse_field(field, attributes)
            for name, field in by_name.items()
            if name in attributes or field.name not in op.OPTIONAL
        }
    )


def _parse_field(field: Field[Any], attributes: Mapping[str, Any]) -> Any:
    name = get_stored_name(field)
    value = attributes[name]
    if name == "epilogue":
        return parse_epilogue(value, list(attributes.get("parameters", [])))
    if name == "terms":
        return parse_terms(value)
    if name == "target":
        return parse_view_target(value)
    if name == "window":
        return parse_window(value)
    field_type: Any = field.type
    stored_type = float if field_type is float else int
    if field_type in (bool, int, float) and not isinstance(value, stored_type):
        raise TypeError(f"{name}={value!r} is not of type {stored_type.__name__}")
    return field_type(value)
