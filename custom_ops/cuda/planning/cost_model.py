"""Choose kernel variants by row count, from an estimate of their cycles.

The estimate only has to rank variants. Its constants come from data sheets and from instruction
counts, not from timings.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...schema import ARITHMETIC, InputNorm, Linear, OperandKind, Operation
from ..gpu_spec import TURING_FMA_RATE, GpuSpec
from .constants import BLOCK_K_BYTES
from .gemm_variants import (
    GemmVariant,
    GemvVariant,
    LinearVariant,
    MmaVariant,
    WgmmaVariant,
    ceil_div,
    count_column_bytes,
    count_k_blocks,
    count_resident_blocks,
    count_resident_gemv_blocks,
    count_staged_rows,
    get_gemm_n,
    get_operand_size,
    get_operand_type_name,
    get_promotion_interval,
    get_weight_bits,
)

# Row counts at which variants are compared. Each represents the range down to the previous one.
_TOKEN_COUNTS = (16, 32, 64, 128, 192, *range(256, 2048, 128), *range(2048, 4097, 512), 8192, 32768)
_PIXEL_COUNTS = (448, 832, 1600, 3200, 6400, 12800, 25600)  # just above 7 x 7 times a power of two
ROW_COUNTS = tuple(sorted({*_TOKEN_COUNTS, *_PIXEL_COUNTS}))

_DRAIN_CYCLES = 100  # between two wgmma issues, if the first one's accumulators are awaited
_MIN_GAIN = 1.02

_CHEAP_OPERATIONS = (*ARITHMETIC, Operation.RELU, Operation.CLIP, Operation.LEAKY_RELU)


@dataclass(frozen=True)
class CostParameters:
    """In cycles, and bytes per cycle per SM."""

    wgmma_rate: float = 2048  # 16-bit multiply-adds
    load_rate: float = 64  # from L2
    store_rate: float = 32  # to L2, or from another SM
    load_latency: float = 800
    launch_cycles: float = 2000
    cold_start_cycles: float = 1000  # a block that fills an SM overlaps no other kernel
    cluster_start_cycles: float = 500
    cluster_reduction_cycles: float = 800
    block_reduction_cycles: float = 200


DEFAULT_PARAMETERS = CostParameters()


def select_variants(
    spec: Linear, gpu: GpuSpec, candidates: Sequence[GemmVariant], max_variant_count: int
) -> dict[int, GemmVariant]:
    """Maps a first row count to its variant. They are few, since each takes a second to compile."""
    cycles = {
        variant: [estimate_cycles(spec, variant, rows, gpu) for rows in ROW_COUNTS]
        for variant in candidates
    }
    shortlist = _prune_variants(cycles, max_variant_count)
    selected: dict[int, GemmVariant] = {}
    current = None
    for index, previous_row_count in enumerate((0, *ROW_COUNTS[:-1])):
        best = min(shortlist, key=lambda variant: cycles[variant][index])
        if not current or cycles[current][index] > _MIN_GAIN * cycles[best][index]:
            current = selected[previous_row_count + 1] = best
    return selected


def select_gemv_variant(
    spec: Linear, gpu: GpuSpec, candidates: Sequence[GemvVariant]
) -> GemvVariant:
    """The fastest at one row, of those that leave no SM without a block."""
    max_block_n = max(get_gemm_n(spec) // gpu.sm_count, min(v.block_n for v in candidates))
    eligible = (variant for variant in candidates if variant.block_n <= max_block_n)
    return min(eligible, key=lambda variant: estimate_cycles(spec, variant, 1, gpu))


def _prune_variants(
    cycles: dict[GemmVariant, list[float]], max_variant_count: int
) -> list[GemmVariant]:
    """Drops the least useful variant while there are too many or dropping it costs little."""
    ideal = [min(column) for column in zip(*cycles.values(), strict=True)]

    def compute_penalty(variants: list[GemmVariant]) -> float:
        """A high power, so that one large slowdown weighs more than many small ones."""
        columns = zip(ideal, *(cycles[variant] for variant in variants), strict=True)
        return sum((min(variant_cycles) / best) ** 8 for best, *variant_cycles in columns)

    remaining = [
        variant
        for variant, row_cycles in cycles.items()
        if any(map(float.__eq__, row_cycles, ideal))
    ]
    while len(remaining) > 1:
        reduced = min(
            ([v for v in remaining if v is not dropped] for dropped in remaining),
            key=compute_penalty,
        )
        if len(remaining) <= max_variant_count and compute_penalty(
            reduced
        ) > _MIN_GAIN * compute_penalty(remaining):
            break
        remaining = reduced
    return remaining


def estimate_cycles(
    spec: Linear,
    variant: LinearVariant,
    rows: int,
    gpu: GpuSpec,
    costs: CostParameters = DEFAULT_PARAMETERS,
) -> float:
    if isinstance(variant, GemvVariant):
        cycles = _estimate_gemv_cycles(spec, variant, rows, gpu, costs)
    else:
        cycles = _estimate_tiled_cycles(spec, variant, rows, gpu, costs)
    # When memory-bound, the variant with the most slack still wins.
    weight_bytes = count_column_bytes(spec, spec.in_features) * get_gemm_n(spec)
    return costs.launch_cycles + _overlap_cycles(cycles, weight_bytes / gpu.memory_bandwidth)


def _estimate_gemv_cycles(
    spec: Linear, variant: GemvVariant, rows: int, gpu: GpuSpec, costs: CostParameters
) -> float:
    tile_rows = min(rows, count_staged_rows(spec, gpu))
    blocks = ceil_div(rows, tile_rows) * ceil_div(get_gemm_n(spec), variant.block_n)
    waves = ceil_div(blocks, gpu.sm_count)
    load_rate = min(costs.load_rate, gpu.l2_bandwidth * waves / blocks)
    norm_bytes = 4 * (spec.input_norm is not InputNorm.NONE)
    input_bytes = tile_rows * spec.in_features * (spec.input_type.size + norm_bytes)
    block_bytes = variant.block_n * count_column_bytes(spec, spec.in_features) + input_bytes
    # A narrow tile takes as many MMAs as one of 16 columns.
    multiply_adds = variant.block_m * max(variant.block_n, 16) * count_k_blocks(spec) * 64
    mma_cycles = multiply_adds / _get_mma_rate(spec, gpu, is_3xtf32=get_operand_size(spec) == 4)
    # The first weights load during the previous kernel, but a block then waits for its input.
    round_trips = 1 + ceil_div(variant.count_warp_steps(spec), variant.get_stage_count(spec))
    latency = round_trips * costs.load_latency + costs.block_reduction_cycles
    return _overlap_cycles(
        waves * block_bytes / load_rate,
        waves * mma_cycles,
        ceil_div(waves, count_resident_gemv_blocks(spec, tile_rows, gpu)) * latency,
    )


def _estimate_tiled_cycles(
    spec: Linear, variant: GemmVariant, rows: int, gpu: GpuSpec, costs: CostParameters
) -> float:
    row_tiles = ceil_div(rows, variant.cluster_m)
    blocks = row_tiles * ceil_div(get_gemm_n(spec), variant.block_n) * variant.cluster_size
    waves = ceil_div(blocks, gpu.get_usable_sm_count(variant.cluster_size))
    if variant.cluster_size > 4 and waves > 1:
        return math.inf  # the GPU is full already, and a smaller split has a cheaper reduction
    load_rate = min(costs.load_rate, gpu.l2_bandwidth * waves / blocks)
    valid_rows = min(variant.block_m, rows)

    if isinstance(variant, WgmmaVariant):
        return _estimate_wgmma_cycles(spec, variant, gpu, waves, valid_rows, load_rate, costs)
    return _estimate_mma_cycles(spec, variant, gpu, waves, valid_rows, load_rate, costs)


def _estimate_wgmma_cycles(
    spec: Linear,
    variant: WgmmaVariant,
    gpu: GpuSpec,
    waves: int,
    valid_rows: int,
    load_rate: float,
    costs: CostParameters,
) -> float:
    rows, columns = variant.block_m, variant.block_n
    l2_rows = valid_rows + columns / variant.multicast
    k_block = _overlap_cycles(
        _count_multiply_adds(variant) / costs.wgmma_rate,
        rows // 64 * (64 + columns) + (rows + columns) / 2,  # shared memory moves a row a cycle
        BLOCK_K_BYTES * max(l2_rows / load_rate, (valid_rows + columns) / costs.load_rate),
        costs.load_latency / variant.get_max_stages(gpu),
    )
    if interval := get_promotion_interval(variant, spec):
        # Two warpgroups that share a tile hide each other's stalls.
        is_cooperative = variant.is_persistent and not variant.ping_pong
        k_block += (
            (_DRAIN_CYCLES + 2 * variant.accumulators_per_thread)
            / interval
            * (0.25 if is_cooperative else 1)
        )
    mainloop = k_block * ceil_div(count_k_blocks(spec), variant.split_k)
    epilogue = _estimate_epilogue_cycles(spec, variant, valid_rows, costs) / variant.split_k
    if variant.split_k > 1:
        epilogue += costs.cluster_reduction_cycles + valid_rows * columns * 4 / costs.store_rate

    start = costs.cluster_start_cycles * (variant.multicast > 1)
    if not variant.is_persistent:
        stall_cycles = (
            ceil_div(waves, count_resident_blocks(variant, gpu, spec)) * costs.load_latency
        )
        return start + waves * mainloop + ceil_div(waves, 2) * epilogue + stall_cycles
    start += costs.cold_start_cycles + costs.load_latency
    if variant.ping_pong:
        return start + max(waves * mainloop + epilogue, ceil_div(waves, 2) * (mainloop + epilogue))
    return start + waves * (mainloop + epilogue)


def _estimate_mma_cycles(
    spec: Linear,
    variant: MmaVariant,
    gpu: GpuSpec,
    waves: int,
    valid_rows: int,
    load_rate: float,
    costs: CostParameters,
) -> float:
    rows, columns = variant.block_m, variant.block_n
    warps = rows // variant.warp_m * columns // variant.warp_n
    weight_fraction = get_weight_bits(spec) / (8 * get_operand_size(spec))
    # Each warp dequantizes a word per lane and column of a K block, in about 4 instructions.
    dequantization_cycles = warps * variant.warp_n * spec.format.is_block_format
    k_block = _overlap_cycles(
        _count_multiply_adds(variant) / _get_mma_rate(spec, gpu, variant.is_3xtf32),
        _estimate_shared_memory_cycles(spec, variant, gpu),
        dequantization_cycles,
        (valid_rows + columns * weight_fraction) * BLOCK_K_BYTES / load_rate,
        costs.load_latency
        * BLOCK_K_BYTES
        / variant.stage_k_bytes
        / (variant.get_max_stages(gpu) - 1),
    )
    rounds = ceil_div(count_k_blocks(spec) * BLOCK_K_BYTES, variant.stage_k_bytes)
    mainloop = k_block * rounds * variant.stage_k_bytes / BLOCK_K_BYTES
    resident = min(waves, count_resident_blocks(variant, gpu, spec))
    if resident * variant.threads <= 128:  # a scheduler's only warp cannot hide its stalls
        mainloop *= 1.15
    epilogue = _estimate_epilogue_cycles(
        spec, variant, valid_rows, costs
    ) + costs.block_reduction_cycles * (variant.split_k > 1)
    return waves * mainloop + ceil_div(waves, resident) * (costs.load_latency + epilogue)


def _uses_fma(spec: Linear, gpu: GpuSpec) -> bool:
    return gpu.is_turing and get_operand_type_name(spec) in ("F32", "BF16")


def _get_mma_rate(spec: Linear, gpu: GpuSpec, is_3xtf32: bool) -> float:
    """In the unit of `_count_multiply_adds`."""
    if _uses_fma(spec, gpu):
        return TURING_FMA_RATE * get_operand_size(spec) / 2
    return gpu.mma_rate / (3 if is_3xtf32 else 1)


def _estimate_shared_memory_cycles(spec: Linear, variant: MmaVariant, gpu: GpuSpec) -> int:
    """Of a K block. Shuffles use the same crossbar: a row a cycle, half on sm_75."""
    warps = variant.block_m // variant.warp_m * variant.block_n // variant.warp_n
    shuffles = (4 * variant.warp_m + 8 * variant.warp_n) * _uses_fma(spec, gpu)
    rows = warps * (variant.warp_m + variant.warp_n + shuffles) + variant.block_m + variant.block_n
    return rows * (2 if gpu.is_turing else 1)


def _count_multiply_adds(variant: GemmVariant) -> int:
    """In one K block. TF32 has half the values in it at half the rate, and e4m3 twice at twice."""
    return variant.block_m * variant.block_n * BLOCK_K_BYTES // 2


def _estimate_epilogue_cycles(
    spec: Linear, variant: GemmVariant, valid_rows: int, costs: CostParameters
) -> float:
    instructions = 2 + sum(2 if op.operation in _CHEAP_OPERATIONS else 10 for op in spec.epilogue)
    instructions += spec.out_features % 2  # an odd width takes a store for every value
    # Four threads store side by side, and a part of a 32-byte sector costs as much as all of it.
    size = spec.output_type.size
    output_bytes = size * max(1, 8 // (math.gcd(spec.out_features, 8) * size))
    value_bytes = output_bytes + sum(
        op.operand_type.size
        for op in spec.epilogue
        if op.operand_type and op.kind is OperandKind.TENSOR
    )
    issue_cycles = variant.block_m * instructions / 128  # four schedulers, a warp each cycle
    outputs = variant.block_n / (2 if spec.is_gated else 1)
    return outputs * _overlap_cycles(issue_cycles, valid_rows * value_bytes / costs.store_rate)


def _overlap_cycles(*cycles: float) -> float:
    """Functional units that work concurrently still delay each other slightly."""
    return 0.9 * max(cycles) + 0.1 * sum(cycles)
