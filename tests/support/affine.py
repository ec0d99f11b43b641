"""Weights and reference arithmetic for nodes in Format.AFFINE8."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxopt.custom_ops.nodes import pack_rows
from onnxopt.custom_ops.quantization import pack_affine_values
from onnxopt.custom_ops.schema import Format, ZeroPointType


class AffineWeight(NamedTuple):
    values: np.ndarray  # int8 [N, K]
    scales: np.ndarray  # [N, 1]
    zero_points: np.ndarray | None  # uint8 [N, 1]


def to_affine(spec, input_scale=0.0, input_zero_point=0, zero_points="none"):
    """Without `input_scale`, the node is dynamic."""
    return replace(
        spec,
        format=Format.AFFINE8,
        input_scale=float(np.float32(input_scale)),
        input_zero_point=input_zero_point,
        zero_point_type=ZeroPointType(zero_points),
    )


def make_random_affine_weight(rng, spec):
    """One GEMM's weight, and the float64 [K, N] matrix that it stands for."""
    layout, n = spec.quantized_layout, spec.column_count
    k = layout.taps * layout.features
    values = np.clip(rng.normal(0, 35, (n, k)).round(), -128, 127).astype(np.int8)
    scales = (rng.uniform(0.5, 1.5, (n, 1)) * k**-0.5 / 35).astype(np.float32)
    if spec.zero_point_type is ZeroPointType.NONE:
        return AffineWeight(values, scales, None), (values * scales.astype(np.float64)).T
    zero_points = rng.integers(100, 156, (n, 1), np.uint8)
    return AffineWeight(values, scales, zero_points), ((values + 128.0 - zero_points) * scales).T


def pack_affine_weights(weights, spec):
    """The node's values, scales and any zero points, from the weight of each of its GEMMs."""
    values, scales, zero_points = map(list, zip(*weights, strict=True))
    tensors = [pack_affine_values(values, spec.quantized_layout.taps), pack_rows(scales)]
    return tensors if zero_points[0] is None else [*tensors, pack_rows(zero_points)]


def round_to_uint8(x, scale, zero_point):
    """QuantizeLinear and then DequantizeLinear, in the type of `x`."""
    return np.clip(np.rint(x / scale), -zero_point, 255 - zero_point) * np.float64(scale)


def round_input(spec, x):
    """The float64 values that a Linear or Conv of any format is defined to multiply."""
    if spec.format is not Format.AFFINE8:
        return x.astype(np.float64)
    x, scale, zero_point = x.astype(np.float32), spec.input_scale, spec.input_zero_point
    if spec.has_dynamic_input_scale:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.float32(255) if high > low else 1
        zero_point = np.rint(-low / scale)
    return round_to_uint8(x, np.float32(scale), zero_point)
