"""The definition of CachedAttention. It never shares a buffer, which needs the library."""

from dataclasses import replace

from onnxopt.custom_ops.schema import CachedAttention, CacheKind, Causality, ElementType, IndexType

from .attention import ROLES, add_score_inputs, attend, make_diagonals, read_heads
from .builder import FunctionBuilder
from .rotary import rotate


def define_cached_attention(spec: CachedAttention, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    query, key, value = (builder.add_input(role, spec.output_type) for role in ROLES)
    bias, mask = add_score_inputs(builder, spec)
    pasts = [builder.add_input(name) for name in ("past_key", "past_value")]
    value = read_heads(builder, spec, value, "value")
    lengths = _SequenceLengths(builder, value) if spec.cache is CacheKind.LENGTHS else None

    if rotation := spec.key_rotation:
        cos, sin = (builder.add_input(name, spec.table_type) for name in ("cos", "sin"))
        if lengths:
            cos, sin = (builder("Gather", table, lengths.new_rows) for table in (cos, sin))
        query_scale = key_scale = ""
        if spec.has_norm:
            scale = builder.add_input("scale")
            query_scale = builder("Slice", scale, [0], [spec.heads])
            key_scale = builder("Slice", scale, [spec.heads], [spec.heads + spec.key_value_heads])
        query_rotation = replace(rotation, heads=spec.heads, offset=spec.query_offset)
        query = rotate(builder, query_rotation, query, cos, sin, query_scale)
        key = rotate(builder, rotation, key, cos, sin, key_scale)
        spec = replace(spec, query_offset=0, key_offset=0)
    query, key = read_heads(builder, spec, query, "query"), read_heads(builder, spec, key, "key")

    presents = []
    for past, new in zip(pasts, (key, value), strict=True):
        past = builder.cast(past, spec.output_type, builder.compute_type)
        present = lengths.append(past, new) if lengths else builder("Concat", past, new, axis=2)
        presents.append(builder.cast(present, builder.compute_type, spec.output_type))
    key, value = (builder.cast(x, spec.output_type, builder.compute_type) for x in presents)
    diagonals = lengths.make_diagonals() if lengths else ""
    reference = builder.add_input("reference") if spec.has_past_reference else ""
    if reference and spec.causal is Causality.BOTTOM_RIGHT:
        query_count, key_count = (builder.add_scalar_size(x, 2) for x in (query, value))
        rows = builder(
            "Sub", builder.add_scalar_size(reference, 2), builder.add_scalar_size(pasts[0], 2)
        )
        diagonals = make_diagonals(builder, spec, query_count, builder("Add", key_count, rows))
    return builder, [attend(builder, spec, query, key, value, bias, mask, diagonals), *presents]


class _SequenceLengths:
    """Declares the inputs of CacheKind.LENGTHS, and locates each sequence's new rows."""

    def __init__(self, builder: FunctionBuilder, new_values: str) -> None:
        self.builder = builder
        indices = builder.cast(builder.add_input("last_indices"), IndexType.I32, IndexType.I64)
        self.last_rows = builder("Reshape", indices, [-1, 1])
        self.total = builder.add_scalar_size(builder.add_input("reference"), -1)
        self.length = builder.add_scalar_size(new_values, 2)
        first_rows = builder("Sub", builder("Add", self.last_rows, [1]), self.length)
        is_prompt = builder("Equal", self.total, self.length)
        self.first_rows = builder("Where", is_prompt, [0], first_rows)  # [batch, 1]
        self.new_rows = builder("Add", self.first_rows, builder.add_range(self.length))

    def make_diagonals(self) -> str:
        rows = self._select_less(self.new_rows, self.last_rows, self.new_rows, self.last_rows)
        return self.builder("Unsqueeze", rows, axes=[1, 3])

    def append(self, past: str, new: str) -> str:
        """Gathers each present row from the past, the new rows, or a row of zeros after them."""
        builder = self.builder
        past_count = builder.add_scalar_size(past, 2)
        rows = builder.add_range(self._select_less(past_count, self.total, self.total, past_count))
        offsets = builder("Sub", rows, self.first_rows)
        offsets = self._select_less(offsets, self.length, offsets, self.length)
        sources = self._select_less(
            rows, self.first_rows, rows, builder("Add", past_count, offsets)
        )
        table = builder("Pad", builder("Concat", past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
        row_shape = builder(
            "Concat", builder.add_size(new, 1), [1], builder.add_size(new, 3), axis=0
        )
        indices = builder("Expand", builder("Unsqueeze", sources, axes=[1, 3]), row_shape)
        return builder("GatherElements", table, indices, axis=2)

    def _select_less(self, left: str, right: str, if_less: str, otherwise: str) -> str:
        """Opset 11 has no Min or Max of integers."""
        return self.builder("Where", self.builder("Less", left, right), if_less, otherwise)
