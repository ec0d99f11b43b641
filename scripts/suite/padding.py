"""Padded batches of real passages, and the other ways to batch the same sequences."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.inputs.samples import Feed, read_feeds
from onnxopt.runtime.model_run import ModelRun
from suite.cases import PaddedCase
from suite.inputs import SEARCH_FEEDS, generate_feed, list_paragraphs, load_tokenizer

MASK = "attention_mask"
TIMED_BATCH_COUNT = 4
SEARCH_BATCH_SIZE = 8
# The token counts of the first timed batch, without and with its queries.
_LENGTHS = {
    False: "23 122 52 42 166 35 17 47 29 50 29 79 45 71 44 29 16 46 36 91 24 46 63 78 54 51 67 91 "
    "45 14 109 65",
    True: "35 132 62 54 176 46 27 57 39 62 39 91 60 81 56 42 28 58 48 103 36 58 75 88 64 61 79 101 "
    "57 24 119 75",
}


class Batching(StrEnum):
    PADDED = ""  # in their given order, padded to each batch's longest
    UNPADDED = "unpadded"  # one sequence at a time
    SORTED = "sorted"  # by length, across all timed batches


def make_passage_feeds(case: PaddedCase, model: onnx.ModelProto) -> tuple[list[Feed], list[Feed]]:
    """The batches to time, and smaller ones of other passages for the precision search."""
    assert case.tokenizer
    batch_size, max_length = case.shape
    tokenizer = load_tokenizer(case.tokenizer, max_length)
    passages = [(p, t) for p, t in list_paragraphs().items() if re.fullmatch(r"[A-Z][^|=]+\.", p)]
    timed_count = TIMED_BATCH_COUNT * batch_size
    order = np.random.default_rng(0).permutation(len(passages))
    sequences = []
    for index in order[: timed_count + SEARCH_FEEDS * SEARCH_BATCH_SIZE]:
        passage, topic = passages[index]
        query = [f"What does the Python reference say about {topic}?"] * case.has_query
        tokens = tokenizer.encode(*query, passage)
        ids, types = np.array(tokens.ids), np.array(tokens.type_ids)
        sequences.append({"input_ids": ids, MASK: np.ones_like(ids), "token_type_ids": types})
    timed = _pad_batches(sequences[:timed_count], batch_size)
    searched = _pad_batches(sequences[timed_count:], SEARCH_BATCH_SIZE)
    return read_feeds(model, timed), read_feeds(model, searched)


def generate_passage_feeds(
    case: PaddedCase, model: onnx.ModelProto
) -> tuple[list[Feed], list[Feed]]:
    """With no tokenizer: one batch of random tokens, with the first real batch's lengths."""
    batch_size, max_length = case.shape
    lengths = np.array(_LENGTHS[case.has_query].split()[:batch_size], int)
    lengths = -(-lengths * min(max_length, lengths.max()) // lengths.max())  # for a dry run
    feed = generate_feed(case, model)
    feed[MASK] = (np.arange(max_length) < lengths[:, None]).astype(feed[MASK].dtype)
    sequences = _split_sequences([feed])
    return _pad_batches(sequences, batch_size), _pad_batches(sequences, SEARCH_BATCH_SIZE)[:1]


def rebatch_feeds(feeds: Sequence[Feed], batching: Batching) -> list[Feed]:
    sequences = _split_sequences(feeds)
    if batching is Batching.SORTED:
        sequences.sort(key=lambda sequence: len(sequence[MASK]))
    return _pad_batches(sequences, 1 if batching is Batching.UNPADDED else len(feeds[0][MASK]))


def gather_live_outputs(feeds: Sequence[Feed], outputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Each batch's output without padded tokens, in an order that no batching changes."""
    rows = [
        (length, row[:length] if output.ndim == 3 else row[None])
        for feed, output in zip(feeds, outputs, strict=True)
        for length, row in zip(feed[MASK].sum(1), output, strict=True)
    ]
    return np.concatenate([row for _, row in sorted(rows, key=lambda pair: pair[0])])


def _split_sequences(feeds: Sequence[Feed]) -> list[Feed]:
    return [
        {name: array[index, :length] for name, array in feed.items()}
        for feed in feeds
        for index, length in enumerate(feed[MASK].sum(1))
    ]


def _pad_batches(sequences: Sequence[Feed], batch_size: int) -> list[Feed]:
    def pad_rows(rows: list[NDArray[Any]]) -> NDArray[Any]:
        length = max(map(len, rows))
        return np.stack([np.pad(row, (0, length - len(row))) for row in rows])

    batches = (sequences[i : i + batch_size] for i in range(0, len(sequences), batch_size))
    return [{name: pad_rows([s[name] for s in batch]) for name in batch[0]} for batch in batches]


class BatchesRun:
    """A call runs every batch in the session of `first`, which is set up for the first one."""

    def __init__(self, first: ModelRun, feeds: Sequence[Feed]) -> None:
        self._first, self._feeds = first, feeds

    def __call__(self) -> None:
        self._first()
        for feed in self._feeds[1:]:
            self._first.session.run(None, feed)

    def get_outputs(self, count: int) -> list[Any]:
        others = (self._first.session.run(None, feed)[0] for feed in self._feeds[1:])
        return [gather_live_outputs(self._feeds, [*self._first.get_outputs(1), *others])][:count]
