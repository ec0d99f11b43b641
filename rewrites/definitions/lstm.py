"""The definition of LSTM: one of ONNX's own for each layer."""

import math
from collections.abc import Iterator, Sequence

from onnx import TensorProto

from onnxopt.custom_ops.schema import (
    LSTM,
    PANEL_WIDTH,
    CellType,
    ElementType,
    Format,
    SequenceLayout,
)

from .builder import FunctionBuilder
from .weights import add_dequantization, unpack_panels


def define_lstm(spec: LSTM, opset: int) -> tuple[FunctionBuilder, list[str]]:
    is_half = {spec.input_type, spec.weight_type, spec.output_type} == {ElementType.F16}
    builder = FunctionBuilder(ElementType.F16 if is_half else ElementType.F32, opset)
    weight = builder.add_input("weight", spec.weight_type if spec.format is Format.FLOAT else None)
    bias = builder.add_input("bias", ElementType.F32)
    x = _swap_to_time_major(builder, builder.add_input("input", spec.input_type), spec.input_layout)
    lengths = builder.add_input("lengths") if spec.has_lengths else ""
    names = [f"initial_{name}" for name in spec.cell.state_names] * spec.has_initial_states
    initial = [builder.add_input(name, spec.output_type) for name in names]
    # onnxruntime's LSTM aborts on an empty batch, which unrolled cells accept. Lengths come only
    # from an LSTM node.
    batch = "" if spec.has_lengths else builder.add_size(x, 1)
    if batch:
        missing = builder("Cast", builder("Equal", batch, [0]), to=TensorProto.INT64)
        pads = builder("Concat", [0, 0, 0, 0], missing, [0], axis=0)
        x, *initial = (builder("Pad", tensor, pads) for tensor in (x, *initial))

    matrices = [
        builder("Transpose", _deinterleave_gates(builder, spec, matrix), perm=[0, 2, 1])
        for matrix in _unpack_matrices(builder, spec, weight)
    ]
    bias = _unpack_bias(builder, spec, bias)
    attributes = {"linear_before_reset": 1} if spec.cell is CellType.GRU else {}
    final = []
    for layer in range(spec.layers):
        first, end = layer * spec.direction_count, (layer + 1) * spec.direction_count
        layer_matrices = matrices[2 * first : 2 * end]
        weights = (builder("Concat", *layer_matrices[start::2], axis=0) for start in (0, 1))
        layer_bias, *states = (
            builder("Slice", stack, [first], [end]) for stack in (bias, *initial)
        )
        y, *last = builder.add_node(
            spec.output_count,
            spec.cell.upper(),
            *(x, *weights, layer_bias, lengths, *states),
            hidden_size=spec.hidden_size,
            direction=str(spec.direction),
            **attributes,
        )
        x = builder(
            "Reshape", builder("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, spec.out_features]
        )
        final.append(last)
    outputs = [x, *(builder("Concat", *states, axis=0) for states in zip(*final, strict=True))]
    if batch:
        outputs = [builder("Slice", output, [0], batch, [1]) for output in outputs]
    outputs[0] = _swap_to_time_major(builder, outputs[0], spec.output_layout)
    return builder, [
        builder.cast(output, builder.compute_type, spec.output_type) for output in outputs
    ]


def _swap_to_time_major(builder: FunctionBuilder, x: str, layout: SequenceLayout) -> str:
    """The transpose is its own inverse."""
    return x if layout is SequenceLayout.TIME_MAJOR else builder("Transpose", x, perm=[1, 0, 2])


def _unpack_bias(builder: FunctionBuilder, spec: LSTM, bias: str) -> str:
    """ONNX's two biases, side by side. An LSTM stores their sum, so its second is zero."""
    width = spec.cell.gate_count * spec.hidden_size
    if spec.cell is CellType.GRU:
        halves = _deinterleave_gates(builder, spec, builder("Reshape", bias, [-1, spec.columns]))
        return builder("Reshape", halves, [-1, 2 * width])
    total = builder("Squeeze", _deinterleave_gates(builder, spec, bias), axes=[0])
    return builder("Pad", total, [0, 0, 0, width])


def _unpack_matrices(builder: FunctionBuilder, spec: LSTM, weight: str) -> list[str]:
    """Each as [K, columns]."""
    if spec.format is Format.FLOAT:
        shapes = [
            (spec.columns // PANEL_WIDTH, k_size, PANEL_WIDTH) for k_size in spec.gemm_k_sizes
        ]
        parts = zip(_split_concatenated(builder, weight, shapes), spec.gemm_k_sizes, strict=True)
        return [unpack_panels(builder, panels, k_size, spec.columns) for panels, k_size in parts]
    layouts = spec.quantized_layouts
    values = _split_concatenated(builder, weight, [layout.values_shape for layout in layouts])
    scales = _split_concatenated(
        builder, builder.add_input("scales"), [layout.scales_shape for layout in layouts]
    )
    smoothing_scales = _split_concatenated(
        builder,
        builder.add_input("smoothing_scales"),
        [layout.smoothing_scales_shape for layout in layouts],
    )
    return [
        add_dequantization(builder, *parts)
        for parts in zip(layouts, values, scales, smoothing_scales, strict=True)
    ]


def _split_concatenated(
    builder: FunctionBuilder, tensor: str, shapes: Sequence[tuple[int, ...]]
) -> Iterator[str]:
    """Tensors that are stored end to end, with their first two axes as one."""
    start = 0
    for shape in shapes:
        rows = builder("Slice", tensor, [start], [start := start + math.prod(shape[:2])])
        yield builder("Reshape", rows, list(shape))


def _deinterleave_gates(builder: FunctionBuilder, spec: LSTM, matrix: str) -> str:
    """From [rows, columns] to [1, rows, gates * hidden_size]."""
    gate_count = spec.cell.gate_count
    groups = builder("Reshape", matrix, [0, -1, gate_count, PANEL_WIDTH])
    padded = builder(
        "Reshape", builder("Transpose", groups, perm=[0, 2, 1, 3]), [0, gate_count, -1]
    )
    gates = builder("Slice", padded, [0], [spec.hidden_size], [2])
    return builder("Reshape", gates, [1, -1, gate_count * spec.hidden_size])
