"""Plans the ops that only copy, which share one kernel for every type and size."""

from ....schema import Concat, DynamicView, PrependTokens, Slice, View
from ...gpu_spec import GpuSpec
from ..launch_plan import LaunchPlan, Route, make_kernel

_THREADS = 256


def make_plan(
    spec: Concat | Slice | View | DynamicView | PrependTokens, gpu: GpuSpec
) -> LaunchPlan:
    kernel = make_kernel("copy", "CopyArguments", "copy_rows(arguments)", _THREADS)
    return LaunchPlan(spec.signature, gpu, ("tokens/copy.cuh",), "", (Route(1, kernel),))
