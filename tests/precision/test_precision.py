"""`--precision`: reduced-precision formats within an error budget."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxopt
from onnxopt.cli.app import app
from onnxopt.custom_ops.schema import Attention, Norm, Precision
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.cases import CASES
from tests.support.linear import compute_relative_error
from tests.support.models import BATCH_SIZES, make_encoder_case
from tests.support.networks import add_small_resnet
from tests.support.running import list_specs, open_session

TOLERANCES = {"fp16": 2e-3, "bf16": 2e-2, "int16": 5e-4, "int8": 5e-2, "fp8": 1e-1}


def optimize(case, precision, tolerance=None, **options):
    """The last feed is held out."""
    options = {"inputs": case.feeds[:-1] or case.feeds, "device": "cpu", "threads": 1} | options
    return onnxopt.optimize(
        case.model, precision=precision, tolerance=tolerance, measure=False, **options
    )


def compute_held_out_error(case, result, library=True):
    feed = case.feeds[-1]
    session = onnxopt.session(result.model, device="cpu") if library else open_session(result.model)
    actual, expected = session.run(None, feed), open_session(case.model).run(None, feed)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    return max(map(compute_relative_error, actual, expected))


def list_precisions(result):
    return [node.precision for node in result.precision.nodes]


def make_mlp_case(layers=3, width=256, dtype=np.float32, opset=17):
    b = Builder(opset, dtype, sizes=BATCH_SIZES)
    x = b.input("n", 40, width)
    for _ in range(layers):
        x = b.op("Tanh", b.linear(x, width, width))
    return b.build_case(x)


def make_resnet_case():
    b = Builder(17, sizes=BATCH_SIZES)
    return b.build_case(add_small_resnet(b, b.input("n", 3, 24, 24)))


def make_lstm_case():
    b = Builder(17, sizes=BATCH_SIZES)
    states = b.op("LSTM", b.input(12, "n", 48), *b.lstm_params(48, 64), hidden_size=64)
    return b.build_case(b.linear(b.op("Squeeze", states, b.ints(1)), 64, 32))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("make_case", [make_encoder_case, make_resnet_case, make_lstm_case])
def test_named_precision_applies_to_all_nodes_and_shrinks_weights(make_case, precision):
    case = make_case()
    result = optimize(case, precision, 4 * TOLERANCES[precision])
    fallback = {"int8": "int16", "fp8": "fp16"}.get(precision, precision)
    assert {precision} <= set(list_precisions(result)) <= {precision, fallback}
    assert (
        TOLERANCES[precision] / 100
        < compute_held_out_error(case, result)
        < 2 * TOLERANCES[precision]
    )
    assert compute_held_out_error(case, result, library=False) < 2 * TOLERANCES[precision]
    weight_bytes = [
        sum(t.ByteSize() for t in m.graph.initializer) for m in (result.model, case.model)
    ]
    assert weight_bytes[0] < 0.85 * weight_bytes[1]
    onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize("make_case", [make_encoder_case, make_resnet_case])
def test_fp16_needs_no_cast_between_fused_nodes(make_case):
    model = optimize(make_case(), "fp16").model
    *inner, last = list_specs(model)
    assert {spec.output_type for spec in inner} == {"f16"} and last.output_type == "f32"
    assert {node.op_type for node in model.graph.node}.isdisjoint({"Cast", "Pointwise"})
    assert all(spec.terms[0].element_type == "f16" for spec in inner if isinstance(spec, Norm))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_named_precision_converts_case_or_fails(name, precision):
    case = CASES[name]()
    specs = [spec for spec in list_specs(rewrite_model(case.model).model) if spec.has_gemm]
    convertible = {Precision(precision), Precision(precision.replace("int8", "int16"))}
    is_float16 = precision == "fp16" and any(spec.data_type == "f16" for spec in specs)
    if (name, precision) == ("attention_fully_masked_row", "fp16"):
        with pytest.raises(onnxopt.OnnxoptError, match="bias may hold a mask's fill"):
            optimize(case, precision)
    elif is_float16 or any(spec.can_lower_to(each) for spec in specs for each in convertible):
        assert {*convertible, "f16"} & set(list_precisions(optimize(case, precision)))
    else:
        with pytest.raises(onnxopt.OnnxoptError, match="No node can take"):
            optimize(case, precision)


def test_precision_defaults_to_models_dtype():
    result = optimize(make_mlp_case(), None, 5e-2)
    assert result.precision is None and compute_held_out_error(make_mlp_case(), result) < 1e-5


def test_auto_lowers_precision_as_tolerance_grows():
    case = make_mlp_case(6)
    precisions = {}
    for tolerance in 1e-5, 8e-4, 1e-2, 2e-1:
        result = optimize(case, "auto", tolerance)
        assert compute_held_out_error(case, result) < tolerance
        assert result.precision.confirming_samples == 16
        precisions[tolerance] = set(list_precisions(result))
    assert list(precisions.values()) == [{"f32"}, {"int16"}, {"int16", "int8"}, {"int8"}]


def test_auto_keeps_sensitive_node_in_higher_precision():
    b = Builder(17, sizes=BATCH_SIZES)
    x = b.input("n", 40, 256)
    sensitive, insensitive = b.linear(x, 256, 256), b.linear(b.op("Abs", x), 256, 256)
    result = optimize(
        b.build_case(b.op("Sum", sensitive, b.op("Mul", insensitive, 1e-3), x)), "auto", 1e-3
    )
    sensitive, insensitive = result.precision.nodes
    assert (sensitive.precision, insensitive.precision) == ("int16", "int8")
    assert "int8" in sensitive.reason and 0 < insensitive.error < sensitive.error


def test_auto_uses_cuda_formats_for_gpu(monkeypatch):
    monkeypatch.setattr("onnxopt.api.optimize.compile_kernels", lambda *_: None)
    assert set(list_precisions(optimize(make_mlp_case(), "auto", 1e-2, arch="sm_90"))) == {"fp16"}


def test_fp16_skips_nodes_that_would_overflow():
    b = Builder(17, sizes=BATCH_SIZES)
    huge = b.op("Mul", b.linear(b.input("n", 64), 64, 64), 1e5)
    scaled = b.op("MatMul", huge, b.param(64, 64, std=1e-3))
    case = b.build_case(b.linear(b.op("Relu", b.linear(scaled, 64, 64)), 64, 64))
    result = optimize(case, "fp16")
    assert list_precisions(result) == ["fp16", "f32", "fp16", "fp16"]
    assert "outside the range of f16" in result.precision.nodes[1].reason
    assert compute_held_out_error(case, result) < 2e-3


def test_fp16_skips_attention_with_runtime_bias():
    b = Builder(17, sizes=BATCH_SIZES)
    q, k, v = b.input("n", 2, 8, 32), b.input("n", 2, 32, 8), b.input("n", 2, 8, 32)
    scores = b.op("Add", b.op("MatMul", q, k), b.input("n", 1, 8, 8))
    context = b.op("MatMul", b.op("Softmax", scores, axis=-1), v)
    result = optimize(b.build_case(b.linear(context, 32, 32)), "fp16")
    spec, *_ = list_specs(result.model)
    assert isinstance(spec, Attention) and spec.output_type == "f32"


@pytest.mark.parametrize("precision", ["auto", "int16", "bf16", "int8", "fp8"])
@pytest.mark.parametrize("magnitude", [1e3, 1e6])
def test_precision_is_safe_for_widely_scaled_features(precision, magnitude):
    b = Builder(17, sizes=BATCH_SIZES)
    scales = np.float32([magnitude, magnitude / 1e6] * 128)
    x = b.input_with_values(["n", 20, 256], *(b.random(n, 20, 256) * scales for n in (6, 5)))
    case = b.build_case(b.op("MatMul", x, b.const(b.random(256, 256) / scales[:, None])))
    tolerance = TOLERANCES.get(precision, 1e-3)
    result = optimize(case, precision, tolerance)
    assert compute_held_out_error(case, result) < tolerance
    assert list_precisions(result) == [precision.replace("auto", "int16")]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_precision_never_turns_special_values_into_wrong_finite_values(precision, value):
    b = Builder(17, sizes=BATCH_SIZES)
    case = b.build_case(b.linear(b.input("n", 256), 256, 64))
    result = optimize(case, precision, 0.2)
    assert list_precisions(result) == [precision]
    ((name, x),) = case.feeds[-1].items()
    x[0, 3], x[1] = value, 0
    (y,) = onnxopt.session(result.model, device="cpu").run(None, {name: x})
    (expected,) = open_session(case.model).run(None, {name: x})
    is_accurate = (
        value == 1e30
        and compute_relative_error(y[0].astype(float), expected[0].astype(float)) < 0.1
    )
    assert is_accurate or not np.isfinite(y[0]).any()
    np.testing.assert_allclose(y[1], expected[1], rtol=1e-6)
    assert compute_relative_error(y[2:], expected[2:]) < 0.1


def test_auto_perturbs_single_sample_for_validation():
    b = Builder(17)
    case = b.build_case(b.linear(b.input(1, 40, 256), 256, 256))
    report = optimize(case, "auto", 1e-3).precision
    assert (report.searched_samples, report.confirming_samples) == (1, 16)
    assert 0 < report.confirming_error != report.searched_error


def test_auto_does_not_overfit_single_row():
    b = Builder(17, sizes=[{"n": 1}, {"n": 40}])
    case = b.build_case(b.linear(b.op("Relu", b.linear(b.input("n", 512), 512, 512)), 512, 512))
    result = optimize(case, "auto", 2e-2)
    assert result.precision.confirming_error != result.precision.searched_error
    assert compute_held_out_error(case, result) < 1.3 * result.precision.searched_error


def test_auto_rejects_sample_that_cannot_be_perturbed():
    b = Builder(17)
    rows = b.op("Gather", b.param(9, 256), b.input_with_values([3], np.array([4, 1, 7])))
    case = b.build_case(b.linear(rows, 256, 256))
    assert optimize(case, "int16").precision.confirming_samples == 0
    with pytest.raises(onnxopt.OnnxoptError, match="at least two samples"):
        optimize(case, "auto", 1e-3)


def test_auto_rejects_too_few_labels_for_tolerance():
    b = Builder(17)
    case = b.build_case(b.op("ArgMax", b.linear(b.input(40, 256), 256, 256), axis=1))
    assert list_precisions(optimize(case, "auto", 0.2)) == ["int8"]
    with pytest.raises(onnxopt.OnnxoptError, match="Make the scores an output"):
        optimize(case, "auto", 1e-3)


def test_precision_report_names_unsupported_nodes():
    b = Builder(17)
    x = b.input(2, 8, 16)
    branch = b.subgraph(lambda: [b.value_info(b.linear(x, 16, 16), [2, 8, 16])])
    other = b.subgraph(lambda: [b.value_info(b.op("Neg", x), [2, 8, 16])])
    y = b.op("If", b.input_with_values([], np.array(True)), then_branch=branch, else_branch=other)
    matmul = b.op("Relu", b.op("MatMul", x, b.input(2, 16, 16)))
    outer, inner = optimize(b.build_case(y, matmul), "int8").precision.nodes
    assert (outer.precision, inner.precision) == ("f32", "int8")
    assert "cannot take int16" in outer.reason


def test_auto_rejects_assignment_that_fails_validation():
    b = Builder(17, sizes=[{}])
    x = b.random(2, 40, 256)
    x[1, :, 0] = 1e6  # dominates the row's absmax, while its weight is small
    weight = b.random(256, 256)
    weight[0] *= 1e-2
    offset = np.zeros((2, 1, 256), np.float32)
    offset[1] = -1e6 * weight[0]
    y = b.op("MatMul", b.input_with_values(["n", 40, 256], x), b.const(weight))
    case = b.build_case(b.op("Add", y, b.input_with_values(["n", 1, 256], offset)))
    assert list_precisions(optimize(case, "auto", 2e-3)) == ["f32"]


def test_auto_increases_margin_when_errors_vary():
    def optimize_with_offsets(offsets):
        """An offset adds to a sample's norm, and so divides its relative error."""
        b = Builder(17)
        y = b.op(
            "MatMul", b.input_with_values(["n", 40, 256], b.random(32, 40, 256)), b.weight(256, 256)
        )
        added = b.random(32, 40, 256) * np.float32(offsets).reshape(-1, 1, 1)
        return optimize(
            b.build_case(b.op("Add", y, b.input_with_values(["n", 40, 256], added))), "auto", 2.2e-2
        )

    steady, varying = optimize_with_offsets([0] * 32), optimize_with_offsets([0] * 4 + [3] * 28)
    assert (list_precisions(steady), list_precisions(varying)) == (["int8"], ["int16"])


