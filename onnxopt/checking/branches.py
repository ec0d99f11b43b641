"""Inlines the branch that each If takes, so that a replay reaches the values inside it."""

from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import helper

from onnxopt.checking.graph_diff import GraphDiff
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.inputs.samples import Feed
from onnxopt.rewrites.ir import protos
from onnxopt.runtime.probing import open_probe

Decisions = Mapping[str, bool]  # an If's condition, by the name of its first output


def has_fused_subgraph(*nodes: onnx.NodeProto) -> bool:
    return any(is_fused(node) for graph in protos.iter_subgraphs(nodes) for node in graph.node)


def iter_branch_diffs(
    diff: GraphDiff, feeds: Sequence[Feed]
) -> Iterator[tuple[GraphDiff, Sequence[Feed]]]:
    """For each group of `feeds` that takes the same branches: the models with those inlined.

    Only an If with fused nodes is inlined. Each model follows its own condition.
    """
    outputs = {node.output[0] for node in diff.candidate.graph.node if has_fused_subgraph(node)}
    models = diff.reference, diff.candidate
    groups: dict[str, tuple[Sequence[Decisions], list[Feed]]] = {}
    probes = (_probe_decisions(model, outputs, feeds) for model in models)
    for feed, *decisions in zip(feeds, *probes, strict=True):
        groups.setdefault(repr(decisions), (decisions, []))[1].append(feed)
    for pair, group in groups.values():
        reference, candidate = map(_inline_branches, models, pair)
        if reference is diff.reference or candidate is diff.candidate:
            yield diff, group
        else:  # a branch may have an If of its own
            yield from iter_branch_diffs(GraphDiff(reference, candidate, group[0]), group)


def _probe_decisions(
    model: onnx.ModelProto, outputs: set[str], feeds: Sequence[Feed]
) -> list[Decisions]:
    conditions = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "If" and protos.is_standard(node) and node.output[0] in outputs
    }
    probe = open_probe(model, conditions.values())
    return [
        {output: bool(values[name]) for output, name in conditions.items()}
        for values in map(probe, feeds)
    ]


def _inline_branches(source: onnx.ModelProto, decisions: Decisions) -> onnx.ModelProto:
    """Values keep their names. `source` itself if none is inlined, or if any name would clash."""
    if not decisions:
        return source
    model = protos.copy_without_graph_fields(source, "node")
    for node in source.graph.node:
        if not node.output or node.output[0] not in decisions:
            model.graph.node.append(node)
            continue
        name = "then_branch" if decisions[node.output[0]] else "else_branch"
        branch = helper.get_node_attr_value(node, name)
        model.graph.initializer.extend(branch.initializer)
        model.graph.value_info.extend(branch.value_info)
        model.graph.node.extend(branch.node)
        for result, output in zip(branch.output, node.output, strict=True):
            if result.name != output:
                model.graph.node.append(helper.make_node("Identity", [result.name], [output]))
    names = [tensor.name for tensor in model.graph.initializer]
    names += (name for node in model.graph.node for name in node.output if name)
    for node in model.graph.node:
        node.name = ""  # onnxruntime requires unique ones
    return model if len(names) == len(set(names)) else source
