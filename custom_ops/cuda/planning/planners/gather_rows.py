"""Plans GatherRows, which has one kernel for every type and size."""

from ....schema import GatherRows
from ...gpu_spec import GpuSpec
from ..launch_plan import LaunchPlan, Route, make_kernel

_THREADS = 256


def make_plan(spec: GatherRows, gpu: GpuSpec) -> LaunchPlan:
    kernel = make_kernel("gather_rows", "GatherRowsArguments", "gather_rows(arguments)", _THREADS)
    return LaunchPlan(spec.signature, gpu, ("tokens/gather_rows.cuh",), "", (Route(1, kernel),))
