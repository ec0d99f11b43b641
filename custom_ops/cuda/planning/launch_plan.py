"""A launch plan: the kernels for one signature, and which of them runs at each size.

docs/internals/cuda-kernels.md describes the format; launcher/plan.cpp parses it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol, TypeVar

from ...schema import MAX_EPILOGUE_OPS, MAX_TERMS, IndexType, Op
from ...schema.cpp import generate_constants
from ..gpu_spec import GpuSpec
from . import constants

GATHER_KERNEL = "onnxopt_gather"

# Measured choices: the name of a planner's candidate for each of some disjoint ranges of sizes.
TunedChoices = Mapping[range, str]
UNTUNED: TunedChoices = MappingProxyType({})
ALL_SIZES = range(1, 2**62)
WARP_SIZE = 32

INDEX_TYPE_NAMES = {
    IndexType.BOOL: "uint8_t",
    IndexType.I32: "int32_t",
    IndexType.I64: "int64_t",
    IndexType.F32: "float",
}

# Kernels cannot include the build's schema.h. As part of the source, these are in the cache key.
_KERNEL_CONSTANTS = generate_constants(
    {**vars(constants), "MAX_EPILOGUE_OPS": MAX_EPILOGUE_OPS, "MAX_TERMS": MAX_TERMS}
)

_ENTRY_POINT = """
extern "C" __global__ void __launch_bounds__({threads}, {blocks})
{symbol}(const __grid_constant__ {arguments} arguments) {{
  {statement};
}}
"""


class Candidate(Protocol):
    """A kernel variant that `onnxopt tune` may pick."""

    @property
    def name(self) -> str: ...


V = TypeVar("V", bound=Candidate)


def apply_tuned_choices(
    modelled: Mapping[int, V], candidates: Iterable[V], tuned: TunedChoices
) -> dict[int, V]:
    """Variants by their first size: the tuned ones in their ranges, and `modelled` elsewhere."""
    by_name = {candidate.name: candidate for candidate in candidates}
    boundaries = {
        boundary
        for sizes in tuned
        for boundary in (sizes.start, sizes.stop)
        if boundary in ALL_SIZES
    }
    selected: dict[int, V] = {}
    previous = None
    for size in sorted({*modelled, *boundaries}):
        measured = (by_name[name] for sizes, name in tuned.items() if size in sizes)
        variant = next(measured, modelled[max(first for first in modelled if first <= size)])
        if variant != previous:
            previous = selected[size] = variant
    return selected


def generate_entry_point(
    symbol: str, arguments: str, statement: str, threads: int, min_blocks_per_sm: int = 1
) -> str:
    """A kernel that runs `statement` on its `arguments`, with these launch bounds."""
    return _ENTRY_POINT.format(
        symbol=symbol,
        arguments=arguments,
        statement=statement,
        threads=threads,
        blocks=min_blocks_per_sm,
    )


@dataclass(frozen=True)
class Kernel:
    name: str  # as `explain` shows it
    symbol: str
    source: str  # defines `symbol`, after the plan's preamble
    threads: int
    shared_bytes: int
    cluster_size: int = 1
    is_persistent: bool = False  # at most one block per SM
    settings: Mapping[str, int] = field(default_factory=dict)  # for the op's launcher


def make_kernel(
    name: str, arguments: str, statement: str, threads: int, shared_bytes: int = 0
) -> Kernel:
    """A kernel `onnxopt_NAME` whose whole body is `statement`."""
    symbol = f"onnxopt_{name}"
    source = generate_entry_point(symbol, arguments, statement, threads)
    return Kernel(name, symbol, source, threads, shared_bytes)


@dataclass(frozen=True)
class Route:
    """`kernel` runs from this size up to that of the next route with the same condition."""

    first_size: int
    kernel: Kernel
    condition: str = ""  # text for `describe`, if the op's launcher tests more than the size


@dataclass(frozen=True)
class LaunchPlan:
    signature: str
    gpu: GpuSpec
    headers: tuple[str, ...]  # relative to the kernels directory
    preamble: str  # source that the kernels share; only numbers and the schema's names go into it
    routes: tuple[Route, ...]
    routes_3xtf32: tuple[Route, ...] = ()  # for float32 on tensor cores, with use_tf32=0
    settings: Mapping[str, int] = field(default_factory=dict)  # for the op's launcher
    size_unit: str = "rows"
    dependencies: tuple[Op, ...] = ()  # ops that the launcher also runs, from their own plans
    notes: tuple[str, ...] = ()  # for `describe`: choices that the routes do not show
    helper_kernels: tuple[Kernel, ...] = ()  # on no route: they prepare an input, or work in stages
    # SM counts too small for these kernels. Each range uses the plan made for its first count.
    fallbacks: tuple[range, ...] = ()
    # The sizes at which a GEMM prefetches the next one's weight. None if the kernels cannot.
    prefetch_sizes: tuple[range, ...] | None = None

    @property
    def kernels(self) -> list[Kernel]:
        routes = self.routes + self.routes_3xtf32
        return [
            *{route.kernel.symbol: route.kernel for route in routes}.values(),
            *self.helper_kernels,
        ]

    @property
    def source(self) -> str:
        headers = sorted({"common/gather.cuh", *self.headers})
        return "".join(
            [
                f"namespace onnxopt::cuda {{\n{_KERNEL_CONSTANTS}}}\n\n",
                *(f'#include "cuda/kernels/{header}"\n' for header in headers),
                "\nusing namespace onnxopt::cuda;\n",
                generate_entry_point(
                    GATHER_KERNEL,
                    "GatherArguments",
                    "gather(arguments)",
                    threads=constants.GATHER_THREADS,
                    min_blocks_per_sm=4,
                ),
                self.preamble,
                *sorted(kernel.source for kernel in self.kernels),
            ]
        )

    def serialize(self, fatbin_name: str, fatbin_bytes: int) -> str:
        lines = [
            f"onnxopt_plan {constants.PLAN_VERSION}",
            f"signature {self.signature}",
            f"arch sm_{self.gpu.compute_capability}",
            f"image {fatbin_name} bytes {fatbin_bytes}",
            f"dependent_launch {self.gpu.has_pdl:d}",
            f"gather {GATHER_KERNEL}",
            *_format_settings(self.settings),
            *map(_format_kernel, self.kernels),
            *(f"route {r.first_size} {r.kernel.symbol}" for r in self.routes),
            *(f"exact_route {r.first_size} {r.kernel.symbol}" for r in self.routes_3xtf32),
            *(f"prefetch {sizes[0]} {sizes[-1]}" for sizes in self.prefetch_sizes or ()),
            *(f"fallback {counts[0]} {counts[-1]}" for counts in self.fallbacks),
            "end\n",
        ]
        return "\n".join(lines)

    def describe(self) -> list[str]:
        groups: dict[str, list[Route]] = {}
        routes_3xtf32 = () if self.gpu.is_turing else self.routes_3xtf32
        for routes, option in ((self.routes, ""), (routes_3xtf32, " with use_tf32=0")):
            for route in routes:
                groups.setdefault(route.condition + option, []).append(route)
        return [
            f"{name}: {', '.join(ranges)} {self.size_unit}{condition}"
            for condition, group in groups.items()
            for name, ranges in _format_size_ranges(group).items()
        ] + [*self.notes, *self._describe_prefetch()]

    def _describe_prefetch(self) -> list[str]:
        if self.prefetch_sizes is None:
            return []
        ranges = ", ".join(f"{sizes[0]}-{sizes[-1]}" for sizes in self.prefetch_sizes)
        return [f"L2 prefetch: {ranges} {self.size_unit}" if ranges else "L2 prefetch: off"]


def _format_settings(settings: Mapping[str, int]) -> list[str]:
    return [f"set {key} {value:d}" for key, value in settings.items()]


def _format_kernel(kernel: Kernel) -> str:
    line = (
        f"kernel {kernel.symbol} threads {kernel.threads} shared_bytes {kernel.shared_bytes} "
        f"cluster {kernel.cluster_size} persistent {kernel.is_persistent:d}"
    )
    return " ".join([line, *_format_settings(kernel.settings)])


def _format_size_ranges(routes: list[Route]) -> dict[str, list[str]]:
    ranges: dict[str, list[str]] = {}
    for index, route in enumerate(routes, start=1):
        end = f"-{routes[index].first_size - 1}" if index < len(routes) else "+"
        ranges.setdefault(route.kernel.name, []).append(f"{route.first_size}{end}")
    return ranges
