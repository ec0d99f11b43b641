"""Wrong candidates that the check must reject, and correct ones that it must accept."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.pipeline import rewrite_model
from tests.checking.cases import CASES, build_detector, replace_constant
from tests.support.builder import Builder
from tests.support.checking import check

UNINFORMATIVE_CASES = "output_empty_on_generated_inputs", "output_zero_on_generated_inputs"


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNINFORMATIVE_CASES])
def test_check_gives_expected_result(name):
    case = CASES[name]()
    result = check(case.reference.model, case.candidate, tolerance=case.tolerance)
    assert result.passed == case.must_pass


@pytest.mark.parametrize("name", UNINFORMATIVE_CASES)
def test_check_asks_for_real_inputs_and_then_fails(name):
    case = CASES[name]()
    with pytest.raises(onnxopt.OnnxoptError, match=r"proves nothing.\nGive real --inputs"):
        check(case.reference.model, case.candidate)
    assert not check(case.reference.model, case.candidate, inputs=case.reference.feeds).passed


def test_check_names_worst_slice():
    case, scales = build_detector(np.float16)
    candidate = replace_constant(case.model, scales, [640.0] * 4 + [1.0] * 79 + [0.9])
    result = check(case.model, candidate)
    assert not result.passed and "worst slice [:, :, 83] with error 9." in str(result)


def test_check_pools_samples_to_judge_single_row():
    b = Builder(17, np.float16, sizes=[{"n": 1}])
    scales = b.const([640.0] * 4 + [1.0])
    model = b.build_case(b.op("Mul", b.op("Sigmoid", b.input("n", 5)), scales)).model
    assert not check(model, replace_constant(model, scales, [640.0] * 4 + [0.0])).passed


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_check_accepts_slices_that_cancel_or_are_nearly_dead(dtype):
    b = Builder(17, dtype, sizes=[{"n": 1}])
    x, weight = b.input("n", 50, 64), b.random(64, 200, std=0.125)
    weight[:, 0], weight[32:, 0] = 0.1, -0.1
    halves = b.op("Slice", x, b.ints(0), b.ints(32), b.ints(2))
    cancelling = b.op("MatMul", b.op("Concat", halves, halves, axis=2), b.const(weight))
    nearly_dead = b.op("Relu", b.op("Sub", b.linear(x, 64, 200), b.const(np.linspace(0, 5, 200))))
    model = b.build_case(cancelling, nearly_dead).model
    assert check(model, rewrite_model(model).model).passed


def make_classifier(dtype):
    b = Builder(17, dtype, sizes=[{"n": 1}])
    bias = b.param(10, std=0.1)
    logits = b.op("Add", b.op("MatMul", b.input("n", 500, 16), b.weight(16, 10)), bias)
    return b.build_case(b.op("ArgMax", logits, axis=2)).model, bias


def test_check_accepts_labels_that_differ_within_rounding():
    model, _ = make_classifier(np.float16)
    result = check(model, rewrite_model(model).model)
    assert result.passed and result.outputs[0].difference.changed_count > 0
    assert "judged on the values before ArgMax" in str(result)


@pytest.mark.parametrize("tolerance", [None, 1e-2])
def test_check_rejects_few_labels_that_differ_beyond_rounding(tolerance):
    model, _ = make_classifier(np.float16)
    candidate = rewrite_model(model).model
    argmax = candidate.graph.node[-1]
    name, argmax.output[0] = argmax.output[0], "labels"
    first_only = (np.arange(500) == 0).astype(np.int64)[:, None]
    candidate.graph.initializer.append(numpy_helper.from_array(first_only, "first_only"))
    candidate.graph.node.append(helper.make_node("Add", ["labels", "first_only"], [name]))
    result = check(model, candidate, tolerance=tolerance)
    assert not result.passed and result.error < 1e-2


@pytest.mark.parametrize(
    ("make_output", "defect"),
    [
        (lambda b, h: b.op("Exp", b.op("Add", h, 1e3)), "all NaN or infinite"),
        (lambda b, h: b.op("Sigmoid", b.op("Add", h, 1e3)), "constant"),
        (lambda b, h: b.linear(b.op("Relu", b.op("Sub", h, 1e3)), 8, 8), "constant"),
        (lambda b, h: b.op("NonZero", b.op("Greater", h, 1e3)), "empty"),
    ],
)
def test_optimize_rejects_one_uninformative_output_unless_exempt(make_output, defect):
    b = Builder(17, sizes=[{"n": 1}])
    x = b.input("n", 8)
    uninformative = make_output(b, b.linear(x, 8, 8))
    model = b.build_case(b.linear(b.op("Neg", x), 8, 8), uninformative).model
    options = {"device": "cpu", "measure": False}
    with pytest.raises(onnxopt.OnnxoptError, match=f"{uninformative!r} is {defect} on every gen"):
        onnxopt.optimize(model, **options)
    assert onnxopt.optimize(model, tolerance={uninformative: np.inf}, **options).check.passed


def test_optimize_accepts_constant_output_that_unchanged_nodes_derive():
    b = Builder(17, sizes=[{"n": 1}])
    logits = b.linear(b.input("n", 8), 8, 8)
    model = b.build_case(logits, b.op("Greater", logits, 1e3), b.op("Shape", logits, start=1)).model
    assert onnxopt.optimize(model, device="cpu", measure=False).explanation.fused


def test_check_compares_overridable_inputs():
    b = Builder(17)
    scale = b.overridable(b.random(8), b.random(8))
    model = b.build_case(b.op("Mul", b.input(4, 8), scale)).model
    assert check(model, model).passed
    removed = protos.copy(model)
    removed.graph.input.remove(next(v for v in removed.graph.input if v.name == scale))
    assert "the overridable input is absent here" in str(check(model, removed))
    folded = protos.copy(model)
    folded.graph.initializer.append(folded.graph.initializer[0])
    folded.graph.initializer[-1].name = folded.graph.node[0].input[1] = "folded"
    assert not check(model, folded).passed


@pytest.fixture
def scaled_outputs():
    """The candidate's first output is 0.1% too large."""
    b = Builder(17)
    x, scale = b.input(4, 8), b.const(1.0)
    first = b.op("Mul", x, scale)
    model = b.build_case(first, b.op("Neg", x)).model
    return model, replace_constant(model, scale, 1.001), first


