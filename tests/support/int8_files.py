"""Quantized graphs: written node by node, or made by onnxruntime's quantizer."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from tests.support.contrib import ContribBuilder

WEIGHT_SCALE = 2.0**-8


class Int8Builder(ContribBuilder):
    """Scales are powers of 2 and weights have 7 bits, so that every runtime's sums are exact."""

    def parameters(self, scale=2.0**-5, zero_point=3, dtype=np.uint8):
        return self.const(scale), self.const(zero_point + 128 * (dtype is np.uint8), dtype)

    def quantize(self, x, *arguments, **options):
        """The bytes, their scale and their zero point."""
        parameters = self.parameters(*arguments, **options)
        return self.op("QuantizeLinear", x, *parameters), *parameters

    def round(self, x, *arguments, **options):
        return self.op("DequantizeLinear", *self.quantize(x, *arguments, **options))

    def integer_weight(self, *shape, axis=None, dtype=np.int8):
        """The values, scales and zero points, with a scale for each index of any `axis`."""
        values = np.clip(self.random(*shape, std=20).round(), -63, 63)
        count = () if axis is None else shape[axis]
        scales = WEIGHT_SCALE * 2.0 ** self._rng.randint(-1, 2, count)
        if dtype is np.int8:
            return self.const(values, dtype), self.const(scales), self.const(0 * scales, dtype)
        zero_points = self._rng.randint(120, 128, count)
        return self.const(values + 124, dtype), self.const(scales), self.const(zero_points, dtype)

    def dequantized_weight(self, *shape, axis=None, dtype=np.int8):
        attrs = {} if axis is None else {"axis": axis}
        tensors = self.integer_weight(*shape, axis=axis, dtype=dtype)
        return self.op("DequantizeLinear", *tensors, **attrs)

    def integer_bias(self, size):
        return self.const(self.random(size, std=2000).round(), np.int32)

    def dequantized_bias(self, size):
        return self.op("DequantizeLinear", self.integer_bias(size), 2.0**-13)

    def quantize_dynamically(self, x):
        return self.multi_output_op("DynamicQuantizeLinear", 3, x)

    def integer_gemm(self, quantized, weight, op="MatMulInteger", **attrs):
        """As onnxruntime's dynamic quantizer writes it."""
        (values, scale, zero_point), (weight, scales, zero_points) = quantized, weight
        sums = self.op(op, values, weight, zero_point, zero_points, **attrs)
        return self.op("Mul", self.op("Cast", sums, to=1), self.op("Mul", scale, scales))

    def dynamic_linear(self, x, k, n):
        product = self.integer_gemm(self.quantize_dynamically(x), self.integer_weight(k, n))
        return self.op("Add", product, self.param(n))


class _FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def list_attention_matmuls(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    matmuls = (node for node in model.graph.node if node.op_type == "MatMul")
    return [node.name for node in matmuls if node.input[1] not in weights]


def run_quantizer(model, feeds=None, **options):
    """Static quantization, calibrated on `feeds`, or dynamic quantization without them."""
    logging.disable(logging.WARNING)  # it recommends preprocessing
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(model, path := Path(directory) / "model.onnx")
            if feeds:
                quantization.quantize_static(path, path, _FeedReader(feeds), **options)
            else:
                quantization.quantize_dynamic(path, path, **options)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
