"""Plans Resize."""

from ....schema import Resize
from ...gpu_spec import GpuSpec
from ..launch_plan import LaunchPlan, Route
from .nhwc import get_vector_size, make_row_kernel


def make_plan(spec: Resize, gpu: GpuSpec) -> LaunchPlan:
    vector_size = get_vector_size(spec.channels, spec.input_type, spec.output_type)
    statement = (
        f"resize<Sampling::k{spec.sampling.title().replace('_', '')}, {spec.input_type.name}, "
        f"{spec.output_type.name}, {spec.channels:d}, {vector_size}>(arguments)"
    )
    kernel = make_row_kernel("resize", "SpatialArguments", statement, spec.channels, vector_size)
    return LaunchPlan(
        spec.signature, gpu, ("conv/resize.cuh",), "", (Route(1, kernel),), size_unit="pixels"
    )
