"""One-node models of GroupNorm, with a float64 reference result."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.schema import ElementType, GroupNorm, OperandKind, parse_epilogue
from tests.support.linear import apply_epilogue, get_operand_names, make_random_operands
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16


def make_group_norm_spec(channels, groups, epilogue="", dtype="f32", output=None, addend=None):
    """`addend` is the type of one whose channels start at column 3."""
    options = (
        {"has_addend": True, "addend_type": ElementType(addend), "addend_offset": 3}
        if addend
        else {}
    )
    types = ElementType(dtype), ElementType(output or dtype)
    ops = parse_epilogue(epilogue, [])
    return GroupNorm(channels, groups, 2.0**-10, *types, epilogue=ops, **options)


@dataclass
class GroupNormCase:
    spec: GroupNorm
    seed: int = 0

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        shape = (self.spec.channels,)
        self.parameters = make_random_values(rng, (2, *shape), ElementType.F32)
        self.columns = make_random_operands(rng, shape, self.spec, OperandKind.COLUMN)

    def make_model(self):
        names = ["x", "parameters", *["addend"] * self.spec.has_addend]
        names += get_operand_names(self.spec)
        constants = {"parameters": self.parameters, **self.columns}
        return make_single_node_model(self.spec, names, constants)

    def make_feed(self, batch, *sizes, mean=0.0, addend_rows=None):
        """Each sample and channel has its own mean, so that statistics cannot be exchanged."""
        spec, rng = self.spec, self._rng
        shape = batch, *sizes, spec.channels
        means = mean + rng.standard_normal((batch, *[1] * len(sizes), spec.channels))
        feed = {"x": make_random_values(rng, shape, spec.input_type, mean=means)}
        if spec.has_addend:
            addend_shape = addend_rows or batch, spec.addend_offset + spec.channels + 2
            feed["addend"] = make_random_values(rng, addend_shape, spec.addend_type)
        return upcast_bfloat16(feed | make_random_operands(rng, shape, spec, OperandKind.TENSOR))

    def compute_expected(self, feed):
        spec, shape = self.spec, feed["x"].shape
        if feed["x"].size == 0:
            return np.empty(shape)
        x = feed["x"].astype(np.float64).reshape(shape[0], -1, spec.channels)
        if spec.has_addend:
            x = x + feed["addend"][:, None, spec.addend_offset :][..., : spec.channels]
        x = x.reshape(*x.shape[:2], spec.groups, -1)
        with np.errstate(all="ignore"):
            deviations = x - x.mean((1, 3), keepdims=True)
            normalized = deviations / np.sqrt(x.var((1, 3), keepdims=True) + spec.epsilon)
            scale, bias = self.parameters
            return apply_epilogue(
                spec, normalized.reshape(shape) * scale + bias, self.columns | feed
            )


def make_extreme_feeds(case, *shape):
    """A mean of 10^5 deviations, an outlier as the first value, and non-finite values."""
    feeds = [case.make_feed(*shape, mean=1e5), case.make_feed(*shape), case.make_feed(*shape)]
    feeds[1]["x"].flat[0] = 1e4
    feeds[2]["x"].flat[[0, -1]] = np.inf, np.nan
    return feeds
