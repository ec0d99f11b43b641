"""The key-value cache of one batch, and the runs that extend it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from onnxopt.decoding.interface import (
    CACHE_BRANCH,
    CACHE_POSITION,
    MASK,
    POSITIONS,
    TOKENS,
    DecoderInterface,
)
from onnxopt.inputs.samples import Feed
from onnxopt.runtime.binding import Buffer, get_input_devices, get_output_devices, read_elements

Tokens = NDArray[np.int64]
Logits = NDArray[Any]  # [batch, vocabulary], valid until the next run

# Of one prefill run, over the batch. It bounds the logits and any unfused attention scores.
CHUNK_TOKEN_COUNT = 512


class DecodingState(ABC):
    """Sequence i has `lengths[i]` tokens, from column `starts[i]` of the mask and the cache."""

    def __init__(self, session: onnxruntime.InferenceSession, interface: DecoderInterface) -> None:
        self._session, self._interface = session, interface
        self._input_devices = get_input_devices(session)
        self._output_devices = get_output_devices(session)
        self._extra_feed: Feed = {}
        self._starts = self._lengths = np.zeros(0, np.int64)
        self._width = 0  # of the mask
        self._logits_shape: list[int] = []  # of the last prefill run

    @abstractmethod
    def prefill(self, prompts: Sequence[Tokens], extra_feed: Feed) -> Logits:
        """Replaces the cache's contents, and returns the logits of each prompt's next token."""

    @abstractmethod
    def decode(self, tokens: Tokens) -> Logits:
        """Appends one token to each sequence."""

    def get_checkpoint(self) -> dict[str, Any]:
        """For `restore`, which drops the tokens that were decoded in between."""
        return dict(vars(self))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        vars(self).update(checkpoint)

    @abstractmethod
    def _bind_cache(self, binding: onnxruntime.IOBinding, rows: range) -> None: ...

    def _start(self, prompts: Sequence[Tokens], extra_feed: Feed) -> Tokens:
        """Returns the padded prompts."""
        self._extra_feed, self._lengths = extra_feed, np.array(list(map(len, prompts)))
        self._width = int(self._lengths.max())
        self._starts = (self._width - self._lengths) * (not self._interface.pads_right)
        padded = np.zeros((len(prompts), self._width), np.int64)
        padded[self._make_mask(self._width)] = np.concatenate(prompts)
        return padded

    def _make_mask(self, width: int) -> NDArray[np.bool_]:
        positions = np.arange(width) - self._starts[:, None]
        return np.asarray((positions >= 0) & (positions < self._lengths[:, None]))

    def _iter_chunks(self, batch_size: int, width: int) -> Iterator[range]:
        size = max(CHUNK_TOKEN_COUNT // batch_size, 2)
        if self._interface.get_token_dim(1) == 1:
            size = 1
        elif not self._interface.accepts_chunks:
            size = width
        return (range(start, min(start + size, width)) for start in range(0, width, size))

    def _run(self, tokens: Tokens, rows: range, columns: range) -> list[onnxruntime.OrtValue]:
        """Runs on these tokens of these sequences. Returns the logits, then the presents."""
        selection = slice(rows.start, rows.stop)
        starts, lengths = self._starts[selection, None], self._lengths[selection, None]
        arrays = {
            TOKENS: tokens,
            MASK: self._make_mask(columns.stop)[selection],
            POSITIONS: np.clip(np.array(columns) - starts, 0, lengths - 1),
            CACHE_POSITION: np.array(columns),
            CACHE_BRANCH: np.array([columns.start > 0]),
        }
        feed = {name: array[selection] for name, array in self._extra_feed.items()}
        for name, spec in self._interface.step_inputs.items():
            feed[name] = arrays[name].astype(spec.dtype)
        binding, logits = self._session.io_binding(), self._interface.logits
        for name, array in feed.items():
            binding.bind_cpu_input(name, np.ascontiguousarray(array))
        binding.bind_output(logits, *self._output_devices[logits])
        self._bind_cache(binding, rows)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # the outputs keep the binding alive
        return list(binding.get_outputs())

    def _read_last_logits(self, logits: onnxruntime.OrtValue) -> Logits:
        """Copies only the last column from the device."""
        self._logits_shape = shape = logits.shape()
        stride, name = math.prod(shape[1:]), self._interface.logits
        ends = range(stride, (shape[0] + 1) * stride, stride)
        read = partial(read_elements, self._session, name, logits, self._output_devices[name])
        return np.stack([read(range(end - shape[-1], end)) for end in ends])


class GrowingState(DecodingState):
    """Each run's presents stay on the device, as the next run's pasts."""

    def __init__(self, session: onnxruntime.InferenceSession, interface: DecoderInterface) -> None:
        super().__init__(session, interface)
        self._pasts: list[onnxruntime.OrtValue] = []  # empty before the first run
        placements = {(cache.dtype, self._input_devices[cache.past]) for cache in interface.caches}
        self._empty_buffers = {placement: Buffer(0, *placement) for placement in placements}

    def prefill(self, prompts: Sequence[Tokens], extra_feed: Feed) -> Logits:
        padded, self._pasts = self._start(prompts, extra_feed), []
        for columns in self._iter_chunks(*padded.shape):
            logits = self._extend(padded[:, columns], columns)
        return logits

    def decode(self, tokens: Tokens) -> Logits:
        self._lengths, self._width = self._lengths + 1, self._width + 1
        return self._extend(tokens[:, None], range(self._width - 1, self._width))

    def _extend(self, tokens: Tokens, columns: range) -> Logits:
        logits, *presents = self._run(tokens, range(len(tokens)), columns)
        for index, past in enumerate(self._pasts):
            if self._interface.caches[index].is_cross_attention:
                presents[index] = past
        self._pasts = presents
        return self._read_last_logits(logits)

    def _bind_cache(self, binding: onnxruntime.IOBinding, rows: range) -> None:
        for index, cache in enumerate(self._interface.caches):
            if self._pasts:
                binding.bind_ortvalue_input(cache.past, self._pasts[index])
            else:
                empty = self._empty_buffers[cache.dtype, self._input_devices[cache.past]]
                empty.bind(binding.bind_input, cache.past, cache.get_shape(len(rows), 0))
            binding.bind_output(cache.present, *self._output_devices[cache.present])


class SharedState(DecodingState):
    """Each past and its present are one buffer of `capacity` rows, which is bound once.

    A decode step changes only the tokens, the positions and the mask, at fixed addresses.
    """

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        interface: DecoderInterface,
        batch_size: int,
        capacity: int,
    ) -> None:
        super().__init__(session, interface)
        self.batch_size, self.capacity = batch_size, capacity
        self._caches = [
            Buffer(
                math.prod(c.get_shape(batch_size, capacity)), c.dtype, self._input_devices[c.past]
            )
            for c in interface.caches
        ]
        self._binding = session.io_binding()
        self._bind_cache(self._binding, range(batch_size))
        shapes = {MASK: (batch_size, capacity), CACHE_POSITION: (1,)}
        self._inputs: dict[str, Buffer] = {}
        for name, spec in interface.step_inputs.items():
            shape = shapes.get(name, (batch_size, 1))
            self._inputs[name] = Buffer(math.prod(shape), spec.dtype, self._input_devices[name])
            self._inputs[name].bind(self._binding.bind_input, name, shape)
        self._logits: Buffer | None = None  # its size is known after the first run
        self._has_padding = False

    def prefill(self, prompts: Sequence[Tokens], extra_feed: Feed) -> Logits:
        padded = self._start(prompts, extra_feed)
        if self._interface.pads_right:
            # GroupQueryAttention accepts a chunk after the first only at batch size 1.
            logits = np.concatenate(
                [self._prefill_rows(prompt[None], row) for row, prompt in enumerate(prompts)]
            )
        elif self._width == 1:
            # A mask of one column would broadcast. A masked copy of the token, at the same
            # position, has the same logits, and the first decode step overwrites its cache row.
            logits = self._prefill_rows(padded.repeat(2, axis=1), 0)
        else:
            logits = self._prefill_rows(padded, 0)

        if self._logits is None:
            name = self._interface.logits
            self._logits = Buffer(logits.size, logits.dtype, self._output_devices[name])
            shape = [self.batch_size, *[1] * (len(self._logits_shape) - 2), logits.shape[1]]
            self._logits.bind(self._binding.bind_output, name, shape)
        for name, array in extra_feed.items():
            self._binding.bind_cpu_input(name, array)
        self._has_padding = bool((self._lengths < self._width).any())
        self._inputs[MASK].write(1)  # without padding, every width reads these ones
        return logits

    def decode(self, tokens: Tokens) -> Logits:
        inputs, binding = self._inputs, self._binding
        inputs[TOKENS].write(tokens)
        if POSITIONS in inputs:
            inputs[POSITIONS].write(self._lengths)
        if CACHE_POSITION in inputs:
            inputs[CACHE_POSITION].write(self._width)
        self._lengths, self._width = self._lengths + 1, self._width + 1
        if self._has_padding:
            mask = self._make_mask(self._width)
            inputs[MASK].write(mask.ravel(), mask.size)
        inputs[MASK].bind(binding.bind_input, MASK, (self.batch_size, self._width))
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        assert self._logits is not None, "prefill must precede decode"
        return self._logits.read().reshape(self.batch_size, -1)

    def _prefill_rows(self, tokens: Tokens, first_row: int) -> Logits:
        rows = range(first_row, first_row + len(tokens))
        for columns in self._iter_chunks(*tokens.shape):
            logits = self._read_last_logits(self._run(tokens[:, columns], rows, columns)[0])
        return logits

    def _bind_cache(self, binding: onnxruntime.IOBinding, rows: range) -> None:
        for cache, buffer in zip(self._interface.caches, self._caches, strict=True):
            shape = cache.get_shape(len(rows), self.capacity)
            offset = rows.start * math.prod(shape[1:])
            buffer.bind(binding.bind_input, cache.past, shape, offset)
            buffer.bind(binding.bind_output, cache.present, shape, offset)
