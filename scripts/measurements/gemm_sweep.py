"""Time every float16 Linear variant beside a bare cuBLAS GEMM, over shapes and row counts.

Each is timed as a chain of launches in a CUDA graph, whose weights miss L2 as in a real
model. scripts/fit_cost_model.py reads the result.
"""

import argparse
import ctypes
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from measurements.driver import Driver
from onnxopt.checking.comparison import TOLERANCES, compare_values
from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec, get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_all
from onnxopt.custom_ops.cuda.planning.constants import BLOCK_K_BYTES
from onnxopt.custom_ops.cuda.planning.gemm_variants import MMA_VARIANTS, ceil_div
from onnxopt.custom_ops.cuda.planning.launch_plan import Kernel
from onnxopt.custom_ops.cuda.planning.planners.linear import assemble_plan, list_candidates
from onnxopt.custom_ops.schema import ElementType, Linear
from onnxopt.custom_ops.schema.epilogue import parse_epilogue
from onnxopt.runtime.devices import select_device

CUBLAS = "cublas"
SWEEP_FILE = "scripts/measurements/h100_gemm_sweep.csv"  # the last published result
COLUMNS = ("k", "n", "epilogue", "m", "variant", "microseconds")
EPILOGUES = {
    "bias": "add.column.f16",
    "gelu": "add.column.f16,gelu",
    "residual": "add.column.f16,add.tensor.f16",
}

_EVICTING_BYTES = 120 << 20  # more than twice an H100's L2
_MAX_CHAIN_LENGTH = 48
_VARIANTS_PER_FATBIN = 8


@dataclass(frozen=True)
class GemmShape:
    k: int
    n: int
    epilogue: str

    @property
    def spec(self) -> Linear:
        f16, epilogue = ElementType.F16, parse_epilogue(EPILOGUES[self.epilogue], [])
        return Linear(self.k, self.n, f16, f16, f16, epilogue=epilogue)

    @property
    def weight_bytes(self) -> int:
        return 2 * self.k * self.n

    def get_chain_length(self, row_count: int) -> int:
        evicting_length = ceil_div(_EVICTING_BYTES, self.weight_bytes)
        return 8 if row_count > 2048 else min(max(evicting_length, 8), _MAX_CHAIN_LENGTH)

    def get_flush_bytes(self, row_count: int) -> int:
        """A flush leaves dirty lines, so it is only for chains that do not evict themselves."""
        chain_bytes = self.get_chain_length(row_count) * self.weight_bytes
        return _EVICTING_BYTES if chain_bytes < _EVICTING_BYTES else 0


SHAPES = (
    *(
        GemmShape(*shape)
        for width in (384, 768, 1024)
        for shape in (
            (width, 3 * width, "bias"),
            (width, width, "residual"),
            (width, 4 * width, "gelu"),
            (4 * width, width, "residual"),
        )
    ),
    # Those of ResNet-50's convolutions.
    GemmShape(64, 256, "residual"),
    GemmShape(256, 64, "bias"),
    GemmShape(576, 64, "bias"),
    GemmShape(1152, 128, "bias"),
    GemmShape(256, 1024, "residual"),
    GemmShape(2304, 256, "bias"),
    GemmShape(4608, 512, "bias"),
    GemmShape(2048, 2048, "bias"),
    GemmShape(8192, 2048, "residual"),
)
ROW_COUNTS = (1, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)

Row = tuple[int, int, str, int, str, float | None]


class _GemmArguments(ctypes.Structure):
    """GemmArguments of kernels/common/arguments.h. The fields from `columns` on stay zero."""

    _fields_ = (
        ("input_map", ctypes.c_char * 128),
        ("weight_map", ctypes.c_char * 128),
        ("input", ctypes.c_uint64),
        ("weight", ctypes.c_uint64),
        ("output", ctypes.c_uint64),
        ("operands", ctypes.c_uint64 * 14),
        ("parameters", ctypes.c_float * 16),
        ("gaps", ctypes.c_int32 * 10),
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_char * 140),
    )


