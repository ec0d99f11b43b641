"""What the NHWC planners share: kernels with a thread for each vector of a pixel's channels."""

import math

from ....schema import ElementType, WindowAxis
from ..constants import VECTOR_BYTES
from ..gemm_variants import ceil_div
from ..launch_plan import Kernel, generate_entry_point

THREADS = 256


def get_vector_size(channels: int, *types: ElementType) -> int:
    """How many adjacent channels a thread holds: a vector, if every row is so aligned."""
    return max(
        2, math.gcd(channels, VECTOR_BYTES // min(element_type.size for element_type in types))
    )


def make_row_kernel(
    name: str,
    arguments: str,
    statement: str,
    channels: int,
    vector_size: int,
    transposes_layout: bool = False,
) -> Kernel:
    """A kernel that the launcher runs with a thread for each vector of a row."""
    symbol = f"onnxopt_{name}"
    settings = {"runs": ceil_div(channels, vector_size), "moves_channels": transposes_layout}
    source = generate_entry_point(symbol, arguments, statement, THREADS)
    return Kernel(name, symbol, source, THREADS, 0, settings=settings)


def get_2d_window(window: tuple[WindowAxis, ...]) -> tuple[WindowAxis, WindowAxis]:
    """An input with one spatial axis has height 1."""
    return window[0] if len(window) == 2 else WindowAxis(), window[-1]


def generate_window(window: tuple[WindowAxis, ...]) -> str:
    axes = (f"Axis<{a.size:d}, {a.stride:d}, {a.dilation:d}>" for a in get_2d_window(window))
    return f"Window<{', '.join(axes)}>"
