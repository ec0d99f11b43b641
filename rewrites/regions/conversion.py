"""Replaces fused nodes by regions, and the reverse. Only a deployed model has regions."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused
from onnxopt.custom_ops.region_nodes import (
    get_onnx_types,
    get_packing_mask,
    is_region,
    list_inner_nodes,
    make_region,
    read_body,
)

from ..analysis.bounds import MagnitudeBounds
from ..analysis.compared_masks import find_mask_sources
from ..definitions import attach_definitions
from ..ir import protos
from ..ir.graph import MatchFailure
from .liveness import find_packing
from .packing import PACKING_STEP, insert_packing
from .partitioning import partition_nodes

REGIONS_STEP = "regions"  # can be skipped as a rule can


@dataclass(frozen=True)
class RegionReport:
    name: str
    nodes: tuple[str, ...]  # the names of its fused nodes
    packing_mask: str | None = None  # if it skips padded tokens, the mask that marks them
    packing_blocker: str | None = None  # if it has a padding mask but cannot skip, the reason
    packed_nodes: tuple[str, ...] = ()  # those of `nodes` that skip padded tokens


def form_regions(source: onnx.ModelProto, skip: Collection[str] = ()) -> onnx.ModelProto:
    """A copy with regions in all its graphs, or the model itself if no two fused nodes join."""
    return form_and_report_regions(source, skip)[0]


def form_and_report_regions(
    source: onnx.ModelProto, skip: Collection[str]
) -> tuple[onnx.ModelProto, list[RegionReport]]:
    """The result of `form_regions`, and a report on each region."""
    if REGIONS_STEP in skip or not any(protos.iter_fused_nodes(source)):
        return source, []
    model, regions = protos.copy(source), list[RegionReport]()
    used_names = protos.get_model_value_names(model) | {n.name for n in protos.iter_nodes(model)}
    # Subgraphs go first, since they are copied with their nodes.
    for graph in reversed(protos.list_graph_tree(model.graph)):
        if sum(map(is_fused, graph.node)) > 1:
            regions[:0] = _GraphGrouper(graph, used_names, PACKING_STEP not in skip).group_nodes()
    if not regions:
        return source, []
    attach_definitions(model)
    return model, regions


class _GraphGrouper:
    def __init__(self, graph: onnx.GraphProto, used_names: set[str], can_pack: bool) -> None:
        self._graph, self._used_names, self._can_pack = graph, used_names, can_pack
        inputs = {value.name for value in graph.input}
        self._constants = {t.name: t.dims for t in graph.initializer if t.name not in inputs}
        self._bounds = MagnitudeBounds(graph)
        self._mask_sources = find_mask_sources(graph)
        self._groups = [
            [protos.copy(graph.node[index]) for index in group]
            for group in partition_nodes(graph.node)
        ]
        self._outer_uses = self._find_outer_uses()

    def group_nodes(self) -> list[RegionReport]:
        graph, nodes, regions, inner_names = self._graph, [], [], set[str]()
        output_types: dict[str, int] = {}
        for group in self._groups:
            produced = [name for node in group for name in node.output]
            outputs = [name for name in produced if name in self._outer_uses]
            if len(group) == 1 or not outputs:
                nodes += group
                continue
            node, region = self._make_region(group, outputs)
            nodes.append(node)
            regions.append(region)
            inner_names.update(set(produced) - set(outputs))
            types = get_onnx_types(node)
            output_types |= {name: types[name] for name in outputs}
        del graph.node[:]
        graph.node.extend(nodes)
        protos.delete_if(graph.value_info, lambda info: info.name in inner_names)
        _declare_types(graph, output_types)
        return regions

    def _find_outer_uses(self) -> dict[str, str]:
        """For each value that is read outside its producer's group, one such use."""
        uses: dict[str, str] = {}
        for group in reversed(self._groups):
            produced = {name for node in group for name in node.output}
            for node in group:
                use = f"{node.op_type} '{node.name or node.output[0]}' reads every row"
                uses |= dict.fromkeys(protos.get_consumed_names([node]) - produced, use)
        return uses | {v.name: f"the output '{v.name}' has every row" for v in self._graph.output}

    def _make_region(
        self, group: list[onnx.NodeProto], outputs: list[str]
    ) -> tuple[onnx.NodeProto, RegionReport]:
        name = protos.make_unique_name(f"region_{group[0].name}", self._used_names)
        region, packed = RegionReport(name, tuple(node.name for node in group)), set[str]()
        uses = {output: self._outer_uses[output] for output in outputs}
        try:
            if self._can_pack and (
                packing := find_packing(
                    group, uses, self._constants, self._bounds, self._mask_sources
                )
            ):
                names = tuple(group[index].name for index in sorted(packing.token_inputs))
                group, packed = insert_packing(group, packing, self._used_names)
                region = replace(region, packing_mask=packing.mask, packed_nodes=names)
        except MatchFailure as failure:
            region = replace(region, packing_blocker=str(failure))
        return make_region(name, group, outputs, packed), region


def _declare_types(graph: onnx.GraphProto, types: dict[str, int]) -> None:
    """onnxruntime cannot infer the types of a region's outputs."""
    described = [info for info in (*graph.value_info, *graph.output) if info.name in types]
    for info in described:
        info.type.tensor_type.elem_type = types[info.name]
    described_names = {info.name for info in described}
    graph.value_info.extend(
        helper.make_tensor_value_info(name, onnx_type, None)
        for name, onnx_type in types.items()
        if name not in described_names
    )


def read_regions(model: onnx.ModelProto) -> list[RegionReport]:
    """Reports on the regions that a model has. It does not store why one is not packed."""
    return [
        RegionReport(
            node.name, tuple(n.name for n in list_inner_nodes(node)), get_packing_mask(node)
        )
        for node in filter(is_region, protos.iter_op_calls(model))
    ]


def has_regions(model: onnx.ModelProto) -> bool:
    return any(map(is_region, protos.iter_nodes(model)))


def inline_regions(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with each region's nodes in its place, or the model itself if it has no region."""
    if not has_regions(source):
        return source
    model = protos.copy(source)
    # A tool that merges or renames graphs does not see the names inside a region.
    rename = partial(protos.make_unique_name, used_names=protos.get_model_value_names(model))
    scopes: list[onnx.FunctionProto | onnx.GraphProto] = [
        *model.functions,
        *protos.iter_graphs(model),
    ]
    for scope in reversed(scopes):
        if any(map(is_region, scope.node)):
            nodes = [
                inner
                for node in map(protos.copy, scope.node)
                for inner in (
                    read_body(node).bind_names(node.input, node.output, rename)
                    if is_region(node)
                    else [node]
                )
            ]
            del scope.node[:]
            scope.node.extend(nodes)
    attach_definitions(model)
    return model
