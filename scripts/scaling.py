"""Measures how the rewrite's time and memory grow: `python -m scripts.scaling [NODES ...]`."""

import multiprocessing
import resource
import sys
import time

import numpy as np
import onnx

from onnxopt.rewrites.pipeline import rewrite_model

WIDTH = 16
# `@` stands for the layer's number, and `#` for the one before.
LAYER = """
    q@ = MatMul(x#, wq@)   k@ = MatMul(x#, wk@)   v@ = MatMul(x#, wv@)
    t@ = Transpose<perm = [0, 2, 1]>(k@)   s@ = MatMul(q@, t@)   p@ = Softmax(s@)
    c@ = MatMul(p@, v@)   o@ = MatMul(c@, wo@)   r@ = Add(o@, x#)
    n@ = LayerNormalization(r@, gain)   u@ = MatMul(n@, wu@)   b@ = Add(u@, gain)
    g@ = Gelu(b@)   d@ = MatMul(g@, wd@)   e@ = Add(d@, n@)   x@ = LayerNormalization(e@, gain)
"""
NODES_PER_LAYER = 16


def make_encoder(layers: int) -> onnx.ModelProto:
    body = "".join(LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layers))
    tensor_type = f"float[batch, length, {WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> '
        f"g ({tensor_type} x0) => ({tensor_type} x{layers}) {{{body}}}"
    )
    rng = np.random.default_rng(0)
    shapes = {f"w{role}{n + 1}": [WIDTH, WIDTH] for n in range(layers) for role in "qkvoud"}
    for name, shape in (shapes | {"gain": [WIDTH]}).items():
        values = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def get_peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure_rewrite(nodes: int) -> None:
    memory, model = get_peak_megabytes(), make_encoder(nodes // NODES_PER_LAYER)
    start = time.process_time()
    after = len(rewrite_model(model).model.graph.node)
    seconds, growth = time.process_time() - start, get_peak_megabytes() - memory
    print(f"{len(model.graph.node)} nodes to {after}: {seconds:.1f} CPU seconds, {growth:.0f} MB")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or ["5000", "50000"]):
        # For a peak of its own.
        process = multiprocessing.Process(target=measure_rewrite, args=[count])
        process.start()
        process.join()
