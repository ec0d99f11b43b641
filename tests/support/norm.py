"""One-node Norm models with float64 reference results."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import ElementType, Norm, NormKind, TermKind, parse_terms
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16

TABLE_ROWS = 300


def make_norm_spec(features, terms="tensor.f32", kind="layer", output=None, epsilon=1e-5, **flags):
    parsed = parse_terms(terms)
    dtype = ElementType(output or parsed[0].element_type)
    return Norm(NormKind(kind), features, epsilon, parsed, dtype, dtype, **flags)


@dataclass
class NormCase:
    """Its model has an input `term_<i>` for each tensor, and for each lookup's indices."""

    spec: Norm
    seed: int = 0

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        spec, self.constants, self._names = self.spec, {}, []
        for i, term in enumerate(spec.terms):
            if term.kind is not TermKind.TENSOR:
                shape = TABLE_ROWS, spec.features
                self.constants[f"table_{i}"] = make_random_values(rng, shape, term.element_type)
                self._names.append(f"table_{i}")
            if term.kind is not TermKind.POSITION:
                self._names.append(f"term_{i}")
        for name in ["scale"] * spec.has_scale + ["bias"] * spec.has_bias:
            self.constants[name] = make_random_values(
                rng, spec.features, spec.parameter_type, 0.3, 1.0
            )
            self._names.append(name)

    def make_model(self):
        return make_single_node_model(self.spec, self._names, self.constants)

    def make_feed(self, *leading, scale=1.0, mean=0.0, shapes=None):
        """`shapes` gives other leading axes for some terms, by their index."""
        feed = {}
        for i, term in enumerate(self.spec.terms):
            axes = (shapes or {}).get(i, leading)
            if term.kind is TermKind.TENSOR:
                shape = (*axes, self.spec.features)
                feed[f"term_{i}"] = make_random_values(
                    self._rng, shape, term.element_type, scale, mean
                )
            elif term.kind is TermKind.LOOKUP:
                indices = self._rng.integers(-TABLE_ROWS, TABLE_ROWS, axes)
                feed[f"term_{i}"] = np.asarray(indices, to_numpy_dtype(term.index_type))
        return upcast_bfloat16(feed)

    def compute_expected_sum(self, feed):
        total = 0
        for i, term in sorted(enumerate(self.spec.terms), key=lambda t: t[1].kind == "position"):
            table, values = self.constants.get(f"table_{i}"), feed.get(f"term_{i}")
            rows = np.arange(total.shape[-2]) if term.kind is TermKind.POSITION else values
            total = total + (values if table is None else table[rows]).astype(np.float64)
        return total

    def compute_expected(self, feed):
        x = self.compute_expected_sum(feed)
        with np.errstate(all="ignore"):
            if self.spec.kind is NormKind.LAYER:
                x = x - x.mean(-1, keepdims=True)
            if self.spec.kind is NormKind.SOFTMAX:
                x = np.exp(x - x.max(-1, keepdims=True))
                x = x / x.sum(-1, keepdims=True)
            elif self.spec.kind is NormKind.L2:
                x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), self.spec.epsilon)
            else:
                x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.epsilon)
        scale, bias = self.constants.get("scale", 1), self.constants.get("bias", 0)
        return x * np.float64(scale) + np.float64(bias)
