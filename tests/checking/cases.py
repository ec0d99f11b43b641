"""Pairs of models for `onnxopt check`: wrong candidates to reject, and correct ones to accept."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from tests.support.builder import Builder, Case


@dataclass
class CheckCase:
    """Unless `must_pass` is set, the check must fail, or report that its inputs prove nothing.

    `reference.feeds` are inputs on which a wrong candidate differs; the check does not get them.
    """

    reference: Case
    candidate: onnx.ModelProto
    tolerance: float | None = None
    must_pass: bool = False


CASES: dict[str, Callable[[], CheckCase]] = {}


def register(make: Callable[[], CheckCase]) -> Callable[[], CheckCase]:
    """List a case under the name of its function."""
    CASES[make.__name__] = make
    return make


def replace_constant(model: onnx.ModelProto, name: str, value: ArrayLike) -> onnx.ModelProto:
    """Return a copy of model in which the initializer called name holds value."""
    result = deepcopy(model)
    tensor = next(tensor for tensor in result.graph.initializer if tensor.name == name)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value, dtype), name))
    return result


def upcast_nodes(model: onnx.ModelProto, *op_types: str) -> onnx.ModelProto:
    """Return an equivalent model that differs in rounding only, with the same value names.

    Each node of op_types computes in the next wider type, and rounds its result to the type of
    the model's first input, as a kernel with a wide accumulator does.
    """
    input_type = model.graph.input[0].type.tensor_type.elem_type
    upcast_type = TensorProto.FLOAT if input_type == TensorProto.FLOAT16 else TensorProto.DOUBLE
    result = deepcopy(model)
    del result.graph.node[:]
    for node in model.graph.node:
        if node.op_type not in op_types:
            result.graph.node.append(node)
            continue
        upcast_node = deepcopy(node)
        for index, name in enumerate(node.input):
            upcast_name = upcast_node.input[index] = f"{node.name}_input_{index}"
            result.graph.node.append(
                helper.make_node("Cast", [name], [upcast_name], to=upcast_type)
            )
        upcast_node.output[0] = f"{node.name}_output"
        rounding = helper.make_node("Cast", upcast_node.output, node.output, to=input_type)
        result.graph.node.extend([upcast_node, rounding])
    return result


def build_detector(dtype: type[np.floating]) -> tuple[Case, str]:
    """Return a head with 4 pixel coordinates and 80 scores per row, and its column scales' name."""
    b = Builder(17, dtype, sizes=[{"N": 2}])
    logits = b.linear(b.input("N", 100, 32), 32, 84)
    activations = b.op("Sigmoid", b.op("Sub", logits, b.const([0.0] * 4 + [2.0] * 80)))
    scales = b.const([640.0] * 4 + [1.0] * 80)
    return b.build_case(b.op("Mul", activations, scales)), scales


def build_top_k_head() -> tuple[Case, str]:
    """Return a float16 head that selects the best 300 of 2000 rows, and its output scale's name.

    Rounding reorders rows with nearly equal scores, so the L2 error of a correct model is large.
    """
    b = Builder(17, np.float16, sizes=[{"N": 1}])
    h = b.linear(b.input("N", 2000, 16), 16, 8)
    _, indices = b.multi_output_op("TopK", 2, b.op("ReduceMax", h, axes=[2]), b.ints(300), axis=1)
    rows = b.op("GatherElements", h, b.op("Expand", indices, b.ints(1, 1, 8)), axis=1)
    scale = b.const(2.0)
    return b.build_case(b.op("Mul", rows, scale)), scale


# Wrong candidates.


@register
def zeroed_scores_beside_boxes() -> CheckCase:
    """Must not pass: all 80 float16 scores are zero, although the boxes dominate the L2 norm."""
    case, scales = build_detector(np.float16)
    return CheckCase(case, replace_constant(case.model, scales, [640.0] * 4 + [0.0] * 80))


@register
def zeroed_scores_at_cuda_tolerance() -> CheckCase:
    """Must not pass: the same fault in float32, at the default tolerance of CUDA."""
    case, scales = build_detector(np.float32)
    candidate = replace_constant(case.model, scales, [640.0] * 4 + [0.0] * 80)
    return CheckCase(case, candidate, 1e-2)


