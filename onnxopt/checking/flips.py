"""Exempts an element that float error moved across a tie, to the adjacent quantization level.

The reference runs again with each rounding's input moved slightly down or up. That changes only the
elements at a tie, and gives the one other value that each of them may have.
"""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.checking.graph_diff import get_producers
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import Format, Operation, WithEpilogue
from onnxopt.inputs.samples import Feed
from onnxopt.rewrites.analysis.contrib_shapes import CONTRIB_DOMAIN
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.fusions.quantized.lowering import QLINEAR_OPS, QLINEAR_RULE
from onnxopt.rewrites.fusions.quantized.parameters import SELECTING_OPS
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.rule import apply_rule
from onnxopt.runtime.runner import Runner

# In quantization steps. At 1e-4 it is about 200 float32 ULPs of a value at the end of the range.
TIE_MARGIN_PER_TOLERANCE = 30
MAX_TIE_MARGIN = 0.3
MAX_OFFSET_COUNT = 4  # the reference runs once for each combination of their signs
MIN_OPSET_WITH_AXIS = 13  # of DequantizeLinear
# A flip before one of these changes many elements, so it is never exempt.
REDUCING_OPS = re.compile("MatMul|Gemm|Conv|Einsum|Normalization|Softmax|Reduce|AveragePool")


def has_fused_quantization(model: onnx.ModelProto) -> bool:
    """Whether a fused node rounds activations as an int8 file does."""
    specs = map(read_spec, protos.iter_fused_nodes(model))
    return any(
        spec.format is Format.AFFINE8
        or (
            isinstance(spec, WithEpilogue)
            and any(op.operation is Operation.QUANTIZE for op in spec.epilogue)
        )
        for spec in specs
    )


def expose_roundings(source: onnx.ModelProto) -> onnx.ModelProto:
    """With QOperator nodes in QDQ form, so that each rounding is a QuantizeLinear."""
    if not any((node.domain, node.op_type) in QLINEAR_OPS for node in source.graph.node):
        return source
    imported = ImportedModel(source)
    apply_rule(imported.graph, QLINEAR_RULE)
    model = imported.export()
    if protos.get_standard_opset(model) < MIN_OPSET_WITH_AXIS:
        for node in model.graph.node:
            if node.op_type == "DequantizeLinear" and node.attribute:
                node.domain = CONTRIB_DOMAIN
        if all(entry.domain != CONTRIB_DOMAIN for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
    return model


def get_tie_offsets(tolerance: float) -> tuple[float, float]:
    """How far down and up float error may move a value, in quantization steps."""
    margin = min(TIE_MARGIN_PER_TOLERANCE * tolerance, MAX_TIE_MARGIN)
    return -margin, margin


class TieBreaker:
    """Finds the values that the outputs of `model` have if its ties are broken either way."""

    def __init__(
        self,
        model: onnx.ModelProto,
        offsets: Collection[float],
        open_reference: Callable[[onnx.ModelProto], Runner],
    ) -> None:
        self._offsets = offsets
        model, self._offset_inputs = _add_offsets(model)
        self._run = open_reference(model) if self._offset_inputs else None

    def compute_variants(self, feed: Feed) -> list[Feed]:
        """The outputs for each combination of the offsets' signs."""
        if self._run is None:
            return []
        offsets = [np.array(offset, np.float32) for offset in self._offsets]
        combinations = itertools.product(offsets, repeat=len(self._offset_inputs))
        return [
            self._run(feed | dict(zip(self._offset_inputs, combination, strict=True)))
            for combination in combinations
        ]


def select_variant(actual: Any, expected: Any, variants: Collection[Any]) -> Any:
    """`expected`, with the variant nearest to `actual` at each element that is at a tie."""
    if not variants or not isinstance(actual, np.ndarray) or actual.dtype.kind not in "fiu":
        return expected
    if any(x.shape != actual.shape for x in (expected, *variants)):
        return expected
    indices = np.flatnonzero(np.any([variant != expected for variant in variants], 0))
    values = np.stack([x.ravel()[indices] for x in (expected, *variants)])
    # Variants of a lowered node count only where they agree with the reference's own result.
    is_tie = (values[1:] == values[0]).any(0)
    with np.errstate(invalid="ignore"):
        errors = abs(values.astype(np.float64) - actual.ravel()[indices])
    nearest = np.nan_to_num(errors, nan=np.inf).argmin(0)
    selected = expected.copy()
    selected.flat[indices] = values[nearest * is_tie, np.arange(len(indices))]
    return selected


def _add_offsets(source: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Also returns the new scalar inputs. Each is added to some roundings' inputs, in steps."""
    indices = _assign_offsets(source.graph)
    model = protos.copy_without_graph_fields(source, "node")
    used_names = protos.get_model_value_names(source)
    inputs = {i: protos.make_unique_name("offset", used_names) for i in set(indices.values())}
    for name in inputs.values():
        model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
    for node in map(protos.copy, source.graph.node):
        if (index := indices.get(next(iter(node.output), ""))) is not None:
            offset, moved = (protos.make_unique_name(x, used_names) for x in ("offset", "moved"))
            model.graph.node.append(
                helper.make_node("Mul", [inputs[index], node.input[1]], [offset])
            )
            model.graph.node.append(helper.make_node("Add", [node.input[0], offset], [moved]))
            node.input[0] = moved
        model.graph.node.append(node)
    return model, list(inputs.values())


def _assign_offsets(graph: onnx.GraphProto) -> dict[str, int]:
    """By each rounding's output. Those that reach one graph output get different offsets."""
    producers, constants = get_producers(graph), protos.get_constant_tensors(graph)
    indices: dict[str, int] = {}
    for output in graph.output:
        roundings = _list_roundings(output.name, producers, constants)
        for name in roundings:
            used_indices = {indices.get(other) for other in roundings}
            unused = (i for i in range(MAX_OFFSET_COUNT) if i not in used_indices)
            indices.setdefault(name, next(unused, 0))
    return indices


def _list_roundings(
    output: str, producers: Mapping[str, onnx.NodeProto], constants: Mapping[str, onnx.TensorProto]
) -> list[str]:
    """The outputs of the QuantizeLinear nodes whose flips reach single elements of `output`."""
    roundings, visited, pending = [], set(), [output]
    while pending:
        node = producers.get(name := pending.pop())
        if not node or name in visited or REDUCING_OPS.search(node.op_type):
            continue
        visited.add(name)
        pending += node.input
        scale = constants.get(node.input[1]) if node.op_type == "QuantizeLinear" else None
        is_scalar = scale and scale.data_type == scale.FLOAT and list(scale.dims) in ([], [1])
        if is_scalar and _is_computed(node.input[0], producers):
            roundings.append(name)
    return roundings


def _is_computed(name: str, producers: Mapping[str, onnx.NodeProto]) -> bool:
    """Otherwise both models round the same bits, and must agree."""
    exact_ops = *SELECTING_OPS, "Identity", "Split", "QuantizeLinear", "DequantizeLinear"
    while (node := producers.get(name)) and node.op_type in exact_ops:
        name = node.input[0]
    return node is not None
