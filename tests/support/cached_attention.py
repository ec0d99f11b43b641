"""One-node CachedAttention and RotaryTables models, with float64 reference results."""

from dataclasses import dataclass, fields, replace

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    Attention,
    CachedAttention,
    CacheKind,
    Causality,
    ElementType,
    HeadLayout,
    IndexType,
    MaskIndexing,
    MaskKind,
    RotaryTables,
    TableSource,
)
from tests.support.attention import LOWEST, AttentionCase
from tests.support.rotary import RotaryCase
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16

OUTPUTS = "y", "present_key", "present_value"
TABLE_ROWS = 1200  # of cos and sin, with CacheKind.LENGTHS


def make_cached_spec(cache="concat", dtype="f32", heads=(6, 2), head_size=16, **options):
    """Causal, and with a key mask where the cache kind needs one."""
    defaults = {"causal": Causality.BOTTOM_RIGHT, "fill": LOWEST}
    if cache == CacheKind.CONCAT_OR_SHARED:
        defaults |= {"mask": MaskKind.KEYS, "mask_type": IndexType.I64}
        defaults |= {"mask_indexing": MaskIndexing.FLAT}
    if cache == CacheKind.LENGTHS:
        defaults |= {"fill": -np.inf, "fill_replaces": True}
    options = defaults | options | {"cache": CacheKind(cache)}
    return CachedAttention(ElementType(dtype), *heads, head_size, head_size**-0.5, **options)


@dataclass
class CachedAttentionCase:
    spec: CachedAttention
    seed: int = 0

    def __post_init__(self):
        spec, self._rng = self.spec, np.random.default_rng(self.seed)
        self._attention = AttentionCase(
            Attention(**{field.name: getattr(spec, field.name) for field in fields(Attention)}),
            self.seed,
        )
        self.constants = {}
        if spec.rotary_size and spec.cache is CacheKind.LENGTHS:
            self.constants |= self._make_tables(TABLE_ROWS)
        if spec.has_norm:
            shape = spec.heads + spec.key_value_heads, spec.head_size
            self.constants["scale"] = make_random_values(self._rng, shape, ElementType.F32)

    def make_model(self):
        spec = self.spec
        names = [
            *("query", "key", "value"),
            *["bias"] * spec.has_bias,
            *["mask"] * (spec.mask is not MaskKind.NONE),
            *("past_key", "past_value"),
            *["last_indices", "reference"] * (spec.cache is CacheKind.LENGTHS),
            *["cos", "sin"] * bool(spec.rotary_size),
            *["scale"] * spec.has_norm,
        ]
        return make_single_node_model(spec, names, self.constants, OUTPUTS)

    def make_feed(self, batch, length, past_length, capacity=None):
        """With a `capacity`, the past has that many rows. With LENGTHS, sequences differ."""
        spec, keys = self.spec, past_length + length
        bias_shape = 1, spec.heads, length, keys
        mask_shape = (batch, 1, length, keys) if spec.mask is MaskKind.FULL else (batch, keys)
        feed = self._attention.make_feed(batch, length, length, bias_shape, mask_shape)
        shape = batch, spec.key_value_heads, capacity or past_length, spec.head_size
        for name in "past_key", "past_value":
            feed[name] = make_random_values(self._rng, shape, spec.output_type)
        if spec.cache is CacheKind.LENGTHS:
            counts = self._rng.integers(length if past_length else min(length, 1), keys + 1, batch)
            counts[:1] = keys
            feed["last_indices"] = (counts - 1).astype(np.int32)
            feed["reference"] = np.zeros((batch, keys), to_numpy_dtype(spec.reference_type))
        elif spec.rotary_size:
            feed |= self._make_tables(batch, length)
        return upcast_bfloat16(feed)

    def compute_expected(self, feed):
        return self.compute_outputs(feed)[0]

    def compute_outputs(self, feed, is_in_place=False):
        spec, feed = self.spec, feed | self.constants
        batch, _, length, _ = self._attention.split_heads(feed, "value").shape
        past_rows, diagonals = feed["past_key"].shape[2], None
        if spec.cache is CacheKind.LENGTHS:
            total, last_rows = feed["reference"].shape[-1], feed["last_indices"][:, None]
            keys = present_rows = max(total, past_rows)
            new_rows = (last_rows + 1 - length) * (total != length) + np.arange(length)
            diagonals = np.minimum(new_rows, last_rows)[:, None]
            if spec.rotary_size:
                feed |= {name: feed[name][new_rows] for name in ("cos", "sin")}
        else:
            keys = feed["mask"].shape[1] if is_in_place else past_rows + length
            present_rows = max(keys, past_rows)
            new_rows = np.tile(np.arange(keys - length, keys), (batch, 1))

        heads = {role: self._read_rotated_heads(feed, role) for role in ("query", "key", "value")}
        presents = []
        for role in "key", "value":
            past = feed[f"past_{role}"].astype(np.float64)
            present = np.zeros((*past.shape[:2], present_rows, spec.head_size))
            heads[role], new = present.copy(), heads[role]
            for sequence, rows in enumerate(new_rows):
                first = rows[0] if length else past_rows
                heads[role][sequence, :, :first] = past[sequence, :, :first]
                heads[role][sequence, :, first : first + length] = new[sequence]
                end = first + length if is_in_place else present_rows
                if is_in_place:
                    present[sequence] = past[sequence]
                present[sequence, :, :end] = heads[role][sequence, :, :end]
            heads[role] = heads[role][:, :, :keys]
            presents.append(present)
        split = {f"{role}_layout": HeadLayout.SPLIT for role in heads}
        attention = AttentionCase(replace(self._attention.spec, **split))
        return [attention.compute_expected(feed | heads, diagonals), *presents]

    def _read_rotated_heads(self, feed, role):
        spec, rotation = self.spec, self.spec.key_rotation
        if role == "value" or not rotation:
            return self._attention.split_heads(feed, role)
        if role == "query":
            rotation = replace(rotation, heads=spec.heads, offset=spec.query_offset)
        case = RotaryCase(rotation)
        if spec.has_norm:
            case.scale = np.split(feed["scale"], [spec.heads])[role == "key"]
        rotated = case.compute_expected(feed | {"x": feed[role]})
        return rotated.reshape(*rotated.shape[:2], rotation.heads, spec.head_size).swapaxes(1, 2)

    def _make_tables(self, *rows):
        angles = self._rng.uniform(-4, 4, (*rows, self.spec.key_rotation.table_width))
        dtype = to_numpy_dtype(self.spec.table_type)
        return {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}


