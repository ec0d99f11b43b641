"""Window attention: its masks, shifts and partitions."""

import numpy as np
import pytest

from onnxopt.custom_ops.schema import Attention
from tests.support.builder import Builder
from tests.support.edge_cases import INT64_MAX
from tests.support.running import (
    join_reasons,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)

SIDE, WINDOW, HEADS, WIDTH = 12, 6, 2, 16
GRID, TOKENS = SIDE // WINDOW, WINDOW**2
WINDOWS = GRID**2
COPYING_OPS = {"Slice", "Transpose", "Pad", "ScatterND"}


def make_builder(batch_sizes=(3, 1), dtype=np.float32):
    return Builder(17, dtype, sizes=[{"B": size} for size in batch_sizes])


def add_reshape(b, x, *shape):
    return b.op("Reshape", x, b.ints(*shape))


def add_slice(b, x, axis, start, end=INT64_MAX, step=1):
    return b.op("Slice", x, *map(b.ints, (start, end, axis, step)))


def add_roll(b, x, shift, axes=(1, 2)):
    for axis in axes:
        parts = add_slice(b, x, axis, shift), add_slice(b, x, axis, 0, shift)
        x = b.op("Concat", *parts, axis=axis)
    return x


def add_partition(b, image, width=WIDTH):
    tiles = add_reshape(b, image, -1, GRID, WINDOW, GRID, WINDOW, width)
    return add_reshape(b, b.op("Transpose", tiles, perm=[0, 1, 3, 2, 4, 5]), -1, TOKENS, width)


def add_window_merge(b, windows):
    tiles = add_reshape(b, windows, -1, GRID, GRID, WINDOW, WINDOW, WIDTH)
    return add_reshape(b, b.op("Transpose", tiles, perm=[0, 1, 3, 2, 4, 5]), -1, SIDE, SIDE, WIDTH)


def add_torch_pad(b, image, multiple=WINDOW):
    """Pads height and width to a multiple, with the size arithmetic of a TorchScript export."""
    sizes, divisor = b.op("Gather", b.op("Shape", image), b.ints(2, 1)), b.ints(multiple)
    missing = b.op("Mod", b.op("Sub", divisor, b.op("Mod", sizes, divisor)), divisor)
    pads = b.op(
        "Gather", b.op("Concat", missing, b.ints(0), axis=0), b.ints(2, 2, 2, 0, 2, 1, 2, 2)
    )
    pairs = add_slice(b, add_reshape(b, pads, -1, 2), 0, -1, -INT64_MAX, -1)
    return b.op("Pad", image, add_reshape(b, b.op("Transpose", pairs, perm=[1, 0]), -1))


def add_shift_mask(b, updates=None):
    indices = b.const([[0, row] for row in range(SIDE - 2, SIDE)], np.int64)
    updates = updates or b.const(np.ones((2, SIDE, 1)))
    regions = b.op("ScatterND", b.const(np.zeros((1, SIDE, SIDE, 1))), indices, updates)
    columns = add_partition(b, regions, 1)
    is_same = b.op("Equal", columns, b.op("Transpose", columns, perm=[0, 2, 1]))
    return b.op("Unsqueeze", b.op("Where", is_same, 0.0, -3.0), b.ints(0, 2))


