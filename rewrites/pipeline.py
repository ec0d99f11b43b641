"""Runs the rules over a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx

from onnxopt.custom_ops.support.errors import OnnxoptError

from .analysis.inference import infer_tensor_infos
from .analysis.windows import count_unresolved_geometries
from .conversion import ImportedModel
from .inlining import inline_functions
from .ir import protos
from .ir.graph import Node
from .ir.graph_dump import dump_graph
from .ir.rule import NearMiss, Rule, apply_rule
from .pass_order import AFTER_SHAPES, BEFORE_SHAPES, ON_SHAPES, RULE_NAMES
from .regions.conversion import REGIONS_STEP
from .regions.packing import PACKING_STEP
from .subgraphs import CONTROL_FLOW_OPS, SubgraphModel

FUNCTIONS_STEP, SUBGRAPHS_STEP = "functions", "bodies"  # steps that can be skipped as rules can
# Folding a pad that was computed in floating point resolves the sizes that the next one needs.
MAX_SHAPE_ROUNDS = 12
MAX_OPSET = 28  # a later opset may redefine any op, as 29 does Gemm


@dataclass(frozen=True)
class RewriteResult:
    model: onnx.ModelProto  # the input itself if nothing fused, or if it was optimized already
    replaced: dict[str, tuple[str, ...]]  # by each fused node's output: the op types it stands for
    near_misses: tuple[NearMiss, ...]


def require_known_rules(names: Collection[str]) -> None:
    known = *RULE_NAMES, FUNCTIONS_STEP, SUBGRAPHS_STEP, REGIONS_STEP, PACKING_STEP
    if unknown := sorted(set(names) - set(known)):
        raise OnnxoptError(f"No rule is named {unknown[0]!r}. Choose from {', '.join(known)}.")


def rewrite_model(
    model: onnx.ModelProto,
    skip: Collection[str] = (),
    excluded_nodes: Mapping[str, str] | None = None,
) -> RewriteResult:
    """Apply every rule that is not skipped. The input is not changed.

    `excluded_nodes` maps the first output of each node to leave unfused to the reason.
    """
    require_known_rules(skip)
    if (opset := protos.get_standard_opset(model)) > MAX_OPSET:
        reason = f"opset {opset} is newer than {MAX_OPSET}, the last that the rules know"
        return RewriteResult(model, {}, (NearMiss("all", model.graph.name, reason),))
    manager = _PassManager(skip, excluded_nodes or {})
    inlined = model if FUNCTIONS_STEP in skip else inline_functions(model)
    rewritten = manager.rewrite_graph(ImportedModel(inlined))
    while manager.unfused_lowerings:  # onnxruntime's own op is faster than its parts
        manager = _PassManager(skip, {**manager.excluded_nodes, **manager.unfused_lowerings})
        rewritten = manager.rewrite_graph(ImportedModel(inlined))
    if any(protos.iter_fused_nodes(model)):
        # Shapes are lost at a fused node, so rules would now accept what they rightly rejected.
        return RewriteResult(model, {}, tuple(manager.near_misses))
    return RewriteResult(rewritten or model, manager.replaced, tuple(manager.near_misses))


@dataclass
class _PassManager:
    """Applies the rules to a graph and then to its subgraphs, and collects what they report."""

    skip: Collection[str]
    excluded_nodes: Mapping[str, str]
    replaced: dict[str, tuple[str, ...]] = field(default_factory=dict)
    near_misses: list[NearMiss] = field(default_factory=list)
    # Contrib ops with a part that no rule fused, in the form of `excluded_nodes`.
    unfused_lowerings: dict[str, str] = field(default_factory=dict)

    def rewrite_graph(self, imported: ImportedModel) -> onnx.ModelProto | None:
        """None if nothing fused, since normalization alone is not worth a new file."""
        graph = imported.graph
        graph.excluded_nodes = self.excluded_nodes
        near_misses: dict[Rule, list[NearMiss]] = {}  # of each rule's last run

        def run_rules(rules: tuple[Rule, ...]) -> bool:
            outcomes = [(r, apply_rule(graph, r)) for r in rules if r.name not in self.skip]
            near_misses.update({rule: outcome.near_misses for rule, outcome in outcomes})
            return any(outcome.replaced for _, outcome in outcomes)

        dump_graph(graph, "input")
        run_rules(BEFORE_SHAPES)
        for _ in range(MAX_SHAPE_ROUNDS):
            infer_tensor_infos(graph)
            unresolved = count_unresolved_geometries(graph)
            run_rules(ON_SHAPES)
            has_released_values = imported.update_captures()
            if count_unresolved_geometries(graph) == unresolved and not has_released_values:
                break
        changed = run_rules(AFTER_SHAPES)
        nodes = graph.sort_nodes()
        self.replaced |= {n.outputs[0].name: tuple(n.replaces) for n in nodes if n.is_fused}
        labels = {node.label for node in nodes}
        self.near_misses += dict.fromkeys(
            miss for misses in near_misses.values() for miss in misses if miss.node in labels
        )
        self._record_unfused_lowerings(nodes)
        if SUBGRAPHS_STEP not in self.skip and sum(
            self._rewrite_subgraphs(imported, node) for node in nodes
        ):
            imported.update_captures()
            changed = True
        return imported.export() if changed else None

    def _record_unfused_lowerings(self, nodes: list[Node]) -> None:
        reasons = {miss.node: f": {miss.reason}" for miss in self.near_misses}
        for node in nodes:
            if node.lowered_from and (
                node.label in reasons or node.lowered_from not in self.unfused_lowerings
            ):
                reason = f"its {node.op} would not fuse{reasons.get(node.label, '')}"
                self.unfused_lowerings[node.lowered_from] = reason

    def _rewrite_subgraphs(self, outer: ImportedModel, node: Node) -> bool:
        if not node.is_op(*CONTROL_FLOW_OPS) or node.source is None:
            return False
        node.source, changed = protos.copy(node.source), False
        for source in protos.iter_direct_subgraphs(node.source):
            subgraph = SubgraphModel(outer, source)
            inner = ImportedModel(subgraph.model, outer.graph, subgraph.shared)
            inner.graph.captured_shapes = subgraph.captured_shapes
            if rewritten := self.rewrite_graph(inner):
                subgraph.write_back(rewritten)
                changed = True
        return changed