def test_precision_quantizes_float16_model_and_keeps_quantized_model():
    case = make_mlp_case(dtype=np.float16)
    result = optimize(case, "int8")
    assert set(list_precisions(result)) == {"int8"}
    with pytest.raises(onnxopt.OnnxoptError, match="No node can take int16"):
        optimize(replace(case, model=result.model), "int16")
    assert optimize(replace(case, model=result.model), "int8").model.graph == result.model.graph


def test_check_uses_recorded_tolerance_unless_one_is_given():
    case = make_mlp_case(1)
    model = optimize(case, "int8", 3e-2).model
    result = onnxopt.check(case.model, model, device="cpu")
    assert result.passed and result.tolerance == 3e-2 and "candidate file records" in str(result)
    assert not onnxopt.check(case.model, model, device="cpu", tolerance=1e-3).passed
    del model.metadata_props[:]
    result = onnxopt.check(case.model, model, device="cpu")
    assert not result.passed and "Give the --tolerance" in result.diagnosis


def test_check_reads_stored_tolerance():
    """Never regenerate the sample."""
    data = Path(__file__).parents[1] / "data"
    result = onnxopt.check(
        data / "tolerance_1_original.onnx", data / "tolerance_1.onnx", device="cpu"
    )
    assert result.passed and result.tolerance == 0.05 and result.error > 1e-3
    assert "Output 'scores' has tolerance 0.04." in result.notes


