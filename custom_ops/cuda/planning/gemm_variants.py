"""The compile-time configurations of the GEMM kernels, and the resources that each needs."""

from dataclasses import dataclass
from typing import ClassVar

from ...schema import INT8_BLOCK, Format, Linear, ZeroPointType
from ..gpu_spec import GpuSpec
from .constants import BLOCK_K_BYTES, VECTOR_BYTES

_FP8_PROMOTION_INTERVAL = 4  # K blocks that the tensor cores accumulate between promotions
_REGISTERS_PER_SM = 2**16
_PORTABLE_SHARED_BYTES = 99 * 1024  # the most that sm_86, sm_89 and sm_120 give a block
_GEMV_STEP_BYTES = 4 * VECTOR_BYTES  # of one packed column: kChunksPerStep in block_layout.h
_GEMV_FIXED_SHARED_BYTES = 4096 + 128  # the warps' accumulators and the norm's partial sums
# The formats whose input is quantized too, and the input's type in the kernels.
BYTE_OPERAND_TYPES = {Format.FP8: "E4M3", Format.INT8: "S8", Format.AFFINE8: "U8"}
ZERO_POINT_SIZES = {ZeroPointType.NONE: 0, ZeroPointType.U8: 1, ZeroPointType.F32: 4}


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def get_gemm_n(spec: Linear) -> int:
    return spec.out_features * (2 if spec.is_gated else 1)


def get_operand_size(spec: Linear) -> int:
    """In bytes, of the elements that the tensor cores multiply."""
    return 1 if spec.format in BYTE_OPERAND_TYPES else spec.weight_type.size


def get_operand_type_name(spec: Linear) -> str:
    return BYTE_OPERAND_TYPES.get(spec.format, spec.weight_type.name)


def get_weight_bits(spec: Linear) -> int:
    """Of an element in device memory, without a block format's scales."""
    return spec.block_layout.bits if spec.format.is_block_format else 8 * get_operand_size(spec)


def count_column_bytes(spec: Linear, features: int) -> int:
    """The device memory of that many features of one column, with their scales and zero points."""
    value_bytes = ceil_div(features * get_weight_bits(spec), 8)
    if not spec.format.is_block_format:
        return value_bytes
    parameter_bytes = spec.scale_type.size + ZERO_POINT_SIZES[spec.zero_point_type]
    return value_bytes + ceil_div(features, spec.block_size) * parameter_bytes


def count_k_blocks(spec: Linear) -> int:
    return ceil_div(spec.in_features * get_operand_size(spec), BLOCK_K_BYTES)


