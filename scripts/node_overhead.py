#!/usr/bin/env python3
"""Measure the time per node of a chain of 100 Linears that are too small to matter, on the CPU.

A chain of two is timed as well and subtracted, which removes the fixed cost of a run.
"""

import os
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import helper, numpy_helper
from suite.report import format_table

import onnxopt
from onnxopt.profiling.timing import time_interleaved

WIDTH, LONG_CHAIN, SHORT_CHAIN = 16, 100, 2
SECONDS = 2.0


def make_chain(layer_count: int) -> onnx.ModelProto:
    rng, nodes, weights = np.random.default_rng(0), [], list[onnx.TensorProto]()
    for index in range(layer_count):
        rotation = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH), np.float32))[0]
        arrays = {f"weight_{index}": rotation, f"bias_{index}": rng.random(WIDTH, np.float32)}
        weights += (numpy_helper.from_array(array, name) for name, array in arrays.items())
        nodes.append(helper.make_node("Gemm", [f"x_{index}", *arrays], [f"x_{index + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x_{index}", onnx.TensorProto.FLOAT, ["rows", WIDTH])
        for index in (0, layer_count)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def main() -> None:
    optimize = partial(onnxopt.optimize, device="cpu", measure=False)
    runs, feed = {}, {"x_0": np.ones((1, WIDTH), np.float32)}
    for count in LONG_CHAIN, SHORT_CHAIN:
        chain = make_chain(count)
        models = {
            "onnxruntime": chain,
            "Fused nodes": optimize(chain, skip=["regions"]).model,
            "One region": optimize(chain).model,
        }
        for name, model in models.items():
            runs[name, count] = partial(onnxopt.session(model, device="cpu").run, None, feed)
    latencies = time_interleaved(list(runs.values()), SECONDS)
    times = {key: 1e3 * latency.median_ms for key, latency in zip(runs, latencies, strict=True)}
    per_node = {
        name: (times[name, LONG_CHAIN] - times[name, SHORT_CHAIN]) / (LONG_CHAIN - SHORT_CHAIN)
        for name in models
    }
    print(format_table("Microseconds", {"Per node": per_node}, "{:.2f}".format))


if __name__ == "__main__":
    main()
