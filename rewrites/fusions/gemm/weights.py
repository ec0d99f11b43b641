"""A Linear's weight and bias before they are packed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxopt.custom_ops.block_weights import pack_block_values, select_scale_type
from onnxopt.custom_ops.nodes import get_panels_shape, pack_rows, to_numpy_dtype, unpack_panels
from onnxopt.custom_ops.quantization import pack_affine_values, unpack_affine_values
from onnxopt.custom_ops.schema import (
    EpilogueOp,
    Format,
    Linear,
    OperandKind,
    Operation,
    WeightLayout,
)

from ...ir.constants import Array, is_constant, load_values
from ...ir.graph import Graph, LazyArray, MatchFailure, Tensor
from ..fused_op import FusedOp, as_fused

MIN_OPSET_WITH_BFLOAT16 = 13


def require_constant_weight(graph: Graph, data: Tensor, weight: Tensor) -> None:
    if weight.name in graph.overridable:
        raise MatchFailure(f"the weight '{weight.name}' is a graph input, so a run may replace it")
    if not is_constant(weight):
        raise MatchFailure(
            "the constant is the left operand" if is_constant(data) else "no operand is a constant"
        )
    if is_constant(data):
        raise MatchFailure("both operands are constants, so onnxruntime folds the node")


class Columns(NamedTuple):
    """Adjacent output features of a Linear whose weight is not packed."""

    linear: FusedOp[Linear]
    first: int
    size: int

    @staticmethod
    def select_all(linear: FusedOp[Linear]) -> "Columns":
        return Columns(linear, 0, linear.spec.out_features)


def get_weight_tensors(linear: FusedOp[Linear]) -> tuple[Tensor, ...]:
    """The weight, and then its scales and zero points if it has them."""
    return linear.inputs[0], *linear.inputs[2 : 2 + len(linear.spec.scale_types)]


def get_operands(linear: FusedOp[Linear]) -> tuple[Tensor, ...]:
    """The inputs after the data and the weight's tensors."""
    return linear.inputs[2 + len(linear.spec.scale_types) :]


def get_weight_key(linear: FusedOp[Linear]) -> tuple[object, ...]:
    names = (tensor.name for tensor in get_weight_tensors(linear))
    return *names, linear.spec.weight_layout, linear.spec.format, linear.spec.in_features


def rearrange_weight(
    graph: Graph,
    linear: FusedOp[Linear],
    suffix: str,
    gemms: Sequence[Sequence[Columns]],
    operands: Sequence[Tensor],
    is_packed: bool = False,
) -> FusedOp[Linear]:
    """`linear` with these operands, and a new weight of these columns for each of its GEMMs."""
    source = gemms[0][0].linear.inputs[0]
    name, has_blocks = f"{source.name}_{suffix}", linear.spec.format.is_block_format
    is_affine = linear.spec.format is Format.AFFINE8  # always in panels
    is_packed |= is_affine
    unpacked_layout = WeightLayout.NK if has_blocks else WeightLayout.KN
    spec = replace(
        linear.spec,
        out_features=sum(part.size for part in gemms[0]),
        weight_layout=WeightLayout.PANELS if is_packed else unpacked_layout,
    )
    key = suffix, *((get_weight_key(part.linear), *part[1:]) for gemm in gemms for part in gemm)
    load_rows, *parameter_loaders = (
        partial(_load_gemms, gemms, index) for index in range(1 + len(spec.scale_types))
    )

    def load() -> Array:
        matrices = load_rows()
        if is_affine:
            return pack_affine_values(matrices)
        if is_packed:
            bits = spec.block_layout.bits
            return pack_block_values(matrices, bits) if has_blocks else pack_rows(matrices)
        return matrices[0] if has_blocks else matrices[0].T

    parameters: list[Tensor] = []
    if has_blocks:
        shape = spec.block_layout.get_values_shape(spec.weight_layout)
        spec, parameters = add_block_parameters(graph, name, key, spec, parameter_loaders)
    elif is_affine:
        shape = spec.quantized_layout.values_shape
        parameters = _add_parameters(graph, name, key, spec, parameter_loaders)
    else:
        shape = get_panels_shape(spec) if is_packed else (spec.in_features, spec.out_features)
    weight = graph.add_constant(name, key, LazyArray(load, shape, source.dtype))
    return replace(linear, spec=spec, inputs=(weight, linear.inputs[1], *parameters, *operands))


