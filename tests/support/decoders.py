"""Small decoders with a key-value cache, and a reference token loop that uses no cache."""

from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from tests.support.builder import Builder
from tests.support.running import open_session

HEADS, HEAD_SIZE, VOCABULARY_SIZE, MAX_LENGTH = 2, 16, 100, 40
HIDDEN = HEADS * HEAD_SIZE
PROMPTS = [[5, 17, 3, 42, 8, 99, 0], [11], [60, 2, 2]]


class _DecoderBuilder(Builder):
    def declare_input(self, name, shape, dtype=None):
        self._inputs.append(self.value_info(name, shape, dtype))
        return name

    def add_concat_attention(self, query, key, value, pasts, mask):
        query, key, value = (self.heads(x, HEADS, HEAD_SIZE) for x in (query, key, value))
        key, value = (self.op("Concat", *x, axis=2) for x in zip(pasts, (key, value), strict=True))
        zero, one = self.const(0, np.int64), self.const(1, np.int64)
        total = self.op("Gather", self.op("Shape", key), self.const(2, np.int64))
        start = self.op("Gather", self.op("Shape", pasts[0]), self.const(2, np.int64))
        rows = self.op("Unsqueeze", self.op("Range", start, total, one), self.ints(1))
        is_visible = self.op("LessOrEqual", self.op("Range", zero, total, one), rows)
        if mask:
            keys = self.op("Unsqueeze", self.op("Cast", mask, to=9), self.ints(1, 2))
            is_visible = self.op("And", is_visible, keys)
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = self.op("Softmax", self.op("Where", is_visible, scores, -1e4))
        return self.merge_heads(self.op("MatMul", weights, value), HIDDEN), key, value

    def make_tables(self, max_length, base):
        angles = np.arange(max_length)[:, None] * base ** np.arange(HEAD_SIZE // 2)
        return np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)

    def select_tables(self, total, max_length, short_length):
        """As in Phi-3, a context of more than `short_length` tokens has other frequencies."""

        def make_branch(base):
            tables = map(numpy_helper.from_array, self.make_tables(max_length, base))
            return self.subgraph(
                lambda: [self.value_info(self.op("Constant", value=t), t.dims) for t in tables]
            )

        is_long = self.op("Greater", total, self.const(short_length, np.int64))
        branches = {"then_branch": make_branch(0.3), "else_branch": make_branch(0.7)}
        return self.multi_output_op("If", 2, is_long, **branches)

    def add_gqa(self, query, key, value, pasts, mask, max_length, short_length):
        sums = self.op("ReduceSum", mask, self.ints(1), keepdims=0)
        total = self.op("Gather", self.op("Shape", mask), self.const(1, np.int64))
        lengths = [self.op("Cast", x, to=6) for x in (self.op("Sub", sums, self.ints(1)), total)]
        if short_length:
            tables = self.select_tables(total, max_length, short_length)
        else:
            tables = map(self.const, self.make_tables(max_length, 0.7))
        inputs = query, key, value, *pasts, *lengths, *tables
        options = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1, "scale": 1.0}
        return self.multi_output_op(
            "GroupQueryAttention", 3, *inputs, domain="com.microsoft", **options
        )


def make_decoder(
    style="concat",
    dtype=np.float32,
    *,
    max_length=MAX_LENGTH,
    short_length=None,
    has_mask=True,
    has_positions=True,
    has_last_logits_only=False,
    present_names=("present.0.key", "present.0.value"),
):
    """One layer. "concat" has learned positions, and "gqa" is onnxruntime-genai's interface."""
    b, is_gqa = _DecoderBuilder(17, dtype), style == "gqa"
    ids = b.declare_input("input_ids", ["batch", "length"], np.int64)
    mask = has_mask and b.declare_input("attention_mask", ["batch", "total"], np.int64)
    cache_shape = ["batch", HEADS, "past", "kv_cache_dim" if is_gqa else HEAD_SIZE]
    pasts = [b.declare_input(f"past_key_values.0.{x}", cache_shape) for x in ("key", "value")]
    x = b.op("Gather", b.param(VOCABULARY_SIZE, HIDDEN), ids)
    if not is_gqa:
        if has_positions:
            positions = b.declare_input("position_ids", ["batch", "length"], np.int64)
        else:
            start, length = (
                b.op("Gather", b.op("Shape", tensor), b.const(axis, np.int64))
                for tensor, axis in ((pasts[0], 2), (ids, 1))
            )
            positions = b.op("Range", start, b.op("Add", start, length), b.const(1, np.int64))
        x = b.op("Add", x, b.op("Gather", b.param(max_length, HIDDEN), positions))
    qkv = [b.op("MatMul", x, b.weight(HIDDEN, HIDDEN, fan_in=n * HIDDEN)) for n in (8, 1, 1)]
    add_gqa = partial(b.add_gqa, max_length=max_length, short_length=short_length)
    attend = add_gqa if is_gqa else b.add_concat_attention
    context, *presents = attend(*qkv, pasts, mask)
    x = b.op("Add", b.op("Mul", context, 1.5), x)
    if has_last_logits_only:
        x = b.op("Slice", x, b.ints(-1), b.ints(2**31), b.ints(1))
    logits = b.op("MatMul", x, b.weight(HIDDEN, VOCABULARY_SIZE))

    outputs = [b.value_info("logits", ["batch", None, VOCABULARY_SIZE])]
    outputs += [b.value_info(name, [None] * 4) for name in present_names]
    graph = helper.make_graph(b._nodes, "decoder", b._inputs, outputs, b._initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    names = dict(zip((logits, *presents), ("logits", *present_names), strict=True))
    for node in model.graph.node:
        for values in node.input, node.output:
            values[:] = [names.get(value, value) for value in values]
    return model


def generate_without_cache(model, prompt, token_count):
    """Greedy tokens of one sequence, each from a run on the whole sequence."""
    session, tokens = open_session(model, optimizations=False), list(prompt)
    for _ in range(token_count):
        ids = np.array([tokens])
        known = {"input_ids": ids, "attention_mask": ids * 0 + 1}
        known |= {"position_ids": np.arange(ids.size)[None], "use_cache_branch": np.array([False])}
        feed = {}
        for value in model.graph.input:
            tensor_type = value.type.tensor_type
            if (array := known.get(value.name)) is None:
                _, heads, _, head_size = (dim.dim_value for dim in tensor_type.shape.dim)
                array = np.zeros((1, heads, 0, head_size or HEAD_SIZE))
            feed[value.name] = array.astype(helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        tokens.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    return tokens[len(prompt) :]
