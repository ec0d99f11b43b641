"""Small models that become one region, with feeds of any size."""

import numpy as np

from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_regions
from tests.support.builder import Builder


def add_attention(b, x, mask, width):
    q, k, v = (b.heads(b.linear(x, width, width), 2, width // 2, keys=i == 1) for i in range(3))
    scores = b.op("Mul", b.op("MatMul", q, k), (width // 2) ** -0.5)
    is_live = b.op("Cast", b.op("Unsqueeze", mask, b.ints(1, 2)), to=9)
    weights = b.op("Softmax", b.op("Where", is_live, scores, -1e4), axis=-1)
    return b.linear(b.merge_heads(b.op("MatMul", weights, v), width), width, width)


def make_encoder(dtype=np.float32, layer_count=3, width=32):
    """Every layer reads the mask."""
    b = Builder(17, dtype, sizes=[{"batch": 1, "length": 1}])
    x = b.input("batch", "length", width)
    mask = b.input_with_values(["batch", "length"], np.ones((1, 1), np.int64))
    for _ in range(layer_count):
        attended = b.op("Add", add_attention(b, x, mask, width), x)
        x = b.op("LayerNormalization", attended, *b.norm_params(width))
    return b.build_case(x).model


def make_encoder_feed(model, batch, length, seed=0):
    rng, (x, mask) = np.random.default_rng(seed), model.graph.input
    dtype = np.float16 if x.type.tensor_type.elem_type == 10 else np.float32
    width = x.type.tensor_type.shape.dim[-1].dim_value
    lengths = rng.integers(1, max(length, 1) + 1, (batch, 1))
    return {
        x.name: rng.standard_normal((batch, length, width)).astype(dtype),
        mask.name: (np.arange(length) < lengths).astype(np.int64),
    }


def make_mlp(layer_count=4, width=16, dtype=np.float32):
    b = Builder(17, dtype, sizes=[{"batch": 1, "length": 1}])
    x = b.input("batch", "length", width)
    for _ in range(layer_count):
        x = b.op("Tanh", b.linear(x, width, width))
    return b.build_case(x).model


def make_mlp_feed(model, batch, length, seed=0):
    (x,) = model.graph.input
    shape = batch, length, x.type.tensor_type.shape.dim[-1].dim_value
    return {x.name: np.random.default_rng(seed).standard_normal(shape, np.float32)}


def fuse_with_regions(model, skip=()):
    """The model as fused nodes, and the same with regions."""
    fused = rewrite_model(model, skip).model
    return fused, form_regions(fused)


def list_ops(graph):
    return [node.op_type for node in graph.node]
