"""Evaluates one node of constants in onnxruntime, whose results the optimized model must keep.

ONNX's reference evaluator differs from it on a float Range and a reverse Slice, among others.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from .constants import Array, load_values
from .graph import Graph, Node
from .protos import make_unique_name

BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
IR_VERSION = 10
FATAL_LOG_LEVEL = 4


def evaluate_node(
    graph: Graph,
    node: Node,
    output_types: Sequence[np.dtype[Any] | None],
    values: Mapping[str, Array] | None = None,
) -> list[Array] | None:
    """None if onnxruntime rejects the node. bfloat16 crosses as float32, which holds it exactly.

    `values` replaces the inputs, by name.
    """
    values = values or {t.name: load_values(t) for t in node.inputs if not t.is_empty()}
    feed = {name: x.astype(np.float32) if x.dtype == BFLOAT16 else x for name, x in values.items()}
    if node.op in ("Div", "Mod") and _can_trap(*(feed[tensor.name] for tensor in node.inputs)):
        return None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_LOG_LEVEL
    options.enable_cpu_mem_arena = False
    model = _make_model(graph, node, feed, output_types).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        results = session.run(None, feed)
    except Exception:  # onnxruntime's errors have no narrower base class
        return None
    pairs = zip(results, output_types, strict=True)
    return [result.astype(dtype) if dtype == BFLOAT16 else result for result, dtype in pairs]


def _can_trap(dividend: Array, divisor: Array) -> bool:
    """Whether an integer division may raise SIGFPE, even in a branch that no run takes."""
    if divisor.dtype.kind not in "iu":
        return False
    overflows = (dividend == np.iinfo(divisor.dtype).min).any() and (divisor < 0).any()
    return bool(overflows or not divisor.all())


def _make_model(
    graph: Graph, node: Node, feed: dict[str, Array], output_types: Sequence[np.dtype[Any] | None]
) -> onnx.ModelProto:
    nodes, outputs = [node.to_proto()], []
    used_names = {*nodes[0].input, *nodes[0].output}
    for name, dtype in zip(nodes[0].output, output_types, strict=True):
        outputs.append(make_unique_name(name, used_names) if dtype == BFLOAT16 else name)
        if dtype == BFLOAT16:
            nodes.append(helper.make_node("Cast", [name], outputs[-1:], to=TensorProto.FLOAT))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    return helper.make_model(
        helper.make_graph(nodes, "fold", inputs, [onnx.ValueInfoProto(name=n) for n in outputs]),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", graph.opset)],
    )
