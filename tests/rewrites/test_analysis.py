"""Symbolic shapes and views, against what onnxruntime really computes."""

import numpy as np
import onnx
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxopt.rewrites.analysis.inference import infer_tensor_infos
from onnxopt.rewrites.analysis.sizes import Undecidable
from onnxopt.rewrites.analysis.views import View, apply_view_op
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.running import list_standard_ops, open_session, rewrite_and_verify

SIZES = {"A": 5, "B": 7}


def add_random_view_ops(data, b, x):
    """Ops that only move elements. Returns each one's result."""

    def choose(options):
        return data.draw(st.sampled_from(list(options)))

    results, rank = [], 3
    for _ in range(data.draw(st.integers(1, 5))):
        axis = choose(range(rank))
        match choose(["Transpose", "Flatten", "Expand", "Slice", "Reshape"]):
            case "Transpose":
                x = b.op("Transpose", x, perm=data.draw(st.permutations(range(rank))))
            case "Flatten":
                x, rank = b.op("Flatten", x, axis=axis), 2
            case "Expand":
                sizes = [2 if index == axis else 1 for index in range(rank + 1)]
                results.append(b.op("Unsqueeze", x, b.ints(axis)))
                x, rank = b.op("Expand", results[-1], b.ints(*sizes)), rank + 1
            case "Slice":
                bounds = choose([(0, 1), (-3, 2**40), (0, 4), (-1, 2**63 - 1)])
                x = b.op("Slice", x, b.ints(bounds[0]), b.ints(bounds[1]), b.ints(axis))
            case "Reshape":
                x, rank = b.op("Reshape", x, b.ints(*[0] * axis, -1)), axis + 1
        results.append(x)
    return results


@settings(max_examples=80)
@given(st.data())
def test_inferred_shapes_and_views_match_runtime(data):
    b = Builder(17)
    source = np.arange(5 * 7 * 12, dtype=np.float32).reshape(5, 7, 12)
    results = add_random_view_ops(data, b, b.input_with_values(["A", "B", 12], source))
    case = b.build_case()
    case.model.graph.output.extend(b.value_info(name, None) for name in results)
    graph = ImportedModel(case.model).graph
    infer_tensor_infos(graph)
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
    view = View.make_contiguous(graph.get_shape(graph.inputs[0]))
    sizes = dict(zip(view.shape[:2], SIZES.values(), strict=True))

    for name, actual in zip(
        results, open_session(case.model).run(None, case.feeds[0]), strict=True
    ):
        assert tuple(size.subs(sizes) for size in graph.get_shape(tensors[name])) == actual.shape
        try:
            view = view and apply_view_op(graph, view, tensors[name])
        except Undecidable:
            view = None
        if view:
            indices = np.array(int(view.offset.subs(sizes)))
            for loop in view.loops:
                count, stride = (int(sympy.sympify(size).subs(sizes)) for size in loop)
                indices = indices[..., None] + stride * np.arange(count)
            np.testing.assert_array_equal(indices.ravel(), actual.ravel())


def test_fold_shapes_unblocks_fusion():
    b = Builder(17, sizes=[{"S": 3}, {"S": 8}])
    matmul = b.op("MatMul", b.input(2, "S", 9), b.weight(9, 20))
    ones = b.op("Expand", b.const(1.0), b.op("Shape", matmul))
    case = b.build_case(b.op("Relu", matmul), ones)
    assert "Relu" not in list_standard_ops(rewrite_and_verify(case))


def test_inference_ignores_stale_value_info():
    b = Builder(17, sizes=[{"S": 3}, {"S": 8}])
    x = b.op("Neg", b.input("S", 9))
    case = b.build_case(b.linear(x, 9, 20), b.op("Neg", b.op("Shape", x)))
    stale = onnx.ModelProto()
    stale.CopyFrom(case.model)
    stale.graph.value_info.append(b.value_info(x, [3, 9]))
    graph = ImportedModel(stale).graph
    infer_tensor_infos(graph)
    assert not graph.tensor_infos[x].shape[0].is_Integer


def test_drop_no_ops_keeps_lookalikes():
    b = Builder(17, sizes=[{"S": 4}])
    h = b.op("MatMul", b.input("S", 4, 9), b.weight(9, 4))
    for op_type, inputs, attributes in [
        ("Reshape", [b.ints(0, -1, 4)], {}),
        ("Transpose", [], {"perm": [0, 1, 2]}),
        ("Expand", [b.ints(4, 1)], {}),
        ("Cast", [], {"to": onnx.TensorProto.FLOAT}),
        ("Dropout", [], {}),
    ]:
        h = b.op(op_type, h, *inputs, **attributes)
    same_shape = b.op("Transpose", b.op("Relu", h), perm=[0, 2, 1])
    assert list_standard_ops(rewrite_and_verify(b.build_case(b.op("Tanh", same_shape)))) == [
        "Transpose",
        "Tanh",
    ]


def build_case_with_linear(b, *outputs):
    """Normalization is kept only if something fuses."""
    return b.build_case(*outputs, b.linear(b.input(2, 9), 9, 4))


def test_inference_separates_same_named_axes_that_differ():
    b = Builder(17, sizes=[{"P": 3, "S": 2, "T": 5}])
    tokens, past, mask = b.input("S"), b.input("P"), b.input("T")
    total = b.op("Add", b.op("Concat", past, tokens, axis=0), mask)
    case = build_case_with_linear(b, total, b.op("Neg", b.op("Shape", mask)))
    case.model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "S"
    assert open_session(rewrite_model(case.model).model, library=True).run(None, case.feeds[0])[
        1
    ] == [-5]


def test_inference_handles_zero_size_in_reshape():
    b = Builder(17, sizes=[{"N": 0}, {"N": 2}])
    target = b.op("Concat", b.op("Shape", b.input("N")), b.ints(-1), axis=0)
    reshaped = b.op("Reshape", b.input(4, 6), target)
    rewrite_and_verify(build_case_with_linear(b, b.op("Neg", b.op("Shape", reshaped))))


def test_inference_handles_size_overflow_in_cast():
    b = Builder(17, sizes=[{"N": 3}])
    sizes = b.op("Concat", b.op("Shape", b.input("N")), b.ints(2**63 - 1), axis=0)
    last = b.op("Gather", b.op("Cast", sizes, to=onnx.TensorProto.INT32), b.ints(1))
    rewrite_and_verify(build_case_with_linear(b, b.op("Neg", last)))
