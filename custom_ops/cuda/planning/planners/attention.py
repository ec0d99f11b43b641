"""Plans Attention: the query tile grows with the number of queries to distribute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ....nodes import to_numpy_dtype
from ....schema import (
    Attention,
    CachedAttention,
    CacheKind,
    Causality,
    ElementType,
    MaskKind,
    Shapes,
)
from ...gpu_spec import GpuSpec
from ..gemm_variants import ceil_div
from ..launch_plan import (
    INDEX_TYPE_NAMES,
    UNTUNED,
    WARP_SIZE,
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    apply_tuned_choices,
    generate_entry_point,
)

_MMA_M = 16  # the rows of one mma.sync
_STAGE_BYTES = 32 * 1024  # of keys and values: two stages and the queries fit in a block on any GPU
_MAX_NARROW_HEAD = 128  # a wider head's accumulators take most of a thread's registers
_MAX_BIAS_SHARED_BYTES = 48 * 1024  # several blocks per SM hide the latency of its single stage

_PROBLEM = """
struct Problem {{
  using Element = {element};
  using MaskValue = {mask_value};
  static constexpr MaskMode kMask = MaskMode::k{mask};
  static constexpr int {constants};
}};
"""


@dataclass(frozen=True)
class AttentionConfig:
    """The compile-time configuration of the attention kernel."""

    instruction: str  # mma or wgmma
    block_m: int
    block_n: int  # keys per pipeline stage
    head_dim: int  # the head size, padded
    min_blocks_per_sm: int  # for the launch bounds
    warp_m: int = _MMA_M
    split_count: int = 1  # warps that share their queries, and each take a part of a stage's keys
    is_3xtf32: bool = False
    stage_count: int = 2

    @property
    def name(self) -> str:
        split = f"_split{self.split_count}" if self.split_count > 1 else ""
        return f"{self.instruction}_{self.block_m}x{self.block_n}{split}{'_exact' * self.is_3xtf32}"

    @property
    def threads(self) -> int:
        return self.block_m // self.warp_m * self.split_count * WARP_SIZE

    @property
    def partial_bytes(self) -> int:
        """The size of a tile's partial accumulators in a key split; 0 if it cannot be split."""
        return self.block_m * (self.head_dim + 8) * 4 if self.block_m == _MMA_M else 0


def make_plan(spec: Attention, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    is_float32 = spec.output_type is ElementType.F32
    configs_3xtf32 = select_configs(spec, gpu, is_3xtf32=True) if is_float32 else {}
    configs = apply_tuned_choices(select_configs(spec, gpu), list_candidates(spec, gpu), tuned)
    return assemble_plan(spec, gpu, configs, configs_3xtf32)


def list_candidates(spec: Attention, gpu: GpuSpec) -> list[AttentionConfig]:
    """The cost model's configurations, and for wgmma alternatives with another `block_n`."""
    modelled = list(select_configs(spec, gpu).values())
    alternatives = []
    if _has_no_score_tile(spec) and modelled[-1].instruction == "wgmma":
        if modelled[-1].head_dim == 64:
            alternatives = [
                AttentionConfig("wgmma", 64, 64, 64, 4),
                AttentionConfig("wgmma", 128, 128, 64, 1),
            ]
        elif modelled[-1].head_dim == 128:
            alternatives = [AttentionConfig("wgmma", 128, 64, 128, 1)]
    names = {config.name for config in modelled}
    return modelled + [config for config in alternatives if config.name not in names]


def get_route_size(spec: Attention, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0]) // spec.head_size


