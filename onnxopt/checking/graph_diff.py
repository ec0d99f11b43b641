"""Which nodes and weights of a candidate differ from the reference's."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused
from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.inputs.samples import Feed, is_float
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.runtime.probing import probe_values

MAX_WEIGHT_ULPS = 4
SHAPE_OPS = ("Shape", "Size")


class GraphDiff:
    """Values are matched by name: a rule keeps a value's name only if it keeps its meaning."""

    def __init__(self, reference: onnx.ModelProto, candidate: onnx.ModelProto, feed: Feed) -> None:
        """`feed` is any valid input, for evaluating the constants that the candidate folded."""
        self.reference, self.candidate, self._feed = reference, candidate, feed
        self.reference_producers = get_producers(reference.graph)
        self.candidate_constants = _get_fixed_constants(candidate.graph)
        self._reference_constants = _get_fixed_constants(reference.graph)
        self._has_same_context = _get_context(reference) == _get_context(candidate)

    def is_changed(self, node: onnx.NodeProto) -> bool:
        """Whether a candidate's node might compute something else from the same-named inputs."""
        original = self.get_original(node)
        if not (original and self.is_same_op(node, original)):
            return True
        pairs = zip(node.input, original.input, strict=True)
        return any(name != other and name not in self.candidate_constants for name, other in pairs)

    def evaluate(self, names: Collection[str]) -> Feed:
        """Values of the reference that depend on no input's elements."""
        constants = self._reference_constants
        values = {name: to_array(constants[name]) for name in names if name in constants}
        return values | probe_values(self.reference, sorted(set(names) - values.keys()), self._feed)

    def get_original(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        original = self.reference_producers.get(next(filter(None, node.output), ""))
        return original if original and original.output == node.output else None

    def is_same_op(self, node: onnx.NodeProto, original: onnx.NodeProto) -> bool:
        """Whether both apply one standard kernel to equal constants and to other inputs."""
        inner_nodes = (inner for graph in protos.iter_subgraphs([node]) for inner in graph.node)
        names, original_names = list_consumed_names(node), list_consumed_names(original)
        return (
            self._has_same_context
            and not any(map(is_fused, (node, *inner_nodes)))
            and (node.domain, node.op_type, node.overload, node.attribute)
            == (original.domain, original.op_type, original.overload, original.attribute)
            and (len(node.input), len(names)) == (len(original.input), len(original_names))
            and all(map(self._are_equal_if_constant, original_names, names))
        )

    @cached_property
    def changed_weight(self) -> str | None:
        """The first initializer whose values differ by more than rounding."""
        expected, actual = (
            protos.get_constant_tensors(*protos.iter_graphs(model))
            for model in (self.reference, self.candidate)
        )
        ambiguous = _find_repeated_names(self.reference)
        names = (name for name in expected if name in actual and name not in ambiguous)
        return next((n for n in names if _differs_beyond_rounding(expected[n], actual[n])), None)

    def _are_equal_if_constant(self, reference_name: str, candidate_name: str) -> bool:
        expected = self._reference_constants.get(reference_name)
        if (actual := self.candidate_constants.get(candidate_name)) is None:
            return expected is None
        if expected is None:
            folded = self._folded_values.get(reference_name)
            if not isinstance(folded, np.ndarray):
                return False
            values = to_array(actual)  # the reference's may be upcast
            return bool(np.array_equal(folded.astype(values.dtype), values))
        if (expected.data_type, expected.dims) != (actual.data_type, actual.dims):
            return False
        return expected == actual or _get_content(expected) == _get_content(actual)

    @cached_property
    def _folded_values(self) -> Feed:
        """What the reference computes from constants, where the candidate has a constant."""
        dependent = find_data_dependent_values(self.reference.graph)
        names = {
            original_name
            for node in self.candidate.graph.node
            if (original := self.get_original(node)) and node.op_type == original.op_type
            for name, original_name in zip(node.input, original.input, strict=False)
            if name in self.candidate_constants and original_name in self.reference_producers
        }
        folded_names = sorted(names - dependent - self._reference_constants.keys())
        return probe_values(self.reference, folded_names, self._feed)


def get_producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def list_consumed_names(node: onnx.NodeProto) -> list[str]:
    """Its inputs, then the outer values that its subgraphs read."""
    subgraphs = protos.iter_direct_subgraphs(node)
    return [*node.input, *(name for g in subgraphs for name in protos.list_captured_names(g))]


def find_data_dependent_values(graph: onnx.GraphProto, inputs: set[str] | None = None) -> set[str]:
    """The values that depend on the elements of `inputs` (default: all), not only on shapes."""
    dependent = {value.name for value in graph.input} - {t.name for t in graph.initializer}
    dependent &= dependent if inputs is None else inputs
    count = None
    while count != (count := len(dependent)):  # onnxruntime accepts nodes in any order
        for node in graph.node:
            if node.op_type not in SHAPE_OPS and dependent.intersection(list_consumed_names(node)):
                dependent.update(filter(None, node.output))
    return dependent


def _get_fixed_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    overridable = {value.name for value in graph.input}
    return {n: t for n, t in protos.get_constant_tensors(graph).items() if n not in overridable}


def _get_context(model: onnx.ModelProto) -> object:
    """What gives nodes their meaning, apart from fused nodes."""
    opsets = {entry.domain: entry.version for entry in model.opset_import if entry.domain != DOMAIN}
    return opsets, [function for function in model.functions if function.domain != DOMAIN]


def _get_content(tensor: onnx.TensorProto) -> object:
    values = to_array(tensor)
    return values.tolist() if values.dtype.hasobject else values.tobytes()


def _find_repeated_names(model: onnx.ModelProto) -> set[str]:
    """Sibling subgraphs may give one name to different initializers."""
    counts = Counter(
        name for g in protos.iter_graphs(model) for name in protos.get_constant_tensors(g)
    )
    return {name for name, count in counts.items() if count > 1}


def _differs_beyond_rounding(expected: onnx.TensorProto, actual: onnx.TensorProto) -> bool:
    if expected == actual or expected.dims != actual.dims:
        return False
    dtypes = [helper.tensor_dtype_to_np_dtype(tensor.data_type) for tensor in (expected, actual)]
    if not all(map(is_float, dtypes)):
        return dtypes[0] == dtypes[1] and _get_content(expected) != _get_content(actual)
    dtype = min(dtypes, key=lambda each: each.itemsize)
    with np.errstate(all="ignore"):
        first, second = (to_array(tensor).astype(dtype) for tensor in (expected, actual))
        limit = MAX_WEIGHT_ULPS * abs(np.spacing(first).astype(np.float64))
        distance = abs(first.astype(np.float64) - second.astype(np.float64))
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    return not (is_same | (distance <= limit)).all()
