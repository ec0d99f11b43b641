"""The `int8` rule: static QDQ, dynamic quantization and QOperator nodes."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Format, WeightedGemm
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_and_report_regions
from tests.support.int8_files import Int8Builder, list_attention_matmuls, run_quantizer
from tests.support.packing import PACKABLE_HEADS, Transformer, make_random_mask
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

SIZES = [{"n": 1, "rows": 1}, {"n": 2, "rows": 9}]
BYTE_TYPES = [np.uint8, np.int8]


def start_tokens(opset=17):
    b = Int8Builder(opset, sizes=SIZES)
    return b, b.input("n", "rows", 40)


def start_image(channels=32, opset=17):
    b = Int8Builder(opset, sizes=SIZES)
    return b, b.input("n", channels, 6, 7)


def list_affine_specs(result):
    return [spec for spec in list_specs(result.model) if spec.format is Format.AFFINE8]


def verify(case, **options):
    """Restored pairs are compared without onnxruntime's rewrites of them."""
    return rewrite_and_verify(case, optimizes_definitions=False, **options)


@pytest.mark.parametrize("weight_type", BYTE_TYPES)
@pytest.mark.parametrize("axis", [None, 1])
def test_dynamic_matmul_fuses_with_its_epilogue(weight_type, axis):
    b, x = start_tokens(opset=11)
    weight = b.integer_weight(40, 24, axis=axis, dtype=weight_type)
    y = b.op("Add", b.integer_gemm(b.quantize_dynamically(x), weight), b.param(24))
    result = rewrite_and_verify(b.build_case(b.gelu_erf(y)))
    (spec,) = list_affine_specs(result)
    assert spec.has_dynamic_input_scale
    assert spec.zero_point_type == ("u8" if weight_type is np.uint8 else "none")
    assert (list_epilogues(result), list_standard_ops(result)) == (["add.column,gelu"], [])


@pytest.mark.parametrize("weight_type", BYTE_TYPES)
def test_projections_of_one_dynamic_input_merge_for_attention(weight_type):
    b, x = start_tokens()
    quantized = b.quantize_dynamically(x)
    q, k, v = (
        b.heads(
            b.integer_gemm(quantized, b.integer_weight(40, 32, axis=1, dtype=weight_type)),
            2,
            16,
            keys=index == 1,
        )
        for index in range(3)
    )
    weights = b.op("Softmax", b.op("Mul", b.op("MatMul", q, k), 0.25), axis=-1)
    result = rewrite_and_verify(b.build_case(b.merge_heads(b.op("MatMul", weights, v), 32)))
    assert list_fused_ops(result) == ["Linear", "Attention"]


def test_dynamic_gate_becomes_one_linear():
    b, x = start_tokens()
    quantized = b.quantize_dynamically(x)
    gate, value = (b.integer_gemm(quantized, b.integer_weight(40, 20, axis=1)) for _ in range(2))
    result = rewrite_and_verify(b.build_case(b.op("Mul", b.op("Relu", gate), value)))
    assert [spec.is_gated for spec in list_affine_specs(result)] == [True]


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "static"])
def test_contrib_matmul_fuses(op):
    b, x = start_tokens()
    weight, scales, zero_points = b.integer_weight(40, 24, axis=1)
    if op == "DynamicQuantizeMatMul":
        inputs = x, weight, scales, zero_points
    else:
        values, scale, zero_point = b.quantize(x) if op == "static" else b.quantize_dynamically(x)
        op, inputs = (
            "MatMulIntegerToFloat",
            (values, weight, scale, scales, zero_point, zero_points),
        )
    y = b.contrib(op, *inputs, b.param(24))
    result = rewrite_and_verify(b.build_with_ranks({y: 3}))
    assert len(list_affine_specs(result)) == 1
    assert (list_epilogues(result), list_standard_ops(result)) == (["add.column"], [])


