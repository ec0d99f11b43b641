"""Norms and projections as Keras and Flax export them."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.builder import Builder
from tests.support.edge_cases import EDGE_CASES
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_standard_ops,
    rewrite_and_verify,
)

N = 24


def make_builder(opset=17):
    return Builder(opset, sizes=[{"B": 2, "S": 5}, {"B": 1, "S": 1}])


def add_rsqrt(b, variance):
    return b.op("Reciprocal", b.op("Sqrt", b.op("Add", variance, 1e-2)))


def add_keras_norm(b, x, offset="sub", mean_of=None, scale=None, shift_factor=None):
    mean = b.op("GlobalAveragePool", mean_of or x)
    deviation = b.op("Sub", x, mean)
    variance = b.op("GlobalAveragePool", b.op("Mul", deviation, deviation))
    factor = b.op("Mul", add_rsqrt(b, variance), scale or b.param(N))
    if offset == "sub":
        shift = b.op("Sub", b.param(N), b.op("Mul", mean, shift_factor or factor))
    else:
        shift = b.op("Mul", mean if offset == "wrong sign" else b.op("Neg", mean), factor)
        shift = shift if offset == "no bias" else b.op("Add", shift, b.param(N))
    return b.op("Add", b.op("Mul", x, factor), shift)


def add_flax_norm(b, x, floors=(0.0,), counts=(N, N), axis=-1, new_axis=-1):
    mean, second_moment = (
        b.op("Div", b.op("ReduceSum", value, b.ints(axis), keepdims=0), float(count))
        for value, count in zip((x, b.op("Mul", x, x)), counts, strict=True)
    )
    variance = b.op("Sub", second_moment, b.op("Pow", mean, 2.0))
    if floors:
        variance = b.op("Max", floors[0], variance, *floors[1:])
    if new_axis is not None:
        mean, variance = (b.op("Unsqueeze", value, b.ints(new_axis)) for value in (mean, variance))
    factor = b.op("Mul", add_rsqrt(b, variance), b.param(1, 1, N))
    return b.op("Add", b.op("Mul", b.op("Sub", x, mean), factor), b.param(1, 1, N))


def add_channel_norm(b, x, form="tf2onnx", scale=1.0, axes=(0, 2, 3), width=N, count_axes=None):
    shape = b.op("Cast", b.op("Shape", x), to=TensorProto.INT32)
    sizes = (b.op("Slice", shape, b.ints(axis), b.ints(axis + 1)) for axis in (0, 1))
    rows = b.op("Mul", b.op("Mul", *sizes), b.const([N // width], np.int32))
    rows = b.op("Cast", rows, to=TensorProto.INT64)
    image = b.op("Reshape", x, b.op("Concat", b.ints(1), rows, b.ints(width, 1), axis=0))
    ones, zeros = (b.op("Expand", number, rows) for number in (scale, 0.0))
    if form == "instance":
        y = b.op("InstanceNormalization", image, ones, zeros, epsilon=1e-3)
    elif form == "training":
        running_statistics = (b.op("Expand", 0.5, rows) for _ in range(2))  # updated in place
        inputs = image, ones, zeros, *running_statistics
        y = b.multi_output_op("BatchNormalization", 3, *inputs, training_mode=1)[0]
    elif form == "inference":
        y = b.op("BatchNormalization", image, ones, zeros, zeros, ones)
    else:
        mean = b.mean(image, 0, 2, 3)
        centered = b.op("Sub", image, mean if axes == (0, 2, 3) else b.mean(image, *axes))
        total = b.op("ReduceSumSquare", centered, axes=[0, 2, 3], keepdims=0)
        sizes = b.op("Gather", b.op("Shape", image), b.ints(*count_axes or (0, 2, 3)))
        count = b.op("Cast", b.op("ReduceProd", sizes, keepdims=0), to=TensorProto.FLOAT)
        statistics = b.op("Squeeze", mean, b.ints(0, 2, 3)), b.op("Div", total, count)
        y = b.op("BatchNormalization", image, ones, zeros, *statistics, epsilon=1e-3)
    return b.affine(b.op("Reshape", y, b.op("Cast", shape, to=TensorProto.INT64)), N)


NORMS = {
    "keras 2": add_keras_norm,
    "keras 3": lambda b, x: add_keras_norm(b, x, "add"),
    "keras without bias": lambda b, x: add_keras_norm(b, x, "no bias"),
    "flax": add_flax_norm,
    "flax without clamp": lambda b, x: add_flax_norm(b, x, floors=()),
    "tf2onnx batch norm": add_channel_norm,
    "training mode": lambda b, x: add_channel_norm(b, x, "training"),
    "instance norm": lambda b, x: add_channel_norm(b, x, "instance"),
}
NORM_LOOKALIKES = {
    "mean is added": lambda b, x: add_keras_norm(b, x, "wrong sign"),
    "mean of another tensor": lambda b, x: add_keras_norm(b, x, mean_of=b.op("Abs", x)),
    "mean has another factor": lambda b, x: add_keras_norm(b, x, shift_factor=b.param(N)),
    "scale varies by row": lambda b, x: add_keras_norm(b, x, scale=b.param(N, 1)),
    "pool over two axes": lambda b, x: add_keras_norm(b, b.op("Unsqueeze", x, b.ints(0))),
    "positive floor": lambda b, x: add_flax_norm(b, x, floors=(2.0,)),
    "second floor": lambda b, x: add_flax_norm(b, x, floors=(0.0, 2.0)),
    "wrong count": lambda b, x: add_flax_norm(b, x, counts=(N + 1, N + 1)),
    "wrong count of the mean": lambda b, x: add_flax_norm(b, x, counts=(N + 1, N)),
    "wrong count of the squares": lambda b, x: add_flax_norm(b, x, counts=(N, N - 1)),
    "other axis": lambda b, x: add_flax_norm(b, x, axis=1),
    "statistics of other rows": lambda b, x: add_flax_norm(b, x, new_axis=1),
    "reduced axis is not restored": lambda b, x: add_flax_norm(b, x, new_axis=None),
    "batch norm with a scale": lambda b, x: add_channel_norm(b, x, scale=2.0),
    "variance around another mean": lambda b, x: add_channel_norm(b, x, axes=(0, 1, 3)),
    "batch norm with a wrong count": lambda b, x: add_channel_norm(b, x, count_axes=(0, 3)),
    "running statistics": lambda b, x: add_channel_norm(b, x, "inference"),
    "half rows": lambda b, x: add_channel_norm(b, x, "instance", width=N // 2),
}


@pytest.mark.parametrize("name", NORMS)
def test_layer_norm_fuses(name):
    b = make_builder()
    result = rewrite_and_verify(b.build_case(NORMS[name](b, b.input("B", "S", N, mean=1.0))))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["Norm"], [])


@pytest.mark.parametrize("name", NORM_LOOKALIKES)
def test_layer_norm_rejects_lookalike(name):
    b = Builder(17)
    y = NORM_LOOKALIKES[name](b, b.input(N, N, N, mean=1.0))
    assert "Norm" not in list_fused_ops(rewrite_and_verify(b.build_case(y)))


def test_layer_norm_rejects_batch_norm_over_several_images():
    b = Builder(17)
    image = b.op("Reshape", b.input(2, 3, N), b.ints(2, 3, N, 1))
    ones, zeros = b.const(np.ones(3)), b.const(np.zeros(3))
    inputs = image, ones, zeros, b.param(3), b.param(3)
    y = b.multi_output_op("BatchNormalization", 3, *inputs, training_mode=1)[0]
    assert not list_fused_ops(rewrite_and_verify(b.build_case(b.op("Reshape", y, b.ints(2, 3, N)))))


@pytest.mark.parametrize("name", ["keras_layer_norm_as_batch_norm", "layer_norm_mean_of_squares"])
def test_edge_case_layer_norm_leaves_no_standard_op(name):
    assert list_standard_ops(rewrite_and_verify(EDGE_CASES[name]())) == []


def add_einsum(b, left, right, equation):
    return b.op("Einsum", left, right, equation=equation)


def add_decomposed_einsum(b, left, right, equation, *, reverses_rows=False, **attrs):
    """As tf2onnx writes it. `reverses_rows` and `attrs` make lookalikes."""
    left_axes, right_axes, result = equation.replace("->", ",").split(",")
    batch = [axis for axis in result if axis in left_axes and axis in right_axes]
    rows = [axis for axis in left_axes if axis not in right_axes]
    columns = [axis for axis in right_axes if axis not in left_axes]
    contracted = [axis for axis in left_axes if axis not in result]
    all_axes = batch + rows + columns + contracted

    def align(x, axes):
        expanded = [*axes, *(axis for axis in all_axes if axis not in axes)]
        x = b.op("Unsqueeze", x, b.ints(*range(len(axes), len(all_axes))))
        return b.op("Transpose", x, perm=[expanded.index(axis) for axis in all_axes])

    def get_sizes(x, axes):
        return b.op("Gather", b.op("Shape", x), b.ints(*map(all_axes.index, axes)))

    def flatten(x):
        sizes = [b.op("ReduceProd", get_sizes(x, axes)) for axes in (batch, contracted) if axes]
        return b.op("Reshape", x, b.op("Concat", *sizes[:-1], b.ints(-1), sizes[-1], axis=0))

    left, right = align(left, left_axes), align(right, right_axes)
    if batch:
        product = b.op("MatMul", flatten(left), b.op("Transpose", flatten(right), perm=[0, 2, 1]))
    else:
        product = b.op("Gemm", flatten(left), flatten(right), **{"transB": 1, **attrs})
    sizes = get_sizes(left, batch + rows[:: -1 if reverses_rows else 1]), get_sizes(right, columns)
    target = b.op("Concat", *sizes, b.ints(*[1] * len(contracted)), axis=0)
    order = [all_axes.index(axis) for axis in (*result, *contracted)]
    y = b.op("Transpose", b.op("Reshape", product, target), perm=order)
    return b.op("Squeeze", y, b.ints(*range(len(result), len(all_axes))))


def build_case(b, y, rank):
    """ONNX's inference loses the rank at a Reshape to computed sizes."""
    case = b.build_case(y)
    case.model.graph.output[0].CopyFrom(b.value_info(y, [None] * rank))
    return case