def test_check_takes_tolerance_per_output(scaled_outputs):
    reference, candidate, first = scaled_outputs
    assert check(reference, candidate, tolerance={first: 2e-3}).passed
    assert not check(reference, candidate, tolerance={first: 5e-4, "*": 1}).passed
    with pytest.raises(onnxopt.OnnxoptError, match="given for 'typo', but the outputs are"):
        check(reference, candidate, tolerance={"typo": 1})


def test_check_command_takes_tolerance_per_output(scaled_outputs, run_cli):
    reference, candidate, first = scaled_outputs
    onnx.save(reference, "a.onnx")
    onnx.save(candidate, "b.onnx")
    options = "check", "a.onnx", "b.onnx", "--tolerance", "1e-5", "--tolerance"
    statuses = [run_cli(*options, f"{first}={text}")[0] for text in ("2e-3", "5e-4", "loose")]
    assert statuses == [0, 1, 2]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (lambda name, actual, expected: np.allclose(actual, expected, rtol=5e-3), True),
        (lambda name, actual, expected: np.array_equal(actual, expected), False),
        (lambda name, actual, expected: abs(actual - expected).max(), True),
        (lambda name, actual, expected: 100 * abs(actual - expected).max(), False),
        (lambda name, actual, expected: np.nan, False),
    ],
)
def test_check_applies_metric(scaled_outputs, metric, expected):
    reference, candidate, _ = scaled_outputs
    result = check(reference, candidate, tolerance=1e-2, metric=metric)
    assert result.passed == expected and ("the metric returned" in str(result)) != expected


