"""What a rule is, and the one loop that applies rules and records their match failures."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .graph import Graph, MatchFailure, NewNode, Node, Tensor
from .graph_dump import dump_graph
from .qdq import INT8_RULE_NAME, require_unquantized

_logger = logging.getLogger(__name__)


@dataclass
class Replacement:
    old: Sequence[Node]
    new: Sequence[NewNode]


@dataclass
class Substitution:
    """Nodes are to read `equal`, one tensor for each of the matched node's outputs."""

    equivalents: Sequence[Tensor]


@dataclass(frozen=True)
class Rule:
    """`rewrite` returns None if its pattern is absent, and raises MatchFailure on a near miss."""

    name: str
    roots: tuple[str, ...]  # op types at which the pattern starts
    rewrite: Callable[..., Replacement | Substitution | None]  # of the graph and a root node
    repeats: bool = False  # tries again on the nodes that it made
    # Called as a pass starts. The result is that pass's state, and `rewrite`'s third argument.
    make_state: Callable[[Graph], object] | None = None


@dataclass(frozen=True)
class NearMiss:
    rule: str
    node: str
    reason: str


@dataclass
class PassResult:
    replaced: bool = False  # if no pass sets it, the original model is kept
    near_misses: list[NearMiss] = field(default_factory=list)


def apply_rule(graph: Graph, rule: Rule) -> PassResult:
    result = PassResult()
    graph.analysis_cache.clear()
    if not any(node.op in rule.roots for node in graph.nodes):
        return result
    pending = [node for node in reversed(graph.sort_nodes()) if node.op in rule.roots]
    state = [rule.make_state(graph)] if rule.make_state else []
    change_count = 0
    while pending:
        node = pending.pop()
        if node not in graph.nodes:
            continue
        label = node.label  # a replaced node loses its outputs
        try:
            change = rule.rewrite(graph, node, *state)
            if isinstance(change, Substitution):
                for tensor, equivalent in zip(list(node.outputs), change.equivalents, strict=True):
                    graph.substitute(tensor, equivalent)
            elif change:
                # That rule only lowers, so on its own it leaves the original model in use.
                is_normalizing = rule.name == INT8_RULE_NAME
                if not is_normalizing:
                    require_unquantized(change.old, change.new)
                graph.replace(change.old, change.new)
                result.replaced |= not is_normalizing
                if rule.repeats:
                    pending += [item.node for item in change.new if item.node.op in rule.roots]
            change_count += change is not None
        except MatchFailure as failure:
            result.near_misses.append(NearMiss(rule.name, label, str(failure)))
        except Exception as error:
            error.add_note(f"Raised by the pass {rule.name!r} at the {node.op} node {label!r}.")
            raise
    graph.remove_unused(list(graph.shared_values.values()))  # made for changes that were rejected
    _logger.info(
        "Pass %s: %d changes, %d near misses, %d nodes left",
        *(rule.name, change_count, len(result.near_misses), len(graph.nodes)),
    )
    if change_count:
        dump_graph(graph, rule.name)
    return result
