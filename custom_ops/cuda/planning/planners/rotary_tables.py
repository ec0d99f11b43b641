"""Plans RotaryTables."""

from ....schema import RotaryTables, TableSource
from ...gpu_spec import GpuSpec
from ..launch_plan import INDEX_TYPE_NAMES, LaunchPlan, Route, make_kernel

_THREADS = 128


def make_plan(spec: RotaryTables, gpu: GpuSpec) -> LaunchPlan:
    statement = (
        f"compute_rotary_tables<{INDEX_TYPE_NAMES[spec.position_type]}, {spec.output_type.name}, "
        f"{spec.source is TableSource.LOOKUP:d}>(arguments)"
    )
    kernel = make_kernel("rotary_tables", "RotaryTablesArguments", statement, _THREADS)
    return LaunchPlan(spec.signature, gpu, ("tokens/rotary_tables.cuh",), "", (Route(1, kernel),))