def test_metric_cannot_waive_tolerance(scaled_outputs):
    assert not check(*scaled_outputs[:2], metric=lambda *_: True).passed


HEADS = {
    "plain": lambda b, h: h,
    "top_k": lambda b, h: b.op(
        "GatherElements", h, b.multi_output_op("TopK", 2, h, b.ints(8), axis=1)[1], axis=1
    ),
    "sine": lambda b, h: b.op("Sin", b.op("Mul", h, 1e3)),
    "rounded": lambda b, h: b.op("Round", b.op("Mul", h, 50.0)),
}


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    dtype=st.sampled_from([np.float32, np.float16]),
    head=st.sampled_from(sorted(HEADS)),
    fault=st.sampled_from(["slice", "weight", "output"]),
)
def test_check_fails_on_any_single_corruption(seed, dtype, head, fault):
    rng = np.random.default_rng(seed)
    width, b = int(rng.integers(8, 40)), Builder(17, dtype, sizes=[{"n": 1}])
    h = b.input("n", 24, width)
    for activation in rng.choice(["Relu", "Tanh", "Identity"], rng.integers(0, 3)):
        h = b.op(str(activation), b.linear(h, width, width))
    h = HEADS[head](b, b.linear(h, width, width))
    column_scales = 10.0 ** rng.integers(-2, 3, width)
    model = b.build_case(b.op("Mul", h, b.const(column_scales))).model
    candidate = rewrite_model(model).model
    assert check(model, candidate).passed

    factor = rng.choice([0, -1, 1.5])
    if fault == "weight":
        weights = [tensor for tensor in candidate.graph.initializer if len(tensor.dims) == 3]
        weight = weights[rng.integers(len(weights))]
        values = numpy_helper.to_array(weight).copy()
        values[0, :, rng.integers(8)] *= factor
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    else:
        shape = [(1, 1, width), (1, 8 if head == "top_k" else 24, 1)][rng.integers(2)]
        factors = np.ones(shape, dtype)
        factors.flat[rng.integers(factors.size) if fault == "slice" else slice(None)] = factor
        last = candidate.graph.node[-1]
        name, last.output[0] = last.output[0], "intact"
        candidate.graph.initializer.append(numpy_helper.from_array(factors, "factors"))
        candidate.graph.node.append(helper.make_node("Mul", ["intact", "factors"], [name]))
    assert not check(model, candidate).passed


def append_nodes(model, *ops):
    """Passes the first output through these ops, each a type, a constant and attributes."""
    candidate = protos.copy(model)
    last = candidate.graph.node[-1]
    output, last.output[0] = last.output[0], "appended_0"
    for index, (op_type, operand, attributes) in enumerate(ops):
        inputs = [f"appended_{index}"]
        if operand is not None:
            inputs.append(f"operand_{index}")
            candidate.graph.initializer.append(numpy_helper.from_array(operand, inputs[-1]))
        result = output if index == len(ops) - 1 else f"appended_{index + 1}"
        candidate.graph.node.append(helper.make_node(op_type, inputs, [result], **attributes))
    return candidate


@pytest.mark.parametrize(
    ("dtype", "shape", "logit"),
    [(np.float32, (1, 400, 12), -12.0), (np.float16, (1, 12), 0.0), (np.float16, (12,), 0.0)],
)
def test_check_detects_zeroed_scores_that_are_tiny_or_single(dtype, shape, logit):
    b = Builder(17, dtype)
    logits = b.op("Add", b.input(*shape), b.const([0] * 4 + [logit] * 8))
    case = b.build_case(b.op("Mul", b.op("Sigmoid", logits), b.const([640] * 4 + [1] * 8)))
    candidate = append_nodes(case.model, ("Mul", np.array([1] * 4 + [0] * 8, dtype), {}))
    assert not check(case.model, candidate, inputs=case.feeds).passed


