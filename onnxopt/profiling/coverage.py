"""How much of a model's work its fused nodes do. It is counted from shapes; nothing runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.inputs.cost import import_for_inference
from onnxopt.inputs.samples import Shapes, describe_shapes
from onnxopt.profiling.flops import NodeProfile
from onnxopt.profiling.traffic import count_bytes
from onnxopt.profiling.unfused_reasons import find_unfused_reason
from onnxopt.rewrites.analysis.inference import get_tensor_info, infer_tensor_infos
from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.graph import TensorInfo
from onnxopt.rewrites.ir.rule import NearMiss
from onnxopt.rewrites.subgraphs import CONTROL_FLOW_OPS, SubgraphModel


@dataclass(frozen=True)
class StandardOp:
    """All remaining nodes of one op type. The shares are of the whole model's."""

    op: str
    node_count: int
    flop_share: float
    traffic_share: float


@dataclass(frozen=True)
class UnfusedNode:
    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class Coverage:
    """Each subgraph counts once. Traffic is the bytes that nodes read and write, less weights."""

    inputs: str  # the shapes for which it is counted
    fused_flop_share: float | None  # None if the model has no GEMM or convolution
    fused_traffic_share: float
    uncounted_nodes: int  # those with a shape that depends on values
    standard_ops: tuple[StandardOp, ...]  # the heaviest first
    unfused: tuple[UnfusedNode, ...]  # every remaining GEMM, convolution, softmax and norm


@dataclass
class _Work:
    node_count: int = 0
    flops: int = 0
    byte_count: int = 0


def compute_coverage(
    model: onnx.ModelProto, shapes: Shapes, near_misses: Sequence[NearMiss]
) -> Coverage:
    """`model` has no regions."""
    reasons = {miss.node: f"{miss.reason} [{miss.rule}]" for miss in near_misses}
    constants = protos.get_constant_tensors(*protos.iter_graphs(model)).keys()
    fused, standard = _Work(), defaultdict[str, _Work](_Work)
    unfused, uncounted_nodes = [], 0
    for node, infos in _iter_inferred_nodes(model.graph, import_for_inference(model, shapes)):
        name = node.name or node.output[0]
        if not is_fused(node) and (reason := find_unfused_reason(node, infos, constants)):
            unfused.append(UnfusedNode(name, node.op_type, reasons.get(name, reason)))
        if (profile := _make_profile(node, infos)) is None:
            uncounted_nodes += 1
            continue
        work = fused if is_fused(node) else standard[node.op_type]
        work.node_count += 1
        work.flops += profile.flops
        names = filter(None, node.input)
        work.byte_count += count_bytes(profile, [i for i, n in enumerate(names) if n in constants])

    flops = sum(work.flops for work in (fused, *standard.values()))
    byte_count = sum(work.byte_count for work in (fused, *standard.values())) or 1
    standard_ops = (
        StandardOp(op, work.node_count, work.flops / (flops or 1), work.byte_count / byte_count)
        for op, work in standard.items()
    )
    return Coverage(
        describe_shapes(shapes),
        fused.flops / flops if flops else None,
        fused.byte_count / byte_count,
        uncounted_nodes,
        tuple(sorted(standard_ops, key=lambda op: -max(op.flop_share, op.traffic_share))),
        tuple(unfused),
    )


def _iter_inferred_nodes(
    source: onnx.GraphProto, imported: ImportedModel
) -> Iterator[tuple[onnx.NodeProto, dict[str, TensorInfo]]]:
    """`imported` is `source` with its functions inlined, which keeps the names of its values."""
    infer_tensor_infos(imported.graph)
    for node in source.node:
        if protos.is_standard(node) and node.op_type in CONTROL_FLOW_OPS:
            inlined = imported.get_tensor(next(filter(None, node.output))).inputs[0].source
            pairs = (protos.iter_direct_subgraphs(item) for item in (node, inlined))
            for subgraph, inlined_subgraph in zip(*pairs, strict=True):
                inner = SubgraphModel(imported, inlined_subgraph).model
                yield from _iter_inferred_nodes(subgraph, ImportedModel(inner, imported.graph))
        elif node.op_type != "Constant":
            tensors = map(imported.get_tensor, filter(None, (*node.input, *node.output)))
            yield node, {tensor.name: get_tensor_info(imported.graph, tensor) for tensor in tensors}


def _make_profile(node: onnx.NodeProto, infos: dict[str, TensorInfo]) -> NodeProfile | None:
    shapes = {
        name: [int(size) for size in info.shape]
        for name, info in infos.items()
        if info.shape is not None and all(size.is_Integer for size in info.shape)
    }
    if len(shapes) < len(infos):
        return None
    inputs, outputs = list(filter(None, node.input)), list(filter(None, node.output))
    return NodeProfile(
        name=node.name,
        op=node.op_type,
        spec=read_spec(node) if is_fused(node) else None,
        input_types=[str(infos[name].dtype) for name in inputs],
        inputs=[shapes[name] for name in inputs],
        output_types=[str(infos[name].dtype) for name in outputs],
        outputs=[shapes[name] for name in outputs],
        microseconds=0,
    )
