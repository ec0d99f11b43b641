"""MatMulNBits becomes a Linear with a quantized weight, and then fuses as a float one does."""

import numpy as np
import pytest
from onnx import numpy_helper

from onnxopt.custom_ops.schema import Format, WeightLayout
from onnxopt.rewrites.analysis.inference import infer_tensor_infos
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.expansion import expand_fused_nodes
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.matmul_nbits import NBitsBuilder
from tests.support.running import (
    assert_close,
    join_reasons,
    list_epilogues,
    list_specs,
    list_standard_ops,
    open_session,
    rewrite_and_verify,
)

SIZES = [{"rows": 1}, {"rows": 9}]


def make_builder(k, dtype=np.float32, opset=18):
    b = NBitsBuilder(opset, dtype, sizes=SIZES)
    return b, b.input(2, "rows", k)


def count_weight_bytes(model):
    return sum(numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)


@pytest.mark.parametrize(
    ("k", "bits", "block_size", "zero_points"),
    [
        (64, 4, 32, None),
        (40, 4, 16, "packed"),  # three blocks, so each row of zero points has an unused half byte
        (70, 4, 128, "float"),
        (300, 4, 256, "packed"),
        (64, 8, 32, None),
        (70, 8, 16, "packed"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_matmul_nbits_stays_quantized(k, bits, block_size, zero_points, dtype):
    b, x = make_builder(k, dtype)
    y = b.matmul_nbits(x, k, 21, bits, block_size, zero_points, bias=b.param(21))
    result = rewrite_and_verify(b.build_case(b.op("Add", b.op("Relu", y), b.input(2, "rows", 21))))
    (spec,) = list_specs(result.model)
    assert (spec.format, spec.block_size) == (f"block{bits}", block_size)
    assert spec.zero_point_type == {None: "none", "packed": "u8", "float": "f32"}[zero_points]
    assert (spec.weight_layout, spec.may_quantize_input) == (WeightLayout.PANELS, False)
    assert list_epilogues(result) == ["add.column,relu,add.tensor"]
    assert not list_standard_ops(result)


@pytest.mark.parametrize(
    ("scale", "opset", "scale_type"),
    [(1 + 2**-10, 18, "f16"), (2**-30, 18, "bf16"), (2**-30, 12, "f32"), (1 + 2**-11, 18, "f32")],
)
def test_scales_have_16_bits_only_where_that_is_exact(scale, opset, scale_type):
    b, x = make_builder(32, opset=opset)
    tensors = [b.weight_tensors(32, 16)[0], b.const(np.full(16, scale)), ""]  # flat, as old files
    result = rewrite_and_verify(b.build_case(b.matmul_nbits(x, 32, 16, tensors=tensors)))
    assert [spec.scale_type for spec in list_specs(result.model)] == [scale_type]


@pytest.mark.parametrize("level", range(5))
def test_only_accuracy_level_4_permits_int8_inputs(level):
    b, x = make_builder(32)
    model = rewrite_model(b.build_case(b.matmul_nbits(x, 32, 16, accuracy_level=level)).model).model
    assert [spec.may_quantize_input for spec in list_specs(model)] == [level == 4]


def test_float_zero_points_keep_float32_inputs_as_in_onnxruntime():
    b, x = make_builder(32)
    rewrite_and_verify(b.build_case(b.matmul_nbits(x, 32, 16, 4, 32, "float", accuracy_level=4)))


@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("is_one_gemm", [False, True])
def test_quantized_gate_is_one_linear(is_one_gemm, zero_points):
    b, x = make_builder(64)
    if is_one_gemm:
        both = b.matmul_nbits(x, 64, 2 * 21, zero_points=zero_points, bias=b.param(2 * 21))
        gate, up = b.multi_output_op("Split", 2, both, axis=-1, num_outputs=2)
    else:
        gate, up = (
            b.matmul_nbits(x, 64, 21, zero_points=zero_points, bias=b.param(21)) for _ in range(2)
        )
    result = rewrite_and_verify(b.build_case(b.op("Mul", b.silu(gate), up)))
    assert list_epilogues(result) == ["add.column,silu,mul.product"]
    assert not list_standard_ops(result)


@pytest.mark.parametrize(
    "other", [{"bits": 8}, {"block_size": 16}, {"zero_points": "packed"}, {"accuracy_level": 4}]
)
def test_weights_of_different_formats_are_not_combined(other):
    b, x = make_builder(256)
    gated = b.op("Mul", b.silu(b.matmul_nbits(x, 256, 16)), b.matmul_nbits(x, 256, 16, **other))
    siblings = b.matmul_nbits(x, 256, 16), b.matmul_nbits(x, 256, 16, **other)
    result = rewrite_model(b.build_case(gated, *siblings).model)
    assert [spec.out_features for spec in list_specs(result.model)] == [16] * 4
    assert "differ in format" in join_reasons(result)


def test_quantized_siblings_are_one_linear():
    b, x = make_builder(256)
    outputs = [
        b.matmul_nbits(x, 256, n, zero_points="packed", bias=b.param(n) if n == 8 else "")
        for n in (24, 8, 40)
    ]
    result = rewrite_and_verify(b.build_case(*outputs))
    linears = [spec for spec in list_specs(result.model) if spec.has_gemm]
    assert [(spec.format, spec.out_features) for spec in linears] == [(Format.BLOCK4, 72)]


def test_weight_that_another_node_reads_is_stored_once():
    b, x = make_builder(128)
    tensors = b.weight_tensors(128, 48)
    checksum = b.op("ReduceSum", b.op("Cast", b.op("Gather", tensors[0], add_row_index(b)), to=1))
    case = b.build_case(b.matmul_nbits(x, 128, 48, tensors=tensors), checksum)
    result = rewrite_and_verify(case)
    assert [spec.weight_layout for spec in list_specs(result.model)] == [WeightLayout.NK]
    assert count_weight_bytes(result.model) <= count_weight_bytes(case.model)


def add_row_index(b):
    return b.input_with_values([1], *(np.array([row]) for row in range(len(SIZES))))


def test_equal_values_with_other_scales_are_different_weights():
    b, x = make_builder(32)
    tensors = b.weight_tensors(32, 32)
    hidden = b.matmul_nbits(x, 32, 32, tensors=tensors)
    other_tensors = [tensors[0], b.param(32, 1, std=0.1), ""]
    result = rewrite_and_verify(b.build_case(b.matmul_nbits(hidden, 32, 32, tensors=other_tensors)))
    assert len(list_specs(result.model)) == 2


def test_matmul_nbits_proves_the_size_that_a_reshape_infers():
    b = NBitsBuilder(18, sizes=[{"batch": 2}])
    x, other = b.input("batch", 3, 4, 8), b.input("batch")
    merged = b.op("Reshape", x, b.op("Concat", b.op("Shape", other), b.ints(3, -1), axis=0))
    graph = ImportedModel(b.build_case(b.matmul_nbits(merged, 32, 8)).model).graph
    infer_tensor_infos(graph)
    assert graph.tensor_infos[merged].shape[-1] == 32


def test_g_idx_in_order_is_ignored():
    b, x = make_builder(64)
    g_idx = b.const(np.arange(64) // 32, np.int32)
    assert list_specs(rewrite_and_verify(b.build_case(b.matmul_nbits(x, 64, 8, g_idx=g_idx))).model)


@pytest.mark.parametrize(
    ("make_options", "reason"),
    [
        (lambda b: {"g_idx": b.const(np.arange(64) % 2, np.int32)}, "g_idx"),
        (lambda b: {"bits": 2, "tensors": b.weight_tensors(32, 8, block_size=16)}, "bits=2"),
        (lambda b: {"weight_prepacked": 1}, "prepacked"),
        (lambda b: {"block_size": 24}, "block_size=24"),
        (lambda b: {"tensors": b.weight_tensors(96, 8)}, "not uint8 [8, 2, 16]"),
        (lambda b: {"tensors": [b.weight_tensors(64, 8)[0], b.param(8), ""]}, "not [8, 2]"),
        (lambda b: {"tensors": [b.weight_tensors(64, 8)[0], b.input(8, 2), ""]}, "not a constant"),
    ],
)
def test_unsupported_matmul_nbits_is_kept_with_a_reason(make_options, reason):
    b, x = make_builder(64)
    result = rewrite_model(b.build_case(b.matmul_nbits(x, 64, 8, **make_options(b))).model)
    assert list_standard_ops(result) == ["MatMulNBits"]
    assert reason in join_reasons(result)


def test_unfused_quantized_linear_is_a_float_matmul():
    b, x = make_builder(70)
    case = b.build_case(b.matmul_nbits(x, 70, 21, zero_points="packed"))
    standard = expand_fused_nodes(rewrite_model(case.model).model)
    assert [node.op_type for node in standard.graph.node] == ["MatMul"]
    actual, expected = (open_session(m).run(None, case.feeds[1])[0] for m in (standard, case.model))
    assert_close(actual, expected)
