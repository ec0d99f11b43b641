"""Plans Pointwise, whose kernel also converts a GEMM's input."""

from dataclasses import replace

from ....schema import Col2Im, ElementType, GroupNorm, ImageLayout, Pointwise
from ...gpu_spec import GpuSpec
from ..constants import VECTOR_BYTES
from ..gemm_variants import round_up
from ..launch_plan import Kernel, LaunchPlan, Route
from .gemm import generate_problem
from .nhwc import THREADS, get_vector_size, make_row_kernel

HEADER = "common/pointwise.cuh"


def make_plan(spec: Pointwise, gpu: GpuSpec) -> LaunchPlan:
    kernel = _make_kernel("pointwise", spec, spec.channels)
    return LaunchPlan(spec.signature, gpu, (HEADER,), "", (Route(1, kernel),), size_unit="pixels")


def make_conversion_kernels(
    channels: int,
    source: ElementType,
    target: ElementType,
    layout: ImageLayout = ImageLayout.CHANNELS_LAST,
    pads: bool = True,
) -> tuple[Kernel, ...]:
    """The helper kernel, if any, that gives a GEMM channels-last rows of whole vectors."""
    if source is target and layout is ImageLayout.CHANNELS_LAST:
        return ()
    alignment = VECTOR_BYTES // target.size if pads else 1
    spec = Pointwise(channels, source, target, layout)
    return (_make_kernel("convert", spec, round_up(channels, alignment)),)


def generate_nhwc_problem(spec: GroupNorm | Col2Im, vector_size: int) -> str:
    """The `Problem` of an op that ends in Pointwise's kernel, with a loader of its own."""
    extents = f"PointwiseExtents<{spec.channels:d}, {spec.channels:d}, 0, 0>"
    return generate_problem(spec, extents, vector_size)


def _make_kernel(name: str, spec: Pointwise, pitch: int) -> Kernel:
    vector_size = get_vector_size(pitch, spec.input_type, spec.output_type)
    is_channels_first = [
        layout is ImageLayout.CHANNELS_FIRST for layout in (spec.input_layout, spec.output_layout)
    ]
    layouts = f"{is_channels_first[0]:d}, {is_channels_first[1]:d}"
    extents = f"PointwiseExtents<{spec.channels:d}, {pitch:d}, {layouts}>"
    statement = f"Pointwise<Copy, {THREADS}>(arguments).run()"
    kernel = make_row_kernel(
        name, "PointwiseArguments", statement, pitch, vector_size, any(is_channels_first)
    )
    return replace(
        kernel, source=generate_problem(spec, extents, vector_size, "Copy") + kernel.source
    )
