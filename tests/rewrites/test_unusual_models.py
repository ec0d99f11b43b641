"""Unusual but valid models pass through `optimize` intact, and oversized ones are rejected."""

import sys
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from onnxopt import OnnxoptError
from onnxopt.rewrites.ir import limits
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.running import list_executed_ops, list_specs, open_session


def optimize(model, **options):
    return onnxopt.optimize(model, device="cpu", measure=False, threads=1, **options)


def set_domain(case, domain, *op_types):
    for node in case.model.graph.node:
        node.domain = domain if node.op_type in op_types else node.domain
    case.model.opset_import.append(helper.make_opsetid(domain, 1))
    return case.model


def parse_model(text, **weights):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]>'
    model, rng = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, values in weights.items():
        if isinstance(values, tuple):
            values = rng.standard_normal(values, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


UNUSUAL_INTERFACES = {
    "sequence": "g (seq(float[N, 8]) s) => (float[?, 8] y) "
    "{ x = ConcatFromSequence<axis = 0>(s)  y = MatMul(x, w) }",
    "sequence out": "g (float[N, 8] x) => (seq(float) y) "
    "{ h = MatMul(x, w)  y = SplitToSequence(h) }",
    "optional": "g (optional(float[N, 8]) o) => (float[N, 8] y) "
    "{ x = OptionalGetElement(o)  y = MatMul(x, w) }",
    "strings": "g (string[N, 8] s) => (float[N, 8] y, string[N, 8] t) { t = StringConcat(s, s) "
    'x = ai.onnx.ml.LabelEncoder<keys_strings = ["one", "two"], values_floats = [1.0, 2.0]>(s) '
    "y = MatMul(x, w) }",
    "map": "g (map(int64, float) m) => (float[1, 8] y) { x = ai.onnx.ml.DictVectorizer"
    "<int64_vocabulary = [0, 1, 2, 3, 4, 5, 6, 7]>(m)  y = MatMul(x, w) }",
    "maps out": "g (float[N, 8] x) => (seq(map(int64, float)) y) { h = MatMul(x, w) "
    "y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3, 4, 5, 6, 7]>(h) }",
    "no rows": "g (float[0, 8] x) => (float[0, 8] y) { h = MatMul(x, w)  y = Relu(h) }",
    "no length": "g (float[N, 0, 8] x) => (float[N, 0, 8] y) { y = MatMul(x, w) }",
    "input as output": "g (float[N, 8] x) => (float[N, 8] x, float[N, 8] y) { y = MatMul(x, w) }",
    "weight as output": "g (float[N, 8] x) => (float[8, 8] w, float[N, 8] y) { y = MatMul(x, w) }",
    "other domain": "g (float[N, 8] x) => (float[N, 8] y) "
    "{ h = com.microsoft.Gelu(x)  y = MatMul(h, w) }",
}


@pytest.mark.parametrize("text", UNUSUAL_INTERFACES.values(), ids=UNUSUAL_INTERFACES)
def test_optimize_keeps_and_checks_unusual_interface(text):
    model = parse_model(text, w=(8, 8))
    result = optimize(model)
    assert len(list_specs(result.model)) == 1 and result.check.samples == 4
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )


def test_rewrite_ignores_standard_op_name_in_other_domain():
    b = Builder(17)
    model = set_domain(
        b.build_case(b.op("Relu", b.linear(b.input(3, 8), 8, 8))), "x", "MatMul", "Relu"
    )
    assert rewrite_model(model).model is model
    with pytest.raises(OnnxoptError, match="does not load in onnxruntime"):
        optimize(model)


@pytest.mark.parametrize(
    ("opset", "dtype", "k_size"),
    [(17, np.float64, 8), (17, np.int32, 8), (17, np.float32, 0), (7, np.float32, 8)],
)
def test_optimize_returns_unsupported_model_unchanged(opset, dtype, k_size):
    b = Builder(opset, dtype)
    model = b.build_case(
        b.op("Add", b.op("MatMul", b.input(3, k_size), b.param(k_size, 8)), b.param(8))
    ).model
    assert optimize(model).model == model


@pytest.mark.parametrize("rename", [lambda name: "", lambda name: f"层/é {name}\n"])
def test_optimize_accepts_any_node_and_value_name(rename):
    b = Builder(11)
    case = b.build_case(b.linear(b.gelu_erf(b.linear(b.input(3, 8), 8, 8)), 8, 8))
    graph = case.model.graph
    for node in graph.node:
        node.name = rename(node.name)
        for names in node.input, node.output:
            names[:] = [rename(name) or name for name in names]
    for value in *graph.input, *graph.output, *graph.initializer:
        value.name = rename(value.name) or value.name
    fused = optimize(case.model).explanation.fused
    assert len({node.name for node in fused}) == 2


def add_dequantized_constant(b, *shape, dtype=np.int8, **attrs):
    values = b.const(np.clip(b.random(*shape, std=3), -7, 7).round(), dtype)
    scale_shape = [shape[0] // attrs["block_size"], shape[1]] if attrs else []
    return b.op("DequantizeLinear", values, b.const(np.full(scale_shape, 0.1)), **attrs)


def add_qdq_pair(b, x):
    parameters = b.const(0.05), b.const(128, np.uint8)
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *parameters), *parameters)


def add_int4_layer(b, x):
    int4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    weight = add_dequantized_constant(b, 32, 32, dtype=int4, axis=0, block_size=16)
    return b.op("Relu", b.op("Add", b.op("MatMul", x, weight), b.param(32)))


def add_qdq_matmul(b, x):
    return b.op("Tanh", b.op("MatMul", add_qdq_pair(b, x), add_dequantized_constant(b, 32, 32)))


