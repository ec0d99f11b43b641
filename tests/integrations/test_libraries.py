"""Optimum and sentence-transformers on optimized directories. One process serves every test."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from environments import OPTIMUM_REQUIREMENTS, create_environment

from tests.support.running import assert_close


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries")
    command = [
        create_environment(OPTIMUM_REQUIREMENTS),
        Path(__file__).with_name("jobs.py"),
        directory,
    ]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads((directory / "results.json").read_text())


def get_outputs(result):
    """Also asserts that only the optimized sessions ran the op library's kernels."""
    assert all("Region" in op_types for op_types in result["optimized"]["op_types"])
    assert not any("Region" in op_types for op_types in result["original"]["op_types"])
    return result["original"]["outputs"], result["optimized"]["outputs"]


@pytest.mark.parametrize("job", ["run_causal_lm", "run_speech_seq2seq"])
def test_optimum_and_generate_give_the_original_tokens(results, job):
    original, optimized = get_outputs(results[job])
    expected = original["onnxopt"]
    assert len(original) > 1 and expected[0] != expected[1] and len(set(expected[0])) > 2
    assert original == optimized == dict.fromkeys(original, expected)


def test_sentence_transformer_gives_the_original_embeddings(results):
    original, optimized = get_outputs(results["run_sentence_transformer"])
    assert np.shape(original) == (2, 64)
    assert_close(np.float32(optimized), np.float32(original))
