"""Every pattern variant of an activation fuses; lookalikes do not."""

import math

import numpy as np
import pytest

from tests.support.builder import Builder
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_standard_ops,
    rewrite_and_verify,
)

ROOT_2, TANH_SCALE = math.sqrt(2), math.sqrt(2 / math.pi)


class Value:
    """Writes nodes with Python's operators."""

    def __init__(self, builder, name):
        self.builder, self.name = builder, name

    def op(self, op_type, *others, **attributes):
        return self.apply(op_type, self, *others, **attributes)

    def apply(self, op_type, *operands, **attributes):
        names = (x.name if isinstance(x, Value) else x for x in operands)
        return Value(self.builder, self.builder.op(op_type, *names, **attributes))

    def __neg__(self):
        return self.op("Neg")


for method, op_type in {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "pow": "Pow",
}.items():
    setattr(Value, f"__{method}__", lambda x, y, op=op_type: x.apply(op, x, y))
    setattr(Value, f"__r{method}__", lambda x, y, op=op_type: x.apply(op, y, x))


def add_tanh_gate(inner):
    return 1 + inner.op("Tanh")


PATTERN_VARIANTS = [
    ("relu", lambda x: x.op("Relu")),
    ("relu", lambda x: x.op("Max", 0.0)),
    ("relu", lambda x: x.op("Clip", 0.0)),
    ("relu", lambda x: x.op("Less", 0.0).op("Where", 0.0, x)),
    ("clip", lambda x: x.op("Clip", -1.0, 0.5)),
    ("clip", lambda x: x.op("Clip", "", 0.5)),
    ("clip", lambda x: x.op("Clip", 1.0, -1.0)),
    ("clip,clip", lambda x: x.op("Max", -1.0).op("Min", 2.0)),
    ("leaky_relu", lambda x: x.op("LeakyRelu")),
    ("leaky_relu", lambda x: x.op("LeakyRelu", alpha=1.5)),
    ("leaky_relu", lambda x: x.op("PRelu", 0.25)),
    ("leaky_relu", lambda x: (x * 0.2).op("Max", x)),
    ("leaky_relu", lambda x: x.op("Greater", 0.0).op("Where", x, 0.1 * x)),
    ("sigmoid", lambda x: x.op("Sigmoid")),
    ("sigmoid", lambda x: 1 / (1 + (-x).op("Exp"))),
    ("tanh", lambda x: x.op("Tanh")),
    ("gelu", lambda x: x * ((x / ROOT_2).op("Erf") + 1) * 0.5),
    ("gelu", lambda x: 0.5 * x * (1 + (x * (1 / ROOT_2)).op("Erf"))),
    ("gelu", lambda x: x * (0.5 + 0.5 * (x / ROOT_2).op("Erf"))),
    ("gelu", lambda x: x / 2 * (1 - (-x / ROOT_2).op("Erf") * 1)),
    ("gelu,mul.scalar", lambda x: x * ((x / ROOT_2).op("Erf") + 1)),
    ("gelu_tanh", lambda x: x * 0.5 * add_tanh_gate((x + x**3 * 0.044715) * TANH_SCALE)),
    ("gelu_tanh", lambda x: x * (0.5 * add_tanh_gate(TANH_SCALE * (x + 0.044715 * (x * x * x))))),
    ("gelu_tanh", lambda x: 0.5 * x * add_tanh_gate(x * TANH_SCALE * (1 + 0.044715 * x * x))),
    ("quick_gelu", lambda x: x * (1.702 * x).op("Sigmoid")),
    ("silu", lambda x: x.op("Sigmoid") * x),
    ("silu", lambda x: x / ((-x).op("Exp") + 1)),
    ("hard_sigmoid", lambda x: x.op("HardSigmoid")),
    ("hard_sigmoid", lambda x: x.op("HardSigmoid", alpha=0.3, beta=0.4)),
    ("add.scalar,clip,div.scalar", lambda x: (x + 3).op("Clip", 0.0, 6.0) / 6),
    ("hard_swish", lambda x: x * x.op("HardSigmoid", alpha=1 / 6)),
    ("hard_swish", lambda x: x * (x + 3).op("Clip", 0.0, 6.0) / 6),
    ("hard_swish", lambda x: x * ((x + 3).op("Clip", 0.0, 6.0) * (1 / 6))),
]

