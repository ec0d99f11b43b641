"""Moves the selection of one token ahead of the row-wise nodes that compute it.

After the last attention, a classifier then computes one row per sequence.
"""

from dataclasses import replace

from onnxopt.custom_ops.schema import OPS, Linear, Op, TokenPool, TokenPoolKind

from ...analysis.rows import get_row_inputs, reads_all_rows
from ...ir.constants import is_constant
from ...ir.graph import Graph, Node, Tensor, TensorInfo, get_producer
from ...ir.protos import make_unique_name
from ...ir.rule import Replacement, Rule
from ..fused_op import FusedOp, as_fused, require_kernel_type


def move_pool_first(graph: Graph, root: Node) -> Replacement | None:
    pool = as_fused(root, TokenPool)
    if not pool or not pool.spec.reads_one_token or pool.spec.input_type != pool.spec.output_type:
        return None
    row_inputs = _collect_row_wise_nodes(graph, root, pool)
    fused = {node: _read_fused(node) for node in sorted(row_inputs, key=lambda n: n.position)}
    if not any(op.spec.has_gemm for op in fused.values()):
        return None

    pooled: dict[str, Tensor] = {pool.inputs[0].name: pool.outputs[0]}
    new_ops: list[FusedOp[Op]] = []

    def get_pooled(tensor: Tensor) -> Tensor:
        if tensor.name not in pooled:
            batch, _, features = graph.get_shape(tensor) or ()
            if pool.spec.kind is TokenPoolKind.INDEX:
                (batch,) = graph.get_shape(pool.inputs[1]) or ()
            info = TensorInfo(graph.get_dtype(tensor), (batch, features))
            pooled[tensor.name] = graph.add_variable(f"{tensor.name}_pooled", info)
            if get_producer(tensor) not in row_inputs:
                dtype = require_kernel_type(graph, tensor)
                spec = replace(
                    pool.spec, features=int(features), input_type=dtype, output_type=dtype
                )
                name = make_unique_name(pool.name, graph.used_names)
                inputs = tensor, *pool.inputs[1:]
                new_ops.append(FusedOp(name, spec, inputs, (pooled[tensor.name],), pool.replaces))
        return pooled[tensor.name]

    for node, op in fused.items():
        inputs = [get_pooled(x) if i in row_inputs[node] else x for i, x in enumerate(node.inputs)]
        outputs = tuple(map(get_pooled, op.outputs))
        new_ops.append(replace(op, inputs=tuple(inputs[1:]), outputs=outputs))
    return Replacement([root, *fused], [op.build(graph) for op in new_ops])


def _read_fused(node: Node) -> FusedOp[Op]:
    op = as_fused(node, OPS[node.op])
    assert op
    return op


def _collect_row_wise_nodes(
    graph: Graph, root: Node, pool: FusedOp[TokenPool]
) -> dict[Node, list[int]]:
    """The nodes whose results only reach `root`, each with the indices of its per-token inputs."""
    row_inputs: dict[Node, list[int]] = {root: [pool.spec.DATA_INPUT]}
    pending = [pool.inputs[0]]
    while pending:
        node = get_producer(pending.pop())
        if not node or node in row_inputs or not node.is_fused:
            continue
        if not all(_is_read_only_by_row(graph, output, row_inputs) for output in node.outputs):
            continue  # it is tried again if its other consumers are added
        op = _read_fused(node)
        constants = {i: x.shape for i, x in enumerate(node.inputs) if is_constant(x)}
        indices = None if reads_all_rows(op.spec) else get_row_inputs(op.spec, constants)
        tensors = [*(node.inputs[index] for index in indices or ()), *node.outputs]
        # A constant of rank 3 would give the pooled rows that rank again.
        other_inputs = [x for i, x in enumerate(node.inputs) if i not in (indices or ())]
        weight_count = 1 + len(op.spec.scale_types) if isinstance(op.spec, Linear) else 0
        has_rank_3_operand = any(
            len(graph.get_shape(x) or ()) > 2 for x in other_inputs[1 + weight_count :]
        )
        if indices and not has_rank_3_operand and all(_can_pool(graph, pool, x) for x in tensors):
            row_inputs[node] = indices
            pending += (node.inputs[index] for index in indices)
    del row_inputs[root]
    return row_inputs


def _is_read_only_by_row(graph: Graph, tensor: Tensor, nodes: dict[Node, list[int]]) -> bool:
    return graph.is_used_only_by(tensor, nodes) and all(
        index in nodes[node]
        for node in tensor.outputs
        for index, operand in enumerate(node.inputs)
        if operand is tensor
    )


def _can_pool(graph: Graph, pool: FusedOp[TokenPool], tensor: Tensor) -> bool:
    """Whether the selected row of the result comes from the same row of `tensor`."""
    shape, result_shape = graph.get_shape(tensor) or (), graph.get_shape(pool.inputs[0]) or ()
    if len(shape) != 3 or not shape[2].is_Integer:
        return False
    # The first and the last row are right even if a length of 1 broadcasts.
    is_outer_row = pool.spec.kind is TokenPoolKind.POSITION and pool.spec.position in (0, -1)
    return is_outer_row or shape[1] == result_shape[1]


RULE = Rule("pool-first", ("TokenPool",), move_pool_first)
