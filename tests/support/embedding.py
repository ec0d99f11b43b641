"""Embedding nodes and their float64 references."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.block_weights import pack_block_weights
from onnxopt.custom_ops.nodes import pack_panels, to_numpy_dtype
from onnxopt.custom_ops.schema import (
    ElementType,
    Embedding,
    Format,
    IndexType,
    WeightLayout,
    ZeroPointType,
)
from tests.support.linear import make_random_block_weight
from tests.support.single_node import make_random_values, make_single_node_model


def make_embedding_spec(
    features, layout, dtype="f32", output=None, index="i64", scale=1.0, blocks=None
):
    """`blocks` has a block format's bits, block size, scale type and zero point type."""
    types = ElementType(dtype), ElementType(output or dtype), IndexType(index)
    options = blocks and (
        *(Format(f"block{blocks[0]}"), blocks[1]),
        *(ElementType(blocks[2]), ZeroPointType(blocks[3])),
    )
    return Embedding(37, features, *types, WeightLayout(layout), scale, *options or ())


EMBEDDING_SPECS = {
    "panels": make_embedding_spec(131, "panels"),
    "nk": make_embedding_spec(24, "nk", "f16", index="i32", scale=2.5),
    "kn": make_embedding_spec(5, "kn", "bf16", "f32"),
    "block4": make_embedding_spec(72, "panels", blocks=(4, 32, "f16", "none")),
    "block4_nk": make_embedding_spec(48, "nk", "f16", scale=3.0, blocks=(4, 16, "f32", "u8")),
    "block8": make_embedding_spec(40, "panels", blocks=(8, 16, "f32", "f32")),
}


@dataclass
class EmbeddingCase:
    spec: Embedding

    def __post_init__(self):
        self._rng, spec = np.random.default_rng(0), self.spec
        if spec.format.is_block_format:
            weight, self._matrix = make_random_block_weight(self._rng, spec.tied_linear)
            self._tensors = pack_block_weights([weight], spec.tied_linear)
            return
        matrix = make_random_values(
            self._rng, (spec.features, spec.vocabulary_size), spec.weight_type
        )
        stored = {"kn": matrix, "nk": matrix.T, "panels": pack_panels(matrix)}[spec.weight_layout]
        self._matrix, self._tensors = matrix.astype(np.float64), [stored]

    def make_model(self):
        constants = dict(zip(["weight", "scales", "zero_points"], self._tensors, strict=False))
        weight, *parameters = constants
        return make_single_node_model(self.spec, [weight, "ids", *parameters], constants)

    def make_feed(self, *shape):
        size = self.spec.vocabulary_size
        return {"ids": self._rng.integers(-size, size, shape, to_numpy_dtype(self.spec.index_type))}

    def make_feeds(self):
        return [self.make_feed(*shape) for shape in [(), (2, 0), (3, 41)]]

    def compute_expected(self, feed):
        return self._matrix.T[feed["ids"]] * self.spec.scale