def generate_layout_assertions(structure: type[ctypes.Structure]) -> str:
    """Returns C++ that compiles only if GemmArguments has the size and offsets of `structure`."""
    expected = {"sizeof(GemmArguments)": ctypes.sizeof(structure)} | {
        f"offsetof(GemmArguments, {name})": getattr(structure, name).offset
        for name, *_ in structure._fields_
    }
    return "".join(
        f'static_assert({expression} == {value}, "gemm_sweep.py expects {expression} = {value}");\n'
        for expression, value in expected.items()
    )


def compile_variants(
    shapes: Sequence[GemmShape], gpu: GpuSpec
) -> dict[GemmShape, list[tuple[Kernel, Path]]]:
    plans = []
    for shape in shapes:
        variants = list(dict.fromkeys([*list_candidates(shape.spec, gpu), *MMA_VARIANTS]))
        for start in range(0, len(variants), _VARIANTS_PER_FATBIN):
            batch = dict(enumerate(variants[start : start + _VARIANTS_PER_FATBIN], 1))
            plans.append((shape, assemble_plan(shape.spec, gpu, batch, {})))
    assertions = generate_layout_assertions(_GemmArguments)
    sources = [plan.source + assertions for _, plan in plans]
    fatbins = compile_all(sources, f"sm_{gpu.compute_capability}")
    kernels: dict[GemmShape, list[tuple[Kernel, Path]]] = {shape: [] for shape in shapes}
    for (shape, plan), fatbin in zip(plans, fatbins, strict=True):
        kernels[shape] += [(kernel, fatbin) for kernel in plan.kernels]
    return kernels


class Sweep:
    def __init__(self, gpu: GpuSpec, shapes: Sequence[GemmShape], max_row_count: int) -> None:
        self._driver, self._gpu = Driver(), gpu
        # Random values, since a GPU runs faster on zeros.
        values = np.random.default_rng(0).standard_normal(2**20, np.float32)
        activation_bytes = 2 * max_row_count * max(max(s.k, s.n) for s in shapes)
        self._input, self._residual, self._output = (
            self._driver.upload(values.astype(np.float16), activation_bytes) for _ in range(3)
        )
        chain_bytes = max(s.get_chain_length(1) * s.weight_bytes for s in shapes)
        self._flush_buffer = self._driver.upload(values, _EVICTING_BYTES)
        self.mismatches: list[str] = []
        self._weights = self._driver.upload((0.03 * values).astype(np.float16), chain_bytes)

    def time_shape(
        self,
        shape: GemmShape,
        row_count: int,
        kernels: Sequence[tuple[Kernel, Path]],
        is_timed: bool,
    ) -> Iterator[Row]:
        """A variant whose last output row is not the first variant's is left out."""
        expected = None
        chain_length = shape.get_chain_length(row_count) if is_timed else 2
        for kernel, fatbin in kernels:
            last_row = self._output + 2 * shape.n * (row_count - 1)
            self._driver.fill_bytes(last_row, 0xFF, 2 * shape.n)  # NaN
            total = self._time_chain(shape, row_count, kernel, fatbin, chain_length, is_timed)
            actual = self._driver.download(last_row, (shape.n,))
            expected = actual if expected is None else expected
            if (error := compare_values(actual, expected).severity()) > TOLERANCES["float16"]:
                self.mismatches.append(f"{kernel.name} differs by {error}: {shape}, m={row_count}")
                continue
            microseconds = total and round(total / chain_length, 2)
            yield shape.k, shape.n, shape.epilogue, row_count, kernel.name, microseconds

    def _time_chain(
        self,
        shape: GemmShape,
        row_count: int,
        kernel: Kernel,
        fatbin: Path,
        chain_length: int,
        is_timed: bool,
    ) -> float | None:
        driver, settings = self._driver, kernel.settings
        cluster_count = ceil_div(row_count, settings["cluster_rows"]) * ceil_div(
            shape.n, settings["cluster_columns"]
        )
        if kernel.is_persistent:
            cluster_count = min(cluster_count, self._gpu.sm_count // kernel.cluster_size)
        function = driver.load_function(fatbin, kernel)
        launch = driver.make_launcher(function, kernel, cluster_count, self._gpu.has_pdl)

        # The driver needs tensor maps at multiples of 64 bytes.
        storage = ctypes.create_string_buffer(ctypes.sizeof(_GemmArguments) + 64)
        address = ceil_div(ctypes.addressof(storage), 64) * 64
        arguments = _GemmArguments.from_address(address)
        arguments.input, arguments.output, arguments.rows = self._input, self._output, row_count
        arguments.operands[:] = [self._residual] * len(arguments.operands)
        if input_box_rows := settings["input_box"]:  # 0 without TMA
            driver.encode_tensor_map(address, self._input, row_count, shape.k, input_box_rows)

        def enqueue_chain() -> None:
            for index in range(chain_length):
                arguments.weight = self._weights + index * shape.weight_bytes
                if input_box_rows:
                    driver.encode_tensor_map(
                        address + _GemmArguments.weight_map.offset,
                        arguments.weight,
                        shape.weight_bytes // BLOCK_K_BYTES,
                        BLOCK_K_BYTES // 2,
                        settings["weight_box"],
                    )
                launch(address)

        def flush_l2() -> None:
            if byte_count := shape.get_flush_bytes(row_count):
                driver.fill_bytes(self._flush_buffer, 0, byte_count)

        return driver.time_graph(enqueue_chain, flush_l2 if is_timed else None)


def time_cublas(shape: GemmShape, row_count: int) -> Row:
    """The same chain with no epilogue."""
    import torch

    def make_random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, dtype=torch.float16, device="cuda")

    weights = 0.03 * make_random(shape.get_chain_length(row_count), shape.n, shape.k)
    x, y = make_random(row_count, shape.k), make_random(row_count, shape.n)
    torch.mm(x, weights[0].T, out=y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in weights:
            torch.mm(x, weight.T, out=y)
    graph.replay()
    times = []
    flush_buffer = torch.empty(shape.get_flush_bytes(row_count), dtype=torch.uint8, device="cuda")
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush_buffer.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(weights))
    return shape.k, shape.n, shape.epilogue, row_count, CUBLAS, round(statistics.median(times), 2)