LOOKALIKES = {
    "erf with another divisor": lambda x: 0.5 * x * (1 + (x / 1.4).op("Erf")),
    "erf with another offset": lambda x: 0.5 * x * (1.001 + (x / ROOT_2).op("Erf")),
    "erf with the wrong sign": lambda x: 0.5 * x * (1 - (x / ROOT_2).op("Erf")),
    "tanh with another cubic": lambda x: 0.5 * x * add_tanh_gate(TANH_SCALE * (x + 0.0447 * x**3)),
    "tanh with a square": lambda x: 0.5 * x * add_tanh_gate(TANH_SCALE * (x + 0.044715 * x**2)),
    "a shifted gate": lambda x: x * (x + 0.01).op("Sigmoid"),
    "a squared factor": lambda x: x * x * x.op("Sigmoid"),
    "the default HardSigmoid as a gate": lambda x: x * x.op("HardSigmoid"),
    "another ramp": lambda x: x * (x + 3).op("Clip", 0.0, 5.0) / 6,
    "a step away from zero": lambda x: x.op("Greater", 1.0).op("Where", x, 0.1 * x),
    "a Relu that turns NaN into zero": lambda x: x.op("Greater", 0.0).op("Where", x, 0.0),
    "a jump": lambda x: x.op("Greater", 0.0).op("Where", x + 1, 0.1 * x),
    "a high power": lambda x: x * (((x * x) ** 3) ** 3).op("Sigmoid"),
}


def make_linear_case(build, opset=13, dtype=np.float32, **options):
    b = Builder(opset, dtype, **options)
    x = Value(b, b.linear(b.input(3, 5, 24, std=2.0), 24, 40))
    return b.build_case(build(x).name)


@pytest.mark.parametrize(("opset", "dtype"), [(12, np.float32), (21, np.float32), (16, np.float16)])
@pytest.mark.parametrize(("steps", "build"), PATTERN_VARIANTS)
def test_epilogue_fuses_activation_variant(steps, build, opset, dtype):
    result = rewrite_and_verify(make_linear_case(build, opset, dtype, constant_nodes=opset == 12))
    assert list_epilogues(result) == [f"add.column,{steps}"]
    assert list_standard_ops(result) in ([], ["Constant"])  # the bias


@pytest.mark.parametrize(
    ("steps", "op_type", "attributes"),
    [
        ("gelu", "Gelu", {}),
        ("gelu_tanh", "Gelu", {"approximate": "tanh"}),
        ("hard_swish", "HardSwish", {}),
        ("quick_gelu", "Swish", {"alpha": 1.3}),
    ],
)
def test_epilogue_fuses_recent_activation_op(steps, op_type, attributes):
    result = rewrite_and_verify(make_linear_case(lambda x: x.op(op_type, **attributes), opset=24))
    assert list_epilogues(result) == [f"add.column,{steps}"]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_epilogue_rejects_activation_lookalike(name):
    assert list_epilogues(rewrite_and_verify(make_linear_case(LOOKALIKES[name]))) == ["add.column"]


def test_epilogue_rejects_scalar_that_raises_rank():
    def build(x):
        return x * (x * Value(x.builder, x.builder.const([[[[1.702]]]]))).op("Sigmoid")

    assert list_epilogues(rewrite_and_verify(make_linear_case(build))) == ["add.column"]


def test_epilogue_keeps_intermediate_with_other_consumer():
    b = Builder(17)
    h = b.linear(b.input(4, 24), 24, 40)
    gate = b.op("Sigmoid", h)
    result = rewrite_and_verify(b.build_case(b.op("Mul", h, gate), gate))
    assert list_epilogues(result) == ["add.column"]
    assert f"'{gate}' is also read by the caller" in join_reasons(result)


def test_epilogue_fuses_shorter_formula_whose_result_is_used():
    b = Builder(17)
    gelu = b.gelu_erf(b.linear(b.input(4, 24), 24, 40))
    result = rewrite_and_verify(b.build_case(b.op("Mul", gelu, 3.0), gelu))
    assert list_epilogues(result) == ["add.column,gelu"]
