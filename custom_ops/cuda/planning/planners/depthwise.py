"""Plans a depthwise Conv, which has a group for each channel."""

from dataclasses import dataclass

from ....schema import Conv
from ...gpu_spec import GpuSpec
from ..constants import ConvAlgorithm
from ..gemm_variants import ceil_div
from ..launch_plan import (
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    apply_tuned_choices,
    generate_entry_point,
)
from . import pointwise
from .gemm import generate_problem
from .nhwc import generate_window, get_vector_size

_THREADS = 128
_MIN_THREADS_PER_SM = 256  # with fewer, an SM mostly stalls on loads


@dataclass(frozen=True)
class DepthwiseConfig:
    pixels: int  # adjacent output pixels per thread

    @property
    def name(self) -> str:
        return f"depthwise_{self.pixels}"


def is_depthwise(spec: Conv) -> bool:
    return 1 < spec.groups == spec.in_channels == spec.out_channels


def list_candidates(spec: Conv) -> list[DepthwiseConfig]:
    width = spec.window[-1]
    shares_loads = width.dilation == 1 and width.stride < width.size <= 16 - 3 * width.stride
    return [DepthwiseConfig(1), DepthwiseConfig(4)] if shares_loads else [DepthwiseConfig(1)]


def make_plan(spec: Conv, gpu: GpuSpec, tuned: TunedChoices) -> LaunchPlan:
    channels, configs = spec.out_channels, list_candidates(spec)
    vector_size = get_vector_size(channels, spec.input_type, spec.weight_type, spec.output_type)
    saturating_tile_count = ceil_div(
        _MIN_THREADS_PER_SM * gpu.sm_count, ceil_div(channels, vector_size)
    )
    modelled = {(config.pixels - 1) * saturating_tile_count + 1: config for config in configs}
    extents = (
        f"DepthwiseExtents<{spec.weight_type.name}, {generate_window(spec.window)}, {channels:d}>"
    )
    selected = apply_tuned_choices(modelled, configs, tuned)
    element_type = spec.input_type
    return LaunchPlan(
        spec.signature,
        gpu,
        ("conv/depthwise.cuh", pointwise.HEADER),
        generate_problem(spec, extents, vector_size),
        tuple(Route(size, _make_kernel(config, vector_size)) for size, config in selected.items()),
        settings={"method": ConvAlgorithm.DEPTHWISE},
        size_unit="pixels",
        helper_kernels=pointwise.make_conversion_kernels(
            channels, element_type, element_type, spec.input_layout, pads=False
        ),
    )


def _make_kernel(config: DepthwiseConfig, vector_size: int) -> Kernel:
    symbol = f"onnxopt_conv_{config.name}"
    statement = f"depthwise_conv<Problem, {config.pixels}>(arguments)"
    source = generate_entry_point(symbol, "ConvArguments", statement, _THREADS)
    settings = {"cluster_rows": config.pixels, "cluster_columns": vector_size, "input_box": 0}
    return Kernel(config.name, symbol, source, _THREADS, 0, settings=settings)
