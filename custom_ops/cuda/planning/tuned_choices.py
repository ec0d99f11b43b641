"""A planner's candidates, and which tuning records are still valid for them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from ...schema import Op
from ...support.cache import hash_contents
from ...support.tuning_records import TuningRecord, TuningState, find_records
from ..gpu_spec import GpuSpec
from ..jit.compiler import read_project_headers
from .launch_plan import ALL_SIZES, LaunchPlan, TunedChoices
from .registry import list_candidate_names, make_tuned_plan

PREFETCH_ON, PREFETCH_OFF = "prefetch", "no_prefetch"


def get_gpu_key(gpu: GpuSpec) -> str:
    """All that a planner knows of a GPU, so records also serve `--arch` with no GPU present."""
    return f"sm_{gpu.compute_capability}, {gpu.sm_count} multiprocessors"


def make_candidate_plan(spec: Op, gpu: GpuSpec, name: str) -> LaunchPlan:
    """Runs one candidate whatever the size and use_tf32, so that nothing else is compiled."""
    plan = make_tuned_plan(spec, gpu, {ALL_SIZES: name})
    return replace(plan, routes_3xtf32=plan.routes if plan.routes_3xtf32 else (), fallbacks=())


def hash_plan_sources(plans: Iterable[LaunchPlan], *others: str) -> str:
    """Changes with the plans' source and every header in it, but not with comments or layout."""
    texts = (text for p in plans for text in (p.source, *read_project_headers(p.source).values()))
    return hash_contents(*(re.sub(r"//.*|\s+", "", text) for text in texts), *others)[:16]


def get_kernel_version(spec: Op, gpu: GpuSpec, choice: str) -> str | None:
    """A record is valid while its kernel and the candidates' names are unchanged.

    Returns None if `choice` is not a candidate.
    """
    names = list_candidate_names(spec, gpu)
    if choice not in names:
        return None
    return hash_plan_sources([make_candidate_plan(spec, gpu, choice)], *sorted(names))


def get_tuned_choices(spec: Op, gpu: GpuSpec) -> tuple[TunedChoices, TuningState]:
    """The current choices. A bucket with only outdated records makes the node stale."""
    records = [r for r in find_records("kernel", get_gpu_key(gpu)) if r.op == spec.signature]
    versions = {
        choice: get_kernel_version(spec, gpu, choice) for choice in {r.choice for r in records}
    }
    tuned = {_get_size_range(r): r.choice for r in records if r.version == versions[r.choice]}
    if any(_get_size_range(record) not in tuned for record in records):
        return tuned, "stale"
    return tuned, "tuned" if tuned else "modelled"


def get_prefetch_version(spec: Op, gpu: GpuSpec) -> str:
    return hash_plan_sources([make_tuned_plan(spec, gpu)])


def get_prefetch_choices(spec: Op, gpu: GpuSpec) -> TunedChoices:
    """The choices of the node's current `prefetch` records."""
    records = [r for r in find_records("prefetch", get_gpu_key(gpu)) if r.op == spec.signature]
    version = get_prefetch_version(spec, gpu) if records else None
    return {
        _get_size_range(record): record.choice
        for record in records
        if record.version == version and record.choice in (PREFETCH_ON, PREFETCH_OFF)
    }


def override_prefetch(plan: LaunchPlan, choices: TunedChoices) -> LaunchPlan:
    """A copy that prefetches as `choices` says in their ranges, and as before elsewhere."""
    if plan.prefetch_sizes is None or not choices:
        return plan
    ranges = (*choices, *plan.prefetch_sizes)
    boundaries = sorted({size for sizes in ranges for size in (sizes.start, sizes.stop)})
    enabled: list[range] = []
    for start, stop in pairwise(boundaries):
        covering = next((sizes for sizes in ranges if start in sizes), None)
        if covering and choices.get(covering) != PREFETCH_OFF:
            is_adjacent = enabled and enabled[-1].stop == start
            enabled.append(range(enabled.pop().start if is_adjacent else start, stop))
    return replace(plan, prefetch_sizes=tuple(enabled))


def _get_size_range(record: TuningRecord) -> range:
    return range(record.sizes[0], record.sizes[1] + 1)
