"""Plans Rotary."""

from ....schema import HEAD_ALIGNMENT, CachedAttention, ElementType, Rotary
from ...gpu_spec import GpuSpec
from ..launch_plan import LaunchPlan, Route, make_kernel

_THREADS = 256


def select_vector_length(rotary_size: int) -> int:
    return 2 if rotary_size // 2 % HEAD_ALIGNMENT else HEAD_ALIGNMENT


def format_rotation(spec: Rotary | CachedAttention, input_type: ElementType) -> str:
    """The C++ type that rotates one head."""
    return (
        f"HeadRotation<{input_type.name}, {spec.table_type.name}, {spec.head_size}, "
        f"{spec.rotary_size}, {spec.is_interleaved:d}, {spec.has_half_tables:d}, "
        f"{spec.has_norm:d}, {select_vector_length(spec.rotary_size)}>"
    )


def make_plan(spec: Rotary, gpu: GpuSpec) -> LaunchPlan:
    types = f"{spec.input_type.name}, {spec.output_type.name}"
    statement = f"rotate_heads<{types}, {format_rotation(spec, spec.input_type)}>(arguments)"
    kernel = make_kernel("rotary", "RotaryArguments", statement, _THREADS)
    return LaunchPlan(
        spec.signature,
        gpu,
        ("tokens/rotary.cuh",),
        "",
        (Route(1, kernel),),
        settings={"vector_length": select_vector_length(spec.rotary_size)},
    )
