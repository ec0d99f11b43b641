"""Which fused ops compute each output row from the same row of their inputs."""

import math
from collections.abc import Mapping, Sequence

from onnxopt.custom_ops.schema import Linear, Norm, Op, OperandKind, Pointwise, TermKind


def reads_all_rows(spec: Op) -> bool:
    """Whether a row-wise op's quantization depends on every row, so that it can skip none."""
    return isinstance(spec, Linear) and spec.has_dynamic_input_scale


def get_row_inputs(spec: Op, constants: Mapping[int, Sequence[int]]) -> list[int] | None:
    """The indices of the inputs with a row for each output row, or None if the op is not row-wise.

    `constants` has the shapes of the constant inputs, by index. One that differs between rows
    depends on the position, so the result is then None too.
    """
    if isinstance(spec, Norm) and all(term.kind is TermKind.TENSOR for term in spec.terms):
        indices = list(spec.data_inputs)
    elif isinstance(spec, Linear) or (
        isinstance(spec, Pointwise) and spec.input_layout is spec.output_layout
    ):
        operands = [op for op in spec.epilogue if op.reads_input]
        numbered = enumerate(operands, len(spec.input_types) - len(operands))
        indices = [*spec.data_inputs, *(i for i, op in numbered if op.kind is OperandKind.TENSOR)]
    else:
        return None
    if any(math.prod(constants[index][:-1]) != 1 for index in indices if index in constants):
        return None
    return [index for index in indices if index not in constants] or None
