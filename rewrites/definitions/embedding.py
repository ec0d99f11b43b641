"""The definition of Embedding."""

from dataclasses import replace

from onnxopt.custom_ops.schema import ElementType, Embedding

from .builder import FunctionBuilder
from .weights import add_weight_and_input


def define_embedding(spec: Embedding, opset: int) -> tuple[FunctionBuilder, list[str]]:
    # Few runtimes compute in bfloat16.
    table_type = ElementType.F16 if spec.weight_type is ElementType.F16 else ElementType.F32
    builder = FunctionBuilder(table_type, opset)
    linear = replace(spec.tied_linear, input_type=table_type)  # so that the indices are not cast
    (matrix,), indices = add_weight_and_input(builder, linear)
    rows = builder("Gather", builder("Transpose", matrix, perm=[1, 0]), indices)
    if spec.scale != 1:
        builder.compute_type = ElementType.F32
        rows = builder("Mul", builder.cast(rows, table_type, ElementType.F32), spec.scale)
    return builder, [builder.cast(rows, builder.compute_type, spec.output_type)]
