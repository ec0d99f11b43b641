"""Estimates a node's time in each precision, only to rank the choices."""

import math
from dataclasses import dataclass

from onnxopt.custom_ops.schema import (
    Attention,
    Conv,
    ElementType,
    Op,
    Precision,
    Shapes,
    WithWeight,
)


@dataclass(frozen=True)
class Rates:
    """The unit of time is one float32 multiply-add on the same device."""

    multiply_add: float
    size: float  # of a weight, in bytes
    per_input: float = 0  # to quantize one value at run time
    per_output: float = 0  # to scale one accumulator
    per_run: float = 0


# The CPU's are fitted to AVX2 kernels. CUDA's come from an H100's data sheet.
CPU_BYTE_COST, CUDA_BYTE_COST = 3, 80
FLOAT32, HALF = Rates(1, 4), Rates(0.5, 2)
RATES = {
    Precision.INT16: Rates(0.64, 2, per_input=12, per_output=12),
    Precision.INT8: Rates(0.37, 1, per_input=14, per_output=12),
    Precision.INT4: Rates(0, 0.56),  # it is chosen for decoding, where only its bytes count
    Precision.FP16: HALF,
    Precision.BF16: HALF,
    Precision.FP8: Rates(0.25, 1, per_input=3 * CUDA_BYTE_COST, per_run=5e8),
}
WINOGRAD_FLOP_FRACTION, WINOGRAD_WEIGHT_FACTOR = 0.4, 4
WINOGRAD_RATES = {Precision.INT16: 0.85, Precision.INT8: 0.7}  # its transforms stay float32
MIN_INTEGER_CHANNELS = 24
INTEGER_ATTENTION_COST = (
    0.9  # int8 runs as int16, and packing and softmax take as long in any format
)


def estimate_time(
    spec: Op, inputs: Shapes, outputs: Shapes, precision: Precision | None, on_cuda: bool
) -> float:
    is_half = spec.data_type is not ElementType.F32
    original_rates = (HALF if on_cuda else Rates(1, 2)) if is_half else FLOAT32
    rates = RATES[precision] if precision else original_rates
    multiply_adds = float(spec.count_multiply_adds(inputs, outputs))
    weights = math.prod(inputs[spec.WEIGHT_INPUT]) if isinstance(spec, WithWeight) else 0
    if isinstance(spec, Conv) and not on_cuda:
        if spec.groups > 1 or spec.in_channels < MIN_INTEGER_CHANNELS:
            rates = original_rates  # its weight is dequantized at load
        if [axis.numbers[:3] for axis in spec.window] == [(3, 1, 1)] * 2:
            multiply_adds, weights = (
                multiply_adds * WINOGRAD_FLOP_FRACTION,
                weights * WINOGRAD_WEIGHT_FACTOR,
            )
            if precision and rates is not original_rates:
                rates = Rates(WINOGRAD_RATES[precision], rates.size)
    if isinstance(spec, Attention) and not on_cuda:
        return multiply_adds * (INTEGER_ATTENTION_COST if precision else 1)
    input_count = sum(math.prod(inputs[index]) for index in spec.data_inputs)
    output_count = math.prod(outputs[0])
    traffic = weights * rates.size + on_cuda * (input_count + output_count) * max(rates.size, 2)
    bound = max(
        multiply_adds * rates.multiply_add, traffic * (CUDA_BYTE_COST if on_cuda else CPU_BYTE_COST)
    )
    return bound + input_count * rates.per_input + output_count * rates.per_output + rates.per_run
