"""Calibration: statistics of the fused nodes' inputs and outputs on the samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import InputNorm, WithWeight
from onnxopt.inputs.samples import Feed
from onnxopt.precision.subgraph_probe import SubgraphProbe
from onnxopt.progress import Progress
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.precision.choices import (
    TensorStatistics,
    has_input_norm,
    list_gemm_operands,
)
from onnxopt.runtime.node_models import expose_node_values
from onnxopt.runtime.runner import Runner

NODES_PER_RUN = 64  # bounds the memory that their values take
# Smoothing scales fitted to fewer rows overfit those rows, and harm all others.
MIN_ROWS = 16


NodeShapes = tuple[list[tuple[int, ...]], list[tuple[int, ...]]]  # of the inputs and the outputs


class Calibration:
    """Value names must be unique across the model's graphs."""

    def __init__(self, model: onnx.ModelProto, feed_count: int, masks: Mapping[str, str]) -> None:
        """`masks` has the mask of each packed node, by the node's name."""
        packed = [n for n in filter(is_fused, model.graph.node) if n.name in masks]
        self._mask_names = {name: masks[n.name] for n in packed for name in (*n.input, *n.output)}
        # They read the masks, so with them every run shows those.
        self.masking_nodes = list(
            {masks[n.name]: n for n in packed if masks[n.name] in n.input}.values()
        )
        self._constants = {t.name: t for g in protos.iter_graphs(model) for t in g.initializer}
        nodes = list(protos.iter_fused_nodes(model))
        self._feature_axes = _get_feature_axes(nodes)
        self._normalizing_consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            if has_input_norm(spec := read_spec(node)):
                self._normalizing_consumers[node.input[spec.DATA_INPUT]].append(node)
        # For each feed and value: its shape, each time that it was computed.
        self._shapes: list[dict[str, list[tuple[int, ...]]]] = [{} for _ in range(feed_count)]
        self._absmax: defaultdict[str, float] = defaultdict(float)
        self._mean_squares: defaultdict[str, list[Any]] = defaultdict(list)
        self._row_counts: Counter[str] = Counter()

    @property
    def feed_count(self) -> int:
        return len(self._shapes)

    def get_statistics(self) -> dict[str, TensorStatistics]:
        means = {
            name: np.mean(self._mean_squares[name], axis=0)
            for name, count in self._row_counts.items()
            if count >= MIN_ROWS
        }
        return {name: TensorStatistics(x, means.get(name)) for name, x in self._absmax.items()}

    def list_runs(self, node: onnx.NodeProto, feed_index: int | None = None) -> list[NodeShapes]:
        """The node's shapes each time that it ran on that feed, or on any."""
        if feed_index is None:
            return [run for index in range(self.feed_count) for run in self.list_runs(node, index)]
        shapes = self._shapes[feed_index]

        def get_shape(name: str, run_index: int) -> tuple[int, ...]:
            if name in self._constants:
                return tuple(self._constants[name].dims)
            return shapes[name][run_index % len(shapes[name])]  # an outer value comes less often

        return [
            ([get_shape(n, index) for n in node.input], [get_shape(n, index) for n in node.output])
            for index in range(len(shapes.get(node.output[0], ())))
        ]

    def list_runtime_values(self, nodes: Sequence[onnx.NodeProto]) -> list[str]:
        names = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output))
        return [name for name in names if name not in self._constants]

    def add_constant_operands(self) -> None:
        for name in {*self._feature_axes, *self._normalizing_consumers} & self._constants.keys():
            self._add_statistics(name, to_array(self._constants[name]))

    def add_values(
        self,
        feed_index: int,
        values: Iterable[tuple[str, NDArray[Any]]],
        masks: Mapping[str, NDArray[Any]],
    ) -> None:
        """A packed value is recorded with the mean unpadded length, which sets its nodes' costs."""
        seen_before = set(self._shapes[feed_index])  # by another group of nodes
        for name, array in values:
            if name in seen_before:
                continue
            shape, mask, is_live = array.shape, masks.get(self._mask_names.get(name, "")), None
            if mask is not None and mask.any() and array.ndim == 3 and shape[:2] == mask.shape:
                is_live = mask != 0
                shape = shape[0], math.ceil(is_live.sum() / shape[0]), shape[2]
            self._shapes[feed_index].setdefault(name, []).append(shape)
            self._add_statistics(name, array, is_live)

    def _normalize_input(self, node: onnx.NodeProto, array: NDArray[Any]) -> NDArray[Any]:
        """What the GEMM of a Linear with `input_norm` multiplies. No tensor holds it."""
        spec: Any = read_spec(node)
        scale, *bias = to_array(self._constants[node.input[spec.norm_input]])
        rows = array.astype(np.float32)
        with np.errstate(all="ignore"):
            if spec.input_norm is InputNorm.LAYER:
                rows -= rows.mean(axis=-1, keepdims=True)
            rows /= np.sqrt(np.square(rows).mean(axis=-1, keepdims=True) + spec.epsilon)
            return np.asarray(rows * scale + sum(bias))

    def _add_statistics(
        self, name: str, array: NDArray[Any], is_live: NDArray[np.bool_] | None = None
    ) -> None:
        """Padded rows count for the absmax, since a run that is not packed must not overflow."""
        for node in self._normalizing_consumers.get(name, ()):
            (operand,) = list_gemm_operands(node, read_spec(node))
            self._add_statistics(operand, self._normalize_input(node, array), is_live)
        finite = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        self._absmax[name] = max(self._absmax[name], float(np.abs(finite).max(initial=0)))
        if (axis := self._feature_axes.get(name)) is not None and finite.size:
            rows = np.moveaxis(finite, axis, -1).reshape(-1, finite.shape[axis])
            rows = rows if is_live is None else rows[is_live.ravel()]
            squares = np.einsum("rf,rf->f", rows, rows, dtype=float)
            self._mean_squares[name].append(squares / len(rows))
            self._row_counts[name] += len(rows)


