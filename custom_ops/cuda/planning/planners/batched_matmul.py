"""Plans BatchedMatMul. Its sizes are not in its signature, so all plans have the same routes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....schema import BatchedMatMul, ElementType, Shapes
from ...gpu_spec import GpuSpec
from ..gemm_variants import (
    GemmVariant,
    MmaVariant,
    WgmmaVariant,
    get_min_blocks_per_sm,
    get_shared_bytes,
)
from ..launch_plan import (
    UNTUNED,
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    generate_entry_point,
)
from .gemm import generate_config, generate_problem

# From the smallest tile up.
VARIANTS = (
    MmaVariant(16, 32, 256, 16, 32, split_k=4, blocks_per_sm=4),
    MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=2),
    MmaVariant(128, 128, 64, 64, 64, blocks_per_sm=2),
)
VARIANTS_3XTF32 = (
    MmaVariant(16, 32, 256, 16, 32, split_k=4, blocks_per_sm=4, is_3xtf32=True),
    MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=2, is_3xtf32=True),
)
# Each is selected above this many outputs per SM.
WGMMA_VARIANTS = {
    WgmmaVariant(64, 64): 64 * 64 // 4,
    WgmmaVariant(64, 128): 64 * 64,
    WgmmaVariant(128, 128, 2, ping_pong=True): 2 * 64 * 128,
    WgmmaVariant(128, 128, 2, ping_pong=True, multicast=2): 2 * 128 * 128,
}
_MAX_SETTING = 2**40
_WGMMA_CONDITION = ", in place of mma if the columns are a multiple of 4"


def make_plan(spec: BatchedMatMul, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    """Tuned choices override the routes, which still serve the shapes that a choice cannot."""
    modelled = assemble_plan(spec, gpu, *_select_variants(spec, gpu))
    names = [kernel.name for kernel in modelled.kernels]
    settings: dict[str, int] = {}
    notes = []
    for index, (sizes, name) in enumerate(sorted(tuned.items(), key=lambda item: item[0].start)):
        last = min(sizes.stop - 1, _MAX_SETTING)
        entry = {"first": sizes.start, "last": last, "kernel": names.index(name)}
        settings |= {f"tuned_{index}_{key}": value for key, value in entry.items()}
        notes.append(f"{name}: {sizes.start}-{last} outputs, as tuned")
    return replace(modelled, settings=settings, notes=tuple(notes))


def list_candidates(spec: BatchedMatMul, gpu: GpuSpec) -> list[GemmVariant]:
    return list(_select_variants(spec, gpu)[0].values())


def get_route_size(spec: BatchedMatMul, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0])


def _select_variants(
    spec: BatchedMatMul, gpu: GpuSpec
) -> tuple[dict[int, GemmVariant], Mapping[int, GemmVariant]]:
    def key_by_output_count(configs: Sequence[MmaVariant]) -> dict[int, MmaVariant]:
        """A larger tile takes over once the one before it would have three waves or more."""
        wave = [0, *(v.block_m * v.block_n * gpu.sm_count for v in configs[:-1])]
        return {3 * outputs + 1: variant for outputs, variant in zip(wave, configs, strict=True)}

    variants_3xtf32 = (
        key_by_output_count(VARIANTS_3XTF32) if spec.input_type is ElementType.F32 else {}
    )
    variants: dict[int, GemmVariant] = {**key_by_output_count(VARIANTS)}
    # wgmma can transpose only 16-bit values.
    if gpu.has_wgmma and (spec.transpose_right or spec.input_type.size == 2):
        variants |= {
            outputs_per_sm * gpu.sm_count + 1: v for v, outputs_per_sm in WGMMA_VARIANTS.items()
        }
    return variants, variants_3xtf32


def assemble_plan(
    spec: BatchedMatMul,
    gpu: GpuSpec,
    variants: Mapping[int, GemmVariant],
    variants_3xtf32: Mapping[int, GemmVariant],
) -> LaunchPlan:
    """Both mappings are keyed by the first output count that selects a variant."""
    has_wgmma = any(isinstance(variant, WgmmaVariant) for variant in variants.values())
    return LaunchPlan(
        spec.signature,
        gpu,
        ("gemm/batched_loader.cuh", *["gemm/batched_tma_loader.cuh"] * has_wgmma),
        generate_problem(spec, f"BatchedExtents<{spec.transpose_right:d}>", vector_size=2),
        tuple(_make_route(size, variants[size], gpu) for size in sorted(variants)),
        tuple(_make_route(size, variants_3xtf32[size], gpu) for size in sorted(variants_3xtf32)),
        size_unit="outputs",
    )


def _make_route(size: int, variant: GemmVariant, gpu: GpuSpec) -> Route:
    condition = _WGMMA_CONDITION if isinstance(variant, WgmmaVariant) else ""
    return Route(size, _make_kernel(variant, gpu), condition)


def _make_kernel(variant: GemmVariant, gpu: GpuSpec) -> Kernel:
    symbol = f"onnxopt_batched_{variant.name}"
    uses_tma = isinstance(variant, WgmmaVariant)
    problem = "WithVectorSize4<Problem>" if uses_tma else "Problem"
    loader = "BatchedTmaLoader" if uses_tma else "BatchedLoader"
    statement = f"{variant.template}<{problem}, {variant.name}, {loader}>(arguments).run()"
    entry = generate_entry_point(
        symbol,
        "BatchedGemmArguments",
        statement,
        variant.threads,
        get_min_blocks_per_sm(variant, gpu),
    )
    return Kernel(
        variant.name,
        symbol,
        generate_config(variant, gpu) + entry,
        variant.threads,
        get_shared_bytes(variant, gpu),
        variant.cluster_size,
        variant.is_persistent,
        {
            "tile_rows": variant.cluster_m,
            "tile_columns": variant.block_n,
            "input_box": variant.block_m if uses_tma else 0,
        },
    )
