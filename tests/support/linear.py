"""One-node models of the ops that have an epilogue, with float64 reference results."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.custom_ops.block_weights import BlockWeight, pack_bits, pack_block_weights
from onnxopt.custom_ops.nodes import pack_gated_panels, pack_panels
from onnxopt.custom_ops.quantization import quantize_weight
from onnxopt.custom_ops.schema import (
    BatchedMatMul,
    ElementType,
    Format,
    InputNorm,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
    ZeroPointType,
    parse_epilogue,
)
from tests.support.affine import (
    make_random_affine_weight,
    pack_affine_weights,
    round_input,
    round_to_uint8,
)
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16

erfc = np.vectorize(math.erfc, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


REFERENCE_OPS = {
    Operation.ADD: np.add,
    Operation.SUB: np.subtract,
    Operation.MUL: np.multiply,
    Operation.DIV: np.divide,
    Operation.RELU: lambda x: np.maximum(x, 0),
    Operation.CLIP: np.clip,
    Operation.LEAKY_RELU: lambda x, alpha: np.where(x < 0, alpha * x, x),
    Operation.SIGMOID: sigmoid,
    Operation.TANH: np.tanh,
    Operation.GELU: lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    Operation.GELU_TANH: lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    Operation.QUICK_GELU: lambda x, alpha: x * sigmoid(alpha * x),
    Operation.SILU: lambda x: x * sigmoid(x),
    Operation.HARD_SIGMOID: lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    Operation.HARD_SWISH: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    Operation.QUANTIZE: round_to_uint8,
}


def make_linear_spec(
    k, n, epilogue="", parameters=(), dtype="f32", output=None, layout="panels", format="float"
):
    element_type = ElementType(dtype)
    ops = parse_epilogue(epilogue, list(parameters))
    output_type = ElementType(output or dtype)
    return Linear(
        k, n, element_type, element_type, output_type, WeightLayout(layout), ops, Format(format)
    )


def with_input_norm(spec, kind, input_type=None, epsilon=2.0**-7):
    input_type = ElementType(input_type or spec.input_type)
    return replace(spec, input_norm=InputNorm(kind), epsilon=epsilon, input_type=input_type)


def make_block_spec(
    k,
    n,
    epilogue="",
    bits=4,
    block_size=32,
    scales="f32",
    zero_points="none",
    int8=False,
    **options,
):
    """`options` are those of `make_linear_spec`. `int8` permits quantizing the input."""
    return replace(
        make_linear_spec(k, n, epilogue, **options),
        format=Format(f"block{bits}"),
        block_size=block_size,
        scale_type=ElementType(scales),
        zero_point_type=ZeroPointType(zero_points),
        may_quantize_input=int8,
    )


def make_random_block_weight(rng, spec):
    """One GEMM's weight, with random padding, and the float64 [K, N] matrix that it stands for."""
    layout, k, n = spec.block_layout, spec.in_features, spec.out_features
    shape, level_count = (n, layout.block_count), 2**layout.bits
    values = rng.integers(0, level_count, (*shape, layout.block_size), np.uint8)
    scales = make_random_values(rng, shape, spec.scale_type, 3 * k**-0.5 / level_count)
    zero_points = {
        ZeroPointType.NONE: None,
        ZeroPointType.U8: rng.integers(0, level_count, shape, np.uint8),
        ZeroPointType.F32: rng.uniform(0, level_count, shape).astype(np.float32),
    }[spec.zero_point_type]
    offsets = level_count // 2 if zero_points is None else zero_points[..., None]
    matrix = (values.astype(np.float64) - offsets) * scales.astype(np.float64)[..., None]
    weight = BlockWeight(pack_bits(values, layout.bits), scales.astype(np.float32), zero_points)
    return weight, matrix.reshape(n, -1)[:, :k].T


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def make_random_operand(rng, shape, op):
    values = make_random_values(rng, shape, op.operand_type)
    if op.operation is Operation.DIV:  # keep divisors away from zero
        return np.asarray(abs(values) + 0.5).astype(values.dtype)
    return values


def get_operand_names(spec):
    return [f"operand_{index}" for index, op in enumerate(spec.epilogue) if op.reads_input]


def make_random_operands(rng, shape, spec, *kinds):
    ops = enumerate(spec.epilogue)
    return {
        f"operand_{i}": make_random_operand(rng, shape, op) for i, op in ops if op.kind in kinds
    }


def apply_epilogue(spec, value, operands, gate=0):
    for index, op in enumerate(spec.epilogue):
        read = [operands[f"operand_{index}"].astype(np.float64)] if op.reads_input else []
        if op.kind is OperandKind.GEMM:
            read = [gate + read[0]]
        value = REFERENCE_OPS[op.operation](value, *read, *op.parameters)
    return value


