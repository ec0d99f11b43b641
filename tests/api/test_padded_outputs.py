"""`--padded-outputs zero`, and the reports on padding."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt import bench
from onnxopt.api import latency
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.precision.calibration import calibrate
from onnxopt.progress import ignore_progress
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.padded_outputs import METADATA_KEY
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import form_and_report_regions
from tests.support.builder import Builder
from tests.support.models import load_two_layer_model, make_mlp_case, make_padded_feed
from tests.support.packing import (
    PACKABLE_HEADS,
    WIDTH,
    Transformer,
    add_masked_mean,
    make_random_mask,
)
from tests.support.running import assert_close, open_session
from tests.support.tuning import ScriptedTimer

MASK = np.array([[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1], [0, 0, 1, 0, 1, 1], [1, 1, 0, 0, 0, 0]])
TOKENS = Transformer(lambda b, x, mask: x)


def optimize(model, *arguments, **options):
    defaults = {"device": "cpu", "measure": False, "threads": 1, "padded_outputs": "zero"}
    return onnxopt.optimize(model, *arguments, **defaults | options)


def is_packed(explanation):
    return any(region.packing_mask for region in explanation.regions)


def add_span_logits(b, x, mask):
    parts = b.multi_output_op("Split", 2, b.linear(x, WIDTH, 2), axis=-1)
    return [b.op("Squeeze", part, b.ints(-1)) for part in parts]


def add_span_logits_and_start(b, x, mask):
    start, end = add_span_logits(b, x, mask)
    return [start, end, b.op("ReduceMin", start, axes=[1])]


def add_branch_that_reads_tokens(b, x, mask):
    shape = ["batch", "length", WIDTH]
    branches = {
        f"{name}_branch": b.subgraph(lambda: [b.value_info(b.op("Neg", x), shape)])
        for name in ("then", "else")
    }
    return [x, b.op("If", b.op("Cast", b.op("Size", x), to=TensorProto.BOOL), **branches)]


# By name: the head, the indices of the zeroed outputs, and whether rows are then packed.
HEADS = {
    "hidden state": (TOKENS.head, [0], True),
    "token logits": (lambda b, x, m: b.linear(x, WIDTH, 5), [0], True),
    "state and logits": (lambda b, x, m: [x, b.linear(x, WIDTH, 5)], [0, 1], True),
    "state and first token": (lambda b, x, m: [PACKABLE_HEADS["first"](b, x, m), x], [1], True),
    "state and masked mean": (lambda b, x, m: [x, add_masked_mean(b, x, m)], [0], True),
    "span logits": (add_span_logits, [0, 1], True),
    "state and copy": (lambda b, x, m: [x, b.op("Identity", x)], [0, 1], True),
    "state and unmasked mean": (lambda b, x, m: [x, b.mean(x, 1, keepdims=0)], [0], False),
    "state and subgraph": (add_branch_that_reads_tokens, [0], False),
}


@pytest.mark.parametrize("name", HEADS)
def test_only_padded_positions_of_token_outputs_change(name):
    head, zeroed, expects_packing = HEADS[name]
    model = (network := Transformer(head)).make_model()
    assert onnxopt.explain(model, device="cpu").suggests_zero_outputs == expects_packing
    result = optimize(model)
    names = {model.graph.output[index].name for index in zeroed}
    assert set(result.explanation.zeroed_outputs) == names
    assert is_packed(result.explanation) == expects_packing
    assert not result.explanation.suggests_zero_outputs
    sessions = open_session(result.model, library=True), open_session(result.model)
    for seed in range(3):
        feed = network.make_feed(model, mask := make_random_mask(np.random.default_rng(seed), 7, 9))
        is_padded, expected = mask.astype(np.int64) == 0, open_session(model).run(None, feed)
        for index in zeroed:
            expected[index][is_padded] = 0
        for outputs in (session.run(None, feed) for session in sessions):
            for pair in zip(outputs, expected, strict=True):
                assert_close(*pair)
            assert not any(outputs[index][is_padded].any() for index in zeroed)


def make_computed_mask_model(op_type):
    mask_dtype = np.bool_ if op_type == "Not" else np.int64
    model = Transformer(TOKENS.head, mask_dtype=mask_dtype).make_model()
    mask = model.graph.input[1]
    attributes = {"to": TensorProto.INT64} if op_type == "Cast" else {}
    model.graph.node.insert(0, helper.make_node(op_type, ["source"], [mask.name], **attributes))
    mask.name = "source"
    return model


@pytest.mark.parametrize("op_type", ["Cast", "Abs"])
def test_mask_may_be_computed(op_type):
    model = make_computed_mask_model(op_type)
    assert onnxopt.explain(model, device="cpu").suggests_zero_outputs
    assert is_packed(optimize(model).explanation)


@pytest.mark.parametrize("name", ["bert_dynamo_half", "bert_ts"])
def test_exported_encoder_is_packed(name):
    model = load_two_layer_model(name)
    assert is_packed(optimize(model, inputs=make_padded_feed(model)).explanation)


def make_cross_attention_model():
    b = Builder(17, sizes=[{"n": 2, "queries": 3, "keys": 3}])
    target, source = b.input("n", "queries", WIDTH), b.input("n", "keys", WIDTH)
    mask = b.input_with_values(["n", "keys"], np.ones((2, 3), np.bool_))
    q, k, v = (
        b.heads(b.linear(x, WIDTH, WIDTH), 2, WIDTH // 2, keys=index == 1)
        for index, x in enumerate([target, source, source])
    )
    scores = b.op("Where", b.op("Unsqueeze", mask, b.ints(1, 2)), b.op("MatMul", q, k), -1e9)
    context = b.merge_heads(b.op("MatMul", b.op("Softmax", scores, axis=-1), v), WIDTH)
    return b.build_case(b.linear(context, WIDTH, WIDTH)).model


REJECTED_MODELS = {
    "no mask": (lambda: make_mlp_case().model, "no fused self-attention"),
    "cross-attention": (make_cross_attention_model, "no fused self-attention"),
    "inverted mask": (lambda: make_computed_mask_model("Not"), "is inverted"),
    "pooled": (Transformer().make_model, "is known to hold the padded tokens"),
    "span logits in use": (Transformer(add_span_logits_and_start).make_model, "is known to hold"),
    "split along tokens": (
        Transformer(lambda b, x, m: b.multi_output_op("Split", 2, x, axis=1)).make_model,
        "is known to hold",
    ),
}


@pytest.mark.parametrize("name", REJECTED_MODELS)
def test_model_without_token_output_is_rejected(name):
    make_model, message = REJECTED_MODELS[name]
    explanation = onnxopt.explain(model := make_model(), device="cpu")
    assert explanation.fused and not explanation.suggests_zero_outputs
    with pytest.raises(onnxopt.OnnxoptError, match=message):
        optimize(model)


@pytest.mark.parametrize(
    ("network", "skip"),
    [(TOKENS, ["packing"]), (TOKENS, ["mask-rows"]), (Transformer(TOKENS.head, fill=-1e4), [])],
)
def test_option_is_not_suggested_if_rows_would_stay_unpacked(network, skip):
    model = network.make_model()
    assert not onnxopt.explain(model, device="cpu", skip=skip).suggests_zero_outputs
    assert not is_packed(onnxopt.explain(model, device="cpu", skip=skip, padded_outputs="zero"))


def test_invalid_option_and_optimized_model_are_rejected():
    model = TOKENS.make_model()
    for call in optimize, onnxopt.explain, lambda m, **options: onnxopt.check(m, m, **options):
        with pytest.raises(onnxopt.OnnxoptError, match="padded_outputs='zeros' is invalid"):
            call(model, device="cpu", padded_outputs="zeros")
    with pytest.raises(onnxopt.OnnxoptError, match="optimized already"):
        optimize(optimize(model, padded_outputs="keep").model)
    zeroed = optimize(model).model
    assert optimize(zeroed).model == zeroed


def test_check_follows_the_record_unless_told_otherwise():
    model = TOKENS.make_model()
    zeroed, kept = (optimize(model, padded_outputs=option).model for option in ("zero", "keep"))
    result = onnxopt.check(model, zeroed, device="cpu")
    assert result.passed and "as the candidate file records" in str(result)
    assert onnxopt.check(model, zeroed, device="cpu", padded_outputs="zero").passed
    assert onnxopt.check(kept, zeroed, device="cpu").passed
    assert not onnxopt.check(model, kept, device="cpu", padded_outputs="zero").passed
    unpadded = TOKENS.make_feed(model, np.ones((2, 5)))
    result = onnxopt.check(model, zeroed, device="cpu", inputs=unpadded, padded_outputs="keep")
    assert not result.passed and "are zeros here" in str(result)
    del zeroed.metadata_props[:]
    assert not onnxopt.check(model, zeroed, device="cpu").passed
    assert onnxopt.check(model, zeroed, device="cpu", padded_outputs="zero").passed


@pytest.mark.parametrize("record", ["{", "[]", '{"y": 1}', '{"y": "mask"}', "pooled"])
def test_check_rejects_invalid_record(record):
    model = Transformer(HEADS["state and first token"][0]).make_model()
    candidate = optimize(model).model
    if record == "pooled":
        record = json.dumps({model.graph.output[0].name: model.graph.input[1].name})
    protos.set_metadata(candidate, METADATA_KEY, record)
    with pytest.raises(onnxopt.OnnxoptError, match=METADATA_KEY):
        onnxopt.check(model, candidate, device="cpu")


def test_commands_compose(run_cli):
    onnx.save(TOKENS.make_model(), "in.onnx")

    def run(*arguments):
        status, stdout, stderr = run_cli(*arguments)
        return status, " ".join((stdout + stderr).split())

    cpu, zero = ("--device", "cpu"), ("--padded-outputs", "zero")
    assert (
        "--padded-outputs zero" in run("optimize", "in.onnx", "out.onnx", *cpu, "--no-measure")[1]
    )
    assert "Rows are packed" in run("explain", "in.onnx", *cpu, *zero)[1]
    assert "are zeros" in run("optimize", "in.onnx", "out.onnx", *cpu, *zero, "--no-measure")[1]
    assert run("check", "in.onnx", "out.onnx", *cpu, "--padded-outputs", "keep")[0] == 1
    assert run("unfuse", "out.onnx", "plain.onnx")[0] == 0
    assert "Rows are packed" in run("explain", "plain.onnx", *cpu)[1]
    for candidate in "out.onnx", "plain.onnx":
        assert run("check", "in.onnx", candidate, *cpu)[0] == 0
    assert run("tune", "out.onnx", *cpu, "--budget", "0.01")[0] == 0
    assert run("build", "out.onnx", "deployed", *cpu)[0] == 0


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8", "int16", "int8", "auto"])
def test_option_composes_with_precision(precision):
    network = Transformer(TOKENS.head, width=64)
    model, rng = network.make_model(), np.random.default_rng(0)
    masks = [make_random_mask(rng, 6, 12, ["right", "left"]) for _ in range(4)]
    feeds = [network.make_feed(model, mask, seed) for seed, mask in enumerate(masks)]
    result = optimize(model, inputs=feeds, precision=precision, tolerance=0.2)
    assert {node.precision for node in result.precision.nodes} != {"f32"}
    assert is_packed(result.explanation)
    (output,) = open_session(result.model, library=True).run(None, feeds[0])
    assert not output[masks[0] == 0].any()
    assert onnxopt.check(model, result.model, device="cpu", inputs=feeds).passed


def test_calibration_ignores_padded_rows_except_for_their_range():
    network = Transformer(add_masked_mean)
    fused = rewrite_model(model := network.make_model()).model
    (region,) = form_and_report_regions(fused, ())[1]
    feed, x = network.make_feed(model, np.tile(MASK, (2, 1))), model.graph.input[0].name
    is_live = feed[region.packing_mask] != 0
    feed[x][~is_live] = 100
    masks = dict.fromkeys(region.packed_nodes, region.packing_mask)
    calibration = calibrate(fused, [feed], masks, 1, ignore_progress)
    absmax, mean_squares = vars(calibration.get_statistics()[x]).values()
    assert absmax == 100
    np.testing.assert_allclose(mean_squares, (feed[x][is_live] ** 2).mean(0), rtol=1e-5)
    node = next(node for node in fused.graph.node if x in node.input)
    (shapes,) = calibration.list_runs(node)
    assert read_spec(node).count_multiply_adds(*shapes) == 8 * 4 * WIDTH * 3 * WIDTH


def test_latency_is_against_the_input_model_and_says_if_nothing_was_padded(monkeypatch):
    model, timed_models, open_run = TOKENS.make_model(), [], latency.ModelRun

    def record_model(model, *arguments, **options):
        timed_models.append(model)
        return open_run(model, *arguments, **options)

    def get_notes(**options):
        timer = ScriptedTimer({"before": 2, "after": 1})
        return optimize(model, measure=True, stopwatch=timer, **options).latency.notes

    monkeypatch.setattr(latency, "ModelRun", record_model)
    assert get_notes() == (latency.NO_PADDING_NOTE,)
    assert timed_models[0].graph.node == model.graph.node
    assert get_notes(inputs=TOKENS.make_feed(model, MASK)) == get_notes(padded_outputs="keep") == ()


def test_bench_reports_padding_and_explains_flops(run_cli, tmp_path):
    onnx.save(model := TOKENS.make_model(), "in.onnx")
    optimize(model, "out.onnx")
    np.savez("padded.npz", **TOKENS.make_feed(model, MASK))
    options = "--device=cpu", "--seconds=0.001", "--brief", "--json=bench.json"
    _, stdout, _ = run_cli("bench", "in.onnx", "out.onnx", "--inputs=padded.npz", *options)
    (comparison,) = json.loads((tmp_path / "bench.json").read_text())["comparisons"]
    assert comparison["padding_share"] == pytest.approx(10 / 24) and "42% padding" in stdout
    assert [note.split(".")[:2] for note in comparison["notes"]] == [
        ["out", "onnx skips padded tokens"]
    ]
    for source, share in ("out.onnx", 0), (make_mlp_case().model, None):
        (comparison,) = bench.bench([source], device="cpu", seconds=0.001, brief=True).comparisons
        assert (comparison.padding_share, comparison.notes) == (share, ())