CACHED_SPECS = {
    "concat": make_cached_spec(key_offset=8, value_offset=24),
    "split with bias": make_cached_spec(
        heads=(2, 2),
        causal=Causality.NONE,
        has_bias=True,
        mask=MaskKind.FULL,
        **{f"{role}_layout": HeadLayout.SPLIT for role in ("query", "key", "value", "output")},
    ),
    "llama": make_cached_spec(
        "concat_or_shared", heads=(9, 3), head_size=64, rotary_size=64, has_half_tables=True
    ),
    "gemma": make_cached_spec(
        "concat_or_shared",
        heads=(2, 1),
        head_size=256,
        rotary_size=256,
        sliding_window=37,
        softcap=2.0,
    ),
    "qwen": make_cached_spec(
        "concat_or_shared",
        "f16",
        head_size=32,
        rotary_size=32,
        query_offset=8,
        has_norm=True,
        epsilon=0.25,
    ),
    "lengths": make_cached_spec("lengths", heads=(10, 1), head_size=24),
    "lengths with rotary": make_cached_spec(
        "lengths",
        "f16",
        rotary_size=8,
        table_type=ElementType.F16,
        is_interleaved=True,
        has_half_tables=True,
        sliding_window=3,
    ),
}


@dataclass
class RotaryTablesCase:
    spec: RotaryTables
    row_count: int = 100_000  # bounds the positions

    def __post_init__(self):
        spec, rng = self.spec, np.random.default_rng(0)
        if spec.source is TableSource.LOOKUP:
            self.row_count = min(self.row_count, 50)
            shape = self.row_count, spec.width
            names = "cos_table", "sin_table"
            self.constants = {n: make_random_values(rng, shape, spec.output_type) for n in names}
        else:
            self.constants = {"frequencies": np.geomspace(1, 1e-5, spec.width, dtype=np.float32)}

    def make_model(self):
        names = ["positions", *self.constants]
        return make_single_node_model(self.spec, names, self.constants, ("y", "sin"))

    def make_feed(self, *shape):
        positions = np.random.default_rng(1).integers(-self.row_count, self.row_count, shape)
        return {"positions": positions.astype(to_numpy_dtype(self.spec.position_type))}

    def compute_expected(self, feed):
        return self.compute_outputs(feed)[0]

    def compute_outputs(self, feed):
        positions = feed["positions"]
        if self.spec.source is TableSource.LOOKUP:
            return [table[positions].astype(np.float64) for table in self.constants.values()]
        angles = positions.astype(np.float32)[..., None] * self.constants["frequencies"]
        return [self.spec.scale * f(angles.astype(np.float64)) for f in (np.cos, np.sin)]


ROTARY_TABLES_SPECS = {
    "frequencies": RotaryTables(TableSource.FREQUENCIES, 70, IndexType.I64, ElementType.F32),
    "scaled": RotaryTables(TableSource.FREQUENCIES, 4, IndexType.I32, ElementType.F16, 1.25),
    "lookup": RotaryTables(TableSource.LOOKUP, 6, IndexType.I64, ElementType.F16),
}
