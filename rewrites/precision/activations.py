"""Decides which tensors between fused nodes are 16-bit floats.

A tensor is if a GEMM that writes or reads it is, and no GEMM or standard op that reads it needs
float32. Its producer then downcasts it in the epilogue.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import LSTM, Attention, ElementType, Op, Rotary

from ..analysis.union_find import UnionFind
from ..ir import protos
from .choices import TensorStatistics

TYPE_PRESERVING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split")
TYPE_AGNOSTIC_OPS = ("Shape", "Size")
F32 = ElementType.F32


def select_half_tensors(
    graph: onnx.GraphProto,
    half_types: Mapping[str, ElementType],
    statistics: Mapping[str, TensorStatistics],
) -> dict[str, ElementType]:
    """`half_types` has the type of each 16-bit GEMM, by its first output."""
    same_type: UnionFind[str] = UnionFind()
    constraints = [(value.name, F32) for value in (*graph.input, *graph.output)]
    constraints += ((tensor.name, F32) for tensor in graph.initializer)
    constraints += ((name, F32) for name in protos.list_captured_names(graph))
    for node in graph.node:
        if is_fused(node):
            spec = read_spec(node)
            typed = [*zip(node.input, spec.input_types, strict=True)][spec.TYPE_INPUT + 1 :]
            operands = [name for name, t in typed if spec.PRESERVES_TYPE and t is spec.output_type]
            same_type.union([*operands, *node.output])
            constraints += _iter_type_constraints(node, spec, half_types.get(node.output[0]))
        elif protos.is_standard(node) and node.op_type in (*TYPE_PRESERVING_OPS, "Concat"):
            same_type.union([*node.input[: None if node.op_type == "Concat" else 1], *node.output])
        elif not protos.is_standard(node) or node.op_type not in TYPE_AGNOSTIC_OPS:
            captured = (
                name
                for subgraph in protos.iter_direct_subgraphs(node)
                for name in protos.list_captured_names(subgraph)
            )
            constraints += ((name, F32) for name in (*node.input, *node.output, *captured))

    requested: defaultdict[str, set[ElementType]] = defaultdict(set)
    for name, element_type in constraints:
        requested[same_type.find_root(name)].add(element_type)
    half_tensors: dict[str, ElementType] = {}
    for root, names in same_type.get_sets().items():
        if len(requested[root]) == 1 and (half := min(requested[root])) is not F32:
            measured = [statistics[name] for name in names if name in statistics]
            if all(each.is_representable_in(half) for each in measured):
                half_tensors |= dict.fromkeys(names, half)
    return half_tensors


def _iter_type_constraints(
    node: onnx.NodeProto, spec: Op, half: ElementType | None
) -> Iterator[tuple[str, ElementType]]:
    """A tensor whose type must not change, even if it is not float32, is constrained to float32."""
    for name, element_type in zip(node.input, spec.input_types, strict=True):
        if element_type is not F32:
            yield name, F32
        elif spec.has_gemm:
            yield name, half or F32
    if isinstance(spec, LSTM) and spec.has_initial_states:  # they have the output's type
        states = (node.input[index] for index in spec.state_inputs)
        yield from ((name, F32) for name in (*states, node.output[0]))
    if isinstance(spec, Rotary):  # cos and sin share a type, and are too small to be worth a cast
        yield from ((name, F32) for name in node.input[spec.COS_INPUT :])
    if spec.output_type is not F32:
        yield node.output[0], F32
    # Any other op writes the type that its consumers request.
    elif half or isinstance(spec, Attention):
        yield node.output[0], half or F32
