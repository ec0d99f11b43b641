"""A malformed node or an invalid shape is an onnxruntime error, never a crash."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from onnxopt import OnnxoptError
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import (
    Attention,
    BatchedMatMul,
    ElementType,
    MaskKind,
    parse_epilogue,
)
from tests.support.attention import AttentionCase
from tests.support.linear import (
    BatchedMatMulCase,
    LinearCase,
    compute_relative_error,
    make_linear_spec,
)
from tests.support.norm import NormCase, make_norm_spec
from tests.support.running import open_session

LINEAR = LinearCase(make_linear_spec(5, 7, "add.column.f32,mul.tensor.f32"))


def make_edited_model(case=LINEAR, **attributes):
    model = case.make_model()
    (node,) = model.graph.node
    unchanged = [attribute for attribute in node.attribute if attribute.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(unchanged)
    node.attribute.extend(
        helper.make_attribute(k, v) for k, v in attributes.items() if v is not None
    )
    return model


@pytest.mark.parametrize(
    "attributes",
    [
        {"in_features": 0},
        {"out_features": 2**40},
        {"in_features": None},
        {"input_type": "../f32"},
        {"weight_layout": "rows"},
        {"epilogue": "add.column.f32"},
        {"epilogue": "add.column.f32,mul.tensor"},
        {"epilogue": "add.column.f32,mul.tensor.f32,"},
        {"epilogue": "add.column.f32,mul.tensor.f32.f32"},
        {"epilogue": "add.column.f32,relu.tensor.f32"},
        {"epilogue": "add.column.f32,mul.tensor.f32,clip"},
        {"epilogue": "add.column.f32,mul.tensor.f32" + ",relu" * 7},
        {"parameters": [1.0]},
    ],
)
def test_linear_rejects_same_attributes_in_python_and_library(attributes):
    model = make_edited_model(**attributes)
    with pytest.raises(OnnxoptError, match="'linear' is malformed"):
        read_spec(model.graph.node[0])
    with pytest.raises(Exception, match="onnxopt: Linear node 'linear'"):
        open_session(model, library=True)


@pytest.mark.parametrize(
    "attributes",
    [{"in_features": 6}, {"out_features": 17}, {"weight_type": "bf16"}, {"output_type": "bf16"}],
)
def test_linear_rejects_attributes_that_mismatch_tensors(attributes):
    with pytest.raises(Exception, match="onnxopt: Linear node 'linear'"):
        open_session(make_edited_model(**attributes), library=True)


@pytest.mark.parametrize(
    ("x", "operand", "expected_error"),
    [
        ((2, 6), (2, 7), r"must be \[\.\.\., in_features=5\]"),
        ((), (7,), r"must be \[\.\.\., in_features=5\]"),
        ((2, 5), (3, 7), "does not broadcast"),
        ((2, 5), (2, 8), "does not match 7 output features"),
    ],
)
def test_linear_rejects_invalid_input_shapes(x, operand, expected_error):
    feed = {"x": np.ones(x, np.float32), "operand_1": np.ones(operand, np.float32)}
    with pytest.raises(Exception, match=expected_error):
        open_session(LINEAR.make_model(), library=True).run(None, feed)


@given(st.lists(st.sampled_from([(2, 2), (3, 1), (1, 3), (1, 1), (0, 1)]), max_size=5), st.data())
def test_linear_broadcasts_like_numpy(axes, data):
    leading_shape = [input_size for input_size, _ in axes][data.draw(st.integers(0, len(axes))) :]
    operand = [*(operand_size for _, operand_size in axes), data.draw(st.sampled_from([1, 7]))]
    feed = LINEAR.make_feed(
        *leading_shape, operand_shape=operand[data.draw(st.integers(0, len(operand))) :]
    )
    (actual,) = open_session(LINEAR.make_model(), library=True).run(None, feed)
    assert actual.shape == LINEAR.compute_expected(feed).shape
    assert compute_relative_error(actual, LINEAR.compute_expected(feed)) < 1e-5


ATTENTION = AttentionCase(
    Attention(ElementType.F32, 2, 2, 8, 0.5, has_bias=True, mask=MaskKind.KEYS)
)
NORM = NormCase(make_norm_spec(6, "lookup.f32.i64,position.f32,tensor.f32"))
BATCHED_MATMUL = BatchedMatMulCase(
    BatchedMatMul(ElementType.F32, ElementType.F32, epilogue=parse_epilogue("add.tensor.f32", []))
)


@pytest.mark.parametrize(
    ("case", "attributes"),
    [
        (ATTENTION, {"head_size": 12}),
        (ATTENTION, {"key_value_heads": 3}),
        (ATTENTION, {"key_offset": -8}),
        (ATTENTION, {"value_offset": 4}),
        (ATTENTION, {"mask": "none"}),
        (ATTENTION, {"scale": 1}),
        (NORM, {"terms": "lookup.f32.bool,position.f32,tensor.f32"}),
        (NORM, {"terms": "position.f32,position.f32,position.f32,position.f32"}),
        (NORM, {"terms": ""}),
        (NORM, {"has_bias": 0}),
        (BATCHED_MATMUL, {"epilogue": "add.column.f32"}),
        (LINEAR, {"epilogue": "add.product.f32,mul.product.f32"}),
    ],
)
def test_ops_reject_malformed_attributes(case, attributes):
    model = make_edited_model(case, **attributes)
    with pytest.raises(OnnxoptError, match="is malformed"):
        read_spec(model.graph.node[0])
    with pytest.raises(Exception, match=f"onnxopt: {type(case.spec).__name__} node"):
        open_session(model, library=True)


@pytest.mark.parametrize(
    ("case", "sizes", "name", "shape", "expected_error"),
    [
        (ATTENTION, (2, 3, 4), "query", (2, 3, 8), "the query has shape"),
        (ATTENTION, (2, 3, 4), "key", (3, 4, 24), "does not broadcast"),
        (ATTENTION, (2, 3, 4), "value", (2, 5, 24), "of the key's length 4"),
        (ATTENTION, (2, 3, 4), "bias", (3, 3, 4), "the bias has shape"),
        (ATTENTION, (2, 3, 4), "mask", (2, 3), "the mask has shape"),
        (ATTENTION, (2, 3, 4), "mask", (3, 4), "does not broadcast"),
        (NORM, (2, 3), "term_2", (2, 3, 5), "a term has shape"),
        (NORM, (2, 3), "term_2", (2, 4, 6), "does not broadcast"),
        (NORM, (2, 1), "term_0", (2, 301), "301 positions"),
        (BATCHED_MATMUL, ((2,), 3, 4, 5), "right", (2, 5, 5), "with K=4"),
        (BATCHED_MATMUL, ((2,), 3, 4, 5), "operand_0", (3, 3, 5), "does not broadcast"),
    ],
)
def test_ops_reject_invalid_input_shapes(case, sizes, name, shape, expected_error):
    feed = case.make_feed(*sizes)
    feed[name] = np.zeros(shape, feed[name].dtype)
    with pytest.raises(Exception, match=expected_error):
        open_session(case.make_model(), library=True).run(None, feed)