def add_dynamic_conv(b, x, groups, **attrs):
    weight = b.integer_weight(32, 32 // groups, 3, 3, dtype=np.uint8)
    return b.integer_gemm(b.quantize_dynamically(x), weight, "ConvInteger", group=groups, **attrs)


def test_conv_integer_fuses():
    b, x = start_image()
    y = b.op("Relu", add_dynamic_conv(b, x, 1, pads=[1] * 4))
    result = rewrite_and_verify(b.build_case(add_dynamic_conv(b, y, 1, strides=[2, 2])))
    assert [spec.has_dynamic_input_scale for spec in list_affine_specs(result)] == [True] * 2
    assert not list_standard_ops(result)


def test_depthwise_conv_integer_keeps_its_rounding():
    b, x = start_image()
    y = add_dynamic_conv(b, add_dynamic_conv(b, x, 1, pads=[1] * 4), 32)
    result = rewrite_and_verify(b.build_case(y))
    assert list_standard_ops(result) == ["DynamicQuantizeLinear", "DequantizeLinear"]


def add_foreign_scale(b, x):
    values, _, zero_point = b.quantize_dynamically(x)
    scale = b.quantize_dynamically(b.op("Relu", x))[1]
    return b.integer_gemm((values, scale, zero_point), b.integer_weight(40, 24))


def add_absent_zero_point(b, x):
    values, scale, _ = b.quantize_dynamically(x)
    return b.integer_gemm((values, scale, ""), b.integer_weight(40, 24))


def add_row_scales(b, _):
    weight, _, zero_point = b.integer_weight(40, 24)
    scales = b.param(24, 1)
    return b.integer_gemm(b.quantize_dynamically(b.input(24, 40)), (weight, scales, zero_point))


def add_unscaled_sums(b, x):
    values, _, zero_point = b.quantize_dynamically(x)
    return b.op("MatMulInteger", values, b.integer_weight(40, 24)[0], zero_point)


def add_scales_along_k(b, x):
    return b.op("MatMul", b.round(x), b.dequantized_weight(40, 24, axis=0))


def add_float_input(b, x):
    return b.op("MatMul", x, b.dequantized_weight(40, 24))


def add_per_axis_input(b, x):
    parameters = b.const(np.linspace(0.02, 0.04, 40)), b.const(np.zeros(40), np.int8)
    quantized = b.op("QuantizeLinear", x, *parameters, axis=2)
    rounded = b.op("DequantizeLinear", quantized, *parameters, axis=2)
    return b.op("MatMul", rounded, b.dequantized_weight(40, 24))


def add_16_bit_input(b, x):
    rounded = b.round(x, 2.0**-12, dtype=np.int16)
    return b.op("MatMul", rounded, b.dequantized_weight(40, 24))


@pytest.mark.parametrize(
    ("add_layer", "reason"),
    [
        (add_foreign_scale, "is not a constant"),
        (add_absent_zero_point, "is not a constant"),
        (add_row_scales, "has shape [24, 1]"),
        (add_unscaled_sums, "not only cast to float32"),
        (add_scales_along_k, "vary along an axis that is summed"),
        (add_float_input, ""),
        (add_per_axis_input, ""),
        (add_16_bit_input, ""),
    ],
)
def test_lookalike_stays_unfused(add_layer, reason):
    b, x = start_tokens(opset=21)
    case = b.build_case(add_layer(b, x))
    result = rewrite_model(case.model)
    assert not list_specs(result.model)
    assert reason in join_reasons(result)
    assert result.model == case.model


@pytest.mark.parametrize("activation_type", BYTE_TYPES)
@pytest.mark.parametrize("weight_type", BYTE_TYPES)
def test_static_layers_keep_each_rounding_once(activation_type, weight_type):
    b, x = start_tokens()
    x = b.round(x, dtype=activation_type)
    y = b.op("MatMul", x, b.dequantized_weight(40, 24, axis=1, dtype=weight_type))
    y = b.op("Add", b.round(y, 2.0**-4, -9, activation_type), b.dequantized_bias(24))
    y = b.round(b.op("Relu", y), 2.0**-6, -128, activation_type)
    y = b.op("MatMul", y, b.dequantized_weight(24, 40, dtype=weight_type))
    y = b.round(b.op("Add", b.round(y, dtype=activation_type), x), 2.0**-4, 0, activation_type)
    result = rewrite_and_verify(b.build_case(y))
    assert [spec.input_zero_point for spec in list_affine_specs(result)] == [131, 0]
    assert list_epilogues(result) == [
        "quantize",
        "quantize,add.column,relu",
        "quantize,add.tensor,quantize",
    ]
    assert not list_standard_ops(result)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_static_gemm_fuses(is_transposed):
    b = Int8Builder(17, sizes=SIZES)
    shape, axis = ((24, 40), 0) if is_transposed else ((40, 24), 1)
    inputs = b.round(b.input("rows", 40)), b.dequantized_weight(*shape, axis=axis)
    y = b.op("Gemm", *inputs, b.dequantized_bias(24), transB=int(is_transposed), alpha=0.5)
    result = rewrite_and_verify(b.build_case(b.round(y)))
    assert list_epilogues(result) == ["mul.scalar,add.column,quantize"]


def test_rounding_moves_before_views_and_is_not_repeated():
    b, x = start_tokens()
    y = b.op("MatMul", b.round(x), b.dequantized_weight(40, 24))
    y = b.round(b.op("Reshape", y, b.ints(0, 0, 2, 12)), 0.25)
    y = b.round(b.op("Transpose", y, perm=[0, 2, 1, 3]), 0.25)
    result = rewrite_and_verify(b.build_case(b.op("Abs", y)))
    assert list_epilogues(result) == ["quantize"]
    assert "QuantizeLinear" not in list_standard_ops(result)


@pytest.mark.parametrize("is_shared", [False, True])
def test_scale_moves_before_views_with_its_rounding(is_shared):
    b, x = start_tokens()
    y = b.op("MatMul", b.round(x), b.dequantized_weight(40, 24))
    y = b.op("Mul", 0.375, b.heads(y, 2, 12))
    result = verify(b.build_case(b.op("Abs", b.round(y, 0.25)), *[y] * is_shared))
    assert ("mul.scalar,quantize" in list_epilogues(result)) != is_shared
    assert ("Mul" in list_standard_ops(result)) == is_shared


def test_scale_that_raises_the_rank_stays_after_its_view():
    b = Int8Builder(17)
    y = b.op("MatMul", b.round(b.input(1, 32)), b.dequantized_weight(32, 1))
    y = b.op("Mul", b.op("Squeeze", y), b.const([0.5]))
    assert "Mul" in list_standard_ops(verify(b.build_case(b.op("Neg", b.round(y)))))


@pytest.mark.parametrize("permutation", [[0, 2, 1], [2, 0, 1]])
def test_keys_are_read_in_place_through_reshapes_around_their_transpose(permutation):
    b = Int8Builder(17)
    x = b.round(b.input(2, 3, 5, 40))
    query, key = (b.op("MatMul", x, b.dequantized_weight(40, 8)) for _ in range(2))
    key = b.op("Transpose", b.op("Reshape", key, b.ints(6, 5, 8)), perm=permutation)
    key = b.round(b.op("Reshape", key, b.ints(2, 3, 8, 5)))
    result = verify(b.build_case(b.round(b.op("MatMul", b.round(query), key), 0.25)))
    assert list_specs(result.model)[-1].transpose_right == (permutation == [0, 2, 1])


@pytest.mark.parametrize(
    ("fills", "is_rounded", "is_dropped"),
    [
        ([np.finfo(np.float32).min], True, True),
        ([np.finfo(np.float32).min] * 2, True, False),  # their sum overflows
        ([-np.inf], True, False),
        ([-1e4], False, False),
    ],
)
def test_nan_guard_is_dropped_only_after_finite_scores(fills, is_rounded, is_dropped):
    b = Int8Builder(17)
    scores = b.op("MatMul", b.round(b.input(2, 40)), b.dequantized_weight(40, 8))
    scores = b.round(scores) if is_rounded else scores
    mask = b.input_with_values([2, 8], np.arange(16).reshape(2, 8) < 5)
    for fill in fills:
        scores = b.op("Add", scores, b.op("Where", mask, 0.0, float(fill)))
    weights = b.op("Softmax", scores, axis=-1)
    result = verify(b.build_case(b.op("Abs", b.op("Where", b.op("IsNaN", weights), 0.0, weights))))
    assert ("IsNaN" not in list_standard_ops(result)) == is_dropped


def test_consecutive_roundings_with_other_parameters_all_stay():
    b, x = start_tokens()
    y = b.op("MatMul", b.round(b.round(x, 0.5, 120)), b.dequantized_weight(40, 24))
    result = verify(b.build_case(b.round(b.round(y, 0.25), 0.25, 126)))
    assert list_epilogues(result) == ["quantize", "quantize,quantize"]


def test_dequantization_with_other_parameters_stays():
    b, x = start_tokens()
    rescaled = b.op("DequantizeLinear", b.quantize(x)[0], *b.parameters(0.25, 40))
    result = rewrite_and_verify(b.build_case(b.op("MatMul", rescaled, b.dequantized_weight(40, 8))))
    assert [spec.input_scale for spec in list_affine_specs(result)] == [0.25]
    assert list_standard_ops(result) == ["QuantizeLinear", "DequantizeLinear"]


def test_rounded_input_that_is_also_an_operand_or_output_stays_rounded():
    for is_output in False, True:
        b, x = start_tokens()
        x = b.round(x)
        y = b.op("MatMul", x, b.dequantized_weight(40, 40))
        result = rewrite_and_verify(b.build_case(*([y, x] if is_output else [b.op("Add", y, x)])))
        assert list_fused_ops(result) == ["Pointwise", "Linear"]


def add_static_conv(b, x, inputs, outputs, size=3, groups=1):
    weight = b.dequantized_weight(outputs, inputs // groups, size, size, axis=0)
    y = b.op("Conv", x, weight, b.dequantized_bias(outputs), pads=[size // 2] * 4, group=groups)
    return b.round(y, 2.0**-3)


def test_static_convolutions_fuse_with_pools_and_sums():
    b, x = start_image(channels=3)
    x = add_static_conv(b, b.round(x), 3, 32)
    x = b.round(b.op("MaxPool", x, kernel_shape=[2, 2]), 2.0**-3)
    y = add_static_conv(b, add_static_conv(b, x, 32, 32), 32, 32, groups=32)
    y = b.round(b.op("Add", add_static_conv(b, y, 32, 32, size=1), x), 0.25)
    result = rewrite_and_verify(b.build_case(y))
    gemms = [spec for spec in list_specs(result.model) if isinstance(spec, WeightedGemm)]
    assert [spec.format for spec in gemms] == ["float", "affine8", "float", "affine8"]
    assert gemms[-1].epilogue_text == "add.column.f32,quantize,add.tensor.f32,quantize"
    assert not list_standard_ops(result)


def test_qoperator_convolutions_fuse():
    b, x = start_image()

    def add_conv(values, *parameters):
        output, weight = b.parameters(0.125), b.integer_weight(32, 32, 3, 3, axis=0)
        inputs = values, *parameters, *weight, *output, b.integer_bias(32)
        return b.op("QLinearConv", *inputs, pads=[1] * 4), *output

    values, *parameters = add_conv(*b.quantize(x))
    pooled = b.op("MaxPool", values, kernel_shape=[2, 2]), *parameters
    output = b.parameters(0.125)
    total = b.contrib("QLinearAdd", *add_conv(*pooled), *pooled, *output)
    result = verify(b.build_with_ranks({b.op("DequantizeLinear", total, *output): 4}))
    assert len(list_affine_specs(result)) == 2
    assert not list_standard_ops(result)


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_qoperator_pool_keeps_the_divisor_of_overhanging_windows(count_include_pad):
    b, x = start_image()
    middle, output = b.parameters(0.125), b.parameters(2.0**-5)
    weight = b.integer_weight(32, 32, 3, 3)
    y = b.op("QLinearConv", *b.quantize(x), *weight, *middle, pads=[1] * 4)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "count_include_pad": count_include_pad}
    y = b.contrib("QLinearAveragePool", y, *middle, *output, ceil_mode=1, **window)
    result = verify(b.build_with_ranks({b.op("DequantizeLinear", y, *output): 4}))
    assert ("QLinearAveragePool" in list_standard_ops(result)) == count_include_pad


def test_rounding_stays_after_a_max_pool_whose_window_may_be_all_padding():
    b = Int8Builder(17)
    y = b.round(b.op("MatMul", b.round(b.input(2, 1, 40)), b.dequantized_weight(40, 1)))
    y = b.round(b.op("MaxPool", y, kernel_shape=[2], dilations=[2], pads=[1, 1]))
    assert list_affine_specs(verify(b.build_case(b.op("Abs", y))))


@pytest.mark.parametrize("op", ["QLinearMatMul", "QGemm"])
def test_qoperator_gemm_fuses(op):
    b = Int8Builder(17, sizes=SIZES)
    inputs = *b.quantize(b.input("rows", 40)), *b.integer_weight(40, 24, axis=1)
    output = b.parameters(0.0625)
    if op == "QGemm":
        y = b.contrib(op, *inputs, b.integer_bias(24), *output, alpha=0.5)
    else:
        y = b.op(op, *inputs, *output)
    result = verify(b.build_with_ranks({b.op("DequantizeLinear", y, *output): 2}))
    assert (len(list_affine_specs(result)), list_standard_ops(result)) == (1, [])


@pytest.mark.parametrize("dtype", BYTE_TYPES)
@pytest.mark.parametrize(("form", "features"), [("after", 48), ("before", 21), ("by_row", 32)])
def test_quantized_table_becomes_embedding(dtype, form, features):
    b = Int8Builder(17)
    indices = b.input_with_values([2, 3], np.array([[0, 18, -1], [5, 5, -19]]))
    if form == "after":
        table, *parameters = b.integer_weight(19, features, dtype=dtype)
        rows = b.op("DequantizeLinear", b.op("Gather", table, indices), *parameters)
    else:
        axis = 0 if form == "by_row" else None
        rows = b.op("Gather", b.dequantized_weight(19, features, axis=axis, dtype=dtype), indices)
    result = rewrite_and_verify(b.build_case(rows))
    assert (list_fused_ops(result), list_standard_ops(result)) == (["Embedding"], [])


def test_table_with_column_scales_stays_unfused():
    b = Int8Builder(17)
    indices = b.input_with_values([2], np.array([0, 7]))
    case = b.build_case(b.op("Gather", b.dequantized_weight(16, 16, axis=1), indices))
    assert not list_specs(rewrite_model(case.model).model)


@pytest.mark.parametrize("skipped", ["int8", "linear", "epilogue", "pack-weights"])
def test_skipping_a_rule_leaves_a_valid_model(skipped):
    b, x = start_tokens()
    y = b.round(b.op("MatMul", b.round(x), b.dequantized_weight(40, 24)))
    result = verify(b.build_case(b.dynamic_linear(y, 24, 8)), skip=[skipped])
    assert len(list_affine_specs(result)) == (0 if skipped in ("int8", "linear") else 2)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_only_static_scales_let_padded_and_unread_rows_be_skipped(is_dynamic):
    transformer = Transformer(PACKABLE_HEADS["first"])
    model = transformer.make_model()
    feed = transformer.make_feed(model, make_random_mask(np.random.default_rng(0), 3, 8))
    options = {
        "op_types_to_quantize": ["MatMul"],
        "nodes_to_exclude": list_attention_matmuls(model),
    }
    result = rewrite_model(run_quantizer(model, None if is_dynamic else [feed], **options))
    ops = list_fused_ops(result)
    assert ops.count("Attention") == 2
    assert (ops[-1] == "TokenPool") == is_dynamic
    (region,) = form_and_report_regions(result.model, ())[1]
    assert (region.packing_mask is None) == is_dynamic
