"""The formulas by which exporters decompose LayerNorm and RMSNorm.

The patterns bind `x` and `epsilon`, and may bind `scale`, `bias`, and the `count` or
`inverse_count` of a sum. Axes and shapes are the rule's to check.
"""

import math
from functools import reduce
from operator import or_

from onnxopt.custom_ops.schema import NormKind

from ...ir.graph import MatchFailure
from ...ir.pattern import Match, Pattern, Scalar, Var, op

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool")
COUNT_TOLERANCE = 1e-7  # one float32 rounding of 1 / count

X, SCALE, BIAS = Var("x"), Var("scale"), Var("bias")


def allow_reshape(pattern: Pattern) -> Pattern:
    """Flax drops the reduced axis from its statistics, and inserts it again."""
    return reduce(or_, (op(op_type, pattern) for op_type in RESHAPES), pattern)


def _divide_by_count(total: Pattern) -> Pattern:
    total = allow_reshape(total)
    return op("Div", total, Scalar("count")) | op("Mul", total, Scalar("inverse_count"))


def _make_mean(value: Pattern) -> Pattern:
    pooled = op("GlobalAveragePool", value)  # tf2onnx's ReduceMean over the last of three axes
    return op("ReduceMean", value) | pooled | _divide_by_count(op("ReduceSum", value))


def _make_square(name: str, value: Pattern) -> Pattern:
    base = Var(name, value)
    return op("Pow", base, 2) | op("Mul", base, base)


def _make_mean_square(value: Pattern) -> Pattern:
    return _make_mean(_make_square("base", value)) | _divide_by_count(op("ReduceSumSquare", value))


MEAN = allow_reshape(_make_mean(X))
DEVIATION = op("Sub", X, MEAN)  # exporters may compute it twice
MOMENT_DIFFERENCE = op("Sub", allow_reshape(_make_mean_square(X)), _make_square("mean", MEAN))
VARIANCE = allow_reshape(
    _make_mean_square(DEVIATION)
    | MOMENT_DIFFERENCE
    | op("Max", MOMENT_DIFFERENCE, 0)
    | op("Max", 0, MOMENT_DIFFERENCE)
    | op("Relu", MOMENT_DIFFERENCE)
)


def _make_std_and_factor(variance: Pattern) -> tuple[Pattern, Pattern]:
    """`sqrt(variance + epsilon)`, and its reciprocal, times the scale or not."""
    total = op("Add", variance, Scalar("epsilon"))
    std = op("Sqrt", total) | op("Pow", total, 0.5)
    inverse_std = op("Pow", total, -0.5) | op("Reciprocal", std) | op("Div", 1, std)
    return std, inverse_std | op("Mul", inverse_std, SCALE)


def _make_quotient(numerator: Pattern, variance: Pattern) -> Pattern:
    std, factor = _make_std_and_factor(variance)
    return op("Div", numerator, std) | op("Mul", numerator, factor)


def _make_distributed_layer_norm() -> Pattern:
    """`x * factor + (bias - mean * factor)`, as in TensorFlow's batch_normalization."""
    factor = Var("factor", _make_std_and_factor(VARIANCE)[1])
    shift = op("Mul", op("Neg", MEAN), factor)
    offset = op("Sub", BIAS, op("Mul", MEAN, factor)) | shift | op("Add", shift, BIAS)
    return op("Add", op("Mul", X, factor), offset)


DECOMPOSED_PATTERNS = {
    NormKind.LAYER: _make_quotient(DEVIATION, VARIANCE) | _make_distributed_layer_norm(),
    NormKind.RMS: _make_quotient(X, allow_reshape(_make_mean_square(X))),
}


def require_mean_count(match: Match, features: int) -> None:
    """Each sum must be divided by its number of terms."""
    count = match.scalars.get("count", features)
    inverse_count = match.scalars.get("inverse_count", 1 / features)
    if count != features or not math.isclose(inverse_count * features, 1, rel_tol=COUNT_TOLERANCE):
        raise MatchFailure(f"a sum is not divided by features={features}")