def add_qdq_sum(b, x):
    total = b.op("Add", add_qdq_pair(b, x), add_qdq_pair(b, b.op("Tanh", x)))
    return b.op("LayerNormalization", add_qdq_pair(b, total), *b.norm_params(32))


def add_dynamic_quantized_layer(b, x):
    values, scale, zero = b.multi_output_op("DynamicQuantizeLinear", 3, x)
    accumulators = b.op("MatMulInteger", values, b.const(b.random(32, 32, std=9), np.int8), zero)
    scaled = b.op("Mul", b.op("Cast", accumulators, to=1), b.op("Mul", scale, 0.01))
    total = b.op("Add", b.op("Add", scaled, b.param(32)), x)
    return b.op("LayerNormalization", total, *b.norm_params(32))


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (add_int4_layer, "MatMulNBits"),
        (add_qdq_sum, "QLinearAdd"),
    ],
)
def test_rewrite_keeps_onnxruntime_integer_kernels(layer, kernel, tmp_path):
    b = Builder(21)
    case = b.build_case(b.linear(layer(b, b.input(2, 4, 32)), 32, 8))
    result = rewrite_model(case.model)
    assert list_specs(result.model)
    for model in case.model, result.model:
        session = open_session(model, library=True, profile=tmp_path / "profile")
        session.run(None, case.feeds[0])
        assert kernel in list_executed_ops(session)


@pytest.mark.parametrize(
    "layer", [add_int4_layer, add_qdq_matmul, add_qdq_sum, add_dynamic_quantized_layer]
)
def test_optimize_passes_check_on_quantized_model(layer):
    b = Builder(21, sizes=[{"rows": 4}])
    case = b.build_case(b.linear(layer(b, b.linear(b.input(2, "rows", 32), 32, 32)), 32, 8))
    assert optimize(case.model).explanation.fused


def add_chain_layer(b, x, h):
    return b.op("Relu", b.linear(h, 16, 16))


def add_fan_out_layer(b, x, h):
    return b.op("Max", h, b.op("Softsign", b.linear(x, 16, 16)))


def add_tied_layer(b, x, h):
    return b.op("Tanh", b.op("MatMul", h, "const_2"))


@pytest.mark.parametrize("layer", [add_chain_layer, add_fan_out_layer, add_tied_layer])
def test_rewrite_work_is_linear_in_node_count(layer):
    def count_calls(layers):
        b, count = Builder(17), 0
        x = h = b.input(2, 16)
        b.weight(16, 16)
        for _ in range(layers):
            h = layer(b, x, h)
        model = b.build_case(h).model

        def count_call(*_):
            nonlocal count
            count += 1

        sys.setprofile(count_call)
        try:
            assert len(list_specs(rewrite_model(model).model)) == layers
        finally:
            sys.setprofile(None)
        return count

    count_calls(2)  # fills caches
    assert count_calls(80) < 4.2 * count_calls(20)


def make_nested_ifs(depth):
    model = parse_model("g (bool c, float[2, 8] x) => (float[2, 8] y) {}", w=(8, 8))
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = f"{name}_{level}"
            graph.output.append(helper.make_tensor_value_info(graph.name, 1, [2, 8]))
        node.attribute[0].g.node.append(helper.make_node("Neg", ["x"], [f"else_branch_{level}"]))
    graph.node.append(helper.make_node("MatMul", ["x", "w"], [graph.output[0].name]))
    return model


def test_optimize_accepts_max_nesting_depth():
    result = optimize(make_nested_ifs(limits.MAX_NESTING_DEPTH))
    assert result.check.error < 1e-6 and result.check.outputs[-1].with_library is False


@pytest.mark.parametrize("k_size", [limits.MAX_NESTING_DEPTH + 1, 400])
def test_optimize_rejects_deeper_nesting(k_size, tmp_path):
    (tmp_path / "in.onnx").write_bytes(make_nested_ifs(k_size).SerializeToString())
    for source in make_nested_ifs(k_size), tmp_path / "in.onnx":
        with pytest.raises(OnnxoptError, match="more than 24 deep"):
            optimize(source)


def make_nested_functions(levels, call_count, last="Neg"):
    model = parse_model("g (float[2] x) => (float[2] y) { y = my.F0(x) }")
    model.opset_import.append(helper.make_opsetid("my", 1))
    for level in range(levels):
        callee = f"F{level + 1}" if level + 1 < levels else last
        domain, names = "my" * callee.startswith("F"), [f"v{n}" for n in range(call_count + 1)]
        nodes = [helper.make_node(callee, [a], [b], domain=domain) for a, b in pairwise(names)]
        model.functions.append(
            helper.make_function(
                "my", f"F{level}", names[:1], names[-1:], nodes, model.opset_import
            )
        )
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_nested_functions(12, 10), "more than 500,000 nodes"),
        (make_nested_functions(40, 1), "more than 24 deep"),
        (make_nested_functions(2, 1, "F0"), "calls itself"),
    ],
)
def test_limits_count_functions_as_inlined(model, message):
    for command in optimize, onnxopt.explain:
        with pytest.raises(OnnxoptError, match=message):
            command(model)


def test_optimize_rejects_too_many_nodes(tmp_path):
    node = onnx.ModelProto(graph=onnx.GraphProto(node=1000 * [helper.make_node("Neg", "x", "y")]))
    start = parse_model("g (float[2] x) => (float[2] y) {}").SerializeToString()
    (tmp_path / "in.onnx").write_bytes(start + 501 * node.SerializeToString())
    with pytest.raises(OnnxoptError, match="more than 500,000 nodes"):
        optimize(tmp_path / "in.onnx")
