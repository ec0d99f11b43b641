#!/usr/bin/env python3
"""Optimize exports of SmolLM2, and compare their greedy tokens with the originals'.

Each prompt runs alone and in a padded batch. The exit status is 1 if any token differs.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from export_decoders import REPOSITORY
from suite.inputs import load_tokenizer

import onnxopt

TEXTS = (
    "The night train to the coast leaves at ten and arrives shortly after sunrise. On board,",
    "def fibonacci(n):",
    "Once",
)
TOKEN_COUNT = 64


def generate_tokens(path: Path, prompts: Sequence[list[int]]) -> dict[str, list[list[int]]]:
    decoder = onnxopt.Decoder(path, threads=1)
    return {
        "alone": [decoder.generate(prompt, max_new_tokens=TOKEN_COUNT) for prompt in prompts],
        "in a batch": decoder.generate(prompts, max_new_tokens=TOKEN_COUNT),
    }


def count_equal_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=True))
    return next((index for index, (a, b) in pairs if a != b), len(first))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="from scripts/export_decoders.py")
    parser.add_argument("--optimized", type=Path, help="keep the optimized files here, and reuse")
    arguments, counts = parser.parse_args(), list[int]()
    tokenizer = load_tokenizer(REPOSITORY, max_length=128)
    prompts = [tokenizer.encode(text).ids for text in TEXTS]
    for source in arguments.models:
        with tempfile.TemporaryDirectory() as temp_directory:
            path = Path(arguments.optimized or temp_directory, f"{source.stem}.optimized.onnx")
            if not path.exists():
                onnxopt.optimize(source, path, measure=False)
            expected, actual = generate_tokens(source, prompts), generate_tokens(path, prompts)
        for mode in expected:
            counts += map(count_equal_prefix, expected[mode], actual[mode])
            print(f"{source.name}, {mode}: {counts[-len(prompts) :]} of {TOKEN_COUNT}", flush=True)
    return int(min(counts) < TOKEN_COUNT)


if __name__ == "__main__":
    sys.exit(main())
