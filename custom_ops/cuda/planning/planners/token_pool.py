"""Plans TokenPool."""

from ....schema import MaskType, TokenPool, TokenPoolKind
from ....schema.cpp import generate_enum, to_constant_name
from ...gpu_spec import GpuSpec
from ..launch_plan import WARP_SIZE, LaunchPlan, Route, make_kernel

_REDUCTION_WARPS = 16


def make_plan(spec: TokenPool, gpu: GpuSpec) -> LaunchPlan:
    warps = 1 if spec.reads_one_token else _REDUCTION_WARPS
    threads = warps * WARP_SIZE
    statement = (
        f"TokenPool<TokenPoolKind, MaskType, TokenPoolKind::{to_constant_name(spec.kind.name)}, "
        f"{spec.input_type.name}, {spec.output_type.name}, {warps}>(arguments).run()"
    )
    kernel = make_kernel(
        "token_pool", "TokenPoolArguments", statement, threads, shared_bytes=4 * threads
    )
    return LaunchPlan(
        spec.signature,
        gpu,
        ("tokens/token_pool.cuh",),
        generate_enum(TokenPoolKind) + generate_enum(MaskType),
        (Route(1, kernel),),
        settings={"block_features": WARP_SIZE},
        size_unit="sequences",
    )
