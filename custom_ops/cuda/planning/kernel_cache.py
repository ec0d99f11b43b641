"""Compile the kernels that a model needs, and write the launch plans that the op library reads."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ...schema import Op
from ...support.cache import (
    get_cache_root,
    get_variant_directory,
    hash_contents,
    report_write_errors,
    write_atomically,
)
from ...support.tuning_records import deduplicate_specs
from ..device import Gpu, list_gpus
from ..gpu_spec import (
    GpuSpec,
    get_default_gpu_spec,
    get_device_gpu_spec,
    get_gpu_spec,
)
from ..jit.compiler import compile_all
from .constants import MAX_FILE_NAME_LENGTH
from .launch_plan import LaunchPlan
from .registry import make_tuned_plan
from .tuned_choices import get_prefetch_choices, get_tuned_choices, override_prefetch


def compile_plans(
    specs: Iterable[Op],
    arch: str,
    progress: Callable[[int, int], None] | None = None,
    *,
    gpus: Sequence[Gpu] | None = None,
    portable: bool = False,
) -> None:
    """Compile what the cache lacks of `select_plans`, so that the op library can run `specs`."""
    plans = select_plans(specs, arch, gpus=gpus, portable=portable)
    fatbins = compile_all([plan.source for plan in plans], arch, progress)
    for plan, fatbin in zip(plans, fatbins, strict=True):
        write_plan(plan, fatbin, _get_kernel_directory())


def select_plans(
    specs: Iterable[Op], arch: str, *, gpus: Sequence[Gpu] | None = None, portable: bool = False
) -> list[LaunchPlan]:
    """The plans that the op library loads on those of `gpus` (default: all) that are `arch`.

    With `portable`, or with no such GPU, they also cover every other SM count of `arch`.
    """
    specs, default = deduplicate_specs(specs), get_default_gpu_spec(arch)
    gpus = [gpu for gpu in (list_gpus() if gpus is None else gpus) if gpu.arch == arch]
    portable = portable or not gpus
    gpu_specs = dict.fromkeys([*[default] * portable, *map(get_device_gpu_spec, gpus)])
    plans = [plan for gpu_spec in gpu_specs for plan in make_plans(specs, gpu_spec)]

    sm_counts = [gpu.sm_count for gpu in gpus if get_device_gpu_spec(gpu) == default]
    by_signature = {spec.signature: spec for spec in specs}
    fallbacks = [
        make_plan(by_signature[plan.signature], default.with_sm_count(counts.start))
        for plan in plans
        if plan.gpu == default
        for counts in plan.fallbacks
        if portable or any(count in counts for count in sm_counts)
    ]
    # The library looks a dependency up by the device's SM count, not by the fallback's.
    dependencies = make_plans((spec for plan in fallbacks for spec in plan.dependencies), default)
    unique = {(plan.gpu, plan.signature): plan for plan in (*dependencies, *fallbacks, *plans)}
    return list(unique.values())


def list_missing_plans(specs: Iterable[Op], gpu: Gpu) -> list[str]:
    """The signatures whose plans or kernels in the cache are absent, corrupt or out of date."""
    directory = _get_kernel_directory() / gpu.arch

    def is_current(plan: LaunchPlan) -> bool:
        try:
            text = (directory / _get_plan_path(plan)).read_text(encoding="ascii")
            fatbin_bytes = (
                directory / re.findall(r"^image (\w+\.fatbin) ", text, re.M)[0]
            ).read_bytes()
        except (OSError, IndexError, UnicodeError):
            return False
        return text == plan.serialize(_get_fatbin_name(fatbin_bytes), len(fatbin_bytes))

    plans = select_plans(specs, gpu.arch, gpus=[gpu])
    return [plan.signature for plan in plans if not is_current(plan)]


def describe_kernels(spec: Op, arch: str) -> list[str]:
    """One line for each kernel, such as `wgmma_64x64: 65-128, 193-256 rows`."""
    return make_plan(spec, get_gpu_spec(arch)).describe()


def make_plans(specs: Iterable[Op], gpu: GpuSpec) -> list[LaunchPlan]:
    """One for each signature that these nodes need, including their dependencies."""
    plans = [make_plan(spec, gpu) for spec in deduplicate_specs(specs)]
    if dependencies := [spec for plan in plans for spec in plan.dependencies]:
        plans += make_plans(dependencies, gpu)
    return list({plan.signature: plan for plan in plans}.values())


def make_plan(spec: Op, gpu: GpuSpec) -> LaunchPlan:
    """A plan depends only on the signature, the GPU spec and the tuning records."""
    tuned, _ = get_tuned_choices(spec, gpu)
    return override_prefetch(make_tuned_plan(spec, gpu, tuned), get_prefetch_choices(spec, gpu))


def write_plan(plan: LaunchPlan, fatbin: Path, directory: Path) -> Path:
    """Write a plan and its fatbin to a `kernels` directory, and return the plan's path."""
    fatbin_bytes = fatbin.read_bytes()
    fatbin_name = _get_fatbin_name(fatbin_bytes)
    directory /= f"sm_{plan.gpu.compute_capability}"
    path = directory / _get_plan_path(plan)
    with report_write_errors(directory):
        write_atomically(directory / fatbin_name, fatbin_bytes)
        write_atomically(path, plan.serialize(fatbin_name, len(fatbin_bytes)).encode())
    return path


def get_plan_file_name(signature: str) -> Path:
    """A signature too long for a file name is split into directories."""
    starts = range(0, len(signature), MAX_FILE_NAME_LENGTH)
    return Path(
        "/".join(signature[start : start + MAX_FILE_NAME_LENGTH] for start in starts) + ".plan"
    )


def _get_fatbin_name(fatbin_bytes: bytes) -> str:
    return f"{hash_contents(fatbin_bytes)}.fatbin"


def _get_plan_path(plan: LaunchPlan) -> Path:
    return plan.gpu.plan_subdirectory / get_plan_file_name(plan.signature)


def _get_kernel_directory() -> Path:
    return (get_variant_directory() or get_cache_root()) / "kernels"
