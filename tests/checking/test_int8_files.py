"""The check on int8 files, in which one flipped rounding changes every later value."""

from functools import cache, partial

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType

from onnxopt.checking.evidence import plan_subgraph_replay
from onnxopt.checking.flips import expose_roundings, select_variant
from onnxopt.checking.graph_diff import GraphDiff
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.custom_ops.schema import Format
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_regions
from onnxopt.runtime.runner import Runner
from onnxopt.tuning.decisions import rewrite_with_tuning
from tests.support.checking import check
from tests.support.detectors import add_backbone, add_head
from tests.support.int8_files import Int8Builder, list_attention_matmuls, run_quantizer
from tests.support.packing import PACKABLE_HEADS, Transformer, make_random_mask
from tests.support.running import join_reasons, list_specs


def make_convolutions():
    b = Int8Builder(17, sizes=[{"batch": 2}])
    x = b.op("Relu", b.conv(b.input("batch", 3, 40, 36), 3, 32))
    x = b.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = b.op("Relu", b.op("Add", b.conv(b.op("Relu", b.conv(x, 32, 32)), 32, 32), x))
    case = b.build_case(x)
    return case.model, case.feeds


def make_transformer():
    transformer = Transformer(PACKABLE_HEADS["first"])
    model = transformer.make_model()
    return model, [transformer.make_feed(model, make_random_mask(np.random.default_rng(0), 3, 9))]


FORMS = {
    "dynamic": (make_transformer, None),
    "static": (make_transformer, {"op_types_to_quantize": ["MatMul"]}),
    "static_packed": (
        make_transformer,
        {
            "op_types_to_quantize": ["MatMul"],
            "nodes_to_exclude": list_attention_matmuls(make_transformer()[0]),
        },
    ),
    "qdq_conv": (make_convolutions, {}),
    "uint8_conv": (make_convolutions, {"activation_type": QuantType.QUInt8}),
    "qoperator_conv": (
        make_convolutions,
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    ),
}


@cache
def make_quantized_model(form):
    make_model, options = FORMS[form]
    model, feeds = make_model()
    return run_quantizer(
        model, None if options is None else feeds, per_channel=True, **options or {}
    )


@pytest.mark.parametrize("form", FORMS)
def test_fused_model_passes_at_the_float32_tolerance(form):
    model = make_quantized_model(form)
    fused = rewrite_model(model).model
    assert any(spec.format is Format.AFFINE8 for spec in list_specs(fused))
    result = check(model, form_regions(fused))
    assert (result.passed, result.tolerance) == (True, 1e-4)


@pytest.mark.parametrize(
    ("form", "reason"),
    [("qdq_conv", ""), ("uint8_conv", "uint8 activations"), ("qoperator_conv", "QLinearConv")],
)
def test_cpu_leaves_convolutions_that_onnxruntime_runs_on_bytes(form, reason):
    model = make_quantized_model(form)
    on_cpu, on_gpu = (rewrite_with_tuning(model, (), arch) for arch in (None, "sm_80"))
    assert (on_cpu.model is model) == bool(reason)
    assert reason in join_reasons(on_cpu)
    assert list_specs(on_gpu.model)


def find_attribute(model, name):
    """Of the second AFFINE8 node that has it, so that other layers follow."""
    nodes = (node for node in filter(is_fused, model.graph.node))
    affine = (n for n in nodes if any(a.s == b"affine8" for a in n.attribute))
    return [a for node in affine for a in node.attribute if a.name == name][1]


def corrupt_weight_scale(model):
    """Of one channel, by 1%."""
    tensor = [t for t in protos.iter_weights(model) if t.name.endswith("_scales")][1]
    scales = numpy_helper.to_array(tensor).copy()
    scales.flat[3] *= 1.01
    tensor.CopyFrom(numpy_helper.from_array(scales, tensor.name))


def corrupt_input_scale(model):
    find_attribute(model, "input_scale").f *= 1.002


def corrupt_input_zero_point(model):
    find_attribute(model, "input_zero_point").i -= 60


def corrupt_output_scale(model):
    find_attribute(model, "parameters").floats[0] *= 1.002


def corrupt_output_zero_point(model):
    """After a Relu it is 0, so this lets negative values through."""
    attribute = find_attribute(model, "parameters")
    assert attribute.floats[-1] == 0
    attribute.floats[-1] = 1


@pytest.mark.parametrize(
    ("form", "corrupt"),
    [
        ("dynamic", corrupt_weight_scale),
        ("static", corrupt_input_scale),
        ("static", corrupt_input_zero_point),
        ("static", corrupt_output_scale),
        ("qdq_conv", corrupt_weight_scale),
        ("qdq_conv", corrupt_output_zero_point),
        ("qoperator_conv", corrupt_input_scale),
        ("qoperator_conv", corrupt_output_scale),
    ],
)
def test_wrong_parameter_fails(form, corrupt):
    model = make_quantized_model(form)
    candidate = protos.copy(rewrite_model(model).model)
    corrupt(candidate)
    assert not check(model, candidate).passed