def assemble_plan(
    spec: Attention,
    gpu: GpuSpec,
    configs: Mapping[int, AttentionConfig],
    configs_3xtf32: Mapping[int, AttentionConfig],
) -> LaunchPlan:
    """Both mappings are keyed by the first query count, over all heads, that selects an entry."""
    constants = _format_constants(
        kHeadDim=spec.head_size,
        kHasBias=spec.has_bias or spec.is_disentangled,
        kMasksQueries=spec.masks_queries,
        kIsCausal=spec.causal is not Causality.NONE,
        kFillReplaces=spec.fill_replaces,
        kZerosNanRows=spec.zeros_nan_rows,
        kHasWindow=bool(spec.sliding_window),
        kHasSoftcap=bool(spec.softcap),
        kHasLengths=isinstance(spec, CachedAttention) and spec.cache is CacheKind.LENGTHS,
    )
    problem = _PROBLEM.format(
        element=spec.output_type.name,
        mask_value=INDEX_TYPE_NAMES[spec.mask_type],
        mask=spec.mask.title().replace("_", ""),
        constants=constants,
    )
    plan = LaunchPlan(
        spec.signature,
        gpu,
        tuple(
            f"attention/{t.instruction}_gemms.cuh"
            for t in (*configs.values(), *configs_3xtf32.values())
        ),
        problem,
        tuple(Route(size, _make_kernel(spec, config)) for size, config in configs.items()),
        tuple(Route(size, _make_kernel(spec, config)) for size, config in configs_3xtf32.items()),
        {"mask_bytes": to_numpy_dtype(spec.mask_type).itemsize},
        size_unit="queries in all heads",
    )
    if not spec.is_disentangled:
        return plan
    modes = (False, True) if configs_3xtf32 else (False,)
    return replace(
        plan,
        headers=(*plan.headers, "attention/disentangled_bias.cuh"),
        helper_kernels=tuple(_make_bias_kernel(spec, is_3xtf32) for is_3xtf32 in modes),
    )


