"""Checks the inner loops of an unstripped Arm64 op library for spills, and with llvm-mca.

The figures come from LLVM's scheduling models, which assume that every load hits L1. They are not
measurements. Usage: check_arm_loops.py LIBRARY, with llvm-objdump and llvm-mca on PATH.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from subprocess import check_output

ITERATION_COUNT = 200
N1, V1, V2 = "neoverse-n1", "neoverse-v1", "neoverse-v2"
VECTOR_PIPE_COUNTS = {N1: 2, V1: 4, V2: 4}
MULTIPLY = re.compile(r"(fmla|sdot|usdot|sudot)\s")
SPILL = re.compile(r"(ld|st)\w+\s+[qdsv]\d.*\[(sp|x29)\b")


@dataclass(frozen=True)
class Kernel:
    label: str
    symbol_pattern: str
    # The share of the vector pipes' cycles that multiplies take, for each CPU that runs the kernel.
    min_utilizations: dict[str, float]


NEAR_PEAK = {N1: 0.8, V1: 0.95, V2: 0.95}
KERNELS = (
    Kernel("float32 6x16", r"^GemmTile<NeonDot, \(ElementType\)0, 6, 1, 4>", NEAR_PEAK),
    Kernel("float32 6x16, portable", r"^GemmTile<Portable, \(ElementType\)0, 6, 1, 4>", NEAR_PEAK),
    # These two also convert each vector of weights, once for six multiplies.
    Kernel(
        "float16 weights 6x16",
        r"^GemmTile<NeonDot, \(ElementType\)1, 6, 1, 4>",
        dict.fromkeys(NEAR_PEAK, 0.6),
    ),
    Kernel(
        "int8 6x16, sdot",
        r"^QuantizedGemmTile<.*<false>, \(Format\)2>, 6, 1>",
        dict.fromkeys(NEAR_PEAK, 0.8),
    ),
    Kernel(
        "int8 6x16, usdot",
        r"^QuantizedGemmTile<.*<true>, \(Format\)2>, 6, 1>",
        {V1: 0.95, V2: 0.95},
    ),
    Kernel(
        "affine8 6x16, sdot",
        r"^AffineGemmTile<.*<false>, 6, 1>::run",
        dict.fromkeys(NEAR_PEAK, 0.8),
    ),
    Kernel("affine8 6x16, sudot", r"^AffineGemmTile<.*<true>, 6, 1>::run", {V1: 0.95, V2: 0.95}),
    Kernel("attention scores", r"^QueryTileKernel<NeonDot, 2>::compute_scores", NEAR_PEAK),
    Kernel("attention values", r"^QueryTileKernel<NeonDot, 2>::accumulate_values", NEAR_PEAK),
)


def disassemble_functions(library: Path) -> dict[str, dict[int, str]]:
    """Returns each function's instructions by address, under its name without namespaces."""
    options = "--disassemble", "--demangle", "--no-show-raw-insn", "--mattr=+all"
    functions: dict[str, dict[int, str]] = {}
    for line in check_output(["llvm-objdump", *options, library], text=True).splitlines():
        if header := re.fullmatch(r"\w+ <(.*)>:", line):
            name = re.sub(r"onnxopt::|cpu::|\(anonymous namespace\)::", "", header[1])
            instructions = functions[name] = {}
        elif instruction := re.match(r"\s+([0-9a-f]+):\s+([^<]*)", line):
            instructions[int(instruction[1], 16)] = instruction[2].split("//")[0].strip()
    return functions


def get_branch_target(instruction: str) -> int | None:
    branch = re.fullmatch(r"(?:b|b\.\w+|[ct]bn?z)\s.*0x(\w+)", instruction)
    return int(branch[1], 16) if branch else None


def count_multiplies(instructions: list[str]) -> int:
    return sum(bool(MULTIPLY.match(instruction)) for instruction in instructions)


def find_inner_loop(instructions: dict[int, str]) -> list[str]:
    """Returns the shortest loop that contains the basic block with the most multiplies."""
    blocks: list[list[int]] = [[]]
    loops = []
    for address, instruction in instructions.items():
        blocks[-1].append(address)
        if (target := get_branch_target(instruction)) is not None:
            blocks.append([])
            loops.append(range(target, address + 1))
    multiplies = ([a for a in block if MULTIPLY.match(instructions[a])] for block in blocks)
    addresses = max(multiplies, key=len)
    loop = min((r for r in loops if addresses[0] in r and addresses[-1] in r), key=len)
    return [instruction for address, instruction in instructions.items() if address in loop]


def estimate_utilization(loop: list[str], cpu: str) -> float:
    # llvm-mca follows no branch, but needs a valid target.
    lines = [i if get_branch_target(i) is None else re.sub(r"0x\w+$", ".", i) for i in loop]
    options = "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATION_COUNT}"
    report = check_output(["llvm-mca", *options], input="\n".join(lines), text=True)
    (cycle_count,) = re.findall(r"Total Cycles:\s+(\d+)", report)
    return count_multiplies(loop) * ITERATION_COUNT / (int(cycle_count) * VECTOR_PIPE_COUNTS[cpu])


def main() -> int:
    functions = disassemble_functions(Path(sys.argv[1]))
    failures = []
    for kernel in KERNELS:
        names = [name for name in functions if re.search(kernel.symbol_pattern, name)]
        if len(names) != 1:
            failures.append(f"{kernel.label}: expected one function, found {names}")
            continue
        loop = find_inner_loop(functions[names[0]])
        utilizations = {cpu: estimate_utilization(loop, cpu) for cpu in kernel.min_utilizations}
        figures = ", ".join(f"{cpu} {share:.0%}" for cpu, share in utilizations.items())
        counts = f"{count_multiplies(loop)} multiplies in {len(loop)} instructions"
        print(f"{kernel.label}: {counts}; modeled share of the peak: {figures}")
        if spills := list(filter(SPILL.match, loop)):
            failures.append(f"{kernel.label}: the inner loop spills: {spills}")
        if any(share < kernel.min_utilizations[cpu] for cpu, share in utilizations.items()):
            failures.append(f"{kernel.label}: below min_utilizations={kernel.min_utilizations}")
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