def test_check_detects_scores_that_underflow_only_in_deployed_types():
    case, _ = build_detector(np.float16)
    factors = np.float16([1] * 4 + [2**-14] * 80)
    to_float32, to_float16 = (("Cast", None, {"to": to}) for to in (1, 10))
    scale = ("Mul", factors.astype(np.float32) ** 2, {})
    barrier = ("Transpose", None, {"perm": [0, 2, 1]}), ("Concat", None, {"axis": 0})
    candidate = append_nodes(
        case.model,
        *(to_float32, scale, to_float16, *barrier, barrier[0]),
        *(to_float32, ("Div", *scale[1:]), to_float16),
    )
    assert not check(case.model, candidate).passed


def test_check_rejects_integers_that_all_differ_by_small_margin():
    b = Builder(17)
    model = b.build_case(b.op("Mul", b.op("Abs", b.input(4, 64)), 48000.0)).model
    to_integer = ("Cast", None, {"to": onnx.TensorProto.INT64})
    reference = append_nodes(model, ("Add", np.float32(0), {}), to_integer)
    reference.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    candidate = replace_constant(reference, "operand_0", 2)
    candidate.graph.initializer[-1].name = candidate.graph.node[-2].input[1] = "offset"
    assert not check(reference, candidate).passed


@pytest.mark.parametrize("constant_nodes", [False, True])
def test_optimize_matches_nodes_whose_constants_it_folded(constant_nodes):
    b = Builder(17, np.float16, sizes=[{"n": 1}], constant_nodes=constant_nodes)
    h = b.linear(b.input("n", 16), 16, 2000)
    count = b.op("Unsqueeze", b.const(300, np.int64), b.ints(0))
    _, indices = b.multi_output_op("TopK", 2, h, count, axis=1)
    case = b.build_case(h, indices, b.op("Greater", h, b.op("Neg", b.const(-99.0))))
    result = onnxopt.optimize(case.model, device="cpu", measure=False)
    assert "judged on the values before Greater, TopK" in str(result.check)


def test_optimize_accepts_few_flipped_labels_inside_subgraph():
    b = Builder(17, np.float16)
    x = b.input(2000, 16)

    def add_branch():
        labels = b.op("ArgMax", b.linear(b.op("Add", x, x), 16, 50), axis=1)
        return [b.value_info(labels, [2000, 1], np.int64)]

    branches = {name: b.subgraph(add_branch) for name in ("then_branch", "else_branch")}
    model = b.build_case(b.op("If", b.input_with_values([], np.array(True)), **branches)).model
    result = onnxopt.optimize(model, device="cpu", measure=False)
    assert result.explanation.fused and result.check.outputs[0].difference.changed_count


def test_check_rejects_exempting_every_output(scaled_outputs):
    reference, candidate, first = scaled_outputs
    tolerances = {output.name: np.inf for output in reference.graph.output}
    with pytest.raises(onnxopt.OnnxoptError, match="Every output is exempt"):
        check(reference, candidate, tolerance=tolerances)
    assert "error 0.0e+00" in str(check(reference, candidate, tolerance={first: np.inf}))


def test_check_ignores_recorded_tolerance_without_reduced_precision(scaled_outputs):
    reference, candidate, _ = scaled_outputs
    helper.set_model_props(candidate, {"onnxopt.tolerance": '{"*": 0.1}'})
    assert not check(reference, candidate).passed


def test_check_rejects_constant_output_on_distinct_given_inputs():
    b = Builder(17, sizes=[{}] * 3)
    dead = b.op("Relu", b.op("Sub", b.linear(b.input(1, 8), 8, 8), 1e3))
    case = b.build_case(b.linear(dead, 8, 8))
    with pytest.raises(onnxopt.OnnxoptError, match="constant on every given input"):
        check(case.model, rewrite_model(case.model).model, inputs=case.feeds)
