"""Feeds for exported decoders with a key-value cache, and a token loop without onnxopt."""

import numpy as np
from onnx import helper

PAST_PREFIX = "past_key_values."
ENCODER_LENGTH = 7


def make_step_feed(model, mask, length, rng):
    """For the last `length` columns of `mask`, with a random cache for the others."""
    batch, past_length = len(mask), mask.shape[1] - length
    known = {
        "input_ids": rng.integers(0, 1000, (batch, length)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past_length:],
        "cache_position": np.arange(past_length, mask.shape[1]),
        "use_cache_branch": np.array([past_length > 0]),
    }
    feed = {}
    for value in model.graph.input:
        tensor_type = value.type.tensor_type
        shape = [batch, *(dim.dim_value for dim in tensor_type.shape.dim[1:])]
        if value.name not in known:
            shape[-2] = ENCODER_LENGTH if "encoder" in value.name else past_length
        values = known[value.name] if value.name in known else rng.normal(size=shape)
        feed[value.name] = values.astype(helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    return feed


def make_left_padded_mask(width, *padding_counts):
    return (np.arange(width) >= np.array(padding_counts)[:, None]).astype(np.int64)


def list_step_feeds(model):
    """Prefill and decode, alone and left-padded, and several tokens after a past."""
    rng = np.random.default_rng(0)
    steps = [(1, 1, 0), (9, 9, 0), (9, 9, 0, 3, 8), (10, 1, 0), (70, 1, 0, 66, 5), (11, 4, 2, 0)]
    return [
        make_step_feed(model, make_left_padded_mask(width, *padding), length, rng)
        for width, length, *padding in steps
    ]


def generate_tokens(model, session, mask, token_count, capacity=None):
    """Greedy tokens. With a `capacity`, each past and its present are bound to one buffer."""
    feed, tokens = make_step_feed(model, mask, mask.shape[1], np.random.default_rng(0)), []
    pasts = [name for name in feed if name.startswith(PAST_PREFIX)]
    presents = [name.replace(PAST_PREFIX, "present.") for name in pasts]
    if capacity:
        rows = [(0, 0), (0, 0), (0, capacity), (0, 0)]
        feed |= {name: np.pad(feed[name], rows, constant_values=np.nan) for name in pasts}
    for _ in range(token_count):
        if capacity:
            logits = _run_in_place(session, feed, dict(zip(presents, pasts, strict=True)))
        else:
            logits, *caches = session.run(["logits", *presents], feed)
            feed |= {name: x for name, x in zip(pasts, caches, strict=True) if len(x)}
        tokens.append(logits[:, -1].argmax(-1))
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        step = make_step_feed(model, mask, 1, np.random.default_rng(0))
        feed |= {name: x for name, x in step.items() if x.dtype.kind != "f"}
        feed["input_ids"] = tokens[-1][:, None]
    return np.stack(tokens, 1)


def _run_in_place(session, feed, past_by_present):
    binding = session.io_binding()
    feed = {name: np.ascontiguousarray(values) for name, values in feed.items()}
    for name, values in feed.items():
        binding.bind_cpu_input(name, values)
    binding.bind_output("logits")
    for present, past in past_by_present.items():
        buffer = feed[past]
        binding.bind_output(present, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()
