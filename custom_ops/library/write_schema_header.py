"""Generate the C++ side of the schema: write_schema_header.py PATH...

The file name of each PATH selects one of HEADERS. The build runs this with only the standard
library, and before the onnxopt package is importable.
"""

import importlib
import runpy
import sys
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from enum import Enum
from pathlib import Path
from typing import Any

OPS_DIRECTORY = Path(__file__).parents[1]
sys.path.append(str(OPS_DIRECTORY))
schema = importlib.import_module("schema")
cpp = importlib.import_module("schema.cpp")

# Attributes stored as lists in text: the C++ type, and the header in library/ops of `read_<name>`.
LIST_ATTRIBUTES = {
    "epilogue": ("std::vector<EpilogueOp>", "epilogue.h"),
    "target": ("std::vector<ViewAxis>", "view_target.h"),
    "terms": ("std::vector<Term>", "terms.h"),
    "window": ("Window", "window.h"),
}


def generate_schema() -> list[str]:
    """Constants and enums. It includes nothing, so that microkernels can use it."""
    cuda_constants = runpy.run_path(str(OPS_DIRECTORY / "cuda/planning/constants.py"))
    operations, parameters = schema.Operation, schema.ACTIVATION_PARAMETERS
    return [
        "namespace onnxopt {",
        f'inline constexpr char kDomain[] = "{schema.DOMAIN}";',
        cpp.generate_constants(vars(schema)),
        *generate_enums(vars(schema)),
        generate_table("kOnnxTypes", (member.onnx_type for member in schema.ElementType)),
        generate_table("kOnnxIndexTypes", (member.onnx_type for member in schema.IndexType)),
        generate_table("kOnnxMaskTypes", (member.onnx_type for member in schema.MaskType)),
        generate_table("kOnnxFormatTypes", (member.onnx_type for member in schema.Format)),
        generate_table("kOnnxZeroPointTypes", (m.onnx_type for m in schema.ZeroPointType)),
        generate_table("kElementSizes", (member.size for member in schema.ElementType)),
        generate_table("kIsArithmetic", (op in schema.ARITHMETIC for op in operations)),
        generate_table("kActivationParameters", (len(parameters.get(op, ())) for op in operations)),
        "namespace cuda {",
        cpp.generate_constants(cuda_constants),
        *generate_enums(cuda_constants),
        "}  // namespace cuda",
        "}  // namespace onnxopt",
    ]


def generate_attributes() -> list[str]:
    """A struct for each op, with its constants, its attributes and their reader."""
    return [
        *(f'#include "library/ops/{header}"' for _, header in LIST_ATTRIBUTES.values()),
        "namespace onnxopt {",
        *(line for op in schema.OPS.values() for line in generate_struct(op)),
        "}  // namespace onnxopt",
    ]


def generate_op_list() -> list[str]:
    """Includes each op's header, which is named after its schema module, and lists its spec."""
    ops = schema.OPS.values()
    specs = " ".join(f"X({get_type_prefix(op)}Spec)" for op in ops)
    return [
        *(f'#include "library/ops/{op.__module__.rpartition(".")[2]}.h"' for op in ops),
        f"#define ONNXOPT_FOR_EACH_SPEC(X) {specs}",
    ]


def generate_enums(namespace: Mapping[str, Any]) -> Iterable[str]:
    for name, enum in namespace.items():
        if not (isinstance(enum, type) and issubclass(enum, Enum) and len(enum)):
            continue
        if issubclass(enum, int):
            members = (f"{cpp.to_constant_name(member.name)} = {member.value}" for member in enum)
            yield f"enum class {name} {{ {', '.join(members)} }};"
            continue
        stored_names = ", ".join(f'"{member}"' for member in enum)
        yield cpp.generate_enum(enum)
        yield f"inline constexpr const char* k{name}Names[] = {{{stored_names}}};"
        yield f"constexpr const auto& get_stored_names({name}) {{ return k{name}Names; }}"


def generate_table(name: str, values: Iterable[int]) -> str:
    return f"inline constexpr int {name}[] = {{{', '.join(f'{value:d}' for value in values)}}};"


def generate_struct(op: Any) -> Iterable[str]:
    yield f"struct {get_type_prefix(op)}Attributes {{"
    yield f'  static constexpr char kOpType[] = "{op.__name__}";'
    for name in dir(op):
        if name.isupper() and isinstance(value := getattr(op, name), int):
            cpp_type = "bool" if isinstance(value, bool) else "size_t"
            yield f"  static constexpr {cpp_type} {cpp.to_constant_name(name)} = {value:d};"
    statements = []
    for field in fields(op):
        cpp_type, reader = get_type_and_reader(field)
        initializer, condition = "", ""
        if field.name in op.OPTIONAL:
            initializer = generate_literal(field.default)
            condition = f'if (node.has_attribute("{schema.get_stored_name(field)}")) '
        yield f"  {cpp_type} {field.name}{{{initializer}}};"
        statements.append(f"    {condition}{field.name} = {reader};")
    yield "  std::string signature;"
    yield "  void read_attributes(const NodeInfo& node) {"
    yield from statements
    yield f'    signature = node.format_signature("{op.SIGNATURE}");'
    yield "  }"
    yield "};"


def get_type_and_reader(field: Field[Any]) -> tuple[str, str]:
    """The field's C++ type, and the expression that reads it from `node`."""
    name = schema.get_stored_name(field)
    if name in LIST_ATTRIBUTES:
        return LIST_ATTRIBUTES[name][0], f"read_{name}(node)"
    if field.type is bool:
        return "bool", f'node.get_int("{name}") != 0'
    if field.metadata == schema.SIGNED:
        return "int64_t", f'node.get_int("{name}")'
    if field.type is int:  # a size, which is positive unless its default is 0
        return "int64_t", f'node.get_size("{name}", {0 if field.default == 0 else 1})'
    if field.type is float:
        return "float", f'node.get_float("{name}")'
    if isinstance(field.type, type) and issubclass(field.type, Enum):
        return field.type.__name__, f'node.get_enum<{field.type.__name__}>("{name}")'
    raise TypeError(f"attribute {name} has type {field.type}, which has no C++ reader")


def generate_literal(value: Any) -> str:
    if isinstance(value, Enum):
        return f"{type(value).__name__}::{cpp.to_constant_name(value.name)}"
    return str(value).lower()


def get_type_prefix(op: type) -> str:
    """An acronym is one word in a C++ type name: LSTM has an LstmSpec."""
    return op.__name__.title() if op.__name__.isupper() else op.__name__


HEADERS = {
    "schema.h": generate_schema,
    "schema_attributes.h": generate_attributes,
    "schema_ops.h": generate_op_list,
}

if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        lines = ["// Generated by write_schema_header.py.", "#pragma once", *HEADERS[path.name]()]
        path.write_text("\n".join(lines) + "\n")
