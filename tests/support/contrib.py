"""Models with onnxruntime's own ops, as its optimizers and onnxruntime-genai write them."""

import numpy as np
from onnx import helper

from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.builder import Builder, Case
from tests.support.running import join_reasons, list_standard_ops

DOMAIN = "com.microsoft"
HEADS, KEY_VALUE_HEADS, HEAD_SIZE, VOCABULARY_SIZE, POSITIONS = 4, 2, 16, 50, 300
HIDDEN = HEADS * HEAD_SIZE
# Each sequence's length with its new tokens: prefills, decode steps, and a prompt after a past.
DECODER_STEPS = [
    {"length": 5, "past": 0, "lengths": [5]},
    {"length": 7, "past": 0, "lengths": [7, 3, 1]},
    {"length": 1, "past": 9, "lengths": [10, 4]},
    {"length": 6, "past": 4, "lengths": [10]},
]


def assert_kept(case, op_type, reason, skip=()):
    result = rewrite_model(case.model, skip)
    assert op_type in list_standard_ops(result)
    assert reason in join_reasons(result)
    return result


class ContribBuilder(Builder):
    def contrib(self, op_type, *inputs, **attrs):
        return self.op(op_type, *inputs, domain=DOMAIN, **attrs)

    def contrib_outputs(self, op_type, indices, *inputs, **attrs):
        """The outputs with these indices. The node omits the others."""
        outputs = self.multi_output_op(op_type, max(indices) + 1, *inputs, domain=DOMAIN, **attrs)
        self._nodes[-1].output[:] = [n if i in indices else "" for i, n in enumerate(outputs)]
        return [outputs[index] for index in indices]

    def integers(self, shape, high, dtype=np.int64, low=0):
        """A graph input of random integers."""
        shapes = ([sizes.get(dim, dim) for dim in shape] for sizes in self._sizes)
        values = (self._rng.randint(low, high, dims).astype(dtype) for dims in shapes)
        return self.input_with_values(shape, *values)

    def build_with_ranks(self, ranks):
        """ONNX cannot infer the outputs, so `ranks` describes each. All have the builder's type."""
        outputs = [self.value_info(name, [None] * rank) for name, rank in ranks.items()]
        graph = helper.make_graph(self._nodes, "case", self._inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(DOMAIN, 1)]
        return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), self._feeds)


class DecoderBuilder(ContribBuilder):
    """Has the inputs of onnxruntime-genai's files, with their names."""

    def __init__(self, opset=21, dtype=np.float32, steps=DECODER_STEPS):
        sizes = [
            {"batch": len(step["lengths"]), "total": step["past"] + step["length"], **step}
            for step in steps
        ]
        super().__init__(opset, dtype, sizes=sizes)
        self.output_ranks = {}
        masks = (np.arange(s["total"]) < np.array(s["lengths"])[:, None] for s in sizes)
        self.mask = self._rename_input(
            self.input_with_values(["batch", "total"], *(m.astype(np.int64) for m in masks)),
            "attention_mask",
        )

    def _rename_input(self, old, new):
        self._inputs[-1].name = new
        for feed in self._feeds:
            feed[new] = feed.pop(old)
        return new

    def lengths(self):
        """The seqlens_k and total_sequence_length of GroupQueryAttention."""
        if self.opset >= 13:
            sums = self.op("ReduceSum", self.mask, self.ints(1), keepdims=0)
        else:
            sums = self.op("ReduceSum", self.mask, axes=[1], keepdims=0)
        total = self.op("Gather", self.op("Shape", self.mask), self.const(1, np.int64))
        return [self.op("Cast", x, to=6) for x in (self.op("Sub", sums, self.ints(1)), total)]

    def rotary_tables(self, rotary_size=HEAD_SIZE):
        angles = np.arange(POSITIONS)[:, None] * 0.7 ** np.arange(rotary_size // 2)
        return [self.const(np.cos(angles)), self.const(np.sin(angles))]

    def past(self, head_size):
        name = self.input("batch", KEY_VALUE_HEADS, "past", head_size)
        self._inputs[-1].type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
        return self._rename_input(name, f"past_{name}")

    def gqa(self, qkv, *optional_inputs, lengths=None, head_size=HEAD_SIZE, **attrs):
        """`qkv` is one packed tensor or three. The presents become outputs."""
        context, *presents = self.contrib_outputs(
            "GroupQueryAttention",
            [0, 1, 2],
            *[*qkv, "", ""][:3],
            self.past(head_size),
            self.past(head_size),
            *(lengths or self.lengths()),
            *optional_inputs,
            num_heads=HEADS,
            kv_num_heads=KEY_VALUE_HEADS,
            **attrs,
        )
        self.output_ranks |= dict.fromkeys(presents, 4)
        return context

    def project_qkv(self, x, is_packed=True, head_size=HEAD_SIZE):
        widths = [count * head_size for count in (HEADS, KEY_VALUE_HEADS, KEY_VALUE_HEADS)]
        packed = self.op("MatMul", x, self.weight(HIDDEN, sum(widths)))
        if is_packed:
            return [packed]
        return self.multi_output_op("Split", 3, packed, self.ints(*widths), axis=-1)

    def scale(self, size=HIDDEN):
        return self.param(size, std=0.3, mean=1.0)

    def skip_norm(self, x, skip):
        """The normalized sum, and the sum."""
        op_type = "SkipSimplifiedLayerNormalization"
        return self.contrib_outputs(op_type, [0, 3], x, skip, self.scale(), epsilon=1e-5)

    def build_decoder_case(self, output):
        return self.build_with_ranks({output: 3, **self.output_ranks})


def make_decoder_case(opset=21, dtype=np.float32, has_norm_inputs=False):
    """Two layers and a tied head, as onnxruntime-genai's builder writes them."""
    b = DecoderBuilder(opset, dtype)
    head = b.weight(HIDDEN, VOCABULARY_SIZE)
    ids = b.integers(["batch", "length"], VOCABULARY_SIZE)
    stream = b.op("Gather", b.op("Transpose", head, perm=[1, 0]), ids)
    x = b.op("SimplifiedLayerNormalization", stream, b.scale(), epsilon=1e-5, axis=-1)
    lengths, tables = b.lengths(), b.rotary_tables()
    for _ in range(2):
        norms = [*[""] * 5, b.scale(HEAD_SIZE), b.scale(HEAD_SIZE)] if has_norm_inputs else []
        qkv = b.project_qkv(x, is_packed=not has_norm_inputs)
        context = b.gqa(qkv, *tables, *norms, lengths=lengths, do_rotary=1)
        x, stream = b.skip_norm(stream, b.op("MatMul", context, b.weight(HIDDEN, HIDDEN)))
        halves = b.op("MatMul", x, b.weight(HIDDEN, 2 * HIDDEN))
        split = {"num_outputs": 2} if opset >= 18 else {}
        gate, up = b.multi_output_op("Split", 2, halves, axis=-1, **split)
        gated = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
        x, stream = b.skip_norm(stream, b.op("MatMul", gated, b.weight(HIDDEN, HIDDEN)))
    return b.build_decoder_case(b.op("MatMul", x, head))