def make_gemm_inputs(spec, stored, activation_rms=None):
    """For a Linear or Conv: the names of the inputs before the operands, and their constants."""
    if spec.format is Format.FLOAT:
        return ["weight", "x"], {"weight": stored}
    if spec.format.is_block_format or spec.format is Format.AFFINE8:
        pack = pack_block_weights if spec.format.is_block_format else pack_affine_weights
        arrays = pack(stored, spec)
        constants = dict(zip(["weight", "scales", "zero_points"], arrays, strict=False))
        return ["weight", "x", *list(constants)[1:]], constants
    arrays = quantize_weight(stored, spec.quantized_layout, activation_rms)
    constants = dict(zip(["weight", "scales", "smoothing_scales"], arrays, strict=True))
    return ["weight", "x", "scales", "smoothing_scales"], constants


@dataclass
class LinearCase:
    """Its model's inputs are `x` and, for each tensor operand, `operand_<index>`."""

    spec: Linear
    seed: int = 0
    activation_rms: np.ndarray | None = None  # of the input features, for a quantized format

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        k, n = self.spec.in_features, self.spec.out_features
        self.norm_constants = {}
        if self.spec.input_norm is not InputNorm.NONE:
            shape = (1 + (self.spec.input_norm is InputNorm.LAYER), k)
            self.norm_constants["norm"] = make_random_values(rng, shape, ElementType.F32, 0.3, 0.7)
        self.weight = make_random_values(rng, (k, n), self.spec.weight_type, k**-0.5)
        self.columns = make_random_operands(
            rng, (n,), self.spec, OperandKind.COLUMN, OperandKind.GEMM
        )
        if self.spec.is_gated:
            self.second_weight = make_random_values(rng, (k, n), self.spec.weight_type, k**-0.5)
        self.block_weights = None  # or those of AFFINE8
        is_affine = self.spec.format is Format.AFFINE8
        if self.spec.format.is_block_format or is_affine:
            make_weight = make_random_affine_weight if is_affine else make_random_block_weight
            pairs = [make_weight(rng, self.spec) for _ in range(1 + self.spec.is_gated)]
            self.block_weights = [weight for weight, _ in pairs]
            self.weight, self.second_weight = pairs[0][1], pairs[-1][1]

    def make_model(self):
        if self.block_weights:
            stored = self.block_weights
        elif self.spec.is_gated:
            stored = pack_gated_panels(self.weight, self.second_weight)
        elif self.spec.weight_layout is WeightLayout.PANELS:
            stored = pack_panels(self.weight)
        else:
            stored = self.weight.T if self.spec.weight_layout is WeightLayout.NK else self.weight
        names, constants = make_gemm_inputs(self.spec, stored, self.activation_rms)
        names += [*self.norm_constants, *get_operand_names(self.spec)]
        constants |= self.norm_constants | self.columns
        return make_single_node_model(self.spec, names, constants)

    def make_feed(self, *leading, operand_shape=None):
        """Random inputs; tensor operands have the result's shape unless another is given."""
        x = make_random_values(self._rng, (*leading, self.spec.in_features), self.spec.input_type)
        if self.norm_constants:  # each row has its own mean and variance
            x = ((x + 0.5) * self._rng.uniform(0.1, 9, (*leading, 1))).astype(x.dtype)
        shape = (*leading, self.spec.out_features) if operand_shape is None else operand_shape
        return upcast_bfloat16(
            {"x": x, **make_random_operands(self._rng, shape, self.spec, OperandKind.TENSOR)}
        )

    def compute_expected(self, feed):
        x = round_input(self.spec, feed["x"])
        if self.norm_constants:
            scale, *bias = self.norm_constants["norm"]
            x = x - x.mean(-1, keepdims=True) if bias else x
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.epsilon) * scale + sum(bias)
        with np.errstate(all="ignore"):
            second = x @ self.second_weight.astype(np.float64) if self.spec.is_gated else 0
            return apply_epilogue(
                self.spec, x @ self.weight.astype(np.float64), self.columns | feed, second
            )


@dataclass
class BatchedMatMulCase:
    """Its model's inputs are `left`, `right` and, for each tensor operand, `operand_<index>`."""

    spec: BatchedMatMul
    seed: int = 0

    def __post_init__(self):
        self._rng = np.random.default_rng(self.seed)

    def make_model(self):
        return make_single_node_model(
            self.spec, ["left", "right", *get_operand_names(self.spec)], {}
        )

    def make_feed(self, batch, m, k, n, right_batch=None, operand_shape=None):
        """`batch` and `right_batch` are the leading axes of the two operands."""
        right_batch = batch if right_batch is None else right_batch
        rng, element_type = self._rng, self.spec.input_type
        matrix = (n, k) if self.spec.transpose_right else (k, n)
        output_shape = (*np.broadcast_shapes(batch, right_batch), m, n)
        shape = output_shape if operand_shape is None else operand_shape
        feed = {
            "left": make_random_values(rng, (*batch, m, k), element_type),
            "right": make_random_values(
                rng, (*right_batch, *matrix), element_type, max(k, 1) ** -0.5
            ),
        }
        return upcast_bfloat16(
            feed | make_random_operands(rng, shape, self.spec, OperandKind.TENSOR)
        )

    def compute_expected(self, feed):
        left, right = (feed[name].astype(np.float64) for name in ("left", "right"))
        with np.errstate(all="ignore"):
            return apply_epilogue(
                self.spec, left @ (right.mT if self.spec.transpose_right else right), feed
            )