@register
def zeroed_top_k_head() -> CheckCase:
    """Must not pass: the output is all zero. No noise allowance may cover an error of 1."""
    case, scale = build_top_k_head()
    return CheckCase(case, replace_constant(case.model, scale, 0.0))


@register
def zeroed_high_frequency_sine() -> CheckCase:
    """Must not pass: zeros replace Sin(1e6 * x), which amplifies every rounding error."""
    b = Builder(17, sizes=[{"N": 4}])
    sine = b.op("Sin", b.op("Mul", b.linear(b.input("N", 32), 32, 64), 1e6))
    scale = b.const(1.0)
    case = b.build_case(b.op("Mul", sine, scale))
    return CheckCase(case, replace_constant(case.model, scale, 0.0))


@register
def output_empty_on_generated_inputs() -> CheckCase:
    """Must not pass: values are 5 times too large, and only inputs above 20 are returned."""
    b = Builder(17, sizes=[{"N": 64}])
    x, scale = b.input("N", std=30.0), b.const(1.0)
    case = b.build_case(b.op("Compress", b.op("Mul", x, scale), b.op("Greater", x, 20.0)))
    return CheckCase(case, replace_constant(case.model, scale, 5.0))


@register
def output_zero_on_generated_inputs() -> CheckCase:
    """Must not pass: values are 5 times too large, and all zero for standard normal inputs."""
    b = Builder(17, sizes=[{"N": 16}])
    h = b.op("Relu", b.op("Sub", b.linear(b.input("N", 32, std=100.0), 32, 8), 20.0))
    scale = b.const(1.0)
    case = b.build_case(b.op("Mul", h, scale))
    return CheckCase(case, replace_constant(case.model, scale, 5.0))


@register
def swapped_outputs() -> CheckCase:
    """Must not pass: the outputs are in reverse order, and session.run(None, ...) is positional."""
    b = Builder(17)
    x = b.input(4, 8)
    case = b.build_case(b.op("Relu", x), b.op("Neg", x))
    candidate = deepcopy(case.model)
    candidate.graph.output.reverse()
    return CheckCase(case, candidate)


@register
def wrong_beyond_length_64() -> CheckCase:
    """Must not pass: the position table repeats row 63 from index 64 on."""
    b = Builder(17, sizes=[{"batch": 1, "sequence": 128}])
    x, values = b.input("batch", "sequence", 8), b.random(4096, 8)
    table = b.const(values)
    positions = b.op("Slice", table, b.ints(0), b.op("Shape", x, start=1, end=2))
    case = b.build_case(b.op("Add", x, positions))
    return CheckCase(case, replace_constant(case.model, table, values[np.arange(4096).clip(0, 63)]))


@register
def wrong_for_integer_above_one() -> CheckCase:
    """Must not pass: an integer input is clamped to 1, where the reference clamps it to 99."""
    b = Builder(17, sizes=[{"N": 4}])
    x, count, limit = b.input("N", 32), b.input_with_values(["N"], np.arange(4)), b.ints(99)
    factor = b.op("Cast", b.op("Min", count, limit), to=TensorProto.FLOAT)
    case = b.build_case(b.op("Mul", x, b.op("Unsqueeze", factor, b.ints(1))))
    return CheckCase(case, replace_constant(case.model, limit, [1]))


# Correct candidates.


@register
def detector_with_float16_rounding() -> CheckCase:
    """Must pass: boxes and scores differ by float16 rounding only."""
    case, _ = build_detector(np.float16)
    return CheckCase(case, upcast_nodes(case.model, "MatMul", "Add", "Sigmoid"), must_pass=True)


@register
def top_k_head_with_float16_rounding() -> CheckCase:
    """Must pass: float16 rounding reorders only rows whose scores are nearly equal."""
    case, _ = build_top_k_head()
    return CheckCase(case, upcast_nodes(case.model, "MatMul", "Add"), must_pass=True)


@register
def dead_channel() -> CheckCase:
    """Must pass: column 3 is exactly zero in both models, and the others differ by rounding."""
    b = Builder(17, sizes=[{"N": 4}])
    bias = b.random(16, mean=1.0)
    bias[3] = -1000.0
    matmul = b.op("MatMul", b.input("N", 20, 64), b.weight(64, 16))
    case = b.build_case(b.op("Relu", b.op("Add", matmul, b.const(bias))))
    return CheckCase(case, upcast_nodes(case.model, "MatMul"), must_pass=True)