def make_single_rounding(form, steps):
    """A GEMM of zeros, whose bias is `steps` times the scale of the rounding after it."""
    b, scale = Int8Builder(17), 2.0**-5
    x = b.input_with_values([1, 40], np.zeros((1, 40), np.float32))
    if form == "qoperator":
        weight, *parameters = b.integer_weight(40, len(steps))
        bias = b.const(np.round(steps / 2.0**-13), np.int32)
        inputs = *b.quantize(x), weight, b.const(2.0**-13), parameters[1], bias, *b.parameters()
        y = b.op("DequantizeLinear", b.contrib("QGemm", *inputs), *b.parameters())
    else:
        weight = b.dequantized_weight(40, len(steps))
        y = b.op("Gemm", b.round(x), weight, b.const(steps * scale))
        if form == "moved":  # the BatchedMatMul reads a value that the reference lacks
            y = b.round(b.op("Mul", b.op("Transpose", y, perm=[1, 0]), 0.5), scale / 2)
            y = b.op("MatMul", b.input(3, len(steps)), y)
            return b.build_with_ranks({b.op("Mul", y, 2.0): 2})
        y = b.round(y)
        if form == "residual":
            y = b.round(b.op("Add", y, b.const(np.full(len(steps), 0.3))), scale / 2)
    return b.build_with_ranks({y: 2})


@pytest.mark.parametrize("form", ["qdq", "residual", "qoperator", "moved"])
@pytest.mark.parametrize(
    ("steps", "error", "is_exempt"),
    [
        (7.5, -1e-4, True),
        (6.5, 1e-4, True),
        (7.499, 2e-3, True),
        (7.0, 1.0, False),  # exactly one step
        (7.49, 0.02, False),  # near a tie, but not within float error of it
        (7.5, 1.0 + 1e-4, False),  # at a tie, but to a level that is not adjacent to it
        (7.5, -1.1, False),
    ],
)
def test_one_wrong_element_is_exempt_only_at_a_tie(form, steps, error, is_exempt):
    all_steps = np.linspace(-40, 40, 81)
    all_steps[3] = steps
    case = make_single_rounding(form, all_steps)
    candidate = protos.copy(rewrite_model(case.model).model)
    gemm = next(n for n in candidate.graph.node if is_fused(n) and n.op_type == "Linear")
    bias = numpy_helper.to_array(protos.get_constant_tensors(candidate.graph)[gemm.input[4]]).copy()
    bias[3] += error * 2.0**-5
    gemm.input[4] = "wrong"
    candidate.graph.initializer.append(numpy_helper.from_array(bias, "wrong"))
    result = check(case.model, candidate, inputs=case.feeds[:1])
    assert result.passed == is_exempt
    assert "given the same intermediate values" in str(result)


def test_coarser_moved_rounding_fails_although_the_reference_would_keep_it():
    case = make_single_rounding("moved", np.linspace(-40, 40, 81))
    candidate = protos.copy(rewrite_model(case.model).model)
    linear = next(node for node in candidate.graph.node if node.op_type == "Linear")
    next(item for item in linear.attribute if item.name == "parameters").floats[-2] *= 2
    assert not check(case.model, candidate, inputs=case.feeds[:1]).passed


def test_variants_of_a_wrong_lowering_exempt_nothing():
    actual, expected = np.array([5.0, 5.0]), np.array([3.0, 4.0])
    variants = [np.array([4.0, 4.0]), np.array([5.0, 5.0])]
    assert select_variant(actual, expected, variants).tolist() == [3, 5]


def test_roundings_are_exposed_before_opset_13():
    model = protos.copy(make_quantized_model("qoperator_conv"))
    next(entry for entry in model.opset_import if not entry.domain).version = 12
    feed = make_convolutions()[1][0]
    exposed = expose_roundings(model)
    assert not [node for node in exposed.graph.node if node.op_type.startswith("QLinear")]
    (actual,), (expected,) = (Runner.for_reference(x, 1)(feed).values() for x in (exposed, model))
    assert np.mean(actual != expected) < 0.05


@pytest.mark.parametrize("op", ["MatMulInteger", "QLinearMatMul"])
def test_reference_sums_do_not_saturate(op):
    b = Int8Builder(17)
    x = b.input_with_values([4, 64], np.full((4, 64), 255, np.uint8))
    weight = b.const(np.full((64, 16), 127), np.int8)
    if op == "MatMulInteger":
        y, expected = b.op(op, x, weight), 64 * 255 * 127
    else:
        unsigned, signed = b.const(0, np.uint8), b.const(0, np.int8)
        y, expected = b.op(op, x, 1.0, unsigned, weight, 1.0, signed, 64.0 * 255, unsigned), 127
    case = b.build_case(y)
    assert (Runner.for_reference(case.model, 1)(case.feeds[0])[y] == expected).all()