@pytest.mark.parametrize("text", ["", "[1]", '{"*": "a"}', '{"*": -1}', '{"*": Infinity}'])
def test_check_rejects_malformed_recorded_tolerance(text):
    model = make_mlp_case(1).model
    onnx.helper.set_model_props(model, {"onnxopt.tolerance": text})
    with pytest.raises(onnxopt.OnnxoptError, match="is malformed"):
        onnxopt.check(model, model, device="cpu")


def test_auto_is_deterministic():
    first, second = (optimize(make_encoder_case(), "auto", 2e-2).model for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


@pytest.mark.parametrize(
    ("precision", "options", "message"),
    [
        ("auto", {"inputs": None}, "needs --inputs: a format's error depends"),
        ("int8", {"inputs": None}, "int8 needs --inputs"),
        ("int16", {"inputs": None, "shapes": {"input_1": (2, 40, 256)}}, "int16 needs --inputs"),
        ("int3", {}, "no precision 'int3'"),
        ("bf16", {}, "opset 13"),
    ],
)
def test_precision_errors_give_reason(precision, options, message):
    with pytest.raises(onnxopt.OnnxoptError, match=message):
        optimize(make_mlp_case(1, opset=11), precision, **options)


def test_optimize_command_reports_precisions_errors_and_agreement(tmp_path):
    case, paths = (
        make_resnet_case(),
        [tmp_path / name for name in ("in.onnx", "out.onnx", "x.npz", "r.json")],
    )
    onnx.save(case.model, paths[0])
    np.savez(paths[2], **case.feeds[0])
    options = ["--precision", "auto", "--tolerance", "1e-3", "--device", "cpu", "--inputs"]
    invocation = CliRunner().invoke(
        app, ["optimize", *map(str, [*paths[:2], *options, paths[2], "--json", paths[3]])]
    )
    assert invocation.exit_code == 0, invocation.output
    assert "Top-1 agreement" in invocation.output and "Error alone" in invocation.output
    report = json.loads(paths[3].read_text())["precision"]
    assert list(report["top1_agreement"].values()) == [1.0]
    assert any(node["precision"] == "int16" and node["error"] > 0 for node in report["nodes"])


def test_named_precision_fails_and_suggests_tolerance_that_works():
    case = make_mlp_case()
    with pytest.raises(onnxopt.CheckFailed, match="Most of the work cannot take int8") as failure:
        optimize(case, "int8", 1e-3)
    tolerance = float(re.search(r"--tolerance (\S+),", str(failure.value))[1])
    assert tolerance < 5e-2 and set(list_precisions(optimize(case, "int8", tolerance))) == {"int8"}


def test_named_precision_fails_when_most_work_would_overflow():
    b = Builder(17, sizes=BATCH_SIZES)
    case = b.build_case(b.linear(b.input("n", 64, std=1e5), 64, 64))
    with pytest.raises(onnxopt.OnnxoptError, match=r"at any tolerance.*outside the range of f16"):
        optimize(case, "fp16")


def test_named_precision_keeps_sensitive_minority_in_higher_precision():
    b = Builder(17, sizes=BATCH_SIZES)
    x = b.input("n", 40, 256)
    insensitive = [b.op("Mul", b.linear(b.op(op, x), 256, 256), 1e-3) for op in ("Abs", "Neg")]
    case = b.build_case(b.op("Sum", b.linear(x, 256, 256), *insensitive))
    assert sorted(list_precisions(optimize(case, "int8", 1e-3))) == ["int16", "int8", "int8"]


def test_named_precision_is_judged_on_user_samples_alone():
    case = make_mlp_case(1)
    result = optimize(case, "int8", shapes={"input_1": (2, 40, 256)})
    assert (result.check.samples, result.check.generated_samples) == (1, 0)
    assert result.precision.generated_samples == 0


def test_precision_reports_no_top1_agreement_on_generated_samples():
    b = Builder(17, sizes=BATCH_SIZES)
    case = b.build_case(b.linear(b.input("n", 64), 64, 10))
    assert optimize(case, "fp16").precision.top1_agreement
    result = optimize(case, "fp16", inputs=None)
    assert not result.precision.top1_agreement and result.precision.generated_samples == 4
    assert "over 4 generated inputs" in str(result.check)


def test_auto_protects_small_scores_beside_large_boxes():
    b = Builder(17, sizes=BATCH_SIZES)
    x = b.input("n", 40, 256)
    boxes = b.op("Mul", b.op("Sigmoid", b.op("Slice", x, b.ints(0), b.ints(4), b.ints(2))), 640.0)
    case = b.build_case(b.op("Concat", boxes, b.op("Sigmoid", b.linear(x, 256, 80)), axis=2))
    assert list_precisions(optimize(case, "auto", 1e-3)) == ["int16"]


def test_auto_respects_output_tolerance_and_metric():
    b = Builder(17, sizes=BATCH_SIZES)
    x = b.input("n", 40, 256)
    first, second = b.linear(x, 256, 256), b.linear(b.op("Abs", x), 256, 256)
    case = b.build_case(first, second)
    assert list_precisions(optimize(case, "auto", {"*": 0.1, first: 1e-3})) == ["int16", "int8"]

    def is_acceptable(name, actual, expected):
        return name == first or bool(abs(actual - expected).max() < 5e-3)

    assert list_precisions(optimize(case, "auto", 0.1, metric=is_acceptable)) == ["int8", "int16"]


@pytest.mark.parametrize("precision", ["fp16", "int8", "auto"])
def test_precision_applies_to_random_model(precision):
    b = Builder(17, sizes=BATCH_SIZES)
    h = b.linear(b.input("n", 40, 256), 256, 256)
    case = b.build_case(b.linear(b.op("Add", h, b.op("RandomNormalLike", h)), 256, 256))
    result = optimize(case, precision, 0.1)
    assert list_precisions(result) == [precision.replace("auto", "int8")] * 2
    assert all(a.name != "seed" for node in result.model.graph.node for a in node.attribute)


def test_named_precision_suggests_tolerance_for_output_that_has_its_own():
    case = make_mlp_case(1)
    name = case.model.graph.output[0].name
    with pytest.raises(onnxopt.CheckFailed) as failure:
        optimize(case, "fp16", {name: 1e-5})
    tolerance = float(re.search(rf"--tolerance {name}=(\S+),", str(failure.value))[1])
    assert tolerance < 1e-3 and list_precisions(optimize(case, "fp16", {name: tolerance})) == [
        "fp16"
    ]


def test_recorded_tolerance_is_bounded():
    case = make_mlp_case(1)
    model = optimize(case, "int8").model
    model.metadata_props[0].value = '{"*": 1000}'
    assert onnxopt.check(case.model, model, device="cpu").tolerance == 0.25
