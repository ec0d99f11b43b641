"""Runs single-node models on the CPU kernels and compares every element with the reference."""

import platform

import numpy as np
import onnxruntime

from onnxopt.custom_ops.schema import Attention, ElementType
from onnxopt.custom_ops.support.library_loader import get_library_path
from tests.support.attention import AttentionCase
from tests.support.linear import LinearCase

# Half an ULP, which allows exactly one rounding of the output.
UNIT_ROUNDOFF = {ElementType.F32: 2.0**-24, ElementType.F16: 2.0**-11, ElementType.BF16: 2.0**-8}
FLOAT32_TOLERANCE = 1e-5  # for accumulation and the epilogue, on values near 1


def has_integer_gemm(isa, format):
    """Otherwise the kernels dequantize the weights, and keep the inputs in float32."""
    is_x86 = platform.machine() == "x86_64"
    return is_x86 or isa == "portable-wide" or (isa, format) == ("neon-dot", "int8")


def make_attention_case(dtype="f32", heads=2, group_size=1, head_size=16, seed=0, **options):
    spec = Attention(
        ElementType(dtype), heads, heads // group_size, head_size, head_size**-0.5, **options
    )
    return AttentionCase(spec, seed)


def open_session(case, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(get_library_path()))
    model = case.make_model().SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(session, feed):
    return session.run(None, feed)[0]


def assert_matches(case, session, feed):
    actual, expected = run(session, feed), case.compute_expected(feed)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=UNIT_ROUNDOFF[case.spec.output_type] + FLOAT32_TOLERANCE,
        atol=FLOAT32_TOLERANCE,
        err_msg=f"{case.spec.signature} on {[array.shape for array in feed.values()]}",
    )


def check_linear(spec, row_counts, threads=1):
    case = LinearCase(spec)
    session = open_session(case, threads)
    for rows in row_counts:
        assert_matches(case, session, case.make_feed(rows))
