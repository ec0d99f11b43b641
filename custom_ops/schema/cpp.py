"""Writes Python constants as C++, for the library's build and for JIT-compiled kernels."""

from collections.abc import Mapping
from enum import Enum


def to_constant_name(name: str) -> str:
    """PANEL_WIDTH becomes kPanelWidth."""
    return "k" + name.title().replace("_", "")


def generate_enum(enum: type[Enum]) -> str:
    """An enum whose members count from 0."""
    members = ", ".join(map(to_constant_name, enum.__members__))
    return f"enum class {enum.__name__} {{ {members} }};\n"


def generate_constants(namespace: Mapping[str, object]) -> str:
    """A definition for each upper-case integer in `namespace`."""
    return "".join(
        f"inline constexpr int {to_constant_name(name)} = {value};\n"
        for name, value in namespace.items()
        if name.isupper() and type(value) is int
    )
