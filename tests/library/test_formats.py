"""The stored form of quantized weights: Python, the library and the ONNX definition agree on it."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxopt.custom_ops.nodes import pack_panels, read_spec
from onnxopt.custom_ops.quantization import E4M3, dequantize_weight, quantize_weight
from onnxopt.custom_ops.schema import (
    INT8_NORM,
    INT8_OFFSET,
    INT16_NORM,
    ElementType,
    Format,
    ImageLayout,
    QuantizedLayout,
    get_attributes,
)
from onnxopt.rewrites.definitions import attach_definitions
from onnxopt.rewrites.definitions.builder import FunctionBuilder
from onnxopt.rewrites.definitions.weights import add_dequantization
from tests.cpu.harness import open_session, run
from tests.support.affine import to_affine
from tests.support.conv import (
    ConvCase,
    make_conv_spec,
    make_square_window,
    to_channels_last,
    to_layout,
)
from tests.support.linear import (
    LinearCase,
    compute_relative_error,
    make_block_spec,
    make_linear_spec,
)

TOLERANCES = {Format.INT16: 1.5e-4, Format.INT8: 1.5e-2, Format.FP8: 3e-2}  # of one operand
GEOMETRIES = [(1, 1), (16, 256), (37, 301), (24, 67, 9, 3), (8, 1, 9, 8)]
GATED_EPILOGUE = "add.column.f32,silu,mul.product.f32"

for_each_format = pytest.mark.parametrize("format", TOLERANCES)


def make_random_weight(layout):
    shape = layout.taps * layout.features, layout.columns
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def run_without_library(model, feed):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    return run(session, feed)


@for_each_format
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_dequantize_weight_inverts_quantization_and_matches_definition(format, geometry):
    layout = QuantizedLayout(format, *geometry)
    weight = make_random_weight(layout)
    stored = quantize_weight(weight, layout, 1 + np.arange(*layout.smoothing_scales_shape) % 3)
    shapes = layout.values_shape, layout.scales_shape, layout.smoothing_scales_shape
    assert tuple(array.shape for array in stored) == shapes
    dequantized = dequantize_weight(stored, layout)
    assert compute_relative_error(dequantized, weight) < TOLERANCES[format]

    builder = FunctionBuilder(ElementType.F32, 11)
    output = helper.make_tensor_value_info(
        add_dequantization(builder, layout, *stored._fields), 1, None
    )
    constants = list(map(numpy_helper.from_array, stored, stored._fields))
    graph = helper.make_graph(builder.nodes, "weight", [], [output], constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 11)])
    np.testing.assert_array_equal(run_without_library(model, {}), dequantized)


@for_each_format
def test_quantize_weight_treats_panels_like_their_matrix(format):
    layout = QuantizedLayout(format, 37, 70)
    weight = make_random_weight(layout)
    pairs = zip(*(quantize_weight(w, layout) for w in (weight, pack_panels(weight))), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.parametrize("magnitude", [0, 1e-42, 1e-25, 1, 1e30])
@pytest.mark.parametrize("pattern", [np.ones, np.eye, np.tri])
def test_quantize_weight_bounds_block_norms(magnitude, pattern):
    weight = np.float32(magnitude) * (pattern((256, 256)) if pattern is np.ones else pattern(256))
    int16_values = quantize_weight(weight, QuantizedLayout(Format.INT16, 256, 256)).values.astype(
        int
    )
    assert (int16_values**2).sum(axis=(1, 3)).max() <= INT16_NORM**2
    int8_values = quantize_weight(weight, QuantizedLayout(Format.INT8, 256, 256)).values.astype(int)
    pairs = (int8_values - INT8_OFFSET).reshape(16, 4, 16, 16, 2, 2)
    assert (pairs**2).sum(axis=(2, 5)).max() <= INT8_NORM**2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantize_weight_rejects_non_finite_values(value):
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize_weight(np.array([[1, value]]), QuantizedLayout(Format.INT16, 2, 1))


@for_each_format
@pytest.mark.parametrize("epilogue", ["add.column.f32,add.tensor.f32", GATED_EPILOGUE])
def test_quantized_linear_runs_with_and_without_library(format, epilogue):
    case = LinearCase(make_linear_spec(301, 37, epilogue, format=format))
    feed, model = case.make_feed(2, 5), case.make_model()
    attach_definitions(model)
    for actual in run(open_session(case), feed), run_without_library(model, feed):
        assert (
            0 < compute_relative_error(actual, case.compute_expected(feed)) < 3 * TOLERANCES[format]
        )


def fake_quantize_to_fp8(case, x):
    """The input and the weight that a GPU would multiply: one scale for each row or image."""
    stored = quantize_weight(case.weight, case.spec.quantized_layout, case.activation_rms)
    smoothed = x * stored.smoothing_scales
    scale = abs(smoothed).max(axis=tuple(range(1, x.ndim)), keepdims=True) / 448
    rounded = (smoothed / scale).astype(E4M3).astype(float) * scale / stored.smoothing_scales
    return rounded, dequantize_weight(stored, case.spec.quantized_layout)


def test_fp8_linear_rounds_input_on_cpu():
    case = LinearCase(make_linear_spec(70, 20, format="fp8"), activation_rms=np.linspace(1, 9, 70))
    x = case.make_feed(9)["x"] * np.logspace(-6, 0, 70, dtype=np.float32)
    rounded, weight = fake_quantize_to_fp8(case, x)
    assert compute_relative_error(run(open_session(case), {"x": x}), rounded @ weight) < 1e-6


@pytest.mark.parametrize("layout", ImageLayout)
def test_fp8_conv_rounds_input_on_cpu(layout):
    spec = make_conv_spec(
        6, 10, make_square_window(3), groups=2, input_layout=layout, format=Format.FP8
    )
    case = ConvCase(spec, activation_rms=np.arange(1, 7))
    feed = case.make_feed(3, 5, 4)
    actual = run(open_session(case), feed)
    rounded, case.weight = fake_quantize_to_fp8(case, to_channels_last(feed["x"], layout))
    assert (
        compute_relative_error(actual, case.compute_expected({"x": to_layout(rounded, layout)}))
        < 1e-6
    )


def test_float_node_has_no_format_in_attributes_or_signature():
    spec = make_linear_spec(4, 8)
    assert "format" not in get_attributes(spec)
    assert spec.signature == "linear-f32-f32-f32-k4-n8-"
    assert replace(spec, format=Format.FP8).signature != spec.signature


@pytest.mark.parametrize(
    ("format", "name", "corrupt", "expected_error"),
    [
        ("int16", "weight", lambda a: np.full_like(a, -(2**15)), "could overflow"),
        ("int8", "weight", np.zeros_like, "could overflow"),
        ("int8", "weight", lambda a: a.view(np.int8), "weight has ONNX type 3, but must be int8"),
        ("int16", "weight", lambda a: a[:, 1:], "weight has shape"),
        ("fp8", "scales", lambda a: a[1:], "scale has shape"),
        ("int16", "scales", lambda a: a.astype(float), "scale has ONNX type 11, but must be f32"),
        ("int8", "smoothing_scales", lambda a: a[1:], "smoothing scale has shape"),
        ("fp8", "smoothing_scales", lambda a: a * np.nan, r"smoothing_scales\[0\]=-?nan is not in"),
    ],
)
def test_library_rejects_corrupt_quantized_weight(format, name, corrupt, expected_error):
    case = LinearCase(make_linear_spec(70, 20, format=format))
    model = case.make_model()
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(corrupt(numpy_helper.to_array(tensor)), name))
    case.make_model = lambda: model
    with pytest.raises(Exception, match=expected_error):
        open_session(case)


@pytest.mark.parametrize(
    ("attributes", "expected_error"),
    [
        ({"block_size": 24}, "block_size=24 is not a power of 2"),
        ({"block_size": 0}, "block_size=0 is not a power of 2"),
        ({"block_size": 64}, "the weight has shape"),
        ({"format": "block8"}, "the weight has shape"),
        ({"scale_type": "bf16"}, "input 3 has ONNX type 1"),
        ({"zero_point_type": "f32"}, "the zero point has ONNX type 2"),
        ({"weight_layout": "kn"}, "needs panels"),
    ],
)
def test_library_rejects_attributes_that_contradict_a_block_weight(attributes, expected_error):
    case = LinearCase(make_block_spec(70, 20, zero_points="u8"))
    model = case.make_model()
    (node,) = model.graph.node
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in attributes.items())])
    case.make_model = lambda: model
    with pytest.raises(Exception, match=expected_error):
        open_session(case)


@pytest.mark.parametrize(
    ("name", "value", "expected_error"),
    [
        ("input_scale", -1.0, "input_scale=-1.* is negative or not finite"),
        ("input_scale", np.inf, "input_scale=inf is negative or not finite"),
        ("input_zero_point", 256, "input_zero_point=256 is"),
        ("zero_point_type", "f32", "zero_point_type=f32 is not supported"),
        ("in_channels", 4000, "K=36000 is over 33025"),
        ("groups", 2, "groups=2 is not supported"),
    ],
)
def test_schema_and_library_reject_invalid_affine_attribute(name, value, expected_error):
    case = ConvCase(to_affine(make_conv_spec(8, 4, make_square_window(3)), 0.1, 9, "u8"))
    model = case.make_model()
    (attribute,) = (item for item in model.graph.node[0].attribute if item.name == name)
    attribute.CopyFrom(helper.make_attribute(name, value))
    case.make_model = lambda: model
    for load in lambda: open_session(case), lambda: read_spec(model.graph.node[0]):
        with pytest.raises(Exception, match=expected_error):
            load()
