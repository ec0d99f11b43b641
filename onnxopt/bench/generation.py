"""A decoder's prefill and decode rates, with the loop that `Decoder` runs."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxopt.decoding.decoder import Decoder, convert_run_errors
from onnxopt.decoding.interface import NotADecoder, read_interface
from onnxopt.decoding.sampling import require_integer, select_greedily
from onnxopt.decoding.state import Logits, Tokens
from onnxopt.profiling.timing import (
    DEFAULT_NEW_TOKENS,
    DEFAULT_PROMPT_LENGTH,
    Latency,
    time_interleaved,
)
from onnxopt.progress import Progress


@dataclass(frozen=True)
class TokenRate:
    tokens_per_second: float  # from the median
    speedup: float  # over the first model
    latency: Latency  # of the whole prompt, or of one decode step


@dataclass(frozen=True)
class GenerationMeasurement:
    name: str
    shares_cache: bool  # whether past and present are one preallocated buffer
    prefill: TokenRate
    decode: TokenRate


@dataclass(frozen=True)
class GenerationComparison:
    """Greedy generation at batch size 1."""

    prompt_length: int
    new_token_count: int
    measurements: tuple[GenerationMeasurement, ...]


class GenerationRun:
    """One prompt, set up for repeated prefills and decode steps."""

    def __init__(self, decoder: Decoder, prompt: Tokens, step_count: int) -> None:
        decoder.require_within_context(len(prompt), step_count + 1)
        self._prompt, self._step_count = prompt, step_count
        self.shares_cache = decoder.interface.shares_buffers
        with convert_run_errors(decoder.name):
            self._state = decoder.create_state(1, len(prompt), step_count)
            self.first_logits = self.prefill(), self.decode().copy()

    def prefill(self) -> Logits:
        logits = self._state.prefill([self._prompt], {})
        self._checkpoint, self._step_index = self._state.get_checkpoint(), 0
        return logits

    def decode(self) -> Logits:
        """One step. After `step_count` of them, it starts again from the prompt."""
        if self._step_index % self._step_count == 0:
            self._state.restore(self._checkpoint)
            self._tokens = self._prompt[:1]  # the same for every model, so that logits compare
        logits = self._state.decode(self._tokens)
        self._tokens, self._step_index = select_greedily(logits), self._step_index + 1
        return logits


def make_prompt(length: int, vocabulary_size: int | None) -> Tokens:
    return np.random.default_rng(0).integers(vocabulary_size or 1, size=length)


def select_generation_sizes(
    names: Sequence[str],
    graphs: Sequence[onnx.ModelProto],
    prompt_length: int | None,
    new_tokens: int | None,
) -> tuple[int, int]:
    """Raises NotADecoder unless every model generates from tokens alone."""
    for keyword, value in ("prompt_length", prompt_length), ("new_tokens", new_tokens):
        if value is not None:
            require_integer(keyword, value, 1)
    max_length = sys.maxsize
    for name, graph in zip(names, graphs, strict=True):
        interface = read_interface(graph, name)
        if extra_names := list(interface.extra_inputs):
            raise NotADecoder(f"{name} needs {extra_names[0]!r} besides tokens to generate.")
        max_length = min(max_length, interface.max_length or max_length)
    prompt_length = prompt_length or min(DEFAULT_PROMPT_LENGTH, max_length // 2)
    return prompt_length, new_tokens or max(min(DEFAULT_NEW_TOKENS, max_length - prompt_length), 1)


def measure_generation(
    names: Sequence[str],
    decoders: Iterable[Decoder],
    prompt_length: int,
    new_token_count: int,
    seconds: float,
    progress: Progress,
) -> GenerationComparison:
    def measure_rates(calls: Sequence[Callable[[], object]], token_count: int) -> list[TokenRate]:
        latencies = time_interleaved(calls, seconds, progress)
        return [
            TokenRate(1e3 * token_count / x.median_ms, latencies[0].median_ms / x.median_ms, x)
            for x in latencies
        ]

    runs = [
        GenerationRun(d, make_prompt(prompt_length, d.interface.vocabulary_size), new_token_count)
        for d in decoders
    ]
    with convert_run_errors(" or ".join(names)):
        prefill_rates = measure_rates([run.prefill for run in runs], prompt_length)
        decode_rates = measure_rates([run.decode for run in runs], 1)
    shares = [run.shares_cache for run in runs]
    measurements = map(GenerationMeasurement, names, shares, prefill_rates, decode_rates)
    return GenerationComparison(prompt_length, new_token_count, tuple(measurements))
