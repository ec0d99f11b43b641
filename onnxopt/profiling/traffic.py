"""Counts the bytes that a node reads and writes."""

import math
import re
from collections.abc import Collection, Sequence

from onnxopt.custom_ops.schema import TokenPool
from onnxopt.profiling.flops import NodeProfile

# These read only a part of their largest input.
PARTIAL_READ_OPS = (
    *("Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Slice"),
    *("Norm", "EmbedLayerNormalization", "Embedding", "RotaryTables"),
)
METADATA_OPS = (
    "Shape",
    "Size",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Identity",
    "View",
    "DynamicView",
)


def count_bytes(node: NodeProfile, ignored_inputs: Collection[int] = ()) -> int:
    if node.op in METADATA_OPS:
        return 0
    written = sum(map(_count_tensor_bytes, node.output_types, node.outputs))
    read = map(_count_tensor_bytes, node.input_types, node.inputs)
    reads_one_token = isinstance(node.spec, TokenPool) and node.spec.reads_one_token
    is_partial_read = node.op in PARTIAL_READ_OPS or reads_one_token
    return written + sum(
        min(part, written) if is_partial_read else part
        for index, part in enumerate(read)
        if index not in ignored_inputs
    )


def _count_tensor_bytes(type_name: str, shape: Sequence[int]) -> int:
    digits = re.search(r"\d+", type_name)
    bits = int(digits[0]) if digits else {"bool": 8, "double": 64}.get(type_name, 32)
    return math.prod(shape) * bits // 8
