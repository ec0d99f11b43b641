import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxopt import OnnxoptError
from onnxopt.decoding.sampling import Sampler, select_greedily

PROBABILITIES = np.array([0.15, 0.4, 0.05, 0.3, 0.1])
TOKEN_IDS = [0, 255, 256, 300, 599]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@given(st.lists(st.floats(-6e4, 6e4), min_size=1, max_size=40), st.booleans())
def test_greedy_selection_finds_a_16_bit_maximum(dtype, values, is_negative):
    logits = np.array([-np.abs(values) if is_negative else values]).astype(dtype)
    assert logits[0, select_greedily(logits)[0]] == logits.astype(np.float32).max()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (None, None, None, [0, 1, 0, 0, 0]),
        (1, None, None, PROBABILITIES),
        (0.5, None, None, PROBABILITIES**2),
        (1e-320, None, None, [0, 1, 0, 0, 0]),
        (0, 3, None, [0, 1, 0, 0, 0]),
        (None, 2, None, [0, 4, 0, 3, 0]),
        (None, 9, 1, PROBABILITIES),
        (None, None, 0.75, [1.5, 4, 0, 3, 0]),
        (None, None, 1e-9, [0, 1, 0, 0, 0]),
        (None, 3, 0.75, [0, 4, 0, 3, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(temperature, top_k, top_p, weights):
    count = 2000
    logits = np.full((count, 600), -np.inf, np.float32)
    logits[:, TOKEN_IDS] = np.log(PROBABILITIES) - 70
    tokens = Sampler(count, temperature, top_k, top_p, 0).select_tokens(logits)
    frequencies, expected = (
        np.bincount(tokens, minlength=600)[TOKEN_IDS] / count,
        weights / np.sum(weights),
    )
    assert set(tokens) <= set(TOKEN_IDS)
    assert (frequencies > 0).tolist() == (expected > 0).tolist()
    assert frequencies == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nan_logits_are_an_error(dtype):
    with pytest.raises(OnnxoptError, match="logits are not finite"):
        Sampler(1, None, None, None, None).select_tokens(np.full((1, 4), np.nan, dtype))