@pytest.mark.parametrize("batch", ["B", 1])
@pytest.mark.parametrize("einsum", [add_einsum, add_decomposed_einsum])
def test_keras_encoder_fuses_to_the_same_nodes_as_bert(einsum, batch):
    b = make_builder()
    x = b.input(batch, "S", N)
    for add_norm in add_keras_norm, add_channel_norm:
        q, k, v = (
            b.op("Add", einsum(b, x, b.weight(N, 3, 8), "abc,cde->abde"), b.param(3, 8))
            for _ in range(3)
        )
        scores = einsum(b, k, b.op("Mul", q, 0.25), "aecd,abcd->acbe")
        context = einsum(b, b.op("Softmax", scores), v, "acbe,aecd->abcd")
        y = einsum(b, context, b.weight(3, 8, N), "abcd,cde->abe")
        x = add_norm(b, b.op("Add", x, b.op("Add", y, b.param(N))))
    result = rewrite_and_verify(build_case(b, x, 3))
    assert list_fused_ops(result) == ["Linear", "Attention", "Linear", "Norm"] * 2
    assert list_standard_ops(result) == []


@pytest.mark.parametrize(
    "options",
    [{}, {"transB": 0}, {"alpha": 2.0}, {"reverses_rows": True}],
    ids=str,
)
def test_decomposed_einsum_rejects_lookalike(options):
    b = Builder(17)
    operands = b.input(2, 3, 3, 4), b.weight(3, 4, 12)
    y = add_decomposed_einsum(b, *operands, "abcd,cde->abe", **options)
    standard_ops = list_standard_ops(rewrite_and_verify(build_case(b, y, 3), skip=["view"]))
    assert ("Squeeze" in standard_ops) == bool(options)


