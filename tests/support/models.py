"""Small models that several test modules use."""

import gzip
from pathlib import Path

import numpy as np
import onnx

import onnxopt
from onnxopt.inputs.configs import InputConfig, Padding
from onnxopt.inputs.generation import generate_feeds
from tests.support.builder import Builder
from tests.support.rotary import Rope
from tests.support.running import assert_close, open_session


def make_all_ops_model(dtype):
    b = Builder(22, dtype)
    x = b.op("MaxPool", b.conv(b.input(2, 32, 6, 6), 32, 32), kernel_shape=[2, 2], strides=[2, 2])
    x = b.op("Resize", x, "", b.const([1, 1, 2, 2], np.float32), mode="linear")
    x = b.op("Concat", *b.multi_output_op("Split", 2, x, b.ints(8, 24), axis=1)[::-1], axis=1)
    x = b.op("GroupNormalization", x, *b.norm_params(32), num_groups=4)
    image = b.op("ConvTranspose", x, b.weight(32, 32, 3, 3), strides=[2, 2])
    tokens = b.op("LayerNormalization", b.input(2, 5, 32), *b.norm_params(32))
    q, k, v = (b.heads(b.linear(tokens, 32, 32), 2, 16, keys=i == 1) for i in range(3))
    q = Rope().add_rotation(b, q, b.param(5, 16, std=0.7), b.param(5, 16, std=0.7))
    weights = b.op("Softmax", b.op("Mul", b.op("MatMul", q, k), 0.25))
    context = b.merge_heads(b.op("MatMul", weights, v), 32)
    matmul = b.op("Tanh", b.op("MatMul", context, b.input(2, 32, 32, std=0.2)))
    states = b.op("LSTM", matmul, *b.lstm_params(32, 64), hidden_size=64)
    prefixed = b.op("Concat", b.op("Expand", b.param(1, 1, 32), b.ints(2, 1, 1)), tokens, axis=1)
    pooled = b.op("Unsqueeze", b.mean(prefixed, 1, keepdims=0), b.ints(1))
    mask = b.input_with_values([2, 5], np.tri(2, 5, 2, np.bool_))
    masked = b.op("Where", b.op("Unsqueeze", mask, b.ints(2)), tokens, 0.0)
    table, ids = b.weight(40, 32), b.input_with_values([2, 5], np.arange(10).reshape(2, 5))
    logits = b.op("MatMul", b.op("Gather", table, ids), b.op("Transpose", table))
    zero = b.op("Mul", b.op("ReduceMin", ids, keepdims=0), b.const(0, np.int64))
    logits = b.op("Reshape", logits, b.op("Add", b.ints(10, 40), zero))
    outputs = image, b.op("Squeeze", states, b.ints(1)), pooled, masked, logits
    outputs += (b.op("Slice", tokens, *map(b.ints, (0, 5, 1, 2))),)
    return b.build_case(*outputs, *add_cached_attention(b, tokens, ids)).model


def add_cached_attention(b, tokens, positions):
    cos, sin = (
        b.op("Unsqueeze", b.op("Gather", b.param(10, 16, std=0.7), positions), b.ints(1))
        for _ in range(2)
    )
    q, k, v = (b.heads(b.linear(tokens, 32, 32), 2, 16) for _ in range(3))
    q, k = (Rope().add_rotation(b, x, cos, sin) for x in (q, k))
    k, v = (b.op("Concat", b.input(2, 2, 3, 16), x, axis=2) for x in (k, v))
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2]))
    return b.merge_heads(b.op("MatMul", b.op("Softmax", b.op("Mul", scores, 0.25)), v), 32), k, v


def make_two_branch_case(dtype=np.float32, width=32, **options):
    """As merged decoders are exported: both branches read the main graph's weights."""
    b = Builder(17, dtype, sizes=[{"rows": 3}, {"rows": 5}], **options)
    x, flag = b.input("rows", width), b.input_with_values([], np.array(True), np.array(False))
    weight, bias, gains = b.weight(width, width), b.param(width), b.norm_params(width)

    def add_branch(activation):
        y = b.op(activation, b.op("Add", b.op("MatMul", x, weight), bias))
        return [b.value_info(b.op("LayerNormalization", y, *gains), ["rows", width])]

    then_branch, else_branch = (
        b.subgraph(lambda: add_branch("Relu")),
        b.subgraph(lambda: add_branch("Tanh")),
    )
    return b.build_case(b.op("If", flag, then_branch=then_branch, else_branch=else_branch))


ROOT = Path(__file__).parents[2]
ROTARY_MODELS = ("llama_dynamo", "llama_ts", "nomic_bert_dynamo_half", "qwen3_dynamo_half")


def load_two_layer_model(name):
    """A graph from scripts/export_test_graphs.py, with random weights."""
    data = gzip.decompress((ROOT / "tests/data" / f"{name}.graph.gz").read_bytes())
    model, rng = onnx.load_from_string(data), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.raw_data and all(tensor.dims):
            is_norm_scale = len(tensor.dims) == 1 and tensor.name.endswith("weight")
            values = is_norm_scale + 0.04 * rng.standard_normal(tensor.dims, np.float32)
            if name.endswith("half"):  # its float32 weights were upcast by the exporter
                values = values.astype(np.float16)
            tensor.raw_data = values.astype(
                onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            ).tobytes()
    return model


def make_token_feed(mask):
    tokens = np.random.default_rng(0).integers(0, 1000, mask.shape)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}


def make_padded_feed(model):
    """One batch with a full, a right-padded, a left-padded, a gapped and an empty mask."""
    (feed,) = generate_feeds(model, configs=[InputConfig(5, 6, 224, Padding.NONE)])
    if "attention_mask" in feed:
        rows = ["111111", "111100", "001111", "101101", "000000"]
        feed["attention_mask"] = np.array([list(map(int, row)) for row in rows])
    return feed


BATCH_SIZES = [{"n": 6}, {"n": 5}]


def make_encoder_case():
    b = Builder(17, sizes=BATCH_SIZES)
    tokens = [np.random.default_rng(n).integers(0, 300, (n, 48)) for n in (6, 5)]
    x = b.op("Gather", b.param(300, 64), b.input_with_values(["n", 48], *tokens))
    x = b.op("LayerNormalization", x, *b.norm_params(64))
    q, k, v = (b.heads(b.linear(x, 64, 64), 2, 32, keys=i == 1) for i in range(3))
    weights = b.op("Softmax", b.op("Mul", b.op("MatMul", q, k), 32**-0.5), axis=-1)
    context = b.linear(b.merge_heads(b.op("MatMul", weights, v), 64), 64, 64)
    x = b.op("LayerNormalization", b.op("Add", context, x), *b.norm_params(64))
    gate = b.linear(x, 64, 128)
    gated = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), b.linear(x, 64, 128))
    return b.build_case(b.op("Add", b.linear(gated, 128, 64), x))


def make_mlp_case(**options):
    b = Builder(17, sizes=[{"rows": 3}], **options)
    return b.build_case(b.linear(b.gelu_erf(b.linear(b.input("rows", 64), 64, 96)), 96, 64))


def assert_matches_mlp(path):
    case = make_mlp_case()
    actual = onnxopt.session(path, device="cpu", threads=1).run(None, case.feeds[0])
    assert_close(actual[0], open_session(case.model).run(None, case.feeds[0])[0])
