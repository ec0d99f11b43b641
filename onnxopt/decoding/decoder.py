"""The token loop: `Decoder` and `generate`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NotRequired, TypedDict, Unpack

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike

from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.decoding.interface import read_interface
from onnxopt.decoding.sampling import Sampler, require_integer
from onnxopt.decoding.state import DecodingState, GrowingState, SharedState, Tokens
from onnxopt.inputs.samples import Feed, make_feed
from onnxopt.io.models import ModelSource, describe_source, load_model, materialize_file
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.runner import FATAL_ONLY, RunFailed
from onnxopt.runtime.sessions import session

# So that calls of similar lengths reuse one cache, and a region's execution plans.
CAPACITY_MULTIPLE = 256

Prompt = ArrayLike | Sequence[ArrayLike]


class GenerationOptions(TypedDict):
    max_new_tokens: int
    eos_token_id: NotRequired[int | Iterable[int] | None]
    temperature: NotRequired[float | None]
    top_k: NotRequired[int | None]
    top_p: NotRequired[float | None]
    seed: NotRequired[int | None]
    extra_inputs: NotRequired[Mapping[str, ArrayLike] | None]


@contextmanager
def convert_run_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except OnnxoptError:
        raise
    except Exception as error:  # onnxruntime's errors share no common base class
        raise RunFailed(f"Generation with {model_name} failed: {format_one_line(error)}") from error


class Decoder:
    """A loaded language model with a key-value cache. Threads may share it.

    Args:
        model: A path or an `onnx.ModelProto`, optimized or not.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        threads: The CPU thread count. Default: onnxruntime's.
        provider_options: Options of the CUDA provider, such as `device_id`.

    Raises:
        OnnxoptError: The model is not a decoder, or does not load on the device.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: DeviceName = "auto",
        threads: int | None = None,
        provider_options: Mapping[str, str] | None = None,
    ) -> None:
        self.name = describe_source(model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.enable_mem_pattern = False  # onnxruntime would keep one for every length
        with materialize_file(model) as path:
            self.interface = read_interface(load_model(path, external_data=False), self.name)
            self._session = session(
                path,
                device=device,
                threads=threads,
                options=options,
                provider_options=provider_options,
            )
        self._idle_states: list[SharedState] = []  # at most one, for the next call

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> list[Any]:
        """Returns the new token ids, or for a batch a list of them per prompt.

        The arguments are those of `stream`.
        """
        prompts, is_batch = self._read_prompts(prompt)
        steps = list(self.stream(prompts, **options))
        rows = [[s[row] for s in steps if s[row] is not None] for row in range(len(prompts))]
        return rows if is_batch else rows[0]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int,
        eos_token_id: int | Iterable[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        extra_inputs: Mapping[str, ArrayLike] | None = None,
    ) -> Iterator[Any]:
        """Yield each token as soon as it is generated.

        Args:
            prompt: Token ids, or a batch of such lists, of any lengths and without padding.
            max_new_tokens: The maximum number of tokens to generate for each prompt.
            eos_token_id: One or more ids that end a sequence. The id is its last token.
            temperature: Divides the logits before sampling. 0 is greedy. Default: 1 with `top_k`
                or `top_p`, and otherwise 0.
            top_k: Samples among this many most probable tokens.
            top_p: Samples among the fewest tokens whose probabilities sum to this.
            seed: Makes sampling repeatable.
            extra_inputs: The model's other inputs by name, such as `encoder_hidden_states`, each
                with one row per prompt.

        Returns:
            An iterator of token ids. For a batch, each item is a list with an id per prompt, or
            None for a sequence that has ended.

        Raises:
            OnnxoptError: An argument is invalid, or the model fails on it.
        """
        prompts, is_batch = self._read_prompts(prompt)
        require_integer("max_new_tokens", max_new_tokens, 0)
        self.require_within_context(max(map(len, prompts)), max_new_tokens)
        eos_ids = set(eos_token_id if isinstance(eos_token_id, Iterable) else [eos_token_id])
        for eos_id in eos_ids - {None}:
            require_integer("eos_token_id", eos_id, 0)
        sampler = Sampler(len(prompts), temperature, top_k, top_p, seed)
        feed = self._read_extra_inputs(extra_inputs or {}, len(prompts))
        steps = self._iter_steps(prompts, feed, max_new_tokens, eos_ids, sampler)
        return steps if is_batch else (step[0] for step in steps)

    def require_within_context(self, prompt_length: int, max_new_tokens: int) -> None:
        max_length = self.interface.max_length
        # The last new token is not fed back.
        if max_length and prompt_length + max(max_new_tokens - 1, 0) > max_length:
            raise OnnxoptError(
                f"A prompt of {prompt_length} tokens and max_new_tokens={max_new_tokens} exceed "
                f"the {max_length} positions of {self.name}.\nShorten either."
            )

    def create_state(self, batch_size: int, prompt_length: int, step_count: int) -> DecodingState:
        """A cache for prompts of up to `prompt_length` tokens, and `step_count` decode steps."""
        # SharedState pads a prompt of one token.
        can_prefill = prompt_length > 1 or self.interface.accepts_padding
        if not (self.interface.shares_buffers and can_prefill):
            return GrowingState(self._session, self.interface)
        capacity = -(-(prompt_length + step_count) // CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE
        capacity = min(capacity, self.interface.max_length or capacity)
        with suppress(IndexError):  # pop is atomic, so no two threads get one state
            state = self._idle_states.pop()
            if (state.batch_size, state.capacity) == (batch_size, capacity):
                return state
            del state  # frees its cache first
        return SharedState(self._session, self.interface, batch_size, capacity)

    def _iter_steps(
        self,
        prompts: list[Tokens],
        feed: Feed,
        max_new_tokens: int,
        eos_ids: set[int | None],
        sampler: Sampler,
    ) -> Iterator[list[int | None]]:
        if not max_new_tokens:
            return
        lengths, interface = set(map(len, prompts)), self.interface
        is_batched = interface.accepts_batches and (len(lengths) == 1 or interface.accepts_padding)
        size = len(prompts) if is_batched else 1
        groups = [slice(start, start + size) for start in range(0, len(prompts), size)]
        with convert_run_errors(self.name):
            states = [
                self.create_state(size, max(map(len, prompts[rows])), max_new_tokens - 1)
                for rows in groups
            ]
            logits = [
                state.prefill(prompts[rows], {name: array[rows] for name, array in feed.items()})
                for state, rows in zip(states, groups, strict=True)
            ]
            step: list[int | None] = [-1] * len(prompts)
            for remaining_count in reversed(range(max_new_tokens)):
                tokens = sampler.select_tokens(logits[0] if is_batched else np.concatenate(logits))
                step = [
                    None if previous is None or previous in eos_ids else token
                    for previous, token in zip(step, tokens.tolist(), strict=True)
                ]
                yield list(step)
                if not remaining_count or all(t is None or t in eos_ids for t in step):
                    break
                logits = [s.decode(tokens[rows]) for s, rows in zip(states, groups, strict=True)]
        self._idle_states = [state for state in states[:1] if isinstance(state, SharedState)]

    def _read_prompts(self, prompt: Any) -> tuple[list[Tokens], bool]:
        """Also returns whether `prompt` is a batch."""
        hint = "Give a list of token ids, or a list of such lists."
        try:
            items = list(prompt)
            is_batch = bool(items) and np.ndim(items[0]) > 0
            prompts = [np.asarray(item) for item in (items if is_batch else [items])]
        except (TypeError, ValueError) as error:
            raise OnnxoptError(f"prompt has the type {type(prompt).__name__}. {hint}") from error
        size = self.interface.vocabulary_size or np.iinfo(np.int32).max
        for index, tokens in enumerate(prompts):
            name = f"prompt[{index}]" if is_batch else "prompt"
            if not tokens.size:
                raise OnnxoptError(f"{name} is empty. Give at least one token id.")
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise OnnxoptError(
                    f"{name} has dtype {tokens.dtype} and shape {tokens.shape}. {hint}"
                )
            if (invalid := tokens[(tokens < 0) | (tokens >= size)]).size:
                raise OnnxoptError(
                    f"{name} has the token id {invalid[0]}, outside the vocabulary [0, {size}) "
                    f"of {self.name}.\nUse the model's own tokenizer."
                )
        return [tokens.astype(np.int64) for tokens in prompts], is_batch

    def _read_extra_inputs(self, arrays: Mapping[str, ArrayLike], batch_size: int) -> Feed:
        specs = self.interface.extra_inputs
        if unknown := [name for name in arrays if name not in specs]:
            raise OnnxoptError(
                f"extra_inputs has {unknown[0]!r}, but {self.name} takes only {list(specs)}."
            )
        feed = make_feed(arrays, list(specs.values()), [], "extra_inputs")
        for name, array in feed.items():
            if np.shape(array)[:1] != (batch_size,):
                raise OnnxoptError(
                    f"extra_inputs[{name!r}] has shape {np.shape(array)}, and must have one row "
                    f"for each of the {batch_size} prompts."
                )
        return feed


def generate(
    model: ModelSource,
    prompt: Prompt,
    *,
    device: DeviceName = "auto",
    threads: int | None = None,
    **options: Unpack[GenerationOptions],
) -> list[Any]:
    """Load a decoder and generate tokens. For several calls or streaming, use `Decoder`.

    Args:
        model: A path or an `onnx.ModelProto`, optimized or not.
        prompt: Token ids, or a batch of such lists, of any lengths and without padding.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        threads: The CPU thread count. Default: onnxruntime's.
        **options: `max_new_tokens`, and the optional keywords of `Decoder.stream`.

    Returns:
        The new token ids, or for a batch a list of them per prompt.

    Raises:
        OnnxoptError: The model is not a decoder, or an argument or the environment is invalid.
    """
    return Decoder(model, device=device, threads=threads).generate(prompt, **options)
