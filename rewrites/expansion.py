"""Replaces fused nodes by their definitions, and constant-folds the parts that unpack weights."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from onnxopt.custom_ops.nodes import is_fused
from onnxopt.custom_ops.schema import DOMAIN
from onnxopt.custom_ops.support.errors import OnnxoptError

from .definitions import attach_definitions
from .inlining import inline_functions
from .ir import protos
from .ir.weight_store import get_store, make_tensor, read_tensor

MAX_DUPLICATED_ELEMENTS = 4096


def expand_fused_nodes(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with nothing of onnxopt's in it. The input is not changed."""
    model = protos.copy(
        inline_functions(source) if _has_fused_nodes_in_functions(source) else source
    )
    if _has_fused_nodes_in_functions(model):
        raise OnnxoptError(
            "A fused node is inside a function that cannot be inlined.\nUse the original model."
        )
    attach_definitions(model)  # the attributes say what a node does, whatever is stored beside it
    expander = _Expander(model)
    for graph in reversed(protos.list_graph_tree(model.graph)):
        if any(
            map(is_fused, graph.node)
        ):  # subgraphs go first, since they are copied with their nodes
            expander.expand(graph)
    protos.delete_if(model.functions, lambda function: function.domain == DOMAIN)
    protos.delete_if(model.opset_import, lambda entry: entry.domain == DOMAIN)
    return model


def _has_fused_nodes_in_functions(model: onnx.ModelProto) -> bool:
    nodes = [node for f in model.functions if f.domain != DOMAIN for node in f.node]
    return any(
        map(is_fused, nodes + [n for graph in protos.iter_subgraphs(nodes) for n in graph.node])
    )


class _Expander:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {f.overload: f for f in model.functions if f.domain == DOMAIN}
        self._opset, self._store = protos.get_standard_opset(model), get_store(model)
        self._used_names: set[str] = set()
        for graph in protos.iter_graphs(model):
            self._used_names |= protos.get_value_names(graph) | {node.name for node in graph.node}

    def expand(self, graph: onnx.GraphProto) -> None:
        constants = {tensor.name: tensor for tensor in graph.initializer}
        for value in graph.input:
            constants.pop(value.name, None)
        operands = protos.get_consumed_names(filter(is_fused, graph.node))
        nodes: list[onnx.NodeProto] = []
        # By output: those that depend only on constants.
        constant_nodes: dict[str, onnx.NodeProto] = {}
        known: dict[bytes, str] = {}  # their output names, by serialized node
        for node in map(protos.copy, graph.node):
            nodes += (
                self._inline(node, constants, constant_nodes, known) if is_fused(node) else [node]
            )

        consumed = protos.get_consumed_names(nodes) | {value.name for value in graph.output}
        # Where one form of a weight is read, as by a tied head, its further forms stay nodes.
        weights = {n for n, t in constants.items() if np.prod(t.dims) > MAX_DUPLICATED_ELEMENTS}
        derived: set[str] = set()
        unfolded = []
        for name, constant_node in constant_nodes.items():
            sources = weights.intersection(constant_node.input)
            if sources:
                weights.add(name)
            if any(source in consumed or source in derived for source in sources):
                derived.add(name)
                unfolded.append(constant_node)
        for constant_node in reversed(unfolded):
            consumed.update(constant_node.input if constant_node.output[0] in consumed else ())
        folded = [
            make_tensor(name, self._evaluate(name, constants, constant_nodes), self._store)
            for name in constant_nodes
            if name in consumed and name not in derived
        ]

        del graph.node[:]
        graph.node.extend(
            [
                *(
                    constant_node
                    for constant_node in unfolded
                    if constant_node.output[0] in consumed
                ),
                *nodes,
            ]
        )
        removed = (operands & constants.keys()) - consumed
        protos.delete_if(graph.initializer, lambda tensor: tensor.name in removed)
        protos.delete_if(graph.value_info, lambda info: info.name in removed)
        graph.initializer.extend(folded)

    def _inline(
        self,
        call: onnx.NodeProto,
        constants: dict[str, onnx.TensorProto],
        constant_nodes: dict[str, onnx.NodeProto],
        known: dict[bytes, str],
    ) -> list[onnx.NodeProto]:
        """Returns the run-time nodes. The others are added to `constant_nodes`, each only once."""
        function, nodes = self._functions[call.overload], []
        names = dict(zip(["", *function.input], ["", *call.input], strict=True))
        results = dict(zip(function.output, call.output, strict=True))
        prefix = call.name or call.output[0]
        for node in map(protos.copy, function.node):
            node.input[:] = [names[name] for name in node.input]
            formal = list(node.output)
            del node.output[:]
            is_constant = all(name in constants or name in constant_nodes for name in node.input)
            is_foldable = is_constant and len(formal) == 1 and formal[0] not in results
            key = node.SerializeToString(deterministic=True)
            if is_foldable and key in known:
                names[formal[0]] = known[key]
                continue
            for name in formal:
                fresh = name and protos.make_unique_name(f"{prefix}/{name}", self._used_names)
                names[name] = results.get(name, fresh)
            node.output.extend(names[name] for name in formal)
            node.name = protos.make_unique_name(f"{prefix}/{node.op_type}", self._used_names)
            if is_foldable:
                known[key], constant_nodes[node.output[0]] = node.output[0], node
            else:
                nodes.append(node)
        # One value may be two of the results.
        nodes += (
            onnx.helper.make_node("Identity", [names[formal]], [actual])
            for formal, actual in zip(function.output, call.output, strict=True)
            if names[formal] != actual
        )
        nodes[-1].doc_string = call.doc_string
        nodes[-1].metadata_props.extend(call.metadata_props)
        return nodes

    def _evaluate(
        self,
        name: str,
        constants: dict[str, onnx.TensorProto],
        constant_nodes: dict[str, onnx.NodeProto],
    ) -> NDArray[Any]:
        values: dict[str, NDArray[Any]] = {}

        def evaluate(value_name: str) -> NDArray[Any]:
            if value_name in constants:
                return read_tensor(constants[value_name])
            if value_name not in values:
                constant_node = constant_nodes[value_name]
                feed = {operand: evaluate(operand) for operand in constant_node.input}
                evaluator = ReferenceEvaluator(constant_node, opsets={"": self._opset})
                values[value_name] = np.asarray(evaluator.run(None, feed)[0])  # type: ignore[index]
            return values[value_name]

        try:
            return evaluate(name)
        finally:
            values.clear()  # the closure refers to itself, so it would keep them for a while
