"""The definitions of Concat and Slice."""

from onnxopt.custom_ops.schema import Concat, Slice

from .builder import FunctionBuilder


def define_concat(spec: Concat, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    inputs = [builder.add_input(f"input_{index}") for index in range(spec.input_count)]
    return builder, [builder("Concat", *inputs, axis=spec.axis)]


def define_slice(spec: Slice, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(spec.output_type, opset)
    x, end = builder.add_input("input"), spec.start + spec.size
    return builder, [builder("Slice", x, [spec.start], [end], [spec.axis])]
