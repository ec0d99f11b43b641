"""One-node Rotary models with float64 reference results, and the decomposed forms of RoPE."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.schema import ElementType, Rotary
from tests.support.builder import Builder
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16


def make_rotary_spec(heads=3, head_size=16, rotary_size=None, types="f32,f32,f32", **options):
    element_types = map(ElementType, types.split(","))
    return Rotary(*element_types, heads, head_size, rotary_size or head_size, **options)


@dataclass
class RotaryCase:
    spec: Rotary

    def __post_init__(self):
        shape = self.spec.heads, self.spec.head_size
        self.scale = make_random_values(np.random.default_rng(1), shape, ElementType.F32)

    def make_model(self):
        constants = {"scale": self.scale} if self.spec.has_norm else {}
        return make_single_node_model(self.spec, ["x", "cos", "sin", *constants], constants)

    def make_feed(self, batch, length, cos_rows=None, sin_rows=None):
        spec, rng, rows = self.spec, np.random.default_rng(0), (batch, length)
        width = spec.offset + spec.output_width + 8
        feed = {"x": make_random_values(rng, (*rows, width), spec.input_type)}
        for name, table_rows in ("cos", cos_rows or rows), ("sin", sin_rows or rows):
            feed[name] = make_random_values(rng, (*table_rows, spec.table_width), spec.table_type)
        return upcast_bfloat16(feed)

    def compute_expected(self, feed):
        spec, columns = self.spec, np.arange(self.spec.rotary_size)
        x = feed["x"].astype(np.float64)[..., spec.offset : spec.offset + spec.output_width]
        x = x.reshape(*x.shape[:2], spec.heads, spec.head_size)
        if spec.has_norm:
            x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + spec.epsilon) * self.scale
        pairs = columns.reshape(-1, 2).T if spec.is_interleaved else columns.reshape(2, -1)
        cos, sin = (feed[name].astype(np.float64)[:, :, None] for name in ("cos", "sin"))
        result = x + np.zeros_like(cos[..., :1] + sin[..., :1])
        for indices, partners, sign in (*pairs, -1), (*pairs[::-1], 1):
            angles = slice(None) if spec.has_half_tables else indices
            result[..., indices] = (
                x[..., indices] * cos[..., angles] + sign * x[..., partners] * sin[..., angles]
            )
        return result.reshape(*result.shape[:2], spec.output_width)

    def make_feeds(self):
        """With each input broadcast along each axis, and with empty axes."""
        sizes = [(1, 1), (3, 70), (0, 2), (2, 0), (3, 5, (1, 5), (3, 1)), (1, 1, (2, 1), (1, 4))]
        return [self.make_feed(*arguments) for arguments in sizes]


ROTARY_SPECS = {
    "halves": make_rotary_spec(offset=24),
    "half tables": make_rotary_spec(2, 64, 32, "f16,f32,f16", has_half_tables=True),
    "partial": make_rotary_spec(2, 24, 12, "f16,f16,f32", offset=8),
    "interleaved": make_rotary_spec(1, 32, 16, "f32,bf16,bf16", is_interleaved=True),
    "norm": make_rotary_spec(3, 128, 64, "f16,f32,f16", offset=8, has_norm=True, epsilon=0.25),
    "interleaved norm": make_rotary_spec(is_interleaved=True, has_norm=True, epsilon=0.25),
    **{
        f"interleaved half tables of {size}": make_rotary_spec(
            3, 16, size, "f16,f16,f16", is_interleaved=True, has_half_tables=True
        )
        for size in (4, 16)
    },
}


@dataclass(frozen=True)
class Rope:
    """Adds the nodes that rotate a tensor of rank 4, as transformers' models do."""

    head_size: int = 16
    rotary_size: int = 16
    is_interleaved: bool = False
    has_half_tables: bool = False

    @property
    def table_width(self):
        return self.rotary_size // (1 + self.has_half_tables)

    def add_rotation(self, b, heads, cos, sin):
        size, is_partial = self.rotary_size, self.rotary_size < self.head_size
        x = add_columns(b, heads, 0, size) if is_partial else heads
        first, second = self.add_pairs(b, x)
        if self.has_half_tables:
            rotated = self.add_join(
                b,
                b.op("Sub", b.op("Mul", first, cos), b.op("Mul", sin, second)),
                b.op("Add", b.op("Mul", first, sin), b.op("Mul", second, cos)),
            )
        else:
            partners = self.add_partners(b, first, second)
            rotated = b.op("Add", b.op("Mul", x, cos), b.op("Mul", partners, sin))
        if not is_partial:
            return rotated
        return b.op("Concat", rotated, add_columns(b, heads, size, self.head_size), axis=-1)

    def add_pairs(self, b, x):
        size = self.rotary_size
        if self.is_interleaved:
            return add_columns(b, x, 0, size, 2), add_columns(b, x, 1, size, 2)
        return add_columns(b, x, 0, size // 2), add_columns(b, x, size // 2, size)

    def add_partners(self, b, first, second):
        return self.add_join(b, b.op("Neg", second), first)

    def add_join(self, b, *parts):
        if not self.is_interleaved:
            return b.op("Concat", *parts, axis=-1)
        stack = b.op("Concat", *(b.op("Unsqueeze", x, b.ints(-1)) for x in parts), axis=-1)
        return b.op("Reshape", stack, b.ints(0, 0, 0, self.rotary_size))


def add_columns(b, x, start, end, step=1):
    return b.op("Slice", x, b.ints(start), b.ints(end), b.ints(-1), b.ints(step))


def make_rope_case(rope, table_shape=("B", 1, "S"), head_axis=1, dtype=np.float32):
    """Two heads of a Linear's result, with cos and sin as inputs."""
    b = Builder(17, dtype, sizes=[{"B": 2, "S": 5}, {"B": 1, "S": 2}])
    x = b.linear(b.input("B", "S", 8), 8, 2 * rope.head_size)
    if head_axis == 1:
        heads = b.heads(x, 2, rope.head_size)
    else:
        heads = b.op("Reshape", x, b.ints(0, 0, 2, rope.head_size))
    cos, sin = (b.input(*table_shape, rope.table_width) for _ in range(2))
    return b.build_case(rope.add_rotation(b, heads, cos, sin))


ROPES = {
    "halves": Rope(),
    "partial": Rope(24, 12),
    "interleaved": Rope(is_interleaved=True),
    "half tables": Rope(has_half_tables=True),
    "partial interleaved half tables": Rope(16, 8, is_interleaved=True, has_half_tables=True),
}
