"""Makes block-quantized weights, and converts them from MatMulNBits' form to the stored one."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .nodes import pack_rows, to_numpy_dtype, unpack_panels
from .quantization import IMPORTANCE_FLOOR
from .schema import (
    PANEL_WIDTH,
    WORD_BYTES,
    BlockLayout,
    ElementType,
    Linear,
    WeightLayout,
    ZeroPointType,
)

Array = NDArray[Any]

# Factors on the integer that a block's largest magnitude maps to. Above 1, that value is clipped.
RANGE_STRETCHES = (1.0, 0.82, 0.88, 0.94, 1.06, 1.12)
FLOAT16_ABSMAX_RANGE = (2.0**-6, 2.0**15)  # of a weight whose scales neither underflow nor overflow
SEARCH_CHUNK_ELEMENTS = 2**16  # so that the search's temporaries stay in cache


class BlockWeight(NamedTuple):
    """The weight of one GEMM, with a row for each output feature."""

    values: NDArray[np.uint8]  # [N, blocks, bytes per block], as WeightLayout.NK
    scales: NDArray[np.float32]  # [N, blocks]
    zero_points: Array | None  # [N, blocks], uint8 or float32. None: the default


def unpack_bits(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """One value per byte, along the last axis. The low half of a byte comes first."""
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def pack_bits(values: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The inverse of `unpack_bits`."""
    return values if bits == 8 else values[..., ::2] | (values[..., 1::2] << np.uint8(4))


def dequantize_blocks(weight: BlockWeight, layout: BlockLayout) -> NDArray[np.float32]:
    """The [K, N] matrix."""
    values = unpack_bits(weight.values, layout.bits).astype(np.float32)
    zero_points = weight.zero_points
    values -= layout.default_zero_point if zero_points is None else zero_points[..., None]
    values *= weight.scales[..., None]
    return values.reshape(len(values), -1)[:, : layout.features].T