@pytest.mark.parametrize("seed", range(12))
def test_einsum_with_weight_becomes_linear_in_any_axis_order(seed):
    rng, b = np.random.default_rng(seed), make_builder()
    sizes = {"a": "B", "b": "S", "c": 3, "d": 4, "e": 4, "f": 3}
    rows, contracted, columns = (axes[: rng.integers(1, 3)] for axes in ("ab", "cd", "ef"))
    data_axes, weight_axes, result_axes = (
        "".join(rng.permutation(list(axes)))
        for axes in (rows + contracted, contracted + columns, rows + columns)
    )
    order = -1 if seed % 2 else 1
    operands = b.input(*map(sizes.get, data_axes)), b.param(*map(sizes.get, weight_axes))
    equation = f"{','.join([data_axes, weight_axes][::order])}->{result_axes}"
    y = b.op("Einsum", *operands[::order], equation=equation)
    assert "Linear" in list_fused_ops(rewrite_and_verify(b.build_case(y)))


@pytest.mark.parametrize(
    ("bias_shape", "is_fused"),
    [((4, 4), True), ((4, 1), True), ((1, 1, 4), True), ((4, 4, 4), False), ((1,) * 5, False)],
)
def test_einsum_takes_only_a_bias_that_is_equal_for_all_rows(bias_shape, is_fused):
    b = make_builder()
    y = b.op("Einsum", b.input("B", 4, N), b.weight(N, 4, 4), equation="...c,cde->...de")
    result = rewrite_and_verify(b.build_case(b.op("Add", b.param(*bias_shape), y)))
    assert list_epilogues(result) == ["add.column" if is_fused else ""]


@pytest.mark.parametrize(
    ("equation", "data_shape", "reason"),
    [
        ("abc,acd->abd", (4, 4, 4), "one matrix"),
        ("abc,cde->abd", (4, 4, 4), "one matrix"),
        ("abc,cde->ade", (4, 4, 4), "one matrix"),
        ("abc,cdd->abd", (4, 4, 4), ""),
        ("abc,cde->abde", (4, 4, 1), "may broadcast"),
        ("abc,cde->abde", (4, 4, "K"), "may broadcast"),
    ],
)
def test_einsum_with_weight_rejects_lookalike(equation, data_shape, reason):
    b = Builder(17, sizes=[{"K": 4}, {"K": 1}])
    y = b.op("Einsum", b.input(*data_shape), b.param(4, 4, 4), equation=equation)
    result = rewrite_and_verify(b.build_case(y))
    assert list_standard_ops(result) == ["Einsum"]
    assert reason in join_reasons(result)
