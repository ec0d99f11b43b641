"""Reads the SASS of a fatbin."""

import re
from functools import cache

from onnxopt.custom_ops.cuda.jit.toolkit import find_toolkit, run_tool


@cache
def disassemble(fatbin):
    """Returns each kernel's instructions, by symbol."""
    listing = run_tool([find_toolkit().find_tool("cuobjdump"), "-sass", fatbin])
    functions = (part.split(None, 1) for part in listing.split("Function : ")[1:])
    return {name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text) for name, text in functions}


def find_instructions(code, pattern):
    """Returns the indices of the instructions that match `pattern`."""
    return [index for index, instruction in enumerate(code) if re.search(pattern, instruction)]


def find_tensor_accesses(code, row_map_load_count):
    """Returns the indices of the global accesses, except the first few, which read the row map.

    Asserts that only those 32-bit loads precede the PDL wait, if the kernel has one.
    """
    accesses = find_instructions(code, r"\b(LDG|STG)\.")
    row_map_loads, others = accesses[:row_map_load_count], accesses[row_map_load_count:]
    assert all("LDG.E R" in code[index] for index in row_map_loads)
    if waits := find_instructions(code, "ACQBULK"):
        assert [index for index in accesses if index < waits[0]] == row_map_loads
    return others
