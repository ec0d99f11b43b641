"""Selects the values to replay and to compare, where rounding alone can change an output."""

import onnx
from onnx import helper

from onnxopt.checking.aliases import find_aliases
from onnxopt.checking.flips import has_fused_quantization
from onnxopt.checking.graph_diff import GraphDiff, find_data_dependent_values, list_consumed_names
from onnxopt.checking.replay import Replay
from onnxopt.inputs.samples import is_float
from onnxopt.rewrites.ir import protos
from onnxopt.runtime.upcast import HALF_TYPES, get_compute_types

UNSTABLE_OPS = frozenset(
    {"ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression", "NonZero", "Unique"}
    | {"Ceil", "Floor", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"QuantizeLinear", "DynamicQuantizeLinear"}
    | {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits"}  # these round their inputs
    | {"Sin", "Cos", "Tan"}  # of a large argument
)


def plan_decision_replay(diff: GraphDiff) -> Replay | None:
    """Replays the results of unstable nodes, and compares their inputs and the model's outputs.

    A decision, such as a TopK's order, can then differ only where its margin is small.
    """
    dependent = find_data_dependent_values(diff.candidate.graph)
    pairs = [
        (node, original)
        for node in diff.candidate.graph.node
        if _is_unstable(node) and dependent.intersection(node.input)
        if (original := diff.get_original(node)) and diff.is_same_op(node, original)
    ]
    if not pairs:
        return None
    compared = [
        (original_name, name)
        for node, original in pairs
        for name, original_name in zip(node.input, original.input, strict=True)
        if name and name not in diff.candidate_constants
    ]
    compared += ((output.name, output.name) for output in diff.reference.graph.output)
    ops = ", ".join(sorted({node.op_type for node, _ in pairs}))
    return Replay(
        f"the values before {ops} and the outputs given the same results there",
        [name for node, _ in pairs for name in node.output if name],
        list(dict.fromkeys(compared)),
        verifies_replayed=False,
    )


def plan_subgraph_replay(diff: GraphDiff) -> Replay:
    """Replays the values around changed nodes, and compares those that changed nodes write."""
    graph, is_quantized = diff.candidate.graph, has_fused_quantization(diff.candidate)
    # One flip spreads through the layers after it, so an int8 file needs every value that matches.
    aliases = find_aliases(diff) if is_quantized else {}
    original = {name: name for name in diff.reference_producers}
    original |= {name: alias.name for name, alias in aliases.items()}
    # In a further 16-bit type, an identical node computes something else.
    added_types = get_compute_types(diff.candidate) - get_compute_types(diff.reference)
    nodes = [node for node in graph.node if not protos.is_tensor_constant(node)]
    changed = nodes if added_types & HALF_TYPES else list(filter(diff.is_changed, nodes))
    produced = {name for node in nodes for name in node.output}
    compared = [name for node in changed for name in node.output if name in original]
    compared += (output.name for output in graph.output if output.name not in produced)
    consumed = [name for node in changed for name in list_consumed_names(node) if name in original]
    replayed = [name for name in dict.fromkeys(consumed + compared) if name in produced]
    return Replay(
        "each changed subgraph, given the same intermediate values",
        replayed,
        [(original.get(name, name), name) for name in compared],
        verifies_replayed=True,
        aliases=aliases,
        exempts_flips=is_quantized,
    )


def has_unstable_subgraph(*nodes: onnx.NodeProto) -> bool:
    return any(_is_unstable(node) for graph in protos.iter_subgraphs(nodes) for node in graph.node)


def _is_unstable(node: onnx.NodeProto) -> bool:
    if node.op_type != "Cast":
        return node.op_type in UNSTABLE_OPS
    target = next(attribute.i for attribute in node.attribute if attribute.name == "to")
    return not is_float(helper.tensor_dtype_to_np_dtype(target))
