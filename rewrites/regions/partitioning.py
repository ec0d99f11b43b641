"""Selects the fused nodes of a graph that run as one region."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

import onnx

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import split_inputs
from onnxopt.custom_ops.schema import REGION_HOST_INPUT_COUNT

from ..analysis.union_find import UnionFind
from ..ir import protos

# Each region costs load time and memory in onnxruntime, and a smaller one gets no CUDA graph. So it
# forms only if the graph has no other.
MIN_REGION_NODES = 4

Group = list[int]  # node indices, in execution order


def partition_nodes(nodes: Sequence[onnx.NodeProto]) -> list[Group]:
    """Every node in one group, with the groups in execution order.

    A group of several nodes holds fused ones. No path leaves it and enters it again.
    """
    producers = _list_producers(nodes)
    # A region does not store a node's doc string or metadata.
    can_join = [is_fused(n) and not (n.doc_string or n.metadata_props) for n in nodes]
    order = [index for (index,) in _sort_groups([[i] for i in range(len(nodes))], producers)]
    levels = _assign_levels(order, producers, can_join)
    components = UnionFind[int]()
    for index in filter(can_join.__getitem__, order):
        for producer in producers[index]:
            if can_join[producer] and levels[producer] == levels[index]:
                components.union([producer, index])
    groups: dict[int, Group] = defaultdict(list)
    for index in order:
        groups[components.find_root(index)].append(index)
    parts = [part for group in groups.values() for part in _split_by_inputs(group, nodes)]
    if sum(len(part) > 1 for part in parts) > 1:
        parts = [unit for part in parts for unit in _dissolve_if_small(part)]
    return _sort_groups(parts, producers)


def _dissolve_if_small(group: Group) -> list[Group]:
    return [group] if len(group) >= MIN_REGION_NODES else [[index] for index in group]


def _list_producers(nodes: Sequence[onnx.NodeProto]) -> list[set[int]]:
    indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    return [
        {indices[name] for name in protos.get_consumed_names([node]) if name in indices}
        for node in nodes
    ]


def _assign_levels(order: Group, producers: list[set[int]], can_join: list[bool]) -> list[int]:
    """A level rises wherever a path leaves the nodes that can join a region."""
    levels = [0] * len(order)
    consumers: dict[int, Group] = defaultdict(list)
    for index in order:
        for producer in producers[index]:
            is_exit = can_join[producer] and not can_join[index]
            levels[index] = max(levels[index], levels[producer] + is_exit)
            consumers[producer].append(index)
    # A side branch, such as a projection of an encoder's output, joins the nodes that read it.
    for index in filter(can_join.__getitem__, reversed(order)):
        if consumers[index] and all(can_join[consumer] for consumer in consumers[index]):
            levels[index] = min(levels[consumer] for consumer in consumers[index])
    return levels


def _split_by_inputs(group: Group, nodes: Sequence[onnx.NodeProto]) -> Iterator[Group]:
    """A region has a limited number of host inputs, and reads no value from both memories."""
    start, host_names, device_names = 0, set[str](), set[str]()
    for position, index in enumerate(group if len(group) > 1 else ()):
        on_host, on_device = map(set, split_inputs(nodes[index], read_spec(nodes[index])))
        host_names |= on_host
        device_names |= on_device
        is_full = len(host_names) >= REGION_HOST_INPUT_COUNT
        if is_full or not host_names.isdisjoint(device_names):
            if position > start:
                yield group[start:position]
            start, host_names, device_names = position, on_host, on_device
    yield group[start:]


def _sort_groups(groups: list[Group], producers: list[set[int]]) -> list[Group]:
    """As close to the order of their first nodes as their dependencies allow."""
    by_first = {group[0]: group for group in groups}
    first_of = {index: group[0] for group in groups for index in group}
    sorter = TopologicalSorter(
        {
            first: {first_of[p] for index in group for p in producers[index]} - {first}
            for first, group in by_first.items()
        }
    )
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for first in sorter.get_ready():
            heapq.heappush(ready, first)
        ordered.append(by_first[first := heapq.heappop(ready)])
        sorter.done(first)
    return ordered
