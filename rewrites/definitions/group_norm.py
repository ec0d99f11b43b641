"""The definition of GroupNorm."""

import numpy as np

from onnxopt.custom_ops.schema import ElementType, GroupNorm, NormKind

from .builder import FunctionBuilder
from .gemm import apply_epilogue
from .norm import add_normalization


def define_group_norm(spec: GroupNorm, opset: int) -> tuple[FunctionBuilder, list[str]]:
    """Transpose needs the rank, so the pixels become one axis."""
    builder = FunctionBuilder(ElementType.F32, opset)
    x, parameters = builder.add_input("input", spec.input_type), builder.add_input("parameters")
    shape = builder("Shape", x)
    batch, spatial = builder("Gather", shape, [0]), builder("Slice", shape, [1], [-1])
    pixels = builder("ReduceProd", builder("Concat", spatial, [1], axis=0))
    rows = builder.reshape(x, builder("Concat", batch, pixels, [spec.channels], axis=0))
    if spec.has_addend:
        addend, first = builder.add_input("addend", spec.addend_type), spec.addend_offset
        columns = builder("Slice", addend, [first], [first + spec.channels], [1])
        rows = builder("Add", rows, builder("Unsqueeze", columns, axes=[1]))
    planes = builder("Transpose", rows, perm=[0, 2, 1])
    group_size = builder("Mul", pixels, [spec.channels // spec.groups])
    grouped = builder.reshape(planes, builder("Concat", batch, [spec.groups], group_size, axis=0))
    # onnxruntime's InstanceNormalization would crash on an empty image.
    grouped = add_normalization(builder, NormKind.LAYER, spec.epsilon, grouped, None)
    planes = builder.reshape(grouped, builder("Shape", planes))
    normalized = builder.reshape(builder("Transpose", planes, perm=[0, 2, 1]), shape)
    scale, bias = (builder("Gather", parameters, builder.add_constant(i, np.int64)) for i in (0, 1))
    return apply_epilogue(builder, spec, builder("Add", builder("Mul", normalized, scale), bias))