def is_plausible(kernel: Kernel, row_count: int) -> bool:
    """Small tiles on many rows would take most of the sweep's time, and are never chosen."""
    tile_area = kernel.settings["cluster_rows"] * kernel.settings["cluster_columns"]
    if "gemv" in kernel.name:
        return row_count <= 32
    return row_count <= 2048 or (tile_area >= 64 * 64 and "split" not in kernel.name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="the result; without it, only compile")
    output = parser.parse_args().json
    device = select_device("cuda")
    assert device.gpu
    gpu, is_timed = get_gpu_spec(device.gpu.arch), not device.gpu.is_emulated
    shapes = SHAPES if is_timed else (GemmShape(512, 64, "residual"),)
    row_counts = ROW_COUNTS if is_timed else (3,)
    kernels = compile_variants(shapes, gpu)
    if not output:
        return 0
    sweep, rows = Sweep(gpu, shapes, max(row_counts)), list[Row]()
    for shape in shapes:
        for row_count in row_counts:
            plausible = [pair for pair in kernels[shape] if is_plausible(pair[0], row_count)]
            rows += sweep.time_shape(shape, row_count, plausible, is_timed)
            if is_timed:
                rows.append(time_cublas(shape, row_count))
        setup = {"gpu": device.gpu.name, "arch": device.gpu.arch, "sm_count": gpu.sm_count}
        write_json({**setup, "columns": COLUMNS, "rows": rows}, output)
    print(*sweep.mismatches, f"{len(rows)} results, {len(sweep.mismatches)} mismatches", sep="\n")
    return int(bool(sweep.mismatches))


if __name__ == "__main__":
    sys.exit(main())
