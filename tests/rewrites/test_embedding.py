"""Embedding lookups, and weights that they share with a language model's head."""

import math

import numpy as np
import pytest
from onnx import TensorProto

from onnxopt.custom_ops.schema import Precision
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.precision.builder import MixedPrecisionBuilder
from onnxopt.rewrites.regions.conversion import form_and_report_regions
from tests.support.contrib import ContribBuilder
from tests.support.running import (
    assert_close,
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)

ROWS, FEATURES, BLOCK_SIZE = 203, 48, 16
SIZES = [{"batch": 1, "length": 1}, {"batch": 3, "length": 20}]


def add_ids(b, dtype=np.int64, high=ROWS):
    return b.integers(["batch", "length"], high, dtype, low=-high)


def list_large_tensors(model):
    return [t for t in model.graph.initializer if math.prod(t.dims) >= ROWS * FEATURES // 2]


def make_tied_case(is_transposed=False, scale=None, has_other_consumer=False, dtype=np.float32):
    b = ContribBuilder(17, dtype, sizes=SIZES)
    table = b.weight(FEATURES, ROWS) if is_transposed else b.weight(ROWS, FEATURES)
    transposed = b.op("Transpose", table)
    table, head = (transposed, table) if is_transposed else (table, transposed)
    x = b.op("Gather", table, add_ids(b, np.int32 if is_transposed else np.int64))
    x = b.op("Mul", x, scale) if scale else b.op("Add", x, b.input("length", FEATURES))
    x = b.op("LayerNormalization", x, *b.norm_params(FEATURES))
    outputs = {b.op("MatMul", b.op("Relu", b.linear(x, FEATURES, FEATURES)), head): 3}
    return b.build_with_ranks(outputs | ({b.op("Abs", table): 2} if has_other_consumer else {}))


@pytest.mark.parametrize(
    "options", [{}, {"is_transposed": True}, {"scale": 2.5}, {"scale": 3.0, "dtype": np.float16}]
)
def test_tied_weight_is_stored_once_in_panels(options):
    result = rewrite_and_verify(make_tied_case(**options))
    lookup, *_, head = list_specs(result.model)
    assert (lookup.weight_layout, head.weight_layout) == ("panels", "panels")
    assert lookup.scale == options.get("scale", 1)
    assert len(list_large_tensors(result.model)) == 1
    grouped, _ = form_and_report_regions(result.model, ())
    assert [node.op_type for node in grouped.graph.node] == ["Region"]


def test_tied_weight_with_another_consumer_is_not_packed():
    result = rewrite_and_verify(make_tied_case(has_other_consumer=True))
    assert list_specs(result.model)[0].weight_layout == "nk"
    assert len(list_large_tensors(result.model)) == 1


def test_tied_weight_is_downcast_with_its_linear():
    case = make_tied_case()
    fused = rewrite_model(case.model).model
    choices = {fused.graph.node[-1].output[0]: Precision.FP16}
    lowered = MixedPrecisionBuilder(fused, {}).build(choices)
    assert [t.data_type for t in list_large_tensors(lowered)] == [TensorProto.FLOAT16]
    sessions = open_session(lowered, library=True), open_session(case.model)
    assert_close(*(session.run(None, case.feeds[1])[0] for session in sessions), 5e-3)


@pytest.mark.parametrize(
    ("consumer", "axis", "is_fused"), [("MatMul", 0, True), ("Abs", 0, False), ("MatMul", 1, False)]
)
def test_untied_lookup_fuses_only_before_fused_layer(consumer, axis, is_fused):
    b = ContribBuilder(17, sizes=SIZES)
    x = b.op("Gather", b.param(FEATURES, FEATURES), b.integers([FEATURES], FEATURES), axis=axis)
    x = b.op("Abs", x) if consumer == "Abs" else x
    result = rewrite_and_verify(b.build_with_ranks({b.linear(x, FEATURES, 8): 2}))
    assert ("Embedding" in list_fused_ops(result)) == is_fused


def make_quantized_case(bits=4, is_tied=True, has_zero_points=False, shares_scales=True, **attrs):
    b = ContribBuilder(21, sizes=SIZES)
    rng, blocks = np.random.default_rng(0), FEATURES // BLOCK_SIZE
    attrs = {"bits": bits, "block_size": BLOCK_SIZE} | attrs

    def add_bytes(*shape):
        return b.const(rng.integers(256, size=shape), np.uint8)

    values = add_bytes(ROWS, blocks, BLOCK_SIZE * bits // 8)
    parameters = [b.param(ROWS, blocks, std=2.0**-bits)]
    parameters += [add_bytes(ROWS, -(-blocks * bits // 8))] if has_zero_points else []
    table = b.op("Reshape", values, b.ints(ROWS, -1))
    x = b.contrib("GatherBlockQuantized", table, add_ids(b), *parameters, **attrs)
    x = b.linear(x, FEATURES, FEATURES)
    if is_tied:
        parameters[0] = parameters[0] if shares_scales else b.param(ROWS, blocks)
        x = b.contrib("MatMulNBits", x, values, *parameters, K=FEATURES, N=ROWS, **attrs)
    return b.build_with_ranks({x: 3})


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, "panels"),
        ({"has_zero_points": True}, "panels"),
        ({"bits": 8}, "panels"),
        ({"bits": 8, "has_zero_points": True, "is_tied": False}, "nk"),
        ({"shares_scales": False}, "nk"),
    ],
    ids=str,
)
def test_quantized_lookup(options, layout):
    result = rewrite_and_verify(make_quantized_case(**options))
    assert not list_standard_ops(result)
    assert list_specs(result.model)[0].weight_layout == layout
    assert len(list_large_tensors(result.model)) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bits": 2}, "2 bits"),
        ({"quantize_axis": 0}, "quantize_axis"),
        ({"block_size": 32}, "not a multiple of block_size=32"),
    ],
)
def test_unsupported_quantized_lookup_is_kept(options, reason):
    result = rewrite_model(make_quantized_case(is_tied=False, **options).model)
    assert "GatherBlockQuantized" in list_standard_ops(result)
    assert reason in join_reasons(result)