def add_window_attention(b, windows, mask, grouped=(-1, WINDOWS, HEADS, TOKENS, TOKENS)):
    q, k, v = (
        b.heads(b.linear(windows, WIDTH, WIDTH), HEADS, WIDTH // HEADS, keys=index == 1)
        for index in range(3)
    )
    scores = b.op("Div", b.op("MatMul", q, k), 3.0)
    scores = b.op("Add", scores, b.param(1, HEADS, TOKENS, TOKENS))
    masked = b.op("Add", add_reshape(b, scores, *grouped), mask)
    weights = b.op("Softmax", add_reshape(b, masked, -1, HEADS, TOKENS, TOKENS))
    return b.merge_heads(b.op("MatMul", weights, v), WIDTH)


def list_attention_masks(result):
    return [spec.mask for spec in list_specs(result.model) if isinstance(spec, Attention)]


@pytest.mark.parametrize(
    ("batch", "dtype"), [("B", np.float32), ("B", np.float16), (1, np.float32), (2, np.float32)]
)
def test_shifted_window_blocks_fuse_with_one_copy_per_move(batch, dtype):
    b = make_builder(dtype=dtype)
    x = b.input(batch, SIDE * SIDE, WIDTH)
    for _ in range(2):
        batch_size = b.op("Gather", b.op("Shape", x), b.ints(0))
        image = b.op("Reshape", x, b.op("Concat", batch_size, b.ints(SIDE, SIDE, WIDTH), axis=0))
        windows = add_partition(b, add_roll(b, add_torch_pad(b, image), 2))
        image = add_window_merge(b, add_window_attention(b, windows, add_shift_mask(b)))
        y = b.op("Add", x, add_reshape(b, add_roll(b, image, -2), -1, SIDE * SIDE, WIDTH))
        x = b.op("LayerNormalization", y, *b.norm_params(WIDTH))
    result = rewrite_and_verify(b.build_case(x))
    standard_ops = list_standard_ops(result)
    assert list_attention_masks(result) == ["full"] * 2
    assert not {*COPYING_OPS, "Where", "Add"} & set(standard_ops)
    assert standard_ops.count("Tile") == (batch != 1)
    assert list_fused_ops(result).count("GatherRows") == 4
    assert "Reshape" not in standard_ops


@pytest.mark.parametrize("is_batch_first", [True, False])
def test_expanded_window_mask_folds_and_stays_apart_from_the_bias(is_batch_first):
    b = make_builder()
    image = b.input("B", SIDE, SIDE, WIDTH)
    differences = b.const(np.random.default_rng(0).integers(0, 2, (WINDOWS, TOKENS, TOKENS)))
    mask = b.op("Where", b.op("Equal", differences, 0.0), differences, -3.0)
    sizes = [b.op("Shape", image, end=1), b.ints(1)][:: 1 if is_batch_first else -1]
    mask = b.op("Unsqueeze", mask, b.ints(0 if is_batch_first else 1, 2))
    mask = b.op("Expand", mask, b.op("Concat", *sizes, b.ints(1, 1, 1), axis=0))
    bias = b.op(
        "Add", b.param(1, HEADS, TOKENS, TOKENS), add_reshape(b, mask, -1, 1, TOKENS, TOKENS)
    )
    windows = add_partition(b, image)
    q, k, v = (b.heads(b.linear(windows, WIDTH, WIDTH), HEADS, 8, keys=i == 1) for i in range(3))
    weights = b.op("Softmax", b.op("Add", b.op("MatMul", q, k), bias))
    result = rewrite_and_verify(b.build_case(b.merge_heads(b.op("MatMul", weights, v), WIDTH)))
    assert list_attention_masks(result) == ["full" if is_batch_first else "none"]
    assert "Where" not in list_standard_ops(result)
    assert ("Add" in list_standard_ops(result)) != is_batch_first


def test_window_mask_with_many_values_becomes_a_bias():
    b = make_builder()
    windows = add_partition(b, b.input("B", SIDE, SIDE, WIDTH))
    y = add_window_attention(b, windows, b.param(WINDOWS, 1, TOKENS, TOKENS))
    assert list_attention_masks(rewrite_and_verify(b.build_case(y))) == ["none"]


@pytest.mark.parametrize(
    ("make_mask", "grouped", "reason"),
    [
        (lambda b: b.param(2, 1, 1, 1, TOKENS), (2, WINDOWS, HEADS), "one mask per window"),
        (lambda b: b.param(HEADS, 1, 1, TOKENS), (2, HEADS, WINDOWS), "does more than split"),
        (lambda b: b.input(WINDOWS, 1, 1, TOKENS), (2, WINDOWS, HEADS), "not a constant"),
        (lambda b: add_shift_mask(b, b.input(2, SIDE, 1)), (2, WINDOWS, HEADS), "not a constant"),
    ],
)
def test_window_mask_rejects_lookalike(make_mask, grouped, reason):
    b = Builder(17)
    windows = b.input(2 * WINDOWS, TOKENS, WIDTH)
    y = add_window_attention(b, windows, make_mask(b), (*grouped, TOKENS, TOKENS))
    result = rewrite_and_verify(b.build_case(y))
    assert "Attention" not in list_fused_ops(result)
    assert reason in join_reasons(result)


def test_fold_masks_keeps_a_large_result():
    b = Builder(17)
    row = b.op("ScatterND", b.param(2048), b.const([[3]], np.int64), b.param(1))
    mask = b.op("Sub", row, b.op("Unsqueeze", row, b.ints(1)))
    y = b.op("MatMul", b.input(1, 2048), mask)
    result = rewrite_and_verify(b.build_case(y, b.linear(b.input(2, 9), 9, 4)))
    assert "Sub" in list_standard_ops(result)
    assert "ScatterND" not in list_standard_ops(result)


def test_pad_that_adds_rows_is_kept():
    b = make_builder()
    padded = add_torch_pad(b, b.input("B", 7, 9, WIDTH), multiple=5)
    result = rewrite_and_verify(b.build_case(b.linear(padded, WIDTH, 4)))
    assert list_standard_ops(result) == ["Pad"]


@pytest.mark.parametrize(("start", "end"), [(-1, -INT64_MAX), (-1, 0), (1, -INT64_MAX)])
def test_reverse_slice_of_sizes_keeps_its_values(start, end):
    b = Builder(17)
    x = b.input(2, 3, 9)
    sizes = b.op("Neg", add_slice(b, b.op("Shape", x), 0, start, end, -1))
    assert list_standard_ops(rewrite_and_verify(b.build_case(sizes, b.linear(x, 9, 4)))) == ["Neg"]


def list_rearranging_ops(b, rearranged):
    """The Linear makes the pipeline return the rewritten graph."""
    case = b.build_case(b.op("Neg", rearranged), b.linear(b.input(2, 9), 9, 4))
    nodes = rewrite_and_verify(case).model.graph.node
    return [node.op_type for node in nodes if node.op_type not in ("Reshape", "Neg", "Linear")]


@pytest.mark.parametrize("seed", range(8))
def test_random_row_rearrangement_becomes_one_gather(seed):
    rng, b = np.random.default_rng(seed), make_builder((3, 1, 0))
    x = b.input("B", SIDE, SIDE, WIDTH)
    moves = [
        lambda x: add_roll(b, x, int(rng.integers(1, SIDE)) * int(rng.choice([1, -1])), [-2]),
        lambda x: b.op("Transpose", x, perm=[0, 2, 1, 3]),
        lambda x: add_reshape(b, add_partition(b, x), -1, SIDE, SIDE, WIDTH),
    ]
    for index in rng.permutation(len(moves)):
        x = moves[index](x)
    if seed % 2:  # patch merging
        corners = (
            add_slice(b, add_slice(b, x, 1, row, step=2), 2, column, step=2)
            for row, column in np.ndindex(2, 2)
        )
        x = b.op("Concat", *corners, axis=-1)
    assert list_rearranging_ops(b, x) == ["GatherRows"]


def test_single_copy_between_fused_nodes_becomes_gather_rows():
    b = make_builder((3, 1, 0))
    image = b.op("LayerNormalization", b.input("B", SIDE, SIDE, WIDTH), *b.norm_params(WIDTH))
    result = rewrite_and_verify(b.build_case(b.linear(add_partition(b, image), WIDTH, 4)))
    assert [node.op_type for node in result.model.graph.node] == ["Norm", "GatherRows", "Linear"]


@pytest.mark.parametrize(("order", "is_fused"), [([0, 2, 1], True), ([2, 0, 1], False)])
def test_global_average_of_transposed_tokens_becomes_token_pool(order, is_fused):
    b = Builder(17)
    tokens = b.linear(b.input(WIDTH, 5, WIDTH), WIDTH, WIDTH)
    pooled = b.op("GlobalAveragePool", b.op("Transpose", tokens, perm=order))
    result = rewrite_and_verify(b.build_case(b.op("Flatten", pooled)))
    assert ("TokenPool" in list_fused_ops(result)) == is_fused


def test_rearrangement_that_moves_no_row_is_removed():
    b = make_builder()
    y = add_window_merge(b, add_partition(b, b.input("B", SIDE, SIDE, WIDTH)))
    assert list_rearranging_ops(b, y) == []


def add_shared_roll(b, x):
    tail = add_slice(b, x, 1, 2)
    rolled = b.op("Concat", tail, add_slice(b, x, 1, 0, 2), axis=1)
    return b.op("Add", rolled, b.mean(tail, 1))


GATHER_LOOKALIKES = {
    "single copy between standard nodes": add_partition,
    "roll of the batch": lambda b, x: add_roll(b, x, 1, [0]),
    "roll of the features": lambda b, x: add_roll(b, x, 1, [3]),
    "varying height": lambda b, x: add_roll(b, b.input(2, "B", SIDE, WIDTH), 1, [2]),
    "short rows": lambda b, x: add_roll(b, b.input("B", SIDE, SIDE, 3), 1),
    "reverse slices": lambda b, x: add_slice(b, add_slice(b, x, 1, -1, 0, -1), 2, -1, 0, -1),
    "two sources": lambda b, x: b.op(
        "Concat", add_slice(b, x, 1, 2), add_slice(b, b.op("Abs", x), 1, 0, 2), axis=1
    ),
    "stacked along the batch": lambda b, x: b.op(
        "Concat", add_slice(b, x, 1, 6), add_slice(b, x, 1, 0, 6), axis=0
    ),
    "shared intermediate value": add_shared_roll,
}


@pytest.mark.parametrize("name", GATHER_LOOKALIKES)
def test_gather_rows_rejects_lookalike(name):
    b = make_builder()
    y = GATHER_LOOKALIKES[name](b, b.input("B", SIDE, SIDE, WIDTH))
    assert "GatherRows" not in list_rearranging_ops(b, y)
