"""Random graphs around each pattern give the unfused graph's outputs.

Set ONNXOPT_MUTANTS to try more graphs for each pattern.
"""

import os
from functools import partial

import numpy as np
import pytest

from onnxopt.checking.comparison import FLOAT32_TOLERANCE, TOLERANCES
from tests.support.attention_graphs import AttentionBuilder
from tests.support.builder import Builder
from tests.support.cases import CASES
from tests.support.lstm_graphs import add_torch_lstm, add_unrolled_lstm
from tests.support.mutation import mutate_case
from tests.support.networks import REGION_BLOCKS, add_bottleneck, add_stem
from tests.support.running import rewrite_and_verify

SEEDS = range(int(os.environ.get("ONNXOPT_MUTANTS", 3)))


def make_region_case(add_block):
    b = Builder(17, sizes=[{"n": 2}])
    x = b.input("n", 32, 32, 32)  # equal sizes let a wrong axis through
    return b.build_case(b.conv(add_block(b, b.conv(x, 32, 32)), 32, 32))


def make_resnet_case():
    b = Builder(17, sizes=[{"h": 20, "w": 20}, {"h": 9, "w": 14}])
    x = add_bottleneck(b, add_stem(b, b.input(2, 3, "h", "w"), 32), 32, 64, stride=2)
    return b.build_case(b.linear(b.op("Flatten", b.op("GlobalAveragePool", x)), 64, 10))


def make_lstm_stack_case(exporter, direction):
    b = Builder(18, sizes=[{"T": 4, "B": 4}, {"T": 4, "B": 4}])
    direction_count = 1 + (direction == "bidirectional")
    x, states = b.input("T", "B", 8), [b.input(2 * direction_count, "B", 8) for _ in "hc"]
    lengths = b.input_with_values(["B"], *np.array([[4, 4, 4, 4], [2, 4, 1, 3]], np.int32))
    return b.build_case(*add_torch_lstm(b, x, 8, 8, 2, exporter, direction, lengths, states))


def make_unrolled_lstm_case(style):
    b = Builder(13, sizes=[{"B": 3}, {"B": 1}])
    return b.build_case(add_unrolled_lstm(b, b.input(3, "B", 16), 16, 16, 2, 3, style))


def make_masked_attention_case():
    b = AttentionBuilder()
    return b.finish(b.masked_scores(b.op("And", b.causal_mask(), b.padding_mask())))


def make_gate_and_horizontal_case():
    b = Builder(20)
    x = b.input(4, 4, 256)
    gated = b.op("Mul", b.op("Gelu", b.linear(x, 256, 16)), b.linear(x, 256, 16))
    low, high = b.multi_output_op("Split", 2, b.linear(gated, 16, 32), axis=-1, num_outputs=2)
    return b.build_case(
        b.op("Mul", low, b.op("Sigmoid", high)), *(b.linear(x, 256, 16) for _ in "ab")
    )


PATTERNS = {
    **CASES,
    **{
        name: partial(make_region_case, add_block) for name, (add_block, _) in REGION_BLOCKS.items()
    },
    **{
        f"unrolled {style}": partial(make_unrolled_lstm_case, style)
        for style in ("torch", "gates", "keras")
    },
    "residual network": make_resnet_case,
    "lstm stack": partial(make_lstm_stack_case, "ts", "forward"),
    "bidirectional lstm stack": partial(make_lstm_stack_case, "dynamo", "bidirectional"),
    "masked attention": make_masked_attention_case,
    "gate and siblings": make_gate_and_horizontal_case,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PATTERNS)
def test_rewrite_keeps_outputs_of_mutant(name, seed):
    case, changes = mutate_case(PATTERNS[name](), f"{name} {seed}", 1 + seed % 4)
    print(changes)
    tolerance = TOLERANCES["float16"] if "float16" in name else FLOAT32_TOLERANCE
    rewrite_and_verify(case, tolerance=tolerance)