def add_block_parameters(
    graph: Graph,
    prefix: str,
    key: object,
    spec: Linear,
    loaders: Sequence[Callable[[], list[Array]]],
) -> tuple[Linear, list[Tensor]]:
    """Stores scales and zero points, whose loaders give an [N, blocks] matrix for each GEMM."""
    allow_bfloat16 = graph.opset >= MIN_OPSET_WITH_BFLOAT16
    spec = replace(spec, scale_type=select_scale_type(np.stack(loaders[0]()), allow_bfloat16))
    return spec, _add_parameters(graph, prefix, key, spec, loaders)


def _add_parameters(
    graph: Graph,
    prefix: str,
    key: object,
    spec: Linear,
    loaders: Sequence[Callable[[], list[Array]]],
) -> list[Tensor]:
    shape = (
        spec.block_layout if spec.format.is_block_format else spec.quantized_layout
    ).scales_shape

    def add_panels(role: str, load: Callable[[], list[Array]], dtype: np.dtype[Any]) -> Tensor:
        panels = LazyArray(lambda: pack_rows(load()).astype(dtype), shape, dtype)
        return graph.add_constant(f"{prefix}_{role}", (role, key), panels)

    dtypes = map(to_numpy_dtype, spec.scale_types)
    return list(map(add_panels, ("scales", "zero_points"), loaders, dtypes))


def _load_gemms(gemms: Sequence[Sequence[Columns]], index: int) -> list[Array]:
    """For each GEMM: that one of the weight's tensors, with a row for each output feature."""

    def load_part(part: Columns) -> Array:
        values, spec = load_values(get_weight_tensors(part.linear)[index]), part.linear.spec
        if index:
            values = unpack_panels(values, spec.out_features).T
            values = values if values.dtype == np.uint8 else values.astype(np.float32)
        elif spec.format is Format.AFFINE8:
            values = unpack_affine_values(values, spec.quantized_layout)
        elif spec.weight_layout is WeightLayout.KN:
            values = values.T
        return values[part.first : part.first + part.size]

    by_gemm = ([load_part(part) for part in gemm] for gemm in gemms)
    return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in by_gemm]


def can_rearrange(graph: Graph, linear: FusedOp[Linear]) -> bool:
    """Whether only Linears read the weight, in one layout, so that repacking leaves no old copy."""
    return _get_sharing_inputs(graph, linear) is not None


def can_combine(graph: Graph, linears: Sequence[FusedOp[Linear]]) -> bool:
    """Whether one weight can stand for theirs. Layers that repeat must all share theirs."""
    data = {_get_sharing_inputs(graph, linear) for linear in linears}
    types = {_get_number_formats(linear.spec) for linear in linears}
    weights = {linear.inputs[0].name for linear in linears}
    return None not in data and len(data) == len(types) == 1 and len(weights) == len(linears)


def _get_number_formats(spec: Linear) -> tuple[object, ...]:
    blocks = spec.format, spec.block_size, spec.zero_point_type, spec.may_quantize_input
    quantization = spec.input_scale, spec.input_zero_point
    return spec.input_type, spec.weight_type, spec.output_type, *blocks, *quantization


def _get_sharing_inputs(graph: Graph, linear: FusedOp[Linear]) -> frozenset[str] | None:
    """What the weight multiplies, or None if it cannot be rearranged."""
    weight = linear.inputs[0]

    def find() -> frozenset[str] | None:
        names = set()
        for other in (as_fused(node, Linear) for node in weight.outputs):
            if (
                not other
                or get_weight_key(other) != get_weight_key(linear)
                or weight in other.inputs[1:]
            ):
                return None
            names.add(other.inputs[1].name)
        # Equal sets compare at once.
        return graph.get_cached_analysis(frozenset(names), lambda: frozenset(names))

    is_free = is_constant(weight) and weight.name not in graph.externally_used
    if linear.spec.format is Format.AFFINE8:  # it has panels from the start
        is_final = linear.spec.is_gated or linear.outputs[0].name in graph.channels_last_names
    else:
        is_final = linear.spec.weight_layout is WeightLayout.PANELS
    if is_final or not is_free:
        return None
    return graph.get_cached_analysis(("sharing", get_weight_key(linear)), find)


def get_bias(linear: FusedOp[Linear], ops: Sequence[EpilogueOp]) -> Array | None:
    """The bias that `ops`, the start of the epilogue, add. None if they do anything else."""
    if not ops:
        return np.zeros(linear.spec.out_features, to_numpy_dtype(linear.spec.output_type))
    if list(ops) != [EpilogueOp(Operation.ADD, OperandKind.COLUMN, linear.spec.output_type)]:
        return None
    bias = get_operands(linear)[0]
    return load_values(bias) if is_constant(bias) and len(bias.shape) == 1 else None
