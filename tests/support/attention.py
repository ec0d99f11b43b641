"""One-node Attention models with reference results."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import Attention, Causality, HeadLayout, MaskKind
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16

LOWEST = float(np.finfo(np.float32).min)
PADDINGS = ("none", "right", "left", "gaps", "empty")
TABLE_ROWS = 11


@dataclass
class AttentionCase:
    """Its model has inputs `query`, `key`, `value` and, if the node does, `bias`, `tables`,
    `indices` and `mask`.
    """

    spec: Attention
    seed: int = 0

    def __post_init__(self):
        self._rng = np.random.default_rng(self.seed)

    def make_model(self):
        names = ["query", "key", "value", *["bias"] * self.spec.has_bias]
        names += ["tables", "indices"] * self.spec.is_disentangled
        return make_single_node_model(self.spec, names + ["mask"] * (self.spec.mask != "none"), {})

    def make_feed(self, batch, queries, keys, bias_shape=None, mask_shape=None):
        """Merged inputs have extra columns. Successive rows of the mask take each padding."""
        spec, feed = self.spec, {}
        for role, length in ("query", queries), ("key", keys), ("value", keys):
            layout, heads, offset = self._get_placement(role)
            merged = (batch, length, offset + heads * spec.head_size + 8)
            shape = (
                merged if layout is HeadLayout.MERGED else (batch, heads, length, spec.head_size)
            )
            feed[role] = make_random_values(self._rng, shape, spec.output_type)
        if spec.has_bias:
            shape = (1, spec.heads, queries, keys) if bias_shape is None else bias_shape
            feed["bias"] = make_random_values(self._rng, shape, spec.output_type)
        if spec.is_disentangled:
            shape, width = (2, spec.heads, TABLE_ROWS, spec.head_size), 2 * (queries * 2 // 3) + 1
            feed["tables"] = make_random_values(self._rng, shape, spec.output_type)
            feed["indices"] = self._rng.integers(-TABLE_ROWS, TABLE_ROWS, (2, width), np.int32)
        if spec.mask is not MaskKind.NONE:
            default_shape = (
                (batch, 1, queries, keys) if spec.mask is MaskKind.FULL else (batch, keys)
            )
            feed["mask"] = self._make_mask(default_shape if mask_shape is None else mask_shape)
        return upcast_bfloat16(feed)

    def compute_expected(self, feed, diagonals=None):
        """In float64, but for the fills: they absorb a score, or overflow, as in float32."""
        spec = self.spec
        query, key, value = (self._read_heads(feed, role) for role in ("query", "key", "value"))
        queries = query.shape[2]
        keys = key.shape[2]
        with np.errstate(all="ignore"):
            scores = spec.scale * query @ key.mT
            if spec.softcap:
                scores = spec.softcap * np.tanh(scores / spec.softcap)
            scores = scores + feed.get("bias", 0)
            if spec.is_disentangled:
                scores = scores + self.compute_position_bias(feed)
            shift = keys - queries if spec.causal is Causality.BOTTOM_RIGHT else 0
            diagonals = np.arange(queries) + shift if diagonals is None else diagonals
            distances = diagonals[..., None] - np.arange(keys)
            is_masked = (distances < 0) & (spec.causal is not Causality.NONE)
            if spec.sliding_window:
                is_masked |= abs(distances) >= spec.sliding_window
            mask = feed.get("mask")
            if spec.mask in (MaskKind.KEYS, MaskKind.KEY_WEIGHTS):
                mask = mask[:, None, None, :keys]
            if spec.mask in (MaskKind.KEYS, MaskKind.FULL):
                is_masked = is_masked | (mask == 0)
            if spec.masks_queries:
                is_masked = is_masked | (mask.mT == 0)
            filled = spec.fill if spec.fill_replaces else np.float32(scores + spec.fill)
            scores = np.where(is_masked, filled, scores)
            if spec.mask is MaskKind.KEY_WEIGHTS:
                added = (1 - mask.astype(np.float32)) * np.float32(spec.weight_fill)
                scores = np.where(added == 0, scores, np.float32(scores + added))
            weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
            weights /= weights.sum(-1, keepdims=True)
            if spec.zeros_nan_rows:
                is_masked_row = (scores == -np.inf).all(-1, keepdims=True)
                is_zeroed = is_masked_row if spec.zeros_only_masked_rows else np.isnan(weights)
                weights = np.where(is_zeroed, 0, weights)
            result = weights @ value
        if spec.output_layout is HeadLayout.SPLIT:
            return result
        merged = result.swapaxes(1, 2).reshape(len(result), queries, spec.heads * spec.head_size)
        return merged.reshape(len(query), -1, merged.shape[2]) if spec.keeps_query_batch else merged

    def compute_position_bias(self, feed):
        query, key = (self.split_heads(feed, role) for role in ("query", "key"))
        rows, columns = np.indices((query.shape[2], key.shape[2]))
        max_distance = feed["indices"].shape[1] // 2
        distances = np.clip(rows - columns, -max_distance, max_distance)
        indices, tables = feed["indices"][:, distances + max_distance], np.float64(feed["tables"])
        by_query = (query @ tables[0].mT)[:, :, rows, indices[0]]
        return self.spec.scale * (by_query + (key @ tables[1].mT)[:, :, columns, indices[1]])

    def _get_placement(self, role):
        heads = self.spec.heads if role == "query" else self.spec.key_value_heads
        return getattr(self.spec, f"{role}_layout"), heads, getattr(self.spec, f"{role}_offset")

    def _read_heads(self, feed, role):
        heads = self.split_heads(feed, role)
        return heads.repeat(self.spec.heads // heads.shape[1], axis=1)

    def split_heads(self, feed, role):
        layout, heads, offset = self._get_placement(role)
        x, size = feed[role].astype(np.float64), self.spec.head_size
        if layout is HeadLayout.MERGED:
            x = (
                x[..., offset : offset + heads * size]
                .reshape(*x.shape[:2], heads, size)
                .swapaxes(1, 2)
            )
        return x

    def _make_mask(self, shape):
        mask, position = np.zeros(shape, bool), np.arange(shape[-1])
        for count, row in enumerate(np.ndindex(*shape[:-1])):
            boundary, gaps = self._rng.integers(shape[-1] + 1), self._rng.random(shape[-1]) < 0.6
            patterns = True, position < boundary, position >= boundary, gaps, False
            mask[row] = patterns[(count + self.seed) % len(PADDINGS)]
        return mask.astype(to_numpy_dtype(self.spec.mask_type))
