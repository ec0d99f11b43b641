"""One-node models of the token ops, with float64 reference results."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import (
    ElementType,
    GatherRows,
    IndexType,
    MaskExpansion,
    MaskRows,
    MaskType,
    PrependTokens,
    TokenPool,
    TokenPoolKind,
    View,
    parse_view_target,
)
from tests.support.single_node import (
    SingleInputCase,
    make_random_values,
    make_single_node_model,
    upcast_bfloat16,
)


def make_view_spec(target="axis.1,inferred.0,size.3", input_rank=3, dtype="f32"):
    return View(ElementType(dtype), parse_view_target(target), input_rank)


def make_token_pool_spec(kind, features=37, dtype="f32", mask="i64", expansion="none", **options):
    types = ElementType(dtype), ElementType(options.pop("output", dtype))
    options |= {"mask_type": MaskType(mask), "mask_expansion": MaskExpansion(expansion)}
    return TokenPool(TokenPoolKind(kind), features, *types, **options)


class ViewCase(SingleInputCase):
    def compute_expected(self, feed):
        x = feed["x"]
        shape = np.where(np.array(x.shape) == 0, 1, x.shape)  # -1 needs a nonempty array
        sizes = {"size": lambda v: v, "axis": lambda v: shape[v], "inferred": lambda v: -1}
        target = np.empty(shape).reshape([sizes[a.kind](a.value) for a in self.spec.target]).shape
        copied = [x.shape[a.value] if a.kind == "axis" else None for a in self.spec.target]
        return x.reshape([t if c is None else c for t, c in zip(target, copied, strict=True)])


@dataclass
class DynamicViewCase(SingleInputCase):
    sizes: tuple | None = None  # None makes them a model input

    def make_model(self):
        constants = {} if self.sizes is None else {"sizes": np.int64(self.sizes)}
        return make_single_node_model(self.spec, ["sizes", "x"], constants)

    def compute_expected(self, feed):
        x = feed["x"]
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(self.sizes)])


@dataclass
class GatherRowsCase:
    spec: GatherRows

    def make_model(self):
        return make_single_node_model(self.spec, ["indices", "x"], {})

    def make_feed(self, batch, *indices_shape):
        spec, rng = self.spec, np.random.default_rng(0)
        x = make_random_values(rng, (batch * spec.row_count, spec.row_size), spec.output_type)
        indices = rng.integers(-spec.row_count, spec.row_count, indices_shape, np.int32)
        return upcast_bfloat16({"indices": indices, "x": x})

    def compute_expected(self, feed):
        spec, (first, *inner, last) = self.spec, feed["indices"].shape
        rows = feed["x"].reshape(-1, spec.row_count, spec.row_size)[:, feed["indices"]]
        return rows.reshape(len(rows) * first, *inner, last * spec.row_size)


@dataclass
class PrependTokensCase:
    spec: PrependTokens

    def __post_init__(self):
        self._rng, shape = np.random.default_rng(0), (self.spec.token_count, self.spec.features)
        self.prefix = make_random_values(self._rng, shape, self.spec.output_type)

    def make_model(self):
        return make_single_node_model(self.spec, ["prefix", "x"], {"prefix": self.prefix})

    def make_feed(self, batch, length):
        shape = batch, length, self.spec.features
        return upcast_bfloat16({"x": make_random_values(self._rng, shape, self.spec.output_type)})

    def compute_expected(self, feed):
        prefix = np.broadcast_to(self.prefix, (len(feed["x"]), *self.prefix.shape))
        return np.concatenate([prefix.astype(np.float64), feed["x"]], axis=1)


@dataclass
class MaskRowsCase:
    spec: MaskRows

    def __post_init__(self):
        self._rng = np.random.default_rng(0)

    def make_model(self):
        return make_single_node_model(self.spec, ["x", "mask"], {})

    def make_feed(self, batch, length, mask_shape=None):
        """The mask has values other than 0 and 1, and a masked row is NaN."""
        x = make_random_values(
            self._rng, (batch, length, self.spec.features), self.spec.output_type
        )
        mask = self._rng.choice([0, 0, 0.5, 1, -2], mask_shape or (batch, length))
        mask = mask.astype(to_numpy_dtype(self.spec.mask_type))
        if not mask_shape:
            x[mask == 0] = np.nan
        return upcast_bfloat16({"x": x, "mask": mask})

    def compute_expected(self, feed):
        return np.where(feed["mask"][..., None] != 0, feed["x"].astype(np.float64), 0)


@dataclass
class TokenPoolCase:
    spec: TokenPool

    def __post_init__(self):
        self._rng = np.random.default_rng(0)

    def make_model(self):
        names = ["x", "mask" if self.spec.has_mask else "index", "reference"]
        names = names[: len(self.spec.input_types) - 1]
        return make_single_node_model(self.spec, names, {})

    def make_feed(self, batch, length, mask_shape=None):
        """A float mask is soft. Of several sequences, the last is fully masked."""
        spec, shape = self.spec, mask_shape or (batch, length)
        feed = {"x": make_random_values(self._rng, (batch, length, spec.features), spec.input_type)}
        if spec.kind is TokenPoolKind.INDEX:
            feed["index"] = self._rng.integers(-length, max(length, 1), shape[0])
        if spec.has_mask:
            mask = 1.0 * (self._rng.random(shape) < 0.7)
            if spec.mask_type in (MaskType.F32, MaskType.F16):
                mask *= self._rng.uniform(0.1, 1, shape)
            mask[1:][-1:] = 0
            feed["mask"] = mask.astype(to_numpy_dtype(spec.mask_type))
        if spec.mask_expansion is MaskExpansion.REFERENCE:
            feed["reference"] = np.zeros((1, length), to_numpy_dtype(spec.reference_type))
        return upcast_bfloat16(feed)

    def compute_expected(self, feed):
        spec, x = self.spec, feed["x"].astype(np.float64)
        if spec.kind is TokenPoolKind.POSITION:
            return x[:, spec.position]
        if spec.kind is TokenPoolKind.INDEX:
            return x[np.arange(len(feed["index"])) * (len(x) > 1), feed["index"]]
        if spec.kind is TokenPoolKind.MEAN:
            return x.sum(1) / max(x.shape[1], 1)
        mask = feed["mask"].astype(np.float64)[..., None]
        if spec.kind is TokenPoolKind.MASKED_MAX:
            return np.where(mask != 0, x, spec.fill).max(1, initial=-np.inf)
        masked = x * mask if spec.kind is TokenPoolKind.MASKED_MEAN else np.where(mask != 0, x, 0)
        if spec.mask_expansion is not MaskExpansion.NONE:
            mask = mask * np.ones((x.shape[1], 1))
        with np.errstate(invalid="ignore"):
            return masked.sum(1) / np.maximum(mask.sum(1), spec.min_count)


TOKEN_POOL_SPECS = {
    "first": make_token_pool_spec("position", dtype="f16", output="f32"),
    "from the end": make_token_pool_spec("position", position=-1, dtype="f16", output="f32"),
    "mean": make_token_pool_spec("mean", dtype="bf16"),
    "index": make_token_pool_spec("index"),
    "masked mean": make_token_pool_spec("masked_mean", 64, "f16", "i64", "tokens", min_count=1e-9),
    "soft mask": make_token_pool_spec("masked_mean", 1, "f16", "f16", "reference", min_count=0.5),
    "selected mean": make_token_pool_spec("selected_mean", mask="f32"),
    "int32 mask": make_token_pool_spec("masked_max", mask="i32"),
    "masked max": make_token_pool_spec("masked_max", mask="bool", fill=-0.5),
}
COPY_CASES = {
    "view": (ViewCase(make_view_spec()), [(2, 5, 6), (1, 1, 3), (4, 0, 3), (64, 96, 12)]),
    "scalar view": (ViewCase(make_view_spec("", 2, "f16")), [(1, 1)]),
    **{
        f"gathered rows of {dtype}": (
            GatherRowsCase(GatherRows(ElementType(dtype), row_count, row_size)),
            [(3, 4, 5, 2), (0, 2, 1), (1, 1, 1), (2, 9, 31)],
        )
        for dtype, row_count, row_size in [("f32", 7, 96), ("f16", 40, 5)]
    },
    **{
        f"prefix of {dtype}": (
            PrependTokensCase(PrependTokens(ElementType(dtype), count, features)),
            [(3, 5), (2, 0), (0, 2), (1, 70)],
        )
        for dtype, count, features in [("f32", 1, 64), ("f16", 2, 5)]
    },
    **{
        f"{dtype} rows by {mask} mask": (
            MaskRowsCase(MaskRows(ElementType(dtype), features, IndexType(mask))),
            [(3, 70), (2, 0), (0, 2), (3, 5, (1, 5)), (3, 5, (3, 1)), (1, 1, (4, 6))],
        )
        for dtype, features, mask in [
            ("f32", 64, "i64"),
            ("f16", 5, "bool"),
            ("bf16", 8, "f32"),
            ("f32", 1, "i32"),
        ]
    },
}


def make_token_pool_feeds(case):
    """With broadcast masks, an empty batch, and one sequence with a NaN."""
    feeds = [case.make_feed(*sizes) for sizes in [(1, 1), (3, 70), (0, 2), (3, 6), (3, 5, (1, 5))]]
    feeds[3]["x"][0, :, 0] = np.nan
    feeds += [case.make_feed(3, 5, (3, 1)), case.make_feed(1, 5, (3, 5))]
    if not case.spec.reads_one_token:
        feeds += [case.make_feed(2, 0), case.make_feed(2, 1, (2, 4))]
    return feeds