@dataclass(frozen=True)
class WgmmaVariant:
    """A configuration of the wgmma GEMM.

    Two warpgroups fill an SM and loop over tiles. A block of one warpgroup takes a single tile and
    half an SM, so the next kernel can start beside it and load its weights.
    """

    header: ClassVar[str] = "gemm/wgmma_gemm.cuh"
    template: ClassVar[str] = "WgmmaGemm"
    is_3xtf32: ClassVar[bool] = False

    block_m: int
    block_n: int
    warpgroups: int = 1
    ping_pong: bool = False  # warpgroups take tiles in turn, hiding each other's epilogues
    multicast: int = 1  # blocks, stacked along M, that share each load of the weight
    split_k: int = 1  # blocks that each accumulate a part of K

    @property
    def name(self) -> str:
        parts = [f"wgmma_{self.block_m}x{self.block_n}"]
        if self.warpgroups > 1:
            parts.append("pingpong" if self.ping_pong else "cooperative")
        if self.multicast > 1:
            parts.append("multicast")
        if self.split_k > 1:
            parts.append(f"split{self.split_k}")
        return "_".join(parts)

    @property
    def is_persistent(self) -> bool:
        return self.warpgroups > 1

    @property
    def threads(self) -> int:
        return 384 if self.is_persistent else 192

    @property
    def cluster_size(self) -> int:
        return self.multicast * self.split_k

    @property
    def cluster_m(self) -> int:
        return self.block_m * self.multicast

    @property
    def blocks_per_sm(self) -> int:
        return 1 if self.is_persistent else 2

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * BLOCK_K_BYTES + 16  # with its two mbarriers

    def get_max_stages(self, gpu: GpuSpec) -> int:
        return min(8, gpu.get_shared_budget(self.blocks_per_sm) // self.stage_bytes)

    @property
    def accumulators_per_thread(self) -> int:
        return self.block_m * self.block_n // (128 if self.ping_pong else 128 * self.warpgroups)

    def get_constants(self) -> dict[str, int]:
        return {
            "kWarpgroups": self.warpgroups,
            "kIsPingPong": self.ping_pong,
            "kMulticast": self.multicast,
        }


@dataclass(frozen=True)
class MmaVariant:
    """A configuration of the mma.sync GEMM."""

    header: ClassVar[str] = "gemm/mma_gemm.cuh"
    template: ClassVar[str] = "MmaGemm"
    is_persistent: ClassVar[bool] = False
    cluster_size: ClassVar[int] = 1

    block_m: int
    block_n: int
    stage_k_bytes: int
    warp_m: int
    warp_n: int
    split_k: int = 1  # sets of warps that each accumulate a part of every stage
    blocks_per_sm: int = 1  # where shared memory allows
    is_3xtf32: bool = False  # float32's full accuracy, from three TF32 MMAs

    @property
    def name(self) -> str:
        split = f"_split{self.split_k}" if self.split_k > 1 else ""
        return f"mma_{self.block_m}x{self.block_n}{split}{'_exact' if self.is_3xtf32 else ''}"

    @property
    def threads(self) -> int:
        return 32 * self.split_k * self.block_m * self.block_n // (self.warp_m * self.warp_n)

    @property
    def cluster_m(self) -> int:
        return self.block_m

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.stage_k_bytes

    def get_max_stages(self, gpu: GpuSpec, scale_bytes: int = 0) -> int:
        if gpu.is_turing:
            return 2  # a third is in registers
        budget = _get_portable_budget(gpu, self.blocks_per_sm)
        return max(3, min(5, budget // (self.stage_bytes + scale_bytes)))

    def get_constants(self) -> dict[str, int]:
        return {
            "kStageKBytes": self.stage_k_bytes,
            "kWarpM": self.warp_m,
            "kWarpN": self.warp_n,
            "kIs3xTf32": self.is_3xtf32,
        }


@dataclass(frozen=True)
class GemvVariant:
    """A configuration of the few-row GEMM, which also normalizes and converts its input.

    A warp multiplies 16 columns, and the warps that are left over split K. A block stages whole
    rows of the input in shared memory, so with a long K its tile has fewer than `block_m` rows.
    """

    header: ClassVar[str] = "gemm/gemv.cuh"
    template: ClassVar[str] = "Gemv"
    is_persistent: ClassVar[bool] = False
    is_3xtf32: ClassVar[bool] = False  # it serves both values of use_tf32
    cluster_size: ClassVar[int] = 1
    block_m: ClassVar[int] = 8
    cluster_m: ClassVar[int] = 8
    threads: ClassVar[int] = 256

    block_n: int

    @property
    def name(self) -> str:
        return f"gemv_{self.block_m}x{self.block_n}"

    @property
    def split_k(self) -> int:
        return self.threads // 32 // ceil_div(self.block_n, 16)

    def count_warp_steps(self, spec: Linear) -> int:
        return ceil_div(_count_gemv_steps(spec), self.split_k)

    def get_stage_count(self, spec: Linear) -> int:
        """The steps whose weights a warp holds in registers, which must hold any scales too."""
        steps = self.count_warp_steps(spec)
        max_steps = (4 if spec.format.is_block_format else 8) // (1 if self.block_n < 16 else 2)
        if steps > max_steps and get_operand_size(spec) == 4:
            max_steps = min(max_steps, 4)  # a longer loop of 3xTF32 would spill
        return min(steps, max_steps)


def _count_gemv_steps(spec: Linear) -> int:
    return ceil_div(spec.in_features * get_weight_bits(spec), 8 * _GEMV_STEP_BYTES)


def get_staged_row_bytes(spec: Linear) -> int:
    """An odd multiple of 64, which puts adjacent rows in different banks."""
    step_bytes = _GEMV_STEP_BYTES * 8 * get_operand_size(spec) // get_weight_bits(spec)
    return _count_gemv_steps(spec) * step_bytes | 64


def count_staged_rows(spec: Linear, gpu: GpuSpec) -> int:
    """The rows of the few-row GEMM's tile."""
    budget = _get_portable_budget(gpu) - _GEMV_FIXED_SHARED_BYTES
    return min(GemvVariant.block_m, budget // get_staged_row_bytes(spec))


def get_gemv_blocks_per_sm(spec: Linear) -> int:
    """A third block lets the next kernel start, unless dequantization needs its registers."""
    is_costly = get_operand_size(spec) == 4 or spec.zero_point_type is not ZeroPointType.NONE
    return 2 if spec.format.is_block_format and is_costly else 3


def get_gemv_shared_bytes(spec: Linear, rows: int) -> int:
    return _GEMV_FIXED_SHARED_BYTES + rows * get_staged_row_bytes(spec)


GemmVariant = WgmmaVariant | MmaVariant
LinearVariant = GemmVariant | GemvVariant

GEMV_VARIANTS = tuple(map(GemvVariant, (4, 8, 16, 32, 64, 128)))

WGMMA_VARIANTS = (
    WgmmaVariant(64, 32),
    WgmmaVariant(64, 64),
    WgmmaVariant(64, 96),
    WgmmaVariant(64, 128),
    WgmmaVariant(64, 96, multicast=2),
    WgmmaVariant(64, 128, multicast=2),
    WgmmaVariant(64, 32, split_k=2),
    WgmmaVariant(64, 32, split_k=4),
    WgmmaVariant(64, 64, split_k=2),
    WgmmaVariant(64, 64, split_k=4),
    WgmmaVariant(64, 64, split_k=6),
    WgmmaVariant(64, 64, split_k=8),
    WgmmaVariant(64, 128, split_k=2),
    WgmmaVariant(64, 128, split_k=4),
    WgmmaVariant(128, 64, 2),
    WgmmaVariant(128, 96, 2),
    WgmmaVariant(128, 128, 2),
    WgmmaVariant(128, 192, 2),
    WgmmaVariant(128, 256, 2),
    WgmmaVariant(256, 64, 2),
    WgmmaVariant(128, 192, 2, multicast=2),
    WgmmaVariant(128, 256, 2, multicast=2),
    WgmmaVariant(128, 96, 2, ping_pong=True),
    WgmmaVariant(128, 128, 2, ping_pong=True),
    WgmmaVariant(128, 128, 2, ping_pong=True, multicast=2),
)

MMA_VARIANTS = (
    MmaVariant(16, 32, 512, 16, 32, split_k=4),
    MmaVariant(32, 32, 512, 32, 32, split_k=4),
    MmaVariant(32, 128, 128, 32, 32, blocks_per_sm=2),
    MmaVariant(64, 32, 256, 32, 32, split_k=2),
    MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=2),
    MmaVariant(128, 64, 128, 64, 32, blocks_per_sm=2),
    MmaVariant(128, 128, 64, 64, 64, blocks_per_sm=2),
    MmaVariant(128, 256, 64, 64, 64),
)

# These keep two accumulators for every output, so larger warp tiles would not fit in registers.
VARIANTS_3XTF32 = (
    MmaVariant(16, 32, 512, 16, 32, split_k=4, is_3xtf32=True),
    MmaVariant(32, 32, 512, 32, 32, split_k=4, is_3xtf32=True),
    MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=2, is_3xtf32=True),
    MmaVariant(128, 64, 128, 32, 32, is_3xtf32=True),
)

# int8 on sm_75 fits only small warp tiles, and this gives an SM eight of them.
INT8_VARIANTS = (MmaVariant(64, 128, 64, 32, 32),)

_FAMILIES: tuple[tuple[LinearVariant, ...], ...] = (
    WGMMA_VARIANTS,
    MMA_VARIANTS,
    VARIANTS_3XTF32,
    INT8_VARIANTS,
    GEMV_VARIANTS,
)
VARIANTS = {variant.name: variant for family in _FAMILIES for variant in family}


def get_variant_family(spec: Linear, gpu: GpuSpec) -> tuple[GemmVariant, ...]:
    """wgmma cannot dequantize a weight or scale its blocks."""
    if spec.format is Format.INT8:
        return *MMA_VARIANTS, *INT8_VARIANTS
    return WGMMA_VARIANTS if gpu.has_wgmma and not spec.format.is_block_format else MMA_VARIANTS


def can_run(variant: LinearVariant, spec: Linear, gpu: GpuSpec) -> bool:
    if isinstance(variant, GemvVariant):
        return spec.format not in BYTE_OPERAND_TYPES and count_staged_rows(spec, gpu) > 0
    if spec.format.is_block_format and not _can_dequantize(variant, spec):
        return False
    if spec.format is Format.INT8:
        return _can_scale_blocks(variant, spec, gpu)
    if isinstance(variant, WgmmaVariant):
        fits = not get_promotion_interval(variant, spec) or variant.accumulators_per_thread <= (
            96 if variant.is_persistent else 64
        )
        return gpu.has_wgmma and variant.split_k <= count_k_blocks(spec) and fits
    if variant in INT8_VARIANTS:
        return False
    if spec.format is Format.FP8 and variant.warp_m * variant.warp_n > 64 * 32:
        return False  # it would need a second set of accumulators
    return get_operand_size(spec) == 4 or not variant.is_3xtf32


def _can_dequantize(variant: GemmVariant, spec: Linear) -> bool:
    """wgmma reads the weight from shared memory only. A stage must hold whole packed vectors."""
    return isinstance(variant, MmaVariant) and (
        variant.stage_k_bytes // get_operand_size(spec) * get_weight_bits(spec) >= 8 * VECTOR_BYTES
    )


def _can_scale_blocks(variant: GemmVariant, spec: Linear, gpu: GpuSpec) -> bool:
    """Every two instructions' sums are scaled into a second set of accumulators.

    wgmma would have to drain that often.
    """
    return (
        isinstance(variant, MmaVariant)
        and not variant.is_3xtf32
        and variant.warp_m * variant.warp_n <= (32 if gpu.is_turing else 64) * 32
        and get_shared_bytes(variant, gpu, spec) <= _get_portable_budget(gpu)
    )


def _get_portable_budget(gpu: GpuSpec, blocks_per_sm: int = 1) -> int:
    return min(gpu.get_shared_budget(blocks_per_sm), _PORTABLE_SHARED_BYTES)


def get_promotion_interval(variant: GemmVariant, spec: Linear) -> int:
    """After how many K blocks wgmma's accumulators are added to float32 registers; 0 for never."""
    is_long = (
        isinstance(variant, WgmmaVariant)
        and count_k_blocks(spec) > _FP8_PROMOTION_INTERVAL * variant.split_k
    )
    return _FP8_PROMOTION_INTERVAL if spec.format is Format.FP8 and is_long else 0


def get_stage_count(variant: GemmVariant, gpu: GpuSpec, spec: Linear | None = None) -> int:
    """A non-persistent block needs no more stages than its K fills.

    The shared memory that it leaves lets more blocks run at once, including the next kernel's.
    """
    max_stages = variant.get_max_stages(gpu)
    if spec is None or variant.is_persistent:
        return max_stages
    if isinstance(variant, MmaVariant):
        return min(
            variant.get_max_stages(gpu, _count_scale_bytes(variant, spec)),
            max(3, ceil_div(count_k_blocks(spec) * BLOCK_K_BYTES, variant.stage_k_bytes) + 1),
        )
    # The partial accumulators of split-K reuse two stages.
    return min(
        max_stages, max(ceil_div(count_k_blocks(spec), variant.split_k), min(variant.split_k, 2))
    )


def _count_scale_bytes(variant: GemmVariant, spec: Linear) -> int:
    """Of an int8 stage: a float for each block of the weight, and each vector of the input."""
    if spec.format is not Format.INT8 or not isinstance(variant, MmaVariant):
        return 0
    k_bytes = variant.stage_k_bytes
    return 4 * (variant.block_n * k_bytes // INT8_BLOCK + variant.block_m * k_bytes // VECTOR_BYTES)


def get_shared_bytes(variant: GemmVariant, gpu: GpuSpec, spec: Linear | None = None) -> int:
    stage_bytes = variant.stage_bytes + (_count_scale_bytes(variant, spec) if spec else 0)
    if spec and spec.format.is_block_format and isinstance(variant, MmaVariant):
        column_bytes = count_column_bytes(spec, variant.stage_k_bytes // get_operand_size(spec))
        weight_bytes = round_up(variant.block_n * column_bytes, BLOCK_K_BYTES)
        stage_bytes = variant.block_m * variant.stage_k_bytes + weight_bytes
    return get_stage_count(variant, gpu, spec) * stage_bytes


def count_resident_blocks(variant: GemmVariant, gpu: GpuSpec, spec: Linear | None = None) -> int:
    shared_memory_limit = gpu.count_fitting_blocks(get_shared_bytes(variant, gpu, spec))
    if isinstance(variant, WgmmaVariant) and not variant.is_persistent:
        # The compiler needs about 48 registers besides the accumulators, fewer than it is allowed.
        return min(
            shared_memory_limit,
            _REGISTERS_PER_SM // (variant.threads * (variant.accumulators_per_thread + 48)),
        )
    return min(variant.blocks_per_sm, shared_memory_limit)


def get_min_blocks_per_sm(variant: GemmVariant, gpu: GpuSpec, spec: Linear | None = None) -> int:
    """For the launch bounds. Some kernels need the registers of the blocks that do not fit."""
    needs_registers = gpu.is_turing or (spec and spec.format is Format.INT8)
    return count_resident_blocks(variant, gpu, spec) if needs_registers else variant.blocks_per_sm


def count_resident_gemv_blocks(spec: Linear, rows: int, gpu: GpuSpec) -> int:
    shared_memory_limit = gpu.count_fitting_blocks(get_gemv_shared_bytes(spec, rows))
    return min(get_gemv_blocks_per_sm(spec), shared_memory_limit)
