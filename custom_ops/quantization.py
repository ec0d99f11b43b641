"""Quantizes float weights to the integer and fp8 formats, and dequantizes them."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from .nodes import pack_panels, pack_rows, to_numpy_dtype, unpack_panels
from .schema import (
    FP8_MAX,
    INT8_NORM,
    INT8_OFFSET,
    INT16_NORM,
    PANEL_WIDTH,
    WORD_BYTES,
    Format,
    QuantizedLayout,
)

FloatArray = NDArray[np.float32]

E4M3 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
FP8_VALUES: FloatArray = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)

MIN_SMOOTHING_SCALE = 2.0**-40  # relative to the maximum, which is 1
MIN_ABSMAX = np.float32(2.0**-100)  # keeps the reciprocal of a scale finite
# Added to each feature's importance, as a fraction of the mean, for features that were almost zero
# in calibration.
IMPORTANCE_FLOOR = 0.1


class QuantizedWeight(NamedTuple):
    values: NDArray[Any]
    scales: FloatArray
    smoothing_scales: FloatArray


def quantize_weight(
    weight: NDArray[Any], layout: QuantizedLayout, activation_rms: NDArray[Any] | None = None
) -> QuantizedWeight:
    """`weight` is [K, N] or in panels. `activation_rms` has an entry for each input feature."""
    if weight.ndim == 3:
        weight = unpack_panels(weight, layout.columns)
    by_group = np.asarray(weight, np.float32).reshape(
        layout.taps, layout.features, layout.groups, -1
    )
    smoothing_scales = _compute_smoothing_scales(by_group, activation_rms)

    panels, words, _, elements_per_word = layout.values_shape
    padded = np.zeros(
        (layout.taps, words // layout.taps * elements_per_word, panels * PANEL_WIDTH), "f4"
    )
    smoothed = padded[:, : layout.features, : layout.columns]
    np.divide(by_group, smoothing_scales[:, :, None], out=smoothed.reshape(by_group.shape))

    if layout.format is Format.FP8:
        blocks = [padded.reshape(words * elements_per_word, -1)]
    else:
        blocks = [b for tap in padded for b in np.split(tap, _get_block_starts(layout)[1:])]
    values, scales = zip(*(_quantize_block(block, layout.format) for block in blocks), strict=True)
    packed = pack_panels(np.concatenate([_pack_words(block) for block in values]))
    stored = packed.view(to_numpy_dtype(layout.format)).reshape(layout.values_shape)
    return QuantizedWeight(stored, pack_panels(np.stack(scales)), smoothing_scales.T.flatten())


def dequantize_weight(weight: QuantizedWeight, layout: QuantizedLayout) -> FloatArray:
    """The float [K, N] matrix of a quantized weight."""
    taps, features, columns = layout.taps, layout.features, layout.columns
    width = layout.panel_count * PANEL_WIDTH
    stored = weight.values.transpose(1, 3, 0, 2).reshape(taps, -1, width)[:, :features, :columns]
    scales = unpack_panels(weight.scales, columns)
    if layout.format is Format.FP8:
        scaled = FP8_VALUES[stored] * scales
    else:
        values = stored.astype(np.float32) - (INT8_OFFSET if layout.format is Format.INT8 else 0)
        scaled = (
            values * scales.reshape(taps, -1, columns)[:, np.arange(features) // layout.block_size]
        )
    smoothing_scales = weight.smoothing_scales.reshape(layout.groups, features, 1).transpose(
        1, 0, 2
    )
    by_group = scaled.reshape(taps, features, layout.groups, -1) * smoothing_scales
    return np.asarray(by_group.reshape(-1, columns), np.float32)


def pack_affine_values(matrices: list[NDArray[np.int8]], taps: int = 1) -> NDArray[np.int8]:
    """The stored AFFINE8 values, from the [N, taps * features] matrix of each GEMM."""
    by_tap = [np.ascontiguousarray(matrix).reshape(len(matrix), taps, -1) for matrix in matrices]
    padding = (0, 0), (0, 0), (0, -by_tap[0].shape[2] % WORD_BYTES)
    panels = pack_rows([np.pad(x, padding).reshape(len(x), -1).view("<u4") for x in by_tap])
    return panels.view(np.int8).reshape(*panels.shape, WORD_BYTES)


def unpack_affine_values(panels: NDArray[np.int8], layout: QuantizedLayout) -> NDArray[np.int8]:
    """The inverse of `pack_affine_values`, for one GEMM."""
    padded = panels.transpose(0, 2, 1, 3).reshape(layout.panel_count * PANEL_WIDTH, layout.taps, -1)
    return padded[: layout.columns, :, : layout.features].reshape(layout.columns, -1)


def _get_block_starts(layout: QuantizedLayout) -> list[int]:
    return list(range(0, layout.features, layout.block_size))


def _compute_smoothing_scales(
    by_group: FloatArray, activation_rms: NDArray[Any] | None
) -> FloatArray:
    """SmoothQuant scales, of shape [features, groups].

    A block's rounding error grows with the product of its two operands' norms. That is minimal when
    each feature has the same magnitude in the activations as in the weights.
    """
    weight_norms = np.sqrt(np.einsum("tfgn,tfgn->fg", by_group, by_group, dtype=np.float64))
    if not np.isfinite(weight_norms).all():
        raise ValueError("the weight contains NaN or infinity")
    importance = weight_norms
    if activation_rms is not None and np.isfinite(activation_rms).all() and np.any(activation_rms):
        importance = weight_norms * np.abs(activation_rms).reshape(weight_norms.shape[::-1]).T
    tiny = np.finfo(float).tiny
    smoothing_scales = (
        weight_norms / np.sqrt(importance + IMPORTANCE_FLOOR * importance.mean(axis=0) + tiny)
        + tiny
    )
    relative = smoothing_scales / smoothing_scales.max(axis=0)
    return np.asarray(np.maximum(relative, MIN_SMOOTHING_SCALE), np.float32)


def _quantize_block(block: FloatArray, format: Format) -> tuple[NDArray[Any], FloatArray]:
    """One scale for each column. Overwrites the block."""
    absmax = np.maximum(np.maximum(block.max(axis=0), -block.min(axis=0)), MIN_ABSMAX)
    if not np.isfinite(absmax).all():
        raise ValueError("the weight's features differ too much in scale")
    if format is Format.FP8:
        block *= FP8_MAX / absmax
        return _get_fp8_lookup_table()[block.view(np.uint32) >> 16], absmax / FP8_MAX

    block /= absmax  # so that no square overflows
    if format is Format.INT16:
        segments, max_value, norm = block[:, None, None], 2**15 - 1, INT16_NORM
    else:
        segments, max_value, norm = block.reshape(-1, 2, 2, block.shape[1]), 2**7 - 1, INT8_NORM
    max_norm = np.sqrt(np.einsum("wrpn,wrpn->rn", segments, segments).max(axis=0))
    # Rounding moves each value by up to a half, and the float32 sums are not exact either.
    norm_limit = norm * (1 - 2**-16) - 0.5 * (len(segments) * segments.shape[2]) ** 0.5
    multiplier = norm_limit / np.maximum(max_norm, norm_limit / max_value)
    np.rint(np.multiply(block, multiplier, out=block), out=block)
    if format is Format.INT8:
        block += INT8_OFFSET
    return block.astype(to_numpy_dtype(format)), absmax / multiplier


@cache
def _get_fp8_lookup_table() -> NDArray[np.uint8]:
    """The nearest e4m3 for each upper half of a float32: several times faster than a cast."""
    midpoints = ((np.arange(2**16, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.asarray(midpoints.astype(E4M3).view(np.uint8))


def _pack_words(values: NDArray[Any]) -> NDArray[np.uint32]:
    """Packs consecutive rows into 32-bit words. Shifting is much faster than transposing."""
    bits, unsigned = 8 * values.itemsize, values.view(f"u{values.itemsize}")
    elements_per_word = 32 // bits
    words = unsigned[::elements_per_word].astype(np.uint32)
    for index in range(1, elements_per_word):
        words |= np.left_shift(unsigned[index::elements_per_word], bits * index, dtype=np.uint32)
    return words