def select_configs(
    spec: Attention, gpu: GpuSpec, is_3xtf32: bool = False
) -> dict[int, AttentionConfig]:
    """A larger `block_m` reads the keys less often, but only pays while the grid fills the GPU."""
    is_16_bit = spec.output_type is not ElementType.F32
    is_wide = spec.head_size > _MAX_NARROW_HEAD
    padding = 64 if is_wide else 32
    head_dim = ceil_div(spec.head_size, padding) * padding
    keys_per_stage = _STAGE_BYTES // (2 * head_dim * spec.output_type.size)
    max_block_n = min(128, 1 << keys_per_stage.bit_length() - 1)
    # 3xTF32 has twice the accumulators.
    block_n = max(16, min(max_block_n, 64) // (2 if is_3xtf32 else 1))
    has_no_score_tile = _has_no_score_tile(spec)

    split_count = min(4, max_block_n // 16)
    small = AttentionConfig(
        "mma", _MMA_M, max_block_n, head_dim, 2, split_count=split_count, is_3xtf32=is_3xtf32
    )
    medium = AttentionConfig(
        "mma", 64, block_n, head_dim, 3 if is_16_bit and head_dim <= 64 else 2, is_3xtf32=is_3xtf32
    )
    if gpu.is_turing:
        # One stage in shared memory. The other takes 32 registers of a thread in the larger tiles.
        small = replace(small, stage_count=1)
        block_n = max(16, min(max_block_n // 2, 64))
        medium = replace(medium, block_n=block_n, min_blocks_per_sm=2, stage_count=1)
    large = None
    if is_wide and gpu.has_wgmma and is_16_bit:
        medium, large = (AttentionConfig("wgmma", rows, 64, head_dim, 1) for rows in (64, 128))
    elif is_wide:
        if count_shared_bytes(spec, medium) > gpu.get_shared_budget():
            medium = replace(medium, block_m=32)
    # With smaller heads the exponentials take longer than the GEMMs, even on mma.sync.
    elif gpu.has_wgmma and is_16_bit and head_dim > 64:
        medium, large = (
            AttentionConfig("wgmma", 64, 64, 128, 2),
            AttentionConfig("wgmma", 128, 128, 128, 1),
        )
    elif gpu.has_wgmma and is_16_bit and head_dim == 64:
        has_spare_registers = has_no_score_tile and not (spec.sliding_window or spec.softcap)
        medium = AttentionConfig("wgmma", 64, 128 if has_spare_registers else 64, 64, 3)
        large = AttentionConfig("wgmma", 128, 64, 64, 2) if has_no_score_tile else None
    elif has_no_score_tile and head_dim <= 64 and not is_3xtf32:
        large = replace(medium, block_m=128, min_blocks_per_sm=2, warp_m=32)

    first_sizes = 1, small.block_m * gpu.sm_count + 1, 3 * 64 * gpu.sm_count + 1
    tiles = zip(first_sizes, (small, medium, large), strict=True)
    return {s: t for s, t in tiles if t and count_shared_bytes(spec, t) <= gpu.get_shared_budget()}


def _has_no_score_tile(spec: Attention) -> bool:
    """A bias or a full mask costs each warp the registers for a tile of it."""
    return not (spec.has_bias or spec.is_disentangled) and spec.mask is not MaskKind.FULL


def count_shared_bytes(spec: Attention, config: AttentionConfig) -> int:
    row_bytes = config.head_dim * spec.output_type.size
    storage_bytes = 16 * config.block_m + 8 * config.block_n + 128  # addresses, addends and votes
    return (config.block_m + 2 * config.stage_count * config.block_n) * row_bytes + storage_bytes


def _make_kernel(spec: Attention, config: AttentionConfig) -> Kernel:
    mainloop = f"{config.instruction.title()}AttentionGemms"
    statement = f"FlashAttention<Problem, {config.name}, {mainloop}>(arguments).run()"
    shared_bytes = count_shared_bytes(spec, config)
    return make_config_kernel(config.name, config, "AttentionArguments", statement, shared_bytes)


def _make_bias_kernel(spec: Attention, is_3xtf32: bool) -> Kernel:
    """A larger tile loads fewer rows per element. It holds two table rows for each of its own."""
    head_dim = ceil_div(spec.head_size, 32) * 32
    sizes = {
        side: 3 * side * head_dim * spec.output_type.size + side * (side + 8) * 4
        for side in (_MMA_M, 32, 64)
    }
    side = max((side for side in sizes if sizes[side] <= _MAX_BIAS_SHARED_BYTES), default=_MMA_M)
    config = AttentionConfig("mma", side, 2 * side, head_dim, 4, is_3xtf32=is_3xtf32)
    name = "bias" + "_exact" * is_3xtf32
    statement = f"DisentangledBias<Problem, {name}>(arguments).run()"
    return make_config_kernel(name, config, "DisentangledBiasArguments", statement, sizes[side])


def make_config_kernel(
    name: str, config: AttentionConfig, arguments: str, statement: str, shared_bytes: int
) -> Kernel:
    """`statement` can use `config` as the struct `name`."""
    constants = _format_constants(
        kBlockM=config.block_m,
        kBlockN=config.block_n,
        kHeadDimPadded=config.head_dim,
        kWarpM=config.warp_m,
        kSplits=config.split_count,
        kIs3xTf32=config.is_3xtf32,
        kThreads=config.threads,
        kSharedBytes=shared_bytes,
        kPartialBytes=config.partial_bytes,
    )
    symbol = f"onnxopt_attention_{name}"
    return Kernel(
        name,
        symbol,
        f"\nstruct {name} {{\n  static constexpr int {constants};\n}};\n"
        + generate_entry_point(
            symbol, arguments, statement, config.threads, config.min_blocks_per_sm
        ),
        config.threads,
        shared_bytes,
        settings={
            "rows": config.block_m,
            "keys": config.block_n,
            "partial_bytes": config.partial_bytes,
        },
    )


def _format_constants(**values: int) -> str:
    return ", ".join(f"{name} = {value:d}" for name, value in values.items())
