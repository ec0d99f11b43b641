#!/usr/bin/env python3
"""Measure how masked attention's peak memory on the CPU grows with length, beside onnxruntime's.

One float32 layer at batch 1, with 12 heads of 64. Prints a Markdown table. Needs Linux.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from suite.backends import DEFAULT, OURS, BackendConfig
from suite.layers import make_masked_attention_model
from suite.report import format_table

import onnxopt
from onnxopt.bench.footprint import measure_footprint
from onnxopt.inputs.configs import InputConfig, Padding
from onnxopt.inputs.generation import generate_feeds
from onnxopt.inputs.samples import Feed
from onnxopt.io.models import save_model

HEADS, HEAD_SIZE = 12, 64
MASKS = {"padding": False, "causal and padding": True}


def measure_peaks(causal: bool, lengths: list[int], directory: Path) -> list[dict[str, float]]:
    model = make_masked_attention_model(HEADS, HEAD_SIZE, causal)
    files = {DEFAULT: directory / "source.onnx", OURS: directory / "optimized.onnx"}
    save_model(model, files[DEFAULT])
    onnxopt.optimize(model, files[OURS], device="cpu", measure=False)
    configs = [InputConfig(1, length, 0, Padding.RIGHT) for length in lengths]

    def measure_peak(name: str, feed: Feed) -> float:
        footprint = measure_footprint(
            partial(BackendConfig(name).open, files[name], feed, "cpu", None)
        )
        assert footprint, "needs Linux"
        return footprint.peak_mib

    return [
        {name: measure_peak(name, feed) for name in files}
        for feed in generate_feeds(model, None, configs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[512, 5120])
    lengths = parser.parse_args().lengths
    if min(lengths) < 1:
        parser.error("lengths must be positive")
    rows: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as temp_directory:
        for mask, causal in MASKS.items():
            peaks = measure_peaks(causal, lengths, Path(temp_directory))
            rows |= {f"{mask}, length {n}": row for n, row in zip(lengths, peaks, strict=True)}
    print(format_table("Peak resident MiB", rows, "{:.0f}".format))


if __name__ == "__main__":
    main()