def quantize_blocks(
    matrix: Array, layout: BlockLayout, mean_squares: Array | None = None
) -> BlockWeight:
    """Quantizes a [K, N] weight with the default zero point, and float16 scales where they fit.

    `mean_squares` has the input's for each feature, and weights that feature's squared error.
    """
    padding = -layout.features % layout.block_size
    importance: Array = np.ones(layout.features)
    if mean_squares is not None and np.isfinite(mean_squares).all() and mean_squares.any():
        importance = mean_squares / mean_squares.mean() + IMPORTANCE_FLOOR
    importance = np.pad(importance, (0, padding)).astype(np.float32)
    importance = importance.reshape(layout.block_count, layout.block_size, 1)
    absmax = max(float(matrix.max()), -float(matrix.min()))
    if not np.isfinite(absmax):
        raise ValueError("the weight contains NaN or infinity")
    scale_dtype = np.float16 if FLOAT16_ABSMAX_RANGE[0] < absmax < FLOAT16_ABSMAX_RANGE[1] else "f4"

    values = np.empty(layout.get_values_shape(WeightLayout.NK), np.uint8)
    scales = np.empty(values.shape[:2], np.float32)
    step = max(SEARCH_CHUNK_ELEMENTS // layout.features, PANEL_WIDTH)
    for columns in (slice(first, first + step) for first in range(0, layout.columns, step)):
        blocks = np.pad(matrix[:, columns].astype(np.float32), ((0, padding), (0, 0)))
        blocks = blocks.reshape(layout.block_count, layout.block_size, -1)
        best = _search_scales(blocks, importance, layout).astype(scale_dtype).astype(np.float32)
        unsigned = (_round_blocks(blocks, best, layout) + layout.default_zero_point).astype(
            np.uint8
        )
        values[columns] = pack_bits(unsigned.transpose(2, 0, 1), layout.bits)
        scales[columns] = best.T
    return BlockWeight(values, scales, None)


def _search_scales(blocks: Array, importance: Array, layout: BlockLayout) -> Array:
    """For [blocks, block_size, columns] values: of a few roundings, the least-squares scale of
    the one with the smallest error. Its sign gives the largest magnitude the most negative integer.
    """
    high, low = blocks.max(axis=1), blocks.min(axis=1)
    extreme = np.where(high > -low, high, low)
    unit_blocks = blocks / np.where(extreme == 0, 1, extreme)[:, None]  # no square overflows
    best_scales, best_gains = np.zeros_like(extreme), np.zeros_like(extreme)
    for stretch in RANGE_STRETCHES:
        scale = np.full((1, 1), -1 / (stretch * layout.default_zero_point), np.float32)
        integers = _round_blocks(unit_blocks, scale, layout)
        weighted = integers * importance
        correlation = np.einsum("bkn,bkn->bn", weighted, unit_blocks)
        fitted = correlation / np.maximum(np.einsum("bkn,bkn->bn", weighted, integers), 1e-30)
        gains = fitted * correlation  # by which the squared error is below that of zeros
        best_scales = np.where(gains > best_gains, fitted, best_scales)
        best_gains = np.maximum(gains, best_gains)
    return np.asarray(best_scales * extreme)


def _round_blocks(blocks: Array, scales: Array, layout: BlockLayout) -> Array:
    """The nearest signed integers, as floats."""
    integers = np.rint(blocks / np.where(scales == 0, np.float32(np.inf), scales)[:, None])
    limit = layout.default_zero_point
    return np.asarray(np.clip(integers, -limit, limit - 1, out=integers))


def select_scale_type(scales: NDArray[np.float32], allow_bfloat16: bool) -> ElementType:
    """The smallest type that holds every scale exactly."""
    for candidate in (ElementType.F16, *[ElementType.BF16] * allow_bfloat16):
        with np.errstate(over="ignore"):
            if np.array_equal(scales.astype(to_numpy_dtype(candidate)).astype(np.float32), scales):
                return candidate
    return ElementType.F32


def get_zero_point_type(zero_points: Array | None) -> ZeroPointType:
    if zero_points is None:
        return ZeroPointType.NONE
    return ZeroPointType.U8 if zero_points.dtype == np.uint8 else ZeroPointType.F32


def pack_block_values(matrices: list[NDArray[np.uint8]], bits: int) -> NDArray[np.uint8]:
    """The values in panels, from those of one GEMM or of a gated node's two."""
    words = [np.ascontiguousarray(m).reshape(len(m), -1).view("<u4") for m in matrices]
    if bits == 4:
        words = [_swap_bits(_swap_bits(w, 0x0000FF00, 8), 0x00F000F0, 4) for w in words]
    panels = pack_rows(words)
    return panels.view(np.uint8).reshape(*panels.shape, WORD_BYTES)


def unpack_block_values(panels: NDArray[np.uint8], layout: BlockLayout) -> NDArray[np.uint8]:
    """The inverse of `pack_block_values`, for one GEMM."""
    words = np.ascontiguousarray(panels).view("<u4")[..., 0]
    words = np.ascontiguousarray(unpack_panels(words, layout.columns).T)
    if layout.bits == 4:
        words = _swap_bits(_swap_bits(words, 0x00F000F0, 4), 0x0000FF00, 8)
    return words.view(np.uint8).reshape(layout.get_values_shape(WeightLayout.NK))


def pack_block_weights(weights: list[BlockWeight], spec: Linear) -> list[Array]:
    """The node's values, scales and any zero points, from the weight of each of its GEMMs."""
    values = weights[0].values
    if spec.weight_layout is WeightLayout.PANELS:
        values = pack_block_values([weight.values for weight in weights], spec.block_layout.bits)
    scales = pack_rows([weight.scales for weight in weights])
    tensors = [values, scales.astype(to_numpy_dtype(spec.scale_type))]
    if zero_points := [w.zero_points for w in weights if w.zero_points is not None]:
        tensors.append(pack_rows(zero_points))
    return tensors


def unpack_block_weights(tensors: list[Array], spec: Linear) -> list[BlockWeight]:
    """The inverse of `pack_block_weights`."""
    layout, gemm_count = replace(spec.block_layout, columns=spec.out_features), 1 + spec.is_gated
    weights = []
    for index in range(gemm_count):
        values, *parameters = (tensor[index::gemm_count] for tensor in tensors)
        if spec.weight_layout is WeightLayout.PANELS:
            values = unpack_block_values(values, layout)
        scales, *zero_points = (unpack_panels(p, layout.columns).T for p in parameters)
        weights.append(
            BlockWeight(values, scales.astype(np.float32), next(iter(zero_points), None))
        )
    return weights


def _swap_bits(words: NDArray[np.uint32], mask: int, distance: int) -> NDArray[np.uint32]:
    """Exchanges the bits of `mask` with those that are `distance` higher."""
    difference = (words ^ (words >> np.uint32(distance))) & np.uint32(mask)
    return np.asarray(words ^ difference ^ (difference << np.uint32(distance)), np.uint32)
