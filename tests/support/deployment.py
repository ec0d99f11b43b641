"""A small model for the tests that run a build outside onnxopt."""

import numpy as np
import onnx

from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.running import list_standard_ops


def make_original_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        block (float[rows, 32] x) => (float[rows, 32] y) {
            product = MatMul(x, weight)
            active = Gelu(product)
            y = LayerNormalization(active, scale)
        }""")
    rng = np.random.default_rng(1)
    for name, shape in ("weight", (32, 32)), ("scale", (32,)):
        values = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def make_library_only_model():
    """Its definitions are invalid, so only the op library can run it."""
    rewritten = rewrite_model(make_original_model())
    assert not list_standard_ops(rewritten)
    for function in rewritten.model.functions:
        function.node[0].op_type = "Unrunnable"
    return rewritten.model
