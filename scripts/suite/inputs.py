"""Realistic inputs: some for the precision search, and others, which it never sees, to time.

The text is Python's language reference, as the standard library holds it. The photographs come with
scikit-image, whose `skimage.data` credits each one.
"""

import re
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.inputs.configs import TYPICAL_REQUEST
from onnxopt.inputs.generation import generate_feeds
from onnxopt.inputs.samples import Feed, read_feeds
from onnxopt.inputs.signature import list_model_inputs
from suite.cases import Case, ModelCase

SEARCH_FEEDS = 4
SEARCH_LENGTH = 64
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def generate_feed(case: Case, model: onnx.ModelProto) -> Feed:
    shape = case.shape if isinstance(case, ModelCase) else ()
    shapes = {spec.name: shape for spec in list_model_inputs(model) if shape}
    return generate_feeds(model, shapes, [TYPICAL_REQUEST])[0]


def make_timed_feed(case: ModelCase, model: onnx.ModelProto) -> Feed:
    return _make_feed(case, model, case.shape, seed=0)


def make_search_feeds(case: ModelCase, model: onnx.ModelProto) -> list[Feed]:
    """The same for every case of a network, since they share its optimized models."""
    shape = (1, SEARCH_LENGTH) if case.tokenizer else (1, *case.shape[1:])
    return [_make_feed(case, model, shape, seed) for seed in range(1, 1 + SEARCH_FEEDS)]


def _make_feed(case: ModelCase, model: onnx.ModelProto, shape: Sequence[int], seed: int) -> Feed:
    """Seed 0 draws from material that no other seed does."""
    names, rng = [spec.name for spec in list_model_inputs(model)], np.random.default_rng(seed)
    if case.tokenizer:
        ids = _make_tokens(case.tokenizer, shape, seed)
        arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        feed = {name: arrays[name] for name in names}
    elif len(case.shape) == 4:
        feed = {names[0]: _make_photo_batch(case.network, shape, seed, rng)}
    elif len(case.shape) == 3:
        feed = {names[0]: _make_spectrogram(shape, rng)}
    else:
        feed = {
            name: rng.standard_normal(x.shape) for name, x in generate_feed(case, model).items()
        }
    return read_feeds(model, feed)[0]


def load_tokenizer(repository: str, max_length: int) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    return tokenizer


def list_paragraphs() -> dict[str, str]:
    """Each distinct paragraph, with the name of a topic that has it."""
    return {
        " ".join(p.split()): name for name in sorted(topics) for p in topics[name].split("\n\n")
    }


def _make_tokens(repository: str, shape: Sequence[int], seed: int) -> NDArray[Any]:
    batch, length = shape
    tokenizer = load_tokenizer(repository, length)
    prose = [p for p in list_paragraphs() if re.fullmatch(r"[A-Z][^|=]{300,}\.", p)]
    selected = prose[seed :: 1 + SEARCH_FEEDS]
    rows = [tokenizer.encode(" ".join(selected[4 * row : 4 * row + 4])).ids for row in range(batch)]
    return np.array(rows).reshape(shape)


def _make_photo_batch(
    network: str, shape: Sequence[int], seed: int, rng: np.random.Generator
) -> NDArray[Any]:
    from skimage import data, transform

    searched = data.astronaut, data.coffee, data.rocket, data.immunohistochemistry
    photos = [searched[seed - 1]()] if seed else [data.chelsea(), data.stereo_motorcycle()[0]]
    crops = []
    for index in range(shape[0]):
        photo = photos[index % len(photos)]
        side = int(min(photo.shape[:2]) * rng.uniform(0.7, 1))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        crops.append(transform.resize(photo[top : top + side, left : left + side], shape[2:]))
    mean, std = (0.5, 0.5) if network == "vit" else (IMAGENET_MEAN, IMAGENET_STD)
    return np.ascontiguousarray(((np.array(crops) - mean) / std).transpose(0, 3, 1, 2))


def _make_spectrogram(shape: Sequence[int], rng: np.random.Generator) -> NDArray[Any]:
    """Synthetic: syllables with harmonics and pauses, in the range of Whisper's log-mel values."""
    _, bands, frames = shape
    band = np.arange(bands)[:, None]

    def make_drift(period: int) -> NDArray[Any]:
        knots = rng.standard_normal(frames // period + 2)
        return np.interp(np.arange(frames) / period, np.arange(len(knots)), knots)

    harmonics = (
        0.2 * np.cos(2 * np.pi * band / (5 + make_drift(30).clip(-2, 2))) * np.exp(-band / 30)
    )
    formants = sum(
        0.3 * np.exp(-(((band - center - 5 * make_drift(12)) / 5) ** 2)) for center in (12, 35, 55)
    )
    level = 0.4 * np.tanh(make_drift(10) + 0.5) - 0.6 * band / bands
    return np.asarray(level + harmonics + formants + rng.normal(0, 0.1, shape)).clip(-0.7)
