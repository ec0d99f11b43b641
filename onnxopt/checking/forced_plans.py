"""Launch plans that run one kernel variant at every size, from the fatbin of the cached plan."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec
from onnxopt.custom_ops.cuda.jit.compiler import compile_all
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plans
from onnxopt.custom_ops.cuda.planning.launch_plan import LaunchPlan, Route
from onnxopt.custom_ops.cuda.planning.tuned_choices import make_candidate_plan
from onnxopt.custom_ops.schema import Op

# A global pool takes two stages once an image has more than four times `block_pixels` pixels.
_GLOBAL_POOL_BLOCK_PIXELS = {"global_pool": 2**30, "global_pool_to_parts": 1}


@dataclass(frozen=True)
class ForcedVariant:
    name: str
    plan: LaunchPlan
    fatbin: Path
    tile_rows: int | None  # of a GEMM: with this many rows, every warp has work


def list_forced_variants(spec: Op, gpu_spec: GpuSpec) -> list[ForcedVariant]:
    """Every variant of the node's plan and of its dependencies' plans, unless there is only one."""
    plans = make_plans([spec], gpu_spec)
    fatbins = compile_all([plan.source for plan in plans], f"sm_{gpu_spec.compute_capability}")
    variants: list[ForcedVariant] = []
    for plan, fatbin in zip(plans, fatbins, strict=True):
        tile_rows = {kernel.name: kernel.settings.get("cluster_rows") for kernel in plan.kernels}
        is_node_plan = plan.signature == spec.signature
        if len(forced_plans := dict(_force_variants(spec, plan))) > 1:
            variants += (
                ForcedVariant(name, forced, fatbin, tile_rows[name] if is_node_plan else None)
                for name, forced in forced_plans.items()
            )
    return variants


def _force_variants(spec: Op, plan: LaunchPlan) -> Iterator[tuple[str, LaunchPlan]]:
    if "block_pixels" in plan.settings:
        for name, pixels in _GLOBAL_POOL_BLOCK_PIXELS.items():
            yield name, replace(plan, settings={**plan.settings, "block_pixels": pixels})
        return
    # BatchedMatMul's tuned settings are indices into the kernels, which a forced plan renumbers.
    settings = {key: value for key, value in plan.settings.items() if not key.startswith("tuned_")}
    for route in _get_distinct_routes((*plan.routes, *plan.routes_3xtf32)):
        if route.condition:  # the other routes must stay, for shapes that this kernel cannot run
            yield route.kernel.name, make_candidate_plan(spec, plan.gpu, route.kernel.name)
        else:
            routes = (Route(1, route.kernel),)
            routes_3xtf32 = routes if plan.routes_3xtf32 else ()
            forced = replace(plan, routes=routes, routes_3xtf32=routes_3xtf32, settings=settings)
            yield route.kernel.name, replace(forced, fallbacks=())


def _get_distinct_routes(routes: Iterable[Route]) -> Iterable[Route]:
    return {route.kernel.name: route for route in routes}.values()
