"""Run one session from several threads, with changing shapes. Every output must equal that of a
run alone, bit for bit; otherwise the exit status is 1.

The run alone is its shape's first, which launches each kernel directly. The concurrent runs replay
the regions' CUDA graphs, and update them as their inputs and outputs move.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from suite.backends import OURS, BackendConfig
from suite.cases import ModelCase, Shape
from suite.inputs import generate_feed

import onnxopt
from measurements.optimized_cases import add_case_arguments, prepare_cases
from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops import emulator
from onnxopt.inputs.samples import Feed
from onnxopt.io.models import load_model

_THREAD_COUNT = 8


def vary_shape(case: ModelCase) -> list[Shape]:
    """Sizes that select different kernels."""
    if not case.shape:
        return [()]
    if emulator.is_active():
        return [case.shape, (2, *case.shape[1:])]
    if case.tokenizer:
        return [(1, 128), (3, 37), (8, 128), (2, 300), (5, 1)]
    return [(batch, *case.shape[1:]) for batch in (1, 3, 8)]


def count_mismatches(model: Path, feeds: Sequence[Feed], run_count: int) -> int:
    session = onnxopt.session(model, device="cuda")
    expected = [session.run(None, feed)[0].tobytes() for feed in feeds]

    def is_mismatch(run_index: int) -> bool:
        index = run_index % len(feeds)
        return bool(session.run(None, feeds[index])[0].tobytes() != expected[index])

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return sum(pool.map(is_mismatch, range(run_count)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    arguments, results = parser.parse_args(), {}
    run_count = _THREAD_COUNT if emulator.is_active() else 400
    for case, prepared in prepare_cases(arguments):
        model = prepared.get_model_path(BackendConfig(OURS))
        graph = load_model(model, external_data=False)
        feeds = [generate_feed(replace(case, shape=shape), graph) for shape in vary_shape(case)]
        mismatch_count = count_mismatches(model, feeds, run_count)
        results[case.network] = {"run_count": run_count, "mismatch_count": mismatch_count}
        write_json(results, arguments.json)
        print(f"{case.network}: {mismatch_count} of {run_count} concurrent runs differ")
    return int(any(result["mismatch_count"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
