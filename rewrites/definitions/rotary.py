"""The definitions of Rotary and RotaryTables."""

from onnxopt.custom_ops.schema import ElementType, Rotary, RotaryTables, TableSource

from .builder import FunctionBuilder
from .norm import divide_by_rms


def define_rotary(spec: Rotary, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    x = builder.add_input("input", spec.input_type)
    cos, sin = (builder.add_input(name, spec.table_type) for name in ("cos", "sin"))
    rotated = rotate(
        builder, spec, x, cos, sin, builder.add_input("scale") if spec.has_norm else ""
    )
    return builder, [builder.cast(rotated, builder.compute_type, spec.output_type)]


def define_rotary_tables(spec: RotaryTables, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    positions = builder.add_input("positions")
    if spec.source is TableSource.LOOKUP:
        tables = [builder.add_input(name) for name in ("cos_table", "sin_table")]
        return builder, [builder("Gather", table, positions) for table in tables]
    positions = builder.cast(positions, spec.position_type, builder.compute_type)
    angles = builder(
        "Mul", builder("Unsqueeze", positions, axes=[-1]), builder.add_input("frequencies")
    )
    results = (builder("Mul", builder(op_type, angles), spec.scale) for op_type in ("Cos", "Sin"))
    return builder, [builder.cast(x, builder.compute_type, spec.output_type) for x in results]


def rotate(builder: FunctionBuilder, spec: Rotary, x: str, cos: str, sin: str, scale: str) -> str:
    """Its inputs and its result have the compute type."""
    size = spec.rotary_size
    x = builder("Slice", x, [spec.offset], [spec.offset + spec.output_width], [2])
    heads = builder("Reshape", x, [0, 0, spec.heads, spec.head_size])
    cos, sin = (builder("Unsqueeze", table, axes=[2]) for table in (cos, sin))
    if spec.has_norm:
        heads = builder("Mul", divide_by_rms(builder, heads, spec.epsilon), scale)

    def join(first: str, second: str) -> str:
        if not spec.is_interleaved:
            return builder("Concat", first, second, axis=3)
        parts = (builder("Unsqueeze", part, axes=[4]) for part in (first, second))
        return builder("Reshape", builder("Concat", *parts, axis=4), [0, 0, spec.heads, size])

    is_partial = size < spec.head_size
    x = builder("Slice", heads, [0], [size], [3]) if is_partial else heads
    if spec.is_interleaved:
        a, b = (builder("Slice", x, [start], [size], [3], [2]) for start in (0, 1))
    else:
        a, b = (builder("Slice", x, [start], [start + size // 2], [3]) for start in (0, size // 2))
    if spec.has_half_tables:
        first = builder("Sub", builder("Mul", a, cos), builder("Mul", b, sin))
        result = join(first, builder("Add", builder("Mul", b, cos), builder("Mul", a, sin)))
    else:
        partners = join(builder("Neg", b), a)
        result = builder("Add", builder("Mul", x, cos), builder("Mul", partners, sin))
    if is_partial:  # cos and sin may have enlarged the batch or the length
        rows = builder("Slice", builder("Shape", result), [0], [2])
        rest = builder("Slice", heads, [size], [spec.head_size], [3])
        rest = builder("Expand", rest, builder("Concat", rows, [1, 1], axis=0))
        result = builder("Concat", result, rest, axis=3)
    return builder("Reshape", result, [0, 0, spec.output_width])
