"""Runs models without onnxopt's own check, so that tests do not rely on what they test."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxopt
from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import list_inner_nodes
from onnxopt.custom_ops.schema import OPS, WithEpilogue
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.pipeline import rewrite_model

TOLERANCES = {np.dtype(np.float16): 5e-3, np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-12}


def open_session(model, *, library=False, optimizations=True, profile=None, threads=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if library:
        options.register_custom_ops_library(onnxopt.library_path())
    if not optimizations:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def list_executed_ops(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]


def assert_close(actual, expected, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = tolerance or TOLERANCES.get(expected.dtype, 0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def rewrite_and_verify(case, skip=(), tolerance=None, optimizes_definitions=True):
    """Rewrite a case. With the library and without, it must give the unfused graph's outputs."""
    before = case.model.SerializeToString()
    result = rewrite_model(case.model, skip)
    assert case.model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)

    reference = open_session(case.model, optimizations=False)
    with tempfile.TemporaryDirectory() as directory:
        fused = open_session(result.model, library=True, profile=Path(directory) / "profile")
        for session in fused, open_session(result.model, optimizations=optimizes_definitions):
            for feed in case.feeds:
                pairs = zip(session.run(None, feed), reference.run(None, feed), strict=True)
                for actual, expected in pairs:
                    assert_close(actual, expected, tolerance)
        ran = Counter(op for op in list_executed_ops(fused) if op in OPS)
    expected_counts = Counter(
        type(spec).__name__ for spec in list_specs(result.model) * len(case.feeds)
    )
    assert not expected_counts - ran, "a fused node did not run on our kernel"
    assert ran or not any(iter_fused_nodes(result.model)), "no subgraph ran on our kernels"
    return result


def list_specs(model):
    return [
        read_spec(inner)
        for node in filter(is_fused, model.graph.node)
        for inner in list_inner_nodes(node)
    ]


def list_epilogues(result):
    """Each fused node's epilogue, without operand types: `add.column,gelu`."""
    texts = (
        spec.epilogue_text for spec in list_specs(result.model) if isinstance(spec, WithEpilogue)
    )
    return [text.replace(".f32", "").replace(".f16", "") for text in texts]


def list_standard_ops(result):
    return [node.op_type for node in result.model.graph.node if not is_fused(node)]


def join_reasons(result):
    return " | ".join(miss.reason for miss in result.near_misses)


def list_fused_ops(result):
    return [node.op_type for node in result.model.graph.node if is_fused(node)]
