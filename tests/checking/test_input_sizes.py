"""Generated inputs are bounded, and fit the model."""

import numpy as np
import pytest
from onnx import parser

import onnxopt
from onnxopt.inputs.cost import estimate_run_cost
from onnxopt.inputs.generation import MAX_PEAK_BYTES, generate_feeds, get_timing_feeds
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder
from tests.support.checking import check, get_checked_feeds


def make_latent_attention(**options):
    """Self-attention over all pixels, as in a diffusion U-Net."""
    b = Builder(17, sizes=[{"n": 1, "h": 8, "w": 8}], **options)
    pixels = b.op("Reshape", b.conv(b.input("n", 4, "h", "w"), 4, 32), b.ints(0, 32, -1))
    tokens = b.op("Transpose", pixels, perm=[0, 2, 1])
    return b.build_case(
        b.op("MatMul", b.op("Softmax", b.op("MatMul", tokens, pixels)), tokens)
    ).model


@pytest.mark.parametrize("constant_nodes", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_cost_estimate_counts_attention_scores(constant_nodes, is_fused):
    model = make_latent_attention(constant_nodes=constant_nodes)
    model = rewrite_model(model).model if is_fused else model
    cost = estimate_run_cost(model, {"input_1": (1, 4, 224, 224)})
    assert 1 <= cost.peak_bytes / (2 * 4 * 224**4) < 2
    assert cost.multiply_adds == pytest.approx(2 * 32 * 224**4, rel=0.01)


def test_generated_inputs_shrink_to_fit():
    model = make_latent_attention()
    (feed,) = get_timing_feeds(model, None, None)
    assert feed["input_1"].shape == (1, 4, 56, 56)
    shapes = [feed["input_1"].shape for feed in get_checked_feeds(model)]
    assert len(shapes) == 4 and shapes[0] == (1, 4, 56, 56)
    assert all(
        estimate_run_cost(model, {"input_1": s}).peak_bytes <= MAX_PEAK_BYTES for s in shapes
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 4, 4000, 4000), "GiB of memory"),
        ((10**9, 4, 10**9, 10**9), "GiB of memory"),
        ((1, 4, 10**30, 8), "cannot be"),
        ((1, 4, -8, 8), "cannot be"),
        ((1, 4, 8.5, 8), "cannot be"),
    ],
)
def test_check_rejects_absurd_shape(shape, message):
    model = make_latent_attention()
    with pytest.raises(onnxopt.OnnxoptError, match=message):
        check(model, model, shapes={"input_1": shape})


def test_long_input_falls_back_to_fit_position_table():
    b = Builder(17, sizes=[{"n": 1, "length": 7}])
    x = b.input("n", "length", 8)
    positions = b.op("Slice", b.param(77, 8), b.ints(0), b.op("Shape", x, start=1, end=2))
    feeds = get_checked_feeds(b.build_case(b.op("Add", x, positions)).model)
    assert [feed[x].shape[1] for feed in feeds] == [7, 10, 11, 66]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis = 2>(past_key, key)",
        """y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            packed, , , past_key, past_key, lengths, lengths)""",
    ],
)
def test_cache_head_size_follows_from_appended_keys(nodes):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[n, 2, past, head_size] past_key, float[n, 2, length, 24] key,
           float[n, length, 192] packed, int32[n] lengths) => (float[] y) {{ {nodes} }}""")
    assert [feed["past_key"].shape[2:] for feed in generate_feeds(model)[:2]] == [(0, 24), (5, 24)]


def test_token_ids_span_reshaped_table():
    b = Builder(17)
    ids = b.input_with_values([1, 50], np.zeros((1, 50), np.int64))
    table = b.op("Reshape", b.param(300, 2, 4), b.ints(300, 8))
    assert 250 < generate_feeds(b.build_case(b.op("Gather", table, ids)).model)[0][ids].max() < 300