def test_reference_keeps_the_int8_weight_of_an_int8_input():
    b = Int8Builder(17)
    values, scale, zero_point = b.quantize(b.input(3, 40), dtype=np.int8)
    inputs = values, scale, b.op("Identity", zero_point), *b.integer_weight(40, 8)
    model = b.build_case(b.op("QLinearMatMul", *inputs, scale, zero_point)).model
    assert check(model, model).passed


def test_saturation_of_an_unfused_gemm_is_no_error():
    b = Int8Builder(17)
    weight = b.const(np.full((64, 16), 127), np.int8), b.const(0.01), b.const(0, np.int8)
    y = b.integer_gemm(b.quantize_dynamically(b.input(8, 64)), weight)
    model = b.build_case(b.linear(y, 16, 16)).model
    result = check(model, rewrite_model(model, ["int8"]).model)
    assert result.passed
    assert "amplifies rounding" not in str(result)


@pytest.mark.parametrize("width", [1, 2, 10])
def test_wrong_bias_of_a_small_output_fails(width):
    b = Int8Builder(17)
    bias = b.const(np.zeros(width))
    y = b.op("Gemm", b.round(b.input(1, 40)), b.dequantized_weight(40, width), bias)
    model = b.build_case(b.round(y, 2.0**-4)).model
    candidate = protos.copy(rewrite_model(model).model)
    tensor = protos.get_constant_tensors(candidate.graph)[bias]
    tensor.CopyFrom(numpy_helper.from_array(np.eye(width, dtype=np.float32)[0] / 16, "wrong"))
    for node in candidate.graph.node:
        node.input[:] = ["wrong" if name == bias else name for name in node.input]
    assert not check(model, candidate).passed


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_flips_in_the_branches_of_an_if_are_told_from_faults(is_corrupt):
    b = Int8Builder(17)
    x = b.input(300, 64)

    def add_layers():
        y = x
        for _ in range(4):
            normalized = b.op("LayerNormalization", y, *b.norm_params(64))
            y = b.dynamic_linear(b.gelu_erf(b.dynamic_linear(normalized, 64, 256)), 256, 64)
        return [b.value_info(y, [300, 64])]

    branches = {name: b.subgraph(add_layers) for name in ("then_branch", "else_branch")}
    condition = b.input_with_values([], np.array(True))
    case = b.build_case(b.op("If", condition, **branches))
    candidate = protos.copy(rewrite_model(case.model).model)
    if is_corrupt:
        corrupt_weight_scale(candidate)
    feeds = [case.feeds[0] | {condition: np.array(value)} for value in (True, False)]
    result = check(case.model, candidate, inputs=feeds)
    assert result.passed != is_corrupt
    assert "given the same intermediate values" in str(result)


@pytest.mark.parametrize("head", ["boxes", "mean"])
def test_matched_values_have_the_shapes_of_their_originals(head):
    b = Int8Builder(17)
    maps = add_backbone(b, b.input(1, 3, 16, 16))
    case = b.build_case(add_head(b, maps) if head == "boxes" else b.mean(maps[0], 2, 3, keepdims=0))
    first_convs = [node.name for node in case.model.graph.node if node.op_type == "Conv"][:3]
    model = run_quantizer(case.model, case.feeds, nodes_to_quantize=first_convs)
    candidate = rewrite_model(model).model
    replay = plan_subgraph_replay(GraphDiff(model, candidate, case.feeds[0]))
    assert replay.aliases
    open_runner = partial(Runner.for_reference, threads=1)
    pairs = replay.iter_value_pairs(model, candidate, case.feeds, open_runner, open_runner, 1e-4)
    assert not [name for name, actual, expected, _ in pairs if actual.shape != expected.shape]


def test_moved_rounding_takes_its_type_from_output_dtype():
    b = Int8Builder(21)
    x, scale = b.input(4, 64, 128), b.const(0.0417)
    for _ in range(4):
        x = b.round(b.op("LayerNormalization", x, *b.norm_params(128)), 0.0371)
        x = b.heads(b.op("MatMul", x, b.dequantized_weight(128, 128)), 4, 32)
        x = b.op("QuantizeLinear", x, scale, output_dtype=TensorProto.INT8)
        x = b.merge_heads(b.op("Softmax", b.op("DequantizeLinear", x, scale)), 128)
    model = b.build_case(x).model
    assert check(model, rewrite_model(model).model).passed
