import numpy as np
import onnx
import pytest
from onnx import helper

import onnxopt
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.cases import CASES
from tests.support.checking import BFLOAT16, check, inject_wrong_epilogue
from tests.support.running import list_specs


def make_mlp(dtype=np.float32):
    b = Builder(20, dtype, sizes=[{"rows": 2}])
    h = b.input("rows", 1, 24)  # at rank 3, a Softmax of short rows is not fused
    for _ in range(3):
        h = b.op("Softmax", b.op("Gelu", b.linear(h, 24, 24)))
    return b.build_case(h).model


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 1e-2), (BFLOAT16, 5e-2)]
)
def test_check_default_tolerance_depends_on_dtype(dtype, tolerance):
    result = onnxopt.optimize(make_mlp(dtype), device="cpu", measure=False, threads=1)
    assert [spec.input_type.onnx_type for spec in list_specs(result.model)] == 3 * [
        helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ]
    assert (result.check.tolerance, result.check.ran_on, result.check.samples) == (
        tolerance,
        "CPU",
        4,
    )
    assert tolerance / 1e4 < result.check.error < tolerance
    assert [output.with_library for output in result.check.outputs] == [True, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_check_names_first_failing_node(dtype):
    model = make_mlp(dtype)
    fused, names = inject_wrong_epilogue(model, 1, 2)
    result = check(model, fused)
    assert not result.passed
    assert result.culprit == names[1]
    assert f"Node '{names[1]}' is the first to differ" in str(result)


def test_check_fails_on_wrong_definition():
    fused = rewrite_model(make_mlp()).model
    fused.functions[1].node[-1].CopyFrom(
        helper.make_node("Relu", fused.functions[1].node[-1].input, fused.functions[1].output)
    )
    result = check(make_mlp(), fused)
    assert [output.passed for output in result.outputs] == [True, False]
    assert "without the library" in str(result)


def test_check_names_no_node_when_standard_node_differs():
    fused = rewrite_model(make_mlp()).model
    fused.graph.node[-1].op_type = "Sigmoid"
    result = check(make_mlp(), fused)
    assert (result.passed, result.culprit) == (False, None)
    assert "Every fused node matches" in result.diagnosis


def test_check_attributes_error_to_onnxruntime_optimizer():
    model = CASES["residual_layer_norm_two_axes"]().model
    with pytest.raises(onnxopt.CheckFailed, match="gets the input model wrong too"):
        onnxopt.optimize(model, device="cpu", measure=False, skip=["guard-layer-norm"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_check_fails_on_logits_replaced_by_row_mean(dtype):
    def make_logits_model(flatten):
        b = Builder(17, dtype)
        y = b.op("Add", b.linear(b.input(4, 16, std=3.0), 16, 500), -69.0)
        return b.build_case(b.op("Expand", b.mean(y, -1), b.ints(4, 500)) if flatten else y).model

    flat = make_logits_model(True)
    flat.graph.node[-1].output[0] = flat.graph.output[0].name = "logits"
    reference = make_logits_model(False)
    reference.graph.node[-1].output[0] = reference.graph.output[0].name = "logits"
    assert check(reference, reference, tolerance=0.09).passed
    assert not check(reference, flat, tolerance=0.09).passed


def test_check_compares_interfaces():
    assert "the input is float16 here and float in" in str(check(make_mlp(), make_mlp(np.float16)))
    renamed = make_mlp()
    renamed.graph.node[-1].output[0] = renamed.graph.output[0].name = "other"
    assert "the output is absent here" in str(check(make_mlp(), renamed))


def test_check_skips_shapes_that_reference_rejects():
    def make_reshape_model(multiple):
        b = Builder(17, sizes=[{"S": multiple}])
        return b.build_case(b.op("Reshape", b.input(1, "S"), b.ints(-1, multiple))).model

    result = check(make_reshape_model(2), make_reshape_model(2))
    assert (result.passed, result.samples, len(result.skipped_samples)) == (True, 2, 2)
    with pytest.raises(onnxopt.OnnxoptError, match="Give valid --inputs or --shape"):
        check(make_reshape_model(23), make_reshape_model(23))
    assert (
        check(make_reshape_model(23), make_reshape_model(23), shapes={"input_1": (1, 46)}).samples
        == 4
    )
    assert (
        check(
            make_reshape_model(23), make_reshape_model(23), inputs={"input_1": np.arange(23)[None]}
        ).samples
        == 1
    )


def test_check_accepts_optimized_reference():
    fused = rewrite_model(make_mlp(np.float16)).model
    assert check(fused, make_mlp(np.float16)).passed
    assert onnxopt.optimize(fused, device="cpu", measure=False).model == fused


def test_assert_equivalent(tmp_path):
    onnx.save(make_mlp(), tmp_path / "a.onnx")
    assert onnxopt.testing.assert_equivalent(tmp_path / "a.onnx", make_mlp(), device="cpu").passed
    with pytest.raises(AssertionError, match="Check failed on the CPU"):
        onnxopt.testing.assert_equivalent(
            make_mlp(), inject_wrong_epilogue(make_mlp(), 0)[0], device="cpu"
        )


def test_check_uses_non_empty_kv_cache():
    def make_decoder(factor):
        b = Builder(17, sizes=[{"past": 1, "S": 1, "total": 2}])
        concatenated = b.op(
            "Concat", b.op("Mul", b.input(1, "past"), factor), b.input(1, "S"), axis=1
        )
        case = b.build_case(b.op("Add", concatenated, b.input(1, "total")))
        case.model.graph.input[2].name = case.model.graph.node[-1].input[1] = "mask"
        return case.model

    assert check(make_decoder(1.0), make_decoder(1.0)).samples == 5
    assert not check(make_decoder(1.0), make_decoder(-5.0)).passed


def test_check_rejects_all_nan_reference():
    b = Builder(17)
    model = b.build_case(b.linear(b.op("Log", b.input(3, 40)), 40, 8)).model
    with pytest.raises(onnxopt.OnnxoptError, match="all NaN"):
        check(model, model)
    assert check(model, model, inputs={"input_1": np.full((3, 40), 2)}).passed


def test_check_fails_when_candidate_rejects_input():
    def make_reshape_model(*sizes):
        b = Builder(17, sizes=[{"S": 7}])
        return b.build_case(b.op("Reshape", b.input(1, "S"), b.ints(*sizes))).model

    assert "the run failed" in str(check(make_reshape_model(1, -1), make_reshape_model(1, 7)))
