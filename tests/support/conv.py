"""One-node models of the NHWC ops, with float64 reference results."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxopt.custom_ops.nodes import pack_panels
from onnxopt.custom_ops.schema import (
    Col2Im,
    Conv,
    ElementType,
    Format,
    ImageLayout,
    OperandKind,
    Padding,
    Pointwise,
    Pool,
    PoolKind,
    Resize,
    Sampling,
    WindowAxis,
    parse_epilogue,
    parse_window,
)
from tests.support.affine import make_random_affine_weight, round_input
from tests.support.linear import (
    apply_epilogue,
    get_operand_names,
    make_gemm_inputs,
    make_random_operands,
)
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16


def make_square_window(size, stride=1, dilation=1, pad=None):
    pad = (size - 1) * dilation // 2 if pad is None else pad
    return (WindowAxis(size, stride, dilation, pad, pad),) * 2


def make_conv_spec(c, n, window, epilogue="", parameters=(), dtype="f32", output=None, **options):
    element_type, ops = ElementType(dtype), parse_epilogue(epilogue, list(parameters))
    return Conv(
        c,
        n,
        window,
        element_type,
        element_type,
        ElementType(output or dtype),
        epilogue=ops,
        **options,
    )


def compute_pads(spec, sizes):
    if spec.padding is Padding.EXPLICIT:
        return [(axis.pad_before, axis.pad_after) for axis in spec.window]
    pairs = zip(spec.window, sizes, strict=True)
    totals = [
        max(0, (size - 1) // a.stride * a.stride + a.dilated_size - size) for a, size in pairs
    ]
    order = 1 if spec.padding is Padding.SAME_UPPER else -1
    return [(total // 2, total - total // 2)[::order] for total in totals]


def pad_image(x, pads, value):
    return np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=value)


def extract_windows(padded, window):
    """[batch, *outputs, channels, *taps]"""
    view = sliding_window_view(padded, [a.dilated_size for a in window], range(1, 1 + len(window)))
    outputs = [slice(None, None, axis.stride) for axis in window]
    return view[:, *outputs, :, *[slice(None, None, axis.dilation) for axis in window]]


def to_channels_last(x, layout):
    return np.moveaxis(x, 1, -1) if layout is ImageLayout.CHANNELS_FIRST else x


def to_layout(x, layout):
    return np.moveaxis(x, -1, 1).copy() if layout is ImageLayout.CHANNELS_FIRST else x


@dataclass
class ConvCase:
    """Its model's inputs are `x` and, for each tensor operand, `operand_<index>`."""

    spec: Conv
    seed: int = 0
    activation_rms: np.ndarray | None = None  # of the input channels, for a quantized format

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        k_size, n = self.spec.gemm_k, self.spec.out_channels
        self.weight = make_random_values(rng, (k_size, n), self.spec.weight_type, k_size**-0.5)
        self.columns = make_random_operands(rng, (n,), self.spec, OperandKind.COLUMN)
        self.affine_weight = None
        if self.spec.format is Format.AFFINE8:
            self.affine_weight, self.weight = make_random_affine_weight(rng, self.spec)

    def make_model(self):
        stored = [self.affine_weight] if self.affine_weight else pack_panels(self.weight)
        names, constants = make_gemm_inputs(self.spec, stored, self.activation_rms)
        names += get_operand_names(self.spec)
        return make_single_node_model(self.spec, names, constants | self.columns)

    def make_feed(self, batch, *sizes, operand_shape=None):
        spec = self.spec
        x = make_random_values(self._rng, (batch, *sizes, spec.in_channels), spec.input_type)
        if operand_shape is None:
            operand_shape = (*self._extract_windows(x).shape[: x.ndim - 1], spec.out_channels)
        operands = make_random_operands(self._rng, operand_shape, spec, OperandKind.TENSOR)
        return upcast_bfloat16({"x": to_layout(x, spec.input_layout), **operands})

    def compute_expected(self, feed):
        spec = self.spec
        x = to_channels_last(round_input(spec, feed["x"]), spec.input_layout)
        patches = np.moveaxis(self._extract_windows(x), x.ndim - 1, -1)
        leading = patches.shape[: x.ndim - 1]
        inputs = np.split(patches, spec.groups, -1)
        weights = np.split(self.weight.astype(np.float64), spec.groups, -1)
        with np.errstate(all="ignore"):
            pairs = zip(inputs, weights, strict=True)
            accumulators = np.concatenate([p.reshape(-1, spec.gemm_k) @ w for p, w in pairs], -1)
            accumulators = accumulators.reshape(*leading, spec.out_channels)
            return apply_epilogue(spec, accumulators, self.columns | feed)

    def _extract_windows(self, x):
        return extract_windows(
            pad_image(x, compute_pads(self.spec, x.shape[1:-1]), 0), self.spec.window
        )


@dataclass
class NhwcCase:
    """For an op whose only run-time input is the channels-last image `x`."""

    spec: Pool | Resize
    seed: int = 0

    def make_feed(self, batch, *sizes):
        rng, shape = np.random.default_rng(self.seed), (batch, *sizes, self.spec.channels)
        return upcast_bfloat16({"x": make_random_values(rng, shape, self.spec.input_type)})


