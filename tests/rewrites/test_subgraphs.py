"""If, Loop and Scan subgraphs, and local functions."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxopt
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.models import make_two_branch_case
from tests.support.running import assert_close, list_standard_ops, open_session, rewrite_and_verify


def list_subgraph_ops(model):
    return [[node.op_type for node in g.node] for g in protos.iter_subgraphs(model.graph.node)]


@pytest.mark.parametrize("constant_nodes", [False, True])
def test_subgraph_fusion_moves_weights_into_branches(constant_nodes):
    result = rewrite_and_verify(make_two_branch_case(constant_nodes=constant_nodes))
    assert list_subgraph_ops(result.model) == 2 * [["Linear", "Norm"]]
    assert list_standard_ops(result) == ["If"] and not result.model.graph.initializer
    assert rewrite_model(result.model).model == result.model


def test_subgraph_fusion_can_be_skipped():
    model = make_two_branch_case().model
    assert rewrite_model(model, ["bodies"]).model is model


@pytest.mark.parametrize("dtype", [np.float16, onnx.helper.tensor_dtype_to_np_dtype(16)])
def test_optimize_checks_16_bit_branches(dtype):
    result = onnxopt.optimize(
        make_two_branch_case(dtype).model, device="cpu", measure=False, threads=1
    )
    assert [node.op_type for node in protos.iter_fused_nodes(result.model)] == 2 * [
        "Linear",
        "Norm",
    ]
    assert [output.with_library for output in result.check.outputs] == [True, False]


def test_optimize_writes_weight_of_two_branches_once(tmp_path):
    case = make_two_branch_case(width=640)
    onnxopt.optimize(case.model, tmp_path / "out.onnx", device="cpu", measure=False, threads=1)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.05 * case.model.ByteSize()
    session = onnxopt.session(tmp_path / "out.onnx", device="cpu", threads=1)
    for feed in case.feeds:
        assert_close(session.run(None, feed)[0], open_session(case.model).run(None, feed)[0])


def test_subgraph_fusion_leaves_weight_shared_with_outer_graph():
    b = Builder(17)
    x, table = b.input(3, 16), b.weight(16, 16)
    rows = b.op("Gather", table, b.input_with_values([2], np.array([1, 5])))
    then_branch = b.subgraph(
        lambda: [b.value_info(b.op("Relu", b.op("MatMul", x, table)), [3, 16])]
    )
    else_branch = b.subgraph(lambda: [b.value_info(b.op("Add", x, b.mean(table, 0)), [3, 16])])
    selected = b.op(
        "If",
        b.input_with_values([], np.array(True)),
        then_branch=then_branch,
        else_branch=else_branch,
    )
    model = rewrite_and_verify(b.build_case(rows, selected)).model
    assert [tensor.name for tensor in model.graph.initializer] == [table]
    (linear,) = protos.iter_fused_nodes(model)
    assert helper.get_node_attr_value(linear, "weight_layout") == b"kn"


def test_subgraph_fusion_allows_loop_state_to_grow():
    b = Builder(17)
    state, condition = b.value_info("state", [1, 16]), b.value_info("going", [], np.bool_)

    def add_body():
        grown = b.op("Concat", "state", b.op("Tanh", b.linear("state", 16, 16)), axis=0)
        size = b.op("Cast", b.op("Size", "state"), to=1)
        return [
            b.value_info(b.op("Identity", "going"), [], np.bool_),
            b.value_info(b.op("Div", grown, size), [None, 16]),
        ]

    body = b.subgraph(add_body, [b.value_info("turn", [], np.int64), condition, state])
    body.input[2].type.tensor_type.shape.dim[0].dim_param = "rows"
    case = b.build_case(b.op("Loop", b.const(3, np.int64), "", b.input(1, 16), body=body))
    case.model.graph.output[0].CopyFrom(b.value_info(case.model.graph.output[0].name, [None, 16]))
    assert "Linear" in list_subgraph_ops(rewrite_and_verify(case).model)[0]


def test_subgraph_fusion_captures_from_two_scopes_up():
    b = Builder(17)
    weight, flag = b.weight(16, 16), b.input_with_values([], np.array(True))

    def add_body():
        total = b.op("Add", "hidden", b.linear("item", 16, 16))
        then_branch = b.subgraph(
            lambda: [b.value_info(b.op("Tanh", b.op("MatMul", total, weight)), [2, 16])]
        )
        else_branch = b.subgraph(lambda: [b.value_info(b.op("MatMul", "item", weight), [2, 16])])
        return [
            b.value_info(
                b.op("If", flag, then_branch=then_branch, else_branch=else_branch), [2, 16]
            )
        ]

    body = b.subgraph(add_body, [b.value_info("hidden", [2, 16]), b.value_info("item", [2, 16])])
    last = b.op("Scan", b.input(2, 16), b.input(4, 2, 16), body=body, num_scan_inputs=1)
    model = rewrite_and_verify(b.build_case(last)).model
    assert list_subgraph_ops(model) == [["Linear", "If"], ["Linear"], ["Linear"]]
    assert not model.graph.initializer


def make_function_call_case(domain, *body, opset=17):
    """Two calls of a function of (x, w): one with a slope, and one with its default."""
    b = Builder(17)
    y = b.op("Neg", b.op("Neg", b.input(3, 16)))
    case = b.build_case(y)
    first, second = case.model.graph.node
    for node in first, second:
        node.op_type, node.domain = "Layer", domain
        node.input.append(f"{node.name}_w")
        case.model.graph.initializer.append(
            onnx.numpy_helper.from_array(b.random(16, 16), node.input[1])
        )
    first.attribute.append(helper.make_attribute("slope", 0.5))
    leaky = helper.make_node("LeakyRelu", ["product"], ["y"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), leaky, *body]
    function = helper.make_function(
        domain, "Layer", ["x", "w"], ["y"], nodes, [helper.make_opsetid("", opset)]
    )
    function.attribute_proto.append(helper.make_attribute("slope", 0.25))
    case.model.functions.append(function)
    case.model.opset_import.append(helper.make_opsetid(domain, 1))
    case.model.ir_version = 10
    return case


@pytest.mark.parametrize("opset", [16, 17])
def test_inlining_keeps_outputs(opset):
    result = rewrite_and_verify(make_function_call_case("my.modules", opset=opset))
    assert opset == 16 or all(map(is_fused, result.model.graph.node))


def test_inlining_skips_unsafe_functions():
    noise = helper.make_node("RandomNormalLike", ["x"], ["unused"])
    for model, skip in [
        (make_function_call_case("com.microsoft").model, ()),
        (make_function_call_case("my.modules", noise).model, ()),
        (make_function_call_case("my.modules").model, ["functions"]),
    ]:
        assert rewrite_model(model, skip).model is model
