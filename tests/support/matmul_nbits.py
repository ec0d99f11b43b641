"""Models with onnxruntime's MatMulNBits."""

import numpy as np

from onnxopt.custom_ops.block_weights import pack_bits
from tests.support.contrib import ContribBuilder


class NBitsBuilder(ContribBuilder):
    def weight_tensors(self, k, n, bits=4, block_size=32, zero_points=None):
        """MatMulNBits' inputs B, scales and zero_points, which is None, "packed" or "float"."""
        block_count, level_count = -(-k // block_size), 2**bits
        values = self._rng.randint(0, level_count, (n, block_count, block_size), np.uint8)
        names = [
            self.const(pack_bits(values, bits), np.uint8),
            self.param(n, block_count, std=3 * k**-0.5 / level_count),
        ]
        if zero_points == "packed":
            shape = n, -(-block_count * bits // 8)
            return [*names, self.const(self._rng.randint(0, 256, shape), np.uint8)]
        if zero_points == "float":
            return [*names, self.param(n, block_count, mean=level_count / 2)]
        return [*names, ""]

    def matmul_nbits(
        self, x, k, n, bits=4, block_size=32, zero_points=None, g_idx="", bias="", **attrs
    ):
        tensors = attrs.pop("tensors", None) or self.weight_tensors(
            k, n, bits, block_size, zero_points
        )
        attrs |= {"K": k, "N": n, "bits": bits, "block_size": block_size}
        return self.contrib("MatMulNBits", x, *tensors, g_idx, bias, **attrs)

    def build_case(self, *outputs, rank=3):
        """ONNX infers nothing past a MatMulNBits, so all outputs get this rank."""
        return self.build_with_ranks(dict.fromkeys(outputs, rank))