def calibrate(
    model: onnx.ModelProto,
    feeds: Sequence[Feed],
    masks: Mapping[str, str],
    threads: int | None,
    progress: Progress,
) -> Calibration:
    calibration = Calibration(model, len(feeds), masks)
    calibration.add_constant_operands()
    graphs = protos.list_graph_tree(model.graph)
    groups = [
        (index > 0, nodes[first : first + NODES_PER_RUN])
        for index, nodes in enumerate(list(filter(is_fused, graph.node)) for graph in graphs)
        for first in range(0, len(nodes), NODES_PER_RUN)
    ]
    for group_index, (is_in_subgraph, nodes) in enumerate(groups):
        names = calibration.list_runtime_values(nodes)
        probe = SubgraphProbe(model, names) if is_in_subgraph else None
        exposed = (
            probe.model if probe else expose_node_values(model, nodes + calibration.masking_nodes)
        )
        run = Runner(exposed, "cpu", threads, library=True)
        for index, feed in enumerate(feeds):
            outputs = run(feed)
            if probe:
                calibration.add_values(index, probe.iter_values(outputs[probe.output]), {})
            else:
                calibration.add_values(index, [(name, outputs[name]) for name in names], outputs)
            progress("Calibrating", group_index * len(feeds) + index + 1, len(groups) * len(feeds))
    return calibration


def _get_feature_axes(nodes: Sequence[onnx.NodeProto]) -> dict[str, int | None]:
    """For each input of a GEMM: its reduction axis against a weight, if any."""
    axes: dict[str, int | None] = {}
    for node in nodes:
        spec = read_spec(node)
        for name in list_gemm_operands(node, spec) if spec.has_gemm else ():
            axes.setdefault(name, None)
            if isinstance(spec, WithWeight):
                axes[name] = spec.feature_axis
    return axes
