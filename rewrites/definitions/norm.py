"""The definition of Norm."""

from functools import reduce

from onnxopt.custom_ops.schema import ElementType, Norm, NormKind, TermKind

from .builder import FunctionBuilder

MIN_OPSET_WITH_LAYER_NORMALIZATION = 17


def define_norm(spec: Norm, opset: int) -> tuple[FunctionBuilder, list[str]]:
    builder = FunctionBuilder(ElementType.F32, opset)
    total = _add_terms(builder, spec)
    scale = builder.add_input("scale", spec.parameter_type) if spec.has_scale else None
    bias = builder.add_input("bias", spec.parameter_type) if spec.has_bias else None
    value = add_normalization(builder, spec.kind, spec.epsilon, total, scale, bias)
    outputs = [value, builder("Identity", total)] if spec.outputs_sum else [value]
    return builder, [
        builder.cast(output, builder.compute_type, spec.output_type) for output in outputs
    ]


def add_normalization(
    builder: FunctionBuilder,
    kind: NormKind,
    epsilon: float,
    value: str,
    scale: str | None,
    bias: str | None = None,
) -> str:
    if kind is NormKind.LAYER and scale and builder.opset >= MIN_OPSET_WITH_LAYER_NORMALIZATION:
        return builder("LayerNormalization", value, scale, *filter(None, [bias]), epsilon=epsilon)
    value = _normalize(builder, kind, epsilon, value)
    value = builder("Mul", value, scale) if scale else value
    return builder("Add", value, bias) if bias else value


def _normalize(builder: FunctionBuilder, kind: NormKind, epsilon: float, value: str) -> str:
    if kind is NormKind.SOFTMAX:
        return builder("Softmax", value, axis=-1)
    if kind is NormKind.L2:
        norm = builder("ReduceL2", value, axes=[-1])
        return builder("Div", value, builder("Max", norm, epsilon))
    if kind is NormKind.LAYER:
        value = builder("Sub", value, builder("ReduceMean", value, axes=[-1]))
    return divide_by_rms(builder, value, epsilon)


def divide_by_rms(builder: FunctionBuilder, value: str, epsilon: float) -> str:
    variance = builder("ReduceMean", builder("Pow", value, 2.0), axes=[-1])
    return builder("Div", value, builder("Sqrt", builder("Add", variance, epsilon)))


def _add_terms(builder: FunctionBuilder, spec: Norm) -> str:
    values, position_tables = {}, {}
    for index, term in enumerate(spec.terms):
        values[index] = builder.add_input(f"term_{index}")
        if term.kind is TermKind.LOOKUP:
            values[index] = builder("Gather", values[index], builder.add_input(f"indices_{index}"))
        if term.kind is TermKind.POSITION:
            position_tables[index] = values[index]
    if position_tables:
        upcast = (
            builder.cast(value, spec.terms[index].element_type, builder.compute_type)
            for index, value in values.items()
            if index not in position_tables and spec.length_term in (0, index + 1)
        )
        length = builder.add_size(reduce(lambda a, b: builder("Add", a, b), upcast), -2)
        values |= {
            index: builder("Slice", table, [0], length) for index, table in position_tables.items()
        }
    terms = (
        builder.cast(values[i], term.element_type, builder.compute_type)
        for i, term in enumerate(spec.terms)
    )
    return reduce(lambda a, b: builder("Add", a, b), terms)