class PoolCase(NhwcCase):
    def make_model(self):
        return make_single_node_model(self.spec, ["x"], {})

    def compute_expected(self, feed):
        spec, x = self.spec, feed["x"].astype(np.float64)
        if spec.kind in (PoolKind.GLOBAL_MAX, PoolKind.GLOBAL_AVERAGE):
            reduce = np.max if spec.kind is PoolKind.GLOBAL_MAX else np.mean
            return reduce(x, tuple(range(1, x.ndim - 1)), keepdims=True)
        pads = compute_pads(spec, x.shape[1:-1])
        overhangs = [(0, n) for n in map(self._get_overhang, spec.window, x.shape[1:-1], pads)]
        taps = tuple(range(-len(spec.window), 0))

        def extract_padded(values, pad, overhang_value):
            return extract_windows(
                pad_image(pad_image(values, pads, pad), overhangs, overhang_value), spec.window
            )

        if spec.kind is PoolKind.MAX:
            return extract_padded(x, -np.inf, -np.inf).max(taps)
        counts = extract_padded(np.ones_like(x), spec.kind is PoolKind.PADDED_AVERAGE, 0).sum(taps)
        return extract_padded(x, 0, 0).sum(taps) / counts

    def _get_overhang(self, axis, size, pads):
        margin = size + sum(pads) - axis.size
        overhang = -margin % axis.stride
        return overhang if self.spec.ceil_mode and margin + overhang < size + pads[0] else 0


@dataclass
class ResizeCase(NhwcCase):
    sizes: tuple = (2, 2)

    def make_model(self):
        return make_single_node_model(self.spec, ["sizes", "x"], {"sizes": np.int64(self.sizes)})

    def compute_expected(self, feed):
        x = feed["x"].astype(np.float64)
        for axis, requested in enumerate(self.sizes, 1):
            size = x.shape[axis]
            count = requested * size if self.spec.uses_scales else requested
            i, scale = np.arange(count, dtype=np.float32), np.float32(count) / np.float32(size)
            positions = {
                Sampling.NEAREST: np.floor(i / scale),
                Sampling.LINEAR: (i + 0.5) / scale - 0.5,
                Sampling.LINEAR_CORNERS: i * (size - 1) / max(count - 1, 1),
            }[self.spec.sampling].clip(0, size - 1)
            low = positions.astype(int)
            if self.spec.sampling is Sampling.NEAREST:
                x = x.take(low, axis)
                continue
            fraction = (positions - low).reshape(-1, *[1] * (3 - axis))
            high = np.minimum(low + 1, size - 1)
            x = x.take(low, axis) * (1 - fraction) + x.take(high, axis) * fraction
        return x


@dataclass
class PointwiseCase:
    spec: Pointwise
    seed: int = 0

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        self.columns = make_random_operands(
            rng, (self.spec.channels,), self.spec, OperandKind.COLUMN
        )

    def make_model(self):
        return make_single_node_model(self.spec, ["x", *get_operand_names(self.spec)], self.columns)

    def make_feed(self, *leading, operand_shape=None):
        x = make_random_values(self._rng, (*leading, self.spec.channels), self.spec.input_type)
        shape = x.shape if operand_shape is None else operand_shape
        operands = make_random_operands(self._rng, shape, self.spec, OperandKind.TENSOR)
        return upcast_bfloat16({"x": to_layout(x, self.spec.input_layout), **operands})

    def compute_expected(self, feed):
        x = to_channels_last(feed["x"].astype(np.float64), self.spec.input_layout)
        with np.errstate(all="ignore"):
            result = apply_epilogue(self.spec, x, self.columns | feed)
        return to_layout(result, self.spec.output_layout)


def make_col2im_spec(channels, window, epilogue="", dtype="f32", output=None):
    types = ElementType(dtype), ElementType(output or dtype)
    return Col2Im(channels, parse_window(window), *types, parse_epilogue(epilogue, []))


class Col2ImCase(PointwiseCase):
    def make_feed(self, batch, *sizes):
        spec, rng = self.spec, self._rng
        x = make_random_values(rng, (batch, *sizes, spec.patch_size), spec.input_type)
        operands = make_random_operands(rng, self._sum_patches(x).shape, spec, OperandKind.TENSOR)
        return upcast_bfloat16({"x": x, **operands})

    def compute_expected(self, feed):
        with np.errstate(all="ignore"):
            return apply_epilogue(self.spec, self._sum_patches(feed["x"]), self.columns | feed)

    def _sum_patches(self, x):
        window, (batch, *sizes, _) = self.spec.window, x.shape
        taps, pairs = [axis.size for axis in window], list(zip(window, sizes, strict=True))
        patches = x.astype(np.float64).reshape(batch, *sizes, *taps, self.spec.channels)
        extents = [(size - 1) * axis.stride + axis.dilated_size for axis, size in pairs]
        total = np.zeros((batch, *extents, self.spec.channels))
        for tap in np.ndindex(*taps):
            indices = (
                np.arange(size) * axis.stride + offset * axis.dilation
                for (axis, size), offset in zip(pairs, tap, strict=True)
            )
            total[:, *np.ix_(*indices)] += patches[..., *tap, :]
        return total[:, *(slice(axis.pad_before, -axis.pad_after or None) for axis in window)]


# A depth-to-space with a crop, overlaps on both axes, and dilated taps that leave gaps.
COL2IM_SPECS = [
    make_col2im_spec(32, "8.8.1.4.3", "add.column.f32,relu", "f16"),
    make_col2im_spec(5, "3.2.1.1.0,4.2.1.0.1", "add.tensor.f16", "f32", "f16"),
    make_col2im_spec(20, "2.3.2.0.0,3.2.3.2.1", "", "bf16", "f32"),
]
