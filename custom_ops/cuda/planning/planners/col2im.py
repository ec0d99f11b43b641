"""Plans Col2Im."""

from ....schema import Col2Im
from ...gpu_spec import GpuSpec
from ..launch_plan import LaunchPlan, Route
from .nhwc import THREADS, generate_window, get_vector_size, make_row_kernel
from .pointwise import generate_nhwc_problem


def make_plan(spec: Col2Im, gpu: GpuSpec) -> LaunchPlan:
    vector_size = get_vector_size(spec.channels, spec.input_type, spec.output_type)
    statement = f"col2im<Problem, {generate_window(spec.window)}, {THREADS}>(arguments)"
    kernel = make_row_kernel("col2im", "Col2ImArguments", statement, spec.channels, vector_size)
    preamble = generate_nhwc_problem(spec, vector_size)
    return LaunchPlan(
        spec.signature, gpu, ("conv/col2im.cuh",), preamble, (Route(1, kernel),), size_unit="pixels"
    )
