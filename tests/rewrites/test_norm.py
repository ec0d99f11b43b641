"""Normalizations, and the sums and lookups before them."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxopt.custom_ops.schema import Norm
from tests.support.builder import Builder
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

N = 40


def make_builder(opset=17, dtype=np.float32):
    return Builder(opset, dtype, sizes=[{"B": 2, "S": 5}, {"B": 1, "S": 1}])


def list_norms(result):
    return [spec for spec in list_specs(result.model) if isinstance(spec, Norm)]


def add_variance(b, x, power=2.0, axis=-1):
    square = b.op("Mul", x, x) if power is None else b.op("Pow", x, power)
    return b.op("Add", 1e-2, b.mean(square, axis))


def add_centering(b, x):
    return b.op("Sub", x, b.mean(x, -1))


DIVISIONS = [
    lambda b, x, r: b.op("Div", x, b.op("Sqrt", r)),
    lambda b, x, r: b.op("Div", x, b.op("Pow", r, 0.5)),
    lambda b, x, r: b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", r))),
    lambda b, x, r: b.op("Mul", b.op("Div", 1.0, b.op("Sqrt", r)), x),
    lambda b, x, r: b.op("Mul", x, b.op("Pow", r, -0.5)),
]


@pytest.mark.parametrize(("opset", "power"), [(12, 2.0), (18, None)])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("divide", DIVISIONS)
def test_norm_fuses_decomposed_variants(divide, kind, opset, power):
    b = make_builder(opset)
    x = b.input("B", "S", N, std=0.2, mean=1.0)
    numerator, squared = (add_centering(b, x) if kind == "layer" else x for _ in range(2))
    result = rewrite_and_verify(
        b.build_case(b.affine(divide(b, numerator, add_variance(b, squared, power)), N))
    )
    assert list_standard_ops(result) == []
    assert [(n.kind, n.has_scale, n.has_bias) for n in list_norms(result)] == [(kind, True, True)]


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.op("Div", x, b.op("Sqrt", add_variance(b, add_centering(b, x)))),
        lambda b, x: b.op("Div", add_centering(b, x), b.op("Sqrt", add_variance(b, x))),
        lambda b, x: b.op("Div", x, b.op("Sqrt", add_variance(b, x, power=4.0))),
        lambda b, x: b.op("Div", x, b.op("Sqrt", add_variance(b, x, axis=1))),
        lambda b, x: b.op("Mul", x, b.op("Sqrt", add_variance(b, x))),
        lambda b, x: b.op("Div", b.op("Sqrt", add_variance(b, x)), x),
        lambda b, x: b.op("Mul", x, b.op("Div", 2.0, b.op("Sqrt", add_variance(b, x)))),
        lambda b, x: b.op("Div", x, b.op("Add", b.op("Sqrt", b.mean(b.op("Mul", x, x), -1)), 0.1)),
        lambda b, x: b.op("LayerNormalization", x, b.input(N)),
    ],
)
def test_norm_rejects_lookalikes(build):
    b = make_builder()
    assert (
        list_norms(rewrite_and_verify(b.build_case(build(b, b.input("B", "S", N, mean=1.0))))) == []
    )


@pytest.mark.parametrize(
    ("op_type", "kind"), [("LayerNormalization", "layer"), ("RMSNormalization", "rms")]
)
def test_norm_fuses_standard_ops(op_type, kind):
    b = make_builder(23)
    y = b.op(op_type, b.input("B", "S", N, std=0.1), b.param(N), epsilon=0.01)
    assert [norm.kind for norm in list_norms(rewrite_and_verify(b.build_case(y)))] == [kind]


def test_norm_rejects_statistics_that_are_used():
    b = make_builder()
    y, mean = b.multi_output_op("LayerNormalization", 2, b.input("B", "S", N), b.param(N))
    assert "also read by the caller" in join_reasons(rewrite_and_verify(b.build_case(y, mean)))


def test_norm_absorbs_casts_of_float16_model():
    b = make_builder(dtype=np.float16)
    upcast = b.op("Cast", b.input("B", "S", N, std=3000.0), to=TensorProto.FLOAT)
    scale, b.dtype = b.param(N), np.dtype(np.float32)
    downcast = b.op(
        "Cast", DIVISIONS[2](b, upcast, add_variance(b, upcast)), to=TensorProto.FLOAT16
    )
    result = rewrite_and_verify(b.build_case(b.op("Mul", scale, downcast)))
    assert list_standard_ops(result) == []
    assert list_norms(result)[0].signature == "norm-rms-f16-n40-f16-s1-b0-k0-tensor.f16"


def test_norm_rejects_scale_after_bias():
    b = make_builder()
    y = b.op("LayerNormalization", b.input("B", "S", N), *b.norm_params(N))
    assert list_standard_ops(rewrite_and_verify(b.build_case(b.op("Mul", y, b.param(N))))) == [
        "Mul"
    ]


@pytest.mark.parametrize("pre_norm", [False, True])
def test_norm_leaves_residual_to_linear(pre_norm):
    b = make_builder()
    x = b.input("B", "S", N)
    total = b.op("Add", x, b.linear(x, N, N))
    y = b.op("LayerNormalization", total, *b.norm_params(N))
    result = rewrite_and_verify(b.build_case(y, *[total] * pre_norm))
    assert (list_standard_ops(result), list_epilogues(result)) == ([], ["add.column,add.tensor"])


def test_norm_outputs_sum_with_other_consumer():
    b = make_builder()
    total = b.op("Add", b.input("B", "S", N), b.input("S", N))
    negated = b.op("Neg", total)
    result = rewrite_and_verify(
        b.build_case(b.op("LayerNormalization", total, *b.norm_params(N)), negated)
    )
    assert list_standard_ops(result) == ["Neg"]
    assert list_norms(result)[0].outputs_sum


@pytest.mark.parametrize(
    ("first", "step", "axis", "kind"),
    [(0, 1, 1, "position"), (2, 1, 1, "lookup"), (0, 2, 1, "lookup"), (0, 1, 0, "lookup")],
)
def test_norm_absorbs_embeddings(first, step, axis, kind):
    b = make_builder()
    ids = b.input_with_values(["B", "S"], np.array([[3, 0, -1, 7, 2]] * 2), np.array([[5]]))
    count = b.op("Gather", b.op("Shape", ids), b.ints(axis))
    positions = b.op("Slice", b.ints(*range(first, first + 8 * step, step)), b.ints(0), count)
    positions = b.op("Unsqueeze", positions, b.ints(1 - axis))
    total = b.op(
        "Add", b.op("Gather", b.param(9, N), ids), b.op("Gather", b.param(20, N), positions)
    )
    result = rewrite_and_verify(b.build_case(b.op("LayerNormalization", total, *b.norm_params(N))))
    assert [term.kind for term in list_norms(result)[0].terms] == ["lookup", kind]
    assert (list_standard_ops(result) == []) == (kind == "position")
